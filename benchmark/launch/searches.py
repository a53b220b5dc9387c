"""Running searches side by side, so that the trials of each round train in cohorts."""

from collections.abc import Callable, Mapping, Sequence

from ..base.console import count, say
from ..method.search_space import Point
from ..planning.cells import Cell
from ..planning.search import Outcome, Request, searches_of
from ..results.schema import Result, Tuning

Runner = Callable[[Sequence[Cell]], Mapping[str, Result]]
"""Gives the records of those trials that have one, by id, after running the others if it can."""


def with_winners(requests: Sequence[Request], run: Runner, quiet: bool = False) -> list[Request]:
    """The requests in their order, each with the winner of its search.

    A search stands still at a trial that has no record, or that failed for a fault of the machine: to go on without
    it would give another winner than a second try does. Its requests come back as they were.
    """
    searches = searches_of(requests)
    history: dict[str, list[list[Outcome]]] = {search.id: [] for search in searches}
    winners: dict[str, tuple[Point, Tuning]] = {}
    running, number = searches, 0
    while running:
        proposed = {search: search.next_trials(history[search.id]) for search in running}
        winners |= {search.id: search.winner(history[search.id]) for search in running if not proposed[search]}
        cells = {search: list(map(search.cell_of, trials)) for search, trials in proposed.items() if trials}
        to_run, number = list({cell.id: cell for trials in cells.values() for cell in trials}.values()), number + 1
        if to_run and not quiet:
            say(f"Tuning, round {number}: {count(len(to_run), 'trial')} for {len(cells)} of {len(searches)} searches.")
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
    return [cell for search in searches_of(requests) for cell in search.typical_cells()]
