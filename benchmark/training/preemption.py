"""A request, from a signal handler, that the cohort in training save its cells after the present step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SECONDS_TO_SAVE = 25
"""By default, Slurm and Kubernetes kill a process 30 s after SIGTERM."""
SAVED = "saved"
"""What a worker tells its pool when it has met a request."""
_waiting: list[Callable[[], None]] = []


class Preempted(BaseException):
    """Ends a job that is to be requeued. It is no cell's failure."""


def request_checkpoint(then: Callable[[], None] = lambda: None) -> None:
    _waiting.append(then)


def is_requested() -> bool:
    return bool(_waiting)


def acknowledge() -> None:
    while _waiting:
        _waiting.pop()()


@contextmanager
def saving_at_sigterm() -> Iterator[None]:
    """SIGTERM still ends the process, once the cells are saved. A handler that the caller has set stays in charge."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def terminate(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # a container's first process outlives that signal

    def save_and_terminate(*_: Any) -> None:
        request_checkpoint(then=terminate)
        signal.signal(signal.SIGALRM, terminate)
        signal.alarm(_SECONDS_TO_SAVE)

    signal.signal(signal.SIGTERM, save_and_terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        acknowledge()
