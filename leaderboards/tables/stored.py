"""What takes a row's stored test scores: its bootstrap samples, and its scores under each reading of the blanks."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from plbench.base.errors import InputError
from plbench.base.labels import Labels, Rows
from plbench.results.metrics import evaluate
from plbench.results.readings import ABSENT, KNOWN, Reading, read_blanks, stored_sample
from plbench.results.rescoring import cut_at
from plbench.results.schema import Result
from plbench.results.score_files import stored_classes, stored_groups, stored_labels, stored_split

from ..conditions import Pick
from ..entries import Entry
from ..statistics.bootstrap import Resampled, resampled_decisions, resampled_map
from .model import ReportOptions

_SEEDS_FOR_BLANKS = 3
"""The noise of the blanks is measured on so many seeds. That saves time, and can only overstate it."""


class StoredScores:
    """Of one built-in metric, for each seed's pick."""

    def __init__(self, picks: Mapping[int, Pick], metric: str, view: ReportOptions) -> None:
        self.picks, self.metric, self.view = picks, metric, view
        self.record = next(iter(picks.values())).record

    @functools.cached_property
    def _classes(self) -> Sequence[int]:
        """Those of the group that the metric names, if it names one."""
        return stored_classes(self.record)[1][self.metric.removeprefix("mAP ")] if " " in self.metric else ()

    def _read(self, pick: Pick, blanks: str, rows: Rows | None) -> tuple[np.ndarray, Labels, float | np.ndarray]:
        """Scores, labels and the threshold."""
        scores, labels = stored_split(*pick, "test")
        cut = None if self.metric.startswith("mAP") else cut_at(*pick, self.view.rule, self.view.threshold)
        if rows is not None:
            scores, labels = scores[rows], read_blanks(np.asarray(labels)[rows], blanks)
        return scores, labels, 0.0 if cut is None else cut

    def resampled(self, blanks: str = KNOWN, rows: Rows | None = None, share: float = 1) -> Resampled:
        by_seed, is_for_blanks = [], rows is not None and self.view.interval == "seeds"
        for pick in list(self.picks.values())[: _SEEDS_FOR_BLANKS if is_for_blanks else None]:
            scores, labels, cut = self._read(pick, blanks, rows)
            groups = np.unique(_test_groups(self.record)[... if rows is None else rows], return_inverse=True)[1]
            if self.metric.startswith("mAP"):
                by_seed.append(resampled_map(scores, labels, groups, self._classes))
            else:
                by_seed.append(resampled_decisions(scores, labels, groups, cut, self.metric))
        return Resampled(np.mean(by_seed, axis=0), len(groups) ** 2 / np.square(np.bincount(groups)).sum(), share)

    def readings(self, entry: Entry) -> dict[Reading, Entry]:
        """Empty if the blanks have no scores: in a pack, with sparse labels, or once the files have been deleted."""
        try:
            labels, groups = stored_labels(self.record, "test/labels"), _test_groups(self.record)
            if not isinstance(labels, np.ndarray):
                return {}
            found, sample = self._on(entry, labels, np.arange(len(labels))), stored_sample(self.record, labels)
            return found | (self._on(entry, labels, sample) if found and len(set(groups[sample])) > 1 else {})
        except InputError:
            return {}

    def _on(self, entry: Entry, labels: np.ndarray, rows: Rows) -> dict[Reading, Entry]:
        """Both readings of some rows, or none if the metric is not defined there."""
        found, share = {}, 1 - labels[rows].all(axis=1).sum() / len(labels)
        group = {self.metric.removeprefix("mAP "): self._classes} if self._classes else None
        for reading in (Reading(name, len(rows) if len(rows) < len(labels) else 0) for name in (KNOWN, ABSENT)):
            values = entry.values
            if reading != Reading(KNOWN):
                read = ((seed, self._read(pick, reading.name, rows)) for seed, pick in self.picks.items())
                values = {seed: evaluate(*arrays, group)[self.metric] for seed, arrays in read}
            if any(map(math.isnan, values.values())):
                return {}
            resample = functools.cache(functools.partial(self.resampled, reading.name, rows, share))
            found[reading] = Entry(values, entry.text, entry.records, entry.searches, resample=resample)
        return found


def _test_groups(record: Result) -> np.ndarray:
    """The group of each test image."""
    name, stored = record.dataset.name, stored_groups(record)
    if stored is None and any(map(record.dataset.options.get, ("group", "group_pattern"))):
        raise InputError(
            f"The test images of {name} are in groups, which an earlier plbench did not store with these results. "
            "Repeat their command, which stores the groups and trains nothing again."
        )
    groups = np.arange(record.dataset.test_images) if stored is None else stored
    if not np.ptp(groups):
        raise InputError(f"The test images of {name} are all one group, and cannot be resampled. Use --interval seeds.")
    return groups
