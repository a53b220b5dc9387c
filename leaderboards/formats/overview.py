"""The opening of the page: for each study, the verdicts in sentences and every method's rank under every condition."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from plbench.results.comparability import training_key
from plbench.results.schema import Result
from plbench.results.titles import backbone_title, capitalised

from ..comparison import NO_INTERVAL, Coverage
from ..conditions import Board, in_words, labels_of, subject_of
from ..report import boards_of
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from ..tables.apart import name_differences
from ..tables.captions import cautions, summary
from ..tables.layout import by_score
from ..tables.model import Entry, ReportOptions, Row, Table, without_common_parts
from ..tables.pivot import NOT_RUN, ranked, score

_MOST_NAMED, _MOST_SPELT_OUT = 6, 3


class Overview(NamedTuple):
    table: Table
    setup: str
    """The metric, the data, the backbone and the seeds."""
    findings: dict[str, list[tuple[str, str]]]
    """Under each heading, places and their verdicts."""


def overviews(records: Sequence[Result], tables: Sequence[Table], view: ReportOptions) -> Iterator[Overview]:
    """A study is one dataset, trained in one way."""
    boards, studies = boards_of(records, view), dict[str, list[Board]]()
    suffixes = {}
    for board, (suffix, _) in zip(boards, name_differences(boards), strict=True):
        for condition in board.conditions:
            suffixes[part := board.only(condition)] = suffix
            studies.setdefault(training_key(condition.first), []).append(part)
    for study in studies.values():
        yield _overview({board: suffixes[board] for board in study}, tables, view)


def _overview(suffixes: Mapping[Board, str], tables: Sequence[Table], view: ReportOptions) -> Overview:
    """Each board holds one condition, and has the suffix that tells it from those that look alike."""
    boards, rows = list(suffixes), []
    conditions = [board.conditions[0] for board in boards]
    for label in labels_of(boards):
        scores = (score([place], label, view) if label in place.trials else Entry(text=NOT_RUN) for place in conditions)
        rows.append(Row(label, view.main_weights, list(scores)))
    rows = by_score(ranked(rows, view), range(len(conditions)))
    entries = [entry for row in rows for entry in row.entries]
    for entry in entries:
        entry.digits = view.digits
    heads = [
        (capitalised(condition.head[1]) + suffix, condition.head[2])
        for condition, suffix in zip(conditions, suffixes.values(), strict=True)
    ]
    lead = f"Rank and mean test {view.main_metric}. A rank is 1 plus the number of methods ahead."
    if any(entry.verdict for entry in entries):
        coverage = Coverage(entries, view.interval)
        lead += (
            f" Against the best of each column, by {CONFIDENCE:.0%} intervals over {coverage.over}: ≈ equivalent, "
            f"within ±{EQUIVALENT}; ? undecided; other ranked entries are worse{coverage.proviso}."
        )
    backbone = conditions[0].first.backbone.name
    title = f"Overview of {subject_of(boards)}" + ("" if backbone == "features" else f" ({backbone_title(backbone)})")
    columns = [" ".join(head).strip() for head in heads]
    table = Table(title, columns, rows, cautions(boards, view), heads=without_common_parts(heads), summary=lead)
    cells = {id(record) for board in boards for record in board.records}
    findings = {other.name: list(_against_baseline(other, cells, view)) for other in tables}
    findings[f"Best mean {view.main_metric}"] = [
        (name, _against_best(table, place, view)) for place, name in enumerate(columns)
    ]
    setup = f"Test {view.main_metric}. {summary(conditions, view, [Row('', view.main_weights, [])])}"
    return Overview(table, setup, {heading: verdicts for heading, verdicts in findings.items() if verdicts})


def _against_best(table: Table, place: int, view: ReportOptions) -> str:
    rows = sorted((row for row in table.rows if row.entries[place].rank), key=lambda row: -row.entries[place].mean)
    if not rows:
        return "Fewer than two methods have a whole result."
    best = [row.shown.title for row in rows if row.entries[place].rank == 1]
    opening = f"{in_words(best)} {'share' if len(best) > 1 else 'has'} the best mean ({rows[0].entries[place].number})."
    if not any(row.entries[place].verdict for row in rows):
        return f"{opening} {NO_INTERVAL if len(rows[0].entries[place].values) < 2 else ''}".strip()
    clauses = []
    for verdict in ("equivalent", "undecided", "worse"):
        if names := [row.shown.title for row in rows[len(best) :] if row.entries[place].verdict == verdict]:
            clauses.append(f"{verdict}: {in_words(names) if len(names) <= _MOST_NAMED else f'{len(names)} methods'}")
    return f"{opening} {_sentence(clauses, [row.entries[place] for row in rows], view)}".strip()


def _against_baseline(table: Table, cells: set[int], view: ReportOptions) -> Iterator[tuple[str, str]]:
    """Read from a table of differences, so that the two agree. Only for the columns that hold the study's cells."""
    for section in dict.fromkeys((row.section, row.weights) for row in table.rows):
        rows = [row for row in table.rows if (row.section, row.weights) == section]
        for place, head in enumerate(table.heads):
            compared = [row for row in rows if row.is_method and row.entries[place].operands]
            if not any(id(record) in cells for row in compared for record in row.entries[place].records):
                continue
            # A reader looks first for the methods that they wrote.
            compared.sort(key=lambda row: (not any(info.source for info in row.methods), -row.entries[place].mean))
            entries, clauses = [row.entries[place] for row in compared], []
            for verdict in ("better", "equivalent", "undecided", "worse", None):
                if group := [row for row in compared if row.entries[place].verdict == verdict]:
                    texts = [_spelt_out(table.names(row)[-1], row.entries[place]) for row in group[:_MOST_SPELT_OUT]]
                    more = [f"{len(group) - len(texts)} more"] if len(group) > len(texts) else []
                    clauses.append(f"{verdict or 'with no interval'}: {in_words([*texts, *more])}")
            name = " ".join(filter(None, [*table.names(rows[0])[:-1], *head]))
            yield name, _sentence(clauses, entries, view)


def _spelt_out(name: str, entry: Entry) -> str:
    interval = entry.remark.removesuffix(f" {entry.verdict}") if entry.difference else ""
    return f"{name} {entry.number} {interval}".strip()


def _sentence(clauses: Sequence[str], entries: Sequence[Entry], view: ReportOptions) -> str:
    return f"{capitalised('; '.join(clauses))}{Coverage(entries, view.interval).proviso}." if clauses else ""
