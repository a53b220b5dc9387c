"""Messages and progress. Both go to standard error, which leaves standard output to tables and JSON.

Messages are records of the logger `plbench`. Raising its level silences them, and the progress bars with them.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from logging.handlers import QueueHandler
from types import SimpleNamespace

from tqdm import tqdm

logger = logging.getLogger("plbench")


def say(message: str) -> None:
    logger.info(message)


def warn(message: str) -> None:
    logger.warning(message)


def show(text: str) -> None:
    """To standard output. A reader that has seen enough, such as `head`, neither stops the work nor hides a failure."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def shows_progress() -> bool:
    return logger.isEnabledFor(logging.INFO)


@contextmanager
def silenced() -> Iterator[None]:
    """For work that is repeated, and has given its messages already."""
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


class _Console(logging.Handler):
    """Prints each message, unless the calling program has a handler that shows it."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
        if any(handler is not self and _shows_messages(handler) for handler in handlers):
            return
        text = ("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage()
        if sys.stderr.isatty():
            tqdm.write(text, file=sys.stderr)
        else:
            print(text, file=sys.stderr, flush=True)


def _shows_messages(handler: logging.Handler) -> bool:
    """False for one that only keeps them, as in a file."""
    if isinstance(handler, logging.StreamHandler):
        return handler.stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return not isinstance(handler, logging.NullHandler)


logger.addHandler(_Console())
if logger.level == logging.NOTSET:  # the program may have set it before importing plbench
    logger.setLevel(logging.INFO)


def relay_messages(send: Callable[[logging.LogRecord], None], with_progress: bool) -> None:
    """In a worker: hand messages to `send`, so that the calling program's levels and handlers apply to them."""
    logger.handlers, logger.propagate = [QueueHandler(SimpleNamespace(put_nowait=send))], False
    logger.setLevel(logging.INFO if with_progress else logging.WARNING)


class _LoggedBar(tqdm):
    """In a log, an occasional whole line and no redrawing."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def progress_bar(title: str, total: float) -> tqdm:
    """A bar with the time remaining."""
    in_terminal = sys.stderr.isatty()
    bar = " |{bar}|" if in_terminal else ","
    return (tqdm if in_terminal else _LoggedBar)(
        desc=title,
        total=total,
        bar_format="{desc}: {percentage:3.0f}%" + bar + " {elapsed} elapsed, {remaining} remaining{postfix}",
        mininterval=0.2 if in_terminal else 15,
        maxinterval=60,
        miniters=0,
        delay=0.5,
        smoothing=0.05,
        leave=False,
        disable=not shows_progress(),
    )


def format_bytes(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"


def format_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_setting(name: str, proportion: float | None) -> str:
    return name if proportion is None else f"{name} {proportion:g}"


def format_values(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def count(number: int, noun: str) -> str:
    """A number with its noun, for a message: "1 image" or "2,000 images"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
