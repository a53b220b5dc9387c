"""A search for hyperparameters: a proposer names the trials, they train on validation splits, and a criterion chooses.

A search holds no state. Both functions read only the rounds so far, so it resumes by replaying its trials' records.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from ..base.errors import InputError
from ..base.hashing import digest
from ..method.search_space import Point, Space, starting_point
from ..results.runs import Listing
from ..results.schema import Fold, Metrics, Result, Tuning, Variant, search_name
from .building import with_values
from .cells import Cell
from .proposals import Optimiser


class Trial(NamedTuple):
    values: Point
    split: int = 0
    stop_below: float | None = None
    keeps_scores: bool = False


class Outcome(NamedTuple):
    trial: Trial
    record: Result


Rounds = Sequence[Sequence[Outcome]]
Proposer = Callable[["Search", Rounds], list[Trial]]
"""Gives the next round's trials, or none when the search is over."""
Criterion = Callable[["Search", Rounds], Sequence[Outcome]]
"""Gives the winner's trials whose validation scores are to stand for it."""
Runner = Callable[[Sequence[Cell]], Mapping[str, Result]]
"""Gives the records of those trials that have one, by id, after running the others if it can."""


@dataclass(frozen=True, eq=False)
class Search:
    space: Space
    defaults: Point
    proposer: Proposer
    budget: int
    """In sets of values that train to the end. A pruned trial costs only the epochs that it ran."""
    seed: int
    splits: Sequence[Cell] = ()
    """For each validation split, the cell with the default values."""
    criterion: Criterion | None = None
    evaluations: int = 1
    """Of each trial, evenly spaced."""
    about: Tuning = field(default_factory=Tuning)
    """What is known of it before it runs."""

    @cached_property
    def id(self) -> str:
        return digest([cell.id for cell in self.splits], dict(self.space), self.budget, self.seed)

    @property
    def start(self) -> Point:
        return starting_point(self.space, self.defaults)

    @property
    def has_choices(self) -> bool:
        return any(not isinstance(span, list) or len(span) > 1 for span in self.space.values())

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser(self.space, self.defaults, self.seed, self.is_valid)

    def is_valid(self, values: Point) -> bool:
        try:
            with_values(self.splits[0], values)
        except InputError:  # past the edge of a range, a value may be outside its option's type
            return False
        return True

    def next_trials(self, rounds: Rounds) -> list[Trial]:
        return self.proposer(self, rounds)

    def cell_of(self, trial: Trial) -> Cell:
        def without_test(cell: Cell, stop_below: float | None = None, keeps_scores: bool = False) -> Cell:
            return dataclasses.replace(
                cell,
                recipe=dataclasses.replace(
                    cell.recipe, evaluate_every=math.ceil(cell.recipe.epochs / self.evaluations)
                ),
                first_stage=cell.first_stage and without_test(cell.first_stage),
                sees_test=False,
                stop_below=stop_below,
                keeps_scores=keeps_scores,
            )

        return without_test(with_values(self.splits[trial.split], trial.values), trial.stop_below, trial.keeps_scores)

    def winner(self, rounds: Rounds) -> tuple[Point, Tuning]:
        assert self.criterion is not None
        judged, outcomes = self.criterion(self, rounds), [outcome for trials in rounds for outcome in trials]
        is_whole = all(record.status == "done" for _, record in judged)
        folds = [
            Fold(trial=record.folder.name, validation={item.weights: item.validation for item in record.evaluations})
            for _, record in (judged if is_whole else ())
        ]
        kinds, per_epoch = folds[0].validation if folds else (), self.splits[0].steps_per_epoch
        found = {
            "search": search_name(self.seed),
            "trials": self.budget,
            "seed": self.seed,
            "validation_share": self.splits[0].recipe.validation,
            "tried": len({repr(trial.values) for trial, _ in outcomes}),
            "steps": sum(item.cost.steps if item.cost else len(item.epochs) * per_epoch for _, item in outcomes),
            "trial": folds[0].trial if folds else None,
            "validation": {kind: _means([fold.validation[kind] for fold in folds]) for kind in kinds},
            "folds": folds if len(folds) > 1 else [],
        }
        return judged[0].trial.values, self.about.model_copy(update=found)


def _means(folds: Sequence[Metrics]) -> Metrics:
    """Each over the folds that define it."""
    found = {name: [value for fold in folds if (value := fold.get(name)) is not None] for name in folds[0]}
    return {name: fmean(values) if values else None for name, values in found.items()}


class Variation(NamedTuple):
    """What makes a request a variant of the whole method."""

    whole: Cell
    variant: Variant
    inherited: Mapping[str, str]
    """The whole method's tuned names whose values it keeps, and what each is called here."""


class Request(NamedTuple):
    """What a run asks for: a cell, or the cell that a search's winner will give."""

    cell: Cell
    """While there is a search, it has the default values and does not run."""
    search: Search | None = None
    slot: int | None = None
    """In a suite, the index of its place in the table."""
    waited_for: str | None = None
    """The id of the search that has given the cell its values."""
    variation: Variation | None = None

    @property
    def change(self) -> str:
        """For a variant, the whole method and what is changed in it. It is the same before and after a search."""
        if not self.variation:
            return ""
        whole, variant, _ = self.variation
        return f"{variant.kind} of {whole.method.name}: {self.cell.method.name} {variant.values}"

    @property
    def search_id(self) -> str | None:
        return self.search.id if self.search else self.waited_for

    @property
    def expected_cell(self) -> Cell:
        """For estimates: what it will be like once any search has ended."""
        return dataclasses.replace(self.cell, tuning=self.search.about) if self.search else self.cell

    def with_winner(self, values: Point, tuning: Tuning) -> "Request":
        """A variant takes the values that it does not change itself."""
        if variation := self.variation:
            variation = variation._replace(whole=Request(variation.whole).with_winner(values, tuning).cell)
            values = {new: values[old] for old, new in variation.inherited.items() if old in values}
        cell = dataclasses.replace(with_values(self.cell, values), tuning=tuning)
        return Request(cell, None, self.slot, self.search_id, variation)

    def listing(self) -> Listing:
        """What a run says of it."""
        listing, variation = self.cell.listing(), self.variation
        role: dict[str, Any] = {"search": self.search_id, "slot": self.slot}
        if variation:
            role["place"] = listing.place.model_copy(update={"change": self.change})
            role["variant"] = variation.variant.model_copy(update={"whole": variation.whole.id})
        return listing.model_copy(update=role | ({"cell": None, "first_stages": []} if self.search else {}))


def searches_of(requests: Sequence[Request]) -> list[Search]:
    """Each once, although several seeds may wait for it."""
    return list({request.search.id: request.search for request in requests if request.search}.values())


def with_winners(requests: Sequence[Request], run: Runner) -> list[Request]:
    """The requests in their order, each with the winner of its search. The trials of a round train side by side.

    A search stands still at a trial that has no record, or that failed for a fault of the machine: to go on without
    it would give another winner than a second try does. Its requests come back as they were.
    """
    searches = searches_of(requests)
    history: dict[str, list[list[Outcome]]] = {search.id: [] for search in searches}
    winners: dict[str, tuple[Point, Tuning]] = {}
    running = searches
    while running:
        proposed = {search: search.next_trials(history[search.id]) for search in running}
        winners |= {search.id: search.winner(history[search.id]) for search in running if not proposed[search]}
        cells = {search: list(map(search.cell_of, trials)) for search, trials in proposed.items() if trials}
        to_run = list({cell.id: cell for trials in cells.values() for cell in trials}.values())
        records, running = run(to_run) if to_run else {}, []
        for search, trials in cells.items():
            if all(cell.id in records and records[cell.id].status != "failed" for cell in trials):
                history[search.id].append(list(map(Outcome, proposed[search], (records[cell.id] for cell in trials))))
                running.append(search)
    return [
        request.with_winner(*winners[request.search.id]) if request.search and request.search.id in winners else request
        for request in requests
    ]


def typical_trials(requests: Sequence[Request]) -> list[Cell]:
    """The trials that the requests' searches may run, for estimates."""
    cells: list[Cell] = []
    for search in searches_of(requests):
        first = search.next_trials([])
        # The defaults fill the budget, told apart by a bar that no score fails. The last few keep their scores.
        rest = [Trial(search.start, -1, -1.0 - place, place < 3) for place in range(search.budget - len(first))]
        cells += map(search.cell_of, first + rest if search.has_choices else first)
    return cells
