"""A suite's results in the shape of its table, with the paper's figures beside them."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plbench.base.errors import InputError
from plbench.base.names import normalise
from plbench.results.layout import AVERAGE, LABEL_COUNTS, SuiteRow
from plbench.results.runs import Placement, SuiteRun
from plbench.results.schema import Result

from ..comparison import shared_seeds
from ..conditions import Condition, arrange, conditions_of, in_words, rule_among_methods
from ..entries import Entry, average, minus
from ..papers import axis_title, heading, paper_of
from .captions import captioned, describe_seeds_left_out
from .model import Head, ReportOptions, Row, Table
from .pivot import minus_baseline, ranked, score
from .suite_runs import describe_quotes, describe_run, in_order, records_of, rows_of, values_on

_AXES = ("backbone", "dataset", "setting", "proportion", "metric")
Place = Mapping[str, Any]
"""A value on some of the axes, and perhaps a row."""


def suite_tables(run: SuiteRun, records: Mapping[str, Result], view: ReportOptions, suffix: str) -> list[Table]:
    """Its table, the differences if a row is the baseline, and the paper's table if that has no place in ours."""
    seeds: dict[tuple[Any, ...], set[int]] = {}
    for placement in run.slots:
        seeds.setdefault(placement.key[:-1], set()).add(placement.seed)
    left_out = set() if view.has_chosen_seeds else set(values_on(run, "seed")) - shared_seeds(list(seeds.values()))
    run = run.model_copy(update={"slots": [placement for placement in run.slots if placement.seed not in left_out]})
    layout = _Layout(run, records, view)
    table, paper, metrics = ranked(layout.table(), view), paper_of(run), layout.values["metric"]
    is_quoted_apart = paper and paper.figures and not any(row.has_quotes for row in table.rows)
    notes = [*describe_run(run, records, view, metrics), *describe_seeds_left_out(left_out)]
    table.caption = [*describe_quotes(run, table), *run.suite.notes]
    table.caption += paper.caption if paper and not is_quoted_apart else []
    tables, baseline = [table], baseline_label(run, view.baseline)
    if layout.boards and (bases := [row for row in table.rows if row.label.removesuffix(" (oracle)") == baseline]):
        differences = minus_baseline(table, bases[0].label, view)
        differences.title += f": {in_words(metrics)} minus {baseline}"
        differences.name += f": {in_words(metrics)} minus {bases[0].shown.title}"
        tables += [differences] if differences.rows else []
    for ours in tables:
        ours.caption[:0] = notes
        captioned(ours, layout.boards, view, metrics).add_to_title(suffix)
    return [*tables, paper.table()] if paper and is_quoted_apart else tables


def baseline_label(run: SuiteRun, baseline: str | None) -> str | None:
    """The row with this label, or else the one row of this method with the suite's own weights."""
    name = normalise(baseline or "")
    ranked_rows = [row for row in rows_of(run).values() if row.methods and not row.has_other_recipe]
    rows = [row.row for row in ranked_rows if normalise(row.row) == name]
    rows = rows or [row.row for row in ranked_rows if (row.methods, row.weights) == ([name], run.suite.weights)]
    if len(rows) > 1:
        raise InputError(f"The baseline {baseline} has several rows. Name one, such as --baseline '{min(rows)}'.")
    return min(rows, default=None)


class _Layout:
    """Lays a run's conditions out on its suite's axes: some go across, and the others divide the rows into sections."""

    def __init__(self, run: SuiteRun, records: Mapping[str, Result], view: ReportOptions) -> None:
        self.run, self.suite, self.view = run, run.suite, view
        self.declared, self.seeds = {row.label: row for row in self.suite.all_rows}, sorted(values_on(run, "seed"))
        self.rows = rows_of(run)
        alike = [placement for placement in run.slots if not placement.has_other_recipe]
        self.boards = arrange(records_of(alike, records), view.rule)
        self.ranked_under = {id(record): peers for peers in conditions_of(self.boards) for record in peers.records}
        self.placements: dict[tuple[Any, ...], list[Placement]] = {}
        """By row, backbone, dataset and setting."""
        self.shares: dict[tuple[str, str], set[float | None]] = {}
        self.conditions: dict[tuple[Any, ...], Condition] = {}
        contenders = {label: len(row.methods) for label, row in self.rows.items()}
        for placement in run.slots:
            self.placements.setdefault(placement.key[:4], []).append(placement)
            self.shares.setdefault((placement.dataset, placement.setting), set()).add(placement.proportion)
            condition = self.conditions.setdefault(placement.key[1:5], Condition([], contenders=contenders))
            by_seed = condition.trials.setdefault(placement.row, {seed: [] for seed in self.seeds})
            by_seed[placement.seed] = records_of([placement], records)
        self.values = {axis: in_order(values_on(run, axis), getattr(self.suite, f"{axis}s")) for axis in _AXES[:3]}
        self.values["row"] = in_order(self.rows, list(self.declared))
        self.values["proportion"] = self._proportions()
        self.values["metric"] = list(view.metrics if self.suite.rows and view.metrics else self.suite.metrics)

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

    def _placed_at(self, place: Place) -> list[Placement]:
        key = place["row"], place["backbone"], place["dataset"], place["setting"]
        return self.placements.get(key, []) if self._covered(place) else []

    def _places(self, axes: Sequence[str]) -> list[Place]:
        combinations = itertools.product(*(self.values[axis] for axis in axes))
        return [dict(zip(axes, values, strict=True)) for values in combinations]

    def table(self) -> Table:
        across, title = list(dict.fromkeys(self.suite.across)), self.suite.title
        down = [axis for axis in _AXES if axis not in across]
        lines = self._places([*down, "row"])
        columns = [head for head in self._places(across) if any(self._placed_at({**line, **head}) for line in lines)]
        named = [axis for axis in across if len(self.values[axis]) > 1 or axis in ("dataset", "proportion")]
        dividing = [axis for axis in down if len(self.values[axis]) > 1]
        names, heads = zip(*(self._names(column, named, self.values["metric"][0]) for column in columns), strict=True)
        table = Table(self.run.name + (title and f": {title}"), list(map(" ".join, names)), [], name=title, heads=heads)
        table.latex_labels = {row.label: row.latex for row in self.suite.all_rows if row.latex}
        for section in self._places(down):
            name, table.section_titles[name] = map(", ".join, self._names(section, dividing, ""))
            table.rows += self._section(section, name, columns)
        if self.suite.rows:
            table.section_corner = ", ".join(dividing).capitalize()
        else:  # each section is one line of label counts
            table.corner = ", ".join(dividing).capitalize() or "Dataset"
            table.rows = [Row(row.section or self.values["dataset"][0], "raw", row.entries) for row in table.rows]
        return table

    def _names(self, place: Place, axes: Sequence[str], default: str) -> tuple[Head, Head]:
        """Its values on these axes for programs, and for people unless that would make two places look alike."""
        names, titles = [], []
        for axis in (axis for axis in axes if place[axis]):
            every = {name: axis_title(axis, self.run.datasets.get(name, name)) for name in self.values[axis] if name}
            names.append(heading(place[axis]))
            titles.append(every[place[axis]] if len(set(every.values())) == len(every) else names[-1])
        return tuple(names or [default]), tuple(titles or [default])

    def _section(self, section: Place, name: str, columns: Sequence[Place]) -> list[Row]:
        rows = {}
        for label in self.values["row"]:
            places = [{**section, **column, "row": label} for column in columns]
            if any(map(self._placed_at, places)):
                row, entries = self.rows[label], list(map(self._entry, places))
                cells = (record for entry in entries for record in entry.records)
                is_oracle = len(row.methods) > 1 and rule_among_methods(cells, self.view.rule).split == "test"
                marks = (" (oracle)" if is_oracle else "") + (" ‡" if row.has_other_recipe else "")
                if not row.methods:
                    entries, marks = [Entry(published=entry.published) for entry in entries], " †"
                rows[label] = Row(label + marks, self._weights(label), entries, name, cite=self._declared(label).cite)
        if not (self.suite.gain and all(label in rows for label in self.suite.gain)):
            return list(rows.values())
        gains = []
        for column, better, base in zip(columns, *(rows[label].entries for label in self.suite.gain), strict=True):
            published = better.published and self._quoted({**section, **column, "row": "Gain"})
            gains.append(dataclasses.replace(minus(better, base), published=published))
        return [*rows.values(), Row("Gain", "raw", gains, name, is_method=False)]

    def _declared(self, label: str) -> SuiteRow:
        """A row that was added by a flag has the defaults."""
        return self.declared.get(label) or SuiteRow.model_construct(label=label)

    def _weights(self, label: str) -> str:
        """The reader's, in a row that names none of its own."""
        return self._declared(label).weights or self.view.weights or self.rows[label].weights

    def _entry(self, place: Place) -> Entry:
        placed, shares, metric = self._placed_at(place), self._covered(place), place["metric"]
        if not placed:  # another run of the suite may have had this column, and not this row
            settings = self._declared(place["row"]).settings or [place["setting"]]
            return Entry(text="missing" if shares and place["setting"] in settings else "")
        if metric in LABEL_COUNTS:
            entry = average([self._count([s for s in placed if s.proportion == share], metric) for share in shares])
        else:
            conditions = [self.conditions.get((*placed[0].key[1:4], share), Condition([])) for share in shares]
            view = self.view.of(self._weights(place["row"]), metric)
            entry = score(conditions, place["row"], view)
            # A row with values of its own may have trained unlike the others.
            alike = frozenset(self.ranked_under.get(id(record)) for record in entry.records)
            entry.peers = None if placed[0].has_other_recipe else (view.weights, metric, alike)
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
        if not ((paper := paper_of(self.run)) and is_declared and (row or place["row"] in ("Gain", ""))):
            return None
        backbone = place["backbone"] if place["backbone"] in suite.backbones else next(iter(suite.backbones), "")
        return paper.figure({**place, "backbone": backbone})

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

    def _count(self, placed: Sequence[Placement], metric: str) -> Entry:
        values = {}
        for placement in placed:
            if mask := placement.mask:
                known = mask.positives + mask.negatives
                part = mask.positives if metric.startswith("positive") else known
                values[placement.seed] = 100 * part / (known + mask.unknown) if metric.endswith("%") else part
        text = f"{len(values)} of {len(self.seeds)} seeds" if len(values) < len(self.seeds) else ""
        return Entry(values, text if values else "missing", digits=self.view.digits if metric.endswith("%") else 0)
