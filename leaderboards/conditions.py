"""Sorting records into conditions, within which methods may be ranked, and conditions into boards."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plbench.base.hashing import digest
from plbench.base.names import normalise
from plbench.results.comparability import comparable_groups, newest_version, protocol_key, setting_key, version_of
from plbench.results.frame import choose_trial
from plbench.results.schema import Evaluation, MethodInfo, Result
from plbench.results.selection import Rule
from plbench.results.titles import dataset_title, retitled, setting_title, tell_titles_apart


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

    @property
    def first(self) -> Result:
        return self.records[0]

    @property
    def title(self) -> str:
        setting = self.first.setting
        share = "" if setting.proportion is None else f" {100 * setting.proportion:g}%"
        return f"{self.first.dataset.name}, {setting.name}{share}"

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

    def picks(self, label: str, rule: Rule, weights: str) -> dict[int, Pick]:
        """For each seed, the trial and the epoch that the rule picks."""
        chosen = {seed: choose_trial(trials, rule, weights) for seed, trials in self.trials.get(label, {}).items()}
        return {seed: Pick(*chosen_one) for seed, chosen_one in sorted(chosen.items()) if chosen_one}


@dataclass(eq=False)
class Board:
    """The conditions of one table: a dataset's proportions, or the datasets of a setting that has no proportion."""

    conditions: list[Condition]
    each_trial: bool = False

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

    def heading(self, condition: Condition) -> str:
        first = condition.first
        return f"{100 * first.setting.proportion:g}%" if first.setting.proportion else first.dataset.name


def conditions_of(boards: Iterable[Board]) -> list[Condition]:
    return [condition for board in boards for condition in board.conditions]


def labels_of(boards: Iterable[Board]) -> list[str]:
    return sorted({label for board in boards for label in board.labels})


def method_of(conditions: Iterable[Condition], label: str) -> MethodInfo:
    rows = (condition.trials.get(label, {}) for condition in conditions)
    return next(record.method for by_seed in rows for trials in by_seed.values() for record in trials)


def title_of(conditions: Iterable[Condition], label: str) -> str:
    return retitled(label, method_of(conditions, label))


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


def labels_named(labels: Collection[str], name: str) -> list[str]:
    """The label that equals the name, or else those of its method with options, such as `sst (width=64)`."""
    name = normalise(name)
    exact = [label for label in labels if normalise(label) == name]
    return exact or [label for label in labels if label.startswith(f"{name} (")]


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(values.items()))


def arrange(records: Iterable[Result], rule: Rule, each_trial: bool = False) -> list[Board]:
    """Trials share a row, unless `each_trial` or the rule has nothing to choose among them by."""
    boards: dict[Any, list[Board]] = {}
    for place, group in enumerate(_in_order(records)):
        first = group[0]
        by_proportion: dict[float, list[Result]] = {}
        for record in group:
            by_proportion.setdefault(record.setting.proportion or 0, []).append(record)
        own = [Condition(members) for _, members in sorted(by_proportion.items())]
        key = place if first.setting.proportion is not None else (setting_key(first), protocol_key(first))
        candidates = boards.setdefault(key, [])
        # A dataset's name heads its columns, so two versions of one dataset cannot share a table.
        name = first.dataset.name
        free = [board for board in candidates if all(item.first.dataset.name != name for item in board.conditions)]
        if free:
            free[0].conditions += own
        else:
            candidates.append(Board(own))
    result = [board for candidates in boards.values() for board in candidates]
    by_method: dict[str, list[Result]] = {}
    for record in (record for board in result for record in board.records):
        by_method.setdefault(record.method.name, []).append(record)
    tell_titles_apart([record for own in by_method.values() for record in own])
    newest = {name: newest_version(own) for name, own in by_method.items()}
    for board in result:
        board.each_trial = each_trial or not (rule.split == "test" or board.first.has_validation or board.first.tuning)
        _fill_rows(board, newest)
    return result


def _in_order(records: Iterable[Result]) -> list[list[Result]]:
    """The groups of comparable records, each cell once, by setting, dataset and age."""
    newest = {item.id: item for item in sorted(records, key=lambda item: (item.status == "done", item.written))}
    return sorted(
        comparable_groups(sorted(newest.values(), key=lambda item: item.id)),
        key=lambda group: (group[0].setting.name, group[0].dataset.name, min(item.written for item in group)),
    )


def _fill_rows(board: Board, newest: Mapping[str, Any]) -> None:
    def label(record: Result) -> str:
        values = record.fixed_options
        if version_of(record) != newest[record.method.name]:  # it has run since, under other conditions
            values["older version"] = digest(version_of(record))[:6]
        if board.each_trial:
            values |= {name.rpartition(".")[2]: value for name, value in record.tuned_values.items()}
        return record.method.name + (f" ({listed(values)})" if values else "")

    searches: dict[str, set[tuple[str, ...]]] = {}
    for record in board.records:
        searches.setdefault(label(record), set()).add(tuple(sorted(record.tuned)))
    for condition in board.conditions:
        for record in condition.records:
            name = label(record)
            if len(searches[name]) > 1 and record.tuned:  # one method, tuned in two ways, is two rows
                name += f" (tuned: {', '.join(sorted(key.rpartition('.')[2] for key in record.tuned))})"
            condition.trials.setdefault(name, {}).setdefault(record.seed, []).append(record)
