"""The options of `--slurm`."""

import re
import shutil
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from ..base.errors import InputError
from ..base.options import Count, Option, PositiveCount, resolve

# These go into a shell script, so they hold nothing that could end its line.
_Word = Annotated[str, Field(pattern=r"^[\w.,:&|\[\]*-]+$")] | None
_OPTIONS = {
    "partition": Option(None, _Word),
    "time": Option("1-00:00:00", Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] | PositiveCount),
    "mem": Option(None, Annotated[str, Field(pattern=r"^\d+([KMGTkmgt][Bb]?)?$")] | PositiveCount | None),
    "gpus": Option(None, Count | None),
    "gpu_type": Option(None, _Word),
    "cpus": Option(None, PositiveCount | None),
    "account": Option(None, _Word),
    "qos": Option(None, _Word),
    "constraint": Option(None, _Word),
    "jobs": Option(None, PositiveCount | None),
    "parallel": Option(256, PositiveCount),
}


def read_slurm_options(given: Mapping[str, Any], device_names: Any, per_cell: int) -> dict[str, Any]:
    aliases = {"memory": "mem", "cpus_per_task": "cpus"}
    names = [name.replace("-", "_") for name in given]
    options = resolve(
        "slurm", _OPTIONS, {aliases.get(name, name): value for name, value in zip(names, given.values(), strict=True)}
    )
    if device_names is not None and any(name.lower() != "cpu" for name in device_names):
        raise InputError("Slurm chooses the GPUs. Drop --devices, and ask for them with --slurm gpus=N.")
    if options["gpus"] is None:
        options["gpus"] = per_cell if device_names is None else 0
    if options["gpus"] % per_cell:
        raise InputError(
            f"--slurm gpus={options['gpus']} is not a multiple of --devices-per-cell {per_cell}. Make it one."
        )
    return options


def check_slurm() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise InputError("--launcher slurm needs submitit. Install it: pip install submitit") from error
    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise InputError("--launcher slurm needs sbatch and squeue, which are not on PATH. Run it on a login node.")


def minutes_of(limit: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    numbers = [int(part) for part in re.split("[-:]", limit)]
    units = [86400, 3600, 60, 1] if "-" in limit else [3600, 60, 1] if len(numbers) == 3 else [60, 1]
    return max(1, -(-sum(number * unit for number, unit in zip(numbers, units, strict=False)) // 60))
