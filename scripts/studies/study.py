"""A study is a published grid: one dataset, with the same seeds and tuning budget for every method in a table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plbench.base.errors import InputError
from plbench.base.hashing import digest
from plbench.leaderboards.admission import check_rows
from plbench.leaderboards.conditions import arrange, conditions_of
from plbench.leaderboards.entries import Entry
from plbench.leaderboards.statistics.bootstrap import Resampled
from plbench.leaderboards.tables import pivot
from plbench.leaderboards.tables.model import ReportOptions
from plbench.results.findings import REFUSED, sentences
from plbench.results.schema import Result

ImageSamples = Mapping[str, np.ndarray]
"""Rows' mean mAP on each bootstrap sample of the test images, by a hash of their cells.

A pack holds no predictions, so these are stored beside it for the intervals over images.
"""
BDL, SINGLE_POSITIVE, PARTIAL, FULL = SETTINGS = "bdl", "single-positive", "partial 0.1", "full"
"""By their titles."""


class Score(NamedTuple):
    """A method's test score under a setting."""

    method: str
    setting: str = BDL
    metric: str = "mAP"


class Study:
    def __init__(self, name: str, records: Sequence[Result], samples: ImageSamples | None = None) -> None:
        self.records, self.samples = records, dict(samples or {})
        self.conditions = conditions_of(arrange(records, ReportOptions().rule))
        if refusals := sentences(list(check_rows(records, (), (), ())), REFUSED) if records else ["It is unfinished."]:
            raise InputError(f"The study {name} may not be published. {refusals[0]}")

    def entry(self, score: Score) -> Entry | None:
        """None unless it has one such row, with every seed. Its image samples are the stored ones, if there are any."""
        rows = [
            (condition, label)
            for condition in self.conditions
            for label in condition.trials
            if (without_head(label), condition.first.setting.title) == score[:2]
        ]
        if len(rows) != 1:
            return None
        ((condition, label),) = rows
        if not (entry := pivot.score([condition], label, ReportOptions(metrics=(score.metric,)))).is_whole:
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


def without_head(method: str) -> str:
    """The text prior has a study of its own, where `an` stands for `text-prior+an`."""
    return method.removeprefix("text-prior+")


def _sample_key(entry: Entry, score: Score) -> str:
    return digest(sorted(record.id for record in entry.records), score.metric)
