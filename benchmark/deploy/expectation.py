"""The precision and recall to expect on new images, at each threshold, from held-out rows that have blanks."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ..base.hashing import generator_for
from .calibration import Calibration, Calibrator

THRESHOLDS = np.arange(1, 1000) / 1000
_REFITS, _T_QUANTILE = 16, 2.12
_DRIFT, _DRIFT_WITHOUT_NEGATIVES = 0.015, 0.035
"""Standard deviations of the error that no refit shows. The exported model is not that of any fold. And where blanks
hide most negatives of the likeliest tags, the number of those rests on the shape of the fitted lines."""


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

    annotation, tags = calibrator.annotation, above(everything)[1:]
    likely = above(everything, expit(odds))
    drift = _DRIFT_WITHOUT_NEGATIVES if annotation.by_positive or annotation.keep_absent == 0 else _DRIFT
    # Refits agree if a handful of tags are all right. By the rule of three, that proves little.
    sizes = np.stack([tags, np.full(len(tags), likely[0])]).clip(1)
    margins = np.sqrt(_T_QUANTILE**2 * np.mean(np.square(errors), axis=0) + (1.96 * drift) ** 2 + (3 / sizes) ** 2)
    precision, recall = map(Estimates, whole, (whole - margins).clip(0), (whole + margins).clip(max=1))
    return Expectation(thresholds, precision, recall, 2 * likely[1:] / (tags + likely[0]))
