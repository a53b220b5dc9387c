"""Datasets of feature vectors: a .npz file, or a folder as Cole et al. publish their ResNet-50 features."""

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from ..base.errors import InputError, describe, refusing, some
from ..base.hashing import generator_for
from ..base.options import Count
from ..table.sheet import fold
from ..table.values import ABSENT, BAD, MINUS_ONE, PRESENT, LabelValues, Meanings
from .dataset import Dataset, FileReader, Split, as_features

COLE_FEATURES, COLE_LABELS = "{}_features_imagenet_resnet50.npy", "formatted_{}_labels.npy"
COLE_FAMILIES = {"pascal": "voc", "coco": "coco", "nuswide": "nuswide", "cub": "cub"}
"""By the name of the folder."""
_TRAINING, _VALIDATION = ("train", "training", "trainval"), ("val", "valid", "validation", "dev")
_TEST = "test", "testing"
_SAVE = "np.savez(FILE, features=X, labels=Y)"


def is_feature_folder(path: Path) -> bool:
    return (path / COLE_FEATURES.format("train")).is_file()


def read_npz(
    reader: FileReader,
    root: Path | None,
    *,
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2,
    split_seed: Count = 0,
) -> Dataset:
    """Your own feature vectors and labels."""
    path, label_values = reader.path, reader.label_values
    arrays = read_arrays(path, ("features", "labels"), ("classes", "split"))
    features, labels = features_in(path, arrays["features"]), _labels_in(path, arrays["labels"], label_values)
    rows, columns = labels.shape
    for name, length in (("features", rows), ("split", rows), ("classes", columns)):
        if name in arrays and (arrays[name].shape[:1] != (length,) or (name != "features" and arrays[name].ndim > 1)):
            raise InputError(
                f"{path} has labels of shape {labels.shape}, so `{name}` needs {length:,} entries, and its shape is "
                f"{arrays[name].shape}. Save `labels` with a row for each vector and a column for each class."
            )
    if "split" in arrays:
        is_test, notes = _given_split(path, arrays["split"])
    else:
        is_test = generator_for(split_seed, "feature split").permutation(rows) < round(test_share * rows)
        notes = [f"a seeded split, with {test_share:.0%} of the rows for testing"]
    if is_test.all() or not is_test.any():
        raise InputError(f"{path} needs both training and test rows. Mark them in an array called `split`.")
    classes = _texts(arrays["classes"]) if "classes" in arrays else _numbered(columns)
    train, test = (Split(features[side], labels[side]) for side in (~is_test, is_test))
    return Dataset(classes, train, test, notes=notes)


def read_cole_folder(path: Path, label_values: LabelValues | None = None) -> Dataset:
    """Read features and labels in the layout of Cole et al. (2021). What they call `val` is the test split."""
    splits = []
    for split in ("train", "val"):
        files = [path / name.format(split) for name in (COLE_FEATURES, COLE_LABELS)]
        if missing := [file.name for file in files if not file.is_file()]:
            raise InputError(
                f"{path} lacks {some(missing)}. The features are in Zenodo record 10162606. So are the labels of "
                "NUS-WIDE. For the others, run preproc/format_*.py in elijahcole/single-positive-multi-label."
            )
        features = features_in(files[0], read_array(files[0]))
        labels = _labels_in(files[1], read_array(files[1]), label_values)
        if len(features) != len(labels):
            raise InputError(
                f"{files[0]} has {len(features):,} rows and {files[1].name} {len(labels):,}. Make the labels again "
                "from the whole dataset."
            )
        splits.append(Split(features, labels))
    return Dataset(_numbered(splits[0].labels.shape[1]), splits[0], splits[1])


def read_array(path: Path) -> np.ndarray:
    with refusing(f"{path} is not a whole .npy file", "Copy or save it again."), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_arrays(path: Path, needed: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """The arrays of a .npz file that have these names."""
    try:
        with path.open("rb") as opened, np.lib.npyio.NpzFile(opened, allow_pickle=False) as file:
            held = list(file)
            arrays = {name: np.asarray(file[name]) for name in (*needed, *optional) if name in held}
    except Exception as error:  # zipfile, zlib and NumPy raise many kinds
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are not safe to load. Save plain arrays: np.asarray(names, str) "
                "for text, np.asarray(labels, float) for labels with gaps, and matrix.toarray() for a sparse matrix."
            ) from error
        raise InputError(f"{path} is not a whole .npz file ({describe(error)}). Save it with {_SAVE}.") from error
    if missing := [name for name in needed if name not in arrays]:
        raise InputError(f"{path} has no array `{missing[0]}`; it holds {some(held) or 'none'}. Save it with {_SAVE}.")
    return arrays


def features_in(path: Path, values: np.ndarray) -> np.ndarray:
    try:
        return as_features(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _labels_in(path: Path, values: np.ndarray, label_values: LabelValues | None) -> np.ndarray:
    """Each value means what it would in a table's cell, and NaN is unknown."""
    if values.ndim != 2 or not values.size:
        raise InputError(
            f"{path} has labels of shape {values.shape}. Save them as [N, C], with a column for each class."
        )
    meanings, distinct = Meanings(label_values), np.unique(values)
    texts = _texts(distinct.astype(int) if distinct.dtype == bool else distinct)
    codes = np.array([meanings[text] for text in texts])
    if strange := [text for text, code in zip(texts, codes, strict=True) if code == BAD]:
        raise InputError(f"{path} has the labels {some(strange)}. Write {meanings.choices} (NaN among numbers).")
    if ABSENT in codes and MINUS_ONE in codes:
        raise InputError(
            f"{path} has both 0 and -1 among its labels, and either may mean unknown. Say which with --label-values "
            "POSITIVE,NEGATIVE,UNKNOWN: 1,0,-1 or 1,-1,0."
        )
    labels = np.zeros(values.shape, np.int8)
    labels[np.isin(values, distinct[codes == PRESENT])] = 1
    labels[np.isin(values, distinct[(codes == ABSENT) | (codes == MINUS_ONE)])] = -1
    return labels


def _given_split(path: Path, split: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Which rows are for testing, and notes. As in a table, validation rows are tested on only if no others are."""
    sides = np.array([fold(text) for text in _texts(split)])
    if strange := sorted(set(sides.tolist()) - {*_TRAINING, *_VALIDATION, *_TEST}):
        raise InputError(
            f"The `split` of {path} holds {some(list(map(repr, strange)))}. Write train or test for each row."
        )
    is_test, is_validation = np.isin(sides, _TEST), np.isin(sides, _VALIDATION)
    if not is_validation.any():
        return is_test, []
    if is_test.any():
        return is_test, [f"the training rows include {is_validation.sum():,} marked as validation"]
    return is_validation, ["the rows marked as validation are the test rows"]


def _texts(values: np.ndarray) -> list[str]:
    return [
        (item.decode(errors="replace") if isinstance(item, bytes) else str(item)).strip() for item in values.tolist()
    ]


def _numbered(classes: int) -> list[str]:
    return [f"class {number}" for number in range(classes)]
