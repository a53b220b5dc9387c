"""Tables that compare: differences from a baseline, and average ranks."""

from collections.abc import Sequence

from plbench.results.comparability import protocol_key
from plbench.results.selection import WEIGHTS

from .captions import describe_training
from .conditions import Board, Condition
from .intervals import EQUIVALENT, against_baseline, average_ranks
from .model import Entry, ReportOptions, Row, Table
from .tables import average, map_entry
from .verdicts import describe_coverage, describe_seeds_needed, sample_of


def difference_table(board: Board, view: ReportOptions, baseline: str) -> Table:
    """Each method's mAP minus the baseline's. With one seed and no `--interval`, the intervals are over test images."""
    others = [label for label in board.labels if label != baseline]
    columns = list(map(board.heading, board.conditions))
    if board.by_proportion and len(columns) > 1:
        columns.append("Average")
    intervals: set[str] = set()

    def scores(label: str, weights: str) -> list[Entry]:
        across = [map_entry(own, label, weights, view) for own in board.conditions]
        return [*across, average(across)][: len(columns)]

    def differences(base: Entry, column: Sequence[Entry]) -> list[Entry]:
        found = [Entry(text=entry.text or f"baseline: {base.text or 'other seeds'}") for entry in column]
        places = [at for at, own in enumerate(column) if own.is_whole and own.values.keys() == base.values.keys()]
        if not (base.is_whole and places):
            return found
        interval = view.interval or ("seeds" if len(base.values) > 1 else "images")
        intervals.add(interval)
        sample = sample_of([base, *(column[place] for place in places)], interval)
        gaps = against_baseline(sample, 0)[1:] if sample else [None] * len(places)
        for place, gap in zip(places, gaps, strict=True):
            records = [*column[place].records, *base.records]
            found[place] = Entry(difference=gap, text="" if gap else "needs two seeds", records=records)
        return found

    rows = []
    for weights in WEIGHTS:
        by_label = {label: scores(label, weights) for label in others}
        by_label = {
            label: own for label, own in by_label.items() if weights == "raw" or any(item.values for item in own)
        }
        if by_label:
            by_column = map(differences, scores(baseline, weights), zip(*by_label.values(), strict=True))
            rows += [Row(label, weights, own) for label, *own in zip(by_label, *by_column, strict=True)]
    caption = [
        "Paired intervals that hold together in each column (Šidák).",
        *map(describe_coverage, sorted(intervals, reverse=True)),
        f"Better or worse, in bold, if the interval leaves out 0; equivalent if it lies within ±{EQUIVALENT}.",
        *describe_seeds_needed(entry.difference for row in rows for entry in row.entries),
        "EMA is compared with EMA.",
        f"{view.rule.caption}.",
    ]
    return Table(f"{board.title}: mAP minus {baseline}", columns, rows, caption)


def rank_tables(boards: Sequence[Board], view: ReportOptions) -> list[Table]:
    """Average ranks by mAP over the conditions that were trained alike."""
    alike: dict[str, list[Condition]] = {}
    for condition in (condition for board in boards for condition in board.conditions):
        alike.setdefault(protocol_key(condition.first), []).append(condition)
    return [table for conditions in alike.values() if (table := _rank_table(conditions, view))]


def _rank_table(conditions: Sequence[Condition], view: ReportOptions) -> Table | None:
    labels = sorted({label for condition in conditions for label in condition.trials})
    found = {label: [map_entry(own, label, "raw", view) for own in conditions] for label in labels}
    whole = [label for label in labels if all(entry.is_whole for entry in found[label])]
    if len(conditions) < 2 or len(whole) < 2:
        return None
    ranks = average_ranks([[found[label][place].mean for label in whole] for place in range(len(conditions))])
    rows = [Row(label, "raw", [Entry(text=f"{rank:.2f}")]) for rank, label in sorted(zip(ranks, whole, strict=True))]
    rows += [Row(label, "raw", [Entry(text="incomplete")]) for label in labels if label not in whole]
    caption = [
        f"Ranked by mean mAP of the raw weights, 1 the best, in: {'; '.join(own.title for own in conditions)}.",
        describe_training(conditions[0].first),
        f"{view.rule.caption}.",
    ]
    return Table(f"Average rank over {len(conditions)} conditions", ["Average rank"], rows, caption)
