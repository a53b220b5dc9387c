"""Submitting jobs to Slurm as an array, through submitit. The command returns once they are queued."""

import getpass
import json
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import cloudpickle
from filelock import FileLock
from pydantic import Field

from ..base.console import count, say, warn
from ..base.errors import InputError, describe
from ..base.files import write_json
from ..base.options import Count, Option, PositiveCount, resolve
from ..planning.cells import Cell
from ..results.records import read_record
from .devices import read_devices
from .execution import is_settled
from .jobs import Job, balance, make_jobs
from .local import run_locally
from .pool import check_portable

FORMAT, VERSION = "plbench-submissions", 1
_MOST_ARRAY_TASKS = 1000  # Slurm's default MaxArraySize
_MEMORY_FOR_CELLS = 4 * 2**30  # the nodes' devices are unknown here; a job splits further if it runs out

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
    if device_names is not None and read_devices(device_names, 1).first.type != "cpu":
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


@dataclass
class _ArrayTask:
    """What a node runs. It holds the job as bytes, so that the plugins' code stays as it was at submission."""

    job: bytes
    per_cell: int

    def __call__(self) -> None:
        job: Job = cloudpickle.loads(self.job)
        devices = read_devices(None, self.per_cell, job.cells[0].recipe.is_light)
        run_locally(make_jobs(job.cells, job.out, job.keep_checkpoints, devices.memory_for_cells()), devices)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or at the time limit. The requeued job resumes from its checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def submit_missing(
    cells: Sequence[Cell], out: Path, keep_checkpoints: bool, options: Mapping[str, Any], per_cell: int
) -> None:
    """Say what is done, running and failed, and submit the rest together with the failed."""
    folder = out / "slurm"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock"):
        submitted, alive = _read_submissions(folder / "submissions.json"), _jobs_in_queue()
        # Read after the queue, so that a job that ends in between is not taken for lost.
        records = {cell: read_record(cell.folder(out), quiet=True) for cell in cells}
        unsettled = [cell for cell in cells if not is_settled(records[cell], cell)]
        missing = [cell for cell in unsettled if submitted.get(cell.id) not in alive]
        failed = [(cell, record) for cell in missing if (record := records[cell]) and record.status == "failed"]
        say(
            f"{len(cells) - len(unsettled)} done, {len(unsettled) - len(missing)} running or queued, "
            f"{len(failed)} failed, {len(missing) - len(failed)} missing."
        )
        for cell, record in failed:
            say(f"{cell.title} failed: {record.reason}")
        if lost := sorted({submitted[cell.id] for cell in missing if cell.id in submitted and not records[cell]}):
            say(f"Ended without finishing: job {', '.join(lost)}. Their logs are in {folder}.")
        if not missing:
            return
        check_portable(missing)
        jobs = balance(make_jobs(missing, out, keep_checkpoints, _MEMORY_FOR_CELLS), options["jobs"] or 1)
        for start in range(0, len(jobs), _MOST_ARRAY_TASKS):
            array = jobs[start : start + _MOST_ARRAY_TASKS]
            for job, job_id in zip(array, _submit(array, folder, options, per_cell), strict=True):
                submitted |= {cell.id: job_id for cell in job.cells}
            write_json(folder / "submissions.json", {"format": FORMAT, "version": VERSION, "cells": submitted})
    say(f"Submitted {count(len(missing), 'cell')} as {count(len(jobs), 'job')}. Run this command again to follow them.")


def _read_submissions(path: Path) -> dict[str, str]:
    try:
        content = json.loads(path.read_bytes())
        cells, is_newer = dict(content["cells"]), content["version"] > VERSION
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        warn(f"{path} is damaged. Cells still in the queue will be submitted again, but will not run twice.")
        return {}
    if is_newer:
        raise InputError(f"{path} was written by a newer plbench. Upgrade to go on with this grid.")
    return cells


def _jobs_in_queue() -> set[str]:
    """From squeue, since sacct knows nothing on a cluster without accounting."""
    command = ["squeue", "--noheader", "--array", "--user", getpass.getuser(), "--format", "%i"]
    try:
        return set(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.split())
    except subprocess.SubprocessError as error:
        detail = str(getattr(error, "stderr", None) or describe(error)).strip()
        raise InputError(f"Slurm did not answer ({detail}), so nothing was submitted. Try again later.") from error


def _submit(jobs: Sequence[Job], folder: Path, options: Mapping[str, Any], per_cell: int) -> list[str]:
    import submitit

    gpus = ":".join(filter(None, ["gpu", options["gpu_type"], str(options["gpus"])])) if options["gpus"] else None
    parameters = {
        "job_name": "plbench",
        "time": _minutes(str(options["time"])),
        "mem": options["mem"] and str(options["mem"]),
        "gres": gpus,
        "cpus_per_task": options["cpus"] or max(4 * options["gpus"], per_cell),
        "array_parallelism": options["parallel"],
        "additional_parameters": {"requeue": True},
        **{name: options[name] for name in ("partition", "account", "qos", "constraint")},
    }
    if not gpus:
        parameters["setup"] = ["export CUDA_VISIBLE_DEVICES="]
    executor = submitit.SlurmExecutor(folder, max_num_timeout=20)
    executor.update_parameters(**{name: value for name, value in parameters.items() if value is not None})
    try:
        submitted = executor.submit_array([_ArrayTask(cloudpickle.dumps(job), per_cell) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the jobs ({describe(error)}). Check the --slurm options.") from error
    return [str(job.job_id) for job in submitted]


def _minutes(limit: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    numbers = [int(part) for part in re.split("[-:]", limit)]
    units = [86400, 3600, 60, 1] if "-" in limit else [3600, 60, 1] if len(numbers) == 3 else [60, 1]
    return max(1, -(-sum(number * unit for number, unit in zip(numbers, units, strict=False)) // 60))
