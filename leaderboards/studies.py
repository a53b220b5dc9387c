"""A study is a published grid: one dataset and recipe, with as many trials for every method that has values to tune."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plbench.base.errors import InputError
from plbench.results.comparability import training_key
from plbench.results.schema import Record

from .conditions import Condition, arrange, labels_named
from .model import ReportOptions
from .tables import map_entry

LARGE_LOSS = ("ll-r", "ll-ct", "ll-cp")
_RULE = ReportOptions().rule


class Score(NamedTuple):
    """A row under `bdl`, or under `partial` at a proportion. Among several rows, validation chooses."""

    rows: str | tuple[str, ...]
    proportion: float | None = None
    weights: str = "raw"


def where(proportion: float | None) -> str:
    return "under bdl" if proportion is None else f"at {proportion:.0%}"


class Study:
    def __init__(self, name: str, records: Sequence[Record]) -> None:
        self.records = records
        self._conditions = [condition for board in arrange(records, _RULE) for condition in board.conditions]
        places = {condition.title for condition in self._conditions}
        if len(set(map(training_key, records))) > 1 or len(places) < len(self._conditions):
            raise InputError(f"The study {name} mixes datasets, recipes or masks. Give each a folder of its own.")
        seeds = {record.seed for record in records}
        runs = [by_seed.get(seed, []) for own in self._conditions for by_seed in own.trials.values() for seed in seeds]
        if not any("lr" in record.tuned for record in records):
            # At a pinned rate, further trials of a method with no values to search would repeat its first.
            runs = [trials for trials in runs if len(trials) != 1 or trials[0].method.declares_search]
        if not all(runs) or len(set(map(len, runs))) > 1:
            raise InputError(f"The study {name} lacks some methods' trials or seeds. Finish its grids first.")

    def rows(self, proportion: float | None) -> list[str]:
        condition = self._condition(proportion)
        return sorted(condition.trials) if condition else []

    def test(self, score: Score) -> Mapping[int, float]:
        """mAP by seed. Empty unless every seed has a result."""
        entry = map_entry(pooled, "", score.weights, ReportOptions()) if (pooled := self._pooled(score)) else None
        return entry.values if entry and entry.is_whole else {}

    def validation(self, score: Score) -> float:
        """The mean over seeds of what chose the trial. NaN unless every seed has a result."""
        pooled = self._pooled(score)
        picks = pooled.picks("", _RULE, score.weights) if pooled else {}
        if not pooled or picks.keys() != pooled.seeds:
            return math.nan
        return statistics.fmean(_RULE.merit(pick.evaluation) for pick in picks.values())

    def _condition(self, proportion: float | None) -> Condition | None:
        place = ("bdl", None) if proportion is None else ("partial", round(proportion, 9))
        settings = ((own.first.setting, own) for own in self._conditions)
        return next((own for setting, own in settings if (setting.name, setting.proportion) == place), None)

    def _pooled(self, score: Score) -> Condition | None:
        """The trials of all the score's rows, as one row with no label."""
        rows = (score.rows,) if isinstance(score.rows, str) else score.rows
        condition = self._condition(score.proportion)
        if condition is None:
            return None
        matches = [labels_named(condition.trials, row) for row in rows]
        if any(len(own) != 1 for own in matches):
            return None
        labels = [label for (label,) in matches]
        trials = {seed: [own for label in labels for own in condition.trials[label][seed]] for seed in condition.seeds}
        return Condition(condition.records, {"": trials})
