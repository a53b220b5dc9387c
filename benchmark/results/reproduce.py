"""Commands for the user to run: the one that makes a record's cell again, and the one that fine-tunes its method."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .schema import Description

Flags = Iterable[tuple[str, object]]
"""Names without their dashes. None leaves a flag out, and True gives it with no value."""
_KEPT_IN_FINETUNING = ("image_size", "precision", "validation", "labelled_only")


def command_line(command: str, paths: Iterable[object], flags: Flags) -> str:
    """For a POSIX shell."""
    words = ["plbench", command, *(f"./{path}" if str(path).startswith("-") else str(path) for path in paths)]
    for flag, value in flags:
        if value is True:
            words.append(f"--{flag}")
        elif value is not None:
            words += [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
    return shlex.join(words)


def command_for(record: Description) -> str:
    """A comment at its end names what the record cannot supply."""
    return _run_command(record, record.recipe.name, _value_flags(record))


def commands_for(records: Iterable[Description]) -> list[str]:
    """One, unless the cells differ in more than seeds and proportions, as when each seed picked its own trial.

    There is none for imported scores.
    """
    alike: dict[str, list[Description]] = {}
    for record in (record for record in records if not record.method.imported):
        alike.setdefault(_run_command(record, record.recipe.name, _value_flags(record), [0], [1]), []).append(record)
    commands = []
    for cells in alike.values():
        # A command runs each of its seeds at each of its proportions, so only proportions with equal seeds share one.
        proportions: dict[tuple[int, ...], list[float]] = {}
        for share in sorted({cell.setting.proportion or 0 for cell in cells}):
            seeds = tuple(sorted({cell.seed for cell in cells if (cell.setting.proportion or 0) == share}))
            proportions.setdefault(seeds, []).append(share)
        first = cells[0]
        commands += [_run_command(first, first.recipe.name, _value_flags(first), *grid) for grid in proportions.items()]
    return commands


def _value_flags(record: Description) -> Flags:
    if record.tuning and record.tuning.trials and not (record.folds or record.variant):
        tuning = record.tuning
        search = [("tune", tuning.trials), ("searches", tuning.searches), ("tune-seed", tuning.tune_seed or None)]
        lists = [("sweep", f"{name}={json.dumps(choices)}") for name, choices in record.tuning.sweep.items()]
        held_out = {"validation": record.tuning.validation_share}
        return [*assignments(fixed_values(record) | held_out), *lists, *search]
    return assignments(fixed_values(record) | record.tuned_values)


def finetune_command(record: Description, out: Path, devices: str | None) -> str:
    """The record's method and its values under `finetune`, with the same backbone, labels and validation images.

    A rate or a schedule that suited a frozen backbone does not carry over.
    """
    values = {**fixed_values(record), **record.tuned_values}
    values = {name: value for name, value in values.items() if "." in name or name in _KEPT_IN_FINETUNING}
    values = {name: value for name, value in values.items() if name.rpartition(".")[2] not in record.recipe.shared}
    if record.tuning:  # with no search of its own, it needs validation images for its thresholds
        values["validation"] = record.tuning.validation_share or 0.2
    running = [("devices", devices), ("out", out), ("keep-checkpoints", True)]
    return _run_command(record, "finetune", [("backbone", record.backbone.name), *assignments(values), *running])


def assignments(values: Mapping[str, Any]) -> list[tuple[str, object]]:
    return [("set", f"{name}={_text(value)}") for name, value in values.items()]


def _run_command(
    record: Description, recipe: str, further: Flags, seeds: Sequence[int] = (), proportions: Sequence[float] = ()
) -> str:
    origin, method, setting = record.origin, record.method, record.setting
    untrained = record.backbone.weights_hash == "none" and record.backbone.name != "small-cnn"
    flags = [
        ("methods", method.name),
        ("datasets", origin.table or record.dataset.name),
        ("data-root", origin.data_root),
        ("label-values", origin.label_values),
        ("settings", setting.name),
        ("proportions", setting.proportion and ",".join(map(str, proportions or [setting.proportion]))),
        ("seeds", ",".join(map(str, seeds or [record.seed]))),
        ("recipe", recipe),
        ("weights", origin.weights or ("none" if untrained else None)),
        *(("plugin", plugin) for plugin in origin.plugins),
        *further,
        ("skip-bad-images", origin.skip_bad_images or None),
    ]
    in_script = (method.source or setting.source or record.recipe.source) and not origin.plugins
    return command_line("run", [], flags) + ("  # needs the code that registered its plugins" if in_script else "")


def fixed_values(record: Description) -> dict[str, Any]:
    origin, recipe = record.origin, record.recipe
    values = dict(recipe.changed)
    if "batch_size" in values or "batch_size" in record.tuned:  # a recipe may scale its rate with the batch
        values["lr"] = recipe.shared_values["lr"]
    if record.tuned or origin.table:  # these hold images out by default
        values["validation"] = recipe.values["validation"]
    if origin.table:  # or else the schedule would be fitted to it
        values["epochs"] = recipe.shared_values["epochs"]
        values.setdefault("backbone", recipe.values["backbone"])  # which has another default on a table
    for name, value in record.fixed_options.items():
        values[name if "." in name else f"{record.method.name}.{name}"] = value
    values |= {f"{record.dataset.name}.{name}": value for name, value in record.given_options("dataset").items()}
    values |= {f"{record.setting.name}.{name}": value for name, value in record.given_options("setting").items()}
    return {name: value for name, value in values.items() if name not in record.tuned}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)
