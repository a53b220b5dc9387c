"""Arranging results for people: which settings share a table, and the order of its rows."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from plbench.results.comparability import protocol_key
from plbench.results.schema import Result

from ..conditions import Board, Condition, conditions_of
from .model import WEIGHTS_TITLES, Entry, Row, Table


def side_by_side(boards: Sequence[Board]) -> list[list[tuple[Board, Board]]]:
    """For each table, its boards and those that they were cut from. Settings that were trained alike share one."""
    panels: list[list[tuple[Board, Board]]] = []
    for board in boards:
        others = [other for other in boards if other.first.setting.name != board.first.setting.name]
        is_alone = not any(_alike(condition, board, other) for condition in board.conditions for other in others)
        for part in [board] if is_alone or board.by_proportion else map(board.only, board.conditions):
            fitting = (panel for panel in panels if not is_alone and all(_may_join(part, other) for other, _ in panel))
            if (panel := next(fitting, None)) is None:
                panels.append(panel := [])
            panel.append((part, board))
    return panels


def _alike(condition: Condition, board: Board, other: Board) -> bool:
    """Whether the other board has this condition's dataset, trained in the same way."""

    def key(record: Result) -> object:
        return record.dataset.name, record.dataset.hash, protocol_key(record)

    return board.each_trial == other.each_trial and any(key(condition.first) == key(c.first) for c in other.conditions)


def _may_join(board: Board, other: Board) -> bool:
    datasets = {condition.first.dataset.name for condition in conditions_of([board, other])}
    is_other_setting = board.first.setting.name != other.first.setting.name
    return len(datasets) == 1 and is_other_setting and _alike(board.conditions[0], board, other)


def with_a_row_a_method(table: Table, metric: str) -> Table:
    """Best first by `metric`, and with EMA weights beside the raw ones and not below them."""
    ranking = [place for place in range(len(table.columns)) if _is_ranked_by(table, place, metric)]
    by_label: dict[str, dict[str, Row]] = {}
    for row in table.rows:
        by_label.setdefault(row.label, {})[row.weights] = row
    rows = by_score([next(iter(by_weights.values())) for by_weights in by_label.values()], ranking)
    kinds = list(dict.fromkeys(row.weights for row in table.rows))
    if len(kinds) == 1:
        return dataclasses.replace(table, rows=rows)

    def entries(label: str) -> list[Entry]:
        by_weights = by_label[label]
        return [
            by_weights[kind].entries[place] if kind in by_weights else Entry(text="n/a")
            for place in range(len(table.columns))
            for kind in kinds
        ]

    return dataclasses.replace(
        table,
        rows=[dataclasses.replace(row, entries=entries(row.label)) for row in rows],
        columns=[f"{column} {kind}" for column in table.columns for kind in kinds],
        heads=[(*head, WEIGHTS_TITLES[kind]) for head in table.heads for kind in kinds],
    )


def _is_ranked_by(table: Table, place: int, metric: str) -> bool:
    """Where the headings name metrics, only this one counts. An average would count its columns twice."""
    names_metrics = any(metric in head for head in table.heads)
    return "Average" not in table.heads[place] and (metric in table.heads[place] or not names_metrics)


def by_score(rows: Sequence[Row], places: Sequence[int]) -> list[Row]:
    """By the mean distance from each column's mean, so that a gap neither helps nor hurts. Ties keep their order."""
    distances: list[list[float]] = [[] for _ in rows]
    for place in places:
        values = {at: value for at, row in enumerate(rows) if (value := _ranked_value(row.entries[place])) is not None}
        centre = statistics.fmean(values.values()) if values else 0
        for at, value in values.items():
            if len(values) > 1 or not distances[at]:
                distances[at].append(value - centre)
    merits = [statistics.fmean(of_row) if of_row else -math.inf for of_row in distances]
    return [rows[at] for at in sorted(range(len(rows)), key=lambda at: -merits[at])]


def _ranked_value(entry: Entry) -> float | None:
    return None if entry.text else entry.value
