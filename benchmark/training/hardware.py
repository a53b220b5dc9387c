"""The device that a cohort trains on, and the precision that suits it."""

import functools
import importlib.metadata
import os
import platform
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import psutil
import torch

from .. import __version__

_CGROUPS, _MEMBERSHIPS, _CPU_INFO = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/proc/cpuinfo")
_MEMORY_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller. Version 2 of control groups has one tree, whose line names none."""
_PIXELS_THAT_FILL_A_GPU = 2**23


def usable_cores() -> int:
    """A container sees all of its machine's cores, and may have the time of only a few."""
    return joblib.cpu_count()


def usable_memory() -> int:
    """Within the limits of this process's control group and of each above it, as under Docker or Slurm."""
    limits = [psutil.virtual_memory().available]
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents) if controller in _MEMORY_FILES else ():
            with suppress(OSError, ValueError):  # "max" is no limit
                limits.append(int((_CGROUPS / controller / folder / _MEMORY_FILES[controller]).read_text()))
    return min(limits)


def device_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else usable_memory()


@functools.cache
def _cpu_info(field: str) -> str:
    lines = _CPU_INFO.read_text().splitlines() if os.access(_CPU_INFO, os.R_OK) else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def choose_precision(requested: str, device: torch.device) -> torch.dtype:
    """bfloat16 only where the hardware computes in it: emulated, it is several times slower than float32."""
    if requested != "auto":
        return getattr(torch, requested)
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16
    return torch.bfloat16 if {"avx512_bf16", "amx_bf16"} & set(_cpu_info("flags").split()) else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    reduced = precision != torch.float32
    return torch.autocast(device.type, dtype=precision if reduced else None, enabled=reduced)


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """By default a GPU rounds the factors of a float32 convolution to TF32, which has 10 bits."""
    allowed: list[Any] = []
    libraries: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul] if device.type == "cuda" else []
    for library in libraries:
        with suppress(RuntimeError):  # a caller who has chosen through `fp32_precision` keeps that choice
            if library.allow_tf32:
                library.allow_tf32 = False
                allowed.append(library)
    try:
        yield
    finally:
        for library in allowed:
            library.allow_tf32 = True


def inference_batch(device: torch.device, usual: int, image_size: int) -> int:
    """The images in a pass that keeps no activations. A GPU takes up to four `usual` batches, or it would idle."""
    batches = _PIXELS_THAT_FILL_A_GPU // (usual * image_size**2) if device.type == "cuda" else 1
    return usual * min(max(batches, 1), 4)


def to_device(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def reseed(seed: int, device: torch.device) -> None:
    """Seed torch for one device, NumPy and Python. It is fast enough to call for every cell at every step."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def keeping_random_state(gpus: Sequence[int] = ()) -> Iterator[None]:
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def borrowed(device: torch.device, threads: int) -> Iterator[None]:
    """Set this process up for training, and then leave the caller's random state, threads and GPU as they were."""
    gpus = [device.index] if device.type == "cuda" else []
    on_gpu = torch.cuda.device(device) if gpus and device.index != torch.cuda.current_device() else nullcontext()
    was_benchmarking, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    # Focal weights fall into the denormal range, where a CPU is many times slower.
    torch.set_flush_denormal(True)
    try:
        with using_threads(threads), keeping_random_state(gpus), torch.enable_grad(), on_gpu, true_float32(device):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.backends.cudnn.benchmark = was_benchmarking


class OutOfMemory(Exception):
    """A cohort did not fit. Smaller ones may."""


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, OutOfMemory | MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def breaks_device(error: BaseException) -> bool:
    """After a device-side assert, for one, every later call on that GPU fails too, until the process ends."""
    return "CUDA error" in str(error)


def is_from_loader(error: BaseException) -> bool:
    """torch reports a loader's death from a signal handler, so the error may surface in any code."""
    return str(error).startswith(("DataLoader worker", "DataLoader timed out", "Pin memory thread"))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpu_info("model name") or platform.processor() or platform.machine()


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "torchvision", "timm", "numpy")}
    return {"plbench": __version__, "python": platform.python_version(), **libraries}


def environment(device: torch.device, precision: torch.dtype, processes: int) -> dict[str, Any]:
    return {
        **_versions(),
        "device": device_name(device),
        "processes": processes,
        "threads": torch.get_num_threads(),
        "precision": str(precision).removeprefix("torch."),
    }
