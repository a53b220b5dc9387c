"""Whether the methods of a table were tuned alike, in the sentences that its caption gives."""

import itertools
from collections.abc import Iterator, Sequence

from plbench.base.console import count
from plbench.base.errors import some
from plbench.results.schema import Result
from plbench.results.selection import Rule

from ..conditions import Board, Condition, budget_of, listed
from .model import Caution, ReportOptions

_EDGE = 0.1
"""The share of a range, at each end, that counts as its edge."""


def labels_chosen_on(rule: Rule) -> str:
    labels = {"clean_mAP": "clean validation labels", "mAP": "test mAP (ORACLE, so it is optimistic)"}
    return labels.get(rule.criterion, "partial validation labels")


def tuning_in_short(conditions: Sequence[Condition]) -> str:
    imported = [record.method.imported for condition in conditions for record in condition.records]
    if all(imported):
        return "tuning as stated"
    budgets = {budget for condition in conditions for row in condition.trials for budget in _budgets(condition, row)}
    if len(budgets) > 1:
        return "unequal tuning"
    budget = "no tuning" if budgets <= {"not tuned"} else f"tuned with {min(budgets)}"
    return f"{budget}, except in imported rows" if any(imported) else budget


def describe_tuning(board: Board, view: ReportOptions) -> Iterator[str]:
    labels_by_budget: dict[str, set[str]] = {}
    for condition in board.conditions:
        for label in condition.trials:
            for budget in _budgets(condition, label):
                labels_by_budget.setdefault(budget, set()).add(label)
    if len(labels_by_budget) > 1:
        each = sorted(f"{some(sorted(labels), 3)}: {budget}" for budget, labels in labels_by_budget.items())
        yield Caution(f"Ranked together, though tuning is UNEQUAL ({'; '.join(each)}).")
    if trials := [record for record in board.records if record.tuned and not record.tuning and not board.each_trial]:
        yield f"Each seed's trial was chosen on {labels_chosen_on(view.rule)}."
        if bare := sorted({record.method.name for record in trials if not record.method.declares_search}):
            yield f"Declared nothing of their own to tune: {', '.join(bare)}."
        if edges := sorted(set(_winners_on_edges(board, view))):
            yield Caution(f"A winner lies on the edge of its range, so a wider one may score more: {some(edges, 9)}.")
        yield from itertools.islice(_unlike_sweeps(board), 1)


def _budgets(condition: Condition, label: str) -> Iterator[str]:
    """For each of a row's seeds. An imported row has only its author's statement."""
    searches = len({cell.tuning.search for cell in condition.cells_of(label) if cell.tuning})
    searched = {name for cell in condition.records if cell.tuning for name in cell.tuned if "." not in name}
    for trials in (trials for trials in condition.trials[label].values() if not trials[0].method.imported):
        if (tuning := trials[0].tuning) and tuning.folds:
            yield f"{len(tuning.folds)}-fold cross-validation"
        elif tuning and tuning.trials:
            yield f"{searches} {'search' if searches == 1 else 'searches'} of {budget_of(trials[0])}"
        elif tuning or len(trials) > 1:
            yield budget_of(trials[0]) if tuning else count(len(trials), "trial")
        elif trials[0].method.declares_search or not trials[0].is_solved:  # or else it had nothing to try
            by_hand = listed({name: trials[0].recipe.values[name] for name in searched})
            yield f"not tuned, with {by_hand}" if by_hand else "not tuned"


def _unlike_sweeps(board: Board) -> Iterator[str]:
    """Equal numbers of trials are still unequal if they tried other recipe values. A solved row needs no rate."""
    for condition, seed in itertools.product(board.conditions, sorted({record.seed for record in board.records})):
        rows = sorted((label, by_seed[seed]) for label, by_seed in condition.trials.items() if seed in by_seed)
        tried = {
            label: sorted(set(map(_recipe_values, trials)))
            for label, trials in rows
            if not (trials[0].method.imported or (trials[0].is_solved and _tried_only_rates(trials[0])))
        }
        if len(set(map(tuple, tried.values()))) > 1:
            each = "; ".join(f"{label} {some(values, 3)}" for label, values in tried.items())
            yield Caution(f"The recipe values tried are UNEQUAL (seed {seed}: {each}).")


def _tried_only_rates(trial: Result) -> bool:
    return all(name == "lr" or "." in name for name in trial.tuned)


def _recipe_values(trial: Result) -> str:
    return listed({name: value for name, value in trial.tuned_values.items() if "." not in name})


def _winners_on_edges(board: Board, view: ReportOptions) -> Iterator[str]:
    for condition in board.conditions:
        for label, by_seed in condition.trials.items():
            for seed, (record, _) in condition.picks(label, view.rule, "raw").items():
                for name, value in record.tuned_values.items():
                    if end := edge(value, [trial.tuned_values[name] for trial in by_seed[seed]], record.tuned[name]):
                        yield f"{label} {name.rpartition('.')[2]} ({end})"


def edge(value: object, tried: Sequence[object], span: Sequence[float] | None) -> str | None:
    """Which end a value is at: as the first or last of a sweep's numbers, or near an end of the range drawn from."""
    numbers = {item for item in tried if isinstance(item, int | float) and not isinstance(item, bool)}
    if len(numbers) < 2 or not isinstance(value, int | float):
        return None
    low, high = min(numbers), max(numbers)
    if span:
        low, high = (
            span[0] * (span[1] / span[0]) ** at if len(span) > 2 else span[0] + (span[1] - span[0]) * at
            for at in (_EDGE, 1 - _EDGE)
        )
    return "low" if value <= low else "high" if value >= high else None
