"""What a node runs of a Slurm submission."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from ..base.console import say
from ..base.errors import InputError
from ..planning.cells import Cell
from ..results.schema import Record
from ..results.score_files import TUNING
from ..tracking.cells import Project
from ..training import preemption
from ..training.contract import Failure
from .cuda import cuda_problem
from .devices import gpu_problems, read_devices, usable_gpus
from .jobs import Job, make_jobs
from .local import run_locally
from .reuse import current_records, unfinished
from .scorekeeper import Scorekeeper
from .searches import tune

_SECONDS_TO_SAVE = 60
"""Slurm's warning comes 90 s before the time limit."""


@dataclass
class ArrayTask:
    """It holds the job as bytes, so that the plugins' code stays as it was at submission."""

    job: bytes
    per_cell: int
    needs_gpus: bool
    loaders: int | None
    project: Project | None = None

    def __call__(self) -> None:
        job: Job = cloudpickle.loads(self.job)
        if self.needs_gpus and not usable_gpus():
            _refuse(job)
        with saving_on_signals():
            cells = tune(job.cells, lambda trials: self._train(trials, job.out / TUNING, False))
            records = self._train([cell for cell in cells if not cell.search], job.out, job.keep_checkpoints)
        if len(records) < len(cells) or any(record.status == "failed" for record in records.values()):
            raise RuntimeError("Some cells failed. Run the grid's command again for the reasons.")

    def _train(self, cells: Sequence[Cell], out: Path, keep_checkpoints: bool) -> dict[str, Record]:
        if todo := unfinished(cells, out):
            devices = read_devices(None, self.per_cell, todo[0].recipe.is_light, self.loaders)
            say(f"Training on {devices}.")
            run_locally(make_jobs(todo, out, keep_checkpoints, devices.memory_for_cells()), devices, self.project)
        return current_records(cells, out, just_run=cells)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or at the time limit. The requeued job resumes from its checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _refuse(job: Job) -> None:
    """The cause goes into the records too, where the next `plbench run` finds it."""
    reason = f"A GPU was asked for, and {os.uname().nodename} has none to use. {cuda_problem() or gpu_problems()[0]}"
    for cell in unfinished([cell for cell in job.cells if not cell.search], job.out):
        cell.folder(job.out).mkdir(parents=True, exist_ok=True)
        Scorekeeper(cell, job.out, lambda *_: None).stopped(Failure("failed", reason))
    raise InputError(reason)


@contextmanager
def saving_on_signals() -> Iterator[None]:
    """Save the cells at SIGTERM, which warns of pre-emption. At SIGUSR2, save them and then let submitit requeue."""
    process = os.getpid()

    def give_up(*_: Any) -> None:
        raise preemption.Preempted

    def save_and_stop(*_: Any) -> None:
        if os.getpid() == process:  # not in a loader, which inherits the handler
            preemption.request_checkpoint(then=give_up)
            signal.alarm(_SECONDS_TO_SAVE)  # it may be scoring, or waiting for its workers

    handlers = {
        signal.SIGUSR2: save_and_stop,
        signal.SIGTERM: lambda *_: preemption.request_checkpoint(),
        signal.SIGALRM: give_up,
    }
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    is_preempted = False
    try:
        yield
    except preemption.Preempted:
        is_preempted = True
    finally:
        signal.alarm(0)
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if is_preempted:
        signal.raise_signal(signal.SIGUSR2)
        raise preemption.Preempted  # had nothing ended the process, its work would seem done
