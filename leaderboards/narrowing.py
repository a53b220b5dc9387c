"""Keeping the methods and seeds that a reader asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from plbench.base.arguments import read_names, read_seeds
from plbench.base.errors import InputError, some, unknown_name
from plbench.base.names import normalise
from plbench.results.runs import Placement, SuiteRun
from plbench.results.schema import Result

from .tables.model import ReportOptions


def narrow(
    records: list[Result], runs: list[SuiteRun], view: ReportOptions, methods: Any, seeds: Any
) -> tuple[list[Result], list[SuiteRun], ReportOptions]:
    """`methods` may name suites' rows too. The rest of a folder then has no say in their intervals."""
    slots = [slot for run in runs for slot in run.slots]
    if methods is not None:
        names = [*read_names(methods, "--methods"), *filter(None, [view.baseline])]
        wanted = {normalise(name).partition(" (")[0] for name in names}
        known = {record.method.name for record in records} | {normalise(slot.row) for slot in slots}
        if unknown := wanted - known:
            raise unknown_name("method among these results:", min(unknown), known)
        runs = _keep(runs, lambda slot: normalise(slot.row) in wanted or set() < set(slot.methods) <= wanted)
        slots = [slot for run in runs for slot in run.slots]
        in_rows = {cell for slot in slots for cell in slot.cells}
        records = [record for record in records if record.method.name in wanted or record.id in in_rows]
    if seeds is not None:
        chosen, present = set(read_seeds(seeds)), {record.seed for record in records} | {slot.seed for slot in slots}
        if absent := sorted(chosen - present):
            raise InputError(f"No cell has seed {some(absent, 10)}. Choose --seeds among {some(sorted(present), 20)}.")
        records = [record for record in records if record.seed in chosen]
        runs = _keep(runs, lambda slot: slot.seed in chosen)
    return records, runs, replace(view, has_chosen_seeds=seeds is not None)


def _keep(runs: Sequence[SuiteRun], is_wanted: Callable[[Placement], bool]) -> list[SuiteRun]:
    narrowed = (run.model_copy(update={"slots": list(filter(is_wanted, run.slots))}) for run in runs)
    return [run for run in narrowed if run.slots]
