"""A paired difference between two methods, with an interval that holds together with those of its family.

Each pair has its own variance, so methods may differ in their noise and in how alike they are.
"""

import bisect
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.95
EQUIVALENT = 0.5
"""In points of the metric. Two methods are equivalent if their difference is surely smaller."""
MOST_SEEDS = 10_000
_LEAST_LOG_TAIL = math.log(1e-17)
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
    bias: float = 0
    """How far its mean may be off for a cause that no noise shows."""
    others: Sequence["Difference"] = ()
    """The same difference with blank labels read in other ways. Its interval spans theirs."""
    sample: int = 0
    """The size of the random sample of fully labelled rows that it rests on, or 0 for all rows."""
    is_withheld: bool = False
    """Whether blanks that could not be read might reverse it, whatever its interval."""

    @property
    def readings(self) -> list["Difference"]:
        return [self, *self.others]

    @property
    def _tail(self) -> float:
        return (1 - CONFIDENCE ** (1 / self.comparisons)) / 2

    def _margin_at(self, tail: float) -> float:
        """The sources' margins add in quadrature (Banerjee, 1960). With few seeds, Welch's interval is too narrow."""
        margins = (_quantile(noise.freedom, tail) * math.sqrt(noise.variance) for noise in self.noises)
        return self.bias + math.hypot(*margins)

    @cached_property
    def margin(self) -> float:
        """Half the interval's width, under this reading alone."""
        return round(self._margin_at(self._tail), 12)

    @property
    def low(self) -> float:
        return min(gap.mean - gap.margin for gap in self.readings)

    @property
    def high(self) -> float:
        return max(gap.mean + gap.margin for gap in self.readings)

    def no_surer_than(self, variance: float) -> "Difference":
        first, *others = self.noises
        return replace(self, noises=[first._replace(variance=max(first.variance, variance)), *others])

    def interval(self, digits: int = 2) -> str:
        return f"{self.low:+.{digits}f} to {self.high:+.{digits}f}"

    @property
    def distinct(self) -> bool:
        return (self.low > 0 or self.high < 0) and not self.is_withheld

    @property
    def verdict(self) -> Verdict:
        if self.distinct:
            return "better" if self.mean > 0 else "worse"
        return "equivalent" if max(-self.low, self.high) <= EQUIVALENT and not self.is_withheld else "undecided"

    @property
    def p_value(self) -> float:
        """Adjusted for the family, so that it is under 0.05 exactly if the interval leaves out 0."""
        if self.is_withheld:
            return math.nan
        return max(gap._p_value() if gap.mean * self.mean > 0 else 1.0 for gap in self.readings)

    def _p_value(self) -> float:
        from scipy.optimize import brentq

        def beyond_zero(log_tail: float) -> float:
            return self._margin_at(math.exp(log_tail)) - abs(self.mean)

        if abs(self.mean) <= self.bias:
            return 1.0
        if beyond_zero(_LEAST_LOG_TAIL) <= 0:
            return 0.0
        tail = math.exp(brentq(beyond_zero, _LEAST_LOG_TAIL, math.log(0.5)))
        return 1 - (1 - 2 * tail) ** self.comparisons

    @property
    def seeds_needed(self) -> int | None:
        """About how many would make the margin `EQUIVALENT`, if they vary as these did and searches keep in step."""
        variance, freedom, seeds = self.noises[0]
        if len(self.noises) > 1 or not seeds or self.others or self.is_withheld:
            return None

        def is_enough(more: int) -> bool:
            growth = more / seeds
            return _quantile((freedom + 1) * growth - 1, self._tail) * math.sqrt(variance / growth) <= EQUIVALENT

        return bisect.bisect_left(range(MOST_SEEDS), True, lo=seeds, key=is_enough)

    def margin_with(self, image_variance: float) -> float:
        """On full labels, if the test images, which are its last source of noise, added this variance."""
        noises = [*self.noises[:-1], self.noises[-1]._replace(variance=image_variance)]
        return replace(self, noises=noises, bias=0).margin


def seed_noises(differences: np.ndarray, deals: Iterable[Sequence[Hashable]]) -> list[Noise]:
    """The noise of seeds and of tuning. A deal names each seed's search, and seeds that share one share its luck.

    Where two methods' seeds were dealt differently, each deal is a source. That counts the seeds' own noise twice, and
    errs on the safe side. A single search shows no luck, so the interval then holds only for its hyperparameters.
    """
    each_seed = tuple(range(len(differences)))
    # Each search is named by its first seed, so that equal deals are one.
    clusterings = {tuple(map(deal.index, deal)) for deal in deals if len(set(deal)) > 1} | {each_seed}

    def lies_within(finer: tuple[int, ...], coarser: tuple[int, ...]) -> bool:
        return finer != coarser and len(set(zip(finer, coarser, strict=True))) == len(set(finer))

    widest = [one for one in sorted(clusterings) if not any(lies_within(one, other) for other in clusterings)]
    return [_jackknife(differences, clusters) for clusters in widest]


def _jackknife(differences: np.ndarray, clusters: tuple[int, ...]) -> Noise:
    """From how far the mean moves when each cluster is left out. For clusters of one size, it is Student's t."""
    moves, scale, freedom = _jackknife_design(clusters)
    return Noise(float(scale * np.square(moves @ differences).sum()), freedom, len(clusters))


@cache
def _jackknife_design(clusters: tuple[int, ...]) -> tuple[np.ndarray, float, float]:
    """The moves [clusters, seeds] as weights, a scale for their squares, and Satterthwaite's degrees of freedom.

    The last two are for the worst case, in which all noise is the searches'. Unequal clusters then count as fewer.
    """
    members = np.equal.outer(np.unique(clusters), clusters).astype(float)
    moves = (1 - members) / (1 - members).sum(axis=1, keepdims=True) - 1 / len(clusters)
    covariance = (moves @ members.T) @ (moves @ members.T).T
    total = np.trace(covariance)
    return moves, np.square(members.mean(axis=1)).sum() / total, total**2 / np.square(covariance).sum()


def image_noise(resampled: np.ndarray, groups: float, share: float = 1) -> Noise:
    """From a difference on bootstrap samples of so many groups of test images. Few groups vary too little."""
    kept = resampled[~np.isnan(resampled)]
    return Noise(share * float(kept.var(ddof=1)) / (1 - 1 / groups), min(len(kept), groups) - 1)


def _quantile(freedom: float, tail: float) -> float:
    from scipy.special import stdtrit  # Student's t quantile, without the second that scipy.stats takes to import

    return -float(stdtrit(freedom, tail))
