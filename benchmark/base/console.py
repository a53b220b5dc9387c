"""Messages and progress. Both go to standard error, which leaves standard output to tables and JSON."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    if sys.stderr.isatty():
        tqdm.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


class _LoggedBar(tqdm):
    """In a log, an occasional whole line and no redrawing."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def progress_bar(title: str, total: float) -> tqdm:
    """A bar with the time remaining."""
    in_terminal = sys.stderr.isatty()
    return (tqdm if in_terminal else _LoggedBar)(
        desc=title,
        total=total,
        file=sys.stderr,
        bar_format="{desc}: {percentage:3.0f}%"
        + (" |{bar}|" if in_terminal else ",")
        + " {elapsed} elapsed, {remaining} remaining{postfix}",
        mininterval=0.2 if in_terminal else 15,
        maxinterval=60,
        miniters=0,
        delay=0.5,
        smoothing=0.05,
        leave=False,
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


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
