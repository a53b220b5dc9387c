"""Running a grid: plan its cells, skip the finished ones, and launch the rest."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .base.console import show
from .base.errors import InputError, unknown_name
from .base.files import user_path, writable_folder
from .base.names import normalise
from .launch.dry_run import describe_blocked
from .launch.launcher import Launch, stored_records, unrecorded
from .launch.scorekeeper import listings
from .launch.slurm import slurm_options, submit_missing
from .planning.building import CellBuilder
from .planning.plan import plan_grid
from .planning.search import Request
from .planning.shortlist import plan_shortlist
from .planning.suite_plan import SuitePlan
from .planning.winners import save_winners
from .plugins.registry import load_plugins
from .results.frame import results_frame
from .results.reading import in_roles
from .results.runs import Run, SuiteRun, SuiteTable, new_run, write_run
from .results.schema import Result
from .results.selection import find_rule
from .suites.description import Grid
from .suites.suite_files import check_saving, save_grid, with_suite
from .tracking.cells import Project, log_cells

if TYPE_CHECKING:
    import pandas as pd

Names = str | Iterable[str]


def run_grid(methods: Names | None = None, settings: Names | None = None, **flags: Any) -> "pd.DataFrame":
    """Train every method under every setting, proportion and seed, skipping the cells that `out` already holds.

    The keywords are the flags of `plbench run`, which docs/commands.md describes, as in `data_root="data"`,
    `proportions=[0.1, 0.5]`, `seeds=range(10)` and `tune=16`. `plugins` is `--plugin`. `overrides` is `--set`, and like
    `sweep`, `sensitivity` and `slurm` takes a dict, as in `{"epochs": 30, "apl.tau_top": 0.8}`. Whatever is given
    replaces the value in a `suite`. With one dataset and no methods, it compares a shortlist that suits the labels.

    Returns this grid's rows of `load_results`. Bad input raises `InputError` before any training, whereas a cell that
    fails is a row with the status "failed".
    """
    outcome = execute(Grid.read({"methods": methods, "settings": settings, **flags}))
    outcome.send_to_wandb()
    return results_frame(outcome.results, outcome.grid.select or "last")


class Outcome(NamedTuple):
    grid: Grid
    """With what its suite file added."""
    results: list[Result]
    suite_runs: list[SuiteRun]
    project: Project | None
    """The W&B entity and project, if this process is to log there."""
    is_comparison: bool = False
    """Whether the results are all those of a shortlist."""

    def send_to_wandb(self) -> None:
        if self.project and self.results:
            log_cells(self.results, *self.project)


def execute(given: Grid) -> Outcome:
    """Plan and run a grid."""
    grid, suite = with_suite(given)
    project = grid.project
    find_rule(grid.select or "last")
    if given.save:
        check_saving(given, user_path(given.save))
    slurm, launch = slurm_options(grid), Launch(grid)
    builder = CellBuilder(grid.out, downloads=not grid.dry_run, stand_ins=bool(grid.plan_for))
    builder.stored_ids = launch.ranks.from_leader(builder.stored_ids)
    load_plugins(grid.plugins)
    is_shortlist = bool(grid.datasets and not grid.methods and not suite)
    if grid.add_methods and not (suite or is_shortlist):
        raise InputError(
            "--add-methods adds to a suite or a shortlist. Name one with --suite, or list all in --methods."
        )
    if is_shortlist and (grid.ablate or grid.sensitivity):
        raise InputError("--ablate and --sensitivity change a method that you name. Add --methods.")

    table, blocked = None, ""
    if suite:
        plan = SuitePlan(suite, grid, builder)
        unreadable = plan.unreadable() if grid.dry_run else {}
        requests, table = plan.plan(without=list(unreadable))
        blocked = describe_blocked(plan, unreadable) if grid.dry_run else ""
    else:
        requests = plan_shortlist(grid, builder) if is_shortlist else plan_grid(grid, builder)
    _check_baseline(grid, requests)
    if given.save and launch.ranks.leads:
        save_grid(given, user_path(given.save))
    known = launch.with_known_winners(requests)
    if grid.dry_run:
        show("\n\n".join(filter(None, [launch.describe(known) if known else "", blocked])))
        return Outcome(grid, [], [], None)

    launch.check_disk(known)
    if launch.ranks.leads:
        writable_folder(launch.out / "cells", "Name another folder in --out.")
        builder.versions.keep()
    with launch.pool:
        run, results = _run(given, launch, slurm, requests if slurm is None else known, table)
    suite_runs = [run] if isinstance(run, SuiteRun) else []
    return Outcome(grid, results, suite_runs, project if launch.ranks.leads else None, is_shortlist and run.has_ended)


def _run(
    given: Grid, launch: Launch, slurm: dict[str, Any] | None, requests: Sequence[Request], table: SuiteTable | None
) -> tuple[Run, list[Result]]:
    """The run is written before each stage, so that one that is stopped, or left to a cluster, is known too."""

    def written(has_ended: bool = False) -> Run:
        cells = launch.ranks.from_leader(listings(requests, launch.out) if launch.ranks.leads else [])
        run = new_run(cells, table).model_copy(update={"has_ended": has_ended})
        if launch.ranks.leads:
            write_run(launch.out, run)
        return run

    run = written()
    if slurm is None and any(request.search for request in requests):
        requests = launch.search(requests)
        run = written()
    cells = [request.cell for request in requests if not request.search]
    if launch.ranks.leads and launch.grid.tune and len(cells) == len(requests):
        save_winners(given, [request.cell for request in requests if not request.variation], launch.out)
    if slurm is not None:
        submit_missing(requests, launch, slurm, run.path(launch.out))
        records = {key: item for key, item in stored_records(cells, launch.out).items() if item.status != "failed"}
    else:
        records = launch.train(cells) if cells else {}
    stored = {cell for cell, record in records.items() if record.written}  # a full disk takes no record
    if all(not request.search and request.cell.id in stored for request in requests):
        run = written(has_ended=True)
    reason = "a trial of its search failed, and the next run goes on from there"
    waiting = [request for request in requests if request.search and not request.variation]
    stalled = [unrecorded(request.cell, reason) for request in waiting if slurm is None]
    return run, in_roles(list(records.values()), [run]) + stalled


def _check_baseline(grid: Grid, requests: Sequence[Request]) -> None:
    names = {request.cell.method.name for request in requests if not request.variation}
    if grid.baseline and names and normalise(grid.baseline).partition(" (")[0] not in names:
        raise unknown_name("baseline", grid.baseline, names)
