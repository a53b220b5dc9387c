"""What the user asked for, checked value by value. Nothing here reads data."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..base.errors import InputError, unknown_name
from ..base.files import PathName, user_path
from ..base.names import normalise
from ..base.options import Count, Option, Probability
from ..data.dataset import BUILT_IN_DATASET, DATASETS
from ..data.settings import SETTINGS
from ..method.registry import METHODS
from ..method.search_space import MOST_TRIALS
from ..plugins.plugin import Plugin
from ..plugins.registry import load_plugins
from ..recipes import RECIPE_OPTIONS

PROPORTIONS = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Request:
    methods: Sequence[str]
    settings: Sequence[str] | None = None
    datasets: Sequence[str] = (BUILT_IN_DATASET,)
    proportions: Sequence[float] = PROPORTIONS
    seeds: Sequence[int] = (0,)
    recipe: str | None = None
    weights: PathName | None = None
    data_root: Path | None = None
    label_values: Any = None
    skip_bad_images: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    sweep: Mapping[str, Any] = field(default_factory=dict)
    trials: int | None = None
    download: bool = True
    plugins: Sequence[str] = ()
    other_owners: Sequence[str] = ()
    """When this is part of a larger grid: that grid's plugins, whose values `overrides` and `sweep` may hold too."""


def read_request(arguments: Mapping[str, Any]) -> Request:
    """From the arguments of `run_grid`, whose plugins it loads. A list that was not given is empty."""
    plugins, datasets, values = load_plugins(arguments["plugins"]), arguments["datasets"], arguments["label_values"]
    overrides, backbone = read_mapping(arguments["overrides"], "overrides"), arguments["backbone"]
    if backbone and overrides.setdefault("backbone", backbone) != backbone:
        raise InputError(f"--backbone {backbone} and --set backbone={overrides['backbone']} disagree. Keep one.")
    is_one_file = isinstance(datasets, str) and os.path.isfile(datasets)  # noqa: PTH113 (its name may hold a comma)
    return Request(
        methods=read_names(arguments["methods"], "--methods"),
        settings=read_names(arguments["settings"], "--settings") or None,
        datasets=[datasets] if is_one_file else read_names(datasets, "--datasets"),
        proportions=[] if arguments["proportions"] is None else read_proportions(arguments["proportions"]),
        seeds=[] if arguments["seeds"] is None else read_seeds(arguments["seeds"]),
        recipe=arguments["recipe"],
        weights=arguments["weights"],
        data_root=None if arguments["data_root"] is None else user_path(arguments["data_root"]),
        label_values=list(values) if isinstance(values, Iterator) else values,
        skip_bad_images=arguments["skip_bad_images"],
        overrides=overrides,
        sweep=read_mapping(arguments["sweep"], "sweep"),
        trials=read_trials(arguments["trials"]),
        download=not arguments["dry_run"],
        plugins=[str(file.absolute()) if (file := user_path(name)).is_file() else name for name in plugins],
    )


def with_defaults(request: Request) -> Request:
    if not request.methods:
        raise InputError(
            "Say what to run: --methods apl,splc, or --suite bdl-table1, or --datasets labels.csv alone to compare a "
            "shortlist on your own table. `plbench list` shows the names."
        )
    return dataclasses.replace(
        request,
        datasets=request.datasets or [BUILT_IN_DATASET],
        proportions=request.proportions or PROPORTIONS,
        seeds=request.seeds or [0],
    )


def as_list(values: Any, flag: str) -> list[Any]:
    """A list, one value, or text with commas, as a list that is not empty."""
    if isinstance(values, str):
        values = [item.strip() for item in values.split(",") if item.strip()]
    elif isinstance(values, os.PathLike) or not isinstance(values, Iterable):
        values = [values]
    if not (values := list(values)):
        raise InputError(f"{flag} is empty. Give at least one value.")
    return values


def read_names(values: Any, flag: str) -> list[str]:
    """As `as_list`, of names and paths. None gives an empty list."""
    names = [] if values is None else as_list(values, flag)
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise InputError(
                f"{flag} takes names, not the type {type(name).__name__}. Give the name that it is registered by."
            )
    return [os.fspath(name) for name in names]


def read_mapping(values: Any, argument: str) -> dict[str, Any]:
    if values and not (isinstance(values, Mapping) and all(isinstance(name, str) for name in values)):
        raise InputError(f"Bad {argument}={values!r}. Give a dict of names and their values.")
    return dict(values or {})


def read_choices(values: Any, flag: str) -> list[Any]:
    """As `as_list`, or from a JSON list, which is how to give values that hold commas."""
    if isinstance(values, str) and values.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(values)
    return as_list(values, flag)


def read_proportions(values: Any) -> list[float]:
    try:
        proportions = [Option(0.1, Probability).convert("", value) for value in as_list(values, "--proportions")]
    except InputError:
        proportions = [0]
    if 0 in proportions:
        raise InputError(f"Bad --proportions '{values}'. Each is a share above 0 and at most 1: write 0.1 for 10 %.")
    return sorted(set(proportions))


def read_seeds(values: Any) -> list[int]:
    return sorted({Option(0, Count).convert("--seeds", value) for value in as_list(values, "--seeds")})


def read_trials(value: Any) -> int | None:
    return Option(None, Annotated[int, Field(ge=1, le=MOST_TRIALS)] | None).convert("--trials", value)


def read_assignments(texts: Iterable[str], flag: str) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for text in texts:
        # A plugin's name may hold an equals sign, which then comes before the name of its option.
        found = re.fullmatch(r"([\w -]*\w\s*|.+?\.[^\W\d][\w-]*\s*|[^=]*)=(.*)", text, re.DOTALL)
        name, value = (part.strip() for part in found.groups()) if found else ("", "")
        if not (name and value):
            raise InputError(f"Bad {flag} '{text}'. Write NAME=VALUE, one for each {flag}.")
        if assignments.setdefault(name, value) != value:
            raise InputError(f"{flag} gives {name} two values, {assignments[name]} and {value}. Keep one.")
    return assignments


class Assignments:
    """Values named `FIELD` for the recipe, or `OWNER.OPTION` for a method, a dataset or a setting of the grid."""

    def __init__(
        self, values: Mapping[str, Any], plugins: Iterable[Plugin], flag: str = "--set", others: Iterable[str] = ()
    ) -> None:
        plugins = list(plugins)
        whole = {*(plugin.name for plugin in plugins), *others}
        in_parts: dict[str, set[str]] = {}
        for part, options in (item for plugin in plugins for item in getattr(plugin, "parts", {}).items()):
            in_parts.setdefault(part, set()).update(options)
        owners = {*(part for name in whole for part in name.split("+")), *whole}
        self.recipe: dict[str, Any] = {}
        self._by_owner: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            owner, _, option = key.rpartition(".")
            owner, option = normalise(owner), option.replace("-", "_")
            if not owner:
                if option not in RECIPE_OPTIONS:
                    hint = f"A method's own values are named after it: {flag} apl.tau_top=0.8."
                    raise unknown_name("recipe value", option, RECIPE_OPTIONS, hint)
                self.recipe[option] = value
                continue
            members = [name for name in METHODS.groups.get(owner, [owner]) if name in owners]
            if not members and any(owner in registry.all() for registry in (METHODS, DATASETS, SETTINGS)):
                raise InputError(
                    f"{flag} {key} would have no effect: {owner} is not in this grid. Add it, or drop this."
                )
            if not members:
                raise unknown_name(f"owner in {flag} {key}:", owner, owners)
            for name in members:
                if name not in whole and option not in in_parts.get(name, [option]):
                    raise unknown_name(f"option of {name} in a combination", option, in_parts[name])
                self._by_owner.setdefault(name, {})[option] = value

    def of(self, plugin: Plugin) -> dict[str, Any]:
        """A combination also takes the values of its parts."""
        of_parts = {
            names[option]: value
            for part, names in getattr(plugin, "parts", {}).items()
            for option, value in self._by_owner.get(part, {}).items()
            if option in names
        }
        return of_parts | self._by_owner.get(plugin.name, {})
