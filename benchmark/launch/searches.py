"""Running the searches of `--tune` side by side, so that each round's trials train as one cohort."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ..base.console import count, say
from ..planning.cells import Cell
from ..planning.tuning import Result, Search, with_result
from ..results.schema import Record

Runner = Callable[[Sequence[Cell]], Mapping[str, Record]]
"""Gives the records of those trials that have one, by id, after running the others if it can."""


def tune(cells: Sequence[Cell], run: Runner, quiet: bool = False) -> list[Cell]:
    """The cells in their order, each with the winner of its search.

    A search stands still at a trial that has no record, or that failed for a fault of the machine: to go on without
    it would give another winner than a second try does. Its cells come back as they were.
    """
    searches: list[Search] = list(dict.fromkeys(cell.search for cell in cells if cell.search))
    steps = {search: search.run() for search in searches}
    rounds = {search: next(step) for search, step in steps.items()}
    results: dict[Search, Result] = {}
    number = 0
    while rounds:
        number += 1
        trials = list({trial.id: trial for own in rounds.values() for trial in own}.values())
        if not quiet:
            say(f"Tuning, round {number}: {count(len(trials), 'trial')} for {len(rounds)} of {len(searches)} searches.")
        records, running = run(trials), rounds
        rounds = {}
        for search, own in running.items():
            if all(trial.id in records and records[trial.id].status != "failed" for trial in own):
                try:
                    rounds[search] = steps[search].send([records[trial.id] for trial in own])
                except StopIteration as end:
                    results[search] = end.value
    return [_as_asked(with_result(cell, results[cell.search])) if cell.search in results else cell for cell in cells]


def _as_asked(cell: Cell) -> Cell:
    """A first stage has the winner's recipe, and is never a row of its own."""
    stage = cell.first_stage and dataclasses.replace(_as_asked(cell.first_stage), requested=False)
    return dataclasses.replace(cell, first_stage=stage)


def typical_trials(cells: Sequence[Cell]) -> list[Cell]:
    """The trials that the cells' searches may run, for estimates."""
    return [
        trial
        for search in dict.fromkeys(cell.search for cell in cells if cell.search)
        for trial in search.typical_trials()
    ]
