"""From a grid to the cells that it asks for. Whatever can be found wrong is found here, before any training."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from ..base.arguments import MOST_GRID_CELLS
from ..base.console import count
from ..base.errors import InputError
from ..base.files import PathName, user_path
from ..base.options import resolve
from ..data.dataset import BUILT_IN_DATASET, DatasetReader
from ..data.loading import find_readers
from ..data.settings import SETTINGS, Setting
from ..method.interface import Method
from ..method.registry import METHODS
from ..models.backbone import GIVEN_FEATURES, UNTRAINED
from ..recipes import PHOTO_BACKBONE, Recipe
from ..results.info import Origin
from ..results.schema import SEARCHES_APART
from ..suites.description import DEFAULT_SEARCHES, Grid
from ..training.streams import batch_edges
from .assignments import Assignments
from .building import CellBuilder, Condition, Configuration, Files, stages_of
from .cells import Cell
from .configurations import Configurations
from .inputs import Data
from .search import Request, Search
from .tuning import FIRST_SEED, split_seeds, tuning_search
from .user_recipes import find_recipe
from .variants import read_changes, varied
from .winners import with_listed_winner

PROPORTIONS = (0.1, 0.5, 0.9)


def plan_grid(grid: Grid, builder: CellBuilder) -> list[Request]:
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
    return list(Planner(grid, builder).requests())


class Planner:
    """Building one checks a grid, and reads no data.

    If it is part of a larger grid, `other_owners` are that grid's plugins, whose values it may hold too.
    """

    def __init__(
        self, grid: Grid, builder: CellBuilder, readers: Sequence[DatasetReader] = (), other_owners: Sequence[str] = ()
    ) -> None:
        self.grid, self.builder, self.methods = grid, builder, METHODS.expand(grid.methods)
        self.readers = readers or find_readers(grid.datasets, grid.label_values)
        self.settings = {reader: SETTINGS.expand(grid.settings or reader.default_settings) for reader in self.readers}
        staged = {stage.name: stage for method in self.methods for stage in stages_of(method)}
        others = [*{setting for settings in self.settings.values() for setting in settings}, *self.readers]
        self.given = Assignments(grid.values, [*staged.values(), *others], others=other_owners)
        self.swept = Assignments(grid.sweep, self.methods, "--sweep", other_owners)
        self._changes = read_changes(grid, self.methods, other_owners)
        self._files = Files(grid.root, grid.weights, grid.skip_bad_images)
        self._names_backbone = bool(grid.weights or "backbone" in self.given.recipe | self.swept.recipe)
        self._searches = grid.searches or DEFAULT_SEARCHES
        # The quick checks all come before the first slow one.
        for plugin in others:
            resolve(plugin.name, plugin.options, self.given.of(plugin))
        for stage in staged.values():
            if (values := self.given.recipe_of(stage)) and stage not in self.methods and stage.name not in other_owners:
                raise InputError(f"{stage.name}.{min(values)} would have no effect: a first stage follows its method.")
        if grid.tune and max(grid.seeds) >= FIRST_SEED:
            raise InputError("--seeds names a seed that --tune searches on. Keep seeds below a billion.")
        self.configurations = Configurations(grid, self.given, self.swept)
        self._configurations_of = functools.cache(self.configurations.of)  # a grid may have very many cells
        self._refuse_large_grid()
        for reader, method in itertools.product(self.readers, self.methods):
            self.configured(reader, method, grid.seeds[0])

    def configured(self, reader: DatasetReader, method: Method, seed: int) -> list[Configuration]:
        """Only `--trials` draws other values for each seed."""
        return self._configurations_of(reader, method, seed if self.grid.trials else 0)

    def read(self, reader: DatasetReader) -> Data:
        return self.builder.data(reader, self.given.of(reader), self._files)

    def requests(self) -> Iterator[Request]:
        for reader in self.readers:
            data, seeds = self.read(reader), self.grid.seeds
            self._announce(data, self._fitted(reader, self.methods[0], seeds[0])[0].recipe)
            conditions = [
                Condition(data, setting, self.given.of(setting), share, self._files, self._origin(reader, setting))
                for setting, share in self._settings_and_proportions(reader)
            ]
            for seed, condition, method in itertools.product(seeds, conditions, self.methods):
                for configuration in self._fitted(reader, method, seed):
                    cell = self.builder.cell(condition, seed, method, configuration)
                    search = self._search(reader, condition, cell, configuration) if self.grid.tune else None
                    if self.grid.winners and not search:
                        fixed = [*self.given.recipe, *(f"{method.name}.{name}" for name in self.given.of(method))]
                        cell = with_listed_winner(cell, self.grid.winners, fixed, self.builder.warn_once)
                    yield Request(cell, search)
                    yield from self._variants(cell, search, condition, configuration)

    def _variants(
        self, whole: Cell, search: Search | None, condition: Condition, configuration: Configuration
    ) -> Iterator[Request]:
        for method, changed, variation in varied(whole, configuration, self._changes[whole.method.name]):
            if whole.data.dataset.train.num_features:
                changed = changed._replace(recipe=_on_features(changed.recipe, whole.data.name, None))
            cell = self.builder.cell(condition, whole.seed, method, changed)
            yield Request(dataclasses.replace(cell, tuning=whole.tuning), search, variation=variation)

    def _settings_and_proportions(self, reader: DatasetReader) -> list[tuple[Setting, float | None]]:
        return [
            (setting, proportion)
            for setting in self.settings[reader]
            for proportion in (self.grid.proportions if setting.has_proportion else [None])
        ]

    def _refuse_large_grid(self) -> None:
        grid, cells = self.grid, 0
        trials = (grid.tune or 0) * len({seed % self._searches for seed in grid.seeds})
        for reader, method in itertools.product(self.readers, self.methods):
            each_seed = grid.trials or len(self.configured(reader, method, 0)) + len(self._changes[method.name])
            cells += len(self._settings_and_proportions(reader)) * (each_seed * len(grid.seeds) + trials)
        if cells > MOST_GRID_CELLS:
            raise InputError(f"This grid has {cells:,} cells, and the limit is {MOST_GRID_CELLS:,}. Run it in parts.")

    def _fitted(self, reader: DatasetReader, method: Method, seed: int) -> list[Configuration]:
        """Its configurations, suited to the data."""
        train, fitted = self.read(reader).dataset.train, []
        for configuration in self.configured(reader, method, seed):
            if train.num_features:
                recipe = _on_features(configuration.recipe, reader.name, self.grid.weights)
                configuration = configuration._replace(recipe=recipe)
            elif reader.is_table and configuration.recipe.name == "probe" and not self._names_backbone:
                recipe = dataclasses.replace(configuration.recipe, backbone=PHOTO_BACKBONE)
                configuration = configuration._replace(recipe=recipe)
            if reader.is_table:
                configuration = self.configurations.fitted_to_table(configuration, method, len(train))
            fitted.append(configuration)
        return fitted

    def _search(self, reader: DatasetReader, condition: Condition, cell: Cell, defaults: Configuration) -> Search:
        """The seeds are dealt among the searches, in the same way for every method."""
        method, budget = cell.method, self.grid.tune or 1
        seed = (self.grid.tune_seed or 0) + SEARCHES_APART * (cell.seed % self._searches)
        recipe = dataclasses.replace(defaults.recipe, validation=self.configurations.validation_share(reader))
        splits = [
            self.builder.cell(condition, split_seed, method, defaults._replace(recipe=recipe))
            for split_seed in split_seeds(seed, budget)
        ]
        space, start = self.configurations.space(reader, method)
        swept = [*self.swept.recipe, *(f"{method.name}.{name}" for name in self.swept.of(method))]
        about = {"searches": self._searches, "sweep": {name: space[name] for name in swept}}
        return tuning_search(splits, space, start, budget, seed, about)

    def _announce(self, data: Data, recipe: Recipe) -> None:
        backbone = self.builder.backbone(data, recipe, self._files)
        network = backbone.name + (", untrained" if backbone.weights_hash == UNTRAINED else "")
        inputs = f"{network}, {recipe.image_size} px"
        if backbone.name == GIVEN_FEATURES:
            inputs = count(backbone.map_shape[0], "given feature")
        held_out = f", {recipe.validation:.0%} held out for validation" if recipe.validation else ""
        if self.builder.quiet:
            return
        self.builder.say_once(
            f"{data.name}: recipe {recipe.name} ({inputs}, {count(recipe.epochs, 'epoch')}{held_out})"
        )
        images = round(len(data.dataset.train) * (1 - recipe.validation))
        steps = recipe.epochs * (len(batch_edges(images, recipe.batch_size)) + 1)
        if (decay := recipe.ema_decay_for(steps)) and decay**steps > 0.5:
            self.builder.warn_once(
                f"After {steps:,} steps at decay {decay}, the EMA is still mostly the initial model "
                f"({decay**steps:.0%}). Use --set ema_decay=auto, or train for longer."
            )

    def _origin(self, reader: DatasetReader, setting: Setting) -> Origin:
        def absolute(path: PathName | None) -> str | None:
            return str(user_path(path).absolute()) if path else None

        grid = self.grid
        return Origin(
            out=absolute(grid.out),
            directory=absolute("."),
            table=absolute(getattr(reader, "path", None)),
            data_root=absolute(grid.data_root),
            weights=None if str(grid.weights).lower() == UNTRAINED else absolute(grid.weights),
            label_values=grid.label_values if reader.is_table else None,
            skip_bad_images=grid.skip_bad_images,
            plugins=[str(absolute(name)) if user_path(name).is_file() else name for name in grid.plugins],
            given={"dataset": sorted(self.given.of(reader)), "setting": sorted(self.given.of(setting))},
        )


def _on_features(recipe: Recipe, dataset: str, weights: object) -> Recipe:
    """A recipe for cached features, with the dataset's own in their place."""
    if not recipe.cache_features:
        raise InputError(
            f"The recipe {recipe.name} trains on pixels, and {dataset} holds feature vectors. Drop --recipe and any "
            "--set cache_features, or use --recipe cole-linear."
        )
    if weights or recipe.backbone not in (GIVEN_FEATURES, find_recipe(recipe.name).backbone):
        raise InputError(
            f"{dataset} holds feature vectors, which pass through no backbone. Drop --backbone and --weights."
        )
    return dataclasses.replace(recipe, backbone=GIVEN_FEATURES)
