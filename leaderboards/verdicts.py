"""`plbench compare`: each method against a baseline or the best, as a DataFrame or as a table and a sentence."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from plbench.base.console import count, warn
from plbench.base.errors import InputError, some, unknown_name
from plbench.base.files import PathName
from plbench.base.markup import escape
from plbench.results.schema import Result
from plbench.results.selection import WEIGHTS
from plbench.results.user_metrics import find_metric

from .comparison import Comparison, Coverage
from .conditions import Board, conditions_of, in_words, title_of
from .formats.markdown import render_markdown
from .merging import read_folders
from .narrowing import narrow
from .report import baseline_row, boards_of, check_baseline, read_report_options
from .statistics.intervals import CONFIDENCE, EQUIVALENT, Difference
from .tables.apart import name_differences
from .tables.captions import captioned
from .tables.model import Entry, ReportOptions, Row, Table
from .tables.pivot import score

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    **dict.fromkeys(("dataset", "setting", "proportion"), "The condition."),
    "method": "The method's name, with any values that tell it from another row of the same method.",
    "against": "The baseline, or else the method with the best mean.",
    "difference": "The method's mean score minus that of `against`, or NaN if either lacks some seeds.",
    **dict.fromkeys(("low", "high"), "The ends of the 95 % interval, or NaN if there are too few seeds for one."),
    "p_value": "The p-value, adjusted for the number of methods compared.",
    "distinct": "Whether the interval excludes 0.",
    "verdict": '"better", "worse", "equivalent" (the interval holds 0 and lies within ±0.5) or "undecided".',
    "score": "The method's mean score.",
    "seeds": "The number of seeds that its score is the mean of.",
    "seeds_needed": "About how many seeds would narrow the interval to ±0.5. NaN unless it covers seeds alone.",
    "table": "The title of the comparison that the row belongs to.",
    "lacks_searches": "Whether the verdict holds only for the hyperparameters chosen, as after `--searches 1`.",
}
_MOST_SPELT_OUT = 3
"""With more rivals than this, a sentence gives their names and leaves the numbers to the table."""


class Verdicts(NamedTuple):
    """On the methods of one condition."""

    board: Board
    """It holds that condition alone."""
    suffix: str
    """What tells its title from those of others."""
    comparison: Comparison
    against: str
    differences: dict[str, Difference]

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.comparison.entries.values(), self.comparison.interval)

    def lines(self) -> Iterator[tuple[str, Entry, float]]:
        """Best first: each label, its score, and its mean minus that of `against`, or NaN if they are not compared."""
        entries, ranked = self.comparison.entries, self.comparison.ranked
        for label in dict.fromkeys([*ranked, *entries]):
            is_compared = label in ranked and self.against in ranked
            yield label, entries[label], entries[label].mean - entries[self.against].mean if is_compared else math.nan


def compare(
    folder: PathName | Iterable[PathName],
    baseline: str | None = None,
    methods: str | Iterable[str] | None = None,
    metric: str = "mAP",
    interval: str = "seeds",
    *,
    select: str = "last",
    weights: str = "raw",
    seeds: str | int | Iterable[int] | None = None,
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
        seeds: the seeds to use. The default is those that the methods share.
    """
    import pandas as pd

    folders = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    view = read_report_options(select, baseline=baseline, interval=interval, weights=weights)
    all_verdicts = _judge(*_read(folders, view, methods, seeds, metric))
    rows = [row for verdicts in all_verdicts for row in _frame_rows(verdicts)]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype({"proportion": float, "seeds_needed": float})


def render_verdicts(folders: Sequence[PathName], view: ReportOptions, methods: Any, seeds: Any, metric: str) -> str:
    """Markdown: for each condition a table, and a sentence that can go into a paper."""
    records, view = _read(folders, view, methods, seeds, metric)
    return "\n\n".join(
        f"{render_markdown([_table(verdicts, view)])}\n\n> {escape(_statement(verdicts, view))}"
        for verdicts in _judge(records, view)
    )


def _read(
    folders: Sequence[PathName], view: ReportOptions, methods: Any, seeds: Any, metric: str
) -> tuple[list[Result], ReportOptions]:
    if view.weights not in WEIGHTS:
        raise unknown_name("kind of weights", str(view.weights), WEIGHTS)
    records, _, view = narrow(read_folders(folders)[0], [], view, methods, seeds)
    return records, replace(view, metrics=(find_metric(metric, records),))


def _judge(records: Sequence[Result], view: ReportOptions) -> list[Verdicts]:
    boards, all_verdicts = boards_of(records, view), []
    check_baseline(boards, view.baseline)
    notes = dict(zip(boards, name_differences(boards), strict=True))
    for board, (suffix, _) in notes.items():
        baseline = baseline_row(board, view.baseline)
        for condition in board.conditions:
            entries = {label: score([condition], label, view) for label in sorted(condition.trials)}
            comparison = Comparison(entries, view.interval)
            if len(entries) > 1 and comparison.ranked and (baseline in entries or not view.baseline):
                gaps = comparison.against(baseline) if baseline else comparison.against_best()
                against = baseline or comparison.ranked[0]
                all_verdicts.append(Verdicts(board.only(condition), suffix, comparison, against, gaps))
    judged = conditions_of(verdicts.board for verdicts in all_verdicts)
    apart = " ".join(
        " ".join([f"{board.title}{suffix} has {some(board.labels)}.", *sentences])
        for board, (suffix, sentences) in notes.items()
        if not any(condition in judged for condition in board.conditions)
    )
    rivals = f"{f'method and {view.baseline}' if view.baseline else 'two methods'} were trained alike"
    if not all_verdicts:
        raise InputError(f"No {rivals} and have a {view.main_metric}. {apart} Run the methods in one grid.")
    if apart:
        warn(f"Left out where no {rivals}: {apart}")
    return all_verdicts


def _frame_rows(verdicts: Verdicts) -> Iterator[tuple[Any, ...]]:
    (condition,), first = verdicts.board.conditions, verdicts.board.first
    base = verdicts.comparison.entries[verdicts.against]
    for label, entry, difference in verdicts.lines():
        gap = verdicts.differences.get(label)
        judged = (gap.low, gap.high, gap.p_value, gap.distinct, gap.verdict) if gap else None
        yield (
            *(first.dataset.name, first.setting.name, first.setting.proportion, label, verdicts.against, difference),
            *(judged or (math.nan, math.nan, math.nan, False, "undecided")),
            *(entry.mean if entry.values else math.nan, len(entry.values), gap.seeds_needed if gap else None),
            condition.title + verdicts.suffix,
            Coverage([entry, base], verdicts.comparison.interval).lacks_searches,
        )


def _table(verdicts: Verdicts, view: ReportOptions) -> Table:
    (condition,), rows = verdicts.board.conditions, []
    for label, entry, difference in verdicts.lines():
        texts = ["", "", "", "not compared"] if math.isnan(difference) else [f"{difference:+z.2f}", "", "", "undecided"]
        if label == verdicts.against:
            texts = ["", "", "", "baseline" if view.baseline else "best mean"]
        elif gap := verdicts.differences.get(label):
            texts[1:] = _interval(gap), _p_value(gap).removeprefix("= "), gap.verdict
        rows.append(Row(label, view.main_weights, [entry, *(Entry(text=text) for text in texts)]))
    against = title_of([condition], verdicts.against)
    columns = [view.main_metric, f"minus {against}", f"{CONFIDENCE:.0%} interval", "p", "verdict"]
    table = Table(condition.title + verdicts.suffix, columns, rows, name=condition.name + verdicts.suffix)
    notes = verdicts.coverage.sentences(verdicts.differences.values()) if verdicts.differences else []
    return captioned(table, [verdicts.board], view, view.metrics, notes)


def _statement(verdicts: Verdicts, view: ReportOptions) -> str:
    (condition,), comparison = verdicts.board.conditions, verdicts.comparison
    against, base = title_of([condition], verdicts.against), comparison.entries[verdicts.against]
    if len(comparison.ranked) < 2 or not base.is_whole:
        lacking = (f"{title_of([condition], label)}: {e.text}" for label, e in comparison.entries.items() if e.text)
        return f"On {condition.name}, nothing is compared ({'; '.join(lacking)}). Finish the grid, or narrow --seeds."
    if not verdicts.differences:
        return f"On {condition.name}, one seed gives no interval. Run --tune 16 --seeds 0-9, or use --interval images."
    gaps = {
        title_of([condition], label): gap for label, gap in verdicts.differences.items() if label != verdicts.against
    }
    phrases = {
        "better": "better",
        "worse": "worse",
        "equivalent": f"equivalent to it within ±{EQUIVALENT}",
        "undecided": "neither shown to differ from it nor to be equivalent",
    }
    clauses = []
    for verdict, phrase in phrases.items():
        names = [
            f"{name} ({gap.mean:+z.2f}, interval {_interval(gap)}, p {_p_value(gap)})"
            if len(gaps) <= _MOST_SPELT_OUT
            else name
            for name, gap in gaps.items()
            if gap.verdict == verdict
        ]
        if names:
            clauses.append(f"{in_words(names)} {'is' if len(names) == 1 else 'are'} {phrase}")
    if view.baseline:
        opening = f"compared with {against} ({view.main_metric} {base.mean:.2f}),"
        procedure = "paired, with Šidák's correction"
    else:
        best = f"the best mean {view.main_metric} ({base.mean:.2f})"
        tied = [label for label in comparison.ranked if round(comparison.entries[label].mean, 2) == round(base.mean, 2)]
        leaders = in_words(title_of([condition], label) for label in tied)
        opening = f"{leaders} share {best}; compared with {against}," if len(tied) > 1 else f"{against} has {best};"
        procedure = "paired, with Šidák's correction for all pairs"
    oracle = "; epochs chosen on the test split" if view.rule.split == "test" else ""
    return (
        f"On {condition.name}, {opening} {'; '.join(clauses)}{verdicts.coverage.proviso} "
        f"({count(len(comparison.seeds), 'seed')}; simultaneous {CONFIDENCE:.0%} intervals over "
        f"{verdicts.coverage.over} for {count(len(gaps), 'comparison')}, {procedure}{oracle})."
    )


def _interval(gap: Difference) -> str:
    return f"{gap.low:+.2f} to {gap.high:+.2f}"


def _p_value(gap: Difference) -> str:
    return "< 0.001" if gap.p_value < 0.001 else f"= {gap.p_value:.3f}"
