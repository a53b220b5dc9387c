"""From records to all the tables that a reader asked for."""

from collections.abc import Iterable, Iterator, Sequence

from plbench.base.errors import InputError, unknown_name
from plbench.results.frame import require_validation
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.rescoring import Threshold, read_threshold
from plbench.results.runs import Run
from plbench.results.schema import Result
from plbench.results.selection import WEIGHTS, find_rule

from .conditions import Board, arrange, labels_named, labels_of
from .narrowing import keep_shared_seeds
from .statistics.verdicts import INTERVALS
from .tables.apart import name_differences
from .tables.comparisons import difference_table, rank_tables
from .tables.details import DETAILS
from .tables.layout import side_by_side, with_a_row_a_method
from .tables.model import ReportOptions, Table
from .tables.scores import main_table
from .tables.suite_runs import merge_runs, title_suffix
from .tables.suite_tables import suite_tables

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
    boards = arrange(records, view.rule, each_trial="trials" in view.show)
    for board in () if view.has_chosen_seeds else boards:
        keep_shared_seeds(board)
    return boards


def build_report(records: Sequence[Result], view: ReportOptions, manifests: Iterable[Run] = ()) -> list[Table]:
    """The tables of suites come first. A board whose cells are all in those has no main table of its own."""
    require_validation(records, view.rule, view.threshold)
    boards = boards_of(records, view)
    if view.baseline and not any(baseline_row(board, view.baseline) for board in boards):
        raise unknown_name("baseline", view.baseline, labels_of(boards))
    by_id = {record.id: record for record in records} | {own.id: own for board in boards for own in board.records}
    runs = [] if view.weights == "both" else merge_runs(manifests, by_id)  # a suite's row has one kind
    tables = []
    for run in runs:
        ours, *quoted = suite_tables(run, by_id, view)
        ours.add_to_title(title_suffix(run, runs))
        tables += [ours, *(table for table in quoted if table not in tables)]
    in_suites = {cell for run in runs for slot in run.slots for cell in slot.cells}
    notes = dict(zip(boards, name_differences(boards), strict=True))
    for panel in [[(board, board)] for board in boards] if view.for_programs else side_by_side(boards):
        suffixes = "".join(dict.fromkeys(notes[whole][0] for _, whole in panel))
        sentences = dict.fromkeys(sentence for _, whole in panel for sentence in notes[whole][1])
        for table in _tables_of([part for part, _ in panel], view, in_suites):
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


def _tables_of(boards: Sequence[Board], view: ReportOptions, in_suites: set[str]) -> Iterator[Table]:
    outside = [board for board in boards if any(record.id not in in_suites for record in board.records)]
    if shown := boards if "trials" in view.show else outside:
        yield main_table(shown, view)
    by_baseline: dict[str, list[Board]] = {}
    for board in boards:
        if view.baseline and len(board.labels) > 1 and (baseline := baseline_row(board, view.baseline)):
            by_baseline.setdefault(baseline, []).append(board)
    for baseline, own in by_baseline.items():
        yield difference_table(own, view, baseline)
    for board in boards:
        yield from (table for name, build in DETAILS.items() if name in view.show for table in build(board, view))


def baseline_row(board: Board, baseline: str) -> str | None:
    """The row with this label, or else the one row of the method with this name."""
    matches = labels_named(board.labels, baseline)
    if len(matches) > 1:
        raise InputError(
            f"The baseline {baseline} has several rows. Name one in full, such as --baseline '{matches[0]}'."
        )
    return next(iter(matches), None)
