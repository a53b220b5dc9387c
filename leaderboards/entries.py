"""`Entry`: one place in a table, which holds a score for each seed, and sums of such scores."""

import functools
import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from plbench.results.readings import KNOWN, Reading
from plbench.results.schema import Result

from .statistics.bootstrap import Resampled
from .statistics.intervals import Difference, Verdict

_VERDICT_MARKS = {"equivalent": "≈", "undecided": "?"}


@dataclass(eq=False)
class Entry:
    values: Mapping[int, float] = field(default_factory=dict)
    text: str = ""
    """Alone, or beside the values: why there are none, or what they lack."""
    records: Sequence[Result] = ()
    """The cells that the values came from."""
    searches: Sequence[Mapping[int, Hashable]] = ()
    """For each tuned score that went into it, the search that chose each seed's hyperparameters."""
    operands: Sequence["Entry"] = ()
    """Of a difference or a gain: the method's entry, and the baseline's."""
    peers: Hashable = None
    """Equal for the entries of a column that may be ranked together. None for one that is not ranked."""
    rank: int | None = None
    difference: Difference | None = None
    """From the baseline if it has `operands`, and else from the best."""
    resample: Callable[[], Resampled] | None = None
    """Gives its mean on bootstrap samples of the test images."""
    readings: Callable[[], Mapping[Reading, "Entry"]] | None = None
    """If the labels have blanks: gives the same score under each reading of them, or nothing if they cannot be read."""
    published: str | None = None
    """A paper's figure for this place, as it prints it."""
    digits: int = 2

    @property
    def is_whole(self) -> bool:
        return bool(self.values) and not self.text

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values.values()) if self.values else math.nan

    @property
    def spread(self) -> float | None:
        # Not statistics.stdev, whose exact fractions are slow over thousands of entries.
        seeds = len(self.values)
        return math.dist(list(self.values.values()), [self.mean] * seeds) / math.sqrt(seeds - 1) if seeds > 1 else None

    @property
    def verdict(self) -> Verdict | None:
        return self.difference.verdict if self.difference else None

    @property
    def from_published(self) -> float | None:
        return self.mean - float(self.published) if self.published and self.is_whole else None

    def read_as(self, reading: Reading) -> "Entry":
        return self.readings()[reading] if self.readings else self

    # What every format prints, in this order: `number` with its emphasis, `remark`, and below them `quote`.

    @property
    def number(self) -> str:
        return f"{self.mean:{'+z' if self.operands else ''}.{self.digits}f}" if self.values else ""

    @property
    def emphasis(self) -> str | None:
        is_distinct = self.operands and self.difference and self.difference.distinct
        return "bold" if is_distinct or self.rank == 1 else "underline" if self.rank == 2 else None

    @property
    def mark(self) -> str:
        """Its verdict against the best. One that shares the first rank is a best itself."""
        return _VERDICT_MARKS.get(self.verdict or "", "") if self.rank != 1 else ""

    @property
    def remark(self) -> str:
        if self.operands and self.difference:
            return f"({self.difference.interval(self.digits)}) {self.verdict}"
        if not self.values:
            return self.text
        spread = "" if self.spread is None else f"± {self.spread:.{self.digits}f}"
        return " ".join(filter(None, (spread, self.mark, self.text and f"({self.text})")))

    @property
    def quote(self) -> str:
        """The paper's figure, and ours minus it."""
        gap = self.from_published
        return (self.published or "") + ("" if gap is None else f" ({gap:+z.{self.digits}f})")


def shared_readings(entries: Sequence[Entry]) -> list[Reading]:
    each = [entry.readings() for entry in entries if entry.readings]
    return [reading for reading in next(iter(each), ()) if all(reading in other for other in each)]


def average(parts: Sequence[Entry]) -> Entry:
    return parts[0] if len(parts) == 1 else combine(parts, statistics.fmean)


def combine(parts: Sequence[Entry], function: Callable[[Sequence[float]], float]) -> Entry:
    """For each seed, a function of the parts' values, such as their mean. Nothing is computed across a gap."""
    records = [record for part in parts for record in part.records]
    if len({part.text for part in parts}) == 1 and not any(part.values for part in parts):
        return Entry(text=parts[0].text, records=records)
    if not all(part.is_whole and part.values.keys() == parts[0].values.keys() for part in parts):
        return Entry(text="incomplete")
    values = {seed: function([part.values[seed] for part in parts]) for seed in parts[0].values}
    searches = [deal for part in parts for deal in part.searches]
    entry = Entry(values, records=records, searches=searches, digits=parts[0].digits)

    def resample() -> Resampled:
        samples, groups, shares = zip(*(part.resample() for part in parts if part.resample), strict=True)
        return Resampled(np.array(list(map(function, zip(*samples, strict=True)))), min(groups), max(shares))

    def readings() -> dict[Reading, Entry]:
        shared = shared_readings(parts)
        return {reading: combine([part.read_as(reading) for part in parts], function) for reading in shared}

    entry.readings = functools.cache(readings) if any(part.readings for part in parts) else None
    entry.resample = functools.cache(resample) if all(part.resample for part in parts) else None
    return entry


def minus(entry: Entry, base: Entry, difference: Difference | None = None) -> Entry:
    """For each seed, one score minus another."""
    parts = [entry, base]
    if difference and difference.sample:
        parts = [replace(part.read_as(Reading(KNOWN, difference.sample)), digits=part.digits) for part in parts]
    by_seed = combine(parts, lambda pair: pair[0] - pair[1])
    return replace(by_seed, operands=(entry, base), difference=difference) if by_seed.values else by_seed
