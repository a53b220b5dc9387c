"""The tables that `--show` adds: all metrics, class groups, classes, chosen values and diagnostics."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from plbench.results.metrics import average_precision, defined, evaluate
from plbench.results.score_files import stored_classes, stored_split

from ..conditions import Board, Condition, Pick, listed, title_of
from .captions import caption
from .entries import ALL_METRICS, describe_marks, entries, rank, rows_of
from .model import WEIGHTS_TITLES, Caution, Entry, ReportOptions, Row, Table
from .summaries import summary


def _finished(board: Board) -> Iterator[tuple[Condition, list[str], dict[str, list[int]]]]:
    """Each condition that has a result, with its class names and groups."""
    for condition in board.conditions:
        if done := [record for record in condition.records if record.status == "done"]:
            yield condition, *stored_classes(done[0])


def _caption(condition: Condition, board: Board, view: ReportOptions, with_threshold: bool = False) -> list[str]:
    return caption(Board([condition], board.each_trial), view, with_threshold)


def _named(
    what: str, condition: Condition, view: ReportOptions, rows: Sequence[Row], f1: bool = False
) -> dict[str, Any]:
    """A table's name and summary."""
    return {"name": f"{what} on {condition.name}", "summary": summary([condition], view, rows, f1)}


def _weights(view: ReportOptions) -> str:
    return f"{WEIGHTS_TITLES[view.main_weights]} weights"


def metric_tables(board: Board, view: ReportOptions) -> Iterator[Table]:
    for own in board.conditions:
        rows = rows_of(board.labels, functools.partial(entries, own, view=view, names=ALL_METRICS), view)
        sentences = [*_caption(own, board, view, with_threshold=True), describe_marks(rows, view)]
        yield Table(
            f"{own.title}: all metrics",
            list(ALL_METRICS),
            rows,
            sentences,
            **_named("All metrics", own, view, rows, f1=True),
        )


def group_tables(board: Board, view: ReportOptions) -> Iterator[Table]:
    for condition, _, groups in _finished(board):
        yield _group_table(condition, groups, board, view)


def _group_table(condition: Condition, groups: dict[str, list[int]], board: Board, view: ReportOptions) -> Table:
    def measure(pick: Pick) -> dict[str, float | None]:
        return defined(evaluate(*stored_split(pick.record, pick.evaluation, "test"), groups=groups))

    names = [*(f"mAP {name}" for name in groups), "mAP"]
    rows = rows_of(board.labels, lambda label, weights: entries(condition, label, weights, view, names, measure), view)
    thirds = ["Groups are thirds of the classes by their positives in the training split."] if "rare" in groups else []
    sentences = [*thirds, *_caption(condition, board, view), describe_marks(rows, view)]
    named = _named("mAP by group of classes", condition, view, rows)
    named["summary"] = " ".join([*thirds, named["summary"]])
    heads = [*((name,) for name in groups), ("mAP",)]
    return Table(f"{condition.title}: mAP by group of classes", [*groups, "all"], rows, sentences, heads=heads, **named)


def class_tables(board: Board, view: ReportOptions) -> Iterator[Table]:
    for condition, classes, _ in _finished(board):

        def measure(pick: Pick, classes: list[str] = classes) -> dict[str, float]:
            scores, labels = stored_split(pick.record, pick.evaluation, "test")
            found = zip(classes, average_precision(scores, labels), strict=True)
            return {name: 100 * value for name, value in found if not math.isnan(value)}

        columns = [entries(condition, label, view.main_weights, view, classes, measure) for label in board.labels]
        rows = [
            Row(name, view.main_weights, list(row), is_method=False)
            for name, *row in zip(classes, *columns, strict=True)
        ]
        for row in rows:
            rank(row.entries, view)
        sentences = [
            f"{_weights(view)}; n/a for a class with no known test positive or negative.",
            *_caption(condition, board, view),
        ]
        marks = describe_marks(rows, view, within="row")
        heads = [(title_of(board.conditions, label),) for label in board.labels]
        named = _named("AP of each class", condition, view, rows)
        title = f"{condition.title}: AP of each class"
        yield Table(title, board.labels, rows, [*sentences, marks], corner="Class", heads=heads, **named)


def value_tables(board: Board, view: ReportOptions) -> Iterator[Table]:
    for condition in board.conditions:
        seeds, rows = sorted(condition.seeds), []
        for label in board.labels:
            picks = condition.picks(label, view.rule, view.main_weights)
            rows.append(
                Row(
                    label,
                    view.main_weights,
                    [_chosen(picks[seed]) if seed in picks else Entry(text="n/a") for seed in seeds],
                )
            )
        sentences = [Caution(f"{_weights(view)}; epochs count from 0."), *_caption(condition, board, view)]
        named = _named("Chosen values", condition, view, rows)
        yield Table(f"{condition.title}: chosen values", [f"seed {seed}" for seed in seeds], rows, sentences, **named)


def _chosen(pick: Pick) -> Entry:
    values = {name.rpartition(".")[2]: value for name, value in pick.record.tuned_values.items()}
    return Entry(text=listed({**values, "epoch": pick.evaluation.epoch}), records=[pick.record])


def diagnostic_tables(board: Board, view: ReportOptions) -> Iterator[Table]:
    for condition in board.conditions:
        columns: dict[str, dict[int, Entry]] = {}
        hidden = []
        for label in board.labels:
            records = [pick.record for pick in condition.picks(label, view.rule, "raw").values()]
            epochs = [epoch for record in records for epoch in record.epochs]
            hidden += [epoch["hidden_positives"] for epoch in epochs if "hidden_positives" in epoch]
            for kind in ("flipped", "ignored"):
                for number in {epoch["epoch"] for epoch in epochs if kind in epoch}:
                    own = [epoch for epoch in epochs if epoch["epoch"] == number and kind in epoch]
                    right, marked = (
                        sum(epoch[name] for epoch in own) / len(own) for name in (f"{kind}_positives", kind)
                    )
                    entry = Entry(text=f"{right:,.0f} of {marked:,.0f}", records=records)
                    columns.setdefault(f"{label} {kind}", {})[number] = entry
        if columns:
            numbers = sorted({number for column in columns.values() for number in column})
            rows = [
                Row(str(number), "raw", [own.get(number, Entry()) for own in columns.values()], is_method=False)
                for number in numbers
            ]
            sentence = (
                "Of the hidden labels that a method took as positive (flipped) or left out (ignored) in an epoch, how "
                f"many were truly positive; means over seeds. {sum(hidden) / len(hidden):,.0f} positives were hidden."
            )
            yield Table(
                f"{condition.title}: diagnostics",
                list(columns),
                rows,
                [sentence],
                corner="Epoch",
                name=f"Diagnostics on {condition.name}",
            )


DETAILS: dict[str, Callable[[Board, ReportOptions], Iterator[Table]]] = {
    "metrics": metric_tables,
    "groups": group_tables,
    "classes": class_tables,
    "values": value_tables,
    "diagnostics": diagnostic_tables,
}
