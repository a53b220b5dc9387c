"""Jobs: a cohort, or part of one, as the unit that workers and clusters are handed."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..base.console import count, say
from ..planning.cells import Cell
from ..training.contract import Failure
from .costs import cohort_work, memory_bytes, peak_bytes, unshared_work
from .devices import Devices

MOST_JOB_CELLS = 128
"""In one job. Each holds a lock, which is an open file."""


@dataclass(frozen=True, eq=False)
class Job:
    """It runs its cells' first stages too, so no job depends on another."""

    cells: Sequence[Cell]
    out: Path
    keep_checkpoints: bool = False
    recompute: bool = False
    """Whether its cells recompute their activations."""

    @cached_property
    def work(self) -> float:
        return cohort_work(self.cells).total

    def with_cells(self, cells: Sequence[Cell]) -> "Job":
        return dataclasses.replace(self, cells=cells)

    def halves(self) -> list["Job"]:
        """Two jobs of about equal work, with each first stage beside the cells that use it; or this job alone."""
        families: dict[str, list[Cell]] = {}
        for cell in self.cells:
            families.setdefault(cell.stages[0].id, []).append(cell)
        # Cutting a sorted list keeps a method's cells together, where they share their loss call.
        loads = {key: unshared_work(family) for key, family in families.items()}
        order = sorted(families, key=lambda key: (-loads[key], families[key][0].method.name))
        before = list(itertools.accumulate(loads[key] for key in order))
        cut = 1 + min(range(len(order)), key=lambda place: abs(2 * before[place] - before[-1]))
        sides = ([cell for key in keys for cell in families[key]] for keys in (order[:cut], order[cut:]))
        return [self.with_cells(side) for side in sides if side]


def make_jobs(cells: Iterable[Cell], out: Path, keep_checkpoints: bool, memory: int) -> list[Job]:
    """One job a cohort, split until each fits in `memory` bytes."""
    cohorts: dict[Any, list[Cell]] = {}
    for cell in cells:
        cohorts.setdefault(cell.cohort, []).append(cell)
    pending, jobs = [Job(members, out, keep_checkpoints) for members in cohorts.values()], []
    while pending:
        job = pending.pop(0)
        fits = len(job.cells) <= MOST_JOB_CELLS and sum(map(memory_bytes, job.cells)) <= memory
        if fits or len(halves := job.halves()) == 1:
            jobs.append(job)
        else:
            pending += halves
    return jobs


def second_tries(job: Job, left: Sequence[Cell], failure: Failure, speaks: bool = True) -> list[Job]:
    """The jobs that the unfinished cells of a stopped job go on in, from their checkpoints. Empty if none can help.

    Halving finds the cell that is to blame, or a size that fits.
    """
    if left and failure.out_of_memory and not job.recompute and left[0].backbone.activations:
        jobs, how = [dataclasses.replace(job, cells=left, recompute=True)], "with activations recomputed"
    elif left and len(job.cells) > 1:
        halves = left[: len(left) // 2], left[len(left) // 2 :]
        jobs, how = [job.with_cells(half) for half in halves if half], "in halves"
    else:
        return []
    if speaks:
        problem = "ran out of memory" if failure.out_of_memory else f"stopped ({failure.reason})"
        say(f"A job {problem}. Trying its {count(len(left), 'unfinished cell')} {how}.")
    return jobs


def within_memory(job: Job, devices: Devices) -> Job:
    """The job, recomputing its activations if they would not fit otherwise."""
    needed = peak_bytes(job.cells, devices.first, len(devices.groups[0]), recomputed=False)
    is_tight = job.cells[0].backbone.activations > 0 and needed > devices.memory()
    return dataclasses.replace(job, recompute=job.recompute or is_tight)


def busiest_load(costs: Iterable[float], workers: int) -> float:
    """That of the worker that finishes last, when each takes the longest job left."""
    loads = [0.0] * workers
    for work in sorted(costs, reverse=True):
        loads[loads.index(min(loads))] += work
    return max(loads)


def balance(jobs: Sequence[Job], workers: int) -> list[Job]:
    """The jobs, longest first, split as far as that shortens the grid. Each split repeats the shared work."""
    best = current = list(jobs)
    for _ in range(2 * (workers - 1)):
        splittable = [job for job in current if len({cell.stages[0].id for cell in job.cells}) > 1]
        if not splittable:
            break
        longest = max(splittable, key=lambda job: job.work)
        current = [job for job in current if job is not longest] + longest.halves()
        before, after = (busiest_load((job.work for job in split), workers) for split in (best, current))
        if after < 0.95 * before:
            best = current
    return sorted(best, key=lambda job: job.work, reverse=True)
