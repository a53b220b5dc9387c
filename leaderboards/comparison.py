"""`Comparison`: the scores that may be ranked together, and the differences that every table and verdict shows."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from plbench.results.readings import ABSENT, FEWEST_ROWS, KNOWN, Reading

from .entries import Entry, shared_readings
from .statistics.bootstrap import RESAMPLES
from .statistics.intervals import (
    CONFIDENCE,
    EQUIVALENT,
    MOST_SEEDS,
    Difference,
    Noise,
    Verdict,
    image_noise,
    seed_noises,
)

INTERVALS = {"seeds": "seeds", "images": "test images", "both": "seeds and test images"}
"""What each is over."""
NO_INTERVAL = "One seed cannot say which differences are real. Run more --seeds, or use --interval images."
_SHARED_BIAS = 1.0
"""In points, if every row has blanks. Both readings rest on the same known positives, which may be unlike the others.
In trials with labels in blocks, both overrated a method by up to this much."""
_POWER = 1.4
"""A true difference of so many margins is found four times in five."""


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

    Where the labels have blanks, a verdict or a rank must hold under each reading of them. The readings of all rows are
    one body of evidence, and those of a fully labelled sample are another.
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
        self.has_blanks = any(entries[label].readings for label in whole)
        self.readings = shared_readings([entries[label] for label in whole]) if len(whole) > 1 else []
        """Empty if there are no blanks, or if they cannot be read."""
        self.sample = max((reading.sample for reading in self.readings), default=0)
        self._read = {
            reading: {label: entries[label].read_as(reading) for label in whole} for reading in self.readings
        } or {Reading(KNOWN): {label: entries[label] for label in whole}}
        # Any method could have been the winner, so its intervals must hold for every pair.
        self._family = families * (len(whole) - 1 if baseline else math.comb(len(whole), 2))
        has_seeds = interval == "images" or len(self.seeds) > 1
        self._has_intervals = has_seeds and (interval == "seeds" or all(entries[label].resample for label in whole))
        self._least_variance: dict[Reading, float] = {}

        self._ahead = {label: {other for other in whole if self._leads(other, label)} for label in whole}
        self.ranked = sorted(whole, key=lambda label: (len(self._ahead[label]), -self._mean(label), label))
        """Best first."""
        self.against = baseline or winner or next(iter(self.ranked), "")
        self.rivals = [label for label in self.ranked if label != self.against and self.against in self.ranked]
        self.differences: dict[str, Difference] = {}
        """Of each ranked method, best first. Empty if the scores allow no interval."""
        if self.rivals and self._has_intervals:
            # A few searches may all be lucky alike, and show too little spread. The typical rival's then stands in.
            for reading in self._read if Coverage(self).has_searches else ():
                noises = (self._minus(label, self.against, reading).noises[0] for label in self.rivals)
                self._least_variance[reading] = statistics.median(noise.variance for noise in noises)
            self.differences = {label: self._difference(label, self.against) for label in self.ranked}

    @property
    def leaders(self) -> list[str]:
        """Those that rank first. There may be none, if the blanks decide who does."""
        return [label for label in self.ranked if self._rank(label) == 1]

    def mark(self) -> None:
        """Give the entries their ranks and their differences."""
        for label in self.ranked if self.rivals else ():
            entry, gap = self.entries[label], self.differences.get(label)
            entry.rank, entry.difference = self._rank(label), None if label == self.against else gap
            if label == self.against and gap and not self.leaders:
                entry.difference = replace(gap, is_withheld=True)

    def by_verdict(self) -> dict[str, list[str]]:
        """The rivals with each verdict, best first."""
        verdicts = {label: gap.verdict for label, gap in self.differences.items() if label != self.against}
        present = (verdict for verdict in get_args(Verdict) if verdict in verdicts.values())
        return {verdict: [label for label in verdicts if verdicts[label] == verdict] for verdict in present}

    @property
    def test_rows(self) -> int:
        """0 for scores that are not on the test split."""
        return max((r.dataset.test_images for entry in self.entries.values() for r in entry.records[:1]), default=0)

    def rows_needed(self, label: str) -> int | None:
        """About how many fully labelled test rows would settle a rival's verdict. None unless blanks keep it open."""
        gap, total = self.differences.get(label), self.test_rows
        if not (gap and gap.verdict == "undecided" and self.readings and total):
            return None
        # The truth is taken to lie midway between the readings, and to vary as the one with all its labels does.
        gaps = [self._minus(label, self.against, reading) for reading in self._read if reading.sample == self.sample]
        if all(abs(one.mean) <= one.margin_with(0) for one in (*gaps, *gap.readings)):
            return None
        full = Reading(ABSENT, self.sample)
        expected = abs(statistics.fmean(one.mean for one in gaps))
        variance = self._image_noise(label, self.against, full, of_new_images=True).variance * (self.sample or total)

        def is_enough(rows: int) -> bool:
            share = 1 - rows / total if self.interval == "seeds" else 1
            return _POWER * gaps[-1].margin_with(share * variance / rows) <= expected

        rows = bisect.bisect_left(
            range(total), True, lo=min(total, max(2 * FEWEST_ROWS, 3 * self.sample // 2)), key=is_enough
        )
        return min(total, 10 * math.ceil(rows / 10))

    def _mean(self, label: str) -> float:
        return round(statistics.fmean(entries[label].mean for entries in self._read.values()), 12)

    def _signs(self, label: str, other: str) -> set[int]:
        """Of one's printed mean minus the other's, under each reading that counts for the two."""
        sample = self._difference(label, other).sample if self.sample and self._has_intervals else self.sample
        digits, read = self.entries[label].digits, (self._read[key] for key in self._read if key.sample == sample)
        means = ([round(entries[name].mean, digits) for name in (label, other)] for entries in read)
        return {(ours > theirs) - (ours < theirs) for ours, theirs in means}

    def _leads(self, label: str, other: str) -> bool:
        return label != other and self._signs(label, other) == {1}

    def _rank(self, label: str) -> int | None:
        """1 plus the number ahead, so those that print alike share it. None if it depends on the blanks."""
        if self.has_blanks and not self.readings:
            return None
        unordered = (
            other for other in self.ranked if other not in self._ahead[label] and label not in self._ahead[other]
        )
        is_open = any(other != label and self._signs(label, other) != {0} for other in unordered)
        return None if is_open else 1 + len(self._ahead[label])

    def _difference(self, label: str, other: str) -> Difference:
        """From all rows or from the sample: whichever gives a verdict, or else the narrower interval."""
        bodies = []
        for sample in sorted({0, self.sample}, reverse=True):
            first, *others = (self._minus(label, other, key) for key in self._read if key.sample == sample)
            bodies.append(
                replace(first, others=others, sample=sample, is_withheld=self.has_blanks and not self.readings)
            )
        if bodies[0].distinct or bodies[0].mean * bodies[-1].mean < 0:  # only the sample is sure to be unbiased
            return bodies[0]
        return min(bodies, key=lambda gap: (gap.verdict == "undecided", gap.high - gap.low))

    def _minus(self, label: str, other: str, reading: Reading) -> Difference:
        entry, base = self._read[reading][label], self._read[reading][other]
        by_seed, noises = np.array([entry.values[seed] - base.values[seed] for seed in self.seeds]), []
        if self.interval != "images":
            deals = ([deal[seed] for seed in self.seeds] for deal in (*entry.searches, *base.searches))
            noises += seed_noises(by_seed, deals)
        # Which labels are blank is luck too, even on these very images.
        if entry.resample and base.resample and (self.interval != "seeds" or self.readings):
            noises.append(self._image_noise(label, other, reading, of_new_images=self.interval != "seeds"))
        gap = Difference(round(float(by_seed.mean()), 12), noises, self._family)
        if label == other:
            return gap
        if entry.resample and self.readings and not reading.sample:
            gap = replace(gap, bias=_SHARED_BIAS * entry.resample().share)
        return gap.no_surer_than(self._least_variance.get(reading, 0))

    def _image_noise(self, label: str, other: str, reading: Reading, of_new_images: bool) -> Noise:
        entries = self._read[reading][label], self._read[reading][other]
        ours, theirs = (entry.resample() for entry in entries if entry.resample)
        return image_noise(ours.samples - theirs.samples, ours.groups, 1 if of_new_images else ours.share)


class Coverage:
    """What the intervals of some comparisons cover, in words."""

    def __init__(self, *comparisons: Comparison) -> None:
        self.interval = comparisons[0].interval
        self.comparisons = comparisons
        self.differences = [gap for comparison in comparisons for gap in comparison.differences.values()]
        compared = (comparison.entries[label] for comparison in comparisons for label in comparison.ranked)
        searches = {len(set(deal.values())) for entry in compared for deal in entry.searches}
        self.has_searches = self.interval != "images" and max(searches, default=0) > 1
        self.lacks_searches = bool(searches) if self.interval == "images" else 1 in searches
        """Whether some method was tuned, and the luck of that is not covered."""
        ranked = ((comparison, comparison.entries[label]) for comparison in comparisons for label in comparison.ranked)
        self.ignores_blanks = any(
            record.dataset.test_labels.unknown and not comparison.has_blanks
            for comparison, entry in ranked
            for record in entry.records[:1]
        )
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
        limits = [f"the hyperparameters that {chosen}"] if self.lacks_searches else []
        limits += ["the test labels that are known"] if self.ignores_blanks else []
        return f", but only for {' and '.join(limits)}" if limits else ""

    def qualified(self, verdicts: str) -> str:
        """With any proviso first. After several verdicts it would seem to bear on the last alone."""
        return f"{self.proviso.removeprefix(', but ')}: {verdicts}" if self.proviso else verdicts

    def on_blanks(self) -> list[str]:
        """How the blanks among the test labels were read."""
        with_blanks, sentences = [comparison for comparison in self.comparisons if comparison.has_blanks], []
        if any(comparison.readings for comparison in with_blanks):
            sentences.append(
                "A verdict or rank holds both with blank test labels ignored and with them taken as absent."
            )
        if samples := [gap.sample for gap in self.differences if gap.sample]:
            sentences.append(
                f"Where a random sample of {max(samples):,} fully labelled test rows says more, it decides."
            )
        if not all(comparison.readings for comparison in with_blanks):
            sentences.append("The blanks could reverse a difference, so where they cannot be scored nothing is ranked.")
        return sentences

    def remedies(self) -> list[str]:
        """What would settle the verdicts that blanks keep open."""
        sentences = []
        if any(comparison.has_blanks and not comparison.readings for comparison in self.comparisons):
            sentences.append(
                "Packs, sparse labels, single classes and added metrics give blanks no score. --known-only judges by "
                "the known labels alone, as is usual on Open Images."
            )
        pairs = ((comparison, label) for comparison in self.comparisons for label in comparison.rivals)
        needed = [(rows, found.test_rows) for found, label in pairs if (rows := found.rows_needed(label))]
        if needed:
            (fewest, total), (most, _) = min(needed), max(needed)
            which = "what" if fewest == most else "the widest gap that"
            advice = f"About {fewest:,} fully labelled test rows would settle {which} the blanks leave open"
            if fewest == total:
                advice = f"It takes all {total:,} test rows, fully labelled, to remove the doubt that the blanks leave"
            advice += f", and the narrowest takes {most:,}" if most > fewest else ""
            sentences.append(f"{advice}. To list them: plbench suggest RUNS --full-rows {fewest} --out rows.csv")
        return sentences

    def sentences(self) -> list[str]:
        """With how many seeds would settle those that are undecided."""
        seeds = "other seeds (masks, initial weights and batches)" + (" and searches" if self.has_searches else "")
        images, bootstrap = "other test images", f"(a paired bootstrap of groups of images, {RESAMPLES} samples)"
        covered = {
            "seeds": f"{seeds} on these test images",
            "images": f"{images} for these trained models {bootstrap}",
            "both": f"{seeds} and {images} {bootstrap}",
        }
        if any(comparison.readings for comparison in self.comparisons):
            covered["seeds"] += f", and the luck of which labels are blank {bootstrap}"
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
