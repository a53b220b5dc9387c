"""From out-of-fold scores to the labels that are worth a second look."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.label_table import LabelTable
from ..data.loading import file_reader
from ..planning.cells import Cell
from ..results.calibration import calibrate
from ..table.columns import Reading
from ..table.sheet import typed_name
from ..table.values import read_label_values
from .folds import Scores
from .review_table import Line, read_rejections
from .writing import Change


class Suggestions(NamedTuple):
    """Places whose label is `current` and might be `suggested`, the likeliest first."""

    current: int
    suggested: int
    rows: np.ndarray
    columns: np.ndarray


def calibrated(scores: Scores, train: np.ndarray, test: np.ndarray) -> Scores:
    """Log odds that each class is present, fitted to the `train` labels. A blank's allow for its being left blank."""
    calibration = calibrate(scores.train, train)
    pairs = zip(scores, (train, test), strict=True)
    return Scores(
        *(calibration.log_odds(logits) + calibration.blank_shifts * (labels == 0) for logits, labels in pairs)
    )


def rank(odds: np.ndarray, labels: np.ndarray, top: int, rejected: Collection[Change] = ()) -> list[Suggestions]:
    """Up to `top` each of blanks that look present, absent labels that do, and present labels that look absent.

    Each must be likelier than not, by its log `odds`. To doubt a known label takes more: an absent one must outscore
    half of the class's known positives, and a present one must score below half of the other images.
    """
    is_likely, looks_present, looks_absent = np.zeros((3, *labels.shape), bool)
    for column in range(labels.shape[1]):
        class_odds, positive = odds[:, column], labels[:, column] == 1
        if positive.any() and not positive.all():
            is_likely[:, column] = class_odds > 0
            looks_present[:, column] = class_odds > max(np.median(class_odds[positive]), 0)
            looks_absent[:, column] = class_odds < min(np.median(class_odds[~positive]), 0)
    for row, column, label in rejected:
        for looks in (is_likely, looks_present) if label == 1 else (looks_absent,):
            looks[row, column] = False
    kinds = []
    for current, suggested, looks in ((0, 1, is_likely), (-1, 1, looks_present), (1, -1, looks_absent)):
        rows, columns = np.nonzero(looks & (labels == current))
        best = np.argsort(-suggested * odds[rows, columns], kind="stable")[:top]
        kinds.append(Suggestions(current, suggested, rows[best], columns[best]))
    return kinds


def review_lines(cell: Cell, scores: Scores, top: int, with_test_rows: bool) -> list[Line]:
    from scipy.special import expit

    dataset = cell.data.dataset
    splits = [dataset.train, dataset.test][: 1 + with_test_rows]
    known = np.asarray(cell.mask.visible), np.asarray(dataset.test.labels)
    logits, labels = (np.concatenate(parts[: len(splits)]) for parts in (calibrated(scores, *known), known))
    files = [None if isinstance(image, np.ndarray) else image for split in splits for image in split.images]
    written, rejected = _in_table(cell, files)
    names = [name for split in splits for name in split._names]
    return [
        Line(
            image=written.get(names[row], names[row]) if files[row] else f"image {names[row]}",
            name=dataset.classes[column],
            current=kind.current,
            suggested=kind.suggested,
            score=float(expit(logits[row, column])),
            split="train" if row < len(dataset.train) else "test",
            file=files[row],
        )
        for kind in rank(logits, labels, top, rejected)
        for row, column in zip(kind.rows.tolist(), kind.columns.tolist(), strict=True)
    ]


def _in_table(cell: Cell, files: Sequence[str | None]) -> tuple[dict[str, str], list[Change]]:
    """How the table, if there is one, writes each image's path, and the suggestions refused earlier."""
    origin, dataset = cell.origin, cell.data.dataset
    if not origin.table or dataset.train.num_features:
        return {}, []
    reader = file_reader(Path(origin.table), cell.data.name, read_label_values(origin.label_values))
    table = LabelTable(reader, Path(origin.data_root) if origin.data_root else None, Reading(**cell.data.options))
    name_of = dict(zip(table.paths, table.names, strict=True))
    rows = {name_of.get(file or ""): row for row, file in enumerate(files)}
    columns = {typed_name(name): column for column, name in enumerate(dataset.classes)}
    rejected = [
        Change(rows[image], columns[name], label)
        for image, name, label in read_rejections(reader.path)
        if image in rows and name in columns
    ]
    return {table.paths[image]: text for text, image in reversed(table.image_of.items())}, rejected
