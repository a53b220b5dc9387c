"""`--ablate` and `--sensitivity`: cells that differ from a method's own in what the user names, and in nothing else."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..base.arguments import read_assignments
from ..base.errors import InputError, unknown_name
from ..base.names import normalise
from ..method.interface import Method
from ..method.registry import METHODS
from ..recipes import RECIPE_OPTIONS
from ..results.schema import Variant
from ..suites.description import Grid
from .assignments import Assignments
from .building import Configuration, try_constructor
from .cells import Cell
from .search import Variation


class Change(NamedTuple):
    """What one row of an ablation, or one point of a curve, does to one method."""

    method: Method
    """Another than the whole method if a part is dropped or replaced."""
    options: Mapping[str, Any]
    recipe: Mapping[str, Any]
    parts: Mapping[str, str | None]
    """For each part that goes, the method that takes its place, if one does."""
    label: str = ""
    is_point: bool = False


def read_changes(grid: Grid, methods: Sequence[Method], others: Sequence[str] = ()) -> dict[str, list[Change]]:
    """By the name of the method that they change. In a suite, `others` are the plugins of its other rows."""
    if (grid.ablate or grid.sensitivity) and (grid.trials or (grid.sweep and not grid.tune)):
        raise InputError(
            "--ablate and --sensitivity start from one set of hyperparameters for each seed, and a sweep or --trials "
            "trains several. Search with --tune 16, or give the values with --set."
        )
    asked = [("--ablate", *_read_ablation(text)) for text in grid.ablate]
    asked += [("--sensitivity", "", {name: value}, []) for name, values in grid.sensitivity.items() for value in values]
    changes: dict[str, list[Change]] = {method.name: [] for method in methods}
    for flag, label, values, dropped in asked:
        parts: dict[str, str | None] = dict.fromkeys(map(normalise, dropped))
        if flag == "--ablate":
            parts |= {normalise(name): values.pop(name) for name in list(values) if normalise(name) in METHODS.all()}
        given = Assignments(values, methods, flag, others)
        owners = [normalise(name.rpartition(".")[0]) for name in values if "." in name]
        chosen = [method for method in methods if parts.keys() <= method.parts.keys() and _has(method, owners)]
        if not (chosen or others):
            raise _no_effect(flag, [*parts, *owners], methods)
        for method in chosen:
            recipe = given.recipe | given.recipe_of(method)
            if held_out := recipe.keys() & {"validation", "validation_split"}:
                raise InputError(f"{flag} cannot change {min(held_out)}, which is no part of a method. Use --set.")
            changed, options = _with_parts(method, parts), given.of(method)
            if unknown := options.keys() - method.options.keys():
                raise unknown_name(f"option of {method.name}", min(unknown), method.options)
            kept = _kept_options(method, changed)
            if gone := options.keys() - kept.keys():
                raise InputError(f"{flag} changes {min(gone)} and drops the part that has it. Keep one.")
            options = {kept[name]: value for name, value in options.items()}
            changes[method.name].append(Change(changed, options, recipe, parts, label, flag == "--sensitivity"))
    return changes


def _read_ablation(text: str) -> tuple[str, dict[str, Any], list[str]]:
    """Its label, its assignments and the parts that it drops."""
    label, _, changes = text.rpartition(": ")
    pieces = [piece.strip() for piece in re.split(r",(?![^\[]*\])", changes)]  # a value may be a list
    values = read_assignments([piece for piece in pieces if "=" in piece], "--ablate")
    return label.strip(), values, [piece for piece in pieces if "=" not in piece]


def _has(method: Method, owners: Sequence[str]) -> bool:
    return all({method.name, *method.parts} & set(METHODS.members(owner)) for owner in owners)


def _no_effect(flag: str, names: Sequence[str], methods: Sequence[Method]) -> InputError:
    parts = {part for method in methods for part in method.parts}
    if (unknown := set(names) - parts - {method.name for method in methods}) and parts:
        return unknown_name(f"part of a combination in {flag}:", min(unknown), parts)
    return InputError(
        f"{flag} would have no effect: no combination in this grid has {' and '.join(names)}. A name alone drops that "
        f"part from one such as sr+apl. To change a value, write {flag} apl.tau_top=0.8."
    )


def _with_parts(method: Method, parts: Mapping[str, str | None]) -> Method:
    if not parts:
        return method
    if not (left := list(filter(None, (parts.get(name, name) for name in method.parts)))):
        raise InputError(f"--ablate drops every part of {method.name}. Keep one.")
    return METHODS.get("+".join(left))


def _kept_options(whole: Method, changed: Method) -> dict[str, str]:
    """What each hyperparameter of the whole method is called in the changed one, if that still has it."""

    def by_part(method: Method) -> dict[tuple[str, str], str]:
        parts = method.parts or {method.name: {name: name for name in method.options}}
        return {(part, option): name for part, names in parts.items() for option, name in names.items()}

    before, after = by_part(whole), by_part(changed)
    return {before[key]: after[key] for key in before if key in after}


def varied(
    whole: Cell, configuration: Configuration, changes: Sequence[Change]
) -> Iterator[tuple[Method, Configuration, Variation]]:
    """How each variant of a cell trains. A search may yet give both their values."""
    for position, change in enumerate(changes):
        method, kept = change.method, _kept_options(whole.method, change.method)
        options = {new: whole.options[old] for old, new in kept.items()} | dict(change.options)
        options = method.resolve_options(whole.data.family, options)
        try_constructor(method, options)
        recipe = whole.recipe.with_values(change.recipe)
        unchanged = {name: name for name in RECIPE_OPTIONS if name not in change.recipe} | {
            f"{whole.method.name}.{old}": f"{method.name}.{new}"
            for old, new in kept.items()
            if new not in change.options
        }
        inherited = {name: unchanged[name] for name in whole.tuned if name in unchanged}
        values = {name: getattr(recipe, name) for name in change.recipe}
        named = {f"{method.name}.{name}": options[name] for name in change.options} | values
        variant = _described(change, json.loads(json.dumps(named)), position)
        tuned = {new: whole.tuned[old] for old, new in inherited.items()}
        changed = configuration._replace(recipe=recipe, options=options, tuned=tuned)
        yield method, changed, Variation(whole, variant, inherited)


def _described(change: Change, values: Mapping[str, Any], position: int) -> Variant:
    def title(name: str) -> str:
        return METHODS.get(name).shown.title

    def shown(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)

    words = [f"{title(new)} for {title(old)}" if new else f"without {title(old)}" for old, new in change.parts.items()]
    words += [f"{name.rpartition('.')[2]} = {shown(value)}" for name, value in values.items()]
    return Variant(
        kind="sensitivity" if change.is_point else "ablation",
        values=dict(sorted(values.items())),
        label=change.label or ", ".join(words),
        position=position,
    )
