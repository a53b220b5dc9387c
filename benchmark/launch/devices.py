"""The devices that a grid runs on, grouped into workers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..base.arguments import as_list
from ..base.errors import InputError
from ..recipes import Recipe
from ..training.hardware import device_memory, device_name, usable_cores, usable_memory
from ..training.streams import Resources
from .cuda import architecture_problem, cuda_problem, has_nvidia_gpu

_MOST_DEFAULT_CPU_WORKERS, _MOST_DEFAULT_LOADERS = 8, 16


@dataclass(frozen=True)
class Devices:
    groups: Sequence[Sequence[torch.device]]
    """One worker each. A group of several trains with DDP."""
    chosen_by_user: bool
    loaders: int | None = None
    """For each device, as `--workers` gives them."""

    def __str__(self) -> str:
        devices = Counter(device for group in self.groups for device in group)
        names = (f"{times} × " * (times > 1) + f"{device} ({device_name(device)})" for device, times in devices.items())
        return ", ".join(names)

    @property
    def first(self) -> torch.device:
        return self.groups[0][0]

    @property
    def count(self) -> int:
        return sum(map(len, self.groups))

    def resources(self, recipe: Recipe, device: torch.device) -> Resources:
        """Rounding depends on the number of threads, so it must not depend on how much of a grid is left."""
        cores = max(1, usable_cores() // self.count)
        # On a CPU, decoding ahead would only take cores from the network.
        usual = 0 if device.type == "cpu" else min(cores, _MOST_DEFAULT_LOADERS)
        return Resources(1 if recipe.is_light else cores, usual if self.loaders is None else self.loaders, self.count)

    def memory(self) -> int:
        """Of the smallest device. CPUs share the machine's."""
        devices = [device for group in self.groups for device in group]
        return min(device_memory(device) // devices.count(device) for device in devices)

    def memory_for_cells(self) -> int:
        """Half of a worker's memory; the rest is for activations and batches."""
        return min(usable_memory() // self.count, self.memory()) // 2


def read_devices(names: Any, per_cell: int, light: bool = False, loaders: int | None = None) -> Devices:
    """By default every GPU that torch can use. With none, one worker, or one a core if all of the work is `light`."""
    if names is not None:
        devices = [_device(str(name)) for name in as_list(names, "--devices")]
    elif not (devices := usable_gpus()):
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
    return Devices(groups, names is not None, loaders)


def usable_gpus() -> list[torch.device]:
    visible = 0 if cuda_problem() else torch.cuda.device_count()
    return [torch.device("cuda", index) for index in range(visible) if not architecture_problem(index)]


def gpu_problems() -> list[str]:
    """Why each GPU that this machine has cannot be used."""
    if problem := cuda_problem():
        return [problem] if has_nvidia_gpu() else []
    return [problem for index in range(torch.cuda.device_count()) if (problem := architecture_problem(index))]


def _device(name: str) -> torch.device:
    if name.lower() == "cpu":
        return torch.device("cpu")
    number, problem = name.lower().removeprefix("cuda:"), cuda_problem()
    visible = 0 if problem else torch.cuda.device_count()
    if number.isdecimal() and int(number) < visible:
        if unsupported := architecture_problem(int(number)):
            raise InputError(unsupported)
        return torch.device("cuda", int(number))
    choices = ", ".join(["cpu", *map(str, range(visible))])
    raise InputError(
        f"Bad device '{name}': {visible or 'no'} GPUs are visible. Valid choices for --devices: {choices}. "
        f"{problem or ''}".strip()
    )
