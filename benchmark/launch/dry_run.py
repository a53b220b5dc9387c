"""What a grid would do, and roughly what it would cost."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from ..base.console import count, format_bytes, format_seconds, format_values
from ..planning.cells import Cell
from ..planning.search import Request, searches_of, typical_trials
from ..planning.suite_plan import SuitePlan
from ..suites.description import Grid
from ..training.hardware import choose_precision, device_name, usable_cores
from ..training.streams import Resources
from .costs import cohort_work, missing_features, peak_bytes, scores_bytes, seconds_for, weights_bytes
from .devices import Devices
from .jobs import Job, balance, busiest_load, make_jobs, within_memory

_START_UP_SECONDS = 6
_COLUMNS = ("dataset", "setting", "proportion", "method", "seed", "recipe", "backbone", "values", "state")


def describe_grid(requests: Sequence[Request], todo: Sequence[Request], out: Path, grid: Grid, devices: Devices) -> str:
    def key(request: Request) -> tuple[str, str | None]:
        return request.cell.id, request.search.id if request.search else None

    distinct = {key(request): request for request in requests}
    waiting = {key(request): request.expected_cell for request in todo}
    rows = []
    for place, (cell, search, *_) in distinct.items():
        described, setting = cell.description(), cell.mask.setting
        values = described.fixed_options | (dict.fromkeys(cell.tuned, "to tune") if search else described.tuned_values)
        start = [cell.data.name, setting.name, setting.proportion, cell.method.name, cell.seed]
        state = "to run" if place in waiting else "finished"
        rows.append([*start, cell.recipe.name, cell.backbone.name, format_values(values), state])
    cohorts = len({cell.cohort for cell in waiting.values()})
    summary = [f"{count(len(rows), 'cell')}, {len(waiting)} to run in {count(cohorts, 'cohort')}."]
    if trials := typical_trials(todo):
        searches = f"{len(searches_of(todo))} searches" if len(searches_of(todo)) > 1 else "1 search"
        summary.append(f"Tuning comes first, with the steps of up to {count(len(trials), 'trial')} in {searches}.")
    if todo:
        summary.append(_estimate([*trials, *waiting.values()], out, grid.keep_checkpoints, devices))
    return f"{tabulate(rows, _COLUMNS, 'github')}\n\n{' '.join(summary)}"


def describe_blocked(plan: SuitePlan, unreadable: Mapping[str, str]) -> str:
    """The cells of a suite that cannot be planned on this machine, and what each lacks."""
    rows: dict[str, Sequence[object]] = {}
    for slot, planner in plan.planners:
        start = [slot.dataset, slot.setting, slot.proportion]
        found = [
            [*start, name, slot.seed, "", "", "", "no such method"] for name in slot.methods if name in plan.absent
        ]
        for method in planner.methods if planner and slot.dataset in unreadable else ():
            assert planner is not None
            for recipe, options, tuned, *_ in planner.configured(planner.readers[0], method, slot.seed):
                defaults = method.default_options(planner.readers[0].family)
                values = {name: value for name, value in options.items() if value != defaults.get(name)}
                values |= {name: getattr(recipe, name) for name in tuned if "." not in name}
                training = recipe.name, recipe.backbone, format_values(values)
                found.append([*start, method.name, slot.seed, *training, "needs data"])
        rows |= {repr((row, slot.backbone)): row for row in found if plan.suite.rows}
    parts = [tabulate(list(rows.values()), _COLUMNS, "github")] if rows else []
    if not plan.suite.rows:
        parts.append(f"{plan.name} trains nothing: it counts the labels of {count(len(plan.planners), 'mask')}.")
    if waiting := sum(row[-1] == "needs data" for row in rows.values()):
        parts.append(f"{count(waiting, 'cell')} cannot be estimated without their data.")
    return "\n\n".join([*parts, *(f"Needs {name}: {problem}" for name, problem in unreadable.items())])


def disk_bytes(cells: Sequence[Cell], keep_checkpoints: bool, devices: Devices) -> tuple[int, int]:
    """Of the results, and of the checkpoints that exist at one time."""
    cohorts: dict[object, int] = {}
    for cell in cells:
        if cell.sees_test or not keep_checkpoints:
            cohorts[cell.cohort] = cohorts.get(cell.cohort, 0) + weights_bytes(cell)
    largest = sorted(cohorts.values(), reverse=True)
    at_a_time = min(sum(largest[: len(devices.groups)]), len(devices.groups) * devices.memory_for_cells())
    return sum(map(scores_bytes, cells)), sum(largest) if keep_checkpoints else at_a_time


def _estimate(cells: Sequence[Cell], out: Path, keep_checkpoints: bool, devices: Devices) -> str:
    device, workers, ranks = devices.first, len(devices.groups), len(devices.groups[0])
    jobs = balance(make_jobs(cells, out, keep_checkpoints, devices.memory_for_cells()), workers)
    jobs = [within_memory(job, devices) for job in jobs]

    def seconds(job: Job) -> float:
        recipe, work = job.cells[0].recipe, cohort_work(job.cells)
        precision = torch.float32 if recipe.cache_features else choose_precision(recipe.precision, device)
        arithmetic = work.arithmetic * (4 / 3 if job.recompute else 1) / ranks
        work = work._replace(arithmetic=arithmetic, decoding=work.decoding / ranks)
        return seconds_for(work, device, precision, devices.resources(recipe, device))

    features, extraction = missing_features(cells, device)
    everything = Resources(usable_cores(), devices.resources(cells[0].recipe, device).workers * devices.count)
    total = _START_UP_SECONDS + busiest_load(map(seconds, jobs), workers)
    total += seconds_for(extraction, device, choose_precision(cells[0].recipe.precision, device), everything)
    peak = max(peak_bytes(job.cells, device, ranks, job.recompute) for job in jobs)
    results, checkpoints = disk_bytes(cells, keep_checkpoints, devices)
    disk = [f"{format_bytes(results)} of results", f"{format_bytes(checkpoints)} of checkpoints"]
    disk[-1] += "" if keep_checkpoints else " at a time"
    disk += [f"{format_bytes(sum(file.size for file in features))} of cached features"] if features else []
    sentences = [
        f"Estimated time: about {format_seconds(total)} on {count(devices.count, 'device')} ({device_name(device)}).",
        f"Estimated disk: {', '.join(disk)}.",
        f"Estimated peak memory: {format_bytes(peak)} of a device's {format_bytes(devices.memory())}"
        + (", with activations recomputed." if any(job.recompute for job in jobs) else "."),
    ]
    if peak > devices.memory():
        sentences.append("That may not fit: --devices-per-cell shares each batch among several GPUs.")
    return " ".join(sentences)
