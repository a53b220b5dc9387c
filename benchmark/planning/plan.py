"""From a grid to its cells. Whatever can be found wrong is found here, before any training."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.arguments import MOST_GRID_CELLS
from ..base.console import count, say, warn
from ..base.errors import InputError
from ..base.files import PathName, user_path
from ..base.hashing import digest
from ..base.labels import Rows
from ..base.names import normalise
from ..base.options import resolve
from ..data.dataset import BUILT_IN_DATASET, DatasetReader
from ..data.loading import find_readers, load
from ..data.settings import SETTINGS, Setting
from ..method import search_space
from ..method.augmentation import AUGMENTATIONS
from ..method.interface import Method
from ..method.objective import DECLINED, prepare
from ..method.registry import METHODS
from ..models.backbone import GIVEN_FEATURES, UNTRAINED, Backbone, describe_backbone
from ..recipes import RECIPES, Recipe, fitted_to
from ..results.metrics import scorable
from ..results.schema import Origin, SettingInfo
from ..suites.description import Grid
from ..training.streams import batch_edges
from .assignments import Assignments
from .cells import Cell, Declared, Prepared
from .features import on_features, pixels_needed
from .inputs import Data, MaskedLabels, hold_out, labelled_rows
from .own_recipes import find_recipe
from .trials import Trial, Trials
from .tuning import Search, tuning_seeds
from .versions import Versions
from .winners import with_winner

PROPORTIONS = (0.1, 0.5, 0.9)


@dataclass
class Shared:
    """What the parts of one grid read, draw and say only once."""

    versions: Versions
    quiet: bool = False
    """Whether to keep silent about training."""
    data: dict[Any, Data] = field(default_factory=dict)
    rows: dict[Any, tuple[Rows, Rows]] = field(default_factory=dict)
    masks: dict[Any, MaskedLabels] = field(default_factory=dict)
    backbones: dict[Any, Backbone] = field(default_factory=dict)
    prepared: dict[Any, Prepared] = field(default_factory=dict)
    searches: dict[str, Search] = field(default_factory=dict)
    announced: set[Any] = field(default_factory=set)

    @staticmethod
    def of(out: PathName, quiet: bool = False) -> "Shared":
        return Shared(Versions(user_path(out), quiet), quiet)


def plan_cells(grid: Grid, shared: Shared | None = None) -> list[Cell]:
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
    return distinct_cells(Planner(grid, shared or Shared.of(grid.out)).cells())


class _Condition(NamedTuple):
    reader: DatasetReader
    setting: Setting
    proportion: float | None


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
        self.first_stages = {normalise(method.first_stage or "") for method in METHODS.all().values()}
        # The quick checks all come before the first slow one.
        for plugin in others:
            resolve(plugin.name, plugin.options, self.given.of(plugin))
        for stage in staged.values():
            if (own := self.given.recipe_of(stage)) and stage not in self.methods and stage.name not in other_owners:
                raise InputError(f"{stage.name}.{min(own)} would have no effect: a first stage follows its method.")
        if grid.tune and not set(tuning_seeds(grid.tune_seed or 0, grid.tune)).isdisjoint(grid.seeds):
            raise InputError("--seeds names a seed that --tune searches on. Keep seeds below a billion.")
        self.trials = Trials(grid, self.given, self.swept)
        self._refuse_large_grid()
        # Each cell asks for these, and a grid may have very many.
        self.trials_of, self._space = functools.cache(self.trials.of), functools.cache(self.trials.space)
        self.read, self._origin = functools.cache(self._read), functools.cache(self._origin_of)
        self._declared = functools.cache(self._declared_as)
        for reader, method in itertools.product(self.readers, self.methods):
            self.trials_of(reader, method, self._drawing_seed(grid.seeds[0]))

    def all_trials(self) -> Iterator[tuple[DatasetReader, Method, list[Trial]]]:
        for reader, method, seed in itertools.product(self.readers, self.methods, self.grid.seeds):
            yield reader, method, self.trials_of(reader, method, self._drawing_seed(seed))

    def _drawing_seed(self, seed: int) -> int:
        """Only `--trials` draws other values for each seed."""
        return seed if self.grid.trials else 0

    def _refuse_large_grid(self) -> None:
        grid, cells = self.grid, 0
        for reader, method in itertools.product(self.readers, self.methods):
            space, _ = self.trials.space(reader, method)
            each_seed = 1 if grid.tune else grid.trials or len(search_space.sweep(space))
            cells += len(self._conditions(reader)) * (each_seed * len(grid.seeds) + (grid.tune or 0))
        if cells > MOST_GRID_CELLS:
            raise InputError(f"This grid has {cells:,} cells, and the limit is {MOST_GRID_CELLS:,}. Run it in parts.")

    def _conditions(self, reader: DatasetReader) -> list[_Condition]:
        return [
            _Condition(reader, setting, proportion)
            for setting in self.settings[reader]
            for proportion in (self.grid.proportions if setting.has_proportion else [None])
        ]

    def cells(self) -> Iterator[Cell]:
        for reader in self.readers:
            first = self.trials_of(reader, self.methods[0], self._drawing_seed(self.grid.seeds[0]))[0]
            self._announce(self.read(reader), self._fitted(reader, self.methods[0], first).recipe)
            for seed, condition, method in itertools.product(self.grid.seeds, self._conditions(reader), self.methods):
                for trial in self.trials_of(reader, method, self._drawing_seed(seed)):
                    trial = self._fitted(reader, method, trial)
                    cell = self._cell(condition, seed, method, trial)
                    if self.grid.tune:
                        cell = dataclasses.replace(cell, search=self._search(condition, method, trial))
                    elif self.grid.winners:
                        fixed = [*self.given.recipe, *(f"{method.name}.{name}" for name in self.given.of(method))]
                        cell = with_winner(cell, self.grid.winners, fixed, self.shared.announced)
                    yield cell

    def _search(self, condition: _Condition, method: Method, defaults: Trial) -> Search:
        """The same object for every seed of the grid."""
        grid, key = self.grid, repr((id(condition.reader), condition.setting.name, condition.proportion, method.name))
        space, start = self._space(condition.reader, method)
        key += repr((defaults, space))
        if key not in self.shared.searches:
            budget, seed = grid.tune or 1, grid.tune_seed or 0
            recipe = dataclasses.replace(defaults.recipe, validation=self.trials.validation_share(condition.reader))
            templates = [
                self._cell(condition, own, method, defaults._replace(recipe=recipe))
                for own in tuning_seeds(seed, budget)
            ]
            swept = [*self.swept.recipe, *(f"{method.name}.{name}" for name in self.swept.of(method))]
            sweep = {name: space[name] for name in swept}
            self.shared.searches[key] = Search(templates, space, start, budget, seed, sweep)
        return self.shared.searches[key]

    def _fitted(self, reader: DatasetReader, method: Method, trial: Trial) -> Trial:
        """A table may have any size. The trials of a sweep must not differ in more than it varies."""
        if self.read(reader).dataset.train.num_features:
            trial = trial._replace(recipe=on_features(trial.recipe, reader.name, self.grid.weights))
        if not reader.is_table or "batch_size" in self.swept.recipe:
            return trial
        images = max(1, round(len(self.read(reader).dataset.train) * (1 - trial.recipe.validation)))
        given, own = {*self.given.recipe, *self.swept.recipe}, self.given.recipe_of(method)
        shared = fitted_to(dataclasses.replace(trial.recipe, **trial.shared_recipe), images, given)
        recipe = dataclasses.replace(
            shared, **{name: getattr(trial.recipe, name) for name in {*own, *trial.shared_recipe}}
        )
        differing = [name for name in shared.all_values() if getattr(shared, name) != getattr(recipe, name)]
        names = [*differing, *(name for name in own if name in trial.tuned)]
        return trial._replace(recipe=recipe, shared_recipe={name: getattr(shared, name) for name in names})

    def _announce(self, data: Data, recipe: Recipe) -> None:
        backbone = self._backbone(data, recipe)
        network = backbone.name + (", untrained" if backbone.weights_hash == UNTRAINED else "")
        inputs = f"{network}, {recipe.image_size} px"
        if backbone.name == GIVEN_FEATURES:
            inputs = count(backbone.map_shape[0], "given feature")
        held_out = f", {recipe.validation:.0%} held out for validation" if recipe.validation else ""
        length = count(recipe.epochs, "epoch")
        message = f"{data.name}: recipe {recipe.name} ({inputs}, {length}{held_out})"
        if not self.shared.quiet and message not in self.shared.announced:
            self.shared.announced.add(message)
            say(message)
            _warn_of_idle_average(recipe, round(len(data.dataset.train) * (1 - recipe.validation)))

    def _mask(self, condition: _Condition, seed: int, recipe: Recipe) -> MaskedLabels:
        (reader, setting, proportion), shared = condition, self.shared
        data, options = self.read(reader), resolve(setting.name, setting.options, self.given.of(setting))
        split = data, recipe.validation, seed if recipe.validation else 0, recipe.validation_split
        key = split, setting, repr(options), proportion, seed, recipe.labelled_only
        if key not in shared.masks:
            dataset = data.dataset
            if split not in shared.rows:
                shared.rows[split] = hold_out(dataset, recipe.validation, seed, recipe.validation_split)
            training, validation = shared.rows[split]
            source = shared.versions.of(setting)  # before it runs, which may change what it reads
            visible, blocks = setting.hide(dataset, proportion, seed, options), setting.blocks(dataset, options)
            shared.masks[key] = MaskedLabels(
                SettingInfo(name=setting.name, proportion=proportion, options=options, source=source),
                dataset,
                visible,
                (labelled_rows(visible, training) if recipe.labelled_only else training, validation),
                notes=setting.notes(dataset, options),
                blocks=digest([sorted(block) for block in blocks.values()]) if blocks else None,
            )
        return shared.masks[key]

    def _backbone(self, data: Data, recipe: Recipe) -> Backbone:
        if length := data.dataset.train.num_features:
            return self.shared.backbones.setdefault(length, Backbone.of_features(length))
        key = recipe.backbone, recipe.image_size, recipe.freeze
        if key not in self.shared.backbones:
            self.shared.backbones[key] = describe_backbone(recipe, self.grid.weights, not self.grid.dry_run)
        return self.shared.backbones[key]

    def _prepared(self, data: Data, method: Method, trial: Trial) -> Prepared:
        backbone = self._backbone(data, trial.recipe)
        if backbone.name == GIVEN_FEATURES and (need := pixels_needed(method)):
            return Prepared({DECLINED: f"it needs {need}, and {data.name} holds feature vectors, not images"})
        key = (
            data,
            id(backbone),
            repr([(piece.target, piece.arguments(trial.options)) for piece in method.preparations]),
        )
        if key not in self.shared.prepared:
            values = prepare(method, trial.options, data.dataset.classes, backbone, not self.grid.dry_run)
            self.shared.prepared[key] = Prepared.of(values)
        return self.shared.prepared[key]

    def _read(self, reader: DatasetReader) -> Data:
        options = resolve(reader.name, reader.options, self.given.of(reader))
        key = reader, repr(options)
        if key not in self.shared.data:
            self.shared.data[key] = self._load(reader, options)
        return self.shared.data[key]

    def _load(self, reader: DatasetReader, options: Mapping[str, Any]) -> Data:
        dataset, train, test = load(reader, self.grid.root, options, skip_bad_images=self.grid.skip_bad_images)
        sizes = (
            f"{len(dataset.train):,} training and {len(dataset.test):,} test images, {len(dataset.classes):,} classes"
        )
        say("; ".join([f"{reader.name}: {sizes}", *dataset.notes]))
        if not scorable(dataset.test.labels).any():
            warn(f"The test labels of {reader.name} lack known negatives or positives, so nothing is ranked on them.")
        return Data(reader.name, reader.family, options, dataset, train, test, reader.title)

    def _declared_as(self, name: str, family: str, augmentation: str) -> Declared:
        recipe, plugin = find_recipe(name, family), AUGMENTATIONS.get(augmentation)
        code, values = self.shared.versions.of(plugin), None if name in RECIPES else find_recipe(name).values()
        return Declared(recipe, plugin, digest(code, values) if code or values else None, code)

    def _origin_of(self, reader: DatasetReader, setting: Setting) -> Origin:
        def absolute(path: PathName | None) -> str | None:
            return str(user_path(path).absolute()) if path else None

        grid = self.grid
        return Origin(
            out=absolute(grid.out),
            table=absolute(getattr(reader, "path", None)),
            data_root=absolute(grid.data_root),
            weights=None if str(grid.weights).lower() == UNTRAINED else absolute(grid.weights),
            label_values=grid.label_values if reader.is_table else None,
            skip_bad_images=grid.skip_bad_images,
            plugins=[str(absolute(name)) if user_path(name).is_file() else name for name in grid.plugins],
            given={"dataset": sorted(self.given.of(reader)), "setting": sorted(self.given.of(setting))},
        )

    def _cell(self, condition: _Condition, seed: int, method: Method, trial: Trial) -> Cell:
        data, first_stage = self.read(condition.reader), None
        if method.first_stage:
            earlier = METHODS.get(method.first_stage)
            options = earlier.resolve_options(data.family, self.given.of(earlier))
            tuned = {name: span for name, span in trial.tuned.items() if "." not in name}
            first_stage = self._cell(condition, seed, earlier, trial._replace(options=options, tuned=tuned))
        return Cell(
            data=data,
            source_hash=self.shared.versions.of(method),
            mask=self._mask(condition, seed, trial.recipe),
            seed=seed,
            recipe=trial.recipe,
            shared_recipe=trial.shared_recipe,
            backbone=self._backbone(data, trial.recipe),
            method=method,
            options=trial.options,
            prepared=self._prepared(data, method, trial),
            tuned=trial.tuned,
            gives_prior=method.name in self.first_stages,
            declared=self._declared(trial.recipe.name, data.family, trial.recipe.augmentation),
            first_stage=first_stage,
            origin=self._origin(condition.reader, condition.setting),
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
