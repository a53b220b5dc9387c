"""Class heat maps over images, for one model or for several side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..base.console import say, warn
from ..base.errors import InputError, some
from ..base.markup import shortened
from ..base.pictures import drawing
from ..data.decoding import thumbnail
from ..table.locate import ClassFinder
from .inputs import shown
from .model import BATCH_SIZE, Model, read_pixels

MOST_IMAGES, MOST_CLASSES = 12, 12
_FLAT = 0.01
"""In logits. A map of less range is rounding, and is not stretched to the whole scale."""
_PANEL_INCHES = 1.5
_Scores = dict[str, dict[str, dict[str, float]]]
"""By image, model and class."""


def heat_of(model: Model, image: str, classes: Sequence[str]) -> np.ndarray:
    """What each position adds to each class's logit, [classes, H, W].

    A linear classifier is applied at every position, which gives its class maps. Another head is asked how far the
    logit falls when one position holds the image's mean feature, times H·W: for a linear one, the same but for an
    offset. Gradients would show nothing of a head that scores by cosines, or that searches.
    """
    scorer, columns = model._scorer, [model.classes.index(name) for name in classes]
    if scorer.takes_pixels:
        raise InputError("This model's head takes pixels, and heat maps need a feature map. Use another model.")
    pixels = model._manifest.preprocessing and read_pixels(image, model._manifest.preprocessing)
    assert isinstance(pixels, torch.Tensor)
    with torch.no_grad():
        maps = scorer.maps(pixels[None].to(model._device)).float()
        if scorer.network.head is None:
            return scorer.class_maps(maps)[0, columns].cpu().numpy()
        height, width = maps.shape[2:]
        places = torch.eye(height * width, dtype=torch.bool, device=maps.device).view(-1, 1, height, width)
        mean = maps.mean(dim=(2, 3), keepdim=True)
        without = [scorer.logits(torch.where(hidden, mean, maps), torch.float32) for hidden in places.split(BATCH_SIZE)]
        falls = (scorer.logits(maps, torch.float32) - torch.cat(without))[:, columns]
    return (height * width * falls).T.reshape(-1, height, width).cpu().numpy()


def draw_heat_maps(models: Mapping[str, Model], images: list[str], classes: Sequence[str], top: int, out: Path) -> None:
    """`models` by their titles. With no `classes`, each image shows the `top` that any model scores highest."""
    if blind := [title for title, model in models.items() if model._manifest.preprocessing is None]:
        raise InputError(f"{some(blind)} takes feature vectors, and heat maps need pixels. Use a model of images.")
    first, *others = models.values()
    common = [name for name in first.classes if all(name in other.classes for other in others)]
    if not common:
        raise InputError(f"{some(list(models))} have no class in common. Draw them one at a time.")
    named = list(dict.fromkeys(common[ClassFinder(common).column(name, "--classes")] for name in classes))
    if not 0 < (len(named) or top) <= MOST_CLASSES:
        raise InputError(f"A sheet shows 1 to {MOST_CLASSES} classes an image. Change --classes or --top.")
    if len(images) > MOST_IMAGES:
        say(f"A sheet holds {MOST_IMAGES} images, so only the first of the {len(images):,} are drawn.")
    scores: _Scores = {}
    for title, model in models.items():
        readable = list(scores) or images[:MOST_IMAGES]
        for row in model._predictions({image: image for image in readable}, None, 1, {}):
            scores.setdefault(str(row.image), {})[title] = dict(zip(model.classes, row.scores, strict=True))
    drawn = {}
    for image, by_model in scores.items():
        drawn[image] = named or sorted(common, key=lambda name: -max(row[name] for row in by_model.values()))[:top]
    _draw(out, models, drawn, scores)


def _draw(out: Path, models: Mapping[str, Model], classes: Mapping[str, list[str]], scores: _Scores) -> None:
    """A block for each image: the image, and a row of its `classes` for each model."""
    width = 1 + max(map(len, classes.values()))
    across = min(len(scores), max(1, 9 // width))
    down, spans = -(-len(scores) // across), dict.fromkeys(models, 0.0)
    with drawing(out, "heatmap", dpi=110) as figure:
        figure.set_size_inches(across * (width * _PANEL_INCHES + 0.3), down * len(models) * (_PANEL_INCHES + 0.2) + 0.3)
        legend = "Red adds most to the class. Each map has its own scale; bold scores reach the threshold."
        figure.supxlabel(legend, size=7)
        for block, image in zip(figure.subfigures(down, across, squeeze=False).flat, scores, strict=False):
            grid = block.subplots(len(models), width, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
            for axes in grid[1:, 0]:
                axes.set_visible(False)
            grid[0, 0].imshow(picture := thumbnail(image))
            grid[0, 0].set_title(shortened(shown(Path(image).name), 20), size=8)
            for (title, model), row in zip(models.items(), grid[:, 1:], strict=True):
                row[0].set_ylabel(shortened(shown(title), 20))
                for axes, name, heat in zip(row, classes[image], heat_of(model, image, classes[image]), strict=True):
                    _draw_map(axes, picture, heat, name, scores[image][title][name], model.thresholds[name])
                    spans[title] = max(spans[title], np.ptp(heat))
    if flat := [title for title, span in spans.items() if span < _FLAT]:
        warn(f"The maps of {some(flat)} are flat: no one position moves its scores.")


def _draw_map(axes: Any, picture: Image.Image, heat: np.ndarray, name: str, score: float, threshold: float) -> None:
    """The model saw the image squashed to a square, so the map is stretched back over it."""
    shares = (heat - heat.min()) / max(float(np.ptp(heat)), _FLAT)
    extent = axes.imshow(picture, interpolation="nearest").get_extent()
    axes.imshow(0.9 * shares, cmap="jet", vmin=0, vmax=1, alpha=0.45, interpolation="bilinear", extent=extent)
    weight = "bold" if score >= threshold else "normal"
    axes.set_title(f"{shortened(shown(name), 16)} {score:.2f}", size=8, weight=weight)
