"""Metrics on bootstrap samples of the test images. Related images, such as near-copies, are drawn together.

The samples depend on the number of groups alone, so methods are paired.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plbench.base.hashing import generator_for
from plbench.base.labels import Labels, known_entries
from plbench.results.metrics import metrics_of_counts

RESAMPLES = 400


class Resampled(NamedTuple):
    samples: np.ndarray
    """A score on each bootstrap sample."""
    groups: float = np.inf
    """How many groups of equal size would tell as much as those that were drawn from."""
    share: float = 1
    """Of the samples' variance, the part that full labels on these very images would take away."""


@functools.lru_cache(maxsize=2)
def _counts(groups: int) -> np.ndarray:
    """[groups, resamples]: how often each group is drawn."""
    rng, counts = generator_for("bootstrap", groups), np.empty((groups, RESAMPLES), np.float32)
    for sample in range(RESAMPLES):
        counts[:, sample] = np.bincount(rng.integers(groups, size=groups), minlength=groups)
    return counts


def _known(scores: np.ndarray, labels: Labels, groups: np.ndarray) -> tuple[np.ndarray, ...]:
    """Of each known label: its image's group, its class, its value and its score."""
    rows, columns, values = known_entries(labels)
    return groups[rows], columns, values, scores[rows, columns] if scores.ndim == 2 else scores


def _totals(bins: np.ndarray, rows: np.ndarray, size: int, counts: np.ndarray) -> np.ndarray:
    """[size, resamples]: how often the entries of each bin are drawn."""
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(rows), np.float32), (bins, rows)), shape=(size, len(counts))) @ counts


def resampled_map(scores: np.ndarray, labels: Labels, groups: np.ndarray, classes: Sequence[int] = ()) -> np.ndarray:
    """Over `classes`, or all, that a sample can score. `groups` numbers the images' groups from 0, with no gap."""
    rows, columns, values, scores = _known(scores, labels, groups)
    counts = _counts(int(groups.max()) + 1)
    ends = np.bincount(columns, minlength=labels.shape[1]).cumsum()[:-1]
    by_class = np.split(np.argsort(columns, kind="stable"), ends)
    total, scored = np.zeros(RESAMPLES), np.zeros(RESAMPLES)
    for entries in [by_class[column] for column in classes] or by_class:
        positive = values[entries] == 1
        if not positive.any():
            continue
        # Each image joins the level of the best positive that does not score above it.
        levels = np.unique(-scores[entries][positive])
        level = levels.searchsorted(-scores[entries])
        hits, drawn = (_totals(level[kept], rows[entries][kept], len(levels) + 1, counts) for kept in (positive, ...))
        positives, precisions = hits.sum(axis=0), hits.cumsum(axis=0) / np.maximum(drawn.cumsum(axis=0), 1)
        is_scored = (positives > 0) & (positives < drawn.sum(axis=0))
        total += is_scored * (hits * precisions).sum(axis=0) / np.maximum(positives, 1)
        scored += is_scored
    return 100 * total / np.where(scored > 0, scored, np.nan)


def resampled_decisions(scores: np.ndarray, labels: Labels, groups: np.ndarray, cut: Any, metric: str) -> np.ndarray:
    """One of the precision, recall and F1 scores, with `cut`, a threshold or one for each class, held fixed."""
    rows, columns, values, scores = _known(scores, labels, groups)
    counts = _counts(int(groups.max()) + 1)
    predicted, positive = scores >= (cut[columns] if isinstance(cut, np.ndarray) else cut), values == 1
    kinds = predicted & positive, predicted, positive, ~positive
    totals = [_totals(columns[kept], rows[kept], labels.shape[1], counts).T.astype(int) for kept in kinds]
    return np.array([metrics_of_counts(*sample)[metric] for sample in zip(*totals, strict=True)])
