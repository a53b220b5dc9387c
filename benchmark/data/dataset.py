"""The dataset interface."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..base.console import count
from ..base.errors import InputError, refusing, some
from ..base.labels import Labels, Rows, as_sparse, has_positive, is_sparse, known_by_class
from ..base.options import options_of, parameters_of
from ..plugins.plugin import Plugin, Source
from ..plugins.registry import PluginRegistry, plugin_name
from ..table.values import LabelValues

Images = Sequence[str] | np.ndarray
BUILT_IN_DATASET = "shapes"
"""The name of the generated dataset, which needs no download."""
FREQUENCY_GROUPS = ("G1", "G2", "G3", "G4", "G5")


class NumberedPaths(Sequence[str]):
    """A compact sequence of the paths `folder/ID.jpg`, for 64-bit ids written as 16 hexadecimal digits.

    Make one with `NumberedPaths(folder, ids, sharded=False)`. If `sharded`, an image is in `folder_D/`, where D is the
    first digit of its id.
    """

    def __init__(self, folder: str, ids: np.ndarray, sharded: bool = False) -> None:
        self.folder, self.ids, self.sharded = folder, ids, sharded

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> Any:
        chosen = self.ids[rows]
        return NumberedPaths(self.folder, chosen, self.sharded) if chosen.ndim else self._path(int(chosen))

    def __iter__(self) -> Iterator[str]:
        return map(self._path, map(int, self.ids))

    def _path(self, number: int) -> str:
        name = f"{number:016x}"
        return f"{self.folder}_{name[0]}/{name}.jpg" if self.sharded else f"{self.folder}/{name}.jpg"


def as_features(values: np.ndarray, file: Path | None = None) -> np.ndarray:
    """Feature vectors as finite float32 [N, D]."""
    subject = f"The features of {file}" if file else "The features"
    if values.ndim != 2 or values.dtype.kind not in "biuf" or not values.shape[1]:
        raise InputError(f"{subject} must be numbers of shape [N, D], not {values.dtype} {values.shape}.")
    with np.errstate(over="ignore", invalid="ignore"):
        features = np.ascontiguousarray(values, np.float32)
        bad = np.flatnonzero(~np.isfinite(features.sum(axis=1, dtype=np.float64)))
    if len(bad):
        raise InputError(
            f"{subject} are NaN or infinite in {count(len(bad), 'row')} (counted from 0: {some(bad[:6].tolist())}). "
            "Fill in those values, or leave the rows out."
        )
    return features


@dataclass(frozen=True, eq=False)
class Split:
    """The images and labels of a training or test split."""

    images: Images
    """Image paths, one uint8 array [N, H, W, 3], or feature vectors as one array [N, D]."""
    labels: Labels
    """[N, C] of 1 (present), -1 (absent) and 0 (unknown). A SciPy sparse array stays sparse."""
    groups: Sequence[str] | None = None
    """Each image's group, such as its patient. A group is held out for validation as a whole.

    An image with an empty name is in no group.
    """
    _: dataclasses.KW_ONLY
    listed_at: Rows | None = None
    """Each image's position in the publisher's list, if that is not its row. Published masks follow that order."""
    file_rows: Rows | None = None
    """For images or features in memory: each one's row in the file that it came from. Reports name it by that."""

    def __post_init__(self) -> None:
        images = self.images
        labels: Any = as_sparse(self.labels) if is_sparse(self.labels) else np.asarray(self.labels)
        if isinstance(images, np.ndarray) and images.ndim == 2:
            images = as_features(images)
        elif isinstance(images, np.ndarray) and images.dtype.kind not in "UO":
            if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3:
                given = f"{images.dtype} {images.shape}"
                raise InputError(f"Images in memory must be uint8 [N, H, W, 3], or features [N, D], not {given}.")
        elif not isinstance(images, NumberedPaths):
            here = os.fspath(Path.cwd())
            images = [os.path.join(here, image) for image in images]  # noqa: PTH118 (Path is slow on millions)
        if labels.ndim != 2 or labels.shape[0] != len(images):
            raise InputError(f"{len(images):,} images need labels of shape [{len(images)}, C], not {labels.shape}.")
        if self.groups is not None and len(self.groups) != len(images):
            raise InputError(f"{len(images):,} images need as many groups, not {len(self.groups):,}.")
        values = labels.data if is_sparse(labels) else labels
        if labels.dtype == bool or not ((values == 1) | (values == -1) | (values == 0)).all():
            given = some(np.unique(values).tolist())
            raise InputError(f"Labels must be 1 (present), -1 (absent) or 0 (unknown); these hold {given}.")
        object.__setattr__(self, "images", images)
        object.__setattr__(self, "labels", labels.astype(np.int8, copy=not is_sparse(labels)))

    def __len__(self) -> int:
        return len(self.images)

    @property
    def num_features(self) -> int | None:
        """The length of the feature vectors, or None if the split holds images."""
        return self.images.shape[1] if isinstance(self.images, np.ndarray) and self.images.ndim == 2 else None

    @property
    def _names(self) -> Sequence[str]:
        """Each image's path; in memory, its row number."""
        if not isinstance(self.images, np.ndarray):
            return self.images
        return [str(row) for row in (range(len(self)) if self.file_rows is None else self.file_rows)]

    def _take(self, rows: Rows) -> "Split":
        groups = None if self.groups is None else [self.groups[row] for row in rows]
        is_indexed = isinstance(self.images, np.ndarray | NumberedPaths)
        images = self.images[rows] if is_indexed else [self.images[row] for row in rows]  # type: ignore[call-overload]
        listed_at = rows if self.listed_at is None else self.listed_at[rows]
        file_rows = None if self.file_rows is None else self.file_rows[rows]
        return Split(images, self.labels[rows], groups, listed_at=listed_at, file_rows=file_rows)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Class names and two splits: what a function under `register_dataset` returns."""

    classes: Sequence[str]
    """The class names, in the order of the labels' columns."""
    train: Split
    """The training split. Settings hide its labels, and validation images are held out from it."""
    test: Split
    """The test split."""
    blocks: Mapping[str, Sequence[str]] | None = None
    """For each block's name, the names of its classes. The setting `bdl` needs them."""
    notes: Sequence[str] = ()
    """What a reader of the results should know about the data. Records and captions carry these notes."""
    _: dataclasses.KW_ONLY
    blocks_status: str | None = None
    """Where the blocks come from: "recovered", "reconstructed" or, by default, "the user's"."""
    class_groups: Mapping[str, Sequence[str]] | None = None
    """Named groups of classes, each of which gets its own mAP."""
    official: bool | None = None
    """Whether the splits have the publisher's sizes. None for data that has no official sizes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", [str(name) for name in self.classes])
        if repeated := [name for name, times in Counter(self.classes).items() if times > 1]:
            raise InputError(f"Class names must differ, but these are repeated: {some(repeated)}.")
        for name, split in (("training", self.train), ("test", self.test)):
            if not len(split):
                raise InputError(f"The {name} split has no images.")
            if (columns := split.labels.shape[1]) != len(self.classes):
                raise InputError(f"The {name} labels have {columns} columns for {len(self.classes)} classes.")
        if self.train.num_features != self.test.num_features:
            lengths = self.train.num_features, self.test.num_features
            kinds = [f"{length} features" if length else "images" for length in lengths]
            raise InputError(f"The training split has {kinds[0]} and the test split {kinds[1]}. Give both the same.")
        for title, sets in (("blocks", self.blocks), ("class groups", self.class_groups)):
            if strangers := sorted(set().union(*(sets or {}).values()) - set(self.classes)):
                raise InputError(f"The {title} name classes that the dataset lacks: {some(strangers)}.")
        object.__setattr__(self, "blocks_status", (self.blocks_status or "the user's") if self.blocks else None)


def keep_images(dataset: Dataset, train: np.ndarray, test: np.ndarray, fate: str) -> Dataset:
    """`dataset` with the rows that the two masks mark, and a note that counts the others and gives their `fate`."""
    if train.all() and test.all():
        return dataset
    note = f"{(~train).sum():,} training and {(~test).sum():,} test images {fate}"
    if not (train.any() and test.any()):
        raise InputError(f"{note}, which leaves a split empty. Check the dataset's files and --data-root.")
    kept = dataset.train._take(np.flatnonzero(train)), dataset.test._take(np.flatnonzero(test))
    return dataclasses.replace(dataset, train=kept[0], test=kept[1], notes=[*dataset.notes, note])


def drop_images_without_positive(dataset: Dataset) -> Dataset:
    """The dataset without the images that have no positive label, as the papers use the standard datasets."""
    kept = has_positive(dataset.train.labels), has_positive(dataset.test.labels)
    return keep_images(dataset, *kept, "with no positive were dropped")


def compare_with_official(
    dataset: Dataset, official: tuple[int, int], unit: str = "images", found: tuple[int, int] | None = None
) -> Dataset:
    """The dataset with `official` set, and with a note if its training and test sizes are not the official ones.

    The sizes are the numbers of images, unless `found` gives counts of another `unit`.
    """
    found = found or (len(dataset.train), len(dataset.test))
    note = (
        f"not the official split: {found[0]:,} training and {found[1]:,} test {unit}, "
        f"where the official one has {official[0]:,} and {official[1]:,}"
    )
    notes = dataset.notes if found == official else [note, *dataset.notes]
    return dataclasses.replace(dataset, official=found == official, notes=notes)


def with_frequency_groups(dataset: Dataset) -> Dataset:
    """The dataset with five equal groups of classes, from the fewest known training labels (G1) to the most (G5)."""
    parts = np.array_split(np.argsort(known_by_class(dataset.train.labels), kind="stable"), len(FREQUENCY_GROUPS))
    groups = [[dataset.classes[column] for column in sorted(part)] for part in parts]
    return dataclasses.replace(dataset, class_groups=dict(zip(FREQUENCY_GROUPS, groups, strict=True)))


@dataclass(frozen=True)
class DatasetSize:
    """The size of a whole dataset, by which `--plan-for` plans on a machine that lacks it."""

    train_images: int
    """The number of training images."""
    test_images: int
    """The number of test images."""
    classes: Sequence[str] | int
    """The class names, or their number."""
    has_blocks: bool = False
    """Whether it has the blocks that the setting `bdl` needs."""
    features: int | None = None
    """The length of its feature vectors, if it holds those."""
    labels_per_image: tuple[int, int] | None = None
    """If its labels are sparse, how many are known for a training image and for a test image."""
    is_rough: bool = False
    """Whether a user's copy may differ from these figures."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DatasetReader(Plugin):
    family: str
    size: DatasetSize | None = None
    default_settings: tuple[str, ...] = ("bdl", "partial")
    is_table: ClassVar[bool] = False

    def read(self, root: Path | None, options: Mapping[str, Any]) -> Dataset:
        if root is not None and not root.is_dir():
            raise InputError(f"--data-root {root} is not a folder. Give the folder that holds your datasets.")
        reserved = {"reader": self, "root": root if self.is_table else root or Path.cwd()}
        with refusing(f"The dataset {self.name} could not be read"):
            dataset = self.target(**self.asked_for(reserved), **options)
        if not isinstance(dataset, Dataset):
            raise InputError(f"The dataset {self.name} returned {type(dataset).__name__}, not a plbench.Dataset.")
        return dataset


@dataclass(frozen=True, eq=False, kw_only=True)
class FileReader(DatasetReader):
    """Reads a user's own file or folder. Its `target` takes this `reader`, the `root` and the options."""

    path: Path
    label_values: LabelValues | None
    is_table = True


Reader = TypeVar("Reader", bound=Callable[..., Dataset])
DATASETS = PluginRegistry[DatasetReader]("dataset", "plbench.datasets")


def register_dataset(
    name: str,
    *,
    title: str | None = None,
    family: str | None = None,
    default_settings: Sequence[str] = DatasetReader.default_settings,
    size: DatasetSize | None = None,
) -> Callable[[Reader], Reader]:
    """Register a function that returns a `Dataset`.

    If the function has an argument `root`, it is given the `--data-root` folder. Its other arguments are the dataset's
    options.

    Args:
        title: the dataset's name in tables.
        family: the key by which methods and recipes choose their defaults for it. By default it is the name.
        default_settings: the settings of a run that names none. Give ["given"] if labels are missing already.
        size: a `DatasetSize`, so that `--plan-for` can plan without the data.
    """
    name = plugin_name(name, "register_dataset")

    def register(function: Reader) -> Reader:
        parameters = parameters_of(function)
        reserved = frozenset(parameter.name for parameter in parameters) & {"root"}
        reader = DatasetReader(
            name=name,
            title=title and str(title),
            target=function,
            options=options_of(parameters, reserved),
            reserved=reserved,
            source=Source(function),
            family=family or name,
            size=size,
            default_settings=(default_settings,) if isinstance(default_settings, str) else tuple(default_settings),
        )
        DATASETS.add(reader)
        return function

    return register


def find_folder(root: Path, candidates: Sequence[str], marker: str, layout: str) -> Path:
    """The first of the `candidates` under `root` that holds the file or folder `marker`. "." stands for `root`.

    If there is none, an `InputError` tells the user to point `--data-root` at the folder that holds `layout`.
    """
    for candidate in candidates:
        if (root / candidate / marker).exists():
            return (root / candidate).absolute()
    raise InputError(f"No {marker} was found under {root}. Point --data-root at the folder that holds {layout}.")
