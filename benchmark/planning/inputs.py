"""What a cell trains on: a dataset that has been checked, and the labels that a setting left of it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..base.annotation import Annotation, find_annotation
from ..base.errors import InputError
from ..base.hashing import digest, generator_for
from ..base.labels import Labels, Rows, count_by_class, has_positive, keep_entries, label_counts, label_hash
from ..data.dataset import Dataset
from ..data.images import CheckedImages
from ..data.published import cole_validation_order
from ..results.info import DatasetInfo, LabelCounts, MaskInfo
from ..results.metrics import frequency_floor, unscored_note
from ..results.spec import SettingSpec

_in_use: weakref.WeakValueDictionary[tuple[object, str], Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Data:
    name: str
    family: str
    options: Mapping[str, Any]
    dataset: Dataset
    train_images: CheckedImages
    test_images: CheckedImages
    title: str | None = None
    is_stand_in: bool = False
    """Whether it only has the size of a dataset that is not here."""

    @cached_property
    def description(self) -> DatasetInfo:
        dataset = self.dataset
        labels = [label_hash(split.labels) for split in (dataset.train, dataset.test)]
        labels += [] if dataset.train.groups is None else [digest(list(map(str, dataset.train.groups)))]
        return DatasetInfo(
            name=self.name,
            title=self.title,
            hash=digest(dataset.classes, self.train_images.hash, self.test_images.hash, labels),
            options=dict(self.options),
            classes=len(dataset.classes),
            train_images=len(dataset.train),
            test_images=len(dataset.test),
            test_labels=LabelCounts(**label_counts(dataset.test.labels)),
            official=dataset.official,
            notes=list(dataset.notes),
            groups=digest(bool(dataset.class_groups), self.class_groups),
            floor=frequency_floor(dataset.test.labels),
        )

    def test_image_arrays(self) -> list[dict[str, np.ndarray]]:
        """What is stored with the test labels, where it matters: the images' groups, and their order in a sample."""
        units = self.test_images.units
        files = [{"test/groups": units}] if len(set(units)) < len(units) else []
        if self.description.test_labels.unknown and isinstance(self.dataset.test.labels, np.ndarray):
            files.append({"test/order": self.test_images.shuffled})
        return files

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


def hold_out(dataset: Dataset, share: float, seed: int, rule: str = "seeded") -> tuple[Rows, Rows]:
    """The training and validation rows. No label has a say, so they are the same under every setting."""
    images = len(dataset.train)
    order, held = generator_for(seed, "validation").permutation(images), round(share * images)
    if rule == "cole":
        order = cole_validation_order(dataset.train)
    elif dataset.train.groups is not None and held:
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


class MaskedLabels:
    """The training labels that a setting left visible, and the rows that are trained on or held out.

    A grid may have hundreds, so each is kept as a bit for each label, and is a matrix only while that is in use.
    """

    def __init__(
        self,
        setting: SettingSpec,
        dataset: Dataset,
        visible: Labels,
        rows: tuple[Rows, Rows],
        notes: Sequence[str] = (),
        blocks: str | None = None,
        is_fold: bool = False,
        stated: Annotation | None = None,
    ) -> None:
        self.setting, self.stated, self._truth = setting, stated, dataset.train.labels
        self.training_rows, self.validation_rows = rows
        self.description = MaskInfo(
            hash=label_hash(visible),
            fold=digest(*rows) if is_fold else None,
            validation_images=len(self.validation_rows),
            notes=list(notes),
            blocks=blocks,
            validation_note=unscored_note(dataset.classes, visible[self.validation_rows], "validation"),
            **label_counts(visible),
        )
        self._bits = np.packbits(
            visible != 0 if isinstance(visible, np.ndarray) else visible_entries(visible, self._truth)
        )

    @property
    def visible(self) -> Labels:
        return self._matrix("visible", self._unpack)

    @cached_property
    def annotation(self) -> Annotation:
        """What the setting has stated, or else what the visible labels show. All folds have the same."""
        return self.stated or find_annotation(self.visible)

    @property
    def labels(self) -> Labels:
        """All that training is given."""
        if len(self.training_rows) == self._truth.shape[0]:
            return self.visible
        return self._matrix("labels", lambda: self.visible[self.training_rows])

    def _matrix(self, name: str, build: Callable[[], Labels]) -> Labels:
        matrix = _in_use.get((self, name))
        return _in_use.setdefault((self, name), build()) if matrix is None else matrix

    def _unpack(self) -> Labels:
        keep = np.unpackbits(self._bits, count=self._truth.size).view(bool)
        if isinstance(self._truth, np.ndarray):
            return self._truth * keep.reshape(self._truth.shape)
        return keep_entries(self._truth, keep)


def visible_entries(visible: Labels, clean: Labels) -> Any:
    """Sparse scores follow the clean labels. This index picks those of the visible ones."""
    return ... if isinstance(clean, np.ndarray) else abs((clean + visible).data) == 2
