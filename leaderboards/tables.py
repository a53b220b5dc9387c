"""The leaderboard's tables, in the two papers' shapes."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from plbench.results.rescoring import metrics_at
from plbench.results.schema import Record
from plbench.results.selection import WEIGHTS

from .captions import caption
from .conditions import Board, Condition, Pick
from .intervals import CONFIDENCE, over_seeds
from .model import Entry, ReportOptions, Row, Table

HEADLINE_METRICS = ("mAP", "CF1", "OF1")
ALL_METRICS = ("mAP", "OP", "OR", "OF1", "CP", "CR", "CF1")


def entries(
    condition: Condition,
    label: str,
    weights: str,
    view: ReportOptions,
    names: Sequence[str],
    measure: Callable[[Pick], Mapping[str, float | None]] | None = None,
) -> list[Entry]:
    """One row's entry for each of `names`. By default these are test metrics."""
    picks = condition.picks(label, view.rule, weights)
    measured = {
        seed: measure(pick) if measure else metrics_at(pick.record, pick.evaluation, view.rule, view.threshold)
        for seed, pick in picks.items()
    }
    own: list[Record] = [record for trials in condition.trials.get(label, {}).values() for record in trials]
    statuses, seeds = {record.status for record in own}, len(condition.seeds)
    absence = next((status for status in ("failed", "declined") if status in statuses), "n/a" if own else "missing")
    result = []
    for name in names:
        values = {seed: value for seed, found in measured.items() if (value := found.get(name)) is not None}
        text = absence if not values else "" if len(values) == seeds else f"{len(values)} of {seeds} seeds"
        result.append(Entry(values, text, [picks[seed].record for seed in values] if values else own))
    return result


def map_entry(condition: Condition, label: str, weights: str, view: ReportOptions) -> Entry:
    """mAP needs no threshold, and so no stored scores."""
    return entries(condition, label, weights, view, ["mAP"], lambda pick: pick.evaluation.test)[0]


def average(across: Sequence[Entry]) -> Entry:
    """Each seed's average. No average is given across a gap."""
    if not all(entry.is_whole and entry.values.keys() == across[0].values.keys() for entry in across):
        return Entry(text="incomplete")
    values = {seed: statistics.fmean(entry.values[seed] for entry in across) for seed in across[0].values}
    return Entry(values, records=[record for entry in across for record in entry.records])


def rows_of(labels: Iterable[str], fill: Callable[[str, str], list[Entry]]) -> list[Row]:
    """A row for each label, then one for each that has EMA weights. The two kinds are ranked apart."""
    rows = []
    for weights in WEIGHTS:
        section = [Row(label, weights, fill(label, weights)) for label in labels]
        section = [row for row in section if weights == "raw" or any(entry.values for entry in row.entries)]
        for column in zip(*(row.entries for row in section), strict=True):
            rank(column)
        rows += section
    return rows


def rank(column: Sequence[Entry]) -> None:
    """Entries that print alike share a rank. One that lacks a seed is not ranked."""
    ranked = [entry for entry in column if entry.is_whole]
    if len(ranked) < 2:
        return
    shown = sorted({round(entry.mean, 2) for entry in ranked}, reverse=True)
    best = max(ranked, key=lambda entry: entry.mean)
    for entry in ranked:
        entry.rank = shown.index(round(entry.mean, 2)) + 1
        difference = over_seeds(entry.values, best.values, len(ranked) - 1)
        entry.ties_with_best = entry is not best and difference is not None and not difference.is_real


def describe_marks(board: Board) -> str:
    marks = "Best in bold, second underlined; raw and EMA weights are ranked apart."
    if all(len(condition.seeds) == 1 for condition in board.conditions):
        return f"{marks} One seed cannot say which differences are real."
    test = f"paired t over seeds, {CONFIDENCE:.0%}, Bonferroni in each column"
    return f"{marks} † cannot be told apart from the best ({test})."


def main_table(board: Board, view: ReportOptions) -> Table:
    """Methods against proportions with their average, or methods against datasets × mAP, CF1 and OF1."""
    if board.by_proportion:

        def fill(label: str, weights: str) -> list[Entry]:
            across = [map_entry(condition, label, weights, view) for condition in board.conditions]
            return [*across, average(across)] if len(across) > 1 else across

        columns = [*map(board.heading, board.conditions), *["Average"] * (len(board.conditions) > 1)]
        title, spans = f"{board.title}: mAP by share of labels known", []
    else:
        metrics = {condition: [*HEADLINE_METRICS, *_group_metrics(condition)] for condition in board.conditions}

        def fill(label: str, weights: str) -> list[Entry]:
            return [entry for own, names in metrics.items() for entry in entries(own, label, weights, view, names)]

        columns = [f"{board.heading(condition)} {name}" for condition, names in metrics.items() for name in names]
        title, spans = board.title, [board.heading(condition) for condition, names in metrics.items() for _ in names]
    sentences = [*caption(board, view, with_threshold=not board.by_proportion), describe_marks(board)]
    return Table(title, columns, rows_of(board.labels, fill), sentences, spans=spans)


def _group_metrics(condition: Condition) -> list[str]:
    """mAP of each group of classes, for a dataset that defines groups."""
    tests = (record.evaluations[0].test for record in condition.records if record.evaluations)
    return [name for name in next(tests, {}) if name.startswith("mAP ")]
