"""A cell: one method on one dataset, setting, proportion and seed, under one recipe."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base.console import format_setting
from ..base.errors import InputError
from ..base.hashing import digest, generator_for
from ..base.labels import Labels, Rows, count_by_class, has_positive, is_sparse, label_counts, label_hash
from ..data.dataset import Dataset
from ..method.interface import Method
from ..method.objective import Setup
from ..models.backbone import Backbone
from ..recipes import Recipe, changed_values
from ..results.schema import (
    BackboneInfo,
    DatasetInfo,
    Description,
    LabelCounts,
    MaskInfo,
    MethodInfo,
    Origin,
    RecipeInfo,
    SettingInfo,
)
from ..training.contract import TRAINING_REVISION
from ..training.streams import Need, Part, StreamSpec


@dataclass(frozen=True, eq=False)
class Data:
    """A dataset that has been read and checked."""

    name: str
    family: str
    options: Mapping[str, Any]
    dataset: Dataset
    train_images_hash: str
    test_images_hash: str

    @cached_property
    def description(self) -> DatasetInfo:
        dataset = self.dataset
        labels = [label_hash(split.labels) for split in (dataset.train, dataset.test)]
        labels += [] if dataset.train.groups is None else [digest(list(map(str, dataset.train.groups)))]
        return DatasetInfo(
            name=self.name,
            hash=digest(dataset.classes, self.train_images_hash, self.test_images_hash, labels),
            options=dict(self.options),
            classes=len(dataset.classes),
            train_images=len(dataset.train),
            test_images=len(dataset.test),
            test_labels=LabelCounts(**label_counts(dataset.test.labels)),
            official=dataset.official,
            notes=list(dataset.notes),
        )

    @cached_property
    def class_groups(self) -> dict[str, list[int]]:
        """The columns of the dataset's own groups, or else its classes in thirds by their training positives."""
        if self.dataset.class_groups:
            columns = {name: column for column, name in enumerate(self.dataset.classes)}
            return {group: [columns[name] for name in names] for group, names in self.dataset.class_groups.items()}
        thirds = np.array_split(np.argsort(count_by_class(self.dataset.train.labels, 1), kind="stable"), 3)
        return {
            name: sorted(third.tolist()) for name, third in zip(("rare", "common", "frequent"), thirds, strict=True)
        }


def hold_out(dataset: Dataset, share: float, seed: int) -> tuple[Rows, Rows]:
    """The training and validation rows. No label has a say, so they are the same under every setting."""
    images = len(dataset.train)
    order, held = generator_for(seed, "validation").permutation(images), round(share * images)
    if dataset.train.groups is not None and held:
        members: dict[str | int, list[int]] = {}
        for row in order.tolist():
            members.setdefault(dataset.train.groups[row] or row, []).append(row)
        groups = list(members.values())
        groups = [groups[place] for place in generator_for(seed, "validation groups").permutation(len(groups))]
        ends = np.cumsum([len(group) for group in groups[:-1]], dtype=int)
        order, held = np.concatenate(groups), int(ends[abs(ends - held).argmin()]) if len(ends) else 0
    if share and not 0 < held < images:
        raise InputError(
            f"A validation share of {share} leaves one side of {images} images empty. Change --set validation."
        )
    return np.sort(order[held:]), np.sort(order[:held])


def labelled_rows(visible: Labels, rows: Rows) -> Rows:
    """Those of `rows` that have a known label."""
    rows = rows[has_positive(abs(visible))[rows]]
    if len(rows) < 2:
        raise InputError(
            f"labelled_only leaves {len(rows)} training images, and training needs 2. Raise --proportions."
        )
    return rows


@dataclass(frozen=True, eq=False)
class MaskedLabels:
    """The training labels that a setting left visible."""

    setting: Mapping[str, Any]
    """Its name, proportion, options and source."""
    notes: Sequence[str]
    visible: Labels
    training_rows: Rows
    validation_rows: Rows

    @property
    def title(self) -> str:
        return format_setting(self.setting["name"], self.setting["proportion"])

    @cached_property
    def labels(self) -> Labels:
        """All that training is given."""
        return self.visible[self.training_rows] if len(self.training_rows) < self.visible.shape[0] else self.visible

    @cached_property
    def description(self) -> MaskInfo:
        return MaskInfo(
            hash=label_hash(self.visible),
            validation_images=len(self.validation_rows),
            notes=list(self.notes),
            **label_counts(self.visible),
        )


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
    prepared: Prepared = field(default_factory=Prepared)
    tuned: Mapping[str, Any] = field(default_factory=dict)
    """The names that a sweep varies, each with its range if it was drawn from one."""
    first_stage: "Cell | None" = None
    requested: bool = True
    """False for a cell that runs only as another's first stage."""
    origin: Origin = field(default_factory=Origin)

    @cached_property
    def id(self) -> str:
        """A hash of all that defines the result. Hardware is no part of it."""
        return digest(
            [self.data.name, self.data.description.hash],
            [dict(self.mask.setting), self.mask.description.hash, self.seed],
            [self.recipe.name, self.recipe.values(), self.backbone.weights_hash, TRAINING_REVISION],
            [self.method.name, self.method.revision, self.source_hash, dict(self.options), self.prepared.hash],
            sorted(self.tuned),
            self.first_stage.id if self.first_stage else None,
        )

    @property
    def title(self) -> str:
        return f"{self.method.name} on {self.data.name}, {self.mask.title}, seed {self.seed}"

    def folder(self, out: Path) -> Path:
        return out / "cells" / f"{re.sub(r'[^a-z0-9.]+', '-', self.title.lower()).strip('.-')[:100]}-{self.id}"

    @property
    def need(self) -> Need:
        return Need.of(self.method)

    @property
    def cohort(self) -> tuple[Any, ...]:
        """Equal for cells that see the same batches."""
        images = digest(self.mask.training_rows) if self.recipe.labelled_only else None
        return self.data.description.hash, self.recipe.stream, self.backbone.weights_hash, self.seed, images

    @property
    def stages(self) -> list["Cell"]:
        """The cells that must run before this one, and then this one."""
        return [*(self.first_stage.stages if self.first_stage else ()), self]

    def stream_spec(self) -> StreamSpec:
        train, test = self.data.dataset.train, self.data.dataset.test
        parts = {
            "train": Part(train.images, self.data.train_images_hash, self.mask.training_rows),
            "test": Part(test.images, self.data.test_images_hash, np.arange(len(test)), _entries(test.labels)),
        }
        if len(rows := self.mask.validation_rows):
            parts["validation"] = Part(train.images, self.data.train_images_hash, rows, _entries(train.labels[rows]))
        return StreamSpec(parts, self.recipe, self.backbone, self.seed)

    def setup(self, prior: list[float] | None = None) -> Setup:
        return Setup(
            train_labels=self.mask.labels,
            prior=None if prior is None else torch.tensor(prior),
            class_names=tuple(self.data.dataset.classes),
            num_features=self.backbone.map_shape[0],
            num_epochs=self.recipe.epochs,
            initial_bias=self.recipe.initial_bias,
            prepared=self.prepared.values,
            backbone=self.backbone,
            teacher=self.prepared.teacher,
        )

    def _notes(self) -> list[str]:
        """What a reader of its scores must be told."""
        mixes_features = self.method.mixing and self.recipe.cache_features
        notes = [self.prepared.values.get("note"), mixes_features and "approximation: mixed features, not images"]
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
            setting=SettingInfo(**self.mask.setting),
            mask=self.mask.description,
            seed=self.seed,
            tuned=dict(self.tuned),
            method=self._describe_method(),
            recipe=RecipeInfo(
                name=recipe.name, values=recipe.values(), changed=changed_values(recipe, self.data.family)
            ),
            backbone=BackboneInfo(
                name=backbone.name, weights_file=backbone.weights_file, weights_hash=backbone.weights_hash
            ),
            training_revision=TRAINING_REVISION,
            origin=self.origin,
        )

    def _describe_method(self) -> MethodInfo:
        earlier, about = self.stages[:-1], self.method.about
        changed_earlier = {
            f"{stage.method.name}.{name}": value
            for stage in earlier
            for name, value in stage._changed_options().items()
        }
        return MethodInfo(
            name=self.method.name,
            revision=self.method.revision,
            source=self.source_hash,
            options=dict(self.options),
            changed={**self._changed_options(), **changed_earlier},
            first_stage=self.first_stage.id if self.first_stage else None,
            first_stage_version=[[stage.method.revision, stage.source_hash] for stage in earlier],
            declares_search=bool(self.method.search),
            cached_strong_views=self.recipe.cache_features and self.method.needs_strong_view,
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
