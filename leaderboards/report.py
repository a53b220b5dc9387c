"""From records to all the tables that a reader asked for."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from plbench.base.arguments import read_names
from plbench.base.errors import InputError, unknown_name
from plbench.base.names import normalise
from plbench.results.frame import require_validation
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.rescoring import Threshold, read_threshold
from plbench.results.runs import SuiteRun
from plbench.results.schema import Result
from plbench.results.selection import WEIGHTS, find_rule

from .comparison import INTERVALS, shared_seeds
from .conditions import Board, arrange, labels_of, name_differences
from .tables.details import DETAILS
from .tables.model import TABLE_KINDS, ReportOptions, Table
from .tables.scores import baseline_table, main_table, rank_tables, side_by_side
from .tables.suite_runs import in_suites, merge_runs, title_suffix
from .tables.suite_tables import baseline_label, suite_tables
from .tables.variants import studies_of, variant_tables

SHOWN = (*DETAILS, "ranks", "trials")
_MOST_DIGITS = 4
"""A pack keeps no more."""


def read_report_options(
    select: str = "last",
    threshold: Threshold = DEFAULT_THRESHOLD,
    baseline: str | None = None,
    show: Iterable[str] = (),
    interval: str | None = None,
    weights: str | None = None,
    digits: str | int = 2,
    known_only: bool = False,
) -> ReportOptions:
    shown = frozenset(_one_of(SHOWN, name, "table in --show") for name in show)
    interval = _one_of(INTERVALS, interval or "seeds", "interval")
    weights = weights and _one_of([*WEIGHTS, "both"], weights, "kind of weights")
    if str(digits) not in map(str, range(_MOST_DIGITS + 1)):
        raise InputError(f"Bad --digits '{digits}'. Give a whole number from 0 to {_MOST_DIGITS}.")
    rule, threshold = find_rule(select), read_threshold(threshold)
    return ReportOptions(rule, threshold, baseline, shown, interval, weights, int(digits), known_only=known_only)


def read_table_kinds(names: str | None) -> list[str]:
    return [_one_of(TABLE_KINDS, name, "kind in --tables") for name in read_names(names or TABLE_KINDS, "--tables")]


def _one_of(choices: Collection[str], name: str, kind: str) -> str:
    if (chosen := str(name).strip().lower()) not in choices:
        raise unknown_name(kind, str(name), choices)
    return chosen


def boards_of(records: Sequence[Result], view: ReportOptions) -> list[Board]:
    """What every table, plot and verdict is built from: the records by condition, on the seeds that are compared."""
    records = [record for record in records if not record.variant]
    require_validation(records, view.rule, view.threshold)
    boards = arrange(records, view.rule, each_trial="trials" in view.show)
    for board in () if view.has_chosen_seeds else boards:
        for conditions in board.by_dataset:  # its proportions go together, since they are averaged
            seeds = shared_seeds([set(row) for condition in conditions for row in condition.trials.values()])
            for condition in conditions:
                condition.keep_seeds(seeds)
    name_differences(boards)
    return boards


def build_report(records: Sequence[Result], view: ReportOptions, runs: Iterable[SuiteRun] = ()) -> list[Table]:
    """The tables of suites come first. A board whose cells are all in those has no main table of its own."""
    boards = boards_of(records, view)
    runs = [] if view.weights == "both" else merge_runs(runs, records)  # a suite's row has one kind
    tables: list[Table] = []
    for run in runs:
        of_suite = suite_tables(run, run.results_by_id(records), view, title_suffix(run, runs))
        tables += [table for table in of_suite if table.title not in [earlier.title for earlier in tables]]
    with_baseline = [run for run in runs if baseline_label(run, view.baseline)]
    if not with_baseline:
        check_baseline(boards, view.baseline)
    shown = set() if "trials" in view.show else set(map(id, in_suites(records, runs)))
    compared = set(map(id, in_suites(records, with_baseline)))
    for panel in [[board] for board in boards] if view.for_programs else side_by_side(boards):
        for table in _tables_of(panel, view, shown, compared):
            table.add_to_title("".join(dict.fromkeys(board.suffix for board in panel)))
            tables.append(table)
    if "ranks" in view.show:
        tables += rank_tables(boards, view)
    tables += variant_tables(list(studies_of(boards, records, view)), view)
    for table in tables:
        if view.rule.name == "oracle" and not table.title.startswith("Quoted: "):
            table.add_to_title(" (oracle)")
    return tables


def _tables_of(panel: Sequence[Board], view: ReportOptions, shown: set[int], compared: set[int]) -> Iterator[Table]:
    """Suites have `shown` some cells already, and `compared` some with the baseline. Both are by `id()`."""
    if unshown := [board for board in panel if not shown.issuperset(map(id, board.records))]:
        yield main_table(unshown, view)
    uncompared = [board for board in panel if len(board.labels) > 1 and not compared.issuperset(map(id, board.records))]
    baselines = {board: baseline_row(board, view.baseline) for board in uncompared}
    for baseline in dict.fromkeys(filter(None, baselines.values())):
        yield baseline_table([board for board in uncompared if baselines[board] == baseline], view, baseline)
    for board in panel:
        for build in (DETAILS[name] for name in DETAILS if name in view.show):
            yield from filter(None, (build(board.only(condition), view) for condition in board.conditions))


def check_baseline(boards: Sequence[Board], baseline: str | None) -> None:
    if baseline and not any(baseline_row(board, baseline) for board in boards):
        raise unknown_name("baseline", baseline, labels_of(boards))


def baseline_row(board: Board, baseline: str | None) -> str | None:
    """The row with this label, or else the one row of the method with this name."""
    name = normalise(baseline or "")
    matches = [label for label in board.labels if normalise(label) == name]
    matches = matches or [label for label in board.labels if label.startswith(f"{name} (")]
    if len(matches) > 1:
        raise InputError(
            f"The baseline {baseline} has several rows. Name one in full, such as --baseline '{matches[0]}'."
        )
    return next(iter(matches), None)
