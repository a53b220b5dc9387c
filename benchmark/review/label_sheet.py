"""Sheets of training images with their true labels, their known ones, and those that each method recovers.

After Figure 2 of the appendix of Wang et al. (ICCV 2023) and Figure 5 of Shen et al. (ACM MM 2024).
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..base.errors import InputError
from ..base.hashing import generator_for
from ..base.labels import Rows
from ..base.pictures import drawing
from ..data.decoding import open_image
from ..deploy.trained import trained_network
from ..planning.cells import Cell
from ..planning.inputs import MaskedLabels
from ..results.best_model import Choice
from .folds import refuse_sparse

MOST_IMAGES = 24
_MOST_NAMES, _LONGEST_NAME = 8, 24
_COLOURS = {"": "#222222", "✓": "#0072b2", "✗": "#d55e00", "?": "#777777"}


class Tag(NamedTuple):
    name: str
    verdict: str = ""
    """Of a recovered label: ✓ truly present, ✗ truly absent, ? the dataset does not say."""


def sample_rows(cell: Cell, images: int) -> Rows:
    """Training images drawn blind to any model's scores: first those with a hidden positive, then any with a blank."""
    refuse_sparse(cell.data.dataset)
    rows = generator_for(cell.seed, "sheet").permutation(cell.mask.training_rows)
    blank, present = cell.mask.visible[rows] == 0, cell.data.dataset.train.labels[rows] == 1
    worth = blank.any(axis=1).astype(int) + (blank & present).any(axis=1)
    if not worth.any():
        raise InputError("Every training label is known, so there is none to recover. Choose other --settings.")
    return rows[np.argsort(-worth, kind="stable")[: min(images, int(np.count_nonzero(worth)))]]


def training_logits(cell: Cell, choice: Choice, rows: Rows, device: torch.device) -> np.ndarray:
    """The chosen model's logits for some of the images that it trained on."""
    # Validation images take no part in training, so others can be scored in their place.
    scoring = dataclasses.replace(
        cell,
        mask=MaskedLabels(cell.mask.setting, cell.data.dataset, cell.mask.visible, (cell.mask.training_rows, rows)),
    )
    return trained_network(scoring, choice, device).logits["validation"]


def columns_of(
    classes: Sequence[str], truth: np.ndarray, visible: np.ndarray, logits: Mapping[str, np.ndarray], cut: float
) -> dict[str, list[list[Tag]]]:
    """Under each heading, the tags of each image. Where nothing was hidden there is no truth to show."""

    def present(labels: np.ndarray) -> list[list[Tag]]:
        return [[Tag(classes[column]) for column in np.flatnonzero(row == 1).tolist()] for row in labels]

    columns = {"true": present(truth)} if (truth != visible).any() else {}
    columns["known"] = present(visible)
    for method, scores in logits.items():
        columns[f"recovered by {method}"] = [
            [
                Tag(classes[column], {1: "✓", -1: "✗", 0: "?"}[int(truth[row, column])])
                for column in np.argsort(-image_scores, kind="stable")
                if image_scores[column] >= cut and visible[row, column] == 0
            ]
            for row, image_scores in enumerate(scores)
        ]
    return columns


def draw_sheet(out: Path, images: Sequence[Any], columns: Mapping[str, list[list[Tag]]], caption: str) -> None:
    """`images` are paths or arrays."""
    widths = [1.3, *(max(1.6, 0.08 * len(title)) for title in columns)]
    with drawing(out, "sheet", dpi=130) as figure:
        figure.set_size_inches(sum(widths), 1.25 * len(images) + 0.7)
        grid = figure.subplots(len(images), len(widths), squeeze=False, width_ratios=widths)
        for axes in grid.flat:
            axes.set_axis_off()
        for axes, image in zip(grid[:, 0], images, strict=True):
            axes.imshow(_picture(image), interpolation="nearest")
        for column, (title, lists) in zip(grid.T[1:], columns.items(), strict=True):
            column[0].set_title(title, loc="left", size=8, weight="bold")
            for axes, tags in zip(column, lists, strict=True):
                _list(axes, tags)
        figure.supxlabel(caption, size=7, wrap=True)


def _picture(image: str | np.ndarray) -> Image.Image:
    picture = Image.fromarray(image) if isinstance(image, np.ndarray) else open_image(Path(image).read_bytes(), 256)
    picture.thumbnail((256, 256))
    return picture


def _list(axes: Any, tags: Sequence[Tag]) -> None:
    if len(tags) > _MOST_NAMES:
        tags = [*tags[: _MOST_NAMES - 1], Tag(f"and {len(tags) - _MOST_NAMES + 1:,} more")]
    axes.axhline(1, color="#cccccc", linewidth=0.8)
    axes.set_ylim(0, 1)
    for line, (name, verdict) in enumerate(tags):
        short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        text = f"{verdict} {short}".strip()
        axes.text(0, 0.96 - line / _MOST_NAMES, text, color=_COLOURS[verdict], va="top", in_layout=False)
