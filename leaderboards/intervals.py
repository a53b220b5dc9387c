"""Paired differences between methods, with intervals that hold together across the comparisons of one column."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plbench.base.hashing import generator_for
from plbench.base.labels import Labels, known_entries

CONFIDENCE = 0.95
RESAMPLES = 400


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float
    """Half the interval's width."""

    @property
    def is_real(self) -> bool:
        return abs(self.mean) > self.margin


def _tail(comparisons: int) -> float:
    """Bonferroni: all of the intervals cover at once with probability at least `CONFIDENCE`."""
    return 1 - (1 - CONFIDENCE) / (2 * max(comparisons, 1))


def over_seeds(ours: Mapping[int, float], theirs: Mapping[int, float], comparisons: int) -> Difference | None:
    """A paired t interval over the seeds that both have. None with fewer than two."""
    differences = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    if len(differences) < 2:
        return None
    from scipy.special import stdtrit  # Student's t quantile, without the second that scipy.stats takes to import

    error = float(np.std(differences, ddof=1)) / math.sqrt(len(differences))
    return Difference(statistics.fmean(differences), float(stdtrit(len(differences) - 1, _tail(comparisons))) * error)


def over_images(observed: float, ours: np.ndarray, theirs: np.ndarray, comparisons: int) -> Difference:
    """A normal interval around the `observed` difference, from two methods' `resampled_map`."""
    from scipy.special import ndtri

    return Difference(observed, float(ndtri(_tail(comparisons)) * np.nanstd(ours - theirs, ddof=1)))


def resampled_map(scores: np.ndarray, labels: Labels, resamples: int = RESAMPLES) -> np.ndarray:
    """mAP on bootstrap samples of the images. The samples depend on their number alone, so methods are paired."""
    from scipy.sparse import csr_array

    images = labels.shape[0]
    rng = generator_for("bootstrap", images)
    counts = np.empty((images, resamples), np.float32)
    for sample in range(resamples):
        counts[:, sample] = np.bincount(rng.integers(images, size=images), minlength=images)
    rows, columns, values = known_entries(labels)
    scores = scores[rows, columns] if scores.ndim == 2 else scores
    order = np.argsort(columns, kind="stable")
    total, classes = np.zeros(resamples), np.zeros(resamples)
    for own in np.split(order, np.bincount(columns).cumsum()[:-1]):
        positive = values[own] == 1
        if not positive.any():
            continue
        # Each image joins the level of the best positive that does not score above it.
        levels = np.unique(-scores[own][positive])
        level = levels.searchsorted(-scores[own])
        hits, retrieved = (
            (csr_array((kept.astype(np.float32), (level, rows[own])), shape=(len(levels) + 1, images)) @ counts)[:-1]
            for kept in (positive, np.ones_like(positive))
        )
        found = hits.sum(axis=0)
        total += (hits * hits.cumsum(axis=0) / np.maximum(retrieved.cumsum(axis=0), 1)).sum(axis=0) / np.maximum(
            found, 1
        )
        classes += found > 0
    return 100 * total / np.where(classes > 0, classes, np.nan)


def average_ranks(conditions: Sequence[Sequence[float]]) -> list[float]:
    """Each method's mean rank, 1 for the highest score, from one list of scores a condition. Ties share ranks."""
    from scipy.stats import rankdata

    return rankdata(-np.array(conditions), axis=1).mean(axis=0).tolist()
