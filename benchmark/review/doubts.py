"""Which known labels may be doubted. A label is evidence too, so it takes more than a model that disagrees."""

import numpy as np

_SUREST = 0.15
"""The share of the labels on which the model is surest, and is taken to be right."""
_LEAST_PRECISION = 0.75


def doubtful(odds: np.ndarray, labels: np.ndarray, suggested: int) -> np.ndarray:
    """Which labels [N, C] are likely to be wrong and to have been meant as `suggested`, by their log `odds`.

    Where the model is surest, the labels that contradict it show how often labellers err. Further down its ranking,
    the contradictions beyond that rate are its own errors. The list ends before there are too many of those.
    """
    known, result = np.flatnonzero(labels), np.zeros(labels.shape, bool)
    known = known[np.argsort(-suggested * odds.flat[known], kind="stable")]
    contradicts = labels.flat[known] != suggested
    if contradicts.all():
        return result
    against, agreeing = contradicts.cumsum(), (~contradicts).cumsum()
    surest = agreeing.searchsorted(_SUREST * agreeing[-1])
    expected_wrong = agreeing * against[surest] / agreeing[surest]
    end = np.flatnonzero(expected_wrong >= _LEAST_PRECISION * against).max() + 1
    result.flat[known[:end]] = contradicts[:end]
    return result
