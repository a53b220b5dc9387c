"""A cell: one method on one dataset, setting, proportion and seed, under one recipe."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.annotation import Annotation
from ..base.hashing import digest
from ..base.labels import is_sparse
from ..method.interface import Method
from ..method.objective import Setup
from ..models.backbone import WHOLE_IMAGE, Backbone, split_name
from ..plugins.plugin import Plugin
from ..recipes import Recipe, changed_values
from ..results.info import BackboneInfo, MethodInfo, Origin, RecipeInfo
from ..results.migrations import former_id
from ..results.records import cell_folder
from ..results.runs import Listing, Place
from ..results.schema import CellInfo, Description, Tuning
from ..training.contract import TRAINING_REVISION
from ..training.streams import Need, Part, StreamSpec, batch_edges
from .inputs import Data, MaskedLabels


@dataclass(frozen=True, eq=False)
class Prepared:
    """What a method read or worked out when its cell was planned."""

    values: Mapping[str, Any] = field(default_factory=dict)
    teacher: Backbone | None = None
    """Apart from the values, since only training needs it."""

    @staticmethod
    def of(results: Mapping[str, Any]) -> "Prepared":
        return Prepared({name: value for name, value in results.items() if name != "teacher"}, results.get("teacher"))

    @cached_property
    def hash(self) -> str | None:
        parts = [part for item in sorted(self.values.items()) for part in item]
        parts += [self.teacher.name, self.teacher.image_size, self.teacher.weights_hash] if self.teacher else []
        parts += [self.teacher.crops] if self.teacher and self.teacher.crops != (WHOLE_IMAGE,) else []
        return digest(*parts) if parts else None


class RecipeCode(NamedTuple):
    """What a recipe's names stand for. Workers, which have no user's registry, get it with the cell."""

    unchanged: Recipe
    augmentation: Plugin
    source: str | None
    """A hash of a user's recipe and of the code of a user's augmentation."""
    augmentation_source: str | None


@dataclass(frozen=True, eq=False)
class Cell:
    """A `CellSpec` with its data and code at hand, ready to train."""

    data: Data
    mask: MaskedLabels
    seed: int
    recipe: Recipe
    recipe_code: RecipeCode
    backbone: Backbone
    method: Method
    options: Mapping[str, Any]
    source_hash: str | None
    gives_prior: bool
    prepared: Prepared = field(default_factory=Prepared)
    first_stage: "Cell | None" = None
    sees_annotation: bool = True
    sees_test: bool = True
    stop_below: float | None = None
    keeps_scores: bool = True

    # Its role in the run, as in `Description`. Neither its id nor its record depends on these.
    tuned: Mapping[str, Any] = field(default_factory=dict)
    tuning: Tuning | None = None
    shared_recipe: Mapping[str, Any] = field(default_factory=dict)

    origin: Origin = field(default_factory=Origin)
    stored_ids: frozenset[str] = frozenset()
    """Those in its results folder. A cell that an earlier release stored there keeps the id that it had."""

    @cached_property
    def id(self) -> str:
        may_be_stored = self.stored_ids and not self.annotation.favours_positives  # no release told a method that
        return self._former_id if may_be_stored and self._former_id in self.stored_ids else self._info("").hash

    @cached_property
    def _former_id(self) -> str:
        role = self.tuned, self.tuning, self.shared_recipe
        first_stage = self.first_stage._former_id if self.first_stage else None
        return former_id(self._info(""), *role, first_stage, self.recipe_code.augmentation_source)

    @property
    def title(self) -> str:
        return f"{self.method.name} on {self.data.name}, {self.mask.setting.title}, seed {self.seed}"

    def folder(self, out: Path) -> Path:
        return cell_folder(out, self.title, self.id)

    @property
    def steps_per_epoch(self) -> int:
        return len(batch_edges(len(self.mask.training_rows), self.recipe.batch_size)) + 1

    @property
    def need(self) -> Need:
        method = self.method
        learns = method.trains or self.gives_prior or (method.head and hasattr(method.head.target, "solve"))
        return Need.of(method)._replace(scored_only=method.raw_features and not learns)

    @property
    def cohort(self) -> tuple[Any, ...]:
        """Equal for cells that see the same batches."""
        images = digest(self.mask.training_rows) if self.recipe.labelled_only else None
        data = self.data.description.hash, self.sees_test
        return data, self.recipe.stream, self.backbone.weights_hash, self.seed, images, self.method.pixels

    @property
    def stages(self) -> list["Cell"]:
        """The cells that must run before this one, and then this one."""
        return [*(self.first_stage.stages if self.first_stage else ()), self]

    def stream_spec(self) -> StreamSpec:
        train, test = self.data.dataset.train, self.data.dataset.test
        parts = {"train": Part(self.data.train_images, self.mask.training_rows)}
        if self.sees_test:
            parts["test"] = Part(self.data.test_images, np.arange(len(test)), _entries(test.labels))
        if len(rows := self.mask.validation_rows):
            parts["validation"] = Part(self.data.train_images, rows, _entries(train.labels[rows]))
        recipe, backbone = self.recipe, self.backbone
        if self.method.pixels:
            recipe, backbone = dataclasses.replace(recipe, cache_features=False), backbone.bypassed()
        return StreamSpec(parts, recipe, backbone, self.seed, self.recipe_code.augmentation.target)

    def setup(self, prior: list[float] | None = None) -> Setup:
        return Setup(
            train_labels=self.mask.labels,
            prior=None if prior is None else torch.tensor(prior),
            annotation=self.annotation,
            class_names=tuple(self.data.dataset.classes),
            num_features=self.backbone.map_shape[0],
            num_epochs=self.recipe.epochs,
            num_steps=self.recipe.epochs * self.steps_per_epoch,
            initial_bias=self.recipe.initial_bias,
            prepared=self.prepared.values,
            backbone=self.backbone,
            teacher=self.prepared.teacher,
        )

    @property
    def annotation(self) -> Annotation:
        """What its method is told of how the labels went missing."""
        return self.mask.annotation if self.sees_annotation and "annotation" in self.method.reserved else Annotation()

    def _notes(self) -> list[str]:
        """What a reader of its scores must be told."""
        mixes_features = self.method.mixing and self.recipe.cache_features
        notes = [self.prepared.values.get("note"), mixes_features and "approximation: mixed features, not images"]
        notes.append(not self.method.trains and self.recipe.freeze != "all" and "the backbone is not trained")
        return [note for note in notes if isinstance(note, str)]

    def _changed_options(self) -> dict[str, Any]:
        defaults = self.method.default_options(self.data.family)
        return {name: value for name, value in self.options.items() if name not in defaults or value != defaults[name]}

    def info(self) -> CellInfo:
        """What its record says of it."""
        return self._info(self.id)

    def description(self) -> Description:
        """With its role."""
        return self.listing().describe(Description(**dict(self.info())))

    def listing(self) -> Listing:
        """What a run says of it."""
        dataset, setting = self.data.description, self.mask.setting
        place = Place(
            method=self.method.name,
            dataset=dataset.name,
            setting=setting.title,
            recipe=self.recipe.name,
            backbone=self.backbone.name,
            seed=self.seed,
        )
        shared = dataclasses.replace(self.recipe, **self.shared_recipe)
        return Listing(
            place=place,
            cell=self.id,
            first_stages=[stage.id for stage in self.stages[:-1]],
            tuned=dict(self.tuned),
            tuning=self.tuning,
            shared_recipe=dict(self.shared_recipe),
            recipe_changes=changed_values(shared, self.recipe_code.unchanged),
            shown=self.method.shown,
            dataset_title=dataset.title,
            class_groups=dataset.groups,
            has_class_groups=bool(self.data.dataset.class_groups),
            blocks=self.mask.description.blocks,
        )

    def _info(self, cell_id: str) -> CellInfo:
        recipe, code, backbone = self.recipe, self.recipe_code, self.backbone
        changed = changed_values(recipe, code.unchanged)
        values = recipe.values() | {"backbone": split_name(recipe.backbone)[0]}  # the backbone's spec has the rest
        return CellInfo(
            id=cell_id,
            dataset=self.data.description,
            setting=self.mask.setting,
            mask=self.mask.description,
            seed=self.seed,
            method=self._describe_method(),
            recipe=RecipeInfo(name=recipe.name, values=values, source=code.source, changed=changed),
            backbone=BackboneInfo(
                name=backbone.name,
                weights_file=backbone.weights_file,
                weights_hash=backbone.weights_hash,
                features=backbone.features,
            ),
            training_revision=TRAINING_REVISION,
            sees_test=self.sees_test,
            stop_below=self.stop_below,
            keeps_scores=self.keeps_scores,
            origin=self.origin,
        )

    def _describe_method(self) -> MethodInfo:
        earlier, about = self.stages[:-1], self.method.about
        changed_earlier = {
            f"{stage.method.name}.{name}": value
            for stage in earlier
            for name, value in stage._changed_options().items()
        }
        has_pixels = self.data.dataset.train.num_features is None
        return MethodInfo(
            name=self.method.name,
            shown=self.method.shown,
            revision=self.method.revision,
            source=self.source_hash,
            options=dict(self.options),
            changed=self._changed_options() | changed_earlier,
            first_stage=self.first_stage.id if self.first_stage else None,
            first_stage_version=[[stage.method.revision, stage.source_hash] for stage in earlier],
            declares_search=bool(self.method.search),
            cached_strong_views=self.recipe.cache_features and self.method.needs_strong_view and has_pixels,
            prepared=self.prepared.hash,
            annotation=digest(dataclasses.astuple(self.annotation)) if self.annotation.favours_positives else None,
            notes=self._notes(),
            verified=about.verified,
            outside_pretraining=about.outside_pretraining,
        )


def with_first_stages(cells: Iterable[Cell]) -> dict[str, Cell]:
    """All that must run for these cells, by id. One that is also another's first stage keeps its own role."""
    asked_for = {cell.id: cell for cell in cells}
    return {stage.id: stage for cell in asked_for.values() for stage in cell.stages} | asked_for


def _entries(labels: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Where sparse labels are stored, without what they say."""
    return (labels.indptr, labels.indices) if is_sparse(labels) else None
