"""Sheets of training images with their true labels, their known ones, and those that each method recovers.

After Figure 2 of the appendix of Wang et al. (ICCV 2023) and Figure 5 of Shen et al. (ACM MM 2024).
"""

import dataclasses
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.arguments import as_list
from ..base.console import say
from ..base.errors import InputError, some, unknown_name
from ..base.hashing import generator_for
from ..base.labels import Rows, dense_rows
from ..base.markup import shortened
from ..base.names import normalise
from ..base.pictures import drawing
from ..data.decoding import thumbnail
from ..deploy.trained import trained_network
from ..planning.cells import Cell
from ..planning.inputs import MaskedLabels
from ..results.best_model import Choice, choose
from ..results.comparability import training_key
from ..results.metrics import logit
from ..results.reading import read_results
from .suggestions import refuse_sparse

MOST_IMAGES = 24
_USUAL_METHODS, _MOST_NAMES, _LONGEST_NAME = 4, 8, 24
_KINDS = {"settings": "setting.name", "proportions": "setting.proportion", "recipe": "recipe.name"}
_COLOURS = {"": "#222222", "✓": "#0072b2", "✗": "#d55e00", "?": "#777777"}


class Tag(NamedTuple):
    name: str
    verdict: str = ""
    """Of a recovered label: ✓ truly present, ✗ truly absent, ? the dataset does not say."""


def choose_models(folder: Path, flags: Mapping[str, Any]) -> list[Choice]:
    """One for each method, all trained on the same labels of the same images."""
    records = [record for record in read_results([folder]) if record.status == "done" and not record.method.imported]
    if not records:
        raise InputError(f"{folder} holds no finished cell. Run the grid to its end first.")
    for flag, field in _KINDS.items():
        kinds = [str(attrgetter(field)(record)) for record in records]
        values, wanted = sorted(set(kinds)), flags[flag]
        if wanted is None and len(values) > 1:
            raise InputError(f"A sheet shows one kind of cell. Add --{flag} with one of: {some(values, 20)}.")
        if (chosen := normalise(wanted) if wanted else values[0]) not in values:
            raise unknown_name(f"value of --{flag}", wanted, values)
        records = [record for record, kind in zip(records, kinds, strict=True) if kind == chosen]
    names = sorted({record.method.name for record in records})
    methods = names[:_USUAL_METHODS] if flags["methods"] is None else as_list(flags["methods"], "--methods")
    seeds = {}
    for method in map(normalise, methods):
        if method not in names:
            raise unknown_name("method among these results:", method, names)
        seeds[method] = {record.seed for record in records if record.method.name == method}
    common = [str(seed) for seed in sorted(set.intersection(*seeds.values()))]
    if (seed := flags["seeds"] or next(iter(common), None)) not in common:
        raise InputError(f"A sheet needs a seed that all these methods ran: {some(common) or 'there is none'}.")
    choices = [choose([record for record in records if str(record.seed) == seed], method=name) for name in seeds]
    if len({(training_key(choice.record), choice.record.mask.hash) for choice in choices}) > 1:
        raise InputError("These methods ran on different data or recipe values. Name some that ran alike in --methods.")
    return choices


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
    mask = MaskedLabels(cell.mask.setting, cell.data.dataset, cell.mask.visible, (cell.mask.training_rows, rows))
    return trained_network(dataclasses.replace(cell, mask=mask), choice, device).evaluated("validation")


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


def draw_sheet(
    out: Path, cells: Sequence[Cell], choices: Sequence[Choice], images: int, threshold: float, device: torch.device
) -> None:
    first, train, logits = cells[0], cells[0].data.dataset.train, {}
    if train.num_features:
        raise InputError(f"A sheet shows images, and {first.data.name} holds feature vectors. Use `plbench suggest`.")
    rows = sample_rows(first, images)
    for cell, choice in zip(cells, choices, strict=True):
        say(f"Scoring with {choice}.")
        logits[cell.method.name] = training_logits(cell, choice, rows, device)
    truth, visible = dense_rows(train.labels, rows), dense_rows(first.mask.visible, rows)
    columns = columns_of(first.data.dataset.classes, truth, visible, logits, logit(threshold))
    caption = (
        f"Training images of {first.title.partition(' on ')[2]}; recipe {first.recipe.name}. Recovered: unknown labels "
        f"that score {threshold:g} or more. ✓ truly present, ✗ truly absent, ? the dataset does not say."
    )
    widths = [1.3, *(max(1.6, 0.08 * len(title)) for title in columns)]
    with drawing(out, "sheet", dpi=130) as figure:
        figure.set_size_inches(sum(widths), 1.25 * len(rows) + 0.7)
        grid = figure.subplots(len(rows), len(widths), squeeze=False, width_ratios=widths)
        for axes in grid.flat:
            axes.set_axis_off()
        for axes, row in zip(grid[:, 0], rows.tolist(), strict=True):
            axes.imshow(thumbnail(train.images[row]), interpolation="nearest")
        for column, (title, lists) in zip(grid.T[1:], columns.items(), strict=True):
            column[0].set_title(title, loc="left", size=8, weight="bold")
            for axes, tags in zip(column, lists, strict=True):
                _list(axes, tags)
        figure.supxlabel(caption, size=7, wrap=True)


def _list(axes: Any, tags: Sequence[Tag]) -> None:
    if len(tags) > _MOST_NAMES:
        tags = [*tags[: _MOST_NAMES - 1], Tag(f"and {len(tags) - _MOST_NAMES + 1:,} more")]
    axes.axhline(1, color="#cccccc", linewidth=0.8)
    axes.set_ylim(0, 1)
    for line, (name, verdict) in enumerate(tags):
        text = f"{verdict} {shortened(name, _LONGEST_NAME)}".strip()
        axes.text(0, 0.96 - line / _MOST_NAMES, text, color=_COLOURS[verdict], va="top", in_layout=False)
