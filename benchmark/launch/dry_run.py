"""What a grid would do, and roughly what it would cost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from ..base.console import count, format_bytes, format_seconds, format_values
from ..method.objective import DECLINED
from ..planning.cells import Cell
from ..planning.search import Request, searches_of, typical_trials
from ..planning.suite_plan import SuitePlan
from ..suites.description import Grid
from ..training.hardware import choose_precision, device_name, usable_cores
from ..training.streams import Resources
from .costs import Work, cohort_work, missing_features, peak_bytes, scores_bytes, seconds_for, weights_bytes
from .devices import Devices
from .jobs import Job, balance, busiest_load, make_jobs, within_memory
from .planned_gpus import PlannedGpus, in_16_bits

_START_UP_SECONDS = 6
_COLUMNS = ("dataset", "setting", "proportion", "method", "seed", "recipe", "backbone", "values", "state")


def describe_grid(requests: Sequence[Request], todo: Sequence[Request], out: Path, grid: Grid, devices: Devices) -> str:
    def key(request: Request) -> tuple[str, ...]:
        return (request.cell.id, request.search.id, request.change) if request.search else (request.cell.id,)

    declined = {key(request): reason for request in todo if (reason := _why_declined(request.cell))}
    todo = [request for request in todo if key(request) not in declined]
    distinct = {key(request): request for request in requests}
    waiting = {key(request): request.expected_cell for request in todo}
    rows = []
    for place, (cell, search, *_, variation) in distinct.items():
        described, setting = cell.description(), cell.mask.setting
        tuned = dict.fromkeys(cell.tuned, "to tune") if search else described.tuned_values
        values = described.fixed_options | {name: tuned[name] for name in tuned if cell.method.trains or name != "lr"}
        for name, value in variation.variant.values.items() if variation else ():
            values[name.rpartition(".")[2]] = value
        start = [cell.data.name, setting.name, setting.proportion, cell.method.name, cell.seed]
        state = "to run" if place in waiting else "declined" if place in declined else "finished"
        rows.append([*start, cell.recipe.name, cell.backbone.name, format_values(values), state])
    cohorts = len({cell.cohort for cell in waiting.values()})
    summary = [f"{count(len(rows), 'cell')}, {len(waiting)} to run in {count(cohorts, 'cohort')}."]
    if trials := typical_trials(todo):
        searches = f"{len(searches_of(todo))} searches" if len(searches_of(todo)) > 1 else "1 search"
        summary.append(f"Tuning comes first, with the steps of up to {count(len(trials), 'trial')} in {searches}.")
    reasons = Counter(f"{distinct[place].cell.method.name} ({reason})" for place, reason in declined.items())
    summary += [f"{count(cells, 'cell')} will be declined: {reason}." for reason, cells in reasons.items()]
    if todo:
        summary.append(_estimate([*trials, *waiting.values()], out, grid.keep_checkpoints, devices))
    return "\n".join([tabulate(rows, _COLUMNS, "github"), "", *summary])


def _why_declined(cell: Cell) -> str | None:
    """If its planning has found that it, or a first stage of it, does not apply."""
    return next(filter(None, (stage.prepared.values.get(DECLINED) for stage in cell.stages)), None)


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
        parts.append(f"{count(waiting, 'cell')} cannot be estimated without their data, or --plan-for 4x24GB.")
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
    cells = in_16_bits(cells) if isinstance(devices, PlannedGpus) else cells
    device, workers, ranks = devices.first, len(devices.groups), len(devices.groups[0])
    jobs = balance(make_jobs(cells, out, keep_checkpoints, devices.memory_for_cells()), workers)
    jobs = [within_memory(job, devices) for job in jobs]
    features, extraction = missing_features(cells, device)
    peak = max(peak_bytes(job.cells, device, ranks, job.recompute) for job in jobs)
    results, checkpoints = disk_bytes(cells, keep_checkpoints, devices)
    disk = [f"{format_bytes(results)} of results", f"{format_bytes(checkpoints)} of checkpoints"]
    disk[-1] += "" if keep_checkpoints else " at a time"
    disk += [f"{format_bytes(sum(file.size for file in features))} of cached features"] if features else []
    sentences = [
        f"Estimated time: {_time(jobs, extraction, devices)}.",
        f"Estimated disk: {', '.join(disk)}.",
        f"Estimated peak memory: {format_bytes(peak)} of a worker's {format_bytes(devices.memory())}"
        + (", with activations recomputed." if any(job.recompute for job in jobs) else "."),
        *(_too_large(cells, devices) if peak > devices.memory() else ()),
        *([devices.assumptions] if isinstance(devices, PlannedGpus) else ()),
    ]
    return "\n".join(sentences)


def _time(jobs: Sequence[Job], extraction: Work, devices: Devices) -> str:
    """`extraction` is the work of filling the feature cache."""
    device, ranks, first = devices.first, len(devices.groups[0]), jobs[0].cells[0].recipe
    loads = []
    for job in jobs:
        recipe, work = job.cells[0].recipe, cohort_work(job.cells)
        precision = torch.float32 if recipe.cache_features else choose_precision(recipe.precision, device)
        arithmetic = work.arithmetic * (4 / 3 if job.recompute else 1) / ranks
        loads.append((work._replace(arithmetic=arithmetic, decoding=work.decoding / ranks), precision, recipe))
    of_cache = choose_precision(first.precision, device)

    def total(of_jobs: Iterable[float], of_extraction: float) -> str:
        return format_seconds(_START_UP_SECONDS + busiest_load(of_jobs, len(devices.groups)) + of_extraction)

    if isinstance(devices, PlannedGpus):
        fast, slow = (
            total(
                [devices.seconds(work, precision, pace) for work, precision, _ in loads],
                devices.seconds(extraction, of_cache, pace) / devices.count,
            )
            for pace in devices.paces
        )
        return f"{fast} to {slow} on {devices}"
    everything = Resources(usable_cores(), devices.resources(first, device).workers * devices.count)
    each = [
        seconds_for(work, device, precision, devices.resources(recipe, device)) for work, precision, recipe in loads
    ]
    time = total(each, seconds_for(extraction, device, of_cache, everything))
    return f"about {time} on {count(devices.count, 'device')} ({device_name(device)})"


def _too_large(cells: Sequence[Cell], devices: Devices) -> Iterator[str]:
    """The cells that do not fit even alone, with their activations recomputed, and what would help."""
    ranks, methods = len(devices.groups[0]), dict[tuple[str, int | None], list[str]]()
    for cell in {(cell.method, cell.backbone.name, cell.data, cell.recipe.stream): cell for cell in cells}.values():
        needs = {
            more: peak_bytes([cell], devices.first, more, recomputed=True)
            for more in range(ranks, devices.count + 1)
            if devices.count % more == 0
        }
        enough = next((more for more in needs if needs[more] <= devices.memory()), None)
        if enough != ranks:
            methods.setdefault((cell.backbone.name, enough), []).append(cell.method.name)
    for (backbone, enough), names in methods.items():
        fix = f"It fits with --devices-per-cell {enough}." if enough else "It needs more devices, or larger ones."
        yield f"Does not fit: {', '.join(dict.fromkeys(names))} on {backbone}. {fix}"
    if not methods:
        yield "That is for a whole job. Each cell fits alone, and a job that runs out is tried again in halves."
