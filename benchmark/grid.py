"""Running a grid: plan its cells, skip the finished ones, and launch the rest."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .base.console import show
from .base.errors import InputError, unknown_name
from .base.files import PathName, user_path, writable_folder
from .base.names import normalise
from .launch.dry_run import describe_blocked
from .launch.launcher import Launch
from .planning.cells import Cell
from .planning.plan import Shared, plan_cells
from .planning.shortlist import plan_comparison
from .planning.suite_plan import SuitePlan
from .planning.winners import save_winners
from .plugins.registry import load_plugins
from .results.frame import results_frame
from .results.runs import Run, write_run
from .results.schema import Record
from .results.selection import find_rule
from .suites.description import Grid
from .suites.suite_files import check_saving, save_grid, with_suite
from .tracking.cells import Project, log_cells

if TYPE_CHECKING:
    import pandas as pd

Names = str | Iterable[str]


def run_grid(
    methods: Names | None = None,
    settings: Names | None = None,
    *,
    datasets: PathName | Iterable[PathName] | None = None,
    data_root: PathName | None = None,
    label_values: str | Iterable[object] | None = None,
    skip_bad_images: bool = False,
    proportions: str | Iterable[float] | None = None,
    seeds: int | str | Iterable[int] | None = None,
    recipe: str | None = None,
    backbone: str | None = None,
    weights: PathName | None = None,
    overrides: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Any] | None = None,
    trials: int | None = None,
    plugins: PathName | Iterable[PathName] | None = None,
    suite: PathName | None = None,
    add_methods: Names | None = None,
    devices: str | Iterable[int | str] | None = None,
    devices_per_cell: int = 1,
    launcher: str = "local",
    slurm: Mapping[str, Any] | None = None,
    out: PathName = "runs",
    keep_checkpoints: bool = False,
    dry_run: bool = False,
    wandb: str | None = None,
    save: PathName | None = None,
    tune: int | None = None,
    tune_seed: int | None = None,
    workers: int | None = None,
) -> "pd.DataFrame":
    """Train every method under every setting, proportion and seed, skipping the cells that `out` already holds.

    The arguments are the flags of `plbench run`, which docs/commands.md describes. `overrides` is `--set`, as in
    `{"epochs": 30, "apl.tau_top": 0.8}`. The datasets, proportions and seeds default to the suite's, or else to
    "shapes", (0.1, 0.5, 0.9) and 0. `tune=16` searches once for each method and condition, and then trains every seed
    with the best hyperparameters. With one dataset and no methods, it compares a shortlist that suits the labels.

    Returns this grid's rows of `load_results`. Bad input raises `InputError` before any training, whereas a cell that
    fails is a row with the status "failed".
    """
    arguments = dict(locals())
    # An argument that is left at its default must not override a suite file.
    given = {name: value for name, value in arguments.items() if not _is_default(name, value)}
    outcome = execute(Grid.read(given))
    outcome.send_to_wandb()
    return results_frame(outcome.records, outcome.grid.select or "last")


def _is_default(name: str, value: object) -> bool:
    default = Grid.model_fields[name].default
    return type(value) is type(default) and value == default


class Outcome(NamedTuple):
    grid: Grid
    """With what its suite file added."""
    records: list[Record]
    manifests: list[Run]
    project: Project | None
    """The W&B entity and project, if this process is to log there."""
    is_comparison: bool = False
    """Whether the records are all those of a shortlist."""

    def send_to_wandb(self) -> None:
        if self.project and self.records:
            log_cells(self.records, *self.project)


def execute(given: Grid) -> Outcome:
    """Plan and run a grid."""
    grid, suite = with_suite(given)
    project = grid.project
    find_rule(grid.select or "last")
    if given.save:
        check_saving(given, user_path(given.save))
    launch, shared = Launch(grid), Shared.of(grid.out)
    load_plugins(grid.plugins)
    project = project if launch.leads else None
    compares = bool(grid.datasets and not grid.methods and not suite)
    if grid.add_methods and not (suite or compares):
        raise InputError(
            "--add-methods adds to a suite or a shortlist. Name one with --suite, or list all in --methods."
        )

    manifest, blocked = None, ""
    if suite:
        plan = SuitePlan(suite, grid, shared)
        unreadable = plan.unreadable() if grid.dry_run else {}
        planned, manifest = plan.plan(without=list(unreadable))
        blocked = describe_blocked(plan, unreadable) if grid.dry_run else ""
    else:
        planned = plan_comparison(grid, shared) if compares else plan_cells(grid, shared)
    _check_baseline(grid, planned)
    if given.save and launch.leads:
        save_grid(given, user_path(given.save))
    if grid.dry_run:
        if planned:
            launch.run(launch.tune(planned))
        if blocked:
            show(f"\n{blocked}" if planned else blocked)
        return Outcome(grid, [], [], None)

    if launch.leads:
        writable_folder(launch.out / "cells", "Name another folder in --out.")
        shared.versions.keep()
    cells = launch.tune(planned)
    if launch.leads and grid.tune and not any(cell.search for cell in cells):
        save_winners(given, cells, launch.out)
    if manifest:
        manifest = manifest.with_cells({old.id: new.id for old, new in zip(planned, cells, strict=True)})
        if launch.leads:  # first, so that a grid that is stopped, or left to a cluster, has its table too
            write_run(launch.out, manifest)
    records = launch.run(cells) if cells else []
    is_whole = len(records) == len(cells)  # not so while a cluster is at work
    return Outcome(grid, records, [manifest] if manifest else [], project, is_comparison=compares and is_whole)


def _check_baseline(grid: Grid, cells: Sequence[Cell]) -> None:
    names = {cell.method.name for cell in cells}
    if grid.baseline and names and normalise(grid.baseline).partition(" (")[0] not in names:
        raise unknown_name("baseline", grid.baseline, names)
