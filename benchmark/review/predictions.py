"""Anyone's predictions beside their labels: two tables, matched by image and class name and never by order."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..base.console import count, warn
from ..base.errors import InputError, some
from ..base.markup import unguarded
from ..data.label_table import LabelTable
from ..table.columns import IMAGE_NAMES
from ..table.locate import portable
from ..table.sheet import Sheet, check_size, fold, open_sheet, quoted, read_decimal, tidy

_ROUNDING = 0.001


def read_predictions(scores_file: Path, table: LabelTable) -> np.ndarray:
    """The scores [N, C] of the table's images and classes. Each needs one, and scores for others are left out."""
    labels_file = table.reader.path
    check_size(labels_file, cells=len(table.paths) * len(table.classes))
    # `plbench predict` names images by their paths from where it ran, and a table by those from its own folder.
    images = {os.path.normpath(path): image for image, path in enumerate(table.paths)}
    images |= {portable(text): image for text, image in table.image_of.items()}
    sheet = open_sheet(scores_file, IMAGE_NAMES, "`image`, and then a column for each class")
    image_column = sheet.find(IMAGE_NAMES) or 0
    columns = _class_columns(sheet, table.classes, image_column, labels_file)
    scores, sources, unlabelled = np.empty((len(table.paths), len(columns))), dict[int, int](), 0
    for number, cells in sheet.rows:
        sheet.refuse_extra_cells(number, cells, "Quote decimal commas.")
        cell = tidy(cells[image_column])
        name = portable(cell) if portable(cell) in images else portable(unguarded(cell))
        image = images.get(name, images.get(os.path.abspath(name)))  # noqa: PTH100
        if image is None:
            unlabelled += 1
            continue
        values = [read_decimal(cells[column]) for column in columns]
        for column, value in zip(columns, values, strict=True):
            if not math.isfinite(value):
                raise sheet.error(number, column, f"{quoted(cells[column])} is not a score. Give a number.")
        if sources.setdefault(image, number) != number and values != scores[image].tolist():
            raise sheet.error(number, image_column, f"row {sources[image]} gives this image other scores. Keep one.")
        scores[image] = values
    if unscored := [text for text, image in table.image_of.items() if image not in sources]:
        raise InputError(
            f"{scores_file} has no row for {count(len(unscored), 'image')} of {labels_file}: {some(unscored)}. "
            "Name the images alike in both, and remove from the labels any that should not be scored."
        )
    if unlabelled:
        warn(f"{count(unlabelled, 'row')} of {scores_file} had no labels, and took no part.")
    return scores


def usual_threshold(scores: np.ndarray) -> float:
    """Even odds, on the scale that the scores show."""
    lowest, highest = float(scores.min()), float(scores.max())
    if lowest >= -_ROUNDING and highest <= 1 + _ROUNDING:
        return 0.5
    if lowest >= -100 * _ROUNDING and 50 < highest <= 100 * (1 + _ROUNDING):
        return 50.0
    # Scores that are all under log(0.5) give no tag, as logits or as log probabilities.
    if (lowest < -_ROUNDING and highest > _ROUNDING) or highest < math.log(0.5):
        return 0.0
    raise InputError(
        f"The scores run from {lowest:g} to {highest:g}. At which does a class count as predicted? Give it in "
        "--threshold: 0 for logits, 50 for per cent, or --threshold=-0.693 for log probabilities. mAP does not use it."
    )


def _class_columns(sheet: Sheet, classes: Sequence[str], image_column: int, labels_file: Path) -> list[int]:
    columns: dict[str, list[int]] = {}
    known = set(map(fold, classes))
    for column, name in enumerate(sheet.header):
        if column != image_column:
            columns.setdefault(fold(name if fold(name) in known else unguarded(name)), []).append(column)
    if absent := [name for name in classes if fold(name) not in columns]:
        raise InputError(
            f"{sheet.path} has no column for these classes of {labels_file}: {some(absent)}. Add or rename them."
        )
    for name in classes:
        if len(columns[fold(name)]) > 1:
            raise sheet.error(sheet.header_row, columns[fold(name)][1], "this class has a column already. Keep one.")
    if others := sorted(columns.keys() - {"", "tags", "predicted_tags", *known}):
        warn(f"These columns of {sheet.path} had no labels, and took no part: {some(others)}.")
    return [columns[fold(name)][0] for name in classes]
