"""A cell's logits, in `scores.npz` beside its record, and their labels, which cells share in `OUT/labels/`."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import InputError, refusing
from ..base.files import atomic_write, unless_damaged
from ..base.hashing import digest
from ..base.labels import Labels
from .packs import read_packed_arrays
from .schema import Evaluation, Result

SCORES, HEADS, LABELS, TUNING = "scores.npz", "heads.npz", "labels", "tuning"


def scores_name(split: str, evaluation: Evaluation) -> str:
    return f"{split}/{evaluation.weights}/{evaluation.epoch}"


def pack_labels(name: str, labels: Labels) -> dict[str, np.ndarray]:
    if isinstance(labels, np.ndarray):
        return {name: labels}
    return {name: labels.data, f"{name}/indices": labels.indices, f"{name}/indptr": labels.indptr}


def pack_classes(classes: Sequence[str], groups: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    return {"classes": np.frombuffer(json.dumps({"names": classes, "groups": groups}).encode(), np.uint8)}


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def write_labels(out: Path, arrays: Mapping[str, Any]) -> str:
    """Gives the file's name, which is a hash of its content. A whole file of that name is left as it is."""
    path = out / LABELS / f"{digest(*(part for item in arrays.items() for part in item))}.npz"
    with unless_damaged(path, quiet=True), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return path.name
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)
    return path.name


def label_paths(record: Result) -> list[Path]:
    return [record.folder.parents[1] / LABELS / Path(name).name for name in record.label_files]


def _packed(record: Result) -> dict[str, np.ndarray]:
    """In a pack, an array's name starts with its cell's id, or with one of the names in the record's `label_files`."""
    arrays = read_packed_arrays(record.pack) if record.pack and record.label_files else {}
    starts = [f"{owner}/" for owner in (record.id, *record.label_files)]
    return {name.removeprefix(start): arrays[name] for start in starts for name in arrays if name.startswith(start)}


def read_scores(record: Result, *names: str) -> list[np.ndarray]:
    if record.pack:
        packed = _packed(record)
        if absent := sorted(set(names) - set(packed)):
            lack = f"no {absent[0]} of {record.title}" if packed else "only metrics"
            raise InputError(f"This needs scores, and {record.pack} holds {lack}. Run its grid to get them.")
        return [packed[name] for name in names]
    found: dict[str, np.ndarray] = {}
    for path in (*label_paths(record), record.folder / SCORES):
        fix = "Delete its folder and run" if path.name == SCORES else "Copy it with the cells, or else run"
        with refusing(f"{path} cannot be read", f"{fix} the grid again."), np.load(path, allow_pickle=False) as arrays:
            found = {name: arrays[name] for name in names if name in arrays} | found
        if len(found) == len(names):
            return [found[name] for name in names]
    raise InputError(
        f"{record.folder / SCORES} holds no {min(set(names) - set(found))}. Use --select last or the threshold "
        "0.5, or delete the cell's folder and run the grid again."
    )


def stored_names(record: Result) -> set[str]:
    """Empty if the scores have been deleted, or are damaged."""
    if record.pack:
        return set(_packed(record))
    with unless_damaged(path := record.folder / SCORES, quiet=True), np.load(path, allow_pickle=False) as arrays:
        return set(arrays)
    return set()


def stored_head(record: Result, evaluation: Evaluation) -> dict[str, np.ndarray]:
    """The weights of a linear head at this evaluation. Empty if they were not kept, or are damaged."""
    path, ending = record.folder / HEADS, scores_name("", evaluation)
    with unless_damaged(path, quiet=True), np.load(path, allow_pickle=False) as arrays:
        return {name.removesuffix(ending): arrays[name] for name in arrays if name.endswith(ending)}
    return {}


def stored_classes(record: Result) -> tuple[list[str], dict[str, list[int]]]:
    """The class names, and the columns of each group of classes."""
    content = json.loads(read_scores(record, "classes")[0].tobytes())
    return content["names"], content["groups"]


def stored_labels(record: Result, name: str) -> Labels:
    (values,) = read_scores(record, name)
    if values.ndim == 2:
        return values
    from scipy.sparse import csr_array

    indices, indptr = read_scores(record, f"{name}/indices", f"{name}/indptr")
    labels = csr_array((values, indices, indptr), shape=(len(indptr) - 1, record.dataset.classes))
    labels.check_format()  # SciPy trusts the indices, and these may be a stranger's
    return labels


def stored_split(
    record: Result, evaluation: Evaluation, split: str, labels: str = "labels"
) -> tuple[np.ndarray, Labels]:
    """The logits of one evaluation, and their labels. Sparse validation logits are cut down to those labels."""
    (scores,), known = read_scores(record, scores_name(split, evaluation)), stored_labels(record, f"{split}/{labels}")
    if not isinstance(known, np.ndarray) and (split, labels) == ("validation", "labels"):
        scores = scores[read_scores(record, "validation/visible")[0]]
    return scores, known


def stored_groups(record: Result) -> np.ndarray | None:
    """The group of each test image. None if each image stands alone."""
    if record.pack:
        return _packed(record).get("test/groups")
    for path in label_paths(record):
        with np.load(path, allow_pickle=False) as arrays:
            if "test/groups" in arrays:
                return arrays["test/groups"]
    return None
