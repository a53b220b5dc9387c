"""The papers' own figures, from the files in `published/`."""

import functools
import itertools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plbench.results.layout import AVERAGE
from plbench.results.runs import SuiteRun
from plbench.results.titles import backbone_title, capitalised, dataset_title, setting_title

from .entries import Entry
from .tables.model import Lead, Row, Table


@dataclass(frozen=True)
class Published:
    source: str
    citation: str
    protocol: str
    remarks: Sequence[str]
    """Where the paper disagrees with itself, or is easily misread."""
    down: Sequence[str]
    across: Mapping[str, Sequence[Any]]
    figures: Mapping[tuple[Any, ...], str]
    """As printed, by their place on the axes of `down` and then of `across`."""

    def figure(self, place: Mapping[str, Any]) -> str | None:
        return self.figures.get(tuple(place.get(axis) for axis in (*self.down, *self.across)))

    @property
    def caption(self) -> list[str]:
        return [f"The paper: {self.citation}.", f"Its protocol: {self.protocol}.", *self.remarks]

    def table(self) -> Table:
        """The paper's table alone."""
        columns = list(itertools.product(*self.across.values()))
        rows = [
            Row(key[-1], "raw", [Entry(published=self.figures.get((*key, *column))) for column in columns], key[0])
            for key in dict.fromkeys(place[: len(self.down)] for place in self.figures)
        ]
        *section, corner = ("Method" if axis == "row" else axis.capitalize() for axis in self.down)
        names = [" ".join(map(heading, column)) for column in columns]
        caption = [Lead("Every figure is quoted; none was measured here."), *self.caption]
        table = Table(f"Quoted: {self.source}", names, rows, caption, corner, "".join(section))
        table.heads = [tuple(map(axis_title, self.across, column)) for column in columns]
        table.section_titles = {row.section: axis_title(self.down[0], row.section) for row in rows}
        return table


def paper_of(run: SuiteRun) -> Published | None:
    """A user's suite has no claim to a paper's figures, whatever its name."""
    return published_tables().get(run.name) if run.built_in else None


def axis_title(axis: str, value: Any) -> str:
    """A place on an axis, for people."""
    if axis == "setting":
        return capitalised(setting_title(value))
    return {"dataset": dataset_title, "backbone": backbone_title}.get(axis, heading)(value)


def heading(value: Any) -> str:
    """A place on an axis, for programs."""
    return f"{100 * value:g}%" if isinstance(value, float) else "Average" if value == AVERAGE else str(value)


@functools.cache
def published_tables() -> dict[str, Published]:
    """By the name of the suite that mirrors each."""
    tables = {}
    for path in sorted((Path(__file__).parent / "published").glob("*.toml")):
        paper = tomllib.loads(path.read_text(encoding="utf-8"))
        for name, table in paper["tables"].items():
            across, figures = table.get("across", {}), {}
            for line in table.get("figures", "").splitlines():
                key, _, printed = line.partition("|")
                for column, figure in zip(itertools.product(*across.values()), printed.split(), strict=True):
                    if figure != "-":
                        figures[(*key.strip().split(" / "), *column)] = figure
            tables[name] = Published(
                source=f"{table['source']} of {paper['short']}",
                citation=paper["citation"],
                protocol=f"{paper['protocol']}. {table['source']}: {table['protocol']}",
                remarks=table.get("remarks", []),
                down=table.get("down", []),
                across=across,
                figures=figures,
            )
    return tables
