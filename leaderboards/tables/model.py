"""What a table is, apart from how it is built and how it is written."""

import itertools
import math
import re
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.rescoring import Threshold
from plbench.results.schema import MethodInfo, Result, Shown
from plbench.results.selection import RULES, WEIGHTS, Rule
from plbench.results.titles import retitled

from ..statistics.bootstrap import Resampled
from ..statistics.intervals import Difference, Verdict


class Mark(NamedTuple):
    """What must be known of a method."""

    sign: str
    meaning: str
    applies: Callable[[MethodInfo], bool]


MARKS = (
    Mark("§", "§ uses outside pretraining.", lambda method: method.outside_pretraining),
    Mark(
        "(unverified)",
        "Unverified: built from a description, and may differ from what its authors ran.",
        lambda method: method.verified == "unverified",
    ),
)
VERDICT_MARKS = {"equivalent": "≈", "undecided": "?"}
WEIGHTS_TITLES = {"raw": "Raw", "ema": "EMA"}
_LONGEST_WARNING = 240
Head = tuple[str, ...]
"""A column's heading, from its widest group down to its own name."""


class Caution(str):
    """A sentence of a caption that must stay in sight."""


@dataclass(frozen=True)
class ReportOptions:
    """The reader's choices. None of them needs a cell to run again."""

    rule: Rule = RULES["last"]
    threshold: Threshold = DEFAULT_THRESHOLD
    baseline: str | None = None
    show: frozenset[str] = frozenset()
    interval: str | None = None
    """What intervals cover. By default seeds."""
    metrics: tuple[str, ...] = ()
    weights: str | None = None
    """"raw", "ema" or "both". By default a suite's own, both for programs, and otherwise raw."""
    digits: int = 2
    has_chosen_seeds: bool = False
    """If not, seeds that only some methods have are left out."""
    for_programs: bool = False
    """The CSV's shape: a table for each setting, and a row for each method and kind of weights, by name."""

    @property
    def kinds_of_weights(self) -> Sequence[str]:
        chosen = self.weights or ("both" if self.for_programs else "raw")
        return WEIGHTS if chosen == "both" else [chosen]

    @property
    def main_weights(self) -> str:
        """For what has room for one kind."""
        return self.kinds_of_weights[0]

    @property
    def main_metric(self) -> str:
        return self.metrics[0] if self.metrics else "mAP"


@dataclass
class Entry:
    """One place in a table: a value for each seed, a difference, or text."""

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
    from_best: Difference | None = None
    """None for the best itself."""
    resample: Callable[[], Resampled] | None = field(default=None, compare=False)
    """Gives its mean on bootstrap samples of the test images."""
    difference: Difference | None = None
    published: str | None = None
    """A paper's figure for this place, as it prints it."""
    digits: int = 2

    @property
    def is_whole(self) -> bool:
        return bool(self.values) and not self.text

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values.values())

    @property
    def spread(self) -> float | None:
        # Not statistics.stdev, whose exact fractions are slow over thousands of entries.
        seeds = len(self.values)
        return math.dist(list(self.values.values()), [self.mean] * seeds) / math.sqrt(seeds - 1) if seeds > 1 else None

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

    # What every format prints, in this order: `number` with its emphasis, `remark`, and below them `quote`.

    @property
    def number(self) -> str:
        sign = "+" if self.operands or self.difference else ""
        return "" if self.value is None else f"{self.value:{sign}.{self.digits}f}"

    @property
    def emphasis(self) -> str | None:
        if self.difference:
            return "bold" if self.difference.distinct else None
        return {1: "bold", 2: "underline"}.get(self.rank or 0)

    @property
    def mark(self) -> str:
        """Its verdict against the best. One that shares the first rank is a best itself."""
        return VERDICT_MARKS.get(self.verdict or "", "") if self.rank != 1 else ""

    @property
    def remark(self) -> str:
        if difference := self.difference:
            return f"({difference.low:+.{self.digits}f} to {difference.high:+.{self.digits}f}) {difference.verdict}"
        if not self.values:
            return self.text
        spread = "" if self.spread is None else f"± {self.spread:.{self.digits}f}"
        return " ".join(filter(None, (spread, self.mark, self.text and f"({self.text})")))

    @property
    def quote(self) -> str:
        """The paper's figure, and ours minus it."""
        gap = self.from_published
        return (self.published or "") + ("" if gap is None else f" ({gap:+z.{self.digits}f})")


@dataclass
class Row:
    label: str
    """As programs and flags name it."""
    weights: str
    entries: list[Entry]
    section: str = ""
    """What it shares with the rows that it is ranked among, in a table of several such groups."""
    is_method: bool = True
    cite: str = ""
    """The BibTeX key that a suite gave it."""
    method: MethodInfo | None = None
    """For a row whose entries have no records to name it by."""

    @property
    def methods(self) -> list[MethodInfo]:
        recorded = [record.method for entry in self.entries for record in entry.records[:1] if self.is_method]
        return [self.method] if self.method else recorded

    @property
    def marks(self) -> str:
        """What must be known of its method. The caption explains them."""
        return " ".join(mark.sign for mark in MARKS if any(map(mark.applies, self.methods)))

    @property
    def shown(self) -> Shown:
        if not self.methods:
            return Shown(title=self.label, cite=self.cite)
        shown = self.methods[0].shown
        return Shown(title=retitled(self.label, self.methods[0]), url=shown.url, cite=self.cite or shown.cite)

    @property
    def is_quoted(self) -> bool:
        """Whether it holds a paper's figures and nothing of ours."""
        return self.has_quotes and not any(entry.values or entry.text for entry in self.entries)

    @property
    def has_quotes(self) -> bool:
        return any(entry.published for entry in self.entries)


@dataclass
class Table:
    """`title`, `columns` and the rows' labels are what programs read. People read `name`, `heads` and `names`."""

    title: str
    columns: list[str]
    rows: list[Row]
    caption: list[str] = field(default_factory=list)
    """All that there is to say, a sentence each."""
    corner: str = "Method"
    section_corner: str = ""
    """The heading over the rows' sections, if they have any."""
    name: str = ""
    heads: Sequence[Head] = ()
    summary: str = ""
    """The caption in short. A table with none shows its whole caption."""
    section_titles: dict[str, str] = field(default_factory=dict)
    latex_labels: Mapping[str, str] = field(default_factory=dict)
    """LaTeX source for some rows' labels."""

    def __post_init__(self) -> None:
        self.name = self.name or self.title
        self.heads = self.heads or [(column,) for column in self.columns]

    def add_to_title(self, text: str) -> None:
        self.title, self.name = self.title + text, self.name + text

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    @property
    def headings(self) -> list[str]:
        return [self.section_corner, self.corner] if self.section_corner else [self.corner]

    def names(self, row: Row) -> list[str]:
        """What goes under `headings`. Where all rows have EMA weights, the caption says so instead."""
        marks_ema = row.weights == "ema" and row.is_method and "EMA" not in row.label and not self.is_all_ema
        title = " ".join(filter(None, (row.shown.title, "(EMA)" if marks_ema else "", row.marks)))
        return [self.section_titles.get(row.section, row.section), title] if self.section_corner else [title]

    @property
    def is_all_ema(self) -> bool:
        return all(row.weights == "ema" for row in self.rows if not row.is_quoted)

    @property
    def lead(self) -> str:
        return self.summary or " ".join(self.caption)

    @property
    def warnings(self) -> list[str]:
        """A long one is cut short, and is whole among the details."""
        cautions = [text for text in self.caption if self.summary and isinstance(text, Caution)]
        return [text if len(text) <= _LONGEST_WARNING else f"{text[:_LONGEST_WARNING].rstrip()} …" for text in cautions]

    @property
    def details(self) -> list[str]:
        shown = self.warnings
        return [sentence for sentence in self.caption if self.summary and sentence not in shown]


def header_rows(heads: Sequence[Head]) -> list[list[tuple[str, int]]]:
    """From the top, each row's headings and how many columns they span. A group of one column is no group."""
    heads = [tuple(filter(None, head)) or ("",) for head in heads]
    tops = [head[0] for head in heads]
    heads = [(" ".join(head),) if tops.count(head[0]) == 1 else head for head in heads]
    depth = max(map(len, heads), default=1)
    heads = [(*head[:-1], *[""] * (depth - len(head)), head[-1]) for head in heads]
    groups = (itertools.groupby(head[:level] for head in heads) for level in range(1, depth))
    spanning = [[(start[-1], len(list(members))) for start, members in level] for level in groups]
    return [*spanning, [(head[-1], 1) for head in heads]]


def without_common_parts(heads: Sequence[Head]) -> list[Head]:
    """What all columns share belongs in the title. A lone column keeps the end of its heading."""
    varying = [level for level, parts in enumerate(zip(*heads, strict=True)) if len(set(parts)) > 1]
    return [tuple(head[level] for level in varying or [-1]) for head in heads]


def slug(title: str) -> str:
    """For the name of a file, a label in LaTeX or a key in W&B."""
    return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
