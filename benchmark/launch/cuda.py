"""Why CUDA does not start, in words that lead to the fix."""

import os
import re
import warnings
from pathlib import Path

import torch

from ..base.errors import describe

_INSTALL = "install the build of torch that suits it: https://pytorch.org/get-started/locally/"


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
