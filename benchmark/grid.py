"""Running a grid: plan its cells, skip the finished ones, and launch the rest."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .base.console import count, say
from .base.errors import InputError, unknown_name
from .base.files import PathName, check_writable, user_path, writable_folder
from .launch import slurm as cluster
from .launch import torchrun
from .launch.devices import read_devices
from .launch.dry_run import describe_blocked, describe_grid
from .launch.execution import is_settled
from .launch.jobs import make_jobs
from .launch.local import Outcomes, run_locally
from .planning.cells import Cell
from .planning.plan import plan_cells
from .planning.shortlist import plan_comparison
from .planning.suite_plan import SuitePlan
from .plugins.registry import load_plugins
from .results.comparability import newest_versions
from .results.frame import results_frame
from .results.records import now, read_record, read_records, write_record
from .results.schema import Record
from .results.selection import find_rule
from .results.tracking import log_cells, read_project
from .suites.description import Grid
from .suites.manifest import Manifest, write_manifest
from .suites.suite_files import check_saving, save_grid, with_suite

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
    seeds: str | Iterable[int] | None = None,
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
) -> "pd.DataFrame":
    """Run every method under every setting, proportion and seed, skipping the cells that `out` already holds.

    The arguments are those of `plbench run`; `overrides` is `--set`, as in {"epochs": 30, "apl.tau_top": 0.8}.
    The datasets, proportions and seeds default to the suite's, or else to "shapes", (0.1, 0.5, 0.9) and 0.
    With one dataset and no methods, a shortlist that suits its labels is tuned over several seeds.
    Returns this grid's rows of `load_results`. Bad input raises `InputError` before any training, whereas a cell
    that fails is a row with that status.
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
    manifests: list[Manifest]
    project: tuple[str | None, str] | None
    """The W&B entity and project, if this process is to log there."""
    is_comparison: bool = False
    """Whether the records are all those of a shortlist."""

    def send_to_wandb(self) -> None:
        if self.project and self.records:
            log_cells(self.records, *self.project)


def execute(given: Grid) -> Outcome:
    """Plan and run a grid."""
    grid, suite = with_suite(given)
    project = None if grid.wandb is None else read_project(grid.wandb)
    find_rule(grid.select or "last")
    if given.save:
        check_saving(given, user_path(given.save))
    launch = Launch(grid)
    load_plugins(grid.plugins)
    project = project if launch.leads else None

    def save() -> None:
        """Once planning has found nothing wrong."""
        if given.save and launch.leads:
            save_grid(given, user_path(given.save))

    if suite:
        plan = SuitePlan(suite, grid)
        save()
        return Outcome(grid, *_run_suite(plan, launch), project)
    compares = bool(grid.datasets and not grid.methods)
    if grid.add_methods and not compares:
        raise InputError(
            "--add-methods adds to a suite or a shortlist. Name one with --suite, or list all in --methods."
        )
    cells = plan_comparison(grid) if compares else plan_cells(grid)
    save()
    records = launch.run(cells)
    is_whole = len(records) == len(cells)  # not so in a dry run, or while a cluster is at work
    return Outcome(grid, records, [], project, is_comparison=compares and is_whole)


def _run_suite(plan: SuitePlan, launch: "Launch") -> tuple[list[Record], list[Manifest]]:
    if launch.dry_run:
        unreadable = plan.unreadable()
        if cells := plan.plan(without=list(unreadable))[0]:
            launch.run(cells)
        if blocked := describe_blocked(plan, unreadable):
            print(f"\n{blocked}" if cells else blocked)
        return [], []
    cells, manifest = plan.plan()
    if launch.leads:  # first, so that a grid that is stopped, or left to a cluster, has its table too
        writable_folder(launch.out / "cells", "Name another folder in --out.")
        write_manifest(launch.out, manifest)
    return launch.run(cells) if cells else [], [manifest]


class Launch:
    """Where and how cells run. Building one checks those arguments, so that planning is not wasted."""

    def __init__(self, grid: Grid) -> None:
        self.out = user_path(grid.out).absolute()
        self.keep_checkpoints, self.dry_run, self.per_cell = grid.keep_checkpoints, grid.dry_run, grid.devices_per_cell
        self.slurm = self.ranks = None
        self._local = grid.devices or None, self.per_cell
        launcher = grid.launcher.lower()
        if launcher not in ("local", "slurm"):
            raise unknown_name("launcher", launcher, ("local", "slurm"))
        if launcher == "slurm":
            self.slurm, self._local = cluster.read_slurm_options(grid.slurm, *self._local), (None, 1)
            if not self.dry_run:
                cluster.check_slurm()
        elif grid.slurm:
            raise InputError("--slurm options have no effect here. Add --launcher slurm.")
        elif torchrun.started_by_torchrun():
            self.ranks, self._local = torchrun.join_ranks(*self._local), (grid.devices or None, 1)
        read_devices(*self._local)
        check_writable(self.out / "cells", "Name another folder in --out.")

    @classmethod
    def local(cls, out: Path, devices: str | None) -> "Launch":
        return cls(Grid.read({"out": out, "devices": devices}))

    @property
    def leads(self) -> bool:
        """Under torchrun, one process writes and speaks for all."""
        return self.ranks is None or self.ranks.leads

    def run(self, cells: Sequence[Cell]) -> list[Record]:
        devices = read_devices(*self._local, light=all(cell.recipe.is_light for cell in cells))
        todo = [cell for cell in cells if not is_settled(read_record(cell.folder(self.out)), cell)]
        jobs = make_jobs(todo, self.out, self.keep_checkpoints, devices.memory_for_cells())
        if self.dry_run:
            print(describe_grid(cells, jobs, devices))
            return []
        writable_folder(self.out / "cells", "Name another folder in --out.")
        if self.slurm is not None:
            cluster.submit_missing(cells, self.out, self.keep_checkpoints, self.slurm, self.per_cell)
            return [record for record in self._records(cells, {}) if record.status != "failed"]
        if self.ranks:
            outcomes = torchrun.run_together(cells, jobs, self.out, self.keep_checkpoints, self.ranks)
            return self.ranks.from_leader(self._records(cells, outcomes) if self.ranks.leads else [])
        say(f"{count(len(cells), 'cell')}: {len(cells) - len(todo)} already finished, {len(todo)} to run.")
        return self._records(cells, run_locally(jobs, devices) if jobs else {})

    def _records(self, cells: Sequence[Cell], outcomes: Outcomes) -> list[Record]:
        records = []
        for cell in cells:
            record, outcome = read_record(cell.folder(self.out), quiet=True), outcomes.get(cell.id)
            if record and not record.requested:  # it ran as a first stage, and is now asked for by name
                _amend(record, requested=True)
            if outcome and not record:  # the disk took no record
                failure = {"status": "failed", "reason": outcome.reason, "written": "", "epochs": [], "evaluations": []}
                record = Record.model_validate({**dict(cell.description()), **failure})
            if record:
                records.append(record)
        editable = [record for record in records if record.method.source or record.method.prepared]
        self._make_newest([record for record in editable if record.id not in outcomes])
        return records

    def _make_newest(self, reused: Sequence[Record]) -> None:
        """After an edit of a plugin, or of a file that a method reads, is undone, tables show the earlier cells."""
        if reused:
            shown = {record.id for record in newest_versions(read_records([self.out]))}
            for record in reused:
                if record.id not in shown:
                    _amend(record, written=now())


def _amend(record: Record, **changes: Any) -> None:
    for name, value in changes.items():
        setattr(record, name, value)
    write_record(record.folder, record)
