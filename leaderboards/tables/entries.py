"""Entries and rows: a method's scores under a condition, their averages and their ranks."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from plbench.results.metrics import METRICS
from plbench.results.own_metrics import compute
from plbench.results.rescoring import cut_at, metrics_at
from plbench.results.schema import Evaluation, Result
from plbench.results.score_files import stored_classes, stored_split

from ..conditions import Condition, Pick
from ..statistics.bootstrap import resampled_decisions, resampled_map
from ..statistics.intervals import EQUIVALENT, against_best
from ..statistics.verdicts import describe_coverage, describe_seeds_needed, sample_of
from .model import Entry, ReportOptions, Row

ALL_METRICS = ("mAP", "OP", "OR", "OF1", "CP", "CR", "CF1")


def entries(
    condition: Condition,
    label: str,
    weights: str,
    view: ReportOptions,
    names: Sequence[str],
    measure: Callable[[Pick], Mapping[str, float | None]] | None = None,
) -> list[Entry]:
    """One row's entry for each of `names`. By default these are test metrics."""
    picks = condition.picks(label, view.rule, weights)
    measured = {
        seed: measure(pick) if measure else metrics_at(*pick, view.rule, view.threshold) | compute(names, *pick)
        for seed, pick in picks.items()
    }
    own: list[Result] = [record for trials in condition.trials.get(label, {}).values() for record in trials]
    statuses, seeds = {record.status for record in own}, len(condition.seeds)
    absence = next((status for status in ("failed", "declined") if status in statuses), "n/a" if own else "missing")
    result = []
    for name in names:
        values = {seed: value for seed, found in measured.items() if (value := found.get(name)) is not None}
        text = absence if not values else "" if len(values) == seeds else f"{len(values)} of {seeds} seeds"
        entry = Entry(values, text, [picks[seed].record for seed in values] if values else own)
        if name in METRICS or name.startswith("mAP "):
            entry.resample = functools.cache(functools.partial(_resample, [picks[seed] for seed in values], name, view))
        result.append(entry)
    return result


def _resample(picks: Sequence[Pick], metric: str, view: ReportOptions) -> np.ndarray:
    def resampled(record: Result, evaluation: Evaluation) -> np.ndarray:
        scores, labels = stored_split(record, evaluation, "test")
        if metric.startswith("mAP"):
            group = metric.removeprefix("mAP").strip()
            return resampled_map(scores, labels, classes=stored_classes(record)[1][group] if group else None)
        cut = cut_at(record, evaluation, view.rule, view.threshold)
        assert cut is not None  # or it would have no value
        return resampled_decisions(scores, labels, cut, metric)

    return np.mean([resampled(*pick) for pick in picks], axis=0)


def map_entry(condition: Condition, label: str, weights: str, view: ReportOptions) -> Entry:
    """mAP needs no threshold, and so no stored scores."""
    return entries(condition, label, weights, view, ["mAP"], lambda pick: pick.evaluation.test)[0]


def main_entry(condition: Condition, label: str, view: ReportOptions) -> Entry:
    """For what has room for one number."""
    if view.main_metric == "mAP":
        return map_entry(condition, label, view.main_weights, view)
    return entries(condition, label, view.main_weights, view, [view.main_metric])[0]


def average(across: Sequence[Entry]) -> Entry:
    """Each seed's average. No average is given across a gap."""
    if not all(entry.is_whole and entry.values.keys() == across[0].values.keys() for entry in across):
        return Entry(text="incomplete")
    values = {seed: statistics.fmean(entry.values[seed] for entry in across) for seed in across[0].values}
    parts = [entry.resample for entry in across if entry.resample]
    resample = (lambda: np.mean([part() for part in parts], axis=0)) if len(parts) == len(across) else None
    return Entry(values, records=[record for entry in across for record in entry.records], resample=resample)


def rows_of(labels: Iterable[str], fill: Callable[[str, str], list[Entry]], view: ReportOptions) -> list[Row]:
    """A row for each label and each kind of weights that it has. The two kinds are ranked apart."""
    rows = []
    for weights in view.kinds_of_weights:
        section = [Row(label, weights, fill(label, weights)) for label in labels]
        section = [row for row in section if weights == view.main_weights or any(own.values for own in row.entries)]
        for column in zip(*(row.entries for row in section), strict=True):
            rank(column, view)
        rows += section
    return rows


def rank(column: Sequence[Entry], view: ReportOptions) -> None:
    """Entries that print alike share a rank. One that lacks a seed is not ranked."""
    ranked = [entry for entry in column if entry.is_whole]
    if len(ranked) < 2:
        return
    shown = sorted({round(entry.mean, view.digits) for entry in ranked}, reverse=True)
    for entry in ranked:
        entry.rank = shown.index(round(entry.mean, view.digits)) + 1
    alike = [entry for entry in ranked if entry.values.keys() == ranked[0].values.keys()]
    if len(alike) == len(ranked) and (sample := sample_of(ranked, view.interval or "seeds")):
        best, differences = against_best(sample)
        for place, entry in enumerate(ranked):
            entry.from_best = None if place == best else differences[place]


def describe_marks(rows: Sequence[Row], view: ReportOptions, within: str = "column") -> str:
    marks = "Best in bold, second underlined; raw and EMA weights are ranked apart."
    entries = [entry for row in rows for entry in row.entries]
    if not any(entry.from_best for entry in entries):
        is_one_seed = all(len(entry.values) < 2 for entry in entries)
        return f"{marks} One seed cannot say which differences are real." if is_one_seed else marks
    sentences = [
        marks,
        f"Against the best of each {within} (multiple comparisons with the best): ≈ equivalent, within ±{EQUIVALENT}; "
        "? undecided; any other ranked entry is worse.",
        describe_coverage(view.interval or "seeds"),
        *describe_seeds_needed(entry.from_best for entry in entries if view.interval in (None, "seeds")),
    ]
    return " ".join(sentences)
