"""Datasets of feature vectors: a .npz file, or a folder as Cole et al. publish their ResNet-50 features."""

import math
import zipfile
from pathlib import Path
from typing import IO, Literal

import numpy as np
import psutil

from ..base.console import format_bytes, warn
from ..base.errors import InputError, refusing, some
from ..base.options import Count, OpenShare
from ..table.columns import TEST_SHARE
from ..table.sheet import check_size, keyword
from ..table.values import ABSENT, BAD, MINUS_ONE, PRESENT, SIDES, LabelValues, Meanings, plain
from .dataset import Dataset, FileReader, Split, as_features
from .splitting import SeededSplit, marked_split

COLE_FEATURES, COLE_LABELS = "{}_features_imagenet_resnet50.npy", "formatted_{}_labels.npy"
COLE_FAMILIES = {"pascal": "voc", "coco": "coco", "nuswide": "nuswide", "cub": "cub"}
"""By the name of the folder."""
_ARRAYS = ("features", "labels", "classes", "split", "group", "groups")
_SAVE = "np.savez(FILE, features=X, labels=Y)"


def read_npz(
    reader: FileReader,
    root: Path | None,
    test_share: OpenShare = TEST_SHARE,
    split_seed: Count = 0,
    blank: Literal["unknown", "negative", "negative-in-test"] | None = None,
) -> Dataset:
    """Your own feature vectors and labels."""
    path = reader.path
    arrays = read_arrays(path, _ARRAYS[:2], _ARRAYS[2:])
    features, labels = as_features(arrays["features"], path), _labels_in(path, arrays["labels"], reader.label_values)
    rows, columns = labels.shape
    for name, array in arrays.items():
        length = columns if name == "classes" else rows
        if array.shape[:1] != (length,) or (name in _ARRAYS[2:] and array.ndim > 1):
            raise InputError(
                f"{path} has labels of shape {labels.shape}, so `{name}` needs {length:,} entries, and its shape is "
                f"{array.shape}. Save `labels` with a row for each vector and a column for each class."
            )
    written = _texts(arrays.get("group", arrays.get("groups", np.full(rows, ""))))
    groups = ["" if text == "nan" else plain(text) for text in written]
    if "split" in arrays:
        texts = _texts(arrays["split"])
        sides = {text: SIDES.get(keyword(text) or text) for text in set(texts)}
        if strange := sorted(repr(text) for text, side in sides.items() if side is None):
            raise InputError(f"The `split` of {path} holds {some(strange)}. Write train or test for each row.")
        is_test, notes = marked_split(path, np.array([sides[text] for text in texts]))
    else:
        is_test = SeededSplit(path, test_share, split_seed).of_vectors(features, groups, labels)
        notes = [f"a seeded split, with {is_test.mean():.0%} of the rows for testing"]
    if blank in ("negative", "negative-in-test"):
        labels[(labels == 0) & (is_test | (blank == "negative"))[:, None]] = -1
        notes = [*notes, f"blank labels{'' if blank == 'negative' else ' of the test rows'} are taken as negatives"]
    train, test = (
        Split(features[side], labels[side], [groups[row] for row in side] if any(groups) else None, file_rows=side)
        for side in (np.flatnonzero(~is_test), np.flatnonzero(is_test))
    )
    return Dataset(_texts(arrays["classes"]) if "classes" in arrays else _numbered(columns), train, test, notes=notes)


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
        features = as_features(read_array(files[0]), files[0])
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
    """The arrays of a .npz file that have these names. If some are `optional`, any other is named."""
    with refusing(f"{path} is not a whole .npz file", f"Save it with {_SAVE}."), zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if missing := [name for name in needed if name not in members]:
            held = some(list(members)) or "none"
            raise InputError(f"{path} has no array `{missing[0]}`; it holds {held}. Save it with {_SAVE}.")
        wanted = [name for name in (*needed, *optional) if name in members]
        for name in wanted:
            _check_header(path, name, archive.open(members[name]))
        arrays = {name: np.lib.format.read_array(archive.open(members[name]), allow_pickle=False) for name in wanted}
    if optional and (others := [f"`{name}`" for name in members if name not in wanted]):
        warn(
            f"These arrays of {path} are not read: {some(others)}. If one marks rows that belong together, such as a "
            "patient's, name it `group`; if it marks the test rows, `split`."
        )
    return arrays


def _check_header(path: Path, name: str, member: IO[bytes]) -> None:
    """Before anything is unpacked, since a small file can hold a vast array."""
    is_first_version = np.lib.format.read_magic(member) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds Python objects, which are not safe to load. Save plain arrays: np.asarray(names, str) "
            "for text, np.asarray(labels, float) for labels with gaps, and matrix.toarray() for a sparse matrix."
        )
    if name == "labels":
        check_size(path, rows=math.prod(shape[:1]), classes=math.prod(shape[1:]), cells=math.prod(shape))
    # It is held as it was saved, and again as float32.
    if (size := math.prod(shape) * (dtype.itemsize + 4)) > psutil.virtual_memory().total:
        raise InputError(f"`{name}` of {path} needs {format_bytes(size)}, more than the memory. Save fewer rows.")


def _labels_in(path: Path, values: np.ndarray, label_values: LabelValues | None) -> np.ndarray:
    """Each value means what it would in a table's cell, and NaN is unknown."""
    if values.ndim != 2 or not values.size:
        raise InputError(f"{path} has labels of shape {values.shape}. Save them as [N, C], a column for each class.")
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


def _texts(values: np.ndarray) -> list[str]:
    items = (item.decode(errors="replace") if isinstance(item, bytes) else item for item in values.tolist())
    return [str(item).strip() for item in items]


def _numbered(classes: int) -> list[str]:
    return [f"class {number}" for number in range(classes)]
