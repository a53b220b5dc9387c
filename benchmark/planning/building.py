"""Building cells: reading their data, drawing their masks and preparing their methods, each only once."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.console import say, warn
from ..base.errors import InputError
from ..base.files import PathName, user_path
from ..base.hashing import digest
from ..base.labels import Rows
from ..base.names import normalise
from ..base.options import resolve
from ..data.dataset import DatasetReader
from ..data.loading import load
from ..data.settings import Setting
from ..method.augmentation import AUGMENTATIONS
from ..method.interface import Method
from ..method.objective import DECLINED, Objective, Setup, build_head, prepare
from ..method.registry import METHODS
from ..method.search_space import Point
from ..models.backbone import GIVEN_FEATURES, Backbone, describe_backbone
from ..recipes import RECIPES, Recipe
from ..results.info import Origin
from ..results.metrics import scorable
from ..results.migrations import stored_ids, without_later_values
from ..results.spec import SettingSpec
from .cells import Cell, Prepared, RecipeCode
from .inputs import Data, MaskedLabels, hold_out, labelled_rows
from .stand_ins import stand_in
from .user_recipes import find_recipe
from .versions import Versions


class Files(NamedTuple):
    """The values of `--data-root`, `--weights` and `--skip-bad-images`."""

    root: Path | None
    weights: PathName | None
    skip_bad_images: bool


class Condition(NamedTuple):
    """A dataset, and a way to hide its labels."""

    data: Data
    setting: Setting
    setting_options: Mapping[str, Any]
    """Those that were given."""
    proportion: float | None
    files: Files
    origin: Origin


class Configuration(NamedTuple):
    """How one method trains. `tuned` and `shared_recipe` are as in `Cell`."""

    recipe: Recipe
    options: Mapping[str, Any]
    tuned: Mapping[str, Any]
    shared_recipe: Mapping[str, Any]
    stage_options: Mapping[str, Mapping[str, Any]]
    """Those that were given for each of its first stages, by the stage's name."""


class CellBuilder:
    """For the cells of one results folder."""

    def __init__(self, out: PathName, quiet: bool = False, downloads: bool = True, stand_ins: bool = False) -> None:
        self.quiet, self._downloads, self._stand_ins = quiet, downloads, stand_ins
        self.versions, self.stored_ids = Versions(user_path(out), quiet), stored_ids(user_path(out))
        self.say_once, self.warn_once = functools.cache(say), functools.cache(warn)  # many cells may have one message
        self._data: dict[Any, Data] = {}
        self._rows: dict[Any, tuple[Rows, Rows]] = {}
        self._masks: dict[Any, MaskedLabels] = {}
        self._backbones: dict[Any, Backbone] = {}
        self._prepared: dict[Any, Prepared] = {}
        self._recipe_code, self._is_first_stage = functools.cache(self._code_of), functools.cache(_is_first_stage)

    def cell(self, condition: Condition, seed: int, method: Method, configuration: Configuration) -> Cell:
        data, recipe, first_stage = condition.data, configuration.recipe, None
        if method.first_stage:
            earlier = METHODS.get(method.first_stage)
            options = earlier.resolve_options(data.family, configuration.stage_options.get(earlier.name, {}))
            tuned = {name: span for name, span in configuration.tuned.items() if "." not in name}
            first_stage = self.cell(condition, seed, earlier, configuration._replace(options=options, tuned=tuned))
        source_hash, backbone = self.versions.of(method), self.backbone(data, recipe, condition.files)
        return Cell(
            data=data,
            source_hash=source_hash,
            mask=self.mask(condition, seed, recipe),
            seed=seed,
            recipe=recipe,
            recipe_code=self._recipe_code(recipe.name, data.family, recipe.augmentation),
            backbone=backbone,
            method=method,
            options=configuration.options,
            prepared=self._prepare(data, method, configuration.options, backbone),
            gives_prior=self._is_first_stage(method),
            first_stage=first_stage,
            tuned=configuration.tuned,
            shared_recipe=configuration.shared_recipe,
            origin=condition.origin,
            stored_ids=self.stored_ids,
        )

    def data(self, reader: DatasetReader, given: Mapping[str, Any], files: Files) -> Data:
        options = resolve(reader.name, reader.options, given)
        # Each mention of a file makes a reader of its own.
        path, label_values = getattr(reader, "path", None), getattr(reader, "label_values", None)
        key = reader.name, path or reader, repr((label_values, options)), files.root, files.skip_bad_images
        if key not in self._data:
            self._data[key] = self._read(reader, options, files)
            dataset = self._data[key].dataset
            sizes = f"{len(dataset.train):,} training and {len(dataset.test):,} test images"
            say("; ".join([f"{reader.name}: {sizes}, {len(dataset.classes):,} classes", *dataset.notes]))
            if not scorable(dataset.test.labels).any():
                lack = "lack known negatives or positives, so nothing is ranked on them"
                warn(f"The test labels of {reader.name} {lack}.")
        return self._data[key]

    def _read(self, reader: DatasetReader, options: Mapping[str, Any], files: Files) -> Data:
        try:
            dataset, train, test = load(reader, files.root, options, skip_bad_images=files.skip_bad_images)
        except InputError:
            if self._stand_ins and reader.size:
                return stand_in(reader, options)
            raise
        return Data(reader.name, reader.family, options, dataset, train, test, reader.title)

    def backbone(self, data: Data, recipe: Recipe, files: Files) -> Backbone:
        if length := data.dataset.train.num_features:
            return self._backbones.setdefault(length, Backbone.of_features(length))
        key = recipe.backbone, recipe.image_size, recipe.freeze, files.weights
        if key not in self._backbones:
            self._backbones[key] = describe_backbone(recipe, files.weights, self._downloads)
        return self._backbones[key]

    def mask(self, condition: Condition, seed: int, recipe: Recipe) -> MaskedLabels:
        dataset, setting, proportion = condition.data.dataset, condition.setting, condition.proportion
        options = resolve(setting.name, setting.options, condition.setting_options)
        split = condition.data, recipe.validation, seed if recipe.validation else 0, recipe.validation_split
        key = split, setting, repr(options), proportion, seed, recipe.labelled_only
        if key not in self._masks:
            if split not in self._rows:
                self._rows[split] = hold_out(dataset, recipe.validation, seed, recipe.validation_split)
            training, validation = self._rows[split]
            source = self.versions.of(setting)  # before it runs, which may change what it reads
            # A mask in a file names images, which a stand-in lacks.
            is_unknown = condition.data.is_stand_in and setting.name == "imported"
            visible = dataset.train.labels if is_unknown else setting.hide(dataset, proportion, seed, options)
            blocks = setting.blocks(dataset, options)
            self._masks[key] = MaskedLabels(
                SettingSpec(name=setting.name, proportion=proportion, options=options, source=source),
                dataset,
                visible,
                (labelled_rows(visible, training) if recipe.labelled_only else training, validation),
                notes=setting.notes(dataset, options),
                blocks=digest([sorted(block) for block in blocks.values()]) if blocks else None,
                stated=setting.annotation(dataset, proportion, options),
            )
        return self._masks[key]

    def _prepare(self, data: Data, method: Method, options: Mapping[str, Any], backbone: Backbone) -> Prepared:
        if backbone.name == GIVEN_FEATURES and (need := _pixels_needed(method)):
            return Prepared({DECLINED: f"it needs {need}, and {data.name} holds feature vectors, not images"})
        key = data, id(backbone), repr([(piece.target, piece.arguments(options)) for piece in method.preparations])
        if key not in self._prepared:
            self._prepared[key] = Prepared.of(prepare(method, options, data.dataset.classes, backbone, self._downloads))
        return self._prepared[key]

    def _code_of(self, recipe: str, family: str, augmentation: str) -> RecipeCode:
        plugin = AUGMENTATIONS.get(augmentation)
        code = self.versions.of(plugin)
        values = None if recipe in RECIPES else without_later_values(find_recipe(recipe).values())
        return RecipeCode(find_recipe(recipe, family), plugin, digest(code, values) if code or values else None, code)


def _is_first_stage(method: Method) -> bool:
    return any(normalise(other.first_stage or "") == method.name for other in METHODS.all().values())


def with_values(cell: Cell, values: Point) -> Cell:
    """`cell` with other values for some names. Its first stage takes those of the recipe."""
    of_method = {name.rpartition(".")[2]: value for name, value in values.items() if "." in name}
    options = cell.method.resolve_options(cell.data.family, {**cell.options, **of_method})
    try_constructor(cell.method, options)
    prepared = cell.prepared
    if any(piece.arguments(options) != piece.arguments(cell.options) for piece in cell.method.preparations):
        prepared = Prepared.of(prepare(cell.method, options, cell.data.dataset.classes, cell.backbone, download=False))
    of_recipe = {name: value for name, value in values.items() if "." not in name}
    return dataclasses.replace(
        cell,
        recipe=cell.recipe.with_values(of_recipe),
        options=options,
        prepared=prepared,
        first_stage=cell.first_stage and with_values(cell.first_stage, of_recipe),
    )


def try_constructor(method: Method, options: Mapping[str, Any]) -> None:
    """A constructor refuses a bad combination of values with InputError. Its other errors belong to its cells."""
    setup = Setup(np.zeros((2, 2), np.int8))
    for build, device in ((Objective, "cpu"), (build_head, "meta")):
        try:
            with torch.random.fork_rng(devices=[]), torch.device(device), torch.enable_grad():
                build(method, options, setup)
        except InputError:
            raise
        except (Exception, SystemExit):
            continue


def stages_of(method: Method) -> list[Method]:
    """The method, and then its first stages."""
    stages = [method]
    while name := stages[-1].first_stage:
        if METHODS.get(name) in stages:
            raise InputError(f"The first stages of {method.name} run in a circle through {name}. Break it.")
        stages.append(METHODS.get(name))
    return stages


def _pixels_needed(method: Method) -> str | None:
    """What a method needs that only images can give, if anything."""
    if method.raw_features or method.reserved & {"backbone", "teacher", "teacher_features"}:
        return "an image model of its own"
    if method.needs_strong_view or method.views:
        return "augmented views"
    return "feature maps" if method.needs_maps else None
