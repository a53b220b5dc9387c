"""A suite's results in the shape of its table, with the paper's figures beside them."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plbench.base.errors import InputError
from plbench.base.names import normalise
from plbench.results.layout import AVERAGE, LABEL_COUNTS
from plbench.results.runs import Placement, SuiteRun
from plbench.results.schema import Result
from plbench.results.titles import dataset_title

from ..comparison import shared_seeds
from ..conditions import Condition, arrange, conditions_of, in_words
from ..papers import axis_title, heading, published_tables
from .captions import captioned, describe_seeds_left_out
from .differences import difference_table
from .model import Entry, ReportOptions, Row, Table
from .pivot import average, minus, ranked, score
from .suite_runs import describe_entries, describe_rows, opening, records_of

_AXES = ("backbone", "dataset", "setting", "proportion", "metric")
Place = Mapping[str, Any]
"""A value on some of the axes, and perhaps a row."""


def suite_tables(run: SuiteRun, records: Mapping[str, Result], view: ReportOptions, suffix: str) -> list[Table]:
    """Its table, the differences if a row is the baseline, and the paper's table if that has no place in ours."""
    layout = _Layout(_as_chosen(run, view), records, view)
    table, paper, metrics = layout.table(), layout.paper, layout.values["metric"]
    table.caption = [opening(layout.run, records, view, table, paper), *describe_entries(layout.run, table)]
    table.summary = f"Test {metrics[0]}." if len(metrics) == 1 else ""
    captioned(table, layout.boards, view, metrics, describe_rows(layout.run, records, view, metrics, layout.oracles))
    table.caption += run.suite.notes
    if left_out := sorted({slot.seed for slot in run.slots} - set(layout.seeds)):
        table.caption.append(describe_seeds_left_out(left_out))
    is_quoted_apart = paper and paper.figures and not any(row.has_quotes for row in table.rows)
    table.caption += paper.caption if paper and not is_quoted_apart else []
    tables, baseline = [table], baseline_label(run, view.baseline)
    if layout.boards and (bases := [row for row in table.rows if row.label.removesuffix(" (oracle)") == baseline]):
        differences = difference_table(table, lambda row: row.label == bases[0].label, layout.boards, view, metrics)
        differences.title += f": {in_words(metrics)} minus {baseline}"
        differences.name += f": {in_words(metrics)} minus {bases[0].shown.title}"
        tables += [differences] if differences.rows else []
    for ours in tables:
        ours.add_to_title(suffix)
    return [*tables, paper.table()] if paper and is_quoted_apart else tables


def baseline_label(run: SuiteRun, baseline: str | None) -> str | None:
    """The row with this label, or else the one row of this method with the suite's own weights."""
    name, slots = normalise(baseline or ""), [slot for slot in run.slots if slot.methods and not slot.has_other_recipe]
    labelled = {slot.row for slot in slots if normalise(slot.row) == name}
    rows = labelled or {slot.row for slot in slots if slot.methods == [name] and slot.weights == run.suite.weights}
    if len(rows) > 1:
        raise InputError(f"The baseline {baseline} has several rows. Name one, such as --baseline '{min(rows)}'.")
    return min(rows, default=None)


def _as_chosen(run: SuiteRun, view: ReportOptions) -> SuiteRun:
    """On the seeds that its rows share, and with the reader's weights in each row that names none of its own."""
    seeds: dict[tuple[Any, ...], set[int]] = {}
    for slot in run.slots:
        seeds.setdefault(slot.key[:-1], set()).add(slot.seed)
    kept = shared_seeds(list(seeds.values()))
    slots = [slot for slot in run.slots if view.has_chosen_seeds or slot.seed in kept]
    if view.weights:
        fixed = {row.label for row in run.suite.all_rows if row.weights}
        slots = [slot if slot.row in fixed else slot.model_copy(update={"weights": view.weights}) for slot in slots]
    return run.model_copy(update={"slots": slots})


class _Layout:
    """Lays a run's conditions out on its suite's axes: some go across, and the others divide the rows into sections."""

    def __init__(self, run: SuiteRun, records: Mapping[str, Result], view: ReportOptions) -> None:
        self.run, self.suite, self.view = run, run.suite, view
        self.paper = published_tables().get(run.name) if run.built_in else None
        self.declared = {row.label: row for row in self.suite.all_rows}
        self.seeds = sorted({slot.seed for slot in run.slots})
        self.boards = arrange(records_of((slot for slot in run.slots if not slot.has_other_recipe), records), view.rule)
        self.ranked_under = {
            id(record): condition for condition in conditions_of(self.boards) for record in condition.records
        }
        self.slots: dict[tuple[Any, ...], list[Placement]] = {}
        """By row, backbone, dataset and setting."""
        self.shares: dict[tuple[str, str], set[float | None]] = {}
        self.conditions: dict[tuple[Any, ...], Condition] = {}
        for slot in run.slots:
            self.slots.setdefault(slot.key[:4], []).append(slot)
            self.shares.setdefault((slot.dataset, slot.setting), set()).add(slot.proportion)
            condition = self.conditions.setdefault(slot.key[1:5], Condition([]))
            condition.trials.setdefault(slot.row, {seed: [] for seed in self.seeds})[slot.seed] = records_of(
                [slot], records
            )
            condition.contenders[slot.row] = len(slot.methods)
        self.oracles = {
            label
            for condition in self.conditions.values()
            for label, contenders in condition.contenders.items()
            if contenders > 1 and condition.rule_for(label, view.rule).split == "test"
        }
        self.values = {
            "row": _ordered((slot.row for slot in run.slots), list(self.declared)),
            "backbone": _ordered((slot.backbone for slot in run.slots), self.suite.backbones),
            "dataset": _ordered((slot.dataset for slot in run.slots), self.suite.datasets),
            "setting": _ordered((slot.setting for slot in run.slots), self.suite.settings),
            "proportion": self._proportions(),
            "metric": list(view.metrics if self.suite.rows and view.metrics else self.suite.metrics),
        }

    def _proportions(self) -> list[Any]:
        """None stands for the one proportion that a dataset and setting have, or for their having none."""
        is_across, is_averaged = "proportion" in self.suite.across, self.suite.average
        if all(len(shares) == 1 for shares in self.shares.values()) and not is_across and not is_averaged:
            return [None]
        every = set().union(*self.shares.values())
        shown = sorted(share for share in every if share) if is_across or not is_averaged else []
        return [*[None] * (None in every), *shown, *[AVERAGE] * (is_averaged and every != {None})]

    def _covered(self, place: Place) -> set[float | None]:
        """The proportions that an entry stands for."""
        shares = self.shares.get((place["dataset"], place["setting"]), set())
        if place["proportion"] == AVERAGE:
            return shares - {None}
        return shares if self.values["proportion"] == [None] else shares & {place["proportion"]}

    def _slots_at(self, place: Place) -> list[Placement]:
        slots = self.slots.get((place["row"], place["backbone"], place["dataset"], place["setting"]), [])
        return slots if self._covered(place) else []

    def _places(self, axes: Sequence[str]) -> list[Place]:
        return [
            dict(zip(axes, values, strict=True)) for values in itertools.product(*map(self.values.__getitem__, axes))
        ]

    def table(self) -> Table:
        across = list(dict.fromkeys(self.suite.across))
        down = [axis for axis in _AXES if axis not in across]
        lines = self._places([*down, "row"])
        columns = [
            column for column in self._places(across) if any(self._slots_at({**line, **column}) for line in lines)
        ]
        named = [axis for axis in across if len(self.values[axis]) > 1 or axis in ("dataset", "proportion")]
        dividing = [axis for axis in down if len(self.values[axis]) > 1]
        corner = ", ".join(dividing).capitalize()
        table = Table(
            self.run.name + (f": {self.suite.title}" if self.suite.title else ""), [], [], name=self.suite.title
        )
        table.latex_labels = {row.label: row.latex for row in self.suite.all_rows if row.latex}
        for column in columns:
            names, titles = self._names(column, named)
            table.columns.append(" ".join(names) or column.get("metric", self.values["metric"][0]))
            table.heads = [*table.heads, tuple(titles or table.columns[-1:])]
        for section in self._places(down):
            name, title = map(", ".join, self._names(section, dividing))
            table.rows += self._section(section, name, columns)
            table.section_titles[name] = title
        if self.suite.rows:
            return dataclasses.replace(table, section_corner=corner)
        rows = [
            Row(row.section or self.values["dataset"][0], "raw", row.entries, is_method=False) for row in table.rows
        ]
        return dataclasses.replace(table, rows=rows, corner=corner or "Dataset")

    def _names(self, place: Place, axes: Sequence[str]) -> tuple[list[str], list[str]]:
        """Its values on these axes for programs, and for people unless that would make two places look alike."""
        names, titles = [], []
        for axis in (axis for axis in axes if place[axis]):
            every = {
                value: dataset_title(self.run.datasets.get(value, value))
                if axis == "dataset"
                else axis_title(axis, value)
                for value in filter(None, self.values[axis])
            }
            names.append(heading(place[axis]))
            titles.append(every[place[axis]] if len(set(every.values())) == len(every) else names[-1])
        return names, titles

    def _section(self, section: Place, name: str, columns: Sequence[Place]) -> list[Row]:
        rows = {}
        for label in self.values["row"]:
            places = [{**section, **column, "row": label} for column in columns]
            if slots := [slot for place in places for slot in self._slots_at(place)]:
                entries = list(map(self._entry, places))
                marks = (" (oracle)" if label in self.oracles else "") + (" ‡" if slots[0].has_other_recipe else "")
                if not slots[0].methods:
                    entries, marks = [Entry(published=entry.published) for entry in entries], " †"
                cite = self.declared[label].cite if label in self.declared else ""
                rows[label] = Row(label + marks, slots[0].weights, entries, name, cite=cite)
        if self.suite.gain and all(label in rows for label in self.suite.gain):
            gains = []
            for column, better, base in zip(columns, *(rows[label].entries for label in self.suite.gain), strict=True):
                published = better.published and self._quoted({**section, **column, "row": "Gain"})
                gains.append(dataclasses.replace(minus(better, base), published=published))
            return [*ranked(list(rows.values()), self.view), Row("Gain", "raw", gains, name, is_method=False)]
        return ranked(list(rows.values()), self.view)

    def _entry(self, place: Place) -> Entry:
        slots, shares, metric = self._slots_at(place), self._covered(place), place["metric"]
        if not slots:  # another run of the suite may have had this column, and not this row
            settings = self.declared[place["row"]].settings if place["row"] in self.declared else []
            return Entry(text="missing" if shares and (not settings or place["setting"] in settings) else "")
        if metric in LABEL_COUNTS:
            entry = average([self._count([s for s in slots if s.proportion == share], metric) for share in shares])
        else:
            conditions = [self.conditions.get((*slots[0].key[1:4], share), Condition([])) for share in shares]
            entry = score(conditions, place["row"], self.view, metric, slots[0].weights)
            # A row with values of its own may have trained unlike the others.
            alike = frozenset(self.ranked_under.get(id(record)) for record in entry.records)
            entry.peers = None if slots[0].has_other_recipe else (slots[0].weights, metric, alike)
        declared = set(self.suite.proportions_on(place["dataset"]))
        if shares == declared if place["proportion"] == AVERAGE else shares - {None} <= declared:
            entry.published = self._quoted(place)
        return entry

    def _quoted(self, place: Place) -> str | None:
        """Only a figure of the same metric and weights may stand beside ours."""
        suite, row = self.suite, self.declared.get(place["row"])
        has_other_weights = self.view.weights not in (None, suite.weights) and not (row and row.weights)
        if place["metric"] not in suite.metrics or has_other_weights:
            return None
        if row and row.figures:
            return self._users_figure(place, suite.quoted_figures(row))
        is_declared = place["dataset"] in suite.datasets and place["setting"] in suite.settings
        if not (self.paper and is_declared and (row or place["row"] in ("Gain", ""))):
            return None
        backbone = place["backbone"] if place["backbone"] in suite.backbones else next(iter(suite.backbones), "")
        return self.paper.figure({**place, "backbone": backbone})

    def _users_figure(self, place: Place, figures: Mapping[tuple[Any, ...], str]) -> str | None:
        """Where a dataset and setting have one proportion, a figure may name it or not."""
        shares = self.shares[place["dataset"], place["setting"]]
        is_only = len(shares) == 1 and place["proportion"] != AVERAGE
        for share in [*shares, None] if is_only else [place["proportion"]]:
            for dataset in self.suite.datasets:
                key = place["backbone"], dataset, place["setting"], share, place["metric"]
                if place["dataset"] in (normalise(dataset), normalise(Path(dataset).stem)) and key in figures:
                    return figures[key]
        return None

    def _count(self, slots: Sequence[Placement], metric: str) -> Entry:
        values = {}
        for slot in slots:
            if mask := slot.mask:
                known = mask.positives + mask.negatives
                part = mask.positives if metric.startswith("positive") else known
                values[slot.seed] = 100 * part / (known + mask.unknown) if metric.endswith("%") else part
        text = f"{len(values)} of {len(self.seeds)} seeds" if len(values) < len(self.seeds) else ""
        return Entry(values, text if values else "missing", digits=2 if metric.endswith("%") else 0)


def _ordered(values: Iterable[Any], declared: Sequence[Any]) -> list[Any]:
    """Each once: in the suite's order, then those that it does not name."""
    return sorted(dict.fromkeys(values), key=lambda value: [*declared, value].index(value))
