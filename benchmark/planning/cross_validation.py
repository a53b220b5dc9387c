"""The search of a shortlist: each set of values is judged on every training image in turn."""

from collections.abc import Sequence

import numpy as np

from ..base.hashing import digest
from ..method.search_space import Axis, Point, Space
from ..results.migrations import mask_identity
from ..results.schema import Tuning
from ..results.selection import DEFAULT_RULE, RULES, best_challenger, is_flattered
from .building import with_values
from .cells import Cell
from .folds import FOLDS, on_masks
from .inputs import MaskedLabels
from .search import Outcome, Rounds, Search, Trial

_EDGE = 0.25
"""The share of a range, at each end, from which the search steps outwards; and the length of that step."""
_MOST_EXTENSIONS = 2


def cross_validation(
    cell: Cell, folds: Sequence[MaskedLabels], space: Space, defaults: Point, budget: int, is_baseline: bool
) -> Search:
    """`cell` has the default values, and all training images."""
    splits = on_masks(with_values(cell, {"validation": 1 / FOLDS}), folds)
    split = digest(cell.mask.description.hash, [mask_identity(fold.setting, fold.description) for fold in folds])
    about = Tuning(split=split, is_baseline=is_baseline)
    return Search(space, defaults, _propose, budget, cell.seed, splits, _winner, about=about)


def _propose(search: Search, rounds: Rounds) -> list[Trial]:
    if rounds:
        points = _beyond(search, rounds) if len(rounds) <= _MOST_EXTENSIONS else []
    else:
        points = search.optimiser.first(search.budget)
    return [Trial(values, split, keeps_scores=True) for values in points for split in range(len(search.splits))]


def _candidates(search: Search, rounds: Rounds) -> list[list[Outcome]]:
    """For each set of values, its trials on the folds. The defaults come first."""
    outcomes, folds = [outcome for trials in rounds for outcome in trials], len(search.splits)
    return [outcomes[start : start + folds] for start in range(0, len(outcomes), folds)]


def _winner(search: Search, rounds: Rounds) -> list[Outcome]:
    """The defaults, unless other values beat them by more than luck would. If all failed, their cell will say why."""
    candidates = _candidates(search, rounds)
    whole = [folds for folds in candidates if all(record.status == "done" for _, record in folds)]
    if not whole:
        return candidates[0]
    evaluations = [[record.evaluations[0] for _, record in folds] for folds in whole]
    kept = np.flatnonzero(~is_flattered(evaluations))
    merits = [list(map(RULES[DEFAULT_RULE].merit, evaluations[place])) for place in kept]
    return whole[kept[best_challenger(merits, incumbent=0)]]


def _beyond(search: Search, rounds: Rounds) -> list[Point]:
    """Where the best value is the highest or lowest that was tried, a wider range may score more."""
    best = _winner(search, rounds)[0].trial.values
    tried = [folds[0].trial.values for folds in _candidates(search, rounds)]
    if best == tried[0]:
        return []
    point = dict(best)
    for name, span in search.space.items():
        if not (axis := Axis(span)).is_choice:
            place, places = axis.place(best[name]), [axis.place(other[name]) for other in tried]
            if place == max(places) and place > 1 - _EDGE:
                point[name] = axis.value(place + _EDGE)
            elif place == min(places) and place < _EDGE:
                point[name] = axis.value(place - _EDGE)
    return [point] if point not in tried and search.is_valid(point) else []
