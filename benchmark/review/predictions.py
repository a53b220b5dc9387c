"""Scoring anyone's predictions: two tables, matched by image and class name and never by order."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from ..base.console import count, warn
from ..base.errors import InputError, some
from ..base.labels import dense_rows
from ..base.markup import unguarded
from ..data.label_table import LabelTable
from ..results.metrics import METRICS, average_precision, evaluate, scorable
from ..results.readings import ABSENT, KNOWN, read_blanks
from ..table.columns import IMAGE_NAMES, IMAGES_AND_CLASSES
from ..table.locate import ClassFinder, portable
from ..table.sheet import Sheet, check_size, keyword, open_sheet, quoted, read_decimal, tidy
from ..table.tags import split_tags

_ROUNDING = 0.001
_TAG_NAMES, _MASK_NAMES = ("predictedtags", "tags"), ("maskhash",)


class Predictions(NamedTuple):
    scores: np.ndarray
    """[N, C], in the order of the labels."""
    tagged: np.ndarray
    """[N, C]: which classes are among the file's `tags`."""
    mask_hashes: set[str]
    """The values in its column `mask_hash`, if it has one."""


def score(scores_file: Path, table: LabelTable, threshold: float | None) -> dict[str, Any]:
    """The metrics of all rows, and under `test_rows` those of the rows that the table's split sets aside."""
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"Bad --threshold '{threshold}'. Give a number on the scale of the scores.")
    (scores, tagged, _), is_test = _read(scores_file, table), table.set_aside()
    labels = dense_rows(table.with_blanks_read(is_test), slice(None))
    if not scorable(labels).any():
        raise InputError(
            f"{table.reader.path} needs a class with known positives and known negatives: without negatives any "
            "scores would get 100. Mark absent classes with 0 or no."
        )
    # A model's tags show its threshold for each class. Other tags, such as the true ones, fit no threshold.
    cuts = scores.min(axis=0, where=tagged, initial=np.inf)
    if threshold is not None or not tagged.any() or (tagged != (scores >= cuts)).any():
        cuts = threshold = even_odds(scores) if threshold is None else threshold
    precisions = dict(zip(table.classes, 100 * average_precision(scores, labels), strict=True))
    has_test_rows = not is_test.all() and scorable(labels[is_test]).any()
    return {
        **_metrics(scores, labels, cuts),
        "threshold": threshold,
        "images": len(labels),
        "unknown": int((labels == 0).sum()),
        "AP": {name: value for name, value in precisions.items() if not math.isnan(value)},
        "unscored": [name for name, value in precisions.items() if math.isnan(value)],
        "test_rows": _metrics(scores[is_test], labels[is_test], cuts) if has_test_rows else None,
    }


def _metrics(scores: np.ndarray, labels: np.ndarray, cuts: float | np.ndarray) -> dict[str, Any]:
    as_absent = None if labels.all() else evaluate(scores, read_blanks(labels, ABSENT), cuts)
    return {**evaluate(scores, labels, cuts), "blanks_as_absent": as_absent}


def render_scores(report: Mapping[str, Any]) -> str:
    parts = {"test rows": report["test_rows"], "with training rows": report} if report["test_rows"] else {"all": report}
    rows = []
    for title, metrics in parts.items():
        readings = (
            {KNOWN: metrics, ABSENT: metrics["blanks_as_absent"]} if metrics["blanks_as_absent"] else {"": metrics}
        )
        for reading, values in readings.items():
            rows.append([f"{title}, {reading}" if reading else title, *(values[name] for name in METRICS)])
    scored, unscored, threshold = len(report["AP"]), report["unscored"], report["threshold"]
    decisions = "of the predicted tags" if threshold is None else f"at scores of {threshold:g} and above"
    blanks = (
        f" The rows are partly labelled, with {report['unknown']:,} blanks, so neither reading of them is the score on "
        "full labels."
    )
    return (
        f"{tabulate(rows, ['rows', *METRICS], 'pipe', floatfmt='.2f')}\n\n{report['images']:,} images; {scored:,} of "
        f"{scored + len(unscored):,} classes have a positive and a negative and are scored. "
        f"F1 {decisions}; CF1 is the harmonic mean of CP and CR.{blanks if report['unknown'] else ''}"
    ) + (f"\nUnscored, and left out of every mean: {some(unscored, 50)}." if unscored else "")


def _read(scores_file: Path, table: LabelTable) -> Predictions:
    def find(name: str) -> int | None:
        # `plbench predict` names images by their paths from where it ran, and a table by those from its own folder.
        image = table.image_finder.find(name)
        return table.image_finder.find(os.path.abspath(portable(unguarded(name)))) if image is None else image  # noqa: PTH100

    names = {image: text for text, image in table.image_of.items()}
    images, source = [names[image] for image in range(len(table.paths))], table.reader.path
    fix = "Name the images alike in both, and remove from the labels any that should not be scored."
    return read_predictions(scores_file, table.classes, images, find, str(source), fix)


def read_predictions(
    scores_file: Path,
    class_names: Sequence[str],
    images: Sequence[str],
    find: Callable[[str], int | None],
    source: str,
    fix: str,
) -> Predictions:
    """The file must score all `images`, whose row `find` gives by name. `source` and `fix` are for the refusal."""
    check_size(scores_file, cells=len(images) * len(class_names))
    classes = ClassFinder(class_names)
    sheet = open_sheet(scores_file, IMAGE_NAMES, IMAGES_AND_CLASSES)
    image_column, tags_column = sheet.find(IMAGE_NAMES) or 0, sheet.find(_TAG_NAMES)
    columns, mask_column = _class_columns(sheet, class_names, image_column), sheet.find(_MASK_NAMES)
    separator = r"\|" if ";" in "".join(sheet.header) else ";"
    scores, sources, unlabelled = np.empty((len(images), len(columns))), dict[int, int](), 0
    tagged, mask_hashes = np.zeros(scores.shape, bool), set[str]()
    for number, cells in sheet.rows:
        sheet.refuse_extra_cells(number, cells, "Quote decimal commas.")
        if (image := find(tidy(cells[image_column]))) is None:
            unlabelled += 1
            continue
        values = [read_decimal(cells[column]) for column in columns]
        for column, value in zip(columns, values, strict=True):
            if not math.isfinite(value):
                raise sheet.error(number, column, f"{quoted(cells[column])} is not a score. Give a number.")
        if sources.setdefault(image, number) != number and values != scores[image].tolist():
            raise sheet.error(number, image_column, f"row {sources[image]} gives this image other scores. Keep one.")
        scores[image] = values
        tags = [] if tags_column is None else split_tags(unguarded(cells[tags_column]), separator)
        tagged[image, [column for column in map(classes.find, tags) if column is not None]] = True
        if mask_column is not None:
            mask_hashes.add(tidy(cells[mask_column]))
    if unscored := [name for image, name in enumerate(images) if image not in sources]:
        raise InputError(
            f"{scores_file} has no row for {count(len(unscored), 'image')} of {source}: {some(unscored)}. {fix}"
        )
    if unlabelled:
        warn(f"{count(unlabelled, 'row')} of {scores_file} had no labels, and took no part.")
    return Predictions(scores, tagged, mask_hashes - {""})


def even_odds(scores: np.ndarray) -> float:
    """On the scale that the scores show."""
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


def _class_columns(sheet: Sheet, classes: Sequence[str], image_column: int) -> list[int]:
    finder, columns, others = ClassFinder(classes), dict[int, int](), list[str]()
    for column, name in enumerate(sheet.header):
        known = None if column == image_column else finder.find(name)
        if known is None and column != image_column and keyword(name) not in ("", *_TAG_NAMES, *_MASK_NAMES):
            others.append(name)
        if known is not None and columns.setdefault(known, column) != column:
            raise sheet.error(sheet.header_row, column, "this class has a column already. Keep one.")
    if absent := [name for known, name in enumerate(classes) if known not in columns]:
        raise InputError(f"{sheet.path} has no column for these labelled classes: {some(absent)}. Add or rename them.")
    if others:
        warn(f"These columns of {sheet.path} had no labels, and took no part: {some(others)}.")
    return [columns[known] for known in range(len(classes))]
