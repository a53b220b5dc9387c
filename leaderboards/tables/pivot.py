"""From records to a table's entries: a row's score under some conditions, and rows of such scores, ranked."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plbench.base.errors import InputError
from plbench.results.metrics import METRICS
from plbench.results.rescoring import cut_at, metrics_at
from plbench.results.schema import Result
from plbench.results.score_files import stored_classes, stored_groups, stored_split
from plbench.results.user_metrics import compute

from ..comparison import mark_columns
from ..conditions import Board, Condition, Pick
from ..statistics.bootstrap import Resampled, resampled_decisions, resampled_map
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
    if any(record.tuning for record in entry.records):
        # Where a row is the best of several methods, each of their searches had a say.
        entry.searches = [{seed: frozenset(r.tuning and r.tuning.search for r in by_seed[seed]) for seed in values}]
    if metric in METRICS or metric.startswith("mAP "):
        entry.resample = functools.cache(lambda: _resampled([picks[seed] for seed in values], metric, view))
    return entry


@functools.lru_cache(maxsize=16)
def _measured(
    condition: Condition, label: str, view: ReportOptions, weights: str, measure: Measure | None
) -> dict[int, Mapping[str, float | None]]:
    """All of a row's values by seed. They may come from its stored scores, so its columns share them."""
    picks = condition.picks(label, view.rule, weights).items()
    return {seed: measure(pick) if measure else metrics_at(*pick, view.rule, view.threshold) for seed, pick in picks}


def _resampled(picks: Sequence[Pick], metric: str, view: ReportOptions) -> Resampled:
    classes = stored_classes(picks[0].record)[1][metric.removeprefix("mAP ")] if " " in metric else None
    by_seed = []
    for pick in picks:
        (scores, labels), groups = stored_split(*pick, "test"), _test_groups(pick.record)
        if metric.startswith("mAP"):
            by_seed.append(resampled_map(scores, labels, groups, classes))
        else:
            cut = cut_at(*pick, view.rule, view.threshold)
            assert cut is not None  # or it would have no value
            by_seed.append(resampled_decisions(scores, labels, groups, cut, metric))
    return Resampled(np.mean(by_seed, axis=0), len(groups) ** 2 / np.square(np.bincount(groups)).sum())


def _test_groups(record: Result) -> np.ndarray:
    """The group of each test image, numbered from 0."""
    name, stored = record.dataset.name, stored_groups(record)
    if stored is None and any(map(record.dataset.options.get, ("group", "group_pattern"))):
        raise InputError(
            f"The test images of {name} are in groups, which an earlier plbench did not store with these results. "
            "Repeat their command, which stores the groups and trains nothing again."
        )
    groups = np.arange(record.dataset.test_images) if stored is None else np.unique(stored, return_inverse=True)[1]
    if not groups.any():
        raise InputError(
            f"The test images of {name} are all one group, so none can be resampled. Use --interval seeds."
        )
    return groups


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
    searches = [deal for part in parts for deal in part.searches]
    entry = Entry(values, records=records, searches=searches, digits=parts[0].digits)

    def resample() -> Resampled:
        samples, groups = zip(*(part.resample() for part in parts if part.resample), strict=True)
        return Resampled(np.array(list(map(function, zip(*samples, strict=True)))), min(groups))

    entry.resample = functools.cache(resample) if all(part.resample for part in parts) else None
    return entry


def minus(entry: Entry, base: Entry) -> Entry:
    """For each seed, one score minus another."""
    if not (entry.is_whole and base.is_whole):
        return Entry(text="incomplete")
    return replace(combine([entry, base], lambda pair: pair[0] - pair[1]), operands=(entry, base))
