"""What a table is, apart from how it is built and how it is written."""

import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.rescoring import Threshold
from plbench.results.schema import MethodInfo, Record
from plbench.results.selection import RULES, Rule

from .intervals import Difference, Verdict

MARKS: dict[str, Callable[[MethodInfo], bool]] = {
    "§": lambda method: method.outside_pretraining,
    "(unverified)": lambda method: method.verified == "unverified",
}
VERDICT_MARKS = {"equivalent": "≈", "undecided": "?"}


@dataclass(frozen=True)
class ReportOptions:
    """The reader's choices. None of them needs a cell to run again."""

    rule: Rule = RULES["last"]
    threshold: Threshold = DEFAULT_THRESHOLD
    baseline: str | None = None
    show: frozenset[str] = frozenset()
    interval: str | None = None
    """What intervals cover. By default seeds, except that differences from a baseline fall back on images."""


@dataclass
class Entry:
    """One place in a table: a value for each seed, a difference, or text."""

    values: Mapping[int, float] = field(default_factory=dict)
    text: str = ""
    """Alone, or beside the values: why there are none, or what they lack."""
    records: Sequence[Record] = ()
    """The cells that the values came from."""
    rank: int | None = None
    from_best: Difference | None = None
    """None for the best itself."""
    resample: Callable[[], np.ndarray] | None = field(default=None, compare=False)
    """Gives its mean on bootstrap samples of the test images."""
    difference: Difference | None = None
    published: str | None = None
    """A paper's figure for this place, as it prints it."""
    style: str = ".2f"

    @property
    def is_whole(self) -> bool:
        return bool(self.values) and not self.text

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values.values())

    @property
    def spread(self) -> float | None:
        # Not statistics.stdev, whose exact fractions are slow over thousands of entries.
        values, mean = self.values.values(), self.mean if self.values else 0
        return (
            math.sqrt(math.fsum((own - mean) ** 2 for own in values) / (len(values) - 1)) if len(values) > 1 else None
        )

    @property
    def value(self) -> float | None:
        """The number that it shows, if any."""
        return self.difference.mean if self.difference else self.mean if self.values else None

    @property
    def verdict(self) -> Verdict | None:
        """Against the baseline in a table of differences, and else against the best."""
        difference = self.difference or self.from_best
        return difference.verdict if difference else None

    @property
    def published_value(self) -> float | None:
        return float(self.published) if self.published else None

    @property
    def from_published(self) -> float | None:
        return self.mean - float(self.published) if self.published and self.is_whole else None

    # What every format prints, in this order: `number` with its emphasis, `remark`, `quote`.

    @property
    def number(self) -> str:
        if self.difference:
            return f"{self.difference.mean:+.2f}"
        return format(self.mean, self.style) if self.values else ""

    @property
    def emphasis(self) -> str | None:
        if self.difference:
            return "bold" if self.difference.distinct else None
        return {1: "bold", 2: "underline"}.get(self.rank or 0)

    @property
    def remark(self) -> str:
        if difference := self.difference:
            return f"({difference.low:+.2f} to {difference.high:+.2f}) {difference.verdict}"
        if not self.values:
            return self.text
        spread = "" if self.spread is None else f"± {self.spread:{self.style.lstrip('+')}}"
        return " ".join(
            filter(None, (spread, VERDICT_MARKS.get(self.verdict or "", ""), self.text and f"({self.text})"))
        )

    @property
    def quote(self) -> str:
        """The paper's figure, and ours minus it."""
        gap = self.from_published
        return (self.published or "") + ("" if gap is None else f", {gap:+z{self.style.lstrip('+')}}")


@dataclass
class Row:
    label: str
    weights: str
    entries: list[Entry]
    section: str = ""
    """What it shares with the rows that it is ranked among, in a table of several such groups."""

    @property
    def marks(self) -> str:
        """What must be known of its method. The caption explains them."""
        methods = [record.method for entry in self.entries for record in entry.records[:1]]
        return " ".join(mark for mark, applies in MARKS.items() if any(map(applies, methods)))

    @property
    def title(self) -> str:
        ema = "(EMA)" * (self.weights == "ema" and "EMA" not in self.label)
        return " ".join(filter(None, (self.label, ema, self.marks)))


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[Row]
    caption: list[str]
    corner: str = "Method"
    section_corner: str = ""
    """The heading over the rows' sections, if they have any."""
    spans: Sequence[str] = ()
    """For each column, the start of its name that it shares with its neighbours."""

    @property
    def headings(self) -> list[str]:
        return [self.section_corner, self.corner] if self.section_corner else [self.corner]

    def names(self, row: Row) -> list[str]:
        """What goes under `headings`."""
        return [row.section, row.title] if self.section_corner else [row.title]


def slug(title: str) -> str:
    """For the name of a file, or a key in W&B."""
    return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
