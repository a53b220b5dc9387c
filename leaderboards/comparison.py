"""`Comparison`: the scores that may be ranked together, and the differences that every table and verdict shows."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np

from .entries import Entry
from .statistics.bootstrap import RESAMPLES
from .statistics.intervals import CONFIDENCE, EQUIVALENT, MOST_SEEDS, Difference, Verdict, image_noise, seed_noises

INTERVALS = {"seeds": "seeds", "images": "test images", "both": "seeds and test images"}
"""What each is over."""
NO_INTERVAL = "One seed cannot say which differences are real. Run more --seeds, or use --interval images."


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
    """One score of several methods, by label. Those that lack a seed are neither ranked nor compared.

    The differences are from a `baseline` that was named beforehand, or else from a `winner` that these very scores
    picked: by default, the best mean. Their intervals hold together, also over so many `families` like this one.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        interval: str = "seeds",
        baseline: str | None = None,
        winner: str | None = None,
        families: int = 1,
    ) -> None:
        self.entries, self.interval, self.baseline = entries, interval, baseline
        self.seeds = sorted({seed for entry in entries.values() if entry.is_whole for seed in entry.values})
        whole = [label for label, entry in entries.items() if entry.is_whole and len(entry.values) == len(self.seeds)]
        self.ranked = sorted(whole, key=lambda label: (-round(entries[label].mean, 12), label))
        """Best first."""
        self.against = baseline or winner or next(iter(self.ranked), "")
        self.rivals = [label for label in self.ranked if label != self.against and self.against in self.ranked]
        self.differences: dict[str, Difference] = {}
        """Of each ranked method, best first. Empty if the scores allow no interval."""
        has_seeds = interval == "images" or len(self.seeds) > 1
        if self.rivals and has_seeds and (interval == "seeds" or all(entries[label].resample for label in self.ranked)):
            # Any method could have been the winner, so its intervals must hold for every pair.
            size = families * (len(self.rivals) if baseline else math.comb(len(self.ranked), 2))
            self.differences = {label: self._minus(entries[label], size) for label in self.ranked}
            if Coverage(self).has_searches:
                # A few searches may all be lucky alike, and show too little spread. The typical rival's then stands in.
                least = statistics.median(self.differences[label].noises[0].variance for label in self.rivals)
                self.differences |= {label: self.differences[label].no_surer_than(least) for label in self.rivals}

    @property
    def leaders(self) -> list[str]:
        """Those whose mean prints as the best one does."""
        return [label for label in self.ranked if self.entries[label].number == self.entries[self.ranked[0]].number]

    def mark(self) -> None:
        """Give the entries their ranks and their differences. Those that print alike share a rank."""
        printed = {label: float(self.entries[label].number) for label in self.ranked}
        for label, mean in printed.items() if self.rivals else ():
            self.entries[label].rank = 1 + sum(other > mean for other in printed.values())
            self.entries[label].difference = None if label == self.against else self.differences.get(label)

    def by_verdict(self) -> dict[str, list[str]]:
        """The rivals with each verdict, best first."""
        verdicts = {label: gap.verdict for label, gap in self.differences.items() if label != self.against}
        present = (verdict for verdict in get_args(Verdict) if verdict in verdicts.values())
        return {verdict: [label for label in verdicts if verdicts[label] == verdict] for verdict in present}

    def _minus(self, entry: Entry, comparisons: int) -> Difference:
        base = self.entries[self.against]
        by_seed, noises = np.array([entry.values[seed] - base.values[seed] for seed in self.seeds]), []
        if self.interval != "images":
            deals = ([deal[seed] for seed in self.seeds] for deal in (*entry.searches, *base.searches))
            noises += seed_noises(by_seed, deals)
        if self.interval != "seeds" and entry.resample and base.resample:
            (samples, groups), (base_samples, _) = entry.resample(), base.resample()
            noises.append(image_noise(samples - base_samples, groups))
        return Difference(round(float(by_seed.mean()), 12), noises, comparisons)


class Coverage:
    """What the intervals of some comparisons cover, in words."""

    def __init__(self, *comparisons: Comparison) -> None:
        self.interval = comparisons[0].interval
        self.differences = [gap for comparison in comparisons for gap in comparison.differences.values()]
        compared = (comparison.entries[label] for comparison in comparisons for label in comparison.ranked)
        searches = {len(set(deal.values())) for entry in compared for deal in entry.searches}
        self.has_searches = self.interval != "images" and max(searches, default=0) > 1
        self.lacks_searches = bool(searches) if self.interval == "images" else 1 in searches
        """Whether some method was tuned, and the luck of that is not covered."""
        self.procedure = "paired, with Šidák's correction" + ("" if comparisons[0].baseline else " for all pairs")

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

    def qualified(self, verdicts: str) -> str:
        """With any proviso first. After several verdicts it would seem to bear on the last alone."""
        return f"{self.proviso.removeprefix(', but ')}: {verdicts}" if self.lacks_searches else verdicts

    def sentences(self) -> list[str]:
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
        undecided = (gap for gap in self.differences if gap.verdict == "undecided" and gap.margin > EQUIVALENT)
        if needed := [number for gap in undecided if (number := gap.seeds_needed)]:
            typical = statistics.median_high(needed)
            about = f"About {typical:,}" if typical < MOST_SEEDS else f"Over {MOST_SEEDS:,}"
            searches = ", with searches raised in step," if self.has_searches else ""
            sentences.append(f"{about} seeds{searches} would narrow a typical undecided interval to ±{EQUIVALENT}.")
        return sentences
