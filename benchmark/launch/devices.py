"""The devices that a grid runs on, grouped into workers, and why a GPU cannot be among them."""

import functools
import os
import re
import shutil
import subprocess
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base.arguments import as_list
from ..base.errors import InputError, describe
from ..recipes import Recipe
from ..training.hardware import device_memory, device_name, usable_cores, usable_memory
from ..training.streams import Resources

_MOST_DEFAULT_CPU_WORKERS, _MOST_DEFAULT_LOADERS = 8, 16
_MOST_WORKERS_ON_A_GPU, _GPU_BYTES_FOR_A_WORKER = 4, 4 * 2**30
_INSTALL = "install the build of torch that suits it: https://pytorch.org/get-started/locally/"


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
    """By default every GPU that torch can use. If all of the work is `light`, several workers share a device."""
    if names is not None:
        devices = [_device(str(name)) for name in as_list(names, "--devices")]
    elif not (devices := usable_gpus()):
        workers = min(usable_cores(), _MOST_DEFAULT_CPU_WORKERS) // per_cell if light else 1
        devices = [torch.device("cpu")] * (max(workers, 1) * per_cell)
    elif light and per_cell == 1:
        devices *= _workers_on_each(devices)
    if len(devices) % per_cell:
        raise InputError(
            f"--devices-per-cell {per_cell} does not divide the {len(devices)} devices. Change it, or --devices."
        )
    groups = [devices[start : start + per_cell] for start in range(0, len(devices), per_cell)]
    for group in groups:
        if any(device.type == "cuda" for device in group) and len({gpu.index for gpu in group} - {None}) < per_cell:
            raise InputError("A cell's devices must be all CPUs or all different GPUs. Change --devices.")
    return Devices(groups, names is not None, loaders)


def _workers_on_each(gpus: Sequence[torch.device]) -> int:
    """A light step is mostly Python, so one process leaves a GPU idle."""
    memory = min(*map(device_memory, gpus), usable_memory() // len(gpus))
    workers = min(usable_cores() // len(gpus), workers_that_fit(memory))
    return workers if workers > 1 and gpus_can_be_shared() else 1


def workers_that_fit(memory: int) -> int:
    return min(memory // _GPU_BYTES_FOR_A_WORKER, _MOST_WORKERS_ON_A_GPU)


@functools.cache
def gpus_can_be_shared() -> bool:
    """Some clusters allow one process on a GPU. torch does not tell that mode."""
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    modes = subprocess.run(query, capture_output=True, text=True).stdout.split() if shutil.which(query[0]) else []
    return set(modes) == {"Default"}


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


def has_nvidia_gpu() -> bool:
    """By the driver's device files, whatever torch makes of it. One that the user has hidden does not count."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def cuda_problem() -> str | None:
    """A sentence with the cause and one with the fix. None if CUDA starts."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of what `init` raises
        if torch.cuda.is_available():
            return None
    if torch.version.cuda is None and torch.version.hip is None:
        return f"This torch ({torch.__version__}) is built without CUDA. For a GPU, {_INSTALL}"
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or ask Slurm for one with --slurm gpus=1."
    try:
        torch.cuda.init()
    except Exception as error:
        cause = describe(error)
    else:
        cause = "it finds no device"
    if re.search("too old|insufficient", cause):
        return f"The driver is too old for this torch, which needs CUDA {torch.version.cuda}. Update it, or {_INSTALL}"
    return f"CUDA does not start ({cause}). Check the driver with nvidia-smi; in Docker, add --gpus all."


def architecture_problem(index: int) -> str | None:
    """A build holds code for some generations of GPUs, and with `compute_` for all later ones."""
    major, minor = torch.cuda.get_device_capability(index)
    built = [found.groups() for name in torch.cuda.get_arch_list() if (found := re.match(r"(sm|compute)_(\d+)", name))]
    version = 10 * major + minor
    if not built or any(int(at) <= version and (kind == "compute" or int(at) // 10 == major) for kind, at in built):
        return None
    return (
        f"GPU {index} ({torch.cuda.get_device_name(index)}) has the architecture sm_{version}, and this torch is "
        f"built for {', '.join(torch.cuda.get_arch_list())}. Use another GPU, or {_INSTALL}"
    )
