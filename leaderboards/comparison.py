"""`Comparison`: the scores that may be ranked together, and the differences that every table and verdict shows."""

import math
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from .statistics.bootstrap import RESAMPLES
from .statistics.intervals import CONFIDENCE, EQUIVALENT, MOST_SEEDS, Difference, image_noise, seed_noises
from .tables.model import Entry, Row

INTERVALS = {"seeds": "seeds", "images": "test images", "both": "seeds and test images"}
"""What each is over."""
NO_INTERVAL = "One seed cannot say which differences are real."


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
        self.ranked = sorted(whole, key=lambda label: (-round(entries[label].mean, 12), label))
        """Best first."""

    def against(self, baseline: str, comparisons: int | None = None) -> dict[str, Difference]:
        """Each ranked method minus a baseline that was named beforehand. Empty if the scores allow no interval.

        The intervals hold together over so many `comparisons`: by default, one for each other method.
        """
        lacks_seeds = self.interval != "images" and len(self.seeds) < 2
        lacks_images = self.interval != "seeds" and not all(self.entries[label].resample for label in self.ranked)
        if baseline not in self.ranked or len(self.ranked) < 2 or lacks_seeds or lacks_images:
            return {}
        base, comparisons = self.entries[baseline], comparisons or len(self.ranked) - 1
        return {label: self._minus(self.entries[label], base, comparisons) for label in self.ranked}

    def against_best(self, families: int = 1) -> dict[str, Difference]:
        """The best was picked by these very scores, so the intervals hold for every pair that could have been shown."""
        return self.against(self.ranked[0], families * math.comb(len(self.ranked), 2))

    def mark(self, digits: int, families: int = 1) -> None:
        """Give the entries their ranks and their verdicts against the best. Those that print alike share a rank."""
        if len(self.ranked) < 2:
            return
        printed = {label: round(self.entries[label].mean, digits) for label in self.ranked}
        differences = self.against_best(families)
        for label, mean in printed.items():
            self.entries[label].rank = 1 + sum(other > mean for other in printed.values())
            self.entries[label].from_best = None if label == self.ranked[0] else differences.get(label)

    def _minus(self, entry: Entry, base: Entry, comparisons: int) -> Difference:
        by_seed, noises = np.array([entry.values[seed] - base.values[seed] for seed in self.seeds]), []
        if self.interval != "images":
            deals = ([deal[seed] for seed in self.seeds] for deal in (*entry.searches, *base.searches))
            noises += seed_noises(by_seed, deals)
        if self.interval != "seeds" and entry.resample and base.resample:
            (samples, groups), (base_samples, _) = entry.resample(), base.resample()
            noises.append(image_noise(samples - base_samples, groups))
        return Difference(round(float(by_seed.mean()), 12), noises, comparisons)


def mark_columns(rows: Sequence[Row], interval: str | None, digits: int) -> None:
    """In each column, compare the entries that are one another's peers."""
    for column in zip(*(row.entries for row in rows), strict=True):
        groups: dict[Hashable, dict[str, Entry]] = {}
        for row, entry in zip(rows, column, strict=True):
            if entry.peers:
                groups.setdefault(entry.peers, {})[row.label] = entry
        for entries in groups.values():
            Comparison(entries, interval).mark(digits)


class Coverage:
    """What the intervals among some entries cover, in words."""

    def __init__(self, entries: Iterable[Entry], interval: str | None = None) -> None:
        self.interval = interval or "seeds"
        compared = (part for entry in entries for part in entry.operands or [entry] if part.is_whole)
        searches = {len(set(deal.values())) for entry in compared for deal in entry.searches}
        self.has_searches = self.interval != "images" and max(searches, default=0) > 1
        self.lacks_searches = bool(searches) if self.interval == "images" else 1 in searches
        """Whether some method was tuned, and the luck of that is not covered."""

    @property
    def over(self) -> str:
        if not self.has_searches or self.lacks_searches:
            return INTERVALS[self.interval]
        return "seeds and searches" if self.interval == "seeds" else "seeds, searches and test images"

    @property
    def proviso(self) -> str:
        """The end of every sentence that gives a verdict."""
        chosen = "were chosen" if self.interval == "images" else "a single search chose"
        return f", but only for the hyperparameters that {chosen}" if self.lacks_searches else ""

    def sentences(self, differences: Iterable[Difference | None]) -> list[str]:
        """With how many seeds would settle those that are undecided."""
        seeds = "other seeds (masks, initial weights and batches)" + (" and searches" if self.has_searches else "")
        images, bootstrap = "other test images", f"(a paired bootstrap of groups of images, {RESAMPLES} samples)"
        covered = {
            "seeds": f"{seeds} on these test images",
            "images": f"{images} for these trained models {bootstrap}",
            "both": f"{seeds} and {images} {bootstrap}",
        }
        luck = "the luck of a single search, " if self.lacks_searches and self.interval != "images" else ""
        sentences = [
            f"The {CONFIDENCE:.0%} intervals cover {covered[self.interval]}.",
            f"They do not cover {luck}other training images or another recipe.",
        ]
        undecided = (gap for gap in differences if gap and gap.verdict == "undecided" and gap.margin > EQUIVALENT)
        if needed := [number for gap in undecided if (number := gap.seeds_needed)]:
            typical = statistics.median_high(needed)
            about = f"About {typical:,}" if typical < MOST_SEEDS else f"Over {MOST_SEEDS:,}"
            searches = ", with --searches raised in step," if self.has_searches else ""
            sentences.append(f"{about} seeds{searches} would narrow a typical undecided interval to ±{EQUIVALENT}.")
        return sentences
