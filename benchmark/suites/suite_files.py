"""Suite files: a grid, and perhaps the shape of its table, as TOML. Paths in one start at its folder."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from ..base.console import format_bytes, say
from ..base.errors import InputError, check_version, refusing, unknown_name
from ..base.files import PathName, check_replaceable, output_file, user_path, writable_folder
from ..base.names import normalise
from ..base.text import decode
from ..results.layout import VERSION, Suite, declared_suite, flattened
from ..results.migrations import upgrade_suite
from .description import Grid

_MOST_BYTES = 2_000_000
_FIELDS = {"set": "overrides", "weights_file": "weights"}
"""The keys that differ from their fields in `Grid`. In a file, `weights` says whether a table shows raw or EMA."""
# A file that is passed on must not upload, write another suite file or do nothing.
_ONLY_FLAGS = ("dry_run", "plan_for", "save", "wandb")
_GRID_KEYS = {*_FIELDS, *Grid.model_fields} - {*_FIELDS.values(), *_ONLY_FLAGS}
_TABLE_KEYS = set(Suite.model_fields) - _GRID_KEYS - {"version"}
_SAVED = "# Written by plbench. Run it with: plbench run --suite FILE\n"


class SuiteFile(NamedTuple):
    path: Path
    built_in: bool
    table: Suite | None
    """None for a file that holds only a grid."""
    grid: Grid
    """What it says beyond its table."""


def built_in_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def with_suite(grid: Grid) -> tuple[Grid, SuiteFile | None]:
    """The grid with what its suite file adds, and the file that declares its table, if one does."""
    seen: set[Path] = set()
    while grid.suite is not None:
        file = open_suite(grid.suite)
        if file.path.resolve() in seen:
            raise InputError(f"The suite {file.path} names itself under `suite`. Delete that line.")
        seen.add(file.path.resolve())
        grid = grid.over(file.grid).replace(suite=file.grid.suite)
        if file.table:
            return grid, file
    return grid, None


def open_suite(name: PathName) -> SuiteFile:
    """By a built-in suite's name, or a user's path."""
    name = os.fspath(name)
    built_in = built_in_suites().get(normalise(name))
    path = built_in or user_path(name)
    if not path.is_file():
        if re.search(r"[/\\]|\.toml$", name):
            fix = "Give a TOML file, or a name in `plbench list suites`."
            raise InputError(f"The suite file {name} does not exist. {fix}")
        raise unknown_name("suite", name, built_in_suites(), "A suite of your own is the path of a TOML file.")
    values = _read_toml(path)
    try:
        return SuiteFile(path, bool(built_in), *_parse(values, path.parent))
    except (InputError, RecursionError) as error:
        raise InputError(f"Bad suite {path}: {str(error).rstrip('.')}.") from error


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"The suite {path} is over the limit of {format_bytes(_MOST_BYTES)}. Is it another file?")
    with refusing(f"The suite {path} cannot be read", "Save it as TOML, in UTF-8."):
        values = tomllib.loads(re.sub(r"\r\n?", "\n", decode(path, path.read_bytes())))
    if "version" not in values:
        raise InputError(f"The suite {path} does not say its format. Put `version = {VERSION}` on its first line.")
    if isinstance(values["version"], int):
        check_version(path, values["version"], VERSION)
    return values


def _parse(values: dict[str, Any], folder: Path) -> tuple[Suite | None, Grid]:
    for key in values:
        if key in _ONLY_FLAGS:
            raise InputError(f"`{key}` cannot be in a file. Delete it, and give --{key.replace('_', '-')}.")
        if key not in (*_GRID_KEYS, *_TABLE_KEYS, "version"):
            raise unknown_name("key", key, (*_GRID_KEYS, *_TABLE_KEYS))
    table = None
    if values["version"] != VERSION or values.keys() & _TABLE_KEYS:  # version 1 holds only tables
        table = declared_suite(
            upgrade_suite({key: value for key, value in values.items() if key in Suite.model_fields})
        )
        if "suite" in values:
            raise InputError("it declares a table, and names another under `suite`. Keep one.")
    of_grid = {
        _FIELDS.get(key, key): flattened(value)
        for key, value in values.items()
        if key in _GRID_KEYS and not (table and key in Suite.model_fields)
    }
    return table, _with_paths(
        Grid.read(of_grid), lambda name: folder / user_path(name), lambda name: str(folder / name)
    )


def _with_paths(grid: Grid, locate: Callable[[str], Path], rewrite: Callable[[Path], str]) -> Grid:
    """With each path rewritten. A dataset, plugin or suite is a path if `locate` finds a file of its name."""

    def moved(name: str) -> str:
        is_file = locate(name).is_file() or name.lower().endswith((".py", ".toml"))
        return rewrite(user_path(name)) if is_file else name

    changes: dict[str, Any] = {
        "datasets": list(map(moved, grid.datasets)),
        "plugins": list(map(moved, grid.plugins)),
        "suite": grid.suite and moved(grid.suite),
        "weights": grid.weights and moved(grid.weights),
        "data_root": grid.data_root and rewrite(user_path(grid.data_root)),
        "out": rewrite(user_path(grid.out)),
    }
    return grid.replace(**{name: changes[name] for name in changes if name in grid.model_fields_set})


def grid_as_toml(grid: Grid, path: Path, heading: str = _SAVED) -> bytes:
    """The content of a suite file at `path` that runs this grid."""

    def from_file(place: Path) -> str:
        return str(place) if place.is_absolute() else os.path.relpath(place.resolve(), path.resolve().parent)

    grid, keys = _with_paths(grid, user_path, from_file), {field: key for key, field in _FIELDS.items()}
    # A value that was given is saved even if it is the default, since it may override a suite's.
    given = {name: getattr(grid, name) for name in Grid.model_fields if name in grid.model_fields_set}
    content = {name: value for name, value in given.items() if name not in _ONLY_FLAGS and value not in (None, [], {})}
    content |= grid.model_dump(include={"winners"}, exclude_defaults=True)
    values = {"version": VERSION, **{keys.get(name, name): _storable(value) for name, value in content.items()}}
    with refusing("This grid cannot be saved as TOML", "Drop --save."):
        return (heading + tomli_w.dumps(values)).encode()


def _storable(value: Any) -> Any:
    """TOML has no None. Options read the word instead."""
    if isinstance(value, Mapping):
        return {name: _storable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_storable, value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return "none" if value is None else value


def check_saving(grid: Grid, path: Path) -> None:
    """Only a file as `--save` wrote it may be replaced, and not by one that would merely name it."""
    if path.suffix.lower() != ".toml":
        raise InputError(f"--save {path} does not name a suite file. End it in .toml.")
    check_replaceable(path, "a saved grid", lambda content: content.startswith(_SAVED.encode()), "--save")
    if grid.suite and user_path(grid.suite).resolve() == path.resolve():
        raise InputError(f"--save would replace the suite {path} that this grid reads. Name another file.")


def save_grid(grid: Grid, path: Path) -> None:
    writable_folder(path.parent, "Name another place in --save.")
    with output_file(path) as file:
        file.write(grid_as_toml(grid, path))
    say(f"Saved this grid as {path}.")
