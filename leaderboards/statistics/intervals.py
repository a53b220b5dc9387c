"""Paired differences between methods, with intervals that hold together over a family of comparisons.

Each pair has its own variance, so methods may differ in their noise and in how alike they are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.95
EQUIVALENT = 0.5
"""In points of the metric. Two methods are equivalent if their difference is surely smaller."""
MOST_SEEDS = 10_000
Verdict = Literal["better", "worse", "equivalent", "undecided"]


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    p_value: float
    """Adjusted for the family, so that it is under 0.05 exactly if the interval leaves out 0."""
    seeds: int = 0
    """That the interval is over. 0 if it covers test images, which more seeds would not narrow."""
    tail: float = 0.025

    @property
    def margin(self) -> float:
        """Half the interval's width."""
        return (self.high - self.low) / 2

    @property
    def distinct(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def verdict(self) -> Verdict:
        if self.distinct:
            return "better" if self.low > 0 else "worse"
        return "equivalent" if self.low >= -EQUIVALENT and self.high <= EQUIVALENT else "undecided"

    @property
    def seeds_needed(self) -> int | None:
        """About how many would make the margin `EQUIVALENT`, if they vary as these did."""
        if self.seeds < 2:
            return None
        shares = _margin_shares(self.seeds, self.tail)
        return self.seeds + min(int((self.margin * shares > EQUIVALENT).sum()), len(shares) - 1)


class Noise(NamedTuple):
    """From one source: the seeds, or the test images."""

    variance: np.ndarray
    freedom: int


class Estimates(NamedTuple):
    """Of some weighted sums of the methods' scores."""

    mean: np.ndarray
    noises: Sequence[Noise]

    def margin(self, tail: float | np.ndarray) -> np.ndarray:
        """The sources' margins add in quadrature (Banerjee, 1960). With few seeds, Welch's interval is too narrow."""
        return np.sqrt(sum(_quantile(noise.freedom, tail) ** 2 * noise.variance for noise in self.noises)).round(12)

    def chance_below(self) -> np.ndarray:
        """The one-sided p-value of a mean this low: the tail at which the margin just reaches 0."""
        from scipy.special import stdtr

        error = np.maximum(np.sqrt(sum(noise.variance for noise in self.noises)), 1e-12)
        # Each source's degrees of freedom give a bound on the tail. With one source the bounds are equal.
        bounds = [stdtr(noise.freedom, -abs(self.mean) / error).clip(1e-100) for noise in self.noises]
        low, high = np.min(bounds, axis=0), np.max(bounds, axis=0)
        while (high > low * (1 + 1e-12)).any():
            middle = np.sqrt(low * high)
            reaches = self.margin(middle) > abs(self.mean)
            low, high = np.where(reaches, middle, low), np.where(reaches, high, middle)
        return np.where(self.mean < 0, high, 1 - high)


class Sample(NamedTuple):
    """The scores of a family of methods."""

    by_seed: np.ndarray
    """[methods, seeds]"""
    over_seeds: bool = True
    resampled: np.ndarray | None = None
    """[methods, samples]: the means over seeds, on bootstrap samples of the test images."""

    def estimate(self, weights: np.ndarray) -> Estimates:
        """`weights` is [..., methods]."""
        values, noises = weights @ self.by_seed, []
        if self.over_seeds:
            noises.append(Noise(values.var(axis=-1, ddof=1) / values.shape[-1], values.shape[-1] - 1))
        if self.resampled is not None:
            kept = self.resampled[:, ~np.isnan(self.resampled).any(axis=0)]
            noises.append(Noise((weights @ kept).var(axis=-1, ddof=1), kept.shape[1] - 1))
        return Estimates(values.mean(axis=-1).round(12), noises)

    @property
    def seeds(self) -> int:
        return self.by_seed.shape[1] if self.resampled is None else 0


def against_baseline(sample: Sample, baseline: int, comparisons: int | None = None) -> list[Difference]:
    """Each method minus one that was named beforehand: paired t intervals with Šidák's correction."""
    methods = np.eye(len(sample.by_seed))
    comparisons = comparisons or len(methods) - 1
    found, tail = sample.estimate(methods - methods[baseline]), _each(1 - CONFIDENCE, comparisons) / 2
    below, margins = found.chance_below(), found.margin(tail)
    p_values = _any(2 * np.minimum(below, 1 - below), comparisons)
    return [
        Difference(float(mean), float(mean - margin), float(mean + margin), float(p_value), sample.seeds, tail)
        for mean, margin, p_value in zip(found.mean, margins, p_values, strict=True)
    ]


def against_best(sample: Sample) -> tuple[int, list[Difference]]:
    """Multiple comparisons with the best (Hsu, 1984; Edwards and Hsu, 1983). Also gives the one with the best mean.

    The best mean may be luck, so each interval is for the difference from the truly best method, whichever that is.
    It is among the contenders: those that no other method beats in a one-sided test.
    """
    size, methods = len(sample.by_seed), np.eye(len(sample.by_seed))
    best, pairs = int(sample.by_seed.mean(axis=1).argmax()), sample.estimate(methods[:, None] - methods)
    # Most of the 5 % goes to the verdicts and the lower ends. With two methods this is the usual t interval.
    share = 1 - 1 / min(size, 5)
    tail, upper_tail = (_each((1 - CONFIDENCE) * own, size - 1) for own in (share, 1 - share))
    p_values = np.minimum(_any(pairs.chance_below().min(axis=1), size - 1) / share, 1)
    is_worse = p_values < 1 - CONFIDENCE
    rivals = ~is_worse & ~np.eye(size, dtype=bool)
    lows = np.where(rivals, pairs.mean - pairs.margin(tail), np.inf).min(axis=1)
    highs = np.where(rivals, pairs.mean + pairs.margin(upper_tail), -np.inf).max(axis=1)
    # The interval of a method that is surely not the best is open at 0.
    highs = np.where(is_worse, np.minimum(highs, math.nextafter(0, -1)), highs)
    lows[best] = highs[best] = 0
    return best, [
        Difference(float(mean), float(low), float(high), float(p_value), sample.seeds, tail)
        for mean, low, high, p_value in zip(pairs.mean[:, best], lows, highs, p_values, strict=True)
    ]


def _each(chance: float, tests: int) -> float:
    """The level of each test, for that chance of an error in any."""
    return 1 - (1 - chance) ** (1 / max(tests, 1))


def _any(chances: np.ndarray, tests: int) -> np.ndarray:
    return -np.expm1(max(tests, 1) * np.log1p(-np.minimum(chances, 1 - 1e-16)))


@cache
def _margin_shares(seeds: int, tail: float) -> np.ndarray:
    """The margin with `seeds`, `seeds + 1` and so on up to `MOST_SEEDS`, as a share of the first."""
    counts = np.arange(seeds, max(MOST_SEEDS, seeds) + 1)
    margins = _quantile(counts - 1, tail) / np.sqrt(counts)
    return margins / margins[0]


def _quantile(freedom: int | np.ndarray, tail: float | np.ndarray) -> np.ndarray:
    from scipy.special import stdtrit  # Student's t quantile, without the second that scipy.stats takes to import

    return -stdtrit(freedom, tail)


def average_ranks(conditions: Sequence[Sequence[float]]) -> list[float]:
    """Each method's mean rank, 1 for the highest score, from one list of scores a condition. Ties share ranks."""
    from scipy.stats import rankdata

    return rankdata(-np.array(conditions), axis=1).mean(axis=0).tolist()
