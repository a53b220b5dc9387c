"""The records to report on: several folders as one, with their conflicts named, and narrowed as a reader asks."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from plbench.base.arguments import read_names, read_seeds
from plbench.base.console import count, warn
from plbench.base.errors import InputError, some, unknown_name
from plbench.base.files import PathName
from plbench.base.names import normalise
from plbench.results.comparability import copy_key, grouped, newest_versions
from plbench.results.reading import packed_runs, read_results
from plbench.results.runs import Placement, SuiteRun, read_suite_runs
from plbench.results.schema import Result

from .tables.model import ReportOptions
from .tables.suite_runs import in_suites


def read_folders(
    folders: Sequence[PathName], suite: str | None = None, with_variants: bool = False
) -> tuple[list[Result], list[SuiteRun]]:
    """All their records and runs, or those of one suite."""
    records = merge_records(read_results(folders, with_variants=with_variants))
    runs = read_suite_runs(folders) + packed_runs(folders)
    if suite is not None:
        names = {run.name for run in runs}
        runs = [run for run in runs if _plain(run.name) == _plain(suite)]
        if not runs:
            raise unknown_name("suite in these folders", suite, names, "`plbench run --suite` runs one.")
        records = in_suites(records, runs) + [record for record in records if record.variant]
    if not (records or runs):
        raise InputError(f"No cell has finished in {', '.join(map(str, folders))} yet. Run a grid first.")
    return records, runs


def _plain(suite: str) -> str:
    return normalise(Path(suite).name.removesuffix(".toml"))


def merge_records(records: Iterable[Result]) -> list[Result]:
    """Each cell once in each row, in its method's newest version. A record that won a conflict says so."""
    merged = list(map(_settle, grouped(records, copy_key)))
    if conflicts := [record.conflict for record in merged if record.conflict]:
        warn(some([f"Conflict: {conflict}" for conflict in conflicts], 10) + ".")
    kept = newest_versions(merged)
    if older := Counter(record.method.name for record in merged) - Counter(record.method.name for record in kept):
        warn(f"Left out {count(older.total(), 'cell')} of older versions or searches of {some(sorted(older))}.")
    return kept


def _settle(copies: list[Result]) -> Result:
    """A finished copy before any other, and then the latest. Never the one that scores best."""
    winner = max(copies, key=lambda record: (record.status == "done", record.written))
    winner.runs = frozenset().union(*(copy.runs for copy in copies))
    others = [item for item in copies if not _agree(item, winner)]
    if not others:
        return winner
    cell = f"{winner.method.name} on {winner.dataset.name}, seed {winner.seed} (cell {winner.id})"
    conflict = f"{cell} shows {_outcome(winner)}, and not {' or '.join(map(_outcome, others))}"
    return winner.model_copy(update={"conflict": conflict})


def _agree(first: Result, second: Result) -> bool:
    """A pack rounds its metrics to four decimals, which is no conflict."""
    scores = ([item.test.get("mAP") or 0 for item in record.evaluations] for record in (first, second))
    pairs = itertools.zip_longest(*scores, fillvalue=math.inf)
    return first.status == second.status and all(abs(one - other) < 1e-4 for one, other in pairs)


def _outcome(record: Result) -> str:
    last = next((item.test["mAP"] for item in reversed(record.evaluations) if item.weights == "raw"), None)
    what = f"the {record.status} copy" if last is None else f"the copy that ends at mAP {last:.2f}"
    return f"{what} in {record.folder.parents[1]}"


def narrow(
    records: list[Result], runs: list[SuiteRun], view: ReportOptions, methods: Any, seeds: Any
) -> tuple[list[Result], list[SuiteRun], ReportOptions]:
    """`methods` may name rows of suites and ablations too. The rest of a folder then has no say in their intervals."""
    if methods is not None:
        names = [*read_names(methods, "--methods"), *filter(None, [view.baseline])]
        wanted = {normalise(name).partition(" (")[0] for name in names}
        known = {record.method.name for record in records if not record.variant} | {
            normalise(placement.row) for run in runs for placement in run.slots
        }
        known |= (ablated := {row for record in records if (row := _ablation_row(record))})
        if unknown := wanted - known:
            raise unknown_name("method among these results:", min(unknown), known)
        if wanted & ablated:
            records = [record for record in records if _ablation_row(record) in (None, *wanted)]
        runs = _keep(
            runs, lambda placement: normalise(placement.row) in wanted or set() < set(placement.methods) <= wanted
        )
        in_rows = set(map(id, in_suites(records, runs)))
        # A variant is shown wherever its whole method is.
        records = [item for item in records if item.method.name in wanted or id(item) in in_rows or item.variant]
    if seeds is not None:
        chosen = set(read_seeds(seeds))
        present = {record.seed for record in records} | {placement.seed for run in runs for placement in run.slots}
        if absent := sorted(chosen - present):
            raise InputError(f"No cell has seed {some(absent, 10)}. Choose --seeds among {some(sorted(present), 20)}.")
        records = [record for record in records if record.seed in chosen]
        runs = _keep(runs, lambda placement: placement.seed in chosen)
    return records, runs, replace(view, has_chosen_seeds=seeds is not None)


def _ablation_row(record: Result) -> str | None:
    """Its label, as `--methods` can name it."""
    if not (record.variant and record.variant.kind == "ablation"):
        return None
    return normalise(re.split(r",| \(", record.variant.label)[0])


def _keep(runs: Sequence[SuiteRun], is_wanted: Callable[[Placement], bool]) -> list[SuiteRun]:
    narrowed = (run.model_copy(update={"slots": list(filter(is_wanted, run.slots))}) for run in runs)
    return [run for run in narrowed if run.slots]
