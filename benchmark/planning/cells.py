"""A cell: one method on one dataset, setting, proportion and seed, under one recipe."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.hashing import digest
from ..base.labels import is_sparse
from ..method.interface import Method
from ..method.objective import Setup
from ..models.backbone import Backbone
from ..plugins.plugin import Plugin
from ..recipes import Recipe, changed_values
from ..results.schema import (
    BackboneInfo,
    Description,
    MethodInfo,
    Origin,
    RecipeInfo,
    Tuning,
)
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
        return digest(*parts) if parts else None


class Declared(NamedTuple):
    """What a recipe's names stand for. Workers, which have no user's registry, get it with the cell."""

    recipe: Recipe
    """With no change."""
    augmentation: Plugin
    source: str | None
    """A hash of a user's recipe and of the code of a user's augmentation."""
    augmentation_source: str | None


class TrialRole(NamedTuple):
    """What sets a trial of `--tune` apart from other cells, besides never seeing the test split."""

    stop_below: float | None = None
    """It is pruned if its first evaluation scores less."""
    keeps_scores: bool = False


@dataclass(frozen=True, eq=False)
class Cell:
    data: Data
    mask: MaskedLabels
    seed: int
    recipe: Recipe
    backbone: Backbone
    method: Method
    options: Mapping[str, Any]
    source_hash: str | None
    gives_prior: bool
    declared: Declared
    prepared: Prepared = field(default_factory=Prepared)
    tuned: Mapping[str, Any] = field(default_factory=dict)
    """The names that a sweep varies, each with its range if it was drawn from one."""
    first_stage: "Cell | None" = None
    requested: bool = True
    """False for a cell that runs only as another's first stage."""
    origin: Origin = field(default_factory=Origin)
    shared_recipe: Mapping[str, Any] = field(default_factory=dict)
    """For each recipe value that its method has to itself, the value that the others have."""
    trial: TrialRole | None = None
    search: Any = None
    """The `Search` that has yet to give it its values. Until then it has the defaults, and cannot run."""
    tuning: Tuning | None = None
    """Once it has them."""
    compiles: bool = False
    """Whether its loss is compiled. Like the hardware, that moves only rounding, and is no part of its identity."""

    @cached_property
    def id(self) -> str:
        """A hash of all that defines the result. Hardware is no part of it."""
        # Each of these is left out while it does not apply, so that the cells of earlier releases keep their ids.
        further = {
            "shared recipe": dict(self.shared_recipe),
            "trial": self.trial,
            "search": self.search and self.search.id,
            "tuned once": self.tuning is not None,
            "augmentation": self.declared.augmentation_source,
            "timm's head": self.backbone.has_head,
        }
        return digest(
            [self.data.name, self.data.description.hash],
            [self.mask.identity, self.mask.description.hash, self.seed],
            [self.recipe.name, self.recipe.values(), self.backbone.weights_hash, TRAINING_REVISION],
            [self.method.name, self.method.revision, self.source_hash, dict(self.options), self.prepared.hash],
            sorted(self.tuned),
            self.first_stage.id if self.first_stage else None,
            *(item for item in further.items() if item[1]),
        )

    @property
    def title(self) -> str:
        return f"{self.method.name} on {self.data.name}, {self.mask.setting.title}, seed {self.seed}"

    def folder(self, out: Path) -> Path:
        return out / "cells" / f"{re.sub(r'[^a-z0-9.]+', '-', self.title.lower()).strip('.-')[:100]}-{self.id}"

    @property
    def steps_per_epoch(self) -> int:
        return len(batch_edges(len(self.mask.training_rows), self.recipe.batch_size)) + 1

    @property
    def need(self) -> Need:
        return Need.of(self.method)

    @property
    def cohort(self) -> tuple[Any, ...]:
        """Equal for cells that see the same batches."""
        images = digest(self.mask.training_rows) if self.recipe.labelled_only else None
        data = self.data.description.hash, self.trial is not None
        return data, self.recipe.stream, self.backbone.weights_hash, self.seed, images

    @property
    def stages(self) -> list["Cell"]:
        """The cells that must run before this one, and then this one."""
        return [*(self.first_stage.stages if self.first_stage else ()), self]

    def stream_spec(self) -> StreamSpec:
        train, test = self.data.dataset.train, self.data.dataset.test
        parts = {"train": Part(self.data.train_images, self.mask.training_rows)}
        if self.trial is None:
            parts["test"] = Part(self.data.test_images, np.arange(len(test)), _entries(test.labels))
        if len(rows := self.mask.validation_rows):
            parts["validation"] = Part(self.data.train_images, rows, _entries(train.labels[rows]))
        return StreamSpec(parts, self.recipe, self.backbone, self.seed, self.declared.augmentation.target)

    def setup(self, prior: list[float] | None = None) -> Setup:
        return Setup(
            train_labels=self.mask.labels,
            prior=None if prior is None else torch.tensor(prior),
            class_names=tuple(self.data.dataset.classes),
            num_features=self.backbone.map_shape[0],
            num_epochs=self.recipe.epochs,
            num_steps=self.recipe.epochs * self.steps_per_epoch,
            initial_bias=self.recipe.initial_bias,
            prepared=self.prepared.values,
            backbone=self.backbone,
            teacher=self.prepared.teacher,
        )

    def _notes(self) -> list[str]:
        """What a reader of its scores must be told."""
        mixes_features = self.method.mixing and self.recipe.cache_features
        notes = [self.prepared.values.get("note"), mixes_features and "approximation: mixed features, not images"]
        notes.append(not self.method.trains and self.recipe.freeze != "all" and "the backbone is not trained")
        return [note for note in notes if isinstance(note, str)]

    def _changed_options(self) -> dict[str, Any]:
        defaults = self.method.default_options(self.data.family)
        return {name: value for name, value in self.options.items() if name not in defaults or value != defaults[name]}

    def description(self) -> Description:
        recipe, backbone = self.recipe, self.backbone
        return Description(
            id=self.id,
            requested=self.requested,
            dataset=self.data.description,
            setting=self.mask.setting,
            mask=self.mask.description,
            seed=self.seed,
            tuned=dict(self.tuned),
            method=self._describe_method(),
            recipe=RecipeInfo(
                name=recipe.name,
                values=recipe.values(),
                changed=changed_values(dataclasses.replace(recipe, **self.shared_recipe), self.declared.recipe),
                shared=dict(self.shared_recipe),
                source=self.declared.source,
            ),
            backbone=BackboneInfo(
                name=backbone.name, weights_file=backbone.weights_file, weights_hash=backbone.weights_hash
            ),
            training_revision=TRAINING_REVISION,
            origin=self.origin,
            tuning=self.tuning,
        )

    def _describe_method(self) -> MethodInfo:
        earlier, about = self.stages[:-1], self.method.about
        changed_earlier = {
            f"{stage.method.name}.{name}": value
            for stage in earlier
            for name, value in stage._changed_options().items()
        }
        has_pixels = self.data.dataset.train.num_features is None
        own_values = {name: getattr(self.recipe, name) for name in self.shared_recipe}
        return MethodInfo(
            name=self.method.name,
            shown=self.method.shown,
            revision=self.method.revision,
            source=self.source_hash,
            options=dict(self.options),
            changed=self._changed_options() | changed_earlier | own_values,
            first_stage=self.first_stage.id if self.first_stage else None,
            first_stage_version=[[stage.method.revision, stage.source_hash] for stage in earlier],
            declares_search=bool(self.method.search),
            cached_strong_views=self.recipe.cache_features and self.method.needs_strong_view and has_pixels,
            prepared=self.prepared.hash,
            notes=self._notes(),
            verified=about.verified if about else None,
            outside_pretraining=bool(about and about.outside_pretraining),
        )


def with_first_stages(cells: Iterable[Cell]) -> dict[str, Cell]:
    """All that must run for these cells, by id."""
    return {stage.id: stage for cell in cells for stage in cell.stages}


def _entries(labels: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Where sparse labels are stored, without what they say."""
    return (labels.indptr, labels.indices) if is_sparse(labels) else None
