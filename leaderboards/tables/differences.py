"""The table of differences from a baseline, and that of average ranks."""

from collections.abc import Sequence

from plbench.results.comparability import protocol_key

from ..comparison import INTERVALS, Comparison, describe_intervals
from ..conditions import Board, Condition, conditions_of, labels_of, method_of, subject_of, title_of
from ..statistics.intervals import CONFIDENCE, EQUIVALENT, average_ranks
from .captions import cautions, describe_training, summary
from .model import Entry, ReportOptions, Row, Table, without_common_parts
from .pivot import pivot, score
from .scores import columns_of


def interval_against(base: Entry, view: ReportOptions) -> str:
    """With one seed and no `--interval`, the intervals are over test images."""
    return view.interval or ("seeds" if len(base.values) > 1 else "images")


def _minus_baseline(rows: Sequence[Row], base: Row, view: ReportOptions) -> list[Row]:
    """The other rows, each entry minus the baseline's."""
    differences = {row.label: Row(row.label, row.weights, [], method=row.method) for row in rows if row is not base}
    for place, subtracted in enumerate(base.entries):
        comparison = Comparison({row.label: row.entries[place] for row in rows}, interval_against(subtracted, view))
        gaps = comparison.against(base.label)
        for label, row in differences.items():
            entry = comparison.entries[label]
            if entry.text or subtracted.text:
                row.entries.append(Entry(text=entry.text or f"baseline: {subtracted.text}"))
            else:
                text, records = "" if gaps else "needs two seeds", [*entry.records, *subtracted.records]
                row.entries.append(Entry(difference=gaps.get(label), text=text, records=records))
    return list(differences.values())


def difference_table(boards: Sequence[Board], view: ReportOptions, baseline: str) -> Table:
    metric, conditions = view.main_metric, conditions_of(boards)
    columns = columns_of(boards, [metric])
    scores = pivot(labels_of(boards), columns, view)
    for row in scores:
        row.method = method_of(conditions, row.label)
    bases = [row for row in scores if row.label == baseline]
    rows = [
        row
        for base in bases
        for row in _minus_baseline([row for row in scores if row.weights == base.weights], base, view)
    ]
    interval = max(interval_against(entry, view) for base in bases for entry in base.entries)
    meaning = f"Better or worse, in bold, if the interval leaves out 0; equivalent if it lies within ±{EQUIVALENT}."
    coverage, *needed = describe_intervals(interval, (entry.difference for row in rows for entry in row.entries))
    sentences = [
        "Paired intervals that hold together in each column (Šidák).",
        *(coverage, meaning, *needed),
        "EMA is compared with EMA.",
        f"{view.rule.caption}.",
        *cautions(boards, view),
    ]
    setup = summary(conditions, view, rows, [metric])
    return Table(
        title=f"{boards[0].title}: {metric} minus {baseline}",
        columns=[column.name.removesuffix(f" {metric}") for column in columns],
        rows=rows,
        caption=list(dict.fromkeys(sentences)),
        name=f"{metric} minus {title_of(conditions, baseline)} on {subject_of(boards)}",
        heads=without_common_parts([column.head for column in columns]),
        summary=f"{setup} Simultaneous {CONFIDENCE:.0%} intervals over {INTERVALS[interval]}. {meaning}",
    )


def rank_tables(boards: Sequence[Board], view: ReportOptions) -> list[Table]:
    """Average ranks over the conditions that were trained alike."""
    alike: dict[str, list[Condition]] = {}
    for condition in conditions_of(boards):
        alike.setdefault(protocol_key(condition.first), []).append(condition)
    return [table for conditions in alike.values() if (table := _rank_table(conditions, view))]


def _rank_table(conditions: Sequence[Condition], view: ReportOptions) -> Table | None:
    labels = sorted({label for condition in conditions for label in condition.trials})
    comparisons = [Comparison({label: score([condition], label, view) for label in labels}) for condition in conditions]
    whole = [label for label in labels if all(label in comparison.ranked for comparison in comparisons)]
    if len(conditions) < 2 or len(whole) < 2:
        return None
    ranks = average_ranks([[comparison.entries[label].mean for label in whole] for comparison in comparisons])
    texts = {label: f"{rank:.2f}" for rank, label in sorted(zip(ranks, whole, strict=True))}
    texts |= {label: "incomplete" for label in labels if label not in whole}
    rows = [
        Row(label, view.main_weights, [Entry(text=text)], method=method_of(conditions, label))
        for label, text in texts.items()
    ]
    basis = f"{view.main_metric} of the {'EMA' if view.main_weights == 'ema' else 'raw'} weights, 1 the best"
    sentences = [
        f"Ranked by mean {basis}, in: {'; '.join(condition.title for condition in conditions)}.",
        describe_training(conditions[0].first),
        f"{view.rule.caption}.",
    ]
    lead = f"By {basis}, over: {'; '.join(condition.name for condition in conditions)}."
    return Table(f"Average rank over {len(conditions)} conditions", ["Average rank"], rows, sentences, summary=lead)
