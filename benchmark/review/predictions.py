"""Anyone's predictions beside their labels: two tables, matched by image and class name and never by order."""

import math
import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..base.console import count, warn
from ..base.errors import InputError, some
from ..base.labels import dense_rows
from ..base.markup import unguarded
from ..data.dataset import FileReader
from ..data.table_reader import label_matrix, open_table
from ..table.columns import IMAGE_NAMES
from ..table.locate import portable
from ..table.sheet import MOST_TABLE_ENTRIES, Sheet, fold, open_sheet, quoted, tidy

_HEADER = "`image`, and then a column for each class"
_ROUNDING = 0.001


@dataclass(frozen=True)
class Predictions:
    classes: list[str]
    scores: np.ndarray
    labels: np.ndarray


def read_predictions(scores_file: Path, table: FileReader, options: Mapping[str, Any]) -> Predictions:
    """Every labelled image and class needs a score. Scores for others are left out."""
    content, labels_file = open_table(table, options), table.path
    written = [portable(text) for text in content.texts["image"]]
    rows = {name: row for row, name in enumerate(dict.fromkeys(written))}
    # `plbench predict` names images by their paths from where it ran, and a table by those from its own folder.
    places = {os.path.abspath(labels_file.parent / name): row for name, row in rows.items()}  # noqa: PTH100
    if len(rows) * len(content.classes) > MOST_TABLE_ENTRIES:
        raise InputError(
            f"{labels_file} has over {MOST_TABLE_ENTRIES:,} images × classes, which is the limit. Score it in parts."
        )
    labels, _ = label_matrix(content, np.array([rows[name] for name in written]), len(rows))

    sheet = open_sheet(scores_file, IMAGE_NAMES, _HEADER)
    image_column = sheet.find(IMAGE_NAMES) or 0
    columns = _class_columns(sheet, content.classes, image_column, labels_file)
    scores, sources, unlabelled = np.empty((len(rows), len(columns))), dict[int, int](), 0
    for number, cells in sheet.rows:
        sheet.refuse_extra_cells(number, cells, "Quote decimal commas.")
        cell = tidy(cells[image_column])
        name = portable(cell) if portable(cell) in rows else portable(unguarded(cell))
        row = rows[name] if name in rows else places.get(os.path.abspath(name))  # noqa: PTH100
        if row is None:
            unlabelled += 1
            continue
        values = [_number(sheet, number, column, cells[column]) for column in columns]
        if sources.setdefault(row, number) != number and values != scores[row].tolist():
            raise sheet.error(number, image_column, f"row {sources[row]} gives this image other scores. Keep one.")
        scores[row] = values
    if unscored := [name for name, row in rows.items() if row not in sources]:
        raise InputError(
            f"{scores_file} has no row for {count(len(unscored), 'image')} of {labels_file}: {some(unscored)}. "
            "Name the images alike in both, and remove from the labels any that should not be scored."
        )
    if unlabelled:
        warn(f"{count(unlabelled, 'row')} of {scores_file} had no labels, and took no part.")
    return Predictions(content.classes, scores, dense_rows(labels, slice(None)))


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


def _number(sheet: Sheet, row: int, column: int, cell: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        text = (
            "".join(unicodedata.normalize("NFKC", tidy(cell)).split())
            .removeprefix("'")
            .replace("−", "-")
            .replace(",", ".")
        )
        try:
            value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            value = math.nan
    if not math.isfinite(value):
        raise sheet.error(row, column, f"{quoted(cell)} is not a score. Give a probability or a logit.")
    return value
