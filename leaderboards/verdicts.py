"""`plbench compare`: each method against a baseline or the best, as a DataFrame or as a table and a sentence."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from plbench.base.console import count, warn
from plbench.base.errors import InputError, some, unknown_name
from plbench.base.files import PathName
from plbench.base.markup import escape
from plbench.results.readings import KNOWN
from plbench.results.selection import WEIGHTS
from plbench.results.user_metrics import find_metric

from .comparison import NO_INTERVAL, Comparison, Coverage
from .conditions import Board, conditions_of, in_words, title_of
from .entries import Entry
from .formats.markdown import render_markdown
from .merging import narrow, read_folders
from .report import baseline_row, boards_of, check_baseline, read_report_options
from .statistics.intervals import CONFIDENCE, EQUIVALENT, Difference
from .tables.captions import captioned, explain_blanks
from .tables.model import ReportOptions, Row, Table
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
    "distinct": "Whether the verdict is better or worse.",
    "verdict": '"better", "worse", "equivalent" (the interval holds 0 and lies within ±0.5) or "undecided".',
    "score": "The method's mean score.",
    "seeds": "The number of seeds that its score is the mean of.",
    "seeds_needed": "About how many seeds would narrow the interval to ±0.5. NaN unless it covers seeds alone.",
    "table": "The title of the comparison that the row belongs to.",
    "lacks_searches": "Whether the verdict holds only for the hyperparameters chosen, as after `--searches 1`.",
    "partly_labelled": "Whether the test rows have blanks. `score` is then on their known labels.",
    "full_rows": "The size of the fully labelled sample that the difference and the verdict rest on, or 0.",
    "rows_needed": "About how many fully labelled test rows would settle it. NaN unless blanks keep it undecided.",
}
_MOST_SPELT_OUT = 3
"""With more rivals than this, a sentence gives their names and leaves the numbers to the table."""
_PHRASES = {
    "equivalent": f"equivalent to it within ±{EQUIVALENT}",
    "undecided": "neither shown to differ from it nor to be equivalent",
}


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
    known_only: bool = False,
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
        known_only: judge partly labelled test rows by their known labels alone, which the blanks may contradict.
    """
    import pandas as pd

    folders = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    view = read_report_options(select, baseline=baseline, interval=interval, weights=weights, known_only=known_only)
    rows = [row for judged in _judge(folders, view, methods, seeds, metric)[1] for row in _frame_rows(*judged)]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(
        dict.fromkeys(("proportion", "seeds_needed", "rows_needed"), float)
    )


def render_verdicts(folders: Sequence[PathName], view: ReportOptions, methods: Any, seeds: Any, metric: str) -> str:
    """Markdown: for each condition a table, and a sentence that can go into a paper."""
    view, comparisons = _judge(folders, view, methods, seeds, metric)
    return "\n\n".join(
        f"{render_markdown([_table(*judged, view)])}\n\n> {escape(_statement(*judged, view))}" for judged in comparisons
    )


def _judge(
    folders: Sequence[PathName], view: ReportOptions, methods: Any, seeds: Any, metric: str
) -> tuple[ReportOptions, list[tuple[Board, Comparison]]]:
    """The view as narrowed, and a board and a comparison for each condition."""
    if view.weights not in WEIGHTS:
        raise unknown_name("kind of weights", str(view.weights), WEIGHTS)
    records, _, view = narrow(read_folders(folders)[0], [], view, methods, seeds)
    view = replace(view, metrics=(find_metric(metric, records),))
    boards, comparisons = boards_of(records, view), []
    check_baseline(boards, view.baseline)
    for board in boards:
        for condition in board.conditions:
            entries = {label: score([condition], label, view) for label in sorted(condition.trials)}
            comparison = Comparison(entries, view.interval, baseline_row(board, view.baseline))
            if len(entries) > 1 and comparison.ranked and (comparison.baseline in entries or not view.baseline):
                comparisons.append((board.only(condition), comparison))
    judged = set(conditions_of(board for board, _ in comparisons))
    unjudged = (board for board in boards if judged.isdisjoint(board.conditions))
    apart = " ".join(f"{board.title} has {some(board.labels)}. {board.kept_apart}".strip() for board in unjudged)
    lack = f"method with a {view.main_metric} was trained like {view.baseline or 'another'}"
    if not comparisons:
        raise InputError(f"No {lack}. {apart} Train the methods with the same data, backbone and recipe values.")
    if apart:
        warn(f"Left out where no {lack}: {apart}")
    return view, comparisons


def _lines(comparison: Comparison) -> Iterator[tuple[str, Entry, float, Difference | None]]:
    """Best first: each label, its score, its mean minus that of `against` if they are compared, and its interval."""
    base = comparison.entries[comparison.against]
    for label in dict.fromkeys([*comparison.ranked, *comparison.entries]):
        entry, is_compared = comparison.entries[label], {label, comparison.against} <= set(comparison.ranked)
        gap, difference = comparison.differences.get(label), entry.mean - base.mean if is_compared else math.nan
        yield label, entry, gap.mean if gap and gap.sample else difference, gap


def _frame_rows(board: Board, comparison: Comparison) -> Iterator[tuple[Any, ...]]:
    first, title = board.first, board.conditions[0].title + board.suffix
    for label, entry, difference, gap in _lines(comparison):
        judged = (gap.low, gap.high, gap.p_value, gap.distinct, gap.verdict) if gap else None
        yield (
            *(first.dataset.name, first.setting.name, first.setting.proportion, label, comparison.against, difference),
            *(judged or (math.nan, math.nan, math.nan, False, "undecided")),
            *(entry.mean, len(entry.values), gap and gap.seeds_needed, title, Coverage(comparison).lacks_searches),
            *(first.dataset.test_labels.unknown > 0, gap.sample if gap else 0, comparison.rows_needed(label)),
        )


def _table(board: Board, comparison: Comparison, view: ReportOptions) -> Table:
    (condition,), rows = board.conditions, []
    # A sample has next to no blanks, so one reading of it is shown.
    others = [reading for reading in comparison.readings[1:] if reading.name == KNOWN or not reading.sample]
    for label, entry, difference, gap in _lines(comparison):
        texts = ["", "", "", "not compared"] if math.isnan(difference) else [f"{difference:+z.2f}", "", "", "undecided"]
        if label == comparison.against:
            texts = [
                "",
                "",
                "",
                "baseline" if view.baseline else "best mean" if not comparison.has_blanks else "reference",
            ]
        elif gap:
            texts[1:] = gap.interval(), _p_value(gap).removeprefix("= "), gap.verdict
        read = [entry.read_as(reading) if label in comparison.ranked else Entry() for reading in others]
        rows.append(Row(label, view.main_weights, [entry, *read, *(Entry(text=text) for text in texts)]))
    against = title_of([condition], comparison.against)
    scores = [_metric(board, view), *(f"on {reading.title}" if reading.sample else reading.title for reading in others)]
    columns = [*scores, f"minus {against}", f"{CONFIDENCE:.0%} interval", "p", "verdict"]
    coverage = Coverage(comparison)
    notes = [*explain_blanks(coverage), *coverage.sentences()] if comparison.differences else []
    return captioned(Table(condition.name + board.suffix, columns, rows, notes), [board], view, view.metrics)


def _metric(board: Board, view: ReportOptions) -> str:
    return view.main_metric + (" on known labels" if board.first.dataset.test_labels.unknown else "")


def _statement(board: Board, comparison: Comparison, view: ReportOptions) -> str:
    titles = {label: title_of(board.conditions, label) for label in comparison.entries}
    place, against = f"On {board.conditions[0].name},", titles[comparison.against]
    if not comparison.rivals:
        lacking = (f"{titles[label]}: {entry.text}" for label, entry in comparison.entries.items() if entry.text)
        return f"{place} nothing is compared ({'; '.join(lacking)}). Finish the grid, or narrow --seeds."
    if not comparison.differences:
        return f"{place} there is no interval. {NO_INTERVAL if len(comparison.seeds) < 2 else 'Use --interval seeds.'}"

    def rival(label: str) -> str:
        gap = comparison.differences[label]
        rows = f" on {gap.sample:,} fully labelled rows" if gap.sample else ""
        p_value = "" if gap.is_withheld else f", p {_p_value(gap)}"
        numbers = f" ({gap.mean:+z.2f}{rows}, interval {gap.interval()}{p_value})"
        return titles[label] + (numbers if len(comparison.rivals) <= _MOST_SPELT_OUT else "")

    clauses = [
        f"{in_words(map(rival, labels))} {'is' if len(labels) == 1 else 'are'} {_PHRASES.get(verdict, verdict)}"
        for verdict, labels in comparison.by_verdict().items()
    ]
    base, coverage = comparison.entries[comparison.against].number, Coverage(comparison)
    if view.baseline or comparison.has_blanks:
        opening = f"compared with {against} ({_metric(board, view)} {base}),"
    else:
        best, leaders = (
            f"the best mean {_metric(board, view)} ({base})",
            in_words(map(titles.__getitem__, comparison.leaders)),
        )
        opening = (
            f"{against} has {best};" if leaders == against else f"{leaders} share {best}; compared with {against},"
        )
    oracle = "; epochs chosen on the test split" if view.rule.split == "test" else ""
    verdicts = coverage.qualified(f"{opening} {'; '.join(clauses)}")
    sentence = (
        f"{place} {verdicts} ({count(len(comparison.seeds), 'seed')}; "
        f"simultaneous {CONFIDENCE:.0%} intervals over {coverage.over} for "
        f"{count(len(comparison.rivals), 'comparison')}, {coverage.procedure}{oracle})."
    )
    return " ".join([sentence, *coverage.on_blanks()])


def _p_value(gap: Difference) -> str:
    return "" if gap.is_withheld else "< 0.001" if gap.p_value < 0.001 else f"= {gap.p_value:.3f}"
