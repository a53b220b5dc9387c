"""From records to all the tables that a reader asked for."""

from collections.abc import Iterable, Iterator, Sequence

from plbench.base.errors import InputError, unknown_name
from plbench.base.names import normalise
from plbench.results.frame import require_validation
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.rescoring import Threshold, read_threshold
from plbench.results.runs import SuiteRun
from plbench.results.schema import Result
from plbench.results.selection import WEIGHTS, find_rule

from .comparison import INTERVALS, shared_seeds
from .conditions import Board, arrange, labels_of
from .tables.apart import name_differences
from .tables.details import DETAILS
from .tables.differences import rank_tables
from .tables.layout import side_by_side, with_a_row_a_method
from .tables.model import ReportOptions, Table
from .tables.scores import baseline_table, main_table
from .tables.suite_runs import merge_runs, records_of, title_suffix
from .tables.suite_tables import baseline_label, suite_tables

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
) -> ReportOptions:
    shown = frozenset(name.strip().lower() for name in show)
    for name in sorted(shown - set(SHOWN)):
        raise unknown_name("table in --show", name, SHOWN)
    if interval is not None and str(interval).lower() not in INTERVALS:
        raise unknown_name("interval", str(interval), INTERVALS)
    if weights is not None and weights.lower() not in (*WEIGHTS, "both"):
        raise unknown_name("kind of weights", weights, (*WEIGHTS, "both"))
    if str(digits) not in map(str, range(_MOST_DIGITS + 1)):
        raise InputError(f"Bad --digits '{digits}'. Give a whole number from 0 to {_MOST_DIGITS}.")
    return ReportOptions(
        find_rule(select),
        read_threshold(threshold),
        baseline,
        shown,
        interval and interval.lower(),
        weights=weights and weights.lower(),
        digits=int(digits),
    )


def boards_of(records: Sequence[Result], view: ReportOptions) -> list[Board]:
    """What every table, plot and verdict is built from: the records by condition, on the seeds that are compared."""
    require_validation(records, view.rule, view.threshold)
    boards = arrange(records, view.rule, each_trial="trials" in view.show)
    for board in () if view.has_chosen_seeds else boards:
        for conditions in board.by_dataset:  # its proportions go together, since they are averaged
            seeds = shared_seeds([set(row) for condition in conditions for row in condition.trials.values()])
            for condition in conditions:
                condition.keep_seeds(seeds)
    return boards


def build_report(records: Sequence[Result], view: ReportOptions, runs: Iterable[SuiteRun] = ()) -> list[Table]:
    """The tables of suites come first. A board whose cells are all in those has no main table of its own."""
    boards, by_id = boards_of(records, view), {record.id: record for record in records}
    runs = [] if view.weights == "both" else merge_runs(runs, by_id)  # a suite's row has one kind
    tables = []
    for run in runs:
        of_suite = suite_tables(run, run.results_by_id(records), view, title_suffix(run, runs))
        tables += [table for table in of_suite if table not in tables]
    with_baseline = [run for run in runs if baseline_label(run, view.baseline)]
    if not with_baseline:
        check_baseline(boards, view.baseline)
    unshown, uncompared = _outside(boards, runs), _outside(boards, with_baseline)
    notes = dict(zip(boards, name_differences(boards), strict=True))
    for panel in [[(board, board)] for board in boards] if view.for_programs else side_by_side(boards):
        suffixes = "".join(dict.fromkeys(notes[whole][0] for _, whole in panel))
        sentences = dict.fromkeys(sentence for _, whole in panel for sentence in notes[whole][1])
        for table in _tables_of(panel, view, unshown, uncompared):
            table.add_to_title(suffixes)
            table.caption += sentences
            is_by_method = all(row.is_method for row in table.rows) and not view.for_programs
            tables.append(with_a_row_a_method(table, view.main_metric) if is_by_method else table)
    if "ranks" in view.show:
        tables += rank_tables(boards, view)
    for table in tables:
        if view.rule.name == "oracle" and not table.title.startswith("Quoted: "):
            table.add_to_title(" (oracle)")
        for entry in (entry for row in table.rows for entry in row.entries if entry.digits):  # counts have none
            entry.digits = view.digits
    return tables


def _outside(boards: Sequence[Board], runs: Sequence[SuiteRun]) -> list[Board]:
    """Those that have a cell in none of these suites."""
    records = [record for board in boards for record in board.records]
    in_suites = {id(record) for run in runs for record in records_of(run.slots, run.results_by_id(records))}
    return [board for board in boards if any(id(record) not in in_suites for record in board.records)]


def _tables_of(
    panel: Sequence[tuple[Board, Board]], view: ReportOptions, unshown: Sequence[Board], uncompared: Sequence[Board]
) -> Iterator[Table]:
    if shown := [part for part, whole in panel if whole in unshown or "trials" in view.show]:
        yield main_table(shown, view)
    by_baseline: dict[str, list[Board]] = {}
    for part, whole in panel:
        if whole in uncompared and len(part.labels) > 1 and (baseline := baseline_row(part, view.baseline)):
            by_baseline.setdefault(baseline, []).append(part)
    for baseline, boards in by_baseline.items():
        yield baseline_table(boards, view, baseline)
    for board, _ in panel:
        for name, build in DETAILS.items():
            if name in view.show:
                yield from filter(None, (build(condition, board, view) for condition in board.conditions))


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
