"""Running the searches and the cells of a grid, on this machine's devices or under torchrun."""

from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from ..base.console import count, format_bytes, progress_bar, say, warn
from ..base.errors import InputError
from ..base.files import check_writable, free_disk, user_path, writable_folder
from ..planning.cells import Cell
from ..planning.search import Request, searches_of, typical_trials, with_winners
from ..results.records import read_record
from ..results.schema import Result
from ..results.score_files import TUNING
from ..suites.description import Grid
from ..training.ranks import Ranks
from . import torchrun
from .costs import peak_bytes, unshared_work
from .devices import Devices, gpu_problems, read_devices
from .dry_run import describe_grid, disk_bytes
from .execution import unfinished
from .jobs import make_jobs
from .local import Outcomes, run_locally
from .planned_gpus import in_16_bits, planned_gpus
from .pool import Pool
from .scorekeeper import label_files

_OTHER_FOLDER = "Name another folder in --out."


class Launch:
    """Building one checks the grid's arguments for running, so that planning is not wasted."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.out = grid, user_path(grid.out).absolute()
        self.ranks = Ranks(torch.device("cpu"))
        """Several only under torchrun, where their leader writes and speaks for all."""
        self._names, self._per_cell = grid.devices or None, grid.devices_per_cell
        if grid.plan_for:
            planned_gpus(grid)
        if grid.plan_for or grid.launcher.lower() == "slurm":  # the devices are another machine's
            self._names, self._per_cell = None, 1
        elif torchrun.started_by_torchrun():
            self.ranks, self._per_cell = torchrun.join_ranks(self._names, self._per_cell), 1
        if self._names is None and grid.launcher.lower() == "local" and not grid.plan_for:
            for problem in gpu_problems():
                warn(f"This machine has a GPU that will not be used. {problem}")
        read_devices(self._names, self._per_cell)
        check_writable(self.out / "cells", _OTHER_FOLDER)
        self._has_named_devices = False
        self.pool = Pool()
        """Within `with launch.pool`, all training is done by the same workers."""

    @classmethod
    def local(cls, out: Path, devices: str | None) -> "Launch":
        return cls(Grid.read({"out": out, "devices": devices}))

    def with_known_winners(self, requests: Sequence[Request]) -> list[Request]:
        """Those of the searches that have ended. Nothing trains."""
        return with_winners(requests, lambda trials: stored_records(trials, self.out / TUNING))

    def search(self, requests: Sequence[Request]) -> list[Request]:
        expected, number = typical_trials(requests), len(searches_of(requests))
        searches, must_announce = f"{number} searches" if number > 1 else "1 search", self.ranks.leads

        def train(trials: Sequence[Cell]) -> dict[str, Result]:
            nonlocal must_announce
            if must_announce and unfinished(trials, self.out / TUNING, quiet=True):  # not if they all ran before
                must_announce = False
                say(f"Tuning: about {count(len(expected), 'trial')} in {searches}.")
            return self._train(trials, self.out / TUNING, bar)

        with self.pool, progress_bar("Tuning", unshared_work(expected)) as bar:
            return with_winners(requests, train)

    def train(self, cells: Sequence[Cell]) -> dict[str, Result]:
        """The record of each cell, by its id. Those that have finished are not trained again."""
        return self._train(list({cell.id: cell for cell in cells}.values()), self.out)

    def describe(self, requests: Sequence[Request]) -> str:
        """For a dry run."""
        devices = self._devices([request.cell for request in requests])
        return describe_grid(requests, self._to_do(requests), self.out, self.grid, devices)

    def check_disk(self, requests: Sequence[Request]) -> None:
        todo = self._to_do(requests, quiet=True)
        trials = typical_trials(todo)
        # Trials that have run hold their space already.
        used = sum(file.stat().st_size for file in self.out.glob(f"{TUNING}/cells/*/*.npz")) if trials else 0
        cells = [*(request.expected_cell for request in todo), *trials]
        needed = sum(disk_bytes(cells, self.grid.keep_checkpoints, self._devices(cells))) - used
        free = free_disk(self.out)
        if todo and self.ranks.leads and needed > free:
            raise InputError(
                f"This grid needs about {format_bytes(needed)} in {self.out}, and {format_bytes(free)} is free. Make "
                "room, name another disk in --out, or run it in parts."
            )

    def _to_do(self, requests: Sequence[Request], quiet: bool = False) -> list[Request]:
        return [request for request in requests if request.search or unfinished([request.cell], self.out, quiet)]

    def _devices(self, cells: Sequence[Cell]) -> Devices:
        def devices_for(light: bool) -> Devices:
            if self.grid.plan_for:
                return planned_gpus(self.grid, light)
            return read_devices(self._names, self._per_cell, light, self.grid.workers)

        light = all(cell.recipe.is_light for cell in cells)
        devices = devices_for(light)
        if light and devices.first.type == "cuda":  # a large head may need all of a GPU
            peak = max((peak_bytes([cell], devices.first, 1, False) for cell in in_16_bits(cells)), default=0)
            return devices_for(peak <= devices.memory() // 2)
        return devices

    def _train(self, cells: Sequence[Cell], out: Path, bar: tqdm | None = None) -> dict[str, Result]:
        devices, todo, keep = self._devices(cells), unfinished(cells, out), self.grid.keep_checkpoints
        if bar is not None:  # an earlier run has done the others
            bar.total -= unshared_work(cells) - unshared_work(todo)
        jobs = make_jobs(todo, out, keep, devices.memory_for_cells())
        writable_folder(out / "cells", _OTHER_FOLDER)
        if self.ranks.leads and out == self.out:
            say(f"{count(len(cells), 'cell')}: {len(cells) - len(todo)} already finished, {len(todo)} to run.")
        if self.ranks.leads and todo and not self._has_named_devices:
            self._has_named_devices = True
            of_ranks = f"{Devices([[self.ranks.device]], True)}, and {self.ranks.size - 1} more processes of torchrun"
            say(f"Training on {of_ranks if self.ranks.size > 1 else devices}.")
        if self.ranks.size > 1:
            outcomes = torchrun.run_together(cells, jobs, out, self.ranks, self.grid, bar)
        else:
            outcomes = run_locally(jobs, devices, self.grid.project, self.pool, bar) if jobs else {}
        return self.ranks.from_leader(_records(cells, out, outcomes) if self.ranks.leads else {})


def stored_records(cells: Sequence[Cell], out: Path) -> dict[str, Result]:
    """By id, those that exist."""
    return {cell.id: record for cell in cells if (record := read_record(cell.folder(out), quiet=True))}


def _records(cells: Sequence[Cell], out: Path, outcomes: Outcomes) -> dict[str, Result]:
    records = stored_records(cells, out)
    reused = [cell for cell in cells if cell.id in records and cell.id not in outcomes]
    for names, cell in {tuple(records[cell.id].label_files): cell for cell in reused}.items():
        if names:
            label_files(cell, out)  # in case they were deleted
    for cell in cells:
        if cell.id in outcomes and cell.id not in records:  # the disk took no record
            records[cell.id] = unrecorded(cell, outcomes[cell.id].reason)
    return records


def unrecorded(cell: Cell, reason: str) -> Result:
    return Result(**dict(cell.description()), status="failed", reason=reason, written="", epochs=[], evaluations=[])
