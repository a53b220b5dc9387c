"""A study is a published grid: one recipe for each dataset, with the same seeds and tuning budget for every method."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plbench.base.errors import InputError
from plbench.base.hashing import digest
from plbench.leaderboards.conditions import Condition, arrange, conditions_of
from plbench.leaderboards.entries import Entry
from plbench.leaderboards.tables import pivot
from plbench.leaderboards.tables.model import ReportOptions
from plbench.results.comparability import training_key
from plbench.results.schema import Result

ImageSamples = Mapping[str, np.ndarray]
"""Rows' mean mAP on each bootstrap sample of the test images, by a hash of their cells.

A pack holds no predictions, so these are stored beside it for the intervals over images.
"""


class Score(NamedTuple):
    """A method's test mAP under `bdl`, or under `partial` at a proportion."""

    method: str
    proportion: float | None = None
    weights: str = "raw"


def where(proportion: float | None) -> str:
    return "under bdl" if proportion is None else f"at {proportion:.0%}"


class Study:
    def __init__(self, name: str, records: Sequence[Result], samples: ImageSamples | None = None) -> None:
        self.records, self.samples = records, dict(samples or {})
        self.conditions = conditions_of(arrange(records, ReportOptions().rule))
        self.datasets = {record.dataset.name for record in records}
        self._refuse_unlike(name)
        self._refuse_unfinished(name)

    def condition(self, proportion: float | None) -> Condition | None:
        """None also in a study of several datasets, where a setting has a condition for each."""
        wanted = ("bdl", None) if proportion is None else ("partial", proportion)
        found = [own for own in self.conditions if (own.first.setting.name, own.first.setting.proportion) == wanted]
        return found[0] if len(found) == 1 else None

    def entry(self, score: Score) -> Entry | None:
        """None unless every seed has a result."""
        condition = self.condition(score.proportion)
        entry = pivot.score([condition], score.method, ReportOptions(weights=score.weights)) if condition else None
        return entry if entry and entry.is_whole else None

    def resample(self, scores: Iterable[Score]) -> None:
        """Compute the image samples that are missing, for the rows whose predictions are at hand."""
        for score in scores:
            entry = self.entry(score)
            if entry is None or entry.resample is None or sample_key(entry, score) in self.samples:
                continue
            if all(record.scores_bytes and not record.pack for record in entry.records):
                self.samples[sample_key(entry, score)] = entry.resample().samples.astype(np.float32)

    def _refuse_unlike(self, name: str) -> None:
        places = {condition.title for condition in self.conditions}
        if len(set(map(training_key, self.records))) > len(self.datasets) or len(places) < len(self.conditions):
            raise InputError(
                f"The study {name} mixes recipes, masks or versions of a dataset. Give each its own folder."
            )
        if len({(record.tuning.trials, record.tuning.seed) for record in self.records if record.tuning}) > 1:
            raise InputError(f"The study {name} mixes values of --tune or of --tune-seed. Give each its own folder.")

    def _refuse_unfinished(self, name: str) -> None:
        seeds = {record.seed for record in self.records}
        runs = [by_seed.get(seed, []) for own in self.conditions for by_seed in own.trials.values() for seed in seeds]
        if all(runs) and max(map(len, runs)) > 1 and not any("lr" in record.tuned for record in self.records):
            # At a fixed learning rate, further trials of a method with no hyperparameters would repeat its first.
            runs = [trials for trials in runs if len(trials) > 1 or trials[0].method.declares_search]
        if not all(runs) or len(set(map(len, runs))) > 1:
            raise InputError(f"The study {name} lacks some methods' trials or seeds. Finish its grids first.")


def sample_key(entry: Entry, score: Score) -> str:
    return digest(sorted(record.id for record in entry.records), score.weights)
