"""Whether a pack's rows make a fair table, alone or with the rows that a leaderboard has already."""

from collections.abc import Iterator, Sequence

from plbench.base.console import count
from plbench.base.errors import some
from plbench.results.comparability import copy_key, newest_versions
from plbench.results.findings import CHECKED, REFUSED, UNCHECKED, Finding
from plbench.results.reading import unfinished_notes
from plbench.results.runs import SuiteRun
from plbench.results.schema import Result
from plbench.results.score_files import scores_name, stored_names
from plbench.suites.suite_files import built_in_suites, open_suite

from .conditions import Board, Condition, arrange, conditions_of, name_differences, seeds_in_words
from .packing import published_rule, shown_picks
from .tables.suite_runs import in_suites, records_of


def check_scores_held(records: Sequence[Result], runs: Sequence[SuiteRun]) -> Iterator[Finding]:
    """If a pack holds any scores, it must hold those of every table, ablations and sensitivity curves included."""
    if any(record.label_files for record in records):
        for record, evaluation in shown_picks(records, published_rule(runs)):
            if scores_name("test", evaluation) not in stored_names(record):
                yield Finding(REFUSED, "The pack holds scores, but not those of a number in its tables", record)
        yield Finding(UNCHECKED, "The metrics of any other epochs and trials, which another --select would show")


def check_rows(
    records: Sequence[Result], runs: Sequence[SuiteRun], published: Sequence[Result], published_runs: Sequence[SuiteRun]
) -> Iterator[Finding]:
    """`published` are the cells of the leaderboard that the pack is to join, if any."""
    rule, of_suites = published_rule(runs), set(map(id, in_suites(records, runs)))
    if published and runs and rule != (theirs := published_rule(published_runs)):
        yield Finding(REFUSED, f"Its suite selects by the rule {rule.name}, and the leaderboard by {theirs.name}")
    if rule.split == "test":
        yield Finding(REFUSED, "Its suite chooses epochs on the test split. Run it without --select oracle")
    if len(newest_versions(records)) < len(records) or len(set(map(copy_key, records))) < len(records):
        yield Finding(REFUSED, "It holds two copies or versions of a cell. Write it with `plbench pack`")
    for record in records:
        if record.status not in ("done", "declined") or unfinished_notes(record):
            yield Finding(REFUSED, "A cell failed, or its run is unfinished. Repeat its command", record)
        if record.recipe.shared and id(record) not in of_suites:
            text = f"Recipe values were set for one method alone: {some(sorted(record.recipe.shared))}"
            yield Finding(REFUSED, text, record)
    yield from _check_suites(records, runs)

    def row(record: Result) -> tuple[str, ...]:
        return record.method.name, record.dataset.name, record.setting.name

    if taken := sorted({name for name, *_ in set(map(row, records)) & set(map(row, published))}):
        yield Finding(REFUSED, f"The leaderboard has {some(taken)} already. Pack only your own rows, with --methods")
        return
    boards = arrange([*published, *records], rule)
    if published:
        yield from _check_joining(boards, published)
    submitted = set(map(id, records))
    for condition in conditions_of(boards):
        if not submitted.isdisjoint(map(id, condition.records)):
            yield from _check_seeds(condition)
            yield from _check_budgets(condition)


def _check_joining(boards: Sequence[Board], published: Sequence[Result]) -> Iterator[Finding]:
    """A pack may add a setting or a proportion, but not a second table for one that is there."""
    name_differences(boards)
    theirs = set(map(id, published))
    joined = [condition for condition in conditions_of(boards) if not theirs.isdisjoint(map(id, condition.records))]
    titles, data = {condition.title for condition in joined}, {record.dataset.hash for record in published}
    if ranked := {id(record) for condition in joined for record in condition.records} - theirs:
        yield Finding(CHECKED, f"{count(len(ranked), 'cell')} can be ranked with the leaderboard's own")
    for board in boards:
        for condition in board.conditions:
            if condition not in joined and (condition.title in titles or not ranked):
                cause = board.kept_apart if condition.first.dataset.hash in data else "Its data has another hash."
                fix = "Use the leaderboard's data and flags, or submit a new one with its own baselines"
                parts = f"{condition.title} cannot be ranked with the leaderboard.", cause, fix
                yield Finding(REFUSED, " ".join(filter(None, parts)))


def _check_seeds(condition: Condition) -> Iterator[Finding]:
    seeds = sorted(condition.seeds)
    lacking = {label: set(seeds) - set(by_seed) for label, by_seed in condition.trials.items()}
    if short := sorted(label for label in lacking if lacking[label]):
        absent = seeds_in_words(set().union(*lacking.values()))
        yield Finding(REFUSED, f"Under {condition.title}, not all rows have {absent}: see {some(short)}")
    elif seeds[-1] - seeds[0] >= len(seeds):
        yield Finding(REFUSED, f"Under {condition.title}, {seeds_in_words(seeds)} leave gaps. Run those between them")
    else:
        yield Finding(CHECKED, f"Every row has {seeds_in_words(seeds)}")
    if len(seeds) == 1:
        yield Finding(UNCHECKED, "Whether the differences are real, which one seed cannot show")


def _check_budgets(condition: Condition) -> Iterator[Finding]:
    # At a fixed learning rate or with no gradient step, further trials of a method with no hyperparameters would
    # repeat its first.
    is_rate_fixed = not any("lr" in record.tuned for record in condition.records)
    labels_by_budget: dict[str, set[str]] = {}
    for label, by_seed in condition.trials.items():
        for first, *others in by_seed.values():
            if first.method.imported:
                yield Finding(UNCHECKED, "The backbone and the tuning of imported rows, which are as stated", first)
                continue
            if tuning := first.tuning:
                budget = f"--tune {tuning.trials} --searches {tuning.searches} --tune-seed {tuning.tune_seed}"
                budget = "cross-validation" if tuning.folds else budget if tuning.trials else "a file of winners"
            elif others or first.method.declares_search or not (is_rate_fixed or first.is_solved):
                budget = f"{len(others) + 1} trials" if others else "no tuning"
            else:
                continue
            labels_by_budget.setdefault(budget, set()).add(label)
    if len(labels_by_budget) > 1:
        each = "; ".join(f"{some(sorted(labels), 3)}: {budget}" for budget, labels in labels_by_budget.items())
        yield Finding(REFUSED, f"Under {condition.title}, the tuning budgets differ ({each})")
    elif "a file of winners" in labels_by_budget:
        yield Finding(UNCHECKED, "The budget of the searches behind a file of winners")
    elif labels_by_budget:
        yield Finding(CHECKED, f"The trained rows have one budget: {min(labels_by_budget)}")


def _check_suites(records: Sequence[Result], runs: Sequence[SuiteRun]) -> Iterator[Finding]:
    """A paper's figures stand beside a suite's cells, so these must be what the suite declares, or say otherwise."""
    for run in runs:
        if not (run.built_in and run.name in built_in_suites() and (suite := open_suite(run.name).table)):
            yield Finding(REFUSED, f"The suite {run.name} is not one of plbench's")
            continue
        by_id, rows = run.results_by_id(records), {row.label: row for row in suite.all_rows}
        for placement in run.slots:
            row, cells = rows.get(placement.row), records_of([placement], by_id)
            for cell in cells:
                place = cell.dataset.name, cell.setting.name, cell.setting.proportion, cell.seed
                if place != placement.key[2:] or (row and cell.method.name not in placement.methods):
                    yield Finding(REFUSED, f"A cell stands in another's place in {run.name}", cell)
                elif run.changes:
                    yield Finding(UNCHECKED, f"The protocol of {run.name}: it departs by {'; '.join(run.changes)}")
                else:
                    declared = {"backbone": cell.fixed_recipe_changes.get("backbone")}
                    declared |= suite.set | (row.set if row else {})
                    changes = cell.fixed_recipe_changes.items()
                    is_declared = cell.recipe.name == ((row and row.recipe) or suite.recipe) and all(
                        declared.get(name) == value for name, value in changes
                    )
                    text = f"The recipe {'is' if is_declared else 'is not'} the one that {run.name} declares"
                    yield Finding(CHECKED if is_declared else REFUSED, text, cell)
