"""`--tune`: one search for each method and condition, whose winner every seed then trains with.

A search explores on one seed, in rounds. Its best few values then train on fresh seeds, with other masks and
validation images, and the best mean wins. It holds no state: given the trials' records, it replays to the same end.
"""

import dataclasses
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ..base.errors import InputError
from ..base.hashing import digest
from ..method.objective import prepare
from ..method.proposals import Point, Proposer
from ..method.search_space import Space
from ..results.schema import Evaluation, Record, Tuning
from .cells import Cell, Prepared, TrialRole
from .trials import try_constructor

_FIRST_SEED, _SEEDS_APART = 10**9, 100
_MOST_FINALISTS = 3
_HOPELESS = 0.9
"""A trial is pruned if, a third of the way in, it scores less than this share of what the best trial had by then."""


def tuning_seeds(tune_seed: int, budget: int) -> list[int]:
    """The seed of the exploration, and then the finalists'. A larger budget averages over more."""
    first = _FIRST_SEED + _SEEDS_APART * tune_seed
    return list(range(first, first + 1 + max(1, budget // 16)))


def merit(evaluation: Evaluation) -> float:
    """What a search maximises. It sees only the validation labels that the setting left."""
    scores = evaluation.validation
    value = scores.get("soft_recall", scores.get("known_mAP"))  # sparse labels have only the second
    return math.nan if value is None else value


class Result(NamedTuple):
    values: Point
    tuning: Tuning


@dataclass(frozen=True, eq=False)
class Search:
    templates: Sequence[Cell]
    """For each of its seeds, the cell with the default values and with validation images held out."""
    space: Space
    defaults: Point
    budget: int
    """In trials of full length. A pruned trial costs only the epochs that it ran."""
    seed: int
    sweep: Mapping[str, list[Any]] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        return digest([cell.id for cell in self.templates], dict(self.space), self.budget, self.seed)

    @property
    def finalists(self) -> int:
        return min(_MOST_FINALISTS, max(1, self.budget // 4))

    @property
    def has_choices(self) -> bool:
        return any(not isinstance(span, list) or len(span) > 1 for span in self.space.values())

    def typical_trials(self) -> list[Cell]:
        """As many trials as it may run, all with the defaults, for estimates."""
        finals = [self._trial(seed, self.defaults, TrialRole(keeps_scores=True)) for seed in self.templates[1:]]
        if not self.has_choices:
            return finals
        finals *= self.finalists
        roles = [TrialRole(stop_below=-number) for number in range(self.budget - len(finals))]  # to tell them apart
        return [*(self._trial(self.templates[0], self.defaults, role) for role in roles), *finals]

    def run(self) -> Generator[list[Cell], list[Record], Result]:
        """Yields each round's trials, and is sent their records."""
        proposer = Proposer(self.space, self.defaults, self.seed, self._is_valid)
        points, records = yield from self._explore(proposer)
        scores = {place: [_final_merit(record)] for place, record in enumerate(records) if record.status == "done"}
        finalists = sorted(scores, key=lambda place: -_mean(scores[place]))[: self.finalists]
        if not finalists:  # the defaults stand, and their cells will say why, if they fail
            points, finalists, scores = [*points, *proposer.first(1)], [len(points)], {len(points): []}
        pairs = [(place, seed) for place in finalists for seed in self.templates[1:]]
        last = self.templates[-1]
        again = yield [self._trial(seed, points[place], TrialRole(keeps_scores=seed is last)) for place, seed in pairs]
        for (place, _), record in zip(pairs, again, strict=True):
            scores[place].append(_final_merit(record) if record.status == "done" else -math.inf)
        winner = max(finalists, key=lambda place: _mean(scores[place]))
        trial = again[pairs.index((winner, last))]
        return Result(points[winner], self._describe(trial, [*records, *again], max(len(records), 1)))

    def _explore(self, proposer: Proposer) -> Generator[list[Cell], list[Record], tuple[list[Point], list[Record]]]:
        template, points, records = self.templates[0], list[Point](), list[Record]()
        left: float = self.budget - self.finalists * len(self.templates[1:]) if self.has_choices else 0
        proposed = proposer.first(min(int(left), max(3, self.budget // 3))) if left >= 1 else []
        stop_below: float | None = None
        while proposed:
            found = yield [self._trial(template, point, TrialRole(stop_below)) for point in proposed]
            points, records = [*points, *proposed], [*records, *found]
            left -= (
                sum(len(record.epochs) if record.status == "pruned" else _epochs(record) for record in found)
                / template.recipe.epochs
            )
            finished = [record for record in records if not math.isnan(_final_merit(record))]
            if not finished and all(record.status != "pruned" for record in found):
                break  # the method declines, or the validation labels hold nothing to judge by
            best = max(finished, key=_final_merit, default=None)
            stop_below = round(_HOPELESS * _early_merit(best), 4) if best else None
            scores = [_forecast(record, best) for record in records]
            proposed = proposer.further(points, scores, min(int(left + 1e-9), max(2, self.budget // 5)))
        return points, records

    def _trial(self, template: Cell, point: Point, role: TrialRole) -> Cell:
        def as_trial(cell: Cell, own: TrialRole) -> Cell:
            recipe = dataclasses.replace(cell.recipe, evaluate_every=math.ceil(cell.recipe.epochs / 3))
            stage = cell.first_stage and dataclasses.replace(as_trial(cell.first_stage, TrialRole()), requested=False)
            return dataclasses.replace(cell, recipe=recipe, trial=own, first_stage=stage)

        return as_trial(with_values(template, point), role)

    def _is_valid(self, point: Point) -> bool:
        try:
            with_values(self.templates[0], point)
        except InputError:  # past the edge of a range, a value may be outside its option's type
            return False
        return True

    def _describe(self, trial: Record, records: Sequence[Record], tried: int) -> Tuning:
        last = {own.weights: own.validation for own in trial.evaluations} if trial.status == "done" else {}
        per_epoch = self.templates[0].steps_per_epoch
        return Tuning(
            search=self.id,
            trials=self.budget,
            seed=self.seed,
            sweep=dict(self.sweep),
            validation_share=self.templates[0].recipe.validation,
            tried=tried,
            steps=sum(len(record.epochs) * per_epoch for record in records),
            trial=Path(trial.folder).name if last else None,
            split=digest(trial.mask.hash, trial.seed, trial.mask.validation_images),
            validation=last,
        )


def with_values(cell: Cell, point: Point) -> Cell:
    """`cell` with other values for some names: `FIELD` for the recipe, and `METHOD.OPTION` for its method."""
    of_method = {name.rpartition(".")[2]: value for name, value in point.items() if "." in name}
    options = cell.method.resolve_options(cell.data.family, {**cell.options, **of_method})
    try_constructor(cell.method, options)
    prepared = cell.prepared
    if any(piece.arguments(options) != piece.arguments(cell.options) for piece in cell.method.preparations):
        prepared = Prepared.of(prepare(cell.method, options, cell.data.dataset.classes, cell.backbone, download=False))
    of_recipe = {name: value for name, value in point.items() if "." not in name}
    return dataclasses.replace(
        cell,
        recipe=cell.recipe.with_values(of_recipe),
        options=options,
        prepared=prepared,
        first_stage=cell.first_stage and with_values(cell.first_stage, of_recipe),
    )


def with_result(cell: Cell, result: Result) -> Cell:
    """The cell that trains with a search's winner."""
    return dataclasses.replace(with_values(cell, result.values), search=None, tuning=result.tuning)


def _epochs(record: Record) -> int:
    return record.recipe.values["epochs"]


def _merits(record: Record) -> list[float]:
    return [round(merit(evaluation), 4) for evaluation in record.evaluations if evaluation.weights == "raw"]


def _early_merit(record: Record) -> float:
    return next(iter(_merits(record)), math.nan)


def _final_merit(record: Record) -> float:
    return _merits(record)[-1] if record.status == "done" else math.nan


def _forecast(record: Record, best: Record | None) -> float:
    """A pruned trial is taken to stay as far behind the best as it was."""
    if record.status == "done" or best is None or not _early_merit(best) > 0:
        return _final_merit(record)
    return (
        _final_merit(best) * min(_early_merit(record) / _early_merit(best), _HOPELESS) if _merits(record) else math.nan
    )


def _mean(scores: Sequence[float]) -> float:
    """Over the seeds whose validation labels could be scored."""
    defined = [score for score in scores if not math.isnan(score)]
    return fmean(defined) if defined else -math.inf
