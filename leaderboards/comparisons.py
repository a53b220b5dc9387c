"""Tables that compare: differences from a baseline, and average ranks."""

import functools
from collections.abc import Sequence

import numpy as np

from plbench.results.comparability import protocol_key
from plbench.results.rescoring import stored_split
from plbench.results.selection import WEIGHTS

from .captions import describe_training
from .conditions import Board, Condition
from .intervals import CONFIDENCE, RESAMPLES, Difference, average_ranks, over_images, over_seeds, resampled_map
from .model import Entry, ReportOptions, Row, Table
from .tables import average, map_entry


def difference_table(board: Board, view: ReportOptions, baseline: str) -> Table:
    """Each method's mAP minus the baseline's, paired by seed; with one seed, paired by test image."""
    others = [label for label in board.labels if label != baseline]
    with_average = board.by_proportion and len(board.conditions) > 1
    kinds: set[str] = set()

    @functools.cache
    def scores(label: str, weights: str) -> list[Entry]:
        across = [map_entry(own, label, weights, view) for own in board.conditions]
        return [*across, average(across)] if with_average else across

    @functools.cache
    def resampled(label: str, weights: str, place: int) -> np.ndarray:
        if place == len(board.conditions):
            return np.mean([resampled(label, weights, own) for own in range(place)], axis=0)
        (pick,) = board.conditions[place].picks(label, view.rule, weights).values()
        return resampled_map(*stored_split(pick.record, pick.evaluation, "test"))

    def compare(label: str, weights: str, place: int) -> Entry:
        ours, theirs = scores(label, weights)[place], scores(baseline, weights)[place]
        if not (ours.is_whole and theirs.is_whole and ours.values.keys() == theirs.values.keys()):
            return Entry(text=ours.text or f"baseline: {theirs.text or 'other seeds'}")
        difference: Difference | None = over_seeds(ours.values, theirs.values, len(others))
        kinds.add("seeds" if difference else "images")
        if difference is None:
            samples = resampled(label, weights, place), resampled(baseline, weights, place)
            difference = over_images(ours.mean - theirs.mean, *samples, len(others))
        return Entry(difference=difference, records=[*ours.records, *theirs.records])

    columns = [*map(board.heading, board.conditions), *["Average"] * with_average]
    rows = [
        Row(label, weights, [compare(label, weights, place) for place in range(len(columns))])
        for weights in WEIGHTS
        for label in others
        if weights == "raw" or any(entry.values for entry in scores(label, weights))
    ]
    methods = {
        "seeds": "Paired t intervals over seeds: they cover other masks, weights and trials, not other test images.",
        "images": f"One seed, so a paired bootstrap over test images ({RESAMPLES} samples), blind to other seeds.",
    }
    caption = [
        f"{CONFIDENCE:.0%} intervals that hold together in each column (Bonferroni over {len(others)}).",
        *(methods[kind] for kind in sorted(kinds, reverse=True)),
        "A difference is called real, and set in bold, if its interval leaves out 0. EMA is compared with EMA.",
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
