"""The main table: methods against settings, proportions and metrics."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from plbench.results.titles import capitalised

from ..conditions import Board, Condition, conditions_of, in_words, labels_of, subject_of
from .captions import caption
from .entries import average, describe_marks, entries, map_entry, rows_of
from .model import Entry, Head, ReportOptions, Table, without_common_parts
from .summaries import summary

HEADLINE_METRICS = ("mAP", "CF1", "OF1")
NOT_RUN = "–"


class Column(NamedTuple):
    name: str
    head: Head
    board: Board
    conditions: Sequence[Condition]
    """Several for an average."""
    metric: str


def columns_of(boards: Sequence[Board], metrics: Sequence[str]) -> list[Column]:
    """With no `metrics`, a lone setting with no proportion has room for F1 scores, and otherwise mAP stands alone."""
    columns = []
    for board in boards:
        places = [(board.heading(own), own.head, [own]) for own in board.conditions]
        if board.by_proportion and len(places) > 1:
            places.append(("Average", (*board.conditions[0].head[:2], "Average"), board.conditions))
        for name, (dataset, setting, share), conditions in places:
            has_room = len(boards) == 1 and not board.by_proportion
            for metric in metrics or (_headline_metrics(conditions[0]) if has_room else ["mAP"]):
                full_name = name if board.by_proportion and not metrics else f"{name} {metric}"
                columns.append(
                    Column(full_name, (dataset, capitalised(setting), share, metric), board, conditions, metric)
                )
    return columns


def _headline_metrics(condition: Condition) -> list[str]:
    """With the mAP of each group of classes, for a dataset that defines groups."""
    tests = (record.evaluations[-1].test for record in condition.records if record.evaluations)
    return [*HEADLINE_METRICS, *(name for name in next(tests, {}) if name.startswith("mAP "))]


def row_filler(columns: Sequence[Column], view: ReportOptions) -> Callable[[str, str], list[Entry]]:
    """Gives the entries of a label and a kind of weights."""
    labels = {column.board: column.board.labels for column in columns}

    def fill(label: str, weights: str) -> list[Entry]:
        @functools.cache
        def measured(condition: Condition) -> dict[str, Entry]:
            names = list(dict.fromkeys(column.metric for column in columns if condition in column.conditions))
            if names == ["mAP"]:
                return {"mAP": map_entry(condition, label, weights, view)}
            return dict(zip(names, entries(condition, label, weights, view, names), strict=True))

        def entry(column: Column) -> Entry:
            if label not in labels[column.board]:
                return Entry(text=NOT_RUN)
            parts = [measured(condition)[column.metric] for condition in column.conditions]
            return parts[0] if len(parts) == 1 else average(parts)

        return list(map(entry, columns))

    return fill


def main_table(boards: Sequence[Board], view: ReportOptions) -> Table:
    """Of one board, or of several settings side by side."""
    columns = columns_of(boards, view.metrics)
    metrics = [column.metric.partition(" ")[0] if not view.metrics else column.metric for column in columns]
    rows = rows_of(labels_of(boards), row_filler(columns, view), view)
    with_threshold = any(not metric.startswith("mAP") for metric in metrics)
    sentences = [own for board in boards for own in caption(board, view, with_threshold, len(boards) > 1)]
    first = boards[0]
    return Table(
        title=f"{first.title}: {in_words(metrics)} by share of labels known" if first.by_proportion else first.title,
        columns=[column.name for column in columns],
        rows=rows,
        caption=[*dict.fromkeys(sentences), describe_marks(rows, view)],
        name=f"{in_words(metrics)} on {subject_of(boards)}",
        heads=without_common_parts([column.head for column in columns]),
        summary=summary(conditions_of(boards), view, rows, with_threshold),
    )
