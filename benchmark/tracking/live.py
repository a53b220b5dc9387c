"""Curves for W&B while a grid runs.

A process of its own sends them, so that no outage can stop or slow training. It owes nothing: when the grid has ended,
`cells.log_cells` resumes each run and adds what is missing.
"""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ..base.errors import describe
from ..results.schema import Description
from .cells import run_options
from .sending import Project, Sender, was_deleted

_SECONDS_TO_FINISH = 30


class Curve(NamedTuple):
    """What is new of a cell's curves."""

    points: Mapping[int, Mapping[str, Any]]
    """By epoch."""
    exit_code: int | None = None
    """Once it has ended."""


@contextmanager
def following(project: Project) -> Iterator[Callable[[Description, Curve], None]]:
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


def _relay(project: Project) -> None:
    """This thread only reads, since a full pipe would hold up the grid."""
    messages, runs, sender = os.fdopen(os.dup(2), "w"), {}, functools.cache(lambda: Sender(*project))
    os.dup2(1, 2)  # W&B's own messages would break into the progress bar

    def send(cell: str, options: dict[str, Any] | None, points: dict[str, Any], exit_code: int | None) -> None:
        try:
            if options and sender().is_online:
                runs[cell] = sender().start(cell, options, resume="allow")
            for epoch, values in points.items() if cell in runs else ():
                runs[cell].log(values, step=int(epoch), commit=True)
            if cell in runs and exit_code is not None:
                finishing.submit(runs.pop(cell).finish, exit_code)
        except Exception as error:
            if not was_deleted(error):
                print(f"W&B takes no live curves ({describe(error)}). Training goes on.", file=messages, flush=True)
                os._exit(0)

    # A run that was deleted is slow to give up, and must hold up no other.
    with ThreadPoolExecutor() as finishing, ThreadPoolExecutor(1) as sending, open(0, "rb") as lines:
        while line := lines.readline().strip():
            sending.submit(send, *json.loads(line))
        sending.shutdown(cancel_futures=True)
        finishing.map(lambda run: run.finish(), runs.values())


if __name__ == "__main__":
    _relay(json.loads(sys.argv[1]))
    os._exit(0)  # W&B's exit hooks would wait for a server that may be down
