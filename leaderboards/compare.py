"""`plbench.compare`: each method against a baseline or the best, with an interval, a p-value and a verdict."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from plbench.base.arguments import read_names
from plbench.base.console import count, warn
from plbench.base.errors import InputError, some, unknown_name
from plbench.base.files import PathName
from plbench.results.frame import require_validation
from plbench.results.own_metrics import find_metric
from plbench.results.selection import WEIGHTS

from .conditions import Condition, arrange, title_of
from .merging import read_folders
from .narrowing import of_methods
from .report import baseline_row, read_report_options
from .statistics.intervals import Difference, against_baseline, against_best
from .statistics.verdicts import sample_of
from .tables.apart import name_differences
from .tables.entries import entries
from .tables.model import Entry, ReportOptions

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    **dict.fromkeys(("dataset", "setting", "proportion"), "The condition."),
    "method": "The method's name, with any values that tell it from another row of the same method.",
    "against": "The baseline, or else the method with the best mean.",
    "difference": "The method's mean score minus that of `against`.",
    **dict.fromkeys(("low", "high"), "The ends of the 95 % interval, or NaN if there are too few seeds for one."),
    "p_value": "The p-value, adjusted for the number of methods compared.",
    "distinct": "Whether the interval excludes 0.",
    "verdict": '"better", "worse", "equivalent" (the interval holds 0 and lies within ±0.5) or "undecided".',
    "score": "The method's mean score.",
    "seeds": "The number of seeds that all the methods share.",
    "seeds_needed": "About how many seeds would narrow the interval to ±0.5. NaN unless it covers seeds alone.",
    "table": "The title of the comparison that the row belongs to.",
}


class Comparison(NamedTuple):
    """Of the methods under one condition."""

    title: str
    condition: Condition
    scores: dict[str, Entry]
    """By label, on the seeds that all of them have."""
    against: str
    differences: dict[str, Difference]
    """Empty if one seed allows no interval."""

    @property
    def seeds(self) -> int:
        return len(self.scores[self.against].values)

    def name_of(self, label: str) -> str:
        return title_of([self.condition], label)


def compare(
    folder: PathName | Iterable[PathName],
    baseline: str | None = None,
    methods: str | Iterable[str] | None = None,
    metric: str = "mAP",
    interval: str = "seeds",
    *,
    select: str = "last",
    weights: str = "raw",
) -> "pd.DataFrame":
    """Compare each method with a baseline, or with the best method, as a DataFrame with intervals and verdicts.

    There is a row for each method and condition. The row of the baseline, or of the best method, has zeros. The 95 %
    intervals hold simultaneously for the methods of one condition. docs/records.md lists the columns.

    Args:
        folder: one or more results folders or packs.
        baseline: the method to compare with. The default is the best method of each condition.
        methods: the methods to compare. The default is all in the folder.
        metric: the test metric to compare.
        interval: whether the intervals cover other "seeds", other test "images", or "both".
        select: the rule that picks the epoch, as in `load_results`.
        weights: "raw" or "ema".
    """
    import pandas as pd

    view = read_report_options(select, baseline=baseline, interval=interval or "seeds")
    found = comparisons(
        [folder] if isinstance(folder, str | os.PathLike) else list(folder), methods, metric, weights, view
    )
    rows = [row for comparison in found for row in _rows(comparison)]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype({"proportion": float, "seeds_needed": float})


def comparisons(
    folders: Sequence[PathName], methods: Any, metric: str, weights: str, view: ReportOptions
) -> list[Comparison]:
    records = read_folders(folders)[0]
    if methods is not None:
        records, _ = of_methods(records, [], [*read_names(methods, "--methods"), *filter(None, [view.baseline])])
    if weights not in WEIGHTS:
        raise unknown_name("kind of weights", weights, WEIGHTS)
    require_validation(records, view.rule, view.threshold)
    metric, boards, found = find_metric(metric, records), arrange(records, view.rule), []
    baselines = [baseline_row(board, view.baseline) if view.baseline else None for board in boards]
    if view.baseline and not any(baselines):
        raise unknown_name("baseline", view.baseline, {label for board in boards for label in board.labels})
    for board, baseline, (suffix, _) in zip(boards, baselines, name_differences(boards), strict=True):
        for condition in board.conditions:
            scores = _on_common_seeds(condition, metric, weights, view)
            if len(scores) > 1 and (baseline in scores or not view.baseline):
                found.append(_compared(condition.title + suffix, condition, scores, baseline, view))
    if not found:
        raise InputError(f"No two methods have a {metric} on the same data, recipe and seeds. Run them in one grid.")
    return found


def _on_common_seeds(condition: Condition, metric: str, weights: str, view: ReportOptions) -> dict[str, Entry]:
    scores = {label: entries(condition, label, weights, view, [metric])[0] for label in sorted(condition.trials)}
    if lacking := [label for label, entry in scores.items() if not entry.values]:
        warn(f"{condition.title}: left out, with no {metric}: {some(lacking, 10)}.")
    labels = [label for label in scores if label not in lacking]
    seeds = condition.seeds.intersection(*(scores[label].values for label in labels))
    if seeds == condition.seeds:
        return {label: scores[label] for label in labels}
    warn(f"{condition.title}: all methods have only {count(len(seeds), 'seed')} in common. --methods narrows them.")
    trials = {label: {seed: condition.trials[label][seed] for seed in seeds} for label in labels if seeds}
    return {label: entries(Condition(condition.records, trials), label, weights, view, [metric])[0] for label in trials}


def _compared(
    title: str, condition: Condition, scores: dict[str, Entry], baseline: str | None, view: ReportOptions
) -> Comparison:
    labels, sample = list(scores), sample_of(list(scores.values()), view.interval or "seeds")
    if sample is None:
        return Comparison(title, condition, scores, baseline or max(labels, key=lambda own: scores[own].mean), {})
    if baseline:
        differences = against_baseline(sample, labels.index(baseline))
    else:
        best, differences = against_best(sample)
        baseline = labels[best]
    return Comparison(title, condition, scores, baseline, dict(zip(labels, differences, strict=True)))


def _rows(comparison: Comparison) -> Iterator[tuple[Any, ...]]:
    record, against = comparison.condition.first, comparison.against
    for label, entry in sorted(comparison.scores.items(), key=lambda item: -item[1].mean):
        gap = comparison.differences.get(label)
        numbers = (gap.low, gap.high, gap.p_value, gap.distinct) if gap else (math.nan, math.nan, math.nan, False)
        yield (
            *(record.dataset.name, record.setting.name, record.setting.proportion, label, against),
            entry.mean - comparison.scores[against].mean,
            *numbers,
            gap.verdict if gap else "undecided",
            *(entry.mean, comparison.seeds, gap.seeds_needed if gap else None, comparison.title),
        )
