"""The tables that `--show` adds for a condition: all metrics, class groups, classes, chosen values and diagnostics."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from plbench.results.metrics import average_precision, defined, evaluate
from plbench.results.score_files import stored_classes, stored_split

from ..comparison import Comparison
from ..conditions import Board, Condition, Pick, listed, title_of
from .captions import captioned
from .model import WEIGHTS_TITLES, Caution, Entry, ReportOptions, Row, Table
from .pivot import Column, Measure, pivot, ranked

_ALL_METRICS = ("mAP", "OP", "OR", "OF1", "CP", "CR", "CF1")


def _table(what: str, condition: Condition, columns: Sequence[str], rows: list[Row], **fields: Any) -> Table:
    start = what if what.startswith(("mAP", "AP")) else what.capitalize()
    return Table(f"{condition.title}: {what}", list(columns), rows, name=f"{start} on {condition.name}", **fields)


def _rows(
    condition: Condition, board: Board, view: ReportOptions, names: Sequence[str], measure: Measure | None = None
) -> list[Row]:
    return pivot(board.labels, [Column(name, (name,), board, [condition], name, measure) for name in names], view)


def _stored_classes(condition: Condition) -> tuple[list[str], dict[str, list[int]]] | None:
    """Its class names and groups. None while it has no result."""
    return next((stored_classes(record) for record in condition.records if record.status == "done"), None)


def metric_table(condition: Condition, board: Board, view: ReportOptions) -> Table:
    table = _table("all metrics", condition, _ALL_METRICS, ranked(_rows(condition, board, view, _ALL_METRICS), view))
    return captioned(table, [board.only(condition)], view, _ALL_METRICS)


def group_table(condition: Condition, board: Board, view: ReportOptions) -> Table | None:
    if not (stored := _stored_classes(condition)):
        return None
    groups = stored[1]

    def measure(pick: Pick) -> dict[str, float | None]:
        return defined(evaluate(*stored_split(*pick, "test"), groups=groups))

    rows = ranked(_rows(condition, board, view, [*(f"mAP {name}" for name in groups), "mAP"], measure), view)
    thirds = ["Groups are thirds of the classes by their positives in the training split."] if "rare" in groups else []
    heads = [(name,) for name in (*groups, "mAP")]
    table = _table("mAP by group of classes", condition, [*groups, "all"], rows, caption=thirds, heads=heads)
    table.summary = " ".join(thirds)
    return captioned(table, [board.only(condition)], view)


def class_table(condition: Condition, board: Board, view: ReportOptions) -> Table | None:
    if not (stored := _stored_classes(condition)):
        return None
    classes = stored[0]

    def measure(pick: Pick) -> dict[str, float]:
        precisions = zip(classes, average_precision(*stored_split(*pick, "test")), strict=True)
        return {name: 100 * value for name, value in precisions if not math.isnan(value)}

    by_method = _rows(condition, board, dataclasses.replace(view, weights=view.main_weights), classes, measure)
    rows = []
    for name, *entries in zip(classes, *(row.entries for row in by_method), strict=True):
        Comparison(dict(zip(board.labels, entries, strict=True)), view.interval).mark(view.digits, len(classes))
        rows.append(Row(name, view.main_weights, entries, is_method=False))
    note = f"{WEIGHTS_TITLES[view.main_weights]} weights; n/a for a class with no known test positive or negative."
    heads = [(title_of(board.conditions, label),) for label in board.labels]
    table = _table("AP of each class", condition, board.labels, rows, caption=[note], corner="Class", heads=heads)
    return captioned(table, [board.only(condition)], view, ranked_within="row")


def value_table(condition: Condition, board: Board, view: ReportOptions) -> Table:
    seeds, rows = sorted(condition.seeds), []
    for label in board.labels:
        picks = condition.picks(label, view.rule, view.main_weights)
        rows.append(Row(label, view.main_weights, [_chosen(picks.get(seed)) for seed in seeds]))
    note = Caution(f"{WEIGHTS_TITLES[view.main_weights]} weights; epochs count from 0.")
    table = _table("chosen values", condition, [f"seed {seed}" for seed in seeds], rows, caption=[note])
    return captioned(table, [board.only(condition)], view)


def _chosen(pick: Pick | None) -> Entry:
    if pick is None:
        return Entry(text="n/a")
    values = {name.rpartition(".")[2]: value for name, value in pick.record.tuned_values.items()}
    return Entry(text=listed({**values, "epoch": pick.evaluation.epoch}), records=[pick.record])


def diagnostic_table(condition: Condition, board: Board, view: ReportOptions) -> Table | None:
    columns: dict[str, dict[int, Entry]] = {}
    hidden = []
    for label in board.labels:
        records = [pick.record for pick in condition.picks(label, view.rule, "raw").values()]
        epochs = [epoch for record in records for epoch in record.epochs]
        hidden += [epoch["hidden_positives"] for epoch in epochs if "hidden_positives" in epoch]
        for kind in ("flipped", "ignored"):
            for number in {epoch["epoch"] for epoch in epochs if kind in epoch}:
                by_seed = [epoch for epoch in epochs if epoch["epoch"] == number and kind in epoch]
                right, marked = (sum(e[name] for e in by_seed) / len(by_seed) for name in (f"{kind}_positives", kind))
                entry = Entry(text=f"{right:,.0f} of {marked:,.0f}", records=records)
                columns.setdefault(f"{label} {kind}", {})[number] = entry
    if not columns:
        return None
    rows = [
        Row(str(number), "raw", [column.get(number, Entry()) for column in columns.values()], is_method=False)
        for number in sorted(set().union(*columns.values()))
    ]
    sentence = (
        "Of the hidden labels that a method took as positive (flipped) or left out (ignored) in an epoch, how "
        f"many were truly positive; means over seeds. {sum(hidden) / len(hidden):,.0f} positives were hidden."
    )
    return _table("diagnostics", condition, list(columns), rows, caption=[sentence], corner="Epoch")


DETAILS: dict[str, Callable[[Condition, Board, ReportOptions], Table | None]] = {
    "metrics": metric_table,
    "groups": group_table,
    "classes": class_table,
    "values": value_table,
    "diagnostics": diagnostic_table,
}
