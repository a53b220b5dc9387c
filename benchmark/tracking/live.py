"""Curves for W&B while a grid runs.

A process of its own sends them, so that no outage can stop or slow training. It owes nothing: when the grid has ended,
`cells.log_cells` resumes each run and adds what is missing.
"""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from ..base.errors import describe
from ..results.schema import Description
from .cells import Project, run_options
from .sending import Sender, was_deleted

_SECONDS_TO_FINISH = 30


class Curve(NamedTuple):
    """What is new of a cell's curves."""

    points: Mapping[int, Mapping[str, Any]]
    """By epoch."""
    exit_code: int | None = None
    """Once it has ended."""


class Follower(Protocol):
    def __call__(self, cell: Description, curve: Curve) -> None: ...


@contextmanager
def following(project: Project) -> Iterator[Follower]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(project)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={"WANDB_ERROR_REPORTING": "false", **os.environ},
        start_new_session=True,  # Ctrl-C reaches the grid alone
    )
    pipe, described, seconds = process.stdin, set[str](), 2
    assert pipe is not None

    def follow(cell: Description, curve: Curve) -> None:
        options = None if cell.id in described else run_options(cell)
        described.add(cell.id)
        with suppress(OSError):  # the sender has given up
            pipe.write(json.dumps([cell.id, options, *curve], default=str).encode() + b"\n")
            pipe.flush()

    try:
        yield follow
        seconds = _SECONDS_TO_FINISH
    finally:
        with suppress(OSError, subprocess.TimeoutExpired):
            pipe.write(b"\n")  # loaders that were forked meanwhile may hold the pipe open
            pipe.close()
            process.wait(seconds)
        process.kill()
        process.wait()


def _send(project: Project) -> None:
    inbox: queue.Queue[bytes] = queue.Queue()
    has_ended = threading.Event()

    def listen() -> None:
        """Always, or a full pipe would hold up the grid."""
        with open(0, "rb") as lines:
            while line := lines.readline().strip():
                inbox.put(line)
        has_ended.set()
        inbox.put(b"")

    threading.Thread(target=listen, daemon=True).start()
    sender, runs = Sender(*project), {}
    if not (sender.online and sender.wandb.login(prompt=False)):
        return
    with ThreadPoolExecutor() as finishing:  # a run that was deleted is slow to give up, and must hold up no other
        while (line := inbox.get()) and not has_ended.is_set():
            cell, options, points, exit_code = json.loads(line)
            try:
                if options:
                    runs[cell] = sender.start(cell, options, resume="allow")
            except Exception as error:
                if not was_deleted(error):
                    raise
            if run := runs.get(cell):
                for epoch, values in points.items():
                    run.log(values, step=int(epoch), commit=True)
                if exit_code is not None:
                    finishing.submit(runs.pop(cell).finish, exit_code)
        for run in runs.values():
            finishing.submit(run.finish)


if __name__ == "__main__":
    messages = os.fdopen(os.dup(2), "w")
    os.dup2(1, 2)  # W&B's own messages would break into the progress bar
    try:
        _send(json.loads(sys.argv[1]))
    except Exception as error:
        print(f"W&B takes no live curves ({describe(error)}). Training goes on.", file=messages, flush=True)
    os._exit(0)  # W&B's exit hooks would wait for a server that may be down
