"""A suite's results in the shape of its table, with the paper's figures beside them."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plbench.base.names import normalise
from plbench.results.comparability import training_key
from plbench.results.layout import AVERAGE, LABEL_COUNTS
from plbench.results.runs import Placement, Run
from plbench.results.schema import Result
from plbench.results.titles import dataset_title

from ..conditions import Condition
from ..narrowing import shared_seeds, with_placements
from ..papers import axis_title, heading, published_tables
from .captions import describe_seeds_left_out
from .entries import average, entries, map_entry, rank
from .model import Entry, ReportOptions, Row, Table
from .suite_captions import suite_caption, suite_summary

_AXES = ("backbone", "dataset", "setting", "proportion", "metric")
Place = Mapping[str, Any]
"""A value on some of the axes, and perhaps a row."""


def suite_tables(run: Run, records: Mapping[str, Result], view: ReportOptions) -> list[Table]:
    """Its table; and the paper's on its own, if none of those figures has a place in it."""
    seeds = {slot.seed for slot in run.slots}
    run = _as_chosen(run, view)
    builder = _Builder(run, records, view)
    table = builder.table()
    quoted = any(row.has_quotes for row in table.rows)
    paper = builder.paper
    table.caption = suite_caption(run, records, view, table, paper, builder.oracles)
    table.summary = suite_summary(run, records, view, table)
    if left_out := sorted(seeds - set(builder.seeds)):
        table.caption.append(describe_seeds_left_out(left_out))
    if paper and (quoted or not paper.figures):
        table.caption += paper.caption
    return [table, paper.table()] if paper and paper.figures and not quoted else [table]


def _as_chosen(run: Run, view: ReportOptions) -> Run:
    """On the seeds that its rows share, and with the reader's weights in each row that names none of its own."""
    seeds: dict[tuple[Any, ...], set[int]] = {}
    for slot in run.slots:
        seeds.setdefault(slot.key[:-1], set()).add(slot.seed)
    shared = shared_seeds(list(seeds.values()))
    is_narrowed = not view.has_chosen_seeds and all(own & shared for own in seeds.values())
    slots = [slot for slot in run.slots if slot.seed in shared or not is_narrowed]
    if view.weights:
        fixed = {row.label for row in run.suite.all_rows if row.weights}
        slots = [slot if slot.row in fixed else slot.model_copy(update={"weights": view.weights}) for slot in slots]
    return with_placements(run, slots)


class _Builder:
    def __init__(self, run: Run, records: Mapping[str, Result], view: ReportOptions) -> None:
        self.run, self.suite, self.view = run, run.suite, view
        self.paper = published_tables().get(run.name) if run.built_in else None
        self.by_id = records
        self.seeds = sorted({slot.seed for slot in run.slots})
        self.slots: dict[tuple[Any, ...], dict[float | None, list[Placement]]] = {}
        for slot in run.slots:
            key = slot.row, slot.backbone, slot.dataset, slot.setting
            self.slots.setdefault(key, {}).setdefault(slot.proportion, []).append(slot)
        declared = {
            "row": [row.label for row in self.suite.all_rows],
            "backbone": self.suite.backbones,
            "dataset": self.suite.datasets,
            "setting": self.suite.settings,
        }
        self.values = {
            axis: _ordered((getattr(slot, axis) for slot in run.slots), own) for axis, own in declared.items()
        }
        self.values["metric"] = list(view.metrics if self.suite.rows and view.metrics else self.suite.metrics)
        self.declared = {row.label: row for row in self.suite.all_rows}
        self.shares: dict[tuple[str, str], set[float | None]] = {}
        for slot in run.slots:
            self.shares.setdefault((slot.dataset, slot.setting), set()).add(slot.proportion)
        self.values["proportion"] = self._proportions()
        self.across = list(dict.fromkeys(self.suite.across))
        self.down = [axis for axis in _AXES if axis not in self.across]
        self.oracles: set[str] = set()
        self.likeness: dict[int, Any] = {}
        """By the id of an entry: equal for those that may be ranked together."""

    def _proportions(self) -> list[Any]:
        """None stands for the one proportion that a dataset and setting have, or for their having none."""
        shown = "proportion" in self.suite.across
        if all(len(own) == 1 for own in self.shares.values()) and not shown and not self.suite.average:
            return [None]
        found = {share for own in self.shares.values() for share in own}
        shares = sorted(share for share in found if share) if shown or not self.suite.average else []
        return [*[None] * (None in found), *shares, *[AVERAGE] * (self.suite.average and found != {None})]

    def _find(self, place: Place) -> list[list[Placement]] | None:
        """The slots of each proportion that an entry covers. None if the suite has no such place."""
        own = self.slots.get((place["row"], place["backbone"], place["dataset"], place["setting"]))
        shares = self.shares.get((place["dataset"], place["setting"]), set())
        if place["proportion"] == AVERAGE:
            shares = shares - {None}
        elif self.values["proportion"] != [None]:
            shares = shares & {place["proportion"]}
        return [own.get(share, []) for share in shares] if own and shares else None

    def table(self) -> Table:
        sections, columns = (
            [dict(zip(axes, own, strict=True)) for own in itertools.product(*(self.values[axis] for axis in axes))]
            for axes in (self.down, self.across)
        )
        labels = self.values["row"]
        columns = [
            column
            for column in columns
            if any(self._find({**section, **column, "row": label}) for section in sections for label in labels)
        ]
        rows = [row for section in sections for row in self._section(section, columns)]
        named = [axis for axis in self.across if len(self.values[axis]) > 1 or axis in ("dataset", "proportion")]
        parts = [[heading(column[axis]) for axis in named if column[axis] is not None] for column in columns]
        names = [
            " ".join(own) or column.get("metric", self.values["metric"][0])
            for own, column in zip(parts, columns, strict=True)
        ]
        heads = [
            tuple(self._title(axis, column[axis]) for axis in named if column[axis] is not None) or (name,)
            for name, column in zip(names, columns, strict=True)
        ]
        dividing = [axis for axis in self.down if len(self.values[axis]) > 1]
        corner = ", ".join(dividing).capitalize()
        titles = {
            self._section_name(section): ", ".join(
                self._title(axis, section[axis]) for axis in dividing if section[axis]
            )
            for section in sections
        }
        title = self.run.name + (f": {self.suite.title}" if self.suite.title else "")
        table = Table(title, names, rows, [], name=self.suite.title, heads=heads, section_titles=titles)
        if self.suite.rows:
            return dataclasses.replace(table, section_corner=corner)
        only = self.values["dataset"][0]
        rows = [Row(row.section or only, "raw", row.entries, is_method=False) for row in rows]
        return dataclasses.replace(table, rows=rows, corner=corner or "Dataset")

    def _title(self, axis: str, value: Any) -> str:
        """For people, unless that would make two places look alike."""
        titles = {
            own: dataset_title(self.run.datasets.get(own, own)) if axis == "dataset" else axis_title(axis, own)
            for own in self.values[axis]
            if own is not None
        }
        return titles[value] if len(set(titles.values())) == len(titles) else heading(value)

    def _section_name(self, section: Place) -> str:
        return ", ".join(heading(value) for axis, value in section.items() if len(self.values[axis]) > 1 and value)

    def _section(self, section: Place, columns: Sequence[Place]) -> list[Row]:
        name, rows = self._section_name(section), {}
        for label in self.values["row"]:
            places = [{**section, **column, "row": label} for column in columns]
            slots = [slot for place in places for own in self._find(place) or () for slot in own]
            if slots:
                own = [self._entry(place) for place in places]
                marks = " (oracle)" * (label in self.oracles) + " ‡" * slots[0].own_recipe
                if not slots[0].methods:
                    own, marks = [Entry(published=entry.published) for entry in own], " †"
                cite = self.declared[label].cite if label in self.declared else ""
                rows[label] = Row(label + marks, slots[0].weights, own, name, cite=cite)
        for stack in zip(*(row.entries for row in rows.values()), strict=True):
            alike: dict[Any, list[Entry]] = {}
            for entry in stack:
                if id(entry) in self.likeness:
                    alike.setdefault(self.likeness[id(entry)], []).append(entry)
            for group in alike.values():
                rank(group, self.view)
        if self.suite.gain and all(label in rows for label in self.suite.gain):
            better, base = (rows[label].entries for label in self.suite.gain)
            gains = [_gain(*pair) for pair in zip(better, base, strict=True)]
            for entry, own_entry, column in zip(gains, better, columns, strict=True):
                entry.published = own_entry.published and self._quoted({**section, **column, "row": "Gain"})
            return [*rows.values(), Row("Gain", "raw", gains, name, is_method=False)]
        return list(rows.values())

    def _entry(self, place: Place) -> Entry:
        found = self._find(place)
        if found is None:  # another run of the suite may have had this column, and not this row
            rows = [row for row in self.suite.all_rows if row.label == place["row"] and row.settings]
            applies = not rows or place["setting"] in rows[0].settings
            known = (place["dataset"], place["setting"]) in self.shares
            return Entry(text="missing" if applies and known and not self._has_others(place) else "")
        parts = [self._measure(slots, place["metric"]) for slots in found]
        entry = parts[0] if len(parts) == 1 else average(parts)
        if len({part.text for part in parts}) == 1 and not parts[0].values:
            entry = Entry(text=parts[0].text, records=[record for part in parts for record in part.records])
        entry.digits = parts[0].digits
        slots = [slot for own in found for slot in own]
        if entry.is_whole and place["metric"] not in LABEL_COUNTS and not slots[0].own_recipe:
            masks = frozenset(record.mask.hash for record in entry.records)
            self.likeness[id(entry)] = slots[0].weights, masks, frozenset(map(training_key, entry.records))
        shares, declared = (
            self.shares[place["dataset"], place["setting"]],
            set(self.suite.proportions_on(place["dataset"])),
        )
        covered = {place["proportion"]} if isinstance(place["proportion"], float) else shares - {None}
        if covered == declared if place["proportion"] == AVERAGE else covered <= declared:
            entry.published = self._quoted(place)
        return entry

    def _has_others(self, place: Place) -> bool:
        """Whether its dataset and setting lack only this proportion, which is then no gap."""
        shares = self.shares[place["dataset"], place["setting"]]
        return self.values["proportion"] != [None] and place["proportion"] not in (*shares, AVERAGE)

    def _quoted(self, place: Place) -> str | None:
        """Only a figure of the same metric and weights may stand beside ours."""
        suite, row = self.suite, self.declared.get(place["row"])
        has_other_weights = self.view.weights not in (None, suite.weights) and not (row and row.weights)
        if place["metric"] not in suite.metrics or has_other_weights:
            return None
        if row and row.figures:
            return self._own_figure(place, suite.quoted_figures(row))
        if not (self.paper and place["dataset"] in suite.datasets and place["setting"] in suite.settings):
            return None
        if place["row"] not in ("Gain", "", *(row.label for row in suite.all_rows)):
            return None
        backbone = place["backbone"] if place["backbone"] in suite.backbones else next(iter(suite.backbones), "")
        return self.paper.figure({**place, "backbone": backbone})

    def _own_figure(self, place: Place, figures: Mapping[tuple[Any, ...], str]) -> str | None:
        """Where a dataset and setting have one proportion, a figure may name it or not."""
        shares = self.shares[place["dataset"], place["setting"]]
        is_only = len(shares) == 1 and place["proportion"] != AVERAGE
        for share in [*shares, None] if is_only else [place["proportion"]]:
            for dataset in self.suite.datasets:
                is_this = place["dataset"] in (normalise(dataset), normalise(Path(dataset).stem))
                key = place["backbone"], dataset, place["setting"], share, place["metric"]
                if is_this and key in figures:
                    return figures[key]
        return None

    def _measure(self, slots: Sequence[Placement], metric: str) -> Entry:
        if not slots:
            return Entry(text="missing")
        if metric in LABEL_COUNTS:
            return self._count(slots, metric)
        label, weights, methods = slots[0].row, slots[0].weights, slots[0].methods
        trials: dict[int, list[Result]] = {seed: [] for seed in self.seeds}
        trials |= {slot.seed: [self.by_id[cell] for cell in slot.cells if cell in self.by_id] for slot in slots}
        condition, view = Condition([record for own in trials.values() for record in own], {label: trials}), self.view
        if len(methods) > 1 and any(not record.has_validation for record in condition.records):
            view = dataclasses.replace(view, rule=dataclasses.replace(view.rule, split="test", criterion="mAP"))
        if len(methods) > 1 and view.rule.split == "test":
            self.oracles.add(label)
        entry = (
            map_entry(condition, label, weights, view)
            if metric == "mAP"
            else entries(condition, label, weights, view, [metric])[0]
        )
        finished = min(len({item.method.name for item in own if item.status == "done"}) for own in trials.values())
        if entry.is_whole and finished < len(methods):
            entry.text = f"{finished} of {len(methods)} methods"
        return entry

    def _count(self, slots: Sequence[Placement], metric: str) -> Entry:
        values = {}
        for slot in slots:
            if mask := slot.mask:
                known = mask.positives + mask.negatives
                part = mask.positives if metric.startswith("positive") else known
                values[slot.seed] = 100 * part / (known + mask.unknown) if metric.endswith("%") else part
        text = (
            "missing" if not values else f"{len(values)} of {len(self.seeds)} seeds" * (len(values) < len(self.seeds))
        )
        return Entry(values, text, digits=2 if metric.endswith("%") else 0)


def _ordered(found: Iterable[Any], declared: Sequence[Any]) -> list[Any]:
    """Each once: in the suite's order, then those that it does not name."""
    distinct = dict.fromkeys(found)
    return [
        *(value for value in declared if value in distinct),
        *(value for value in distinct if value not in declared),
    ]


def _gain(better: Entry, base: Entry) -> Entry:
    if not (better.is_whole and base.is_whole):
        return Entry(text="incomplete")
    values = {seed: value - base.values[seed] for seed, value in better.values.items()}
    return Entry(values, records=[*better.records, *base.records], is_gain=True)
