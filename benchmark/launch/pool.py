"""A pool of reused workers, one for each group of devices."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self

import cloudpickle
import torch
from filelock import Timeout

from ..base.console import logger, shows_progress
from ..base.errors import refusing
from ..planning.cells import Cell
from ..results.records import read_record
from ..training import preemption
from ..training.contract import Failure
from ..training.streams import Resources
from .devices import Devices
from .execution import cell_lock, is_settled
from .jobs import Job, second_tries
from .scorekeeper import Event, Listener, Scorekeeper


def check_portable(cells: Sequence[Cell]) -> None:
    """Let jobs carry their plugins' code, and refuse one that cannot be copied to another process."""
    plugins = {(stage.method, stage.recipe_code.augmentation) for cell in cells for stage in cell.stages}
    fix = "Open files and locks inside the method and not beside it, or name one device in --devices."
    for method in {plugin for pair in plugins for plugin in pair}:
        method.source.travel_by_value()
        with refusing(f"{method.name} cannot be sent to a worker", fix):
            cloudpickle.dumps(method)


class _Worker:
    """One process for each of its devices. They live and die together."""

    def __init__(self, devices: Sequence[torch.device], scratch: Path) -> None:
        self.job: Job | None = None
        self.is_saving = False
        self.processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self._busy: set[Connection] = set()
        rendezvous = f"file://{scratch / uuid.uuid4().hex}"
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
        for rank, device in enumerate(devices):
            ours, theirs = Pipe()
            self.processes[ours] = subprocess.Popen(
                # Not multiprocessing, which would import the user's script again.
                [sys.executable, "-P", "-m", "plbench.launch.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C reaches the pool alone
            )
            theirs.close()
            ours.send((sys.path, str(device), rank, len(devices), rendezvous, shows_progress()))

    def start(self, job: Job, resources: Resources) -> None:
        self.job, self._busy = job, set(self.processes)
        message = cloudpickle.dumps((job, resources))
        for connection in self.processes:
            with suppress(OSError):  # a dead process is found by `poll`
                connection.send_bytes(message)

    def poll(self, tell: Listener) -> Failure | None:
        """Pass on what has arrived. Returns the failure that has ended this worker, if one has."""
        failure = None
        for connection, process in self.processes.items():
            # Looked at first, so that all it sent before dying is read. Its loaders may hold the socket open.
            dead = process.poll() is not None
            try:
                while connection.poll():
                    message = connection.recv()
                    if isinstance(message, Event):
                        tell(message)
                    elif isinstance(message, logging.LogRecord):
                        logger.log(message.levelno, message.msg)
                    elif message == preemption.SAVED:
                        self.is_saving = False
                    elif message is None:
                        self._busy.discard(connection)
                    else:
                        failure = failure or message
            except (EOFError, OSError):
                dead = True
            if dead:
                return _death(process)
        if not self._busy and not failure:
            self.job = None
        return failure

    def save(self) -> None:
        """Ask for checkpoints. The first rank tells the others."""
        self.is_saving = True
        next(iter(self.processes.values())).send_signal(signal.SIGUSR2)

    def stop(self) -> None:
        for connection, process in self.processes.items():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            connection.close()


def _death(process: subprocess.Popen[bytes]) -> Failure:
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    status = process.returncode or 0
    if status >= 0:
        return Failure("failed", f"its worker exited with status {status}")
    guess = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return Failure("failed", f"its worker was killed by signal {-status} ({signal.strsignal(-status)}){guess}")


class Pool:
    """Its workers last until its outermost `with` ends, since each takes seconds to start."""

    def __init__(self) -> None:
        self._workers: dict[tuple[int, tuple[torch.device, ...]], _Worker] = {}
        self._users = 0

    def __enter__(self) -> Self:
        if not self._users:
            self._scratch = tempfile.TemporaryDirectory(prefix="plbench-")
        self._users += 1
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._users -= 1
        if error or not self._users:
            self._stop(list(self._workers))
        if not self._users:
            self._scratch.cleanup()

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    def _stop(self, places: Iterable[Any]) -> None:
        for place in places:
            self._workers.pop(place).stop()

    def run(self, jobs: Sequence[Job], devices: Devices, tell: Listener) -> None:
        """Deal the jobs, in order, to whichever worker is free."""
        queue, settled, told = deque(jobs), set[str](), False
        workers, places = self._workers, list(enumerate(map(tuple, devices.groups)))

        def hear(event: Event) -> None:
            if event.status:
                settled.add(event.cell_id)
            tell(event)

        with preemption.saving_at_sigterm(), self:
            self._stop([place for place, worker in workers.items() if place not in places or worker.poll(hear)])
            while queue or any(worker.job for worker in workers.values()):
                for place in places:
                    if queue and place not in workers:
                        workers[place] = _Worker(place[1], Path(self._scratch.name))
                    if queue and not workers[place].job:
                        job = queue.popleft()
                        workers[place].start(job, devices.resources(job.cells[0].recipe, place[1][0]))
                wait([connection for worker in workers.values() for connection in worker.processes], timeout=1)
                if preemption.is_requested() and not told:
                    told = True
                    for worker in workers.values():
                        worker.save()
                for place, worker in list(workers.items()):
                    if failure := worker.poll(hear):
                        self._stop([place])
                        if worker.job:
                            left = [cell for cell in worker.job.cells if cell.id not in settled]
                            queue.extendleft(_recover(worker.job, left, failure, hear))
                if told and not any(worker.job and worker.is_saving for worker in workers.values()):
                    told = False
                    preemption.acknowledge()


def _recover(job: Job, left: Sequence[Cell], failure: Failure, tell: Listener) -> list[Job]:
    """After a worker's death: the jobs that go on, or else a record of each cell's failure."""
    if jobs := second_tries(job, left, failure):
        return jobs
    for cell in left:
        status, reason = failure.status, failure.reason
        with suppress(Timeout, OSError), cell_lock(cell, job):  # another grid may have taken it up, or finished it
            record = read_record(cell.folder(job.out))
            if record and is_settled(record, cell):
                status, reason = record.status, record.reason or ""
            else:
                Scorekeeper(cell, job.out).stopped(failure)
        tell(Event(cell.id, 1.0, status, reason))
    return []
