"""The errors that users are meant to see."""

import difflib
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """A bad name, value, path or file. Commands print the message, with no traceback, and exit with status 2."""


class Question(InputError):
    """Input that can be read in several ways. Each answer is a meaning, and the options of `plugin` that say it."""

    def __init__(self, cause: str, answers: Mapping[str, Mapping[str, str]], plugin: str = "") -> None:
        super().__init__(cause, answers, plugin)
        self.cause, self.answers, self.plugin = cause, answers, plugin

    def __str__(self) -> str:
        return self.with_command(())

    def with_command(self, command: Sequence[str]) -> str:
        """Each answer as the whole of `command`, with its flags added."""
        lines = [self.cause]
        for meaning, values in self.answers.items():
            flags = [word for name, value in values.items() for word in ("--set", f"{self.plugin}.{name}={value}")]
            lines += [f"{meaning}:", f"  {shlex.join([*command, *flags])}"]
        return "\n".join(lines)


class Decline(Exception):
    """Raised by a method that does not apply to a cell. The cell is recorded as declined, with the message."""


def near_matches(name: str, choices: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(name, sorted(choices), n=3, cutoff=0.5)


def unknown_name(kind: str, name: str, choices: Iterable[str], hint: str = "") -> InputError:
    """The error for a name that is not among `choices`, with its near matches."""
    choices = sorted(choices)
    near = " or ".join(near_matches(name, choices))
    guess = f" Did you mean {near}?" if near else ""
    return InputError(f"Unknown {kind} '{name}'.{guess} Valid choices: {some(choices, 60) or 'none'}. {hint}".strip())


def some(items: Sequence[object], most: int = 5) -> str:
    """The first `most` items as text for a message, followed by how many more there are."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def describe(error: BaseException) -> str:
    """An exception's type and message on one line, shortened if it is long."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".removesuffix(": ")


@contextmanager
def refusing(problem: str, fix: str = "") -> Iterator[None]:
    """A context that turns any error into an `InputError` with the `problem`, its cause and the `fix`.

    It is for parsing a user's file or calling a user's code, where errors of many kinds arise.
    """
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{problem} ({describe(error)}). {fix}".strip()) from error


class NewerFormat(InputError):
    """A stored file that is whole, but that only a later release can read."""


def check_version(path: object, version: int, newest_known: int) -> None:
    if version > newest_known:
        raise NewerFormat(f"{path} was written by a newer plbench (format {version}). Upgrade plbench to read it.")
