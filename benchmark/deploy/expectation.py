"""The precision and recall to expect on new images, at each threshold, from held-out rows that have blanks."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ..base.annotation import Annotation
from ..base.hashing import generator_for
from .calibration import Calibration, Calibrator

THRESHOLDS = np.arange(1, 1000) / 1000
_REFITS, _T_QUANTILE = 16, 2.12
_MOST_ALLOWANCE, _COMMONEST_CLASSES = 0.3, 100
_LABELS_OF_DOUBT = 5
"""Refits agree if a handful of labels all do, which proves little. So a range spans at least this many labels."""


class Estimates(NamedTuple):
    """Shares, one for each threshold, and the ends of their 95 % ranges."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Expectation(NamedTuple):
    thresholds: np.ndarray
    precision: Estimates
    recall: Estimates
    smooth_f1: np.ndarray
    """By the probabilities alone, so that the luck of a few labels does not move its peak."""


def expect(
    calibrator: Calibrator,
    calibration: Calibration,
    logits: np.ndarray,
    labels: np.ndarray,
    units: np.ndarray,
    thresholds: np.ndarray = THRESHOLDS,
) -> Expectation:
    """Each blank counts with its chance of being present. `units` are equal for the rows of one group.

    The ranges come from refits on random halves of the groups, which vary about the whole as it does about the truth.
    """
    odds = calibration.log_odds(logits)
    reached = logit(thresholds).searchsorted(odds, side="right")

    def above(rows: np.ndarray | slice, weights: np.ndarray | None = None) -> np.ndarray:
        """The sum over all labels, and then over those that reach each threshold."""
        sums = np.bincount(reached[rows].ravel(), None if weights is None else weights.ravel(), len(thresholds) + 1)
        return sums[::-1].cumsum()[::-1]

    def shares(rows: np.ndarray | slice, fitted: Calibration) -> np.ndarray:
        present = above(rows, fitted.chances(logits[rows], labels[rows]))
        return np.stack([present[1:] / above(rows)[1:].clip(1), present[1:] / present[0].clip(1e-9)])

    everything, rng = slice(None), generator_for("expectation")
    units = np.unique(units, return_inverse=True)[1]
    whole, errors = shares(everything, calibration), []
    for _ in range(_REFITS):
        half = rng.permutation(units.max() + 1)[units] <= units.max() // 2
        errors.append(shares(half, calibrator.fit(logits[half], labels[half], 1 / half.mean(), rng)) - whole)

    tags, likely = above(everything)[1:], above(everything, expit(odds))
    sizes = np.stack([tags, np.full(len(tags), np.inf)]).clip(max=(labels == 1).sum()).clip(1)
    of_refits = _T_QUANTILE**2 * np.mean(np.square(errors), axis=0)
    allowance = _allowance(calibrator.annotation, labels)
    if calibrator.annotation.by_positive:
        allowance = max(allowance, min(_dependence(expit(odds), labels), _MOST_ALLOWANCE))
    margins = np.sqrt(of_refits + allowance**2 + (_LABELS_OF_DOUBT / sizes) ** 2)
    precision, recall = map(Estimates, whole, (whole - margins).clip(0), (whole + margins).clip(max=1))
    return Expectation(thresholds, precision, recall, 2 * likely[1:] / (tags + likely[0]))


def _allowance(annotation: Annotation, labels: np.ndarray) -> float:
    """For the error that no refit shows, as measured on photos whose full labels are known.

    The exported model is not that of any fold. And the fewer of the likeliest tags' negatives are labelled, the more
    their number rests on the shape of the fitted lines. With one positive an image, so does the number of all others.
    """
    if annotation.by_positive and max(map(len, annotation.blocks)) == 1:
        return 0.25
    if 10 * (labels == -1).sum() < (labels == 1).sum():
        return 0.11
    return 0.08 if annotation.favours_positives else 0.04


def _dependence(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The correlation of a class's errors with those of its closest other class, averaged over the positives.

    The draw of blocks takes classes to be independent given the scores. If they come together, each drawn block shows
    many, so the other blocks seem fuller than they are. Precision is then too high by roughly this correlation.
    """
    columns = np.argsort(-(labels == 1).sum(axis=0), kind="stable")[:_COMMONEST_CLASSES]
    known, positive = labels[:, columns] != 0, labels[:, columns] == 1
    errors = (positive - probabilities[:, columns]) * known
    squares = np.square(errors).T @ known
    correlations = errors.T @ errors / (np.sqrt(squares * squares.T) + _LABELS_OF_DOUBT)
    np.fill_diagonal(correlations, 0)
    return float(correlations.max(axis=1) @ positive.sum(axis=0) / max(positive.sum(), 1))
