"""From a grid to its cells. Whatever can be found wrong is found here, before any training."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..base.console import count, say, warn
from ..base.errors import InputError
from ..base.files import PathName, user_path
from ..base.names import normalise
from ..base.options import resolve
from ..data.dataset import BUILT_IN_DATASET, DatasetReader
from ..data.loading import find_readers, load
from ..data.settings import SETTINGS, Setting
from ..method.interface import Method
from ..method.objective import prepare
from ..method.registry import METHODS
from ..models.backbone import UNTRAINED, Backbone, describe_backbone
from ..recipes import Recipe, fitted_to
from ..results.metrics import can_rank
from ..results.schema import Origin
from ..suites.description import MOST_GRID_CELLS, Grid
from ..training.streams import batch_edges
from .assignments import Assignments
from .cells import Cell, Data, MaskedLabels, Prepared, hold_out, labelled_rows
from .trials import Trial, Tuning

PROPORTIONS = (0.1, 0.5, 0.9)


@dataclass
class Shared:
    """What the parts of one grid read, draw and say only once."""

    quiet: bool = False
    """Whether to keep silent about training."""
    data: dict[Any, Data] = field(default_factory=dict)
    masks: dict[Any, MaskedLabels] = field(default_factory=dict)
    backbones: dict[Any, Backbone] = field(default_factory=dict)
    prepared: dict[Any, Prepared] = field(default_factory=dict)
    announced: set[Any] = field(default_factory=set)


def plan_cells(grid: Grid) -> list[Cell]:
    if not grid.methods:
        raise InputError(
            "Say what to run: --methods apl,splc, or --suite bdl-table1, or --datasets labels.csv alone to compare a "
            "shortlist on your own table. `plbench list` shows the names."
        )
    grid = grid.replace(
        datasets=grid.datasets or [BUILT_IN_DATASET],
        proportions=grid.proportions or PROPORTIONS,
        seeds=grid.seeds or [0],
    )
    return distinct_cells(Planner(grid, Shared()).cells())


class Planner:
    """Building one checks a grid, and reads no data.

    If it is part of a larger grid, `other_owners` are that grid's plugins, whose values it may hold too.
    """

    def __init__(
        self, grid: Grid, shared: Shared, readers: Sequence[DatasetReader] = (), other_owners: Sequence[str] = ()
    ) -> None:
        self.grid, self.shared = grid, shared
        self.methods = METHODS.expand(grid.methods)
        self.readers = readers or find_readers(grid.datasets, grid.label_values)
        self.settings = {reader: SETTINGS.expand(grid.settings or reader.default_settings) for reader in self.readers}
        staged = {stage.name: stage for method in self.methods for stage in stages_of(method)}
        others = [*{setting for settings in self.settings.values() for setting in settings}, *self.readers]
        self.given = Assignments(grid.values, [*staged.values(), *others], others=other_owners)
        self.swept = Assignments(grid.sweep, self.methods, "--sweep", other_owners)
        self.sources = {name: method.source.hash() for name, method in staged.items()}
        self.first_stages = {normalise(method.first_stage or "") for method in METHODS.all().values()}
        # The quick checks all come before the first slow one.
        for plugin in others:
            resolve(plugin.name, plugin.options, self.given.of(plugin))
        tuning = Tuning(grid, self.given, self.swept)
        self.trials = {
            (reader, method, seed): tuning.trials(reader, method, seed)
            for reader in self.readers
            for method in self.methods
            for seed in grid.seeds
        }
        cells = sum(len(trials) * len(self._conditions(reader)) for (reader, _, _), trials in self.trials.items())
        if cells > MOST_GRID_CELLS:
            raise InputError(f"This grid has {cells:,} cells, and the limit is {MOST_GRID_CELLS:,}. Run it in parts.")

    def _conditions(self, reader: DatasetReader) -> list[tuple[Setting, float | None]]:
        return [
            (setting, proportion)
            for setting in self.settings[reader]
            for proportion in (self.grid.proportions if setting.has_proportion else [None])
        ]

    def cells(self) -> Iterator[Cell]:
        for reader in self.readers:
            data, recipe = self.read(reader), self.trials[reader, self.methods[0], self.grid.seeds[0]][0].recipe
            self._announce(data, self._fitted(reader, recipe))
            for seed in self.grid.seeds:
                for setting, proportion in self._conditions(reader):
                    mask, origin = self._mask(data, setting, proportion, seed, recipe), self._origin(reader, setting)
                    for method in self.methods:
                        for trial in self.trials[reader, method, seed]:
                            fitted = trial._replace(recipe=self._fitted(reader, trial.recipe))
                            yield self._cell(data, mask, seed, method, fitted, origin)

    def _fitted(self, reader: DatasetReader, recipe: Recipe) -> Recipe:
        """A table may have any size. The trials of a sweep must not differ in more than it varies."""
        if not reader.is_table or "batch_size" in self.swept.recipe:
            return recipe
        images = max(1, round(len(self.read(reader).dataset.train) * (1 - recipe.validation)))
        return fitted_to(recipe, images, {*self.given.recipe, *self.swept.recipe})

    def _announce(self, data: Data, recipe: Recipe) -> None:
        backbone = self._backbone(recipe)
        network = backbone.name + (", untrained" if backbone.weights_hash == UNTRAINED else "")
        held_out = f", {recipe.validation:.0%} held out for validation" if recipe.validation else ""
        length = count(recipe.epochs, "epoch")
        message = f"{data.name}: recipe {recipe.name} ({network}, {recipe.image_size} px, {length}{held_out})"
        if not self.shared.quiet and message not in self.shared.announced:
            self.shared.announced.add(message)
            say(message)
            _warn_of_idle_average(recipe, round(len(data.dataset.train) * (1 - recipe.validation)))

    def _mask(self, data: Data, setting: Setting, proportion: float | None, seed: int, recipe: Recipe) -> MaskedLabels:
        options = resolve(setting.name, setting.options, self.given.of(setting))
        key = data, setting, repr(options), proportion, seed, recipe.validation, recipe.labelled_only
        if key not in self.shared.masks:
            source = setting.source.hash()
            description = {"name": setting.name, "proportion": proportion, "options": options, "source": source}
            training, validation = hold_out(data.dataset, recipe.validation, seed)
            visible = setting.hide(data.dataset, proportion, seed, options)
            training = labelled_rows(visible, training) if recipe.labelled_only else training
            notes = setting.notes(data.dataset, options)
            self.shared.masks[key] = MaskedLabels(description, notes, visible, training, validation)
        return self.shared.masks[key]

    def _backbone(self, recipe: Recipe) -> Backbone:
        key = recipe.backbone, recipe.image_size, recipe.freeze
        if key not in self.shared.backbones:
            self.shared.backbones[key] = describe_backbone(recipe, self.grid.weights, not self.grid.dry_run)
        return self.shared.backbones[key]

    def _prepared(self, data: Data, method: Method, trial: Trial) -> Prepared:
        backbone = self._backbone(trial.recipe)
        key = (
            data,
            id(backbone),
            repr([(piece.target, piece.arguments(trial.options)) for piece in method.preparations]),
        )
        if key not in self.shared.prepared:
            values = prepare(method, trial.options, data.dataset.classes, backbone, not self.grid.dry_run)
            self.shared.prepared[key] = Prepared.of(values)
        return self.shared.prepared[key]

    def read(self, reader: DatasetReader) -> Data:
        options = resolve(reader.name, reader.options, self.given.of(reader))
        key = reader, repr(options)
        if key not in self.shared.data:
            self.shared.data[key] = self._load(reader, options)
        return self.shared.data[key]

    def _load(self, reader: DatasetReader, options: Mapping[str, Any]) -> Data:
        dataset, *hashes = load(reader, self.grid.root, options, skip_bad_images=self.grid.skip_bad_images)
        sizes = (
            f"{len(dataset.train):,} training and {len(dataset.test):,} test images, {len(dataset.classes):,} classes"
        )
        say("; ".join([f"{reader.name}: {sizes}", *dataset.notes]))
        if not can_rank(dataset.test.labels):
            warn(f"The test labels of {reader.name} lack known negatives or positives, so nothing is ranked on them.")
        return Data(reader.name, reader.family, options, dataset, *hashes)

    def _origin(self, reader: DatasetReader, setting: Setting) -> Origin:
        def absolute(path: PathName | None) -> str | None:
            return str(user_path(path).absolute()) if path else None

        grid = self.grid
        return Origin(
            table=absolute(getattr(reader, "path", None)),
            data_root=absolute(grid.data_root),
            weights=None if str(grid.weights).lower() == UNTRAINED else absolute(grid.weights),
            label_values=grid.label_values if reader.is_table else None,
            skip_bad_images=grid.skip_bad_images,
            plugins=[str(absolute(name)) if user_path(name).is_file() else name for name in grid.plugins],
            given={"dataset": sorted(self.given.of(reader)), "setting": sorted(self.given.of(setting))},
        )

    def _cell(self, data: Data, mask: MaskedLabels, seed: int, method: Method, trial: Trial, origin: Origin) -> Cell:
        first_stage = None
        if method.first_stage:
            earlier = METHODS.get(method.first_stage)
            options = earlier.resolve_options(data.family, self.given.of(earlier))
            tuned = {name: span for name, span in trial.tuned.items() if "." not in name}
            first_stage = self._cell(data, mask, seed, earlier, Trial(trial.recipe, options, tuned), origin)
        return Cell(
            data=data,
            mask=mask,
            seed=seed,
            recipe=trial.recipe,
            backbone=self._backbone(trial.recipe),
            method=method,
            options=trial.options,
            prepared=self._prepared(data, method, trial),
            tuned=trial.tuned,
            source_hash=self.sources[method.name],
            gives_prior=method.name in self.first_stages,
            first_stage=first_stage,
            origin=origin,
        )


def distinct_cells(cells: Iterable[Cell]) -> list[Cell]:
    """Each cell once, with a mark on the first stages that are not also cells of the grid."""
    asked_for = {cell.id: cell for cell in cells}

    def marked(cell: Cell) -> Cell:
        earlier = marked(cell.first_stage) if cell.first_stage else None
        if earlier is None and cell.id in asked_for:
            return cell
        return dataclasses.replace(cell, first_stage=earlier, requested=cell.id in asked_for)

    return [marked(cell) for cell in asked_for.values()]


def stages_of(method: Method) -> list[Method]:
    stages = [method]
    while name := stages[-1].first_stage:
        if METHODS.get(name) in stages:
            raise InputError(f"The first stages of {method.name} run in a circle through {name}. Break it.")
        stages.append(METHODS.get(name))
    return stages


def _warn_of_idle_average(recipe: Recipe, images: int) -> None:
    steps = recipe.epochs * (len(batch_edges(images, recipe.batch_size)) + 1)
    decay = recipe.ema_decay_for(steps)
    if decay and decay**steps > 0.5:
        warn(
            f"After {steps:,} steps at decay {decay}, the EMA is still mostly the initial model ({decay**steps:.0%}). "
            "Use --set ema_decay=auto, or train for longer."
        )
