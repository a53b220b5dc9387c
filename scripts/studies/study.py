"""A study is a published grid: one recipe for each dataset, with the same seeds and tuning budget for every method."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plbench.base.console import format_setting
from plbench.base.errors import InputError
from plbench.base.hashing import digest
from plbench.leaderboards.conditions import Condition, arrange, conditions_of
from plbench.leaderboards.entries import Entry
from plbench.leaderboards.statistics.bootstrap import Resampled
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
        title = format_setting("bdl" if proportion is None else "partial", proportion)
        found = [condition for condition in self.conditions if condition.first.setting.title == title]
        return found[0] if len(found) == 1 else None

    def entry(self, score: Score) -> Entry | None:
        """None unless every seed has a result. Its image samples are the stored ones, if there are any."""
        condition = self.condition(score.proportion)
        entry = pivot.score([condition], score.method, ReportOptions(weights=score.weights)) if condition else None
        if not (entry and entry.is_whole):
            return None
        if (samples := self.samples.get(_sample_key(entry, score))) is not None:
            return replace(entry, resample=lambda: Resampled(samples, entry.records[0].dataset.test_images))
        has_predictions = all(record.scores_bytes and not record.pack for record in entry.records)
        return entry if has_predictions else replace(entry, resample=None)

    def resample(self, scores: Iterable[Score]) -> None:
        """Compute the image samples that are missing, for the rows whose predictions are at hand."""
        for score in scores:
            if (entry := self.entry(score)) and entry.resample:
                self.samples[_sample_key(entry, score)] = entry.resample().samples.astype(np.float32)

    def _refuse_unlike(self, name: str) -> None:
        places = {condition.title for condition in self.conditions}
        if len(set(map(training_key, self.records))) > len(self.datasets) or len(places) < len(self.conditions):
            raise InputError(
                f"The study {name} mixes recipes, masks or versions of a dataset. Give each its own folder."
            )
        tunings = [record.tuning for record in self.records if record.tuning]
        if len({(tuning.trials, tuning.searches, tuning.tune_seed) for tuning in tunings}) > 1:
            raise InputError(f"The study {name} mixes --tune, --searches or --tune-seed. Give each its own folder.")

    def _refuse_unfinished(self, name: str) -> None:
        seeds = {record.seed for record in self.records}
        rows = [by_seed for condition in self.conditions for by_seed in condition.trials.values()]
        runs = [by_seed.get(seed, []) for by_seed in rows for seed in seeds]
        if all(runs) and max(map(len, runs)) > 1 and not any("lr" in record.tuned for record in self.records):
            # At a fixed learning rate, further trials of a method with no hyperparameters would repeat its first.
            runs = [trials for trials in runs if len(trials) > 1 or trials[0].method.declares_search]
        if not all(runs) or len(set(map(len, runs))) > 1:
            raise InputError(f"The study {name} lacks some methods' trials or seeds. Finish its grids first.")


def _sample_key(entry: Entry, score: Score) -> str:
    return digest(sorted(record.id for record in entry.records), score.weights)
