"""The tables that `--show` adds, each for a board of one condition."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from plbench.results.metrics import average_precision, defined, evaluate
from plbench.results.score_files import stored_classes, stored_split

from ..conditions import Board, Pick, listed
from ..entries import Entry
from .captions import captioned
from .model import WEIGHTS_TITLES, Caution, Lead, ReportOptions, Row, Table
from .pivot import Column, Measure, pivot, ranked

_ALL_METRICS = ("mAP", "OP", "OR", "OF1", "CP", "CR", "CF1")


def _titles(what: str, board: Board) -> tuple[str, str]:
    """For programs, and for people."""
    (condition,), start = board.conditions, what if what.startswith(("mAP", "AP")) else what.capitalize()
    return f"{condition.title}: {what}", f"{start} on {condition.name}"


def _stored_classes(board: Board) -> tuple[list[str], dict[str, list[int]]]:
    """Its class names and groups. Empty while it has no result."""
    return next((stored_classes(record) for record in board.records if record.status == "done"), ([], {}))


def _columns(board: Board, names: Sequence[str], measure: Measure | None = None) -> list[Column]:
    return [Column(name, (name,), board, board.conditions, name, measure) for name in names]


def metric_table(board: Board, view: ReportOptions) -> Table:
    table = pivot(*_titles("all metrics", board), _columns(board, _ALL_METRICS), view)
    return captioned(ranked(table, view), [board], view, _ALL_METRICS)


def group_table(board: Board, view: ReportOptions) -> Table:
    _, groups = _stored_classes(board)

    def measure(pick: Pick) -> dict[str, float | None]:
        return defined(evaluate(*stored_split(*pick, "test"), groups=groups))

    columns = [Column(name, (name,), board, board.conditions, f"mAP {name}", measure) for name in groups]
    columns.append(Column("all", ("mAP",), board, board.conditions, "mAP", measure))
    table = pivot(*_titles("mAP by group of classes", board), columns, view)
    if "rare" in groups:
        table.caption = [Lead("Groups are thirds of the classes by their positives in the training split.")]
    return captioned(ranked(table, view), [board], view)


def class_table(board: Board, view: ReportOptions) -> Table | None:
    def measure(pick: Pick) -> dict[str, float]:
        precisions = zip(classes, average_precision(*stored_split(*pick, "test")), strict=True)
        return {name: 100 * value for name, value in precisions if not math.isnan(value)}

    if not (classes := _stored_classes(board)[0]):
        return None
    columns = _columns(board, classes, measure)
    table = pivot(*_titles("AP of each class", board), columns, view.of())
    table.caption = ["n/a is for a class with no known test positive or negative."]
    methods = captioned(ranked(table, view, families=len(classes)), [board], view, within="table").rows
    rows = [
        Row(name, view.main_weights, entries, is_method=False)
        for name, *entries in zip(classes, *(row.entries for row in methods), strict=True)
    ]
    heads = [(table.names(row)[-1],) for row in methods]
    return replace(table, columns=[row.label for row in methods], heads=heads, rows=rows, corner="Class")


def value_table(board: Board, view: ReportOptions) -> Table:
    (condition,), rows = board.conditions, []
    seeds = sorted(condition.seeds)
    for label in board.labels:
        picks = condition.picks(label, view.rule, view.main_weights)
        rows.append(Row(label, view.main_weights, [_chosen(picks.get(seed)) for seed in seeds]))
    note = Caution(f"{WEIGHTS_TITLES[view.main_weights]} weights; epochs count from 0.")
    title, name = _titles("chosen values", board)
    return captioned(Table(title, [f"seed {seed}" for seed in seeds], rows, [note], name=name), [board], view)


def _chosen(pick: Pick | None) -> Entry:
    if pick is None:
        return Entry(text="n/a")
    values = {name.rpartition(".")[2]: value for name, value in pick.record.tuned_values.items()}
    return Entry(text=listed({**values, "epoch": pick.evaluation.epoch}), records=[pick.record])


def diagnostic_table(board: Board, view: ReportOptions) -> Table | None:
    columns: dict[str, dict[int, Entry]] = {}
    hidden = []
    for label in board.labels:
        records = [pick.record for pick in board.conditions[0].picks(label, view.rule, "raw").values()]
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
    title, name = _titles("diagnostics", board)
    return Table(title, list(columns), rows, [sentence], "Epoch", name=name)


DETAILS: dict[str, Callable[[Board, ReportOptions], Table | None]] = {
    "metrics": metric_table,
    "groups": group_table,
    "classes": class_table,
    "values": value_table,
    "diagnostics": diagnostic_table,
}
