"""A suite is labelled grids and a layout. This finds the grid of each place in its table, under the user's flags."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..base.console import format_values, warn
from ..base.errors import InputError, near_matches, unknown_name
from ..base.names import normalise
from ..data.loading import find_readers
from ..data.settings import SETTINGS
from ..method.registry import METHODS
from ..recipes import RECIPES, SMALL_NETWORK
from ..results.layout import SuiteRow
from ..results.runs import Placement, SuiteTable
from ..suites.description import Grid, canonical
from ..suites.suite_files import SuiteFile
from ..training.contract import TRAINING_REVISION
from .assignments import Assignments
from .building import CellBuilder, stages_of
from .plan import Planner
from .search import Request
from .variants import read_changes

# A suite with no rows needs its masks alone. They are planned as for this row, which never trains.
_COUNTING = SuiteRow(label="", method=["ai"], recipe="demo", backbone=SMALL_NETWORK)


class SuitePlan:
    """Building one checks every name and value, and reads no data.

    `flags` is the grid as the user gave it: its lists are empty where the suite is to decide.
    """

    def __init__(self, file: SuiteFile, flags: Grid, builder: CellBuilder) -> None:
        assert file.table is not None
        path, suite, added = file.path, file.table, flags.add_methods
        self.name, self.built_in, self.suite = path.stem, file.built_in, suite
        self.new_recipe = bool(flags.recipe) and normalise(flags.recipe or "") != normalise(suite.recipe or "")
        self.overrides = canonical(flags.values)
        self.backbone = str(self.overrides.pop("backbone", "")).lower()
        self.flags = flags.replace(backbone=None, sweep=canonical(flags.sweep))
        self.papers_sweep = canonical(file.grid.sweep) if file.built_in else {}
        if not suite.rows and (flags.methods or added):
            raise InputError(f"{self.name} counts labels and trains nothing. Drop --methods and --add-methods.")
        self.rows = self._rows(added) if suite.rows else [_COUNTING]
        # A table that a suite file names lies beside that file.
        declared = [str(path.parent / item) if (path.parent / item).is_file() else item for item in suite.datasets]
        self.datasets = {
            os.fspath(getattr(reader, "path", reader.name)): reader
            for reader in find_readers(flags.datasets or declared, flags.label_values)
        }
        self.settings = SETTINGS.expand(flags.settings or suite.settings)
        named = {normalise(name) for row in self.rows for name in row.method}
        self.absent = sorted(name for name in named if not _exists(name))
        methods = METHODS.expand(named - set(self.absent))
        stages = [stage for method in methods for stage in stages_of(method)]
        plugins = [*stages, *self.settings, *self.datasets.values()]
        Assignments(self.overrides, plugins)
        Assignments(self.flags.sweep, methods, "--sweep")
        read_changes(flags, methods)
        owners = [*suite.datasets, *suite.settings, *(name for row in suite.rows for name in row.method)]
        self.owners = [*map(normalise, owners), *(plugin.name for plugin in plugins)]
        self.builder, builder.quiet = builder, not suite.rows
        self.planners = list(self._planners())
        if not self.planners:
            raise InputError(
                f"These flags leave no row of {self.name} under any setting. Drop --settings or --methods."
            )
        self._report_absent()

    def _report_absent(self) -> None:
        unmarked = {normalise(name) for row in self.rows if not row.quoted for name in row.method} & set(self.absent)
        if unmarked:
            fix = "Add your own with --plugin FILE. For a row that only quotes a paper, write quoted = true."
            raise unknown_name(f"method in a row of {self.name}:", min(unmarked), METHODS.all(), fix)
        guesses = {
            normalise(name): near_matches(name, METHODS.all())
            for row in self.rows
            for name in row.method
            if normalise(name) in self.absent and not (self.built_in or row.figures)
        }
        if names := [f"{name} (did you mean {' or '.join(near)}?)" if near else name for name, near in guesses.items()]:
            warn(f"These methods are not registered, so their rows show as missing: {', '.join(names)}.")

    def _rows(self, added: Sequence[str]) -> list[SuiteRow]:
        """`--methods` keeps the rows with those labels or methods. A name that no row has is added."""
        declared = self.suite.all_rows

        def rows_called(name: str) -> list[SuiteRow]:
            return [
                row for row in declared if normalise(name) in (normalise(row.label), normalise(",".join(row.method)))
            ]

        kept = [row for name in self.flags.methods for row in rows_called(name)] if self.flags.methods else declared
        kept = [*kept, *(row for name in added for row in rows_called(name))]
        new = METHODS.expand(name for name in [*self.flags.methods, *added] if not rows_called(name))
        rows = [row for row in declared if row in kept]
        for name in (name for row in rows for name in canonical(row.each)):
            if name in self.overrides or name in self.flags.sweep:
                raise InputError(f"{self.name} has a row for each value of {name}. Drop it from --set and --sweep.")
        return rows + [SuiteRow(label=method.name, method=[method.name]) for method in new]

    def _planners(self) -> Iterator[tuple[Placement, Planner | None]]:
        suite, flags = self.suite, self.flags
        backbones = [self.backbone] if self.backbone or self.new_recipe else [name.lower() for name in suite.backbones]
        if len(backbones) > 1 and flags.weights and os.fspath(flags.weights).lower() != "none":
            raise InputError(f"{self.name} has {len(backbones)} backbones for one --weights file. Add --backbone NAME.")
        places = itertools.product(backbones or [""], self.datasets.values(), self.settings, self.rows)
        for backbone, reader, setting, row in places:
            if row.settings and setting.name not in map(normalise, row.settings):
                continue
            recipe, values = self._training(row, backbone)
            usual = _of_recipe(*self._training(None, backbone))
            shares = flags.proportions or suite.proportions_on(reader.name)
            present = [name for name in row.method if normalise(name) not in self.absent]
            declared = suite.proportions_on(reader.name) if setting.has_proportion else []
            if len(declared) > 1 and (setting.name, None) in [place[2:4] for place in suite.quoted_figures(row)]:
                raise InputError(f"A figure of {row.label} names no proportion. Add one, such as {declared[0]:.0%}.")
            for proportion, seed in itertools.product(
                shares if setting.has_proportion else [None], flags.seeds or suite.seeds
            ):
                slot = Placement(
                    row=row.label,
                    backbone=backbone,
                    dataset=reader.name,
                    setting=setting.name,
                    proportion=proportion,
                    seed=seed,
                    methods=[member for name in row.method for member in _members(name)],
                    weights=row.weights or suite.weights,
                    has_other_recipe=bool(suite.rows) and _of_recipe(recipe, values) != usual,
                )
                grid = flags.replace(
                    methods=present,
                    settings=[setting.name],
                    proportions=[proportion or 1.0],
                    seeds=[seed],
                    recipe=recipe,
                    overrides=values,
                )
                yield slot, Planner(grid, self.builder, [reader], self.owners) if present else None

    def _training(self, row: SuiteRow | None, backbone: str) -> tuple[str | None, dict[str, Any]]:
        """The recipe's name and the values to set: the suite's, under the row's, under the user's."""
        values = canonical(self.suite.set) | ({"backbone": backbone} if backbone else {})
        recipe = self.suite.recipe
        if row:
            if row.recipe:  # the suite's changes were to another recipe
                recipe = row.recipe
                values = {name: values[name] for name in values if "." in name or name == "backbone"}
            values |= canonical(row.set) | ({"backbone": row.backbone} if row.backbone else {})
        if self.new_recipe:
            # What makes a row that row stays: its method's values, what it varies, and the images that it sees.
            stay = {"labelled_only", *canonical(row.each if row else {})}
            recipe, values = self.flags.recipe, {name: values[name] for name in values if "." in name or name in stay}
        values |= self.overrides | ({"backbone": self.backbone} if self.backbone else {})
        if normalise(recipe or "") in RECIPES and values.get("backbone") == RECIPES[normalise(recipe or "")].backbone:
            del values["backbone"]
        return recipe, {name: value for name, value in values.items() if name not in self.flags.sweep}

    def unreadable(self) -> dict[str, str]:
        """For each dataset that cannot be read here, why."""
        problems: dict[str, str] = {}
        for slot, planner in self.planners:
            if planner and slot.dataset not in problems:
                try:
                    planner.read(planner.readers[0])
                except InputError as error:
                    problems[slot.dataset] = str(error)
        return problems

    def plan(self, without: Sequence[str] = ()) -> tuple[list[Request], SuiteTable]:
        """What to run, on all datasets but those in `without`, and the table that the results belong in."""
        requests: list[Request] = []
        for index, (slot, planner) in enumerate(self.planners):
            if planner and slot.dataset not in without:
                planned = list(planner.requests())
                requests += [item if item.variation else item._replace(slot=index) for item in planned]
                slot.mask = planned[0].cell.mask.description
        cells, versions = [request.cell for request in requests if not request.variation], self.builder.versions
        table = SuiteTable(
            name=self.name,
            built_in=self.built_in,
            suite=self.suite,
            changes=self._changes(),
            datasets={cell.data.name: cell.data.description for cell in cells},
            versions={
                "training code": str(TRAINING_REVISION),
                **{f"{cell.backbone.name} weights": cell.backbone.weights_hash for cell in cells},
                **{f"{setting.name} code": source for setting in self.settings if (source := versions.of(setting))},
            },
            slots=[slot for slot, _ in self.planners],
            select=self.flags.select,
            baseline=self.flags.baseline,
        )
        return requests if self.suite.rows else [], table

    def _changes(self) -> list[str]:
        flags, suite = self.flags, self.suite
        usual = RECIPES.get(normalise(suite.recipe or ""))
        backbones = [name.lower() for name in suite.backbones] or ([usual.backbone] if usual else [])
        changes = []
        if self.new_recipe:
            changes.append(
                f"recipe {normalise(flags.recipe or '')}" + (f", not {suite.recipe}" if suite.recipe else "")
            )
        if self.backbone and (self.backbone not in backbones or any(row.backbone for row in self.rows)):
            changes.append(f"backbone {self.backbone}")
        if self.overrides:
            changes.append(f"set {format_values(dict(sorted(self.overrides.items())))}")
        changes += [
            f"a sweep of {name} over {','.join(map(str, values))}"
            for name, values in sorted(flags.sweep.items())
            if values != self.papers_sweep.get(name)
        ]
        if flags.trials:
            changes.append(f"{flags.trials} trials of tuning")
        if flags.tune or flags.winners:
            changes.append("tuned hyperparameters")
        return changes


def _exists(name: str) -> bool:
    return all(part in METHODS.all() for member in METHODS.members(name) for part in member.split("+"))


def _members(name: str) -> list[str]:
    return [method.name for method in METHODS.expand([name])] if _exists(name) else [normalise(name)]


def _of_recipe(recipe: str | None, values: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    return recipe, {name: value for name, value in values.items() if "." not in name}
