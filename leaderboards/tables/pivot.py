"""From records to a table's entries: a row's score under some conditions, and rows of such scores, ranked."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plbench.results.metrics import METRICS
from plbench.results.own_metrics import compute
from plbench.results.rescoring import cut_at, metrics_at
from plbench.results.schema import Evaluation, Result
from plbench.results.score_files import stored_classes, stored_split

from ..comparison import mark_columns
from ..conditions import Board, Condition, Pick
from ..statistics.bootstrap import resampled_decisions, resampled_map
from .model import Entry, Head, ReportOptions, Row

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


def pivot(labels: Iterable[str], columns: Sequence[Column], view: ReportOptions) -> list[Row]:
    """A row for each label and each kind of weights that it has."""

    def entry(label: str, weights: str, column: Column) -> Entry:
        if not any(label in condition.trials for condition in column.board.conditions):
            return Entry(text=NOT_RUN)
        return score(column.conditions, label, view, column.metric, weights, column.measure)

    rows = [
        Row(label, weights, [entry(label, weights, column) for column in columns])
        for weights in view.kinds_of_weights
        for label in labels
    ]
    return [row for row in rows if row.weights == view.main_weights or any(entry.values for entry in row.entries)]


def ranked(rows: list[Row], view: ReportOptions) -> list[Row]:
    mark_columns(rows, view.interval, view.digits)
    return rows


def score(
    conditions: Sequence[Condition],
    label: str,
    view: ReportOptions,
    metric: str | None = None,
    weights: str | None = None,
    measure: Measure | None = None,
) -> Entry:
    """A row's score for each seed, averaged over the conditions. By default, of the view's main metric and weights."""
    metric, weights = metric or view.main_metric, weights or view.main_weights
    entry = average([_score(condition, label, view, metric, weights, measure) for condition in conditions])
    entry.peers = weights, metric, tuple(conditions)
    return entry


def _score(
    condition: Condition, label: str, view: ReportOptions, metric: str, weights: str, measure: Measure | None
) -> Entry:
    picks, by_seed = condition.picks(label, view.rule, weights), condition.trials.get(label, {})
    if measure is None and metric.startswith("mAP"):  # it needs no threshold, and so no stored scores
        measured: Mapping[int, Mapping[str, float | None]] = {seed: picks[seed].evaluation.test for seed in picks}
    elif measure or metric in METRICS:
        measured = _measured(condition, label, view, weights, measure)
    else:
        measured = {seed: compute([metric], *pick) for seed, pick in picks.items()}
    values = {seed: value for seed in measured if (value := measured[seed].get(metric)) is not None}
    if not values:
        records = [record for trials in by_seed.values() for record in trials]
        stopped = [status for status in ("failed", "declined") if any(record.status == status for record in records)]
        return Entry(text=stopped[0] if stopped else "n/a" if records else "missing", records=records)
    entry = Entry(values, condition.lacking(label, len(values)), [picks[seed].record for seed in values])
    if metric in METRICS or metric.startswith("mAP "):
        entry.resample = functools.cache(lambda: np.mean([_resampled(*picks[s], metric, view) for s in values], axis=0))
    return entry


@functools.lru_cache(maxsize=16)
def _measured(
    condition: Condition, label: str, view: ReportOptions, weights: str, measure: Measure | None
) -> dict[int, Mapping[str, float | None]]:
    """All of a row's values by seed. They may come from its stored scores, so its columns share them."""
    picks = condition.picks(label, view.rule, weights).items()
    return {seed: measure(pick) if measure else metrics_at(*pick, view.rule, view.threshold) for seed, pick in picks}


def _resampled(record: Result, evaluation: Evaluation, metric: str, view: ReportOptions) -> np.ndarray:
    scores, labels = stored_split(record, evaluation, "test")
    if metric.startswith("mAP"):
        group = metric.removeprefix("mAP").strip()
        return resampled_map(scores, labels, classes=stored_classes(record)[1][group] if group else None)
    cut = cut_at(record, evaluation, view.rule, view.threshold)
    assert cut is not None  # or it would have no value
    return resampled_decisions(scores, labels, cut, metric)


def average(parts: Sequence[Entry]) -> Entry:
    return parts[0] if len(parts) == 1 else combine(parts, statistics.fmean)


def combine(parts: Sequence[Entry], function: Callable[[Sequence[float]], float]) -> Entry:
    """For each seed, a function of the parts' values, such as their mean. Nothing is computed across a gap."""
    records = [record for part in parts for record in part.records]
    if len({part.text for part in parts}) == 1 and not any(part.values for part in parts):
        return Entry(text=parts[0].text, records=records)
    if not all(part.is_whole and part.values.keys() == parts[0].values.keys() for part in parts):
        return Entry(text="incomplete")
    values = {seed: function([part.values[seed] for part in parts]) for seed in parts[0].values}
    entry, draws = Entry(values, records=records, digits=parts[0].digits), [p.resample for p in parts if p.resample]
    if len(draws) == len(parts):
        entry.resample = lambda: np.array(
            [function(sample) for sample in zip(*(draw() for draw in draws), strict=True)]
        )
    return entry
