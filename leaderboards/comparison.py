"""`Comparison`: the scores that may be ranked together, and the differences that every table and verdict shows."""

import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from .statistics.bootstrap import RESAMPLES
from .statistics.intervals import (
    CONFIDENCE,
    EQUIVALENT,
    MOST_SEEDS,
    Difference,
    Sample,
    against_baseline,
    against_best,
)
from .tables.model import Entry, Row

INTERVALS = {"seeds": "seeds", "images": "test images", "both": "seeds and test images"}
"""What each is over."""
_COVERED = {
    "seeds": "other seeds (masks, initial weights and batches) on these test images",
    "images": f"other test images for these trained models (a paired bootstrap, {RESAMPLES} samples)",
    "both": f"other seeds and other test images (a paired bootstrap, {RESAMPLES} samples)",
}


def shared_seeds(seeds_by_row: Sequence[set[int]]) -> set[int]:
    """The seeds to compare some rows on.

    A seed that only some have would leave the others unranked, so it is left out. But a row with under half the usual
    number is unfinished and has no say, and where that would leave under half of them, or a row with none,
    all seeds stay.
    """
    enough = statistics.median_low(map(len, seeds_by_row)) / 2
    common = set.intersection(*(seeds for seeds in seeds_by_row if len(seeds) >= enough))
    is_fair = len(common) >= enough and all(common & seeds for seeds in seeds_by_row)
    return common if is_fair else set.union(*seeds_by_row)


class Comparison:
    """One score of several methods, by label. Those that lack a seed are neither ranked nor compared."""

    def __init__(self, entries: Mapping[str, Entry], interval: str | None = None) -> None:
        self.entries, self.interval = entries, interval or "seeds"
        self.seeds = sorted({seed for entry in entries.values() if entry.is_whole for seed in entry.values})
        whole = [label for label, entry in entries.items() if entry.is_whole and len(entry.values) == len(self.seeds)]
        self.ranked = sorted(whole, key=lambda label: (-entries[label].mean, label))
        """Best first."""

    def against(self, baseline: str, comparisons: int | None = None) -> dict[str, Difference]:
        """Each ranked method minus the baseline, which is among them. Empty if the scores allow no interval.

        The intervals hold together over so many `comparisons`: by default, one for each other method.
        """
        if baseline not in self.ranked or not (sample := self._sample()):
            return {}
        return dict(zip(self.ranked, against_baseline(sample, self.ranked.index(baseline), comparisons), strict=True))

    def against_best(self) -> dict[str, Difference]:
        sample = self._sample()
        return dict(zip(self.ranked, against_best(sample)[1], strict=True)) if sample else {}

    def mark(self, digits: int) -> None:
        """Give the entries their ranks and their verdicts against the best. Those that print alike share a rank."""
        if len(self.ranked) < 2:
            return
        printed = {label: round(self.entries[label].mean, digits) for label in self.ranked}
        differences = self.against_best()
        for label, mean in printed.items():
            self.entries[label].rank = 1 + sum(other > mean for other in set(printed.values()))
            self.entries[label].from_best = None if label == self.ranked[0] else differences.get(label)

    def _sample(self) -> Sample | None:
        entries = [self.entries[label] for label in self.ranked]
        if len(entries) < 2 or (self.interval != "images" and len(self.seeds) < 2):
            return None
        by_seed = np.array([[entry.values[seed] for seed in self.seeds] for entry in entries])
        if self.interval == "seeds":
            return Sample(by_seed)
        resampled = [entry.resample() for entry in entries if entry.resample]
        return Sample(by_seed, self.interval == "both", np.array(resampled)) if len(resampled) == len(entries) else None


def mark_columns(rows: Sequence[Row], interval: str | None, digits: int) -> None:
    """In each column, compare the entries that are one another's peers."""
    for column in zip(*(row.entries for row in rows), strict=True):
        groups: dict[Hashable, dict[str, Entry]] = {}
        for row, entry in zip(rows, column, strict=True):
            if entry.peers:
                groups.setdefault(entry.peers, {})[row.label] = entry
        for entries in groups.values():
            Comparison(entries, interval).mark(digits)


def describe_intervals(interval: str | None, differences: Iterable[Difference | None]) -> list[str]:
    """What they cover, and how many seeds would settle those that are undecided."""
    sentences = [
        f"The {CONFIDENCE:.0%} intervals cover {_COVERED[interval or 'seeds']}. They do not cover the luck of tuning, "
        "other training images or another recipe."
    ]
    undecided = (gap for gap in differences if gap and gap.verdict == "undecided" and gap.margin > EQUIVALENT)
    if needed := [gap.seeds_needed for gap in undecided if gap.seeds_needed]:
        seeds = statistics.median_high(needed)
        about = f"About {seeds:,}" if seeds < MOST_SEEDS else f"Over {MOST_SEEDS:,}"
        sentences.append(f"{about} seeds would narrow a typical undecided interval to ±{EQUIVALENT}.")
    return sentences
