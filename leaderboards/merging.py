"""Several result folders as one, with their conflicts reported."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from plbench.base.console import count, warn
from plbench.base.errors import InputError, some, unknown_name
from plbench.base.files import PathName
from plbench.base.names import normalise
from plbench.results.comparability import copy_key, grouped, newest_versions
from plbench.results.reading import read_results
from plbench.results.runs import SuiteRun, read_suite_runs
from plbench.results.schema import Result

from .tables.suite_runs import records_of


def read_folders(folders: Sequence[PathName], suite: str | None = None) -> tuple[list[Result], list[SuiteRun]]:
    """All their records and runs, or those of one suite."""
    records, runs = merge_records(read_results(folders)), read_suite_runs(folders)
    if suite is not None:
        names = {run.name for run in runs}
        runs = [run for run in runs if _plain(run.name) == _plain(suite)]
        if not runs:
            raise unknown_name("suite in these folders", suite, names, "`plbench run --suite` runs one.")
        in_suite = (record for run in runs for record in records_of(run.slots, run.results_by_id(records)))
        records = list({id(record): record for record in in_suite}.values())
    if not (records or runs):
        raise InputError(f"No cell has finished in {', '.join(map(str, folders))} yet. Run a grid first.")
    return records, runs


def _plain(suite: str) -> str:
    return normalise(Path(suite).name.removesuffix(".toml"))


def merge_records(records: Iterable[Result]) -> list[Result]:
    """Each cell once in each row, in its method's newest version. A record that won a conflict says so."""
    merged = list(map(_settle, grouped(records, copy_key)))
    conflicts = [record.conflict for record in merged if record.conflict]
    for conflict in conflicts[:10]:
        warn(f"Conflict: {conflict}.")
    if len(conflicts) > 10:
        warn(f"{len(conflicts) - 10:,} more cells conflict.")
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
    if first.status != second.status or len(first.evaluations) != len(second.evaluations):
        return False
    if not (first.pack or second.pack):
        return first.evaluations == second.evaluations
    pairs = zip(first.evaluations, second.evaluations, strict=True)
    return all(abs((one.test.get("mAP") or 0) - (other.test.get("mAP") or 0)) < 1e-4 for one, other in pairs)


def _outcome(record: Result) -> str:
    last = next((item.test["mAP"] for item in reversed(record.evaluations) if item.weights == "raw"), None)
    what = f"the {record.status} copy" if last is None else f"the copy that ends at mAP {last:.2f}"
    return f"{what} in {record.folder.parents[1]}"
