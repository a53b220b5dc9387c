"""Reading the lists, numbers and assignments that a flag or a Python argument gives."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from .errors import InputError
from .options import REQUIRED, Count, Option, Probability

MOST_GRID_CELLS = 200_000


def as_list(values: Any, flag: str) -> list[Any]:
    """A list, one value, or text with commas, as a list that is not empty."""
    if isinstance(values, str):
        values = [item.strip() for item in values.split(",") if item.strip()]
    elif isinstance(values, os.PathLike) or not isinstance(values, Iterable):
        values = [values]
    values = list(itertools.islice(values, MOST_GRID_CELLS + 1))
    if not values:
        raise InputError(f"{flag} is empty. Give at least one value.")
    if len(values) > MOST_GRID_CELLS:
        raise InputError(f"{flag} has over {MOST_GRID_CELLS:,} values, which is the limit of a grid. Give fewer.")
    return values


def read_names(values: Any, flag: str) -> list[str]:
    """As `as_list`, of names and paths."""
    if isinstance(values, str) and flag == "--datasets" and os.path.isfile(values):  # noqa: PTH113 (any length)
        return [values]  # its name may hold a comma
    names = as_list(values, flag)
    if kinds := [type(name).__name__ for name in names if not isinstance(name, str | os.PathLike)]:
        raise InputError(f"{flag} takes names, not the type {kinds[0]}. Give the name that it is registered by.")
    return [os.fspath(name) for name in names]


def read_choices(values: Any, flag: str) -> list[Any]:
    """As `as_list`, or from a JSON list, which is how to give values that hold commas."""
    if isinstance(values, str) and values.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(values)
    return as_list(values, flag)


def read_proportions(values: Any, flag: str = "--proportions") -> list[float]:
    items = as_list(values, flag)
    with contextlib.suppress(InputError):
        proportions = {read_number(value, flag, Probability) for value in items}
        if 0 not in proportions:
            return sorted(proportions)
    raise InputError(f"Bad {flag} '{values}'. Each is a share above 0 and at most 1: write 0.1 for 10 %.")


def read_seeds(values: Any, flag: str = "--seeds") -> list[int]:
    """Whole numbers, and ranges such as 0-9 that include both ends."""

    def seeds_in(value: Any) -> Iterable[int]:
        if not (isinstance(value, str) and (ends := re.fullmatch(r"(\d{1,18}) *- *(\d{1,18})", value))):
            return [read_number(value, flag, Count)]
        if int(ends[1]) > int(ends[2]):
            raise InputError(f"Bad {flag} '{value}'. Put the lower end first: {ends[2]}-{ends[1]}.")
        return range(int(ends[1]), int(ends[2]) + 1)

    return sorted(set(as_list((seed for value in as_list(values, flag) for seed in seeds_in(value)), flag)))


def read_assignments(texts: Iterable[str], flag: str) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for text in texts:
        # A plugin's name may hold an equals sign, which then comes before the name of its option.
        match = re.fullmatch(r"([\w -]*\w\s*|.+?\.[^\W\d][\w-]*\s*|[^=]*)=(.*)", text, re.DOTALL)
        name, value = (part.strip() for part in match.groups()) if match else ("", "")
        if not (name and value):
            raise InputError(f"Bad {flag} '{text}'. Write NAME=VALUE, one for each {flag}.")
        if assignments.setdefault(name, value) != value:
            raise InputError(f"{flag} gives {name} two values, {assignments[name]} and {value}. Keep one.")
    return assignments


def read_count(value: Any, flag: str, least: int = 1, most: int | None = None) -> int:
    return read_number(value, flag, Annotated[int, Field(ge=least, le=most)])


def read_number(value: Any, flag: str, annotation: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise InputError(f"Bad value '{value}' for {flag}: it should be a number.")
    return Option(REQUIRED, annotation).convert(flag, value)
