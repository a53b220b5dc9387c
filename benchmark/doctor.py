"""`plbench doctor`: what this machine has, and whether training works on each of its devices."""

import importlib.metadata
import os
import platform
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from . import __version__
from .base.console import silenced
from .base.errors import InputError, describe
from .base.files import cache_folder, free_disk
from .data.dataset import BUILT_IN_DATASET, DATASETS, DatasetReader
from .data.images import CheckedImages
from .grid import execute
from .launch.devices import Devices, gpu_problems, usable_gpus
from .models.weights import TIMM_FILES, cached_weights
from .recipes import RECIPES, SMALL_NETWORK
from .results.schema import Result
from .results.score_files import stored_split
from .suites.description import Grid
from .training.augmentations import auto_augment
from .training.hardware import choose_precision, device_memory, device_name, usable_cores, usable_memory
from .training.pixels import PixelBatches, free_shared_memory

_LIBRARIES = (
    *("torch", "torchvision", "timm", "numpy", "scipy", "pillow", "opencv-python-headless", "mmengine-lite"),
    *("pydantic", "filelock", "wandb", "open_clip_torch", "onnx", "onnxscript", "submitit"),
)
_TINY = {"shapes.train_images": 64, "shapes.test_images": 32, "batch_size": 16, "epochs": 2, "lr": 1e-3}
_TOLERANCE = {"float32": 0.05, "auto": 0.25}
"""Of a logit, after those eight steps."""
_LOADED_SIZE, _LOADED_BATCH = 448, 8


def examine(data_root: Path | None, out: Path, loaders: int | None) -> dict[str, Any]:
    """Nothing is downloaded. Each check has a `problem`, which is None if it passed."""
    cpu, gpus = torch.device("cpu"), usable_gpus()
    checks = [{"name": "GPU", "problem": problem} for problem in gpu_problems()]
    with tempfile.TemporaryDirectory(prefix="plbench-") as scratch, silenced():
        checks += _check_training(gpus, Path(scratch))
        checks.append(_check_loaders(Devices([[gpu] for gpu in gpus or [cpu]], True, loaders), Path(scratch)))
        datasets = {name: _state_of(reader, data_root) for name, reader in DATASETS.all().items()}
    backbones = sorted({recipe.backbone for recipe in RECIPES.values()} - {SMALL_NETWORK})
    versions = {"plbench": __version__, "python": platform.python_version(), "CUDA of torch": torch.version.cuda}
    return {
        "versions": versions | {name: _version(name) for name in _LIBRARIES},
        "devices": [_describe(device) for device in (cpu, *gpus)],
        "machine": {
            "system": platform.platform(),
            "cores": os.cpu_count(),
            "usable_cores": usable_cores(),
            "usable_memory_bytes": usable_memory(),
            "free_shared_memory_bytes": None if (free := free_shared_memory()) == float("inf") else free,
        },
        "free_disk_bytes": {"results": free_disk(out), "cache": free_disk(cache_folder("features"))},
        "datasets": datasets,
        "weights": {name: cached_weights(f"timm/{name}", TIMM_FILES) is not None for name in backbones},
        "checks": checks,
    }


def _version(library: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=library)), None)


def _describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": str(device),
        "name": device_name(device),
        "memory_bytes": device_memory(device),
        "precision": str(choose_precision("auto", device)).removeprefix("torch."),
    }


def _state_of(reader: DatasetReader, root: Path | None) -> str:
    """Whether its labels can be read. Its images are not looked at."""
    if reader.name == BUILT_IN_DATASET:
        return "built in"
    try:
        dataset = reader.read(root, {})
    except InputError as error:
        return "not found" if "was found under" in str(error) else f"not usable: {error}"
    return f"{len(dataset.train):,} training and {len(dataset.test):,} test images"


def _check_training(gpus: Sequence[torch.device], scratch: Path) -> list[dict[str, Any]]:
    """A few steps on each device, and on all together, against the same steps on the CPU."""
    runs = [("cpu", ["cpu"], "float32"), ("cpu", ["cpu"], "float32")]
    runs += [(f"{gpu}, {precision}", [str(gpu)], precision) for gpu in gpus for precision in _TOLERANCE]
    if len(gpus) > 1:
        runs.append((f"DDP on {len(gpus)} GPUs", list(map(str, gpus)), "float32"))
    checks, expected = [], None
    for number, (name, devices, precision) in enumerate(runs):
        check: dict[str, Any] = {"name": f"training on {name}", "problem": None}
        try:
            record = _train(devices, precision, scratch / str(number))
            logits = stored_split(record, record.evaluations[-2], "test")[0]
            expected = logits if number == 0 else expected
            check["step_seconds"] = record.cost and (record.cost.seconds or 0) / record.cost.steps
            check["difference_from_cpu"] = None if expected is None else float(abs(logits - expected).max())
            if (check["difference_from_cpu"] or 0) > _TOLERANCE[precision]:
                check["problem"] = f"its logits differ from the CPU's by {check['difference_from_cpu']:.2g}"
        except Exception as error:
            check["problem"] = describe(error)
        checks.append(check)
    return checks[1:] if checks[0]["problem"] is None else checks  # the first run only warms up


def _train(devices: Sequence[str], precision: str, out: Path) -> Result:
    given = {"methods": "apl", "settings": "bdl", "overrides": {**_TINY, "precision": precision}, "workers": 0}
    grid = Grid.read({**given, "devices": devices, "devices_per_cell": len(devices), "out": out})
    (record,) = execute(grid).results
    if record.status != "done":
        raise RuntimeError(record.reason)
    return record


def _check_loaders(devices: Devices, scratch: Path) -> dict[str, Any]:
    """One device's loaders, on a photo-sized JPEG with the augmentation of `bdl-paper`."""
    workers = devices.resources(RECIPES["bdl-paper"], devices.first).workers
    check: dict[str, Any] = {"name": f"loading {_LOADED_SIZE} px images", "problem": None, "workers": workers}
    noise = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(file := scratch / "photo.jpg", quality=90)
    rows = np.arange(_LOADED_BATCH * 10 * max(workers, 1))
    images = CheckedImages([str(file)] * len(rows), "")
    batches = PixelBatches(images, np.split(rows, len(rows) // _LOADED_BATCH), _LOADED_SIZE, auto_augment)
    try:
        times = [time.perf_counter() for _ in batches.on(devices.first, workers)]
        check["images_per_second"] = (len(times) - 1) * _LOADED_BATCH / (times[-1] - times[0])
    except Exception as error:
        check["problem"] = describe(error)
    return check
