"""A request, from a signal handler, that the cohort in training save its cells after the present step."""

from collections.abc import Callable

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
