"""A threshold for each class, fitted on images that the model did not train on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.arguments import read_number
from ..base.errors import InputError
from ..base.labels import Labels, count_by_class
from ..base.options import OpenShare
from ..results import metrics
from ..results.calibration import best_expected_f1_cut

_NEGATIVES_FOR_PRECISION = 10
"""With fewer in a class, tagging every image could seem to meet a target."""
_LEAST_SPREAD = 0.5
"""Of a class's logits over the images, if its name has a say in them."""


class Goal(NamedTuple):
    """What thresholds are set for: one fixed probability, a precision, or else the best F1."""

    fixed: float | None = None
    precision: float | None = None

    def check(self, labels: Labels | None) -> None:
        """Refuse a precision that the validation labels cannot measure."""
        if self.precision is not None and (obstacle := _obstacle(labels)):
            raise InputError(f"--target-precision cannot be fitted: {obstacle}, or fix one value with --threshold.")


class Thresholds(NamedTuple):
    cuts: np.ndarray
    """A logit for each class."""
    sources: list[str]
    """For each class: "own", "shared", "out of reach" or "fixed"."""
    summary: str
    is_fallback: bool = False


def read_goal(threshold: Any, precision: Any) -> Goal:
    if threshold is not None and precision is not None:
        raise InputError("--threshold and --target-precision both set the thresholds. Keep one.")
    return Goal(read_share("--threshold", threshold), read_share("--target-precision", precision))


def read_share(flag: str, value: Any) -> float | None:
    try:
        return None if value is None else read_number(value, flag, OpenShare)
    except InputError:
        raise InputError(f"Bad {flag} '{value}'. Give a share above 0 and below 1: write 0.9 for 90 %.") from None


def fit_thresholds(
    goal: Goal, classes: int, scores: np.ndarray | None, labels: Labels | None, calibrated: bool = False
) -> Thresholds:
    """`scores` are the validation images' logits, in the layout of their `labels`: log odds if `calibrated`."""
    if goal.fixed is not None:
        cuts = np.full(classes, metrics.logit(goal.fixed))
        return Thresholds(cuts, ["fixed"] * classes, f"Fixed at {goal.fixed:g}.")
    if calibrated and scores is not None and goal.precision is None:
        cut = best_expected_f1_cut(scores)
        summary = (
            f"Scores are calibrated by cross-validation. A tag needs a probability of {1 / (1 + np.exp(-cut)):.2f}, "
            "for the best overall F1."
        )
        return Thresholds(np.full(classes, cut), ["shared"] * classes, summary)
    has_blanks = isinstance(labels, np.ndarray) and not labels.all()
    if goal.precision is None and has_blanks and 10 * np.sum(labels == -1) < np.sum(labels == 1):
        # On these known labels the best F1 would tag everything, and at 0.5 most methods would tag nothing.
        filled = fit_thresholds(goal, classes, scores, np.where(labels == 1, 1, -1).astype(np.int8))
        summary = (
            "The validation labels are positives only, or nearly, so their blanks were counted as absent, which tends "
            f"to give too few tags. {filled.summary.replace('the known validation labels', 'those labels')}"
        )
        return filled._replace(summary=summary, is_fallback=True)
    if scores is None or labels is None or not metrics.can_rank(labels):
        summary = f"Left at 0.5, since none can be fitted: {_obstacle(labels)}."
        return Thresholds(np.zeros(classes), ["fixed"] * classes, summary, is_fallback=True)
    shared = _fit(goal, scores, metrics.label_values(labels), "shared")
    negatives = metrics.FEWEST_NEGATIVES if goal.precision is None else _NEGATIVES_FOR_PRECISION
    fitted = [
        _fit(goal, class_scores, class_labels, "own") if metrics.can_fit_alone(class_labels, negatives) else shared
        for class_labels, class_scores in metrics.by_class(labels, scores)
    ]
    sources = [source for _, source in fitted]
    aim = "the best F1" if goal.precision is None else f"the most recall at a precision of {100 * goal.precision:g} %"
    summary = f"Fitted on the known validation labels, for {aim}."
    if few := sum(fit is shared for fit in fitted):
        summary += (
            f" {few:,} of {classes:,} classes have under {metrics.FEWEST_POSITIVES} known positives or {negatives} "
            "negatives there, and share a threshold fitted on all classes together."
        )
    if missed := sources.count("out of reach"):
        summary += f" That precision is out of reach for {missed:,} of {classes:,}, which will seldom be tagged."
    return Thresholds(np.array([cut for cut, _ in fitted]), sources, summary)


def seldom_tagged(
    classes: Sequence[str], thresholds: Thresholds, scores: Any, taught: Labels, by_names: bool = False
) -> dict[str, int]:
    """The classes that will hardly ever be tagged, each with its known positives among the labels that it was `taught`.

    The validation images, whose logits are `scores`, get their tags under a quarter as often as those labels have them.
    """
    positives = count_by_class(taught, 1)
    is_seldom = positives == 0
    if isinstance(scores, np.ndarray) and scores.ndim == 2:  # the blanks of sparse labels are never scored
        is_seldom = 4 * (scores >= thresholds.cuts).sum(axis=0) < (positives * len(scores) / taught.shape[0]).clip(1e-9)
        if by_names:  # a name that moves the scores can tag a class that none of these images shows
            is_seldom &= (positives > 0) | (scores.std(axis=0) < _LEAST_SPREAD)
    return {classes[column]: int(positives[column]) for column in np.flatnonzero(is_seldom).tolist()}


def _fit(goal: Goal, scores: np.ndarray, labels: np.ndarray, source: str) -> tuple[float, str]:
    target = goal.precision
    cut = metrics.best_f1_cut(scores, labels) if target is None else precision_cut(scores, labels, target)
    # Out of reach, the cut lies just above all that validation has seen of the class.
    return (float(scores[labels != 0].max()) + 0.01, "out of reach") if cut is None else (cut, source)


def precision_cut(scores: np.ndarray, labels: np.ndarray, target: float) -> float | None:
    """The highest of the cuts with the most recall at the `target` precision or above."""
    cuts, passed, hits = metrics.possible_cuts(scores, labels)
    enough = hits / passed >= target
    return float(cuts[enough][hits[enough].argmax()]) if enough.any() else None


def _obstacle(labels: Labels | None) -> str | None:
    if labels is None:
        return "this cell held out no validation images. Run it with --set validation=0.2"
    if metrics.can_rank(labels):
        return None
    if (metrics.label_values(labels) == 1).any():
        return "the validation labels are positives only, which says nothing of precision. Label some absent classes"
    return "the validation images have no known positive. Label more, and run the grid again"
