"""The search of `--tune`.

It explores on one seed, in rounds. Its best few values then train on fresh seeds, with other masks and validation
images, and the best mean wins.

It does not use Optuna, whose study keeps state that would have to be synchronised with the records, and cannot repeat a
trial on other validation images.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ..base.hashing import digest
from ..method.search_space import Point, Space
from ..results.schema import Record, Tuning
from ..results.selection import tuning_merit
from .cells import Cell
from .search import Outcome, Rounds, Search, Trial

FIRST_SEED, _SEEDS_APART = 10**9, 100
_MOST_FINALISTS = 3
_HOPELESS = 0.9
"""A trial is pruned if, a third of the way in, it scores less than this share of what the best trial had by then."""


def split_seeds(seed: int, budget: int) -> range:
    """For the search with this seed: that of the exploration, and then the finalists'. A larger budget has more."""
    first = FIRST_SEED + _SEEDS_APART * seed
    return range(first, first + 1 + max(1, budget // 16))


def tuning_search(
    splits: Sequence[Cell], space: Space, defaults: Point, budget: int, seed: int, about: Mapping[str, Any]
) -> Search:
    last = splits[-1].mask.description
    tuning = Tuning(split=digest(last.hash, splits[-1].seed, last.validation_images), **about)
    return Search(space, defaults, _propose, budget, seed, splits, _best_finalist, evaluations=3, about=tuning)


def _propose(search: Search, rounds: Rounds) -> list[Trial]:
    if rounds and rounds[-1][0].trial.split:  # that was the final
        return []
    if exploring := _explore(search, rounds):
        return exploring
    # If no trial finished, the defaults stand, and their cells will say why.
    finalists = [trial.values for trial, _ in _finalists(search, rounds)] or [search.start]
    last = len(search.splits) - 1
    return [Trial(values, split, keeps_scores=split == last) for values in finalists for split in range(1, last + 1)]


def _best_finalist(search: Search, rounds: Rounds) -> list[Outcome]:
    """Its trial on the last split."""

    def mean_merit(finalist: Outcome) -> float:
        records = [record for trials in rounds for trial, record in trials if trial.values == finalist.trial.values]
        return _mean([_final_merit(record) if record.status == "done" else -math.inf for record in records])

    return [max((outcome for outcome in rounds[-1] if outcome.trial.keeps_scores), key=mean_merit)]


def _finalist_count(search: Search) -> int:
    return min(_MOST_FINALISTS, max(1, search.budget // 4))


def _finalists(search: Search, rounds: Rounds) -> list[Outcome]:
    finished = [outcome for trials in rounds for outcome in trials if outcome.record.status == "done"]
    return sorted(finished, key=lambda outcome: -_mean([_final_merit(outcome.record)]))[: _finalist_count(search)]


def _explore(search: Search, rounds: Rounds) -> list[Trial]:
    """The next trials on the first split, while the budget lasts."""
    left = search.budget - _finalist_count(search) * len(search.splits[1:]) if search.has_choices else 0
    if not rounds:
        return list(map(Trial, search.optimiser.first(min(left, max(3, search.budget // 3))))) if left >= 1 else []
    points = [trial.values for trials in rounds for trial, _ in trials]
    records = [record for trials in rounds for _, record in trials]
    finished = [record for record in records if not math.isnan(_final_merit(record))]
    if not finished and all(record.status != "pruned" for _, record in rounds[-1]):
        return []  # the method declines, or the validation labels hold nothing to judge by
    spent = sum(map(_epochs_spent, records)) / search.splits[0].recipe.epochs
    best = max(finished, key=_final_merit, default=None)
    stop_below = round(_HOPELESS * _early_merit(best), 4) if best else None
    count = min(int(left - spent + 1e-9), max(2, search.budget // 5))
    proposed = search.optimiser.further(points, [_forecast(record, best) for record in records], count)
    return [Trial(values, stop_below=stop_below) for values in proposed]


def _epochs_spent(record: Record) -> int:
    return len(record.epochs) if record.status == "pruned" else record.recipe.values["epochs"]


def _merits(record: Record) -> list[float]:
    return [round(tuning_merit(evaluation), 4) for evaluation in record.evaluations if evaluation.weights == "raw"]


def _early_merit(record: Record) -> float:
    return next(iter(_merits(record)), math.nan)


def _final_merit(record: Record) -> float:
    return _merits(record)[-1] if record.status == "done" else math.nan


def _forecast(record: Record, best: Record | None) -> float:
    """A pruned trial is taken to stay as far behind the best as it was."""
    if record.status == "done" or best is None or not _early_merit(best) > 0:
        return _final_merit(record)
    if not _merits(record):
        return math.nan
    return _final_merit(best) * min(_early_merit(record) / _early_merit(best), _HOPELESS)


def _mean(scores: Sequence[float]) -> float:
    """Over the seeds whose validation labels could be scored."""
    defined = [score for score in scores if not math.isnan(score)]
    return fmean(defined) if defined else -math.inf
