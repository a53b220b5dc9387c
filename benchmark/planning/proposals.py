"""Where a search looks next: Bayesian optimisation with a Gaussian process, sized for a dozen trials.

A proposal is a function of the seed and of the trials so far, so a search resumes by being replayed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base.hashing import generator_for
from ..method.search_space import Axis, Point, Space, starting_point

# In units of a declared range, which runs from 0 to 1.
_LR_LENGTH, _LENGTH = 0.28, 0.6
_NEAR_EDGE, _STEP_BEYOND = 0.12, 0.3
_NOISE = 0.02
_CANDIDATES = 600


class Optimiser:
    def __init__(self, space: Space, defaults: Point, seed: int, is_valid: Callable[[Point], bool]) -> None:
        self._axes, self._start = {name: Axis(span) for name, span in space.items()}, starting_point(space, defaults)
        self._seed, self._is_valid = seed, is_valid
        self._is_choice = np.array([axis.is_choice for axis in self._axes.values()], bool)
        self._lengths = np.array([_LR_LENGTH if name == "lr" else _LENGTH for name in space])

    def first(self, count: int) -> list[Point]:
        """The defaults, and then a Latin hypercube. The draws go by name, so all methods try the same rates."""
        columns = []
        for name, axis in self._axes.items():
            rng = generator_for(self._seed, "first trials", name.rpartition(".")[2])
            shares = (rng.permutation(count - 1) + rng.uniform(0.25, 0.75, count - 1)) / max(count - 1, 1)
            columns.append(shares * len(axis.span) if axis.is_choice else shares)
        drawn = (self._point(places) for places in zip(*columns, strict=True))
        return [self._start, *self._new(drawn, [self._start], count - 1)]

    def further(self, tried: Sequence[Point], scores: Sequence[float], count: int) -> list[Point]:
        """The points of greatest expected improvement. A score is NaN for a trial that failed."""
        places, heights = np.array(list(map(self._places, tried))), _heights(np.array(scores))
        candidates = self._candidates(places[heights.argmax()], len(tried))
        proposed: list[Point] = []
        while len(proposed) < count:
            mean, spread = self._predict(places, heights, candidates)
            order = np.argsort(-_expected_improvement(mean - heights.max(), spread).round(9), kind="stable")
            if not (found := self._new(map(self._point, candidates[order]), [*tried, *proposed], 1)):
                break  # a small space is used up
            proposed += found
            # Taking the forecast for its score sends the next proposal of this round elsewhere.
            place = self._places(found[0])[None]
            places, heights = np.r_[places, place], np.r_[heights, self._predict(places, heights, place)[0]]
        return proposed

    def _candidates(self, best: np.ndarray, trials: int) -> np.ndarray:
        """Most lie around the best point. They pass the edge of a range only where that point is near it."""
        rng, shape = generator_for(self._seed, "candidates", trials), (_CANDIDATES, len(best))
        low = np.where(best < _NEAR_EDGE, best - _STEP_BEYOND, 0)
        high = np.where(best > 1 - _NEAR_EDGE, best + _STEP_BEYOND, 1)
        widths = rng.choice([0.2, 0.4, 0.8], (_CANDIDATES, 1)) * self._lengths
        numbers = np.clip(best + widths * rng.normal(size=shape), low, high)
        sizes = [len(axis.span) for axis in self._axes.values()]
        choices = np.where((rng.random(shape) < 0.5) & (best >= 0), best, rng.integers(sizes, size=shape))
        return np.where(self._is_choice, choices, numbers)

    def _predict(self, places: np.ndarray, heights: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the process. Far from every trial, it expects a poor score."""
        base, scale = (heights.mean() + heights.min()) / 2, max(heights.std(), 1e-3)
        between = self._kernel(at, places)
        weights = np.linalg.solve(self._kernel(places, places) + _NOISE * np.eye(len(places)), between.T).T
        variance = np.maximum(1 - (weights * between).sum(axis=1), 1e-12)
        return base + weights @ (heights - base), scale * np.sqrt(variance)

    def _kernel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Matérn 5/2. Any two choices are equally far apart."""
        gaps = first[:, None] - second[None]
        distance = math.sqrt(5) * np.linalg.norm(np.where(self._is_choice, gaps != 0, gaps / self._lengths), axis=2)
        return (1 + distance + distance**2 / 3) * np.exp(-distance)

    def _places(self, point: Point) -> np.ndarray:
        return np.array([axis.place(point[name]) for name, axis in self._axes.items()], float)

    def _point(self, places: Any) -> Point:
        return {name: axis.value(float(at)) for (name, axis), at in zip(self._axes.items(), places, strict=True)}

    def _new(self, points: Any, tried: Sequence[Point], most: int) -> list[Point]:
        found: list[Point] = []
        for point in points:
            if len(found) == most:
                break
            if point not in tried and point not in found and self._is_valid(point):
                found.append(point)
        return found


def _heights(scores: np.ndarray) -> np.ndarray:
    """Scores on a scale that flattens disasters, so that the fit attends to the differences near the best."""
    scores = np.nan_to_num(scores, nan=0.0)
    return -np.log1p((scores.max() - scores) / max(0.04 * scores.max(), 1e-9))


def _expected_improvement(gain: np.ndarray, spread: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    z = gain / spread
    return gain * ndtr(z) + spread * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
