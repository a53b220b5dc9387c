"""Draw the README's picture: the labels of a few built-in images under `full`, `partial` and `bdl`.

python -m scripts.docs.label_picture docs/pictures/block-diagonal.png
"""

import io
import sys
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from plbench.base.labels import dense_rows
from plbench.base.options import resolve
from plbench.data.dataset import Dataset
from plbench.data.settings import SETTINGS
from plbench.datasets.shapes import COLOURS, SIZE, shapes

_LABEL_COLOURS = {"absent": "#9ec5e8", "unknown": "#eeeeee", "present": "#10305a"}  # in the order -1, 0, 1
_CAPTIONS = {
    "full": "every label is known",
    "partial": "a random sixth of the labels is known",
    "bdl": "block-diagonal: one block per image",
}
_IMAGES_PER_BLOCK, _DPI = 2, 160


def visible_labels(dataset: Dataset, name: str, blocks: int) -> np.ndarray:
    """`partial` keeps the share of labels that `bdl` does."""
    setting = SETTINGS.get(name)
    proportion = 1 / blocks if setting.has_proportion else None
    return dense_rows(setting.hide(dataset, proportion, 0, resolve(name, setting.options, {})), slice(None))


def draw_labels(axes: Axes, labels: np.ndarray, blocks: list[str]) -> None:
    """The classes are in the order of their blocks, and each block has a class of each colour."""
    images, classes = labels.shape
    axes.pcolormesh(labels, cmap=ListedColormap(list(_LABEL_COLOURS.values())), vmin=-1, vmax=1, ec="white", lw=0.5)
    colours = np.tile(np.array(list(COLOURS.values())) / 255, (len(blocks), 1))
    axes.scatter(np.arange(classes) + 0.5, np.full(classes, -0.25), s=22, c=colours, lw=0, clip_on=False)
    for place, block in enumerate(blocks):
        axes.text((place + 0.5) * len(COLOURS), -0.5, block, ha="center", va="bottom", fontsize=8)
    axes.vlines(range(0, classes + 1, len(COLOURS)), -0.45, images, color="#777777", lw=0.6, clip_on=False)
    axes.set(xlim=(0, classes), ylim=(images, 0))
    axes.set_axis_off()


def main(arguments: Sequence[str]) -> None:
    (path,) = arguments
    dataset = shapes(train_images=200, test_images=1)
    blocks = list(dataset.blocks or {})
    labels = {name: visible_labels(dataset, name, len(blocks)) for name in _CAPTIONS}
    known_block = (labels["bdl"] != 0).argmax(axis=1) // len(COLOURS)
    has_several = (labels["full"] == 1).sum(axis=1) >= 3  # so that the settings have positives to hide
    rows = np.concatenate(
        [np.flatnonzero((known_block == block) & has_several)[:_IMAGES_PER_BLOCK] for block in range(len(blocks))]
    )

    # Each pixel of an image becomes exactly 2 × 2, which keeps the file small.
    side, bottom, width, height = 2 * SIZE, 70, 1760, 1010
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    pictures = np.asarray(dataset.train.images)[rows].repeat(2, axis=1).repeat(2, axis=2)
    pictures[:, :2] = 255
    figure.figimage(np.concatenate(pictures), xo=16, yo=bottom)
    for place, (name, caption) in enumerate(_CAPTIONS.items()):
        left = 100 + 560 * place
        axes = figure.add_axes((left / width, bottom / height, 528 / width, side * len(rows) / height))
        draw_labels(axes, labels[name][rows], blocks)
        axes.set_title(name, y=1.15, fontsize=14, family="monospace", weight="bold")
        axes.text(0.5, 1.11, caption, transform=axes.transAxes, ha="center", fontsize=11)
    key = [Patch(fc=_LABEL_COLOURS[name], ec="#777777", label=name) for name in ("present", "absent", "unknown")]
    figure.legend(handles=key, loc="lower right", ncols=3, frameon=False, fontsize=11, borderaxespad=0.2)
    figure.text(16 / width, 24 / height, "A row is an image. A column is a class, such as “red disc”.", fontsize=11)

    drawn = io.BytesIO()
    figure.savefig(drawn, format="png")
    Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MEDIANCUT).save(path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1:])
