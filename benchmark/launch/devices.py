"""The devices that a grid runs on, grouped into workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ..base.errors import InputError
from ..recipes import Recipe
from ..suites.description import as_list
from ..training.hardware import usable_cores

_MOST_DEFAULT_CPU_WORKERS = 8


@dataclass(frozen=True)
class Devices:
    groups: Sequence[Sequence[torch.device]]
    """One worker each. A group of several trains with DDP."""
    chosen_by_user: bool

    @property
    def first(self) -> torch.device:
        return self.groups[0][0]

    @property
    def count(self) -> int:
        return sum(map(len, self.groups))

    def threads(self, recipe: Recipe) -> int:
        """Rounding depends on the number of threads, so it must not depend on how much of a grid is left."""
        return 1 if recipe.is_light else max(1, usable_cores() // self.count)

    def memory_for_cells(self) -> int:
        """Half of a worker's memory; the rest is for activations and batches."""
        memory = psutil.virtual_memory().available // self.count
        gpus = [device for group in self.groups for device in group if device.type == "cuda"]
        return min([memory, *(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)]) // 2


def read_devices(names: Any, per_cell: int, light: bool = False) -> Devices:
    """By default every visible GPU. With none, one worker, or one a core if all of the work is `light`."""
    if names is not None:
        devices = [_device(str(name)) for name in as_list(names, "--devices")]
    elif torch.cuda.is_available():
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    else:
        workers = min(usable_cores(), _MOST_DEFAULT_CPU_WORKERS) // per_cell if light else 1
        devices = [torch.device("cpu")] * (max(workers, 1) * per_cell)
    if len(devices) % per_cell:
        raise InputError(
            f"--devices-per-cell {per_cell} does not divide the {len(devices)} devices. Change it, or --devices."
        )
    groups = [devices[start : start + per_cell] for start in range(0, len(devices), per_cell)]
    for group in groups:
        if any(device.type == "cuda" for device in group) and len({gpu.index for gpu in group} - {None}) < per_cell:
            raise InputError("A cell's devices must be all CPUs or all different GPUs. Change --devices.")
    return Devices(groups, names is not None)


def _device(name: str) -> torch.device:
    if name.lower() == "cpu":
        return torch.device("cpu")
    number, visible = name.lower().removeprefix("cuda:"), torch.cuda.device_count()
    if number.isdecimal() and int(number) < visible:
        return torch.device("cuda", int(number))
    choices = ", ".join(["cpu", *map(str, range(visible))])
    raise InputError(
        f"Bad device '{name}': {visible or 'no'} GPUs are visible. Valid choices for --devices: {choices}."
    )
