"""The opening of the page: every method against every condition, with its rank, and each condition's verdict."""

from collections.abc import Sequence

from plbench.results.schema import Result
from plbench.results.titles import capitalised

from ..comparison import INTERVALS
from ..conditions import in_words, labels_of
from ..report import boards_of
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from ..tables.apart import name_differences
from ..tables.captions import cautions
from ..tables.layout import by_score
from ..tables.model import Entry, ReportOptions, Row, Table, without_common_parts
from ..tables.pivot import NOT_RUN, ranked, score

_MOST_NAMED = 6


def overview(records: Sequence[Result], view: ReportOptions) -> tuple[Table, list[tuple[str, str]]]:
    """The table, and for each of its columns the condition's name and its verdict."""
    boards = boards_of(records, view)
    suffixes = [suffix for suffix, _ in name_differences(boards)]
    places = [(own, suffix) for board, suffix in zip(boards, suffixes, strict=True) for own in board.conditions]
    rows = [
        Row(
            label,
            view.main_weights,
            [score([own], label, view) if label in own.trials else Entry(text=NOT_RUN) for own, _ in places],
        )
        for label in labels_of(boards)
    ]
    for row in ranked(rows, view):
        for entry in row.entries:
            entry.digits = view.digits
    rows = by_score(rows, range(len(places)))
    names = [own.name + suffix for own, suffix in places]
    heads = [(own.head[0] + suffix, capitalised(own.head[1]), own.head[2]) for own, suffix in places]
    sentences = cautions(boards, view)
    lead = (
        f"Rank and mean test {view.main_metric} of the {'EMA' if view.main_weights == 'ema' else 'raw'} weights. "
        f"Against the best of each column, by {CONFIDENCE:.0%} intervals over {INTERVALS[view.interval or 'seeds']}: "
        f"≈ equivalent, within ±{EQUIVALENT}; ? undecided; other ranked entries are worse, given an interval."
    )
    table = Table("Overview", names, rows, sentences, heads=without_common_parts(heads), summary=lead)
    return table, [(name, _verdict(rows, place)) for place, name in enumerate(names)]


def _verdict(rows: Sequence[Row], place: int) -> str:
    ranked = sorted((row for row in rows if row.entries[place].rank), key=lambda row: -row.entries[place].mean)
    if not ranked:
        return "fewer than two methods have a whole result."
    best, *others = ranked
    opening = f"{best.shown.title} has the best mean ({best.entries[place].number})."
    if not any(row.entries[place].verdict for row in others):
        return f"{opening} One seed cannot say which differences are real."
    clauses = []
    for verdict in ("equivalent", "undecided", "worse"):
        if names := [row.shown.title for row in others if row.entries[place].verdict == verdict]:
            clauses.append(
                f"{verdict.capitalize()}: {in_words(names) if len(names) <= _MOST_NAMED else f'{len(names)} methods'}."
            )
    return " ".join([opening, *clauses])
