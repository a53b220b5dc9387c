"""From records to all the tables that a reader asked for."""

from collections.abc import Iterable, Sequence

from plbench.base.errors import InputError, unknown_name
from plbench.results.frame import require_validation
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.rescoring import Threshold, read_threshold
from plbench.results.schema import Record
from plbench.results.selection import find_rule
from plbench.suites.manifest import Manifest

from .apart import name_differences
from .comparisons import difference_table, rank_tables
from .conditions import Board, arrange, labels_named
from .details import DETAILS
from .model import ReportOptions, Table
from .suite_runs import merge_manifests, title_suffix
from .suite_tables import suite_tables
from .tables import main_table
from .verdicts import INTERVALS

SHOWN = (*DETAILS, "ranks", "trials")


def read_report_options(
    select: str = "last",
    threshold: Threshold = DEFAULT_THRESHOLD,
    baseline: str | None = None,
    show: Iterable[str] = (),
    interval: str | None = None,
) -> ReportOptions:
    shown = frozenset(name.strip().lower() for name in show)
    for name in sorted(shown - set(SHOWN)):
        raise unknown_name("table in --show", name, SHOWN)
    if interval is not None and str(interval).lower() not in INTERVALS:
        raise unknown_name("interval", str(interval), INTERVALS)
    return ReportOptions(find_rule(select), read_threshold(threshold), baseline, shown, interval and interval.lower())


def build_report(records: Sequence[Record], view: ReportOptions, manifests: Iterable[Manifest] = ()) -> list[Table]:
    """The tables of suites come first. A board whose cells are all in those has no main table of its own."""
    require_validation(records, view.rule, view.threshold)
    boards = arrange(records, view.rule, each_trial="trials" in view.show)
    baselines = [baseline_row(board, view.baseline) if view.baseline else None for board in boards]
    if view.baseline and not any(baselines):
        raise unknown_name("baseline", view.baseline, {label for board in boards for label in board.labels})
    by_id = {record.id: record for board in boards for record in board.records}
    runs = merge_manifests(manifests, by_id)
    tables = []
    for run in runs:
        ours, *quoted = suite_tables(run, by_id, view)
        ours.title += title_suffix(run, runs)
        tables += [ours, *(table for table in quoted if table not in tables)]
    in_suites = {cell for run in runs for slot in run.slots for cell in slot.cells}
    for board, baseline, (suffix, sentences) in zip(boards, baselines, name_differences(boards), strict=True):
        own = []
        if "trials" in view.show or any(record.id not in in_suites for record in board.records):
            own.append(main_table(board, view))
        if baseline and len(board.labels) > 1:
            own.append(difference_table(board, view, baseline))
        own += [table for name, build in DETAILS.items() if name in view.show for table in build(board, view)]
        for table in own:
            table.title += suffix
            table.caption += sentences
        tables += own
    if "ranks" in view.show:
        tables += rank_tables(boards, view)
    if view.rule.name == "oracle":
        for table in tables:
            table.title += " (oracle)" * (not table.title.startswith("Quoted: "))
    return tables


def baseline_row(board: Board, baseline: str) -> str | None:
    """The row with this label, or else the one row of the method with this name."""
    matches = labels_named(board.labels, baseline)
    if len(matches) > 1:
        raise InputError(
            f"The baseline {baseline} has several rows. Name one in full, such as --baseline '{matches[0]}'."
        )
    return next(iter(matches), None)
