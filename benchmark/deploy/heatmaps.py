"""Class heat maps over images, for one model or for several side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from ..base.console import say, warn
from ..base.errors import InputError, some
from ..base.pictures import drawing
from ..data.decoding import open_image
from ..table.sheet import ClassFinder
from .inputs import shown
from .model import BATCH_SIZE, Model, probabilities, read_pixels

MOST_IMAGES, MOST_CLASSES = 12, 12
_FLAT = 0.01
"""In logits. A map of less range is rounding, and is not stretched to the whole scale."""
_SHOWN_SIZE, _PANEL_INCHES = 256, 1.5


class Panel(NamedTuple):
    name: str
    score: float
    is_tagged: bool
    heat: np.ndarray
    """[H, W], over the whole image."""


class _Unreadable(InputError):
    pass


def scores_of(model: Model, image: str) -> dict[str, float]:
    scores = probabilities(model._run(_pixels(model, image)))[0]
    return dict(zip(model.classes, scores.tolist(), strict=True))


def heat_of(model: Model, image: str, classes: Sequence[str]) -> np.ndarray:
    """What each position adds to each class's logit, [classes, H, W].

    A linear classifier is applied at every position, which gives its class maps. Another head is asked how far the
    logit falls when one position holds the image's mean feature, times H·W: for a linear one, the same but for an
    offset. Gradients would show nothing of a head that scores by cosines, or that searches.
    """
    scorer, columns = model._scorer, [model.classes.index(name) for name in classes]
    with torch.no_grad():
        maps = scorer.maps(_pixels(model, image).to(model._device)).float()
        if scorer.network.head is None:
            return scorer.class_maps(maps)[0, columns].cpu().numpy()
        height, width = maps.shape[2:]
        places = torch.eye(height * width, dtype=torch.bool, device=maps.device).view(-1, 1, height, width)
        mean = maps.mean(dim=(2, 3), keepdim=True)
        without = [scorer.logits(torch.where(hidden, mean, maps), torch.float32) for hidden in places.split(BATCH_SIZE)]
        falls = (scorer.logits(maps, torch.float32) - torch.cat(without))[:, columns]
    return (height * width * falls).T.reshape(-1, height, width).cpu().numpy()


def _pixels(model: Model, image: str) -> torch.Tensor:
    assert model._manifest.preprocessing is not None
    pixels = read_pixels(image, model._manifest.preprocessing)
    if isinstance(pixels, str):
        raise _Unreadable(f"{shown(image)} is left out: {pixels}.")
    return pixels[None]


def draw_heat_maps(
    models: Mapping[str, Model], images: Sequence[str], classes: Sequence[str] | None, top: int, out: Path
) -> None:
    """`models` by their titles. With no `classes`, each image shows the `top` that any model scores highest."""
    if blind := [title for title, model in models.items() if model._manifest.preprocessing is None]:
        raise InputError(f"{some(blind)} takes feature vectors, and heat maps need pixels. Use a model of images.")
    first, *others = models.values()
    common = [name for name in first.classes if all(name in other.classes for other in others)]
    if not common:
        raise InputError(f"{some(list(models))} have no class in common. Draw them one at a time.")
    finder = ClassFinder(common)
    named = list(dict.fromkeys(common[finder.column(name, "--classes")] for name in classes or ()))
    if not 0 < (len(named) or top) <= MOST_CLASSES:
        raise InputError(f"A sheet shows 1 to {MOST_CLASSES} classes an image. Change --classes or --top.")
    blocks: dict[str, list[list[Panel]]] = {}
    for image in images:
        if len(blocks) == MOST_IMAGES:
            say(f"A sheet holds {MOST_IMAGES} images, so only the first of the {len(images):,} are drawn.")
            break
        try:
            blocks[image] = _rows([first, *others], image, named or common, len(named) or top, keep_order=bool(named))
        except _Unreadable as error:
            warn(str(error))
    if not blocks:
        raise InputError("No image could be read. Give files that Pillow opens, such as JPEG and PNG.")
    for row, title in enumerate(models):
        if all(np.ptp(panel.heat) < _FLAT for rows in blocks.values() for panel in rows[row]):
            warn(f"The maps of {title} are flat: no one position moves its scores.")
    with drawing(out, "heatmap", dpi=110) as figure:
        _draw(figure, list(models), blocks)


def _rows(
    models: Sequence[Model], image: str, classes: Sequence[str], most: int, keep_order: bool
) -> list[list[Panel]]:
    scores = [scores_of(model, image) for model in models]
    if not keep_order:
        classes = sorted(classes, key=lambda name: -max(by_class[name] for by_class in scores))[:most]
    return [
        [
            Panel(name, by_class[name], by_class[name] >= model.thresholds[name], heat)
            for name, heat in zip(classes, heat_of(model, image, classes), strict=True)
        ]
        for model, by_class in zip(models, scores, strict=True)
    ]


def _draw(figure: Figure, titles: Sequence[str], blocks: Mapping[str, list[list[Panel]]]) -> None:
    """A block for each image: the image, and a row of classes for each model."""
    width = 1 + len(next(iter(blocks.values()))[0])
    across = min(len(blocks), max(1, 9 // width))
    down = -(-len(blocks) // across)
    figure.set_size_inches(across * (width * _PANEL_INCHES + 0.3), down * len(titles) * (_PANEL_INCHES + 0.2) + 0.3)
    figure.supxlabel("Red adds most to the class. Each map has its own scale; bold scores reach the threshold.", size=7)
    places = figure.subfigures(down, across, squeeze=False).ravel()
    for place, (image, rows) in zip(places, blocks.items(), strict=False):
        picture = open_image(Path(image).read_bytes(), _SHOWN_SIZE)
        picture.thumbnail((_SHOWN_SIZE, _SHOWN_SIZE))
        grid = place.subplots(len(titles), width, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for axes in grid[1:, 0]:
            axes.set_visible(False)
        grid[0, 0].imshow(picture)
        grid[0, 0].set_title(_short(shown(Path(image).name)), size=8)
        for title, row, panels in zip(titles, grid[:, 1:], rows, strict=True):
            row[0].set_ylabel(_short(shown(title)))
            for axes, panel in zip(row, panels, strict=True):
                axes.imshow(_overlay(picture, panel.heat))
                weight = "bold" if panel.is_tagged else "normal"
                axes.set_title(f"{_short(shown(panel.name), 16)} {panel.score:.2f}", size=8, weight=weight)


def _overlay(picture: Image.Image, heat: np.ndarray) -> np.ndarray:
    """The model saw the image squashed to a square, so the map is stretched back over it."""
    scale = max(1, _SHOWN_SIZE // max(picture.size))
    picture = picture.resize((scale * picture.width, scale * picture.height), Image.Resampling.NEAREST)
    shares = (heat - heat.min()) / max(float(np.ptp(heat)), _FLAT)
    spread = np.asarray(Image.fromarray(shares.astype(np.float32)).resize(picture.size, Image.Resampling.BILINEAR))
    return 0.55 * np.asarray(picture) / 255 + 0.45 * matplotlib.colormaps["jet"](0.9 * spread)[..., :3]


def _short(text: str, most: int = 20) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
