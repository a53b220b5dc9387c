"""From records to a table of methods against columns, and from that to their ranks or their differences."""

import functools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from plbench.results.metrics import METRICS, needs_threshold
from plbench.results.rescoring import metrics_at
from plbench.results.user_metrics import compute

from ..comparison import Comparison
from ..conditions import Board, Condition, Pick, labels_of
from ..entries import Entry, average, minus
from .model import WEIGHTS_TITLES, Head, ReportOptions, Row, Table, without_common_parts
from .stored import StoredScores

NOT_RUN = "–"
Measure = Callable[[Pick], Mapping[str, float | None]]
"""Gives values by name, for a table of something other than the test metrics."""


class Column(NamedTuple):
    name: str
    head: Head
    board: Board
    conditions: Sequence[Condition]
    """Several for an average."""
    metric: str
    measure: Measure | None = None
    weights: str | None = None
    """By default, those of the row."""


def pivot(title: str, name: str, columns: Sequence[Column], view: ReportOptions) -> Table:
    """A row for each method, best first, with both kinds of weights side by side. Programs get rows by name."""

    def entry(label: str, weights: str, column: Column) -> Entry:
        if not any(label in condition.trials for condition in column.board.conditions):
            return Entry(text=NOT_RUN)
        return score(column.conditions, label, view.of(column.weights or weights, column.metric), column.measure)

    boards, kinds = {column.board for column in columns}, view.kinds_of_weights
    if len(kinds) > 1 and not view.for_programs:
        columns = [
            column._replace(name=f"{column.name} {kind}", head=(*column.head, WEIGHTS_TITLES[kind]), weights=kind)
            for column in columns
            for kind in kinds
        ]
    rows = [
        Row(label, weights, [entry(label, weights, column) for column in columns])
        for weights in (kinds if view.for_programs else kinds[:1])
        for label in labels_of(boards)
    ]
    if view.for_programs:
        rows = [row for row in rows if row.weights == kinds[0] or any(entry.values for entry in row.entries)]
    else:  # an average would count its columns twice
        plain = [at for at, column in enumerate(columns) if len(column.conditions) == 1 and column.weights != "ema"]
        rows = _best_first(rows, [at for at in plain if columns[at].metric == view.main_metric] or plain)
    heads = without_common_parts([column.head for column in columns])
    return Table(title, [column.name for column in columns], rows, name=name, heads=heads)


def _best_first(rows: Sequence[Row], places: Iterable[int]) -> list[Row]:
    """By the mean distance from each column's mean, so that a gap neither helps nor hurts. Ties keep their order."""
    distances: dict[str, list[float]] = {row.label: [] for row in rows}
    for place in places:
        means = {row.label: row.entries[place].mean for row in rows if row.entries[place].is_whole}
        for label, mean in means.items():
            if len(means) > 1 or not distances[label]:
                distances[label].append(mean - statistics.fmean(means.values()))
    return sorted(rows, key=lambda row: -statistics.fmean(distances[row.label] or [-math.inf]))


def _comparisons(table: Table, view: ReportOptions, **how: Any) -> list[tuple[str, Comparison]]:
    """One for the entries of each column that are each other's peers, with their place in words."""
    groups: dict[tuple[str, Hashable], dict[str, Entry]] = {}
    for row in table.rows:
        for column, (head, entry) in enumerate(zip(table.heads, row.entries, strict=True)):
            if entry.peers:
                place = " ".join(filter(None, [table.section_titles.get(row.section), *head]))
                groups.setdefault((place, (row.section, column, entry.peers)), {})[row.label] = entry
    return [(place, Comparison(entries, view.interval, **how)) for (place, _), entries in groups.items()]


def ranked(scores: Table, view: ReportOptions, families: int = 1) -> Table:
    """The same table, with each entry's rank and its verdict against the best."""
    scores.comparisons = _comparisons(scores, view, families=families)
    for _, comparison in scores.comparisons:
        comparison.mark()
    return scores


def minus_baseline(scores: Table, baseline: str, view: ReportOptions) -> Table:
    """A table with each row minus the baseline's of its section and weights."""
    comparisons = _comparisons(scores, view, baseline=baseline)
    gaps = {
        comparison.entries[label]: comparison.differences.get(label)
        for _, comparison in comparisons
        for label in comparison.rivals
    }

    def difference(entry: Entry, base: Entry) -> Entry:
        if entry in gaps:
            return minus(entry, base, gaps[entry])
        if not entry.is_whole:
            return Entry(text=entry.text)
        return Entry(text=f"baseline: {base.text}" if base.text else "not compared")

    bases = {(row.section, row.weights): row for row in scores.rows if row.label == baseline}
    rows = [
        replace(row, entries=list(map(difference, row.entries, bases[row.section, row.weights].entries)))
        for row in scores.rows
        if row.label != baseline and (row.section, row.weights) in bases and any(entry.peers for entry in row.entries)
    ]
    return replace(scores, rows=rows, caption=[], comparisons=comparisons)


def score(conditions: Sequence[Condition], label: str, view: ReportOptions, measure: Measure | None = None) -> Entry:
    """A row's score for each seed, averaged over the conditions, of the view's main metric and weights."""
    entry = average([_score(condition, label, view, measure) for condition in conditions])
    entry.peers, entry.digits = (view.main_weights, view.main_metric, tuple(conditions)), view.digits
    return entry


def _score(condition: Condition, label: str, view: ReportOptions, measure: Measure | None) -> Entry:
    picks, by_seed = condition.picks(label, view.rule, view.main_weights), condition.trials.get(label, {})
    if not (needs_threshold(metric := view.main_metric) or measure):  # so it needs no scores
        measured: Mapping[int, Mapping[str, float | None]] = {seed: picks[seed].evaluation.test for seed in picks}
    elif measure or metric in METRICS:
        measured = _measured(condition, label, replace(view, metrics=()), measure)
    else:
        measured = {seed: compute([metric], *pick) for seed, pick in picks.items()}
    values = {seed: value for seed in measured if (value := measured[seed].get(metric)) is not None}
    if not values:
        records = condition.cells_of(label)
        stopped = [status for status in ("failed", "declined") if any(record.status == status for record in records)]
        return Entry(text=stopped[0] if stopped else "n/a" if records else "missing", records=records)
    entry = Entry(values, condition.lacking(label, len(values)), [picks[seed].record for seed in values])
    if any(record.tuning or (record.tuned and len(by_seed[record.seed]) > 1) for record in entry.records):
        # Trials are a search for each seed. Where a row is the best of several methods, each of their searches counts.
        searches = (frozenset(cell.tuning.search if cell.tuning else seed for cell in by_seed[seed]) for seed in values)
        entry.searches = [dict(zip(values, searches, strict=True))]
    is_built_in = metric in METRICS or metric.startswith("mAP ")
    stored = StoredScores({seed: picks[seed] for seed in values}, metric, view)
    entry.resample = functools.cache(stored.resampled) if is_built_in else None
    if entry.records[0].dataset.test_labels.unknown and not view.known_only:
        entry.readings = functools.cache(lambda: stored.readings(entry) if is_built_in else {})
    return entry


@functools.lru_cache(maxsize=16)
def _measured(condition: Condition, label: str, view: ReportOptions, measure: Measure | None) -> dict[int, Any]:
    """All of a row's values by seed. They may come from its stored scores, so its columns share them."""
    picks = condition.picks(label, view.rule, view.main_weights).items()
    return {seed: measure(pick) if measure else metrics_at(*pick, view.rule, view.threshold) for seed, pick in picks}
