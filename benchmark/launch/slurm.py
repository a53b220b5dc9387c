"""Submitting jobs to Slurm as an array, through submitit. The command returns once they are queued."""

import getpass
import json
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import cloudpickle
from filelock import FileLock
from pydantic import Field

from ..base.console import count, say
from ..base.errors import InputError, check_version, describe, unknown_name
from ..base.files import unless_damaged, write_json
from ..base.hashing import digest
from ..base.options import Count, Option, PositiveCount, resolve
from ..planning.search import Request
from ..results.migrations import seeds_of_former_searches
from ..suites.description import Grid
from .execution import is_settled
from .jobs import balance, make_jobs
from .launcher import Launch, stored_records
from .node import ArrayTask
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


def slurm_options(grid: Grid) -> dict[str, Any] | None:
    """None if the grid trains on this machine."""
    launcher, per_cell, aliases = (
        grid.launcher.lower(),
        grid.devices_per_cell,
        {"memory": "mem", "cpus_per_task": "cpus"},
    )
    if launcher not in ("local", "slurm"):
        raise unknown_name("launcher", launcher, ("local", "slurm"))
    if launcher == "local":
        if grid.slurm:
            raise InputError("--slurm options have no effect here. Add --launcher slurm.")
        return None
    given = {name.replace("-", "_"): value for name, value in grid.slurm.items()}
    options = resolve("slurm", _OPTIONS, {aliases.get(name, name): value for name, value in given.items()})
    if any(name.lower() != "cpu" for name in grid.devices):
        raise InputError("Slurm chooses the GPUs. Drop --devices, and ask for them with --slurm gpus=N.")
    if (gpus := options["gpus"]) is None:
        options["gpus"] = 0 if grid.devices else per_cell
    elif gpus % per_cell:
        raise InputError(f"--slurm gpus={gpus} is not a multiple of --devices-per-cell {per_cell}. Make it one.")
    if not (grid.dry_run or find_spec("submitit")):
        raise InputError("--launcher slurm needs submitit. Install it: pip install submitit")
    if not (grid.dry_run or (shutil.which("sbatch") and shutil.which("squeue"))):
        raise InputError("--launcher slurm needs sbatch and squeue, which are not on PATH. Run it on a login node.")
    return options


def submit_missing(requests: Sequence[Request], launch: Launch, options: Mapping[str, Any], run_file: Path) -> None:
    """Say what is done, running and failed, and submit the rest together with the failed."""
    folder = launch.out / "slurm"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock"):
        submitted, alive = _read_submissions(folder / "submissions.json"), _jobs_in_queue()
        if not (missing := _missing(requests, launch.out, submitted, alive)):
            return
        check_portable([request.cell for request in missing])
        tasks = _tasks_for(missing, launch.out, options["jobs"])
        for start in range(0, len(tasks), _MOST_ARRAY_TASKS):
            array = tasks[start : start + _MOST_ARRAY_TASKS]
            for task, job in zip(array, _submit(array, folder, options, launch.grid, run_file), strict=True):
                submitted |= dict.fromkeys(map(_key, task), job)
            write_json(folder / "submissions.json", {"format": FORMAT, "version": VERSION, "cells": submitted})
    cells = count(len(set(map(_key, missing))), "cell")
    say(f"Submitted {cells} as {count(len(tasks), 'job')}. Run this command again to follow them.")


def _key(request: Request) -> str:
    """The same before and after its search has a winner, since the job that searches goes on to train it."""
    return digest(request.search_id, request.cell.seed, request.change) if request.search_id else request.cell.id


def _missing(requests: Sequence[Request], out: Path, submitted: Mapping[str, str], alive: set[str]) -> list[Request]:
    # Read after the queue, so that a job that ends in between is not taken for lost.
    stored = stored_records([request.cell for request in requests if not request.search], out)
    cells, former = {_key(request): request for request in requests}, seeds_of_former_searches(submitted, alive)
    records = {key: None if request.search else stored.get(request.cell.id) for key, request in cells.items()}
    unsettled = [key for key, request in cells.items() if not is_settled(records[key], request.cell)]
    running = {key for key in unsettled if submitted.get(key) in alive}
    running |= {key for key in unsettled if cells[key].search_id and cells[key].cell.seed in former}
    missing = [key for key in unsettled if key not in running]
    failed = [record for key in missing if (record := records[key]) and record.status == "failed"]
    say(
        f"{len(cells) - len(unsettled)} done, {len(running)} running or queued, {len(failed)} failed, "
        f"{len(missing) - len(failed)} missing."
    )
    for record in failed:
        say(f"{record.title} failed: {record.reason}")
    if lost := sorted({submitted[key] for key in missing if key in submitted and not records[key]}):
        say(f"Ended without finishing: job {', '.join(lost)}. Their logs are in {out / 'slurm'}.")
    to_submit = set(missing)
    return [request for request in requests if _key(request) in to_submit]


def _tasks_for(requests: Sequence[Request], out: Path, wanted: int | None) -> list[list[Request]]:
    """One for each cohort, and one for the searches that share their splits, with their seeds. `wanted` splits them."""
    ready = {request.cell.id: request for request in requests if not request.search}
    jobs = make_jobs([request.cell for request in ready.values()], out, False, _MEMORY_FOR_CELLS)
    tasks = [[ready[cell.id] for cell in job.cells] for job in balance(jobs, wanted or 1)]
    alike: dict[Any, dict[str, list[Request]]] = {}
    for request in requests:
        if search := request.search:
            splits = request.cell.data, request.cell.mask.setting.title, search.seed
            alike.setdefault(splits, {}).setdefault(search.id, []).append(request)
    for searches in alike.values():
        parts = min(len(searches), max(1, (wanted or 1) // len(alike)))
        shares = (list(searches.values())[start::parts] for start in range(parts))
        tasks += [[request for waiting in share for request in waiting] for share in shares]
    return tasks


def _read_submissions(path: Path) -> dict[str, str]:
    with unless_damaged(path, "Cells still in the queue will be submitted again, but will not run twice."):
        content = json.loads(path.read_bytes())
        check_version(path, content["version"], VERSION)
        return dict(content["cells"])
    return {}


def _jobs_in_queue() -> set[str]:
    """From squeue, since sacct knows nothing on a cluster without accounting."""
    command = ["squeue", "--noheader", "--array", "--user", getpass.getuser(), "--format", "%i"]
    try:
        return set(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.split())
    except subprocess.SubprocessError as error:
        detail = str(getattr(error, "stderr", None) or describe(error)).strip()
        raise InputError(f"Slurm did not answer ({detail}), so nothing was submitted. Try again later.") from error


def _submit(
    tasks: Sequence[Sequence[Request]], folder: Path, options: Mapping[str, Any], grid: Grid, run_file: Path
) -> list[str]:
    import submitit

    gpus = ":".join(filter(None, ["gpu", options["gpu_type"], str(options["gpus"])])) if options["gpus"] else None
    cpus = options["cpus"] or max((grid.workers or 4) * options["gpus"], grid.devices_per_cell)
    setup = [f"export SRUN_CPUS_PER_TASK={cpus}"]  # from Slurm 22.05, srun may not inherit sbatch's --cpus-per-task
    parameters = {
        "job_name": "plbench",
        "time": minutes_of(str(options["time"])),
        "mem": options["mem"] and str(options["mem"]),
        "gres": gpus,
        "cpus_per_task": cpus,
        "setup": setup if gpus else [*setup, "export CUDA_VISIBLE_DEVICES="],
        "array_parallelism": options["parallel"],
        "additional_parameters": {"requeue": True},
        **{name: options[name] for name in ("partition", "account", "qos", "constraint")},
    }
    executor = submitit.SlurmExecutor(folder, max_num_timeout=20)
    executor.update_parameters(**{name: value for name, value in parameters.items() if value is not None})
    on_node = grid.without("launcher", "slurm", "devices").replace(out=str(folder.parent))
    try:
        submitted = executor.submit_array(
            [ArrayTask(cloudpickle.dumps((on_node, task)), run_file, needs_gpus=bool(gpus)) for task in tasks]
        )
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the jobs ({describe(error)}). Check the --slurm options.") from error
    return [str(job.job_id) for job in submitted]


def minutes_of(limit: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    numbers = [int(part) for part in re.split("[-:]", limit)]
    units = [86400, 3600, 60, 1] if "-" in limit else [3600, 60, 1] if len(numbers) == 3 else [60, 1]
    return max(1, -(-sum(number * unit for number, unit in zip(numbers, units, strict=False)) // 60))
