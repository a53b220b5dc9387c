"""What a grid would do, and roughly what it would cost."""

from collections.abc import Mapping, Sequence

import torch
from tabulate import tabulate

from ..base.console import count, format_bytes, format_seconds
from ..planning.cells import Cell
from ..planning.suite_plan import SuitePlan
from ..training.hardware import choose_precision, device_name, usable_cores
from .costs import missing_features, scores_bytes, weights_bytes, work_per_second
from .devices import Devices
from .jobs import Job, balance, busiest_load

_START_UP_SECONDS = 6
_COLUMNS = ("dataset", "setting", "proportion", "method", "seed", "recipe", "backbone", "values", "state")


def describe_grid(cells: Sequence[Cell], jobs: Sequence[Job], devices: Devices) -> str:
    todo = [cell for job in jobs for cell in job.cells]
    waiting = set(todo)
    rows = [
        [
            cell.data.name,
            cell.mask.setting["name"],
            cell.mask.setting["proportion"],
            cell.method.name,
            cell.seed,
            cell.recipe.name,
            cell.backbone.name,
            ", ".join(f"{name}={value}" for name, value in _own_values(cell).items()),
            "to run" if cell in waiting else "finished",
        ]
        for cell in cells
    ]
    table = tabulate(rows, _COLUMNS, "github")
    summary = (
        f"{count(len(cells), 'cell')}, {len(todo)} to run in {count(len({cell.cohort for cell in todo}), 'cohort')}."
    )
    return "\n\n".join([table, " ".join([summary, _estimate(todo, jobs, devices)]) if todo else summary])


def _own_values(cell: Cell) -> dict[str, object]:
    record = cell.description()
    return {**record.fixed_options, **record.tuned_values}


def describe_blocked(plan: SuitePlan, unreadable: Mapping[str, str]) -> str:
    """The cells of a suite that cannot be planned on this machine, and what each lacks."""
    rows: dict[str, Sequence[object]] = {}
    for slot, planner in plan.planners:
        start = [slot.dataset, slot.setting, slot.proportion]
        found = [
            [*start, name, slot.seed, "", "", "", "no such method"] for name in slot.methods if name in plan.absent
        ]
        for (reader, method, _), trials in planner.trials.items() if planner and slot.dataset in unreadable else ():
            for recipe, options, tuned in trials:
                defaults = method.default_options(reader.family)
                values = {name: value for name, value in options.items() if value != defaults.get(name)}
                values |= {name: getattr(recipe, name) for name in tuned if "." not in name}
                training = [
                    recipe.name,
                    recipe.backbone,
                    ", ".join(f"{name}={value}" for name, value in values.items()),
                ]
                found.append([*start, method.name, slot.seed, *training, "needs data"])
        rows |= {repr((row, slot.backbone)): row for row in found if plan.suite.rows}
    parts = [tabulate(list(rows.values()), _COLUMNS, "github")] if rows else []
    if not plan.suite.rows:
        parts.append(f"{plan.name} trains nothing: it counts the labels of {count(len(plan.planners), 'mask')}.")
    if waiting := sum(row[-1] == "needs data" for row in rows.values()):
        parts.append(f"{count(waiting, 'cell')} cannot be estimated without their data.")
    return "\n\n".join([*parts, *(f"Needs {name}: {problem}" for name, problem in unreadable.items())])


def _estimate(cells: Sequence[Cell], jobs: Sequence[Job], devices: Devices) -> str:
    device, recipe, workers = devices.first, cells[0].recipe, len(devices.groups)
    precision = choose_precision(recipe.precision, device)
    features, extraction = missing_features(cells, device)
    speed = work_per_second(device, torch.float32 if recipe.cache_features else precision, devices.threads(recipe))
    seconds = _START_UP_SECONDS + busiest_load(balance(jobs, workers), workers) / speed / len(devices.groups[0])
    seconds += extraction / work_per_second(device, precision, usable_cores())
    checkpoints = sorted((sum(map(weights_bytes, job.cells)) for job in jobs), reverse=True)
    kept = jobs[0].keep_checkpoints
    return (
        f"Estimated time: about {format_seconds(seconds)} on {count(devices.count, 'device')} ({device_name(device)}). "
        f"Estimated disk: {format_bytes(sum(map(scores_bytes, cells)))} of results, "
        f"{format_bytes(sum(checkpoints if kept else checkpoints[:workers]))} of checkpoints"
        + ("" if kept else " at a time")
        + (f", {format_bytes(sum(file.size for file in features))} of cached features." if features else ".")
    )
