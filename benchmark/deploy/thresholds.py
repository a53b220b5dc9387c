"""The probability that a tag needs. Scores are calibrated, so one threshold is best for all classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.arguments import read_number
from ..base.errors import InputError
from ..base.labels import Labels, count_by_class
from ..base.options import OpenShare
from .expectation import THRESHOLDS, Expectation

_SHORTFALL = 0.05
"""How far below a target precision its range may reach."""
_LEAST_SPREAD = 0.5
"""Of a class's logits over the images, if its name has a say in them."""


class Goal(NamedTuple):
    """What the threshold is set for: one fixed probability, a precision, or else the best F1."""

    fixed: float | None = None
    precision: float | None = None

    @property
    def candidates(self) -> np.ndarray:
        return THRESHOLDS if self.fixed is None else np.array([self.fixed])


class Threshold(NamedTuple):
    probability: float
    summary: str
    expected: dict[str, float]
    """The precision and the recall on new images, in per cent."""
    ranges: dict[str, list[float]]


def read_goal(threshold: Any, precision: Any) -> Goal:
    if threshold is not None and precision is not None:
        raise InputError("--threshold and --target-precision both set the thresholds. Keep one.")
    return Goal(read_share("--threshold", threshold), read_share("--target-precision", precision))


def read_share(flag: str, value: Any) -> float | None:
    try:
        return None if value is None else read_number(value, flag, OpenShare)
    except InputError:
        raise InputError(f"Bad {flag} '{value}'. Give a share above 0 and below 1: write 0.9 for 90 %.") from None


def choose_threshold(goal: Goal, expectation: Expectation | None) -> Threshold:
    """`expectation` is that of the goal's candidates, or None if no training label is positive."""
    if expectation is None:
        if goal.precision is not None:
            raise InputError(
                "No precision can be promised with no positive label. Label some images, or drop the flag."
            )
        return Threshold(goal.fixed or 0.5, f"A tag needs a score of {goal.fixed or 0.5:g}.", {}, {})
    if goal.precision is not None:
        place = _lowest_with_precision(goal.precision, expectation)
        aim = f"for the most recall at a precision of {100 * goal.precision:g} %"
    else:
        place, aim = int(expectation.smooth_f1.argmax()), "as asked" if goal.fixed else "for the best overall F1"
    probability = float(expectation.thresholds[place])
    estimates = {"precision": expectation.precision, "recall": expectation.recall}
    figures = {name: [round(100 * float(curve[place]), 1) for curve in curves] for name, curves in estimates.items()}
    return Threshold(
        probability,
        f"A tag needs a probability of {probability:g}, {aim}.",
        expected={name: value for name, (value, *_) in figures.items()},
        ranges={name: ends for name, (_, *ends) in figures.items()},
    )


def _lowest_with_precision(target: float, expectation: Expectation) -> int:
    precision = expectation.precision
    assured = np.minimum(precision.value, precision.low + _SHORTFALL) * (precision.low > 0)
    if assured.max() >= target:
        return int((assured >= target).argmax())
    most = np.floor(100 * assured.max()) / 100
    lower = f"ask for --target-precision {most:g}" if most else "drop --target-precision"
    raise InputError(
        f"A precision of {100 * target:g} % cannot be promised for this model and these labels, so nothing was "
        f"written. Label more images for every class, the absent ones too, use stronger features, or {lower}."
    )


def seldom_tagged(
    classes: Sequence[str], odds: np.ndarray, cut: float, taught: Labels, by_names: bool = False
) -> dict[str, int]:
    """The classes that will hardly ever be tagged, each with its known positives among the labels that it was `taught`.

    The held-out images, whose log `odds` are given, get their tags under a quarter as often as those labels have them.
    """
    positives = count_by_class(taught, 1)
    is_seldom = 4 * (odds >= cut).sum(axis=0) < (positives * len(odds) / taught.shape[0]).clip(1e-9)
    if by_names:  # a name that moves the scores can tag a class that none of these images shows
        is_seldom &= (positives > 0) | (odds.std(axis=0) < _LEAST_SPREAD)
    return {classes[column]: int(positives[column]) for column in np.flatnonzero(is_seldom).tolist()}
