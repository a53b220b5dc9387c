"""Running a grid: plan its cells, skip the finished ones, and launch the rest."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .base.console import count, say
from .base.errors import InputError, unknown_name
from .base.files import PathName, check_writable, user_path, writable_folder
from .base.options import Option, PositiveCount
from .launch import slurm as cluster
from .launch import torchrun
from .launch.devices import read_devices
from .launch.dry_run import describe_blocked, describe_grid
from .launch.execution import is_settled
from .launch.jobs import make_jobs
from .launch.local import Outcomes, run_locally
from .planning.cells import Cell
from .planning.plan import plan_cells
from .planning.request import read_mapping, read_names, read_request, with_defaults
from .planning.shortlist import plan_comparison
from .planning.suite_plan import SuitePlan
from .results.frame import newest_versions, results_frame
from .results.records import Record, now, read_record, read_records, stored_form, write_record
from .results.tracking import log_cells, read_project
from .suites.manifest import Manifest, write_manifest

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
) -> "pd.DataFrame":
    """Run every method under every setting, proportion and seed, skipping the cells that `out` already holds.

    The arguments are those of `plbench run`; `overrides` is `--set`, as in {"epochs": 30, "apl.tau_top": 0.8}.
    The datasets, proportions and seeds default to the suite's, or else to "shapes", (0.1, 0.5, 0.9) and 0.
    With one dataset and no methods, a shortlist that suits its labels is tuned over several seeds.
    Returns this grid's rows of `load_results`. Bad input raises `InputError` before any training, whereas a cell
    that fails is a row with that status.
    """
    outcome = execute(locals())
    outcome.send_to_wandb()
    return results_frame(outcome.records)


class Outcome(NamedTuple):
    records: list[Record]
    manifests: list[Manifest]
    project: tuple[str | None, str] | None
    """The W&B entity and project, if this process is to log there."""
    is_comparison: bool = False
    """Whether the records are all those of a shortlist."""

    def send_to_wandb(self) -> None:
        if self.project and self.records:
            log_cells(self.records, *self.project)


def execute(arguments: Mapping[str, Any]) -> Outcome:
    """`run_grid` up to its records. It takes all of that function's arguments, by name."""
    project = None if arguments["wandb"] is None else read_project(arguments["wandb"])
    launch, request = Launch(arguments), read_request(arguments)
    leads = launch.ranks is None or launch.ranks.leads
    added = read_names(arguments["add_methods"], "--add-methods")
    if arguments["suite"] is None:
        compares = bool(request.datasets and not request.methods)
        if added and not compares:
            raise InputError(
                "--add-methods adds to a suite or a shortlist. Name one with --suite, or list all in --methods."
            )
        cells = plan_comparison(request, added) if compares else plan_cells(with_defaults(request))
        records = launch.run(cells)
        is_whole = len(records) == len(cells)  # not so in a dry run, or while a cluster is at work
        return Outcome(records, [], project if leads else None, is_comparison=compares and is_whole)
    plan = SuitePlan(arguments["suite"], request, added)
    if launch.dry_run:
        unreadable = plan.unreadable()
        if cells := plan.plan(without=list(unreadable))[0]:
            launch.run(cells)
        if blocked := describe_blocked(plan, unreadable):
            print("\n" * bool(cells) + blocked)
        return Outcome([], [], None)
    cells, manifest = plan.plan()
    if leads:  # first, so that a grid that is stopped, or left to a cluster, has its table too
        writable_folder(launch.out / "cells", "Name another folder in --out.")
        write_manifest(launch.out, manifest)
    return Outcome(launch.run(cells) if cells else [], [manifest], project if leads else None)


class Launch:
    """Where and how cells run. Building one checks those arguments, so that planning is not wasted."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.out = user_path(arguments["out"]).absolute()
        self.keep_checkpoints, self.dry_run = arguments["keep_checkpoints"], arguments["dry_run"]
        self.per_cell = Option(1, PositiveCount).convert("--devices-per-cell", arguments["devices_per_cell"])
        self.slurm = self.ranks = None
        self._local = arguments["devices"], self.per_cell
        launcher = arguments["launcher"].lower()
        if launcher not in ("local", "slurm"):
            raise unknown_name("launcher", launcher, ("local", "slurm"))
        if launcher == "slurm":
            given = read_mapping(arguments["slurm"], "slurm")
            self.slurm, self._local = cluster.read_slurm_options(given, *self._local), (None, 1)
            if not self.dry_run:
                cluster.check_slurm()
        elif arguments["slurm"]:
            raise InputError("--slurm options have no effect here. Add --launcher slurm.")
        elif torchrun.started_by_torchrun():
            self.ranks, self._local = torchrun.join_ranks(*self._local), (arguments["devices"], 1)
        read_devices(*self._local)
        check_writable(self.out / "cells", "Name another folder in --out.")

    @classmethod
    def local(cls, out: Path, devices: str | None) -> "Launch":
        plain = {"keep_checkpoints": False, "dry_run": False, "devices_per_cell": 1, "launcher": "local", "slurm": None}
        return cls({**plain, "out": out, "devices": devices})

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
            return [record for record in self._records(cells, {}) if record["status"] != "failed"]
        if self.ranks:
            outcomes = torchrun.run_together(cells, jobs, self.out, self.keep_checkpoints, self.ranks)
            return self.ranks.from_leader(self._records(cells, outcomes) if self.ranks.leads else [])
        say(f"{count(len(cells), 'cell')}: {len(cells) - len(todo)} already finished, {len(todo)} to run.")
        return self._records(cells, run_locally(jobs, devices) if jobs else {})

    def _records(self, cells: Sequence[Cell], outcomes: Outcomes) -> list[Record]:
        records = []
        for cell in cells:
            record, outcome = read_record(cell.folder(self.out), quiet=True), outcomes.get(cell.id)
            if record and not record["requested"]:  # it ran as a first stage, and is now asked for by name
                _amend(record, requested=True)
            if outcome and not record:  # the disk took no record
                failure = {"status": "failed", "reason": outcome.reason, "written": "", "epochs": [], "evaluations": []}
                record = {**cell.description(), **failure}
            if record:
                records.append(record)
        editable = [record for record in records if record["method"]["source"] or record["method"]["prepared"]]
        self._make_newest([record for record in editable if record["id"] not in outcomes])
        return records

    def _make_newest(self, reused: Sequence[Record]) -> None:
        """After an edit of a plugin, or of a file that a method reads, is undone, tables show the earlier cells."""
        if reused:
            shown = {record["id"] for record in newest_versions(read_records([self.out]))}
            for record in reused:
                if record["id"] not in shown:
                    _amend(record, written=now())


def _amend(record: Record, **changes: Any) -> None:
    record |= changes
    write_record(Path(record["folder"]), stored_form(record))
