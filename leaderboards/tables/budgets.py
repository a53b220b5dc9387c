"""Whether the methods of a table were tuned alike, in the sentences that its caption gives."""

from collections.abc import Iterator, Sequence

from plbench.base.console import count
from plbench.base.errors import some

from ..conditions import Board, budget_of, listed
from .model import Caution, ReportOptions

_EDGE = 0.1
"""The share of a range, at each end, that counts as its edge."""


def describe_tuning(board: Board, view: ReportOptions) -> list[str]:
    if any(record.tuning for record in board.records):
        return [_searches(board)]
    return [*_trials(board, view), *_unlike_sweeps(board)]


def _searches(board: Board) -> str:
    if all(record.folds for record in board.records):
        return f"Values chosen by {len(board.first.folds)}-fold cross-validation, and then trained on all images."
    labels_by_budget: dict[str, set[str]] = {}
    searched = {name for record in board.records for name in record.tuned if "." not in name}
    for condition in board.conditions:
        for label, by_seed in condition.trials.items():
            records = [record for trials in by_seed.values() for record in trials]
            searches = len({record.tuning.search for record in records if record.tuning})
            for record in records:
                budget = budget_of(record)
                if record.tuning and record.tuning.trials:
                    budget = f"{searches} {'search' if searches == 1 else 'searches'} of {budget}"
                elif not record.tuning:
                    values = record.recipe.values
                    budget += f", with {listed({name: values[name] for name in searched})}" if searched else ""
                labels_by_budget.setdefault(budget, set()).add(label)
    if len(labels_by_budget) > 1:
        each = sorted(f"{some(sorted(labels), 3)}: {budget}" for budget, labels in labels_by_budget.items())
        return Caution(f"Ranked together, though not tuned alike ({'; '.join(each)}).")
    if not any(record.tuning and record.tuning.trials for record in board.records):
        return "Tuned elsewhere: values from a file of winners."
    return (
        f"Tuned for each method and condition by {min(labels_by_budget)}, on partial validation labels of other seeds."
    )


def _trials(board: Board, view: ReportOptions) -> Iterator[str]:
    budgets: dict[str, set[int]] = {}
    for condition in board.conditions:
        for label, by_seed in condition.trials.items():
            budgets.setdefault(label, set()).update(map(len, by_seed.values()))
    sizes = set().union(*budgets.values())
    if max(sizes) == 1:
        return
    labels = {"clean_mAP": "clean validation labels", "mAP": "the test split (ORACLE)"}
    chosen = f"chosen for each seed on {labels.get(view.rule.criterion, 'partial validation labels')}"
    if len(sizes) == 1:
        yield f"Tuning: {max(sizes)} trials for each method, {chosen}."
    else:
        each = ", ".join(f"{label} {'/'.join(map(str, sorted(budgets[label])))}" for label in sorted(budgets))
        yield Caution(f"Tuning is UNEQUAL (trials: {each}), {chosen}.")
    tuned = [record for record in board.records if record.tuned]
    if bare := sorted({record.method.name for record in tuned if not record.method.declares_search}):
        yield f"Declared nothing of their own to tune: {', '.join(bare)}."
    if failed := sum(record.status == "failed" for record in tuned):
        yield Caution(f"{count(failed, 'trial')} failed and could not be chosen.")
    if edges := sorted(set(_winners_on_edges(board, view))):
        yield Caution(f"A winner lies on the edge of its range, so a wider one may score more: {', '.join(edges)}.")


def _unlike_sweeps(board: Board) -> list[str]:
    """Equal numbers of trials are still unequal if they tried other recipe values."""
    for condition in board.conditions if not board.each_trial else ():
        for seed in sorted(condition.seeds):
            tried: dict[str, set[str]] = {}
            for label, by_seed in sorted(condition.trials.items()):
                for trial in by_seed.get(seed, ()):
                    recipe_values = {name: value for name, value in trial.tuned_values.items() if "." not in name}
                    tried.setdefault(label, set()).add(listed(recipe_values))
            if len(set(map(frozenset, tried.values()))) > 1:
                each = "; ".join(f"{label} {some(sorted(values), 3)}" for label, values in tried.items())
                return [Caution(f"The recipe values tried are UNEQUAL (seed {seed}: {each}).")]
    return []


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
