"""A paired difference between two methods, with an interval that holds together with those of its family.

Each pair has its own variance, so methods may differ in their noise and in how alike they are.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.95
EQUIVALENT = 0.5
"""In points of the metric. Two methods are equivalent if their difference is surely smaller."""
MOST_SEEDS = 10_000
Verdict = Literal["better", "worse", "equivalent", "undecided"]


class Noise(NamedTuple):
    """What one source adds to the variance of a mean difference, and how well that is known."""

    variance: float
    freedom: float
    seeds: int = 0
    """That it was estimated from. 0 for the test images, whose noise more seeds would not narrow."""


@dataclass(frozen=True)
class Difference:
    mean: float
    noises: Sequence[Noise]
    comparisons: int
    """The size of its family. Šidák's correction makes all their intervals hold at once."""

    @property
    def _tail(self) -> float:
        return (1 - CONFIDENCE ** (1 / self.comparisons)) / 2

    def _margin_at(self, tail: float) -> float:
        """The sources' margins add in quadrature (Banerjee, 1960). With few seeds, Welch's interval is too narrow."""
        return math.hypot(*(_quantile(noise.freedom, tail) * math.sqrt(noise.variance) for noise in self.noises))

    @cached_property
    def margin(self) -> float:
        """Half the interval's width."""
        return round(self._margin_at(self._tail), 12)

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def distinct(self) -> bool:
        return abs(self.mean) > self.margin

    @property
    def verdict(self) -> Verdict:
        if self.distinct:
            return "better" if self.mean > 0 else "worse"
        return "equivalent" if abs(self.mean) + self.margin <= EQUIVALENT else "undecided"

    @property
    def p_value(self) -> float:
        """Adjusted for the family, so that it is under 0.05 exactly if the interval leaves out 0."""
        from scipy.special import stdtr

        error = max(math.sqrt(sum(noise.variance for noise in self.noises)), 1e-12)
        # Bisect for the tail at which the margin just reaches 0. Each source's degrees of freedom give a bound on it.
        bounds = [max(float(stdtr(noise.freedom, -abs(self.mean) / error)), 1e-100) for noise in self.noises]
        low, high = min(bounds), max(bounds)
        while high > low * (1 + 1e-12):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._margin_at(middle) > abs(self.mean) else (low, middle)
        return -math.expm1(self.comparisons * math.log1p(-2 * high)) if high < 0.5 else 1.0

    @property
    def seeds_needed(self) -> int | None:
        """About how many would make the margin `EQUIVALENT`, if they vary as these did and searches keep in step."""
        variance, freedom, seeds = self.noises[0]
        if len(self.noises) > 1 or not seeds:
            return None
        shares = _margin_shares(seeds, freedom, self._tail)
        return seeds + min(int((math.sqrt(variance) * shares > EQUIVALENT).sum()), len(shares) - 1)


def seed_noises(differences: np.ndarray, deals: Iterable[Sequence[Hashable]]) -> list[Noise]:
    """The noise of seeds and of tuning. A deal names each seed's search, and seeds that share one share its luck.

    Where two methods' seeds were dealt differently, each deal is a source. That counts the seeds' own noise twice, and
    errs on the safe side. A single search shows no luck, so the interval then holds only for its hyperparameters.
    """
    each_seed = tuple(range(len(differences)))
    clusterings = {_numbered(deal) for deal in deals if len(set(deal)) > 1} | {each_seed}

    def lies_within(finer: tuple[int, ...], coarser: tuple[int, ...]) -> bool:
        return finer != coarser and len(set(zip(finer, coarser, strict=True))) == len(set(finer))

    widest = [one for one in sorted(clusterings) if not any(lies_within(one, other) for other in clusterings)]
    return [_jackknife(differences, clusters) for clusters in widest]


def _numbered(deal: Sequence[Hashable]) -> tuple[int, ...]:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(search, len(numbers)) for search in deal)


def _jackknife(differences: np.ndarray, clusters: tuple[int, ...]) -> Noise:
    """From how far the mean moves when each cluster is left out. For clusters of one size, it is Student's t."""
    moves, scale, freedom = _jackknife_design(clusters)
    return Noise(float(scale * np.square(moves @ differences).sum()), freedom, len(clusters))


@cache
def _jackknife_design(clusters: tuple[int, ...]) -> tuple[np.ndarray, float, float]:
    """The moves [clusters, seeds] as weights, a scale for their squares, and Satterthwaite's degrees of freedom.

    The last two are for the worst case, in which all noise is the searches'. Unequal clusters then count as fewer.
    """
    members = np.eye(max(clusters) + 1)[:, list(clusters)]
    moves = (1 - members) / (1 - members).sum(axis=1, keepdims=True) - 1 / len(clusters)
    covariance = (moves @ members.T) @ (moves @ members.T).T
    total = np.trace(covariance)
    return moves, np.square(members.mean(axis=1)).sum() / total, total**2 / np.square(covariance).sum()


def image_noise(resampled: np.ndarray, groups: float) -> Noise:
    """From a difference on bootstrap samples of so many groups of test images. Few groups vary too little."""
    kept = resampled[~np.isnan(resampled)]
    return Noise(float(kept.var(ddof=1)) / (1 - 1 / groups), min(len(kept), groups) - 1)


@cache
def _margin_shares(seeds: int, freedom: float, tail: float) -> np.ndarray:
    """The margin with `seeds`, `seeds + 1` and so on up to `MOST_SEEDS`, in standard errors of the first."""
    growth = np.arange(seeds, max(MOST_SEEDS, seeds) + 1) / seeds
    return _quantile((freedom + 1) * growth - 1, tail) / np.sqrt(growth)


def _quantile(freedom: float | np.ndarray, tail: float) -> np.ndarray:
    from scipy.special import stdtrit  # Student's t quantile, without the second that scipy.stats takes to import

    return -stdtrit(freedom, tail)
