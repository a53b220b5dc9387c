"""`--plan-for 4x24GB`: GPUs that are not here, and the speeds that an estimate assumes for them."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..base.errors import InputError
from ..planning.cells import Cell
from ..recipes import Recipe
from ..suites.description import Grid
from ..training.streams import Resources
from .costs import Work
from .devices import Devices, workers_that_fit

_MOST_GPUS, _LARGE_GPU_BYTES = 1024, 40e9


class Pace(NamedTuple):
    """One end of the range of times. Rates are in floating-point operations a second, as costs are."""

    gpu: float
    """Sustained over a training step, in 16-bit precision."""
    core: float
    loaders: int
    """For each GPU."""
    launch: float
    """The seconds that a core takes to start one layer's work on a GPU."""


# Memory is all that is known of the GPU. Cards with more of it are mostly faster too.
_SMALL_GPU = Pace(40e12, 80e9, 16, 1e-5), Pace(10e12, 30e9, 4, 3e-5)
_LARGE_GPU = Pace(120e12, 80e9, 16, 1e-5), Pace(25e12, 30e9, 4, 3e-5)
_FLOAT32_SLOWDOWN = 3


@dataclass(frozen=True, kw_only=True)
class PlannedGpus(Devices):
    """Nothing here asks CUDA or this machine, so a plan is the same wherever it is made."""

    gpus: int
    bytes_each: int

    def __str__(self) -> str:
        return f"{self.gpus} × {self.bytes_each / 1e9:g} GB"

    def memory(self) -> int:
        return self.bytes_each * self.gpus // self.count

    def memory_for_cells(self) -> int:
        return self.memory() // 2

    def resources(self, recipe: Recipe, device: torch.device) -> Resources:
        return Resources(1, self.paces[0].loaders, self.count)

    @property
    def paces(self) -> list[Pace]:
        """The fast end, and the slow one."""
        usual = _LARGE_GPU if self.bytes_each >= _LARGE_GPU_BYTES else _SMALL_GPU
        return [pace if self.loaders is None else pace._replace(loaders=self.loaders) for pace in usual]

    def seconds(self, work: Work, precision: torch.dtype, pace: Pace) -> float:
        """On one worker, which may share its GPU and that GPU's cores with others."""
        share = self.gpus / self.count
        rate = share * pace.gpu / (_FLOAT32_SLOWDOWN if precision == torch.float32 else 1)
        python, decoding = work.python / pace.core + work.launches * pace.launch, work.decoding / pace.core
        on_cores = max(python, decoding / (share * pace.loaders)) if pace.loaders else python + decoding
        return max(work.arithmetic / rate, on_cores)

    @property
    def assumptions(self) -> str:
        fast, slow = self.paces
        loaders = f"{slow.loaders} to {fast.loaders}" if self.loaders is None else self.loaders
        return (
            f"The time comes from counts of operations. It assumes that each GPU sustains {slow.gpu / 1e12:g} to "
            f"{fast.gpu / 1e12:g} TFLOP/s in 16-bit precision, and has {loaders} loader processes on cores of "
            f"{slow.core / 1e9:g} to {fast.core / 1e9:g} GFLOP/s; that the disk keeps up; and that nothing queues or "
            "fails. The disk figure leaves out the datasets and the pretrained weights."
        )


def planned_gpus(grid: Grid, light: bool = False) -> PlannedGpus:
    found = re.fullmatch(r"(?:(\d{1,9}) *[x×] *)?(\d{1,4}(?:\.\d+)?) *gi?b?", (grid.plan_for or "").strip().lower())
    gpus, memory = (int(found[1] or 1), round(float(found[2]) * 1e9)) if found else (0, 0)
    if not (0 < gpus <= _MOST_GPUS and memory):
        fix = f"Give the number of GPUs, up to {_MOST_GPUS:,}, and the memory of each, such as 4x24GB."
        raise InputError(f"Bad --plan-for '{grid.plan_for}'. {fix}")
    if not grid.dry_run:
        raise InputError("--plan-for estimates a run on GPUs that are not here. Add --dry-run, or drop it.")
    if gpus % (per_cell := grid.devices_per_cell):
        raise InputError(f"--devices-per-cell {per_cell} does not divide the {gpus} GPUs of --plan-for. Change one.")
    devices = [torch.device("cuda", 0)] * gpus
    if light and per_cell == 1 and not grid.devices:
        devices *= max(1, workers_that_fit(memory))
    groups = [devices[start : start + per_cell] for start in range(0, len(devices), per_cell)]
    return PlannedGpus(groups, True, grid.workers, gpus=gpus, bytes_each=memory)


def in_16_bits(cells: Sequence[Cell]) -> list[Cell]:
    """With the precision that any GPU would choose, since none can be asked."""

    def settled(cell: Cell) -> Cell:
        precision = "bfloat16" if cell.recipe.precision == "auto" else cell.recipe.precision
        recipe = dataclasses.replace(cell.recipe, precision=precision)
        return dataclasses.replace(cell, recipe=recipe, first_stage=cell.first_stage and settled(cell.first_stage))

    return list(map(settled, cells))
