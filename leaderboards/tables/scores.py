"""The main table, of methods against settings, proportions and metrics, and its differences from a baseline."""

from collections.abc import Sequence

from plbench.results.titles import capitalised

from ..conditions import Board, Condition, conditions_of, in_words, labels_of, subject_of, title_of
from .captions import captioned
from .differences import difference_table
from .model import ReportOptions, Table, without_common_parts
from .pivot import Column, pivot, ranked


def columns_of(boards: Sequence[Board], metrics: Sequence[str]) -> list[Column]:
    """With no `metrics`, a lone setting with no proportion has room for F1 scores, and otherwise mAP stands alone."""
    columns = []
    for board in boards:
        places = [(condition.head, [condition]) for condition in board.conditions]
        if board.by_proportion and len(places) > 1:
            places.append(((*board.conditions[0].head[:2], "Average"), board.conditions))
        has_room = len(boards) == 1 and not board.by_proportion
        for (dataset, setting, share), conditions in places:
            place = share or conditions[0].first.dataset.name
            for metric in metrics or (_headline_metrics(conditions[0]) if has_room else ["mAP"]):
                name = place if share and not metrics else f"{place} {metric}"
                columns.append(Column(name, (dataset, capitalised(setting), share, metric), board, conditions, metric))
    return columns


def _headline_metrics(condition: Condition) -> list[str]:
    """With the mAP of each group of classes, for a dataset that defines groups."""
    tests = (record.evaluations[-1].test for record in condition.records if record.evaluations)
    return ["mAP", "CF1", "OF1", *(name for name in next(tests, {}) if name.startswith("mAP "))]


def main_table(boards: Sequence[Board], view: ReportOptions) -> Table:
    """Of one board, or of several settings side by side."""
    columns, first = columns_of(boards, view.metrics), boards[0]
    metrics = view.metrics or [column.metric.partition(" ")[0] for column in columns]
    table = Table(
        title=f"{first.title}: {in_words(metrics)} by share of labels known" if first.by_proportion else first.title,
        columns=[column.name for column in columns],
        rows=ranked(pivot(labels_of(boards), columns, view), view),
        name=f"{in_words(metrics)} on {subject_of(boards)}",
        heads=without_common_parts([column.head for column in columns]),
    )
    return captioned(table, boards, view, metrics)


def baseline_table(boards: Sequence[Board], view: ReportOptions, baseline: str) -> Table:
    metric = view.main_metric
    columns = columns_of(boards, [metric])
    scores = Table(
        title=f"{boards[0].title}: {metric} minus {baseline}",
        columns=[column.name.removesuffix(f" {metric}") for column in columns],
        rows=pivot(labels_of(boards), columns, view),
        name=f"{metric} minus {title_of(conditions_of(boards), baseline)} on {subject_of(boards)}",
        heads=without_common_parts([column.head for column in columns]),
    )
    return difference_table(scores, lambda row: row.label == baseline, boards, view, [metric])
