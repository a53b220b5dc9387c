"""From out-of-fold scores to the labels that are worth a second look."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.table_reader import images_of, open_table, table_reader
from ..planning.cells import Cell
from ..table.values import read_label_values
from .folds import Scores
from .review_table import Line

_ENOUGH_NEGATIVES = 50


class Suggestions(NamedTuple):
    """Places whose label is `current` and might be `suggested`, the likeliest first."""

    current: int
    suggested: int
    rows: np.ndarray
    columns: np.ndarray


def calibrated(scores: Scores, labels: np.ndarray) -> Scores:
    """Log odds that compare across classes and losses: a rising line for each class, fitted to the training `labels`.

    A class with few known negatives counts its blanks as negatives here, which understates its odds.
    """
    result = Scores(*(np.empty(part.shape) for part in scores))
    for column, own in enumerate(labels.T):
        logits = scores.train[:, column].astype(float)
        centre, spread = logits.mean(), logits.std() or 1
        counts_blanks = (own == -1).sum() < np.clip((own == 1).sum(), 1, _ENOUGH_NEGATIVES)
        used = (own != 0) | counts_blanks
        slope, offset = _logistic_fit((logits[used] - centre) / spread, own[used] == 1)
        for part, raw in zip(result, scores, strict=True):
            part[:, column] = slope * (raw[:, column] - centre) / spread + offset
    return result


def _logistic_fit(values: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Slope and offset. A weak prior keeps them finite where a few labels are separated perfectly."""
    from scipy.optimize import minimize
    from scipy.special import expit

    inputs, start, precision = np.stack([values, np.ones(len(values))], axis=1), np.array([1, 0]), np.array([1, 0.01])

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        odds, pull = inputs @ line, precision * (line - start)
        value = np.logaddexp(0, odds).sum() - odds[positive].sum() + pull @ (line - start) / 2
        return value, (expit(odds) - positive) @ inputs + pull

    return minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(0.1, None), (None, None)]).x


def rank(scores: np.ndarray, labels: np.ndarray, top: int) -> list[Suggestions]:
    """Up to `top` each of blanks that look present, absent labels that do, and present labels that look absent.

    To look present, an image must outscore half of the class's known positives. To look absent, it must score below
    half of the other images.
    """
    looks_present, looks_absent = np.zeros((2, *labels.shape), bool)
    for column in range(labels.shape[1]):
        own, positive = scores[:, column], labels[:, column] == 1
        if positive.any() and not positive.all():
            looks_present[:, column] = own > np.median(own[positive])
            looks_absent[:, column] = own < np.median(own[~positive])
    found = []
    for current, suggested, looks in ((0, 1, looks_present), (-1, 1, looks_present), (1, -1, looks_absent)):
        rows, columns = np.nonzero(looks & (labels == current))
        best = np.argsort(-suggested * scores[rows, columns], kind="stable")[:top]
        found.append(Suggestions(current, suggested, rows[best], columns[best]))
    return found


def review_lines(cell: Cell, scores: Scores, top: int, with_test_rows: bool) -> list[Line]:
    from scipy.special import expit

    dataset = cell.data.dataset
    splits = [dataset.train, dataset.test][: 1 + with_test_rows]
    logits = np.concatenate(calibrated(scores, np.asarray(cell.mask.visible))[: len(splits)])
    labels = np.concatenate([cell.mask.visible, dataset.test.labels][: len(splits)])
    files = [None if isinstance(image, np.ndarray) else image for split in splits for image in split.images]
    names = _names(cell, files)
    return [
        Line(
            image=names[row],
            name=dataset.classes[column],
            current=kind.current,
            suggested=kind.suggested,
            score=float(expit(logits[row, column])),
            split="train" if row < len(dataset.train) else "test",
            file=files[row],
        )
        for kind in rank(logits, labels, top)
        for row, column in zip(kind.rows.tolist(), kind.columns.tolist(), strict=True)
    ]


def _names(cell: Cell, files: Sequence[str | None]) -> list[str]:
    """Each image as its table writes it; without a table, its path or its number."""
    origin, options, written = cell.origin, cell.data.options, dict[str, str]()
    if origin.table:
        table = table_reader(Path(origin.table), cell.data.name, read_label_values(origin.label_values))
        content = open_table(table, options)
        _, paths, owners = images_of(content, Path(origin.data_root) if origin.data_root else None)
        for text, image in zip(content.texts["image"], owners.tolist(), strict=True):
            written.setdefault(paths[image], text)
    return [written.get(file, file) if file else f"image {row}" for row, file in enumerate(files)]
