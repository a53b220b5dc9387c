"""Tables that compare: differences from a baseline, and average ranks."""

from collections.abc import Sequence

from plbench.results.comparability import protocol_key

from ..conditions import Board, Condition, conditions_of, labels_of, method_of, subject_of, title_of
from ..statistics.intervals import CONFIDENCE, EQUIVALENT, against_baseline, average_ranks
from ..statistics.verdicts import INTERVALS, describe_coverage, describe_seeds_needed, sample_of
from .captions import caption, describe_training
from .entries import main_entry
from .model import Caution, Entry, ReportOptions, Row, Table, without_common_parts
from .scores import columns_of, row_filler
from .summaries import summary


def interval_against(base: Entry, view: ReportOptions) -> str:
    """With one seed and no `--interval`, the intervals are over test images."""
    return view.interval or ("seeds" if len(base.values) > 1 else "images")


def differences(base: Entry, column: Sequence[Entry], view: ReportOptions) -> list[Entry]:
    """Each entry minus the baseline's, with intervals that hold together."""
    found = [Entry(text=own.text or f"baseline: {base.text or 'other seeds'}") for own in column]
    places = [at for at, own in enumerate(column) if own.is_whole and own.values.keys() == base.values.keys()]
    if not (base.is_whole and places):
        return found
    sample = sample_of([base, *(column[place] for place in places)], interval_against(base, view))
    gaps = against_baseline(sample, 0)[1:] if sample else [None] * len(places)
    for place, gap in zip(places, gaps, strict=True):
        records = [*column[place].records, *base.records]
        found[place] = Entry(difference=gap, text="" if gap else "needs two seeds", records=records)
    return found


def difference_table(boards: Sequence[Board], view: ReportOptions, baseline: str) -> Table:
    metric = view.main_metric
    columns = columns_of(boards, [metric])
    fill, rows, intervals = row_filler(columns, view), [], set[str]()
    for weights in view.kinds_of_weights:
        by_label = {label: fill(label, weights) for label in labels_of(boards) if label != baseline}
        if weights != view.main_weights:
            by_label = {label: own for label, own in by_label.items() if any(entry.values for entry in own)}
        if by_label:
            bases, scores = fill(baseline, weights), zip(*by_label.values(), strict=True)
            intervals |= {interval_against(base, view) for base in bases if base.is_whole}
            by_column = [differences(base, own, view) for base, own in zip(bases, scores, strict=True)]
            for label, *own in zip(by_label, *by_column, strict=True):
                rows.append(Row(label, weights, own, method=method_of(conditions_of(boards), label)))
    over = " or ".join(INTERVALS[interval] for interval in sorted(intervals, reverse=True)) or "seeds"
    meaning = f"Better or worse, in bold, if the interval leaves out 0; equivalent if it lies within ±{EQUIVALENT}."
    cautions = [own for board in boards for own in caption(board, view, False) if isinstance(own, Caution)]
    sentences = [
        "Paired intervals that hold together in each column (Šidák).",
        *map(describe_coverage, sorted(intervals, reverse=True)),
        meaning,
        *describe_seeds_needed(entry.difference for row in rows for entry in row.entries),
        "EMA is compared with EMA.",
        f"{view.rule.caption}.",
        *cautions,
    ]
    setup = summary(conditions_of(boards), view, rows, not metric.startswith("mAP"))
    return Table(
        title=f"{boards[0].title}: {metric} minus {baseline}",
        columns=[column.name.removesuffix(f" {metric}") for column in columns],
        rows=rows,
        caption=list(dict.fromkeys(sentences)),
        name=f"{metric} minus {title_of(conditions_of(boards), baseline)} on {subject_of(boards)}",
        heads=without_common_parts([column.head for column in columns]),
        summary=f"{setup} Simultaneous {CONFIDENCE:.0%} intervals over {over}. {meaning}",
    )


def rank_tables(boards: Sequence[Board], view: ReportOptions) -> list[Table]:
    """Average ranks over the conditions that were trained alike."""
    alike: dict[str, list[Condition]] = {}
    for condition in conditions_of(boards):
        alike.setdefault(protocol_key(condition.first), []).append(condition)
    return [table for conditions in alike.values() if (table := _rank_table(conditions, view))]


def _rank_table(conditions: Sequence[Condition], view: ReportOptions) -> Table | None:
    labels = sorted({label for condition in conditions for label in condition.trials})
    found = {label: [main_entry(own, label, view) for own in conditions] for label in labels}
    whole = [label for label in labels if all(entry.is_whole for entry in found[label])]
    if len(conditions) < 2 or len(whole) < 2:
        return None
    ranks = average_ranks([[found[label][place].mean for label in whole] for place in range(len(conditions))])
    texts = {label: f"{rank:.2f}" for rank, label in sorted(zip(ranks, whole, strict=True))}
    texts |= {label: "incomplete" for label in labels if label not in whole}
    rows = [
        Row(label, view.main_weights, [Entry(text=text)], method=method_of(conditions, label))
        for label, text in texts.items()
    ]
    weights, places = "EMA" if view.main_weights == "ema" else "raw", "; ".join(own.title for own in conditions)
    sentences = [
        f"Ranked by mean {view.main_metric} of the {weights} weights, 1 the best, in: {places}.",
        describe_training(conditions[0].first),
        f"{view.rule.caption}.",
    ]
    names = "; ".join(own.name for own in conditions)
    lead = f"By {view.main_metric} of the {weights} weights, 1 the best, over: {names}."
    return Table(f"Average rank over {len(conditions)} conditions", ["Average rank"], rows, sentences, summary=lead)
