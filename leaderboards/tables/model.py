"""What a table is, apart from how it is built and how it is written."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from plbench.results.info import MethodInfo, Shown
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.rescoring import Threshold
from plbench.results.selection import RULES, WEIGHTS, Rule
from plbench.results.titles import retitled

from ..comparison import Comparison
from ..entries import Entry

WEIGHTS_TITLES = {"raw": "Raw", "ema": "EMA"}
TABLE_KINDS = ("main", "ablation", "sensitivity")
Head = tuple[str, ...]
"""A column's heading, from its widest group down to its own name."""


class Lead(str):
    """A sentence of a caption that stands right under its table. Plain sentences are details."""


class Caution(str):
    """A sentence of a caption that must stay in sight."""


class Disclosure(Caution):
    """One that a paper's readers need too, or a number would mislead them."""


@dataclass(frozen=True)
class ReportOptions:
    """The reader's choices. None of them needs a cell to run again."""

    rule: Rule = RULES["last"]
    threshold: Threshold = DEFAULT_THRESHOLD
    baseline: str | None = None
    show: frozenset[str] = frozenset()
    interval: str = "seeds"
    weights: str | None = None
    """"raw", "ema" or "both". By default a suite's own, both for programs, and otherwise raw."""
    digits: int = 2
    metrics: tuple[str, ...] = ()
    known_only: bool = False
    """Whether partly labelled test rows are judged by their known labels alone."""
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
        return self.kinds_of_weights[0]

    @property
    def main_metric(self) -> str:
        return self.metrics[0] if self.metrics else "mAP"

    def of(self, weights: str | None = None, metric: str | None = None) -> "ReportOptions":
        """For what has room for one kind of weights and one metric: by default, the main ones."""
        return replace(self, weights=weights or self.main_weights, metrics=(metric or self.main_metric,))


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
    methods: Sequence[MethodInfo] = ()
    """By default, those of its entries' cells."""

    def __post_init__(self) -> None:
        if self.is_method and not self.methods:
            self.methods = [record.method for entry in self.entries for record in entry.records[:1]]

    @property
    def marks(self) -> list[str]:
        """What must be known of its method. The caption explains them."""
        marks = {
            "§": any(method.outside_pretraining for method in self.methods),
            "(unverified)": any(method.verified == "unverified" for method in self.methods),
            "(imported)": any(method.imported for method in self.methods),
        }
        return [mark for mark, applies in marks.items() if applies]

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
    """A sentence each. With no `Lead` among them, all are shown as one paragraph."""
    corner: str = "Method"
    section_corner: str = ""
    """The heading over the rows' sections, if they have any."""
    name: str = ""
    heads: Sequence[Head] = ()
    section_titles: dict[str, str] = field(default_factory=dict)
    latex_labels: Mapping[str, str] = field(default_factory=dict)
    """LaTeX source for some rows' labels."""
    comparisons: Sequence[tuple[str, Comparison]] = ()
    """Those behind its ranks or its differences, each with its place in words."""
    kind: str = "main"
    """One of `TABLE_KINDS`."""

    def __post_init__(self) -> None:
        self.name = self.name or self.title
        self.heads = self.heads or [(column,) for column in self.columns]

    def add_to_title(self, text: str) -> None:
        self.title, self.name = self.title + text, self.name + text

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    @property
    def by_column(self) -> list[tuple[Head, list[Entry]]]:
        return [(head, [row.entries[place] for row in self.rows]) for place, head in enumerate(self.heads)]

    @property
    def headings(self) -> list[str]:
        return [self.section_corner, self.corner] if self.section_corner else [self.corner]

    def names(self, row: Row) -> list[str]:
        """What goes under `headings`. Where all rows have EMA weights, the caption says so instead."""
        marks_ema = row.weights == "ema" and row.is_method and "EMA" not in row.label and not self.is_all_ema
        title = " ".join(filter(None, (row.shown.title, "(EMA)" if marks_ema else "", *row.marks)))
        return [self.section_titles.get(row.section, row.section), title] if self.section_corner else [title]

    @property
    def is_all_ema(self) -> bool:
        return all(row.weights == "ema" for row in self.rows if not row.is_quoted)

    @property
    def lead(self) -> str:
        return " ".join(self.sentences(Lead) or self.caption)

    @property
    def warnings(self) -> list[str]:
        return self.sentences(Caution, Disclosure)

    @property
    def details(self) -> list[str]:
        return self.sentences(str)

    def sentences(self, *kinds: type) -> list[str]:
        has_lead = Lead in map(type, self.caption)
        return [sentence for sentence in self.caption if has_lead and type(sentence) in kinds]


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


def slices(length: int, most: int) -> list[slice]:
    """Of a table's rows or columns: as few as will do, of about equal size."""
    size = math.ceil(length / math.ceil(length / most)) if length else 1
    return [slice(start, start + size) for start in range(0, max(length, 1), size)]


def slug(title: str) -> str:
    """For the name of a file, a label in LaTeX or a key in W&B."""
    return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
