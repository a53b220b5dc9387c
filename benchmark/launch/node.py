"""What a node runs of a Slurm submission."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from ..base.errors import InputError
from ..base.files import user_path
from ..planning.search import Request
from ..results.runs import enter_choices
from ..training import preemption
from ..training.contract import Failure
from .devices import cuda_problem, gpu_problems, usable_gpus
from .execution import unfinished
from .launcher import Launch
from .scorekeeper import Scorekeeper, listings

_SECONDS_TO_SAVE = 60
"""Slurm's warning comes 90 s before the time limit."""


@dataclass
class ArrayTask:
    """It holds the grid and its requests as bytes, so that the plugins' code stays as it was at submission."""

    work: bytes
    run_file: Path
    needs_gpus: bool

    def __call__(self) -> None:
        grid, requests = cloudpickle.loads(self.work)
        if self.needs_gpus and not usable_gpus():
            _refuse(requests, user_path(grid.out))
        launch = Launch(grid)
        with saving_on_signals(), launch.pool:
            requests = launch.search(requests)
            if chosen := [request for request in requests if request.waited_for]:
                enter_choices(self.run_file, listings(chosen, launch.out))
            records = launch.train([request.cell for request in requests if not request.search])
        if any(request.search or records[request.cell.id].status == "failed" for request in requests):
            raise RuntimeError("Some cells failed. Run the grid's command again for the reasons.")

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or at the time limit. The requeued job resumes from its checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _refuse(requests: Sequence[Request], out: Path) -> None:
    """The cause goes into the records too, where the next `plbench run` finds it."""
    reason = f"A GPU was asked for, and {os.uname().nodename} has none to use. {cuda_problem() or gpu_problems()[0]}"
    for cell in unfinished([request.cell for request in requests if not request.search], out):
        cell.folder(out).mkdir(parents=True, exist_ok=True)
        Scorekeeper(cell, out).stopped(Failure("failed", reason))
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
