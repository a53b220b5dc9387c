"""Where and how a grid's cells run: here, under torchrun or on Slurm, or not at all in a dry run."""

from collections.abc import Sequence
from pathlib import Path

from ..base.console import count, format_bytes, say, show, warn
from ..base.errors import InputError, unknown_name
from ..base.files import check_writable, free_disk, user_path, writable_folder
from ..planning.cells import Cell
from ..results.records import read_record
from ..results.schema import Record
from ..results.score_files import TUNING
from ..suites.description import Grid
from . import slurm as cluster, torchrun
from .devices import Devices, gpu_problems, read_devices
from .dry_run import describe_grid, disk_bytes
from .jobs import make_jobs
from .kernels import with_compiled_losses
from .local import Outcomes, run_locally
from .reuse import current_records, unfinished
from .searches import tune, typical_trials

_OTHER_FOLDER = "Name another folder in --out."


class Launch:
    """Building one checks the grid's arguments for running, so that planning is not wasted."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.out = grid, user_path(grid.out).absolute()
        self.slurm = self.ranks = None
        self._names, self._per_cell = grid.devices or None, grid.devices_per_cell
        launcher = grid.launcher.lower()
        if launcher not in ("local", "slurm"):
            raise unknown_name("launcher", launcher, ("local", "slurm"))
        if launcher == "slurm":
            self.slurm = cluster.read_slurm_options(grid.slurm, self._names, self._per_cell)
            self._names, self._per_cell = None, 1
            if not grid.dry_run:
                cluster.check_slurm()
        elif grid.slurm:
            raise InputError("--slurm options have no effect here. Add --launcher slurm.")
        elif torchrun.started_by_torchrun():
            self.ranks, self._per_cell = torchrun.join_ranks(self._names, self._per_cell), 1
        if self._names is None and launcher == "local":
            for problem in gpu_problems():
                warn(f"This machine has a GPU that will not be used. {problem}")
        read_devices(self._names, self._per_cell)
        check_writable(self.out / "cells", _OTHER_FOLDER)
        self._has_named_devices = False

    @classmethod
    def local(cls, out: Path, devices: str | None) -> "Launch":
        return cls(Grid.read({"out": out, "devices": devices}))

    @property
    def leads(self) -> bool:
        """Under torchrun, one process writes and speaks for all."""
        return self.ranks is None or self.ranks.leads

    def tune(self, cells: Sequence[Cell]) -> list[Cell]:
        """The cells, with their searches' winners. On Slurm and in a dry run, with those that are known already."""
        if not any(cell.search for cell in cells):
            return list(cells)
        if self.grid.dry_run or self.slurm is not None:
            return tune(cells, self._read_trials, quiet=True)
        self._check_disk(tune(cells, self._read_trials, quiet=True))
        return tune(cells, lambda trials: self._train(trials, self.out / TUNING), quiet=not self.leads)

    def run(self, cells: Sequence[Cell]) -> list[Record]:
        """The records of the cells, which have been through `tune`."""
        cells = with_compiled_losses(cells)
        ready = [cell for cell in cells if not cell.search]
        if self.grid.dry_run:
            show(describe_grid(cells, unfinished(cells, self.out), self.out, self.grid, self._devices(cells)))
            return []
        self._check_disk(cells)
        if self.slurm is not None:
            writable_folder(self.out / "cells", _OTHER_FOLDER)
            cluster.submit_missing(cells, self.out, self.grid, self.slurm)
            return [record for record in current_records(ready, self.out).values() if record.status != "failed"]
        records = self._train(ready, self.out)
        stalled = "a trial of its search failed, and the next run goes on from there"
        return [records.get(cell.id) or _unrecorded(cell, stalled) for cell in cells]

    def _devices(self, cells: Sequence[Cell]) -> Devices:
        light = all(cell.recipe.is_light for cell in cells)
        return read_devices(self._names, self._per_cell, light, self.grid.workers)

    def _read_trials(self, trials: Sequence[Cell]) -> dict[str, Record]:
        records = (read_record(trial.folder(self.out / TUNING), quiet=True) for trial in trials)
        return {record.id: record for record in records if record}

    def _check_disk(self, cells: Sequence[Cell]) -> None:
        todo = unfinished(cells, self.out, quiet=True)
        trials = typical_trials(todo)
        # Trials that have run hold their space already.
        used = sum(file.stat().st_size for file in self.out.glob(f"{TUNING}/cells/*/*.npz")) if trials else 0
        needed = sum(disk_bytes([*todo, *trials], self.grid.keep_checkpoints, self._devices(cells))) - used
        free = free_disk(self.out)
        if todo and self.leads and needed > free:
            raise InputError(
                f"This grid needs about {format_bytes(needed)} in {self.out}, and {format_bytes(free)} is free. Make "
                "room, name another disk in --out, or run it in parts."
            )

    def _train(self, cells: Sequence[Cell], out: Path) -> dict[str, Record]:
        devices, todo, keep = self._devices(cells), unfinished(cells, out), self.grid.keep_checkpoints
        jobs = make_jobs(todo, out, keep, devices.memory_for_cells())
        writable_folder(out / "cells", _OTHER_FOLDER)
        if self.leads and out == self.out:
            say(f"{count(len(cells), 'cell')}: {len(cells) - len(todo)} already finished, {len(todo)} to run.")
        if self.leads and todo and not self._has_named_devices:
            self._has_named_devices = True
            processes = f", and {self.ranks.size - 1} more processes of torchrun" if self.ranks else ""
            say(f"Training on {Devices([[self.ranks.device]], True) if self.ranks else devices}{processes}.")
        if self.ranks:
            outcomes = torchrun.run_together(cells, jobs, out, self.ranks, self.grid)
            return self.ranks.from_leader(_records(cells, todo, out, outcomes) if self.leads else {})
        return _records(cells, todo, out, run_locally(jobs, devices, self.grid.project) if jobs else {})


def _records(cells: Sequence[Cell], just_run: Sequence[Cell], out: Path, outcomes: Outcomes) -> dict[str, Record]:
    records = current_records(cells, out, just_run)
    for cell in cells:
        if cell.id in outcomes and cell.id not in records:  # the disk took no record
            records[cell.id] = _unrecorded(cell, outcomes[cell.id].reason)
    return records


def _unrecorded(cell: Cell, reason: str) -> Record:
    return Record(**dict(cell.description()), status="failed", reason=reason, written="", epochs=[], evaluations=[])
