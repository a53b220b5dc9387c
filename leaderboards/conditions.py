"""Sorting records into conditions, within which methods may be ranked, and conditions into boards."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from plbench.base.console import count
from plbench.base.errors import some
from plbench.base.hashing import digest
from plbench.results.comparability import (
    comparable_groups,
    copy_key,
    grouped,
    newest_version,
    protocol_key,
    setting_key,
    version_of,
    with_imported,
)
from plbench.results.frame import choose_trial
from plbench.results.schema import Evaluation, Result
from plbench.results.selection import Rule
from plbench.results.titles import backbone_title, dataset_title, retitled, setting_title, tell_titles_apart

Facets = Sequence[Mapping[str, str]]
"""What a table's cells were made with, in words and by name. The most basic things come first."""


class Pick(NamedTuple):
    record: Result
    evaluation: Evaluation


@dataclass(eq=False)
class Condition:
    """One dataset, setting and proportion, with the same masks, backbone weights and recipe."""

    records: list[Result]
    trials: dict[str, dict[int, list[Result]]] = field(default_factory=dict)
    """By row label and seed."""
    seeds_left_out: Sequence[int] = ()
    contenders: dict[str, int] = field(default_factory=dict)
    """By label: how many methods a suite's row is the best of."""

    @property
    def first(self) -> Result:
        return self.records[0]

    @property
    def title(self) -> str:
        return f"{self.first.dataset.name}, {self.first.setting.name} {self.head[2]}".rstrip()

    @property
    def head(self) -> tuple[str, str, str]:
        """Its dataset, setting and proportion, for people."""
        setting = self.first.setting
        share = "" if setting.proportion is None else f"{100 * setting.proportion:g}%"
        return dataset_title(self.first.dataset), setting_title(setting.name), share

    @property
    def name(self) -> str:
        dataset, setting, share = self.head
        return f"{dataset}, {setting} labels" + (f" at {share}" if share else "")

    @property
    def seeds(self) -> set[int]:
        return {seed for by_seed in self.trials.values() for seed in by_seed}

    @property
    def known_share(self) -> float:
        """Of the training labels, as a mean over seeds."""
        return statistics.fmean({record.seed: record.mask.known_share for record in self.records}.values())

    def cells_of(self, label: str) -> list[Result]:
        return [record for trials in self.trials.get(label, {}).values() for record in trials]

    def keep_seeds(self, seeds: set[int]) -> None:
        self.seeds_left_out = sorted(self.seeds - seeds)
        self.records = [record for record in self.records if record.seed in seeds]
        for label, by_seed in self.trials.items():
            self.trials[label] = {seed: trials for seed, trials in by_seed.items() if seed in seeds}

    def lacking(self, label: str, scored_seeds: int) -> str:
        """Such as "2 of 3 seeds". Empty for a row that is whole."""
        if scored_seeds < len(self.seeds):
            return f"{scored_seeds} of {len(self.seeds)} seeds"
        done = {(record.method.name, record.seed) for record in self.cells_of(label) if record.status == "done"}
        finished, methods = min(Counter(seed for _, seed in done).values()), self.contenders.get(label, 0)
        return f"{finished} of {methods} methods" if finished < methods else ""

    def picks(self, label: str, rule: Rule, weights: str) -> dict[int, Pick]:
        """For each seed, the trial and the epoch that the rule picks."""
        rule = rule_among_methods(self.cells_of(label), rule) if self.contenders.get(label, 1) > 1 else rule
        chosen = {seed: choose_trial(trials, rule, weights) for seed, trials in self.trials.get(label, {}).items()}
        return {seed: Pick(*pick) for seed, pick in sorted(chosen.items()) if pick}


@dataclass(eq=False)
class Board:
    """The conditions of one table: a dataset's proportions, or the datasets of a setting that has no proportion."""

    conditions: list[Condition]
    each_trial: bool = False
    suffix: str = ""
    """What tells its title from an equal one."""
    kept_apart: str = ""
    """A sentence on why it is not ranked with the other boards of its setting."""

    @property
    def first(self) -> Result:
        return self.conditions[0].first

    @property
    def records(self) -> list[Result]:
        return [record for condition in self.conditions for record in condition.records]

    @property
    def by_proportion(self) -> bool:
        return self.first.setting.proportion is not None

    @property
    def labels(self) -> list[str]:
        return sorted({label for condition in self.conditions for label in condition.trials})

    @property
    def title(self) -> str:
        datasets = dict.fromkeys(condition.first.dataset.name for condition in self.conditions)
        return f"{', '.join(datasets)}, {self.first.setting.name}"

    @property
    def by_dataset(self) -> list[list[Condition]]:
        return [self.conditions] if self.by_proportion else [[condition] for condition in self.conditions]

    def only(self, *conditions: Condition) -> "Board":
        return replace(self, conditions=list(conditions))


def rule_among_methods(cells: Iterable[Result], rule: Rule) -> Rule:
    """With no validation images, the best of several methods can only be chosen on the test split."""
    return rule if all(cell.has_validation for cell in cells) else replace(rule, split="test", criterion="mAP")


def conditions_of(boards: Iterable[Board]) -> list[Condition]:
    return [condition for board in boards for condition in board.conditions]


def labels_of(boards: Iterable[Board]) -> list[str]:
    return sorted({label for board in boards for label in board.labels})


def divided(boards: Iterable[Board], key: Callable[[Result], str]) -> list[list[Board]]:
    """A board for each condition, in groups of those with one key."""
    groups: dict[str, list[Board]] = {}
    for board in boards:
        for condition in board.conditions:
            groups.setdefault(key(condition.first), []).append(board.only(condition))
    return list(groups.values())


def title_of(conditions: Iterable[Condition], label: str) -> str:
    method = next(record.method for condition in conditions for record in condition.cells_of(label))
    return retitled(label, method) + (" (imported)" if method.imported else "")


def in_words(names: Iterable[str]) -> str:
    """Each once: "a, b and c"."""
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def subject_of(boards: Sequence[Board]) -> str:
    """Such as "COCO 2014, block-diagonal and partial labels"."""
    conditions = conditions_of(boards)
    if len(conditions) == 1:
        return conditions[0].name
    datasets, settings, _ = zip(*(condition.head for condition in conditions), strict=True)
    return f"{in_words(datasets)}, {in_words(settings)} labels"


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(values.items()))


def seeds_in_words(seeds: Iterable[int]) -> str:
    each = sorted(set(seeds))
    return f"{'seeds' if len(each) > 1 else 'seed'} {some(each, 10)}"


def arrange(records: Iterable[Result], rule: Rule, each_trial: bool = False) -> list[Board]:
    """Trials share a row, unless `each_trial` or the rule has nothing to choose among them by."""
    by_protocol: dict[Any, list[Board]] = {}
    for place, group in enumerate(_in_order(records)):
        first = group[0]
        conditions = [Condition(members) for members in grouped(group, lambda record: record.setting.proportion)]
        conditions.sort(key=lambda condition: condition.first.setting.proportion or 0)
        key = place if first.setting.proportion is not None else (setting_key(first), protocol_key(first))
        # A dataset's name heads its columns, so two versions of one dataset cannot share a table.
        for board in by_protocol.setdefault(key, []):
            if all(condition.first.dataset.name != first.dataset.name for condition in board.conditions):
                board.conditions += conditions
                break
        else:
            by_protocol[key].append(Board(conditions))
    boards = [board for alike in by_protocol.values() for board in alike]
    records = [record for board in boards for record in board.records]
    tell_titles_apart(records)
    newest = {group[0].method.name: newest_version(group) for group in grouped(records, lambda r: r.method.name)}
    for board in boards:
        board.each_trial = each_trial or not (rule.split == "test" or board.first.has_validation or board.first.tuning)
        _fill_rows(board, newest)
    return boards


def _in_order(records: Iterable[Result]) -> list[list[Result]]:
    """The groups of records that may be ranked together, each cell once, by setting, dataset and age."""
    by_age = sorted(records, key=lambda record: (record.status == "done", record.written))
    cells = {copy_key(record): record for record in by_age}.values()
    groups = comparable_groups(record for record in cells if not record.method.imported)
    groups.sort(key=lambda group: (group[0].setting.name, group[0].dataset.name, min(r.written for r in group)))
    for hand_set in [group for group in groups if not (group[0].tuning or group[0].tuned)]:
        if tuned := next((group for group in groups if group[0].tuning and _may_join(hand_set, group)), None):
            tuned += hand_set
            groups = [group for group in groups if group is not hand_set]
    return with_imported(groups, [record for record in cells if record.method.imported])


def _may_join(hand_set: Sequence[Result], tuned: Sequence[Result]) -> bool:
    """Whether other methods, with values set by hand, differ from tuned ones in nothing but what was tuned."""
    if {record.method.name for record in hand_set} & {record.method.name for record in tuned}:
        return False
    as_tuned = {"tuned": tuned[0].tuned, "tuning": tuned[0].tuning}
    return len(comparable_groups(r if r.tuning else r.model_copy(update=as_tuned) for r in (*tuned, *hand_set))) == 1


def budget_of(record: Result) -> str:
    if not record.tuning:
        return "not tuned"
    return count(record.tuning.trials, "trial") if record.tuning.trials else "values from a file of winners"


def _fill_rows(board: Board, newest: Mapping[str, Any]) -> None:
    def label(record: Result) -> str:
        values = record.fixed_options
        is_newest = version_of(record) == newest[record.method.name]
        if not is_newest and record.method.imported:  # a method of that name was trained here too
            values["program"] = "other"
        elif not is_newest:  # it has run since, under other conditions
            values["older version"] = digest(version_of(record))[:6]
        if board.each_trial:
            values |= {name.rpartition(".")[2]: value for name, value in record.tuned_values.items()}
        return record.method.name + (f" ({listed(values)})" if values else "")

    # One method, tuned in two ways, is two rows.
    labelled = [(label(record), record, condition) for condition in board.conditions for record in condition.records]
    searched: dict[str, set[frozenset[str]]] = {}
    budgets: dict[tuple[str, int, Condition], set[str]] = {}
    for name, record, condition in labelled:
        searched.setdefault(name, set()).add(frozenset(record.tuned))
        budgets.setdefault((name, record.seed, condition), set()).add(budget_of(record))
    # Of two budgets for one seed, that of most cells keeps the plain name.
    usual = Counter(map(budget_of, board.records))
    plain = {name: max(sorted(both), key=usual.__getitem__) for (name, *_), both in budgets.items() if len(both) > 1}
    for name, record, condition in labelled:
        tuned = ", ".join(sorted(key.rpartition(".")[2] for key in record.tuned))
        suffix = f" (tuned: {tuned})" if tuned and len(searched[name]) > 1 else ""
        if plain.get(name, budget_of(record)) != budget_of(record):
            suffix += f" ({budget_of(record)})"
        condition.trials.setdefault(name + suffix, {}).setdefault(record.seed, []).append(record)


def telling(facets: Facets, others: Iterable[Facets]) -> list[str]:
    """What the others contradict. The most basic difference from each stands for those that follow from it."""
    named = []
    for other in others:
        levels = zip(facets, other, strict=True)
        differing = ([text for name, text in ours.items() if theirs.get(name, text) != text] for ours, theirs in levels)
        named += next(filter(None, differing), [])
    return list(dict.fromkeys(named))


def name_differences(boards: Sequence[Board]) -> None:
    """Give each board its `suffix` and its `kept_apart`."""
    facets = {board: _facets(board) for board in boards}
    for board in boards:
        of_setting = [other for other in boards if other.first.setting.name == board.first.setting.name]
        if named := telling(facets[board], (facets[other] for other in of_setting if other.title == board.title)):
            board.suffix = f" [{', '.join(named)}]"
        if named := telling(facets[board], map(facets.__getitem__, of_setting)):
            board.kept_apart = f"Not ranked with the other tables of this setting; this one has {', '.join(named)}."


def _facets(board: Board) -> Facets:
    first, masks = board.first, {}
    recipe, setting, weights = first.recipe, first.setting, first.backbone.weights_hash
    values = recipe.shared_values | {f"{setting.name}.{name}": value for name, value in setting.options.items()}
    training = {name: f"{name} tuned" if name in first.tuned else f"{name}={value}" for name, value in values.items()}
    training["weights"] = "no pretrained weights" if weights == "none" else f"weights {weights[:8]}"
    training["revision"] = f"training code revision {first.training_revision}"
    training["tuning"] = "--tune" if first.tuning else "no --tune"
    hashes = {"recipe version": recipe.source or "built in", "setting code": setting.source or "built in"}
    for conditions in board.by_dataset:
        data, blocks = conditions[0].first.dataset, conditions[0].first.mask.blocks
        hashes |= {f"{data.name} data": data.hash, "blocks": blocks or "", "class groups": data.groups or ""}
        drawn = {record.mask.hash for condition in conditions for record in condition.records}
        masks[data.name] = f"masks {digest(sorted(drawn))[:8]}"
    training |= {name: f"{name} {value[:8]}" for name, value in hashes.items() if value}
    return [{"recipe": f"recipe {recipe.name}"}, {"backbone": backbone_title(first.backbone.name)}, training, masks]
