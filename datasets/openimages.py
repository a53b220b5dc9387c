"""Open Images (Krasin et al., 2017; Kuznetsova et al., IJCV 2020), from its human-verified image-level labels.

Few of an image's classes were verified, in the test split too. The labels stay sparse.
"""

import csv
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plbench import Dataset, InputError, Split, register_dataset, toolkit
from plbench.datasets.standard import SIZES, first_existing, read_lines, read_text
from plbench.toolkit import Entries, NumberedPaths, find_folder, from_entries, refusing, some

_FOLDERS = ("openimages", "OpenImages", ".")
_HIERARCHY = "bbox_labels_600_hierarchy.json"
_PHOTOS = "the photos in train/ and test/"
_ROWS_AT_ONCE = 500_000


@register_dataset("openimages", title="Open Images V3", default_settings=["given"], size=SIZES["openimages"])
def openimages(root: Path) -> Dataset:
    """Open Images V3: 5,000 trainable classes, partly labelled; train for training, test for testing."""
    folder = find_folder(root, _FOLDERS, "2017_11/classes-trainable.txt", f"openimages/ with 2017_11/ and {_PHOTOS}")
    release = folder / "2017_11"
    names = _names(release / "class-descriptions.csv", read_lines(release / "classes-trainable.txt"))
    files = {split: release / split / "annotations-human.csv" for split in ("train", "test")}
    dataset, rows = _read(folder, files, names)
    dataset = toolkit.compare_with_official(dataset, (20_868_755, 1_667_399), "verified labels", rows)
    return toolkit.with_frequency_groups(dataset)


@register_dataset(
    "openimages-boxable",
    title="Open Images V4 boxable",
    family="openimages",
    default_settings=["given"],
    size=SIZES["openimages-boxable"],
)
def openimages_boxable(root: Path) -> Dataset:
    """Open Images V4's boxable classes, partly labelled, with blocks from their hierarchy."""
    folder = find_folder(root, _FOLDERS, _HIERARCHY, f"openimages/ with {_HIERARCHY}, its tables and {_PHOTOS}")
    members = _blocks(folder / _HIERARCHY)
    names = _names(folder / "class-descriptions-boxable.csv", sorted(set().union(*members.values())))
    files = {split: folder / f"{split}-annotations-human-imagelabels-boxable.csv" for split in ("train", "test")}
    blocks = {names[parent]: [names[label] for label in labels] for parent, labels in members.items()}
    dataset, _ = _read(folder, files, names)
    # The paper does not list its classes, so no copy of the files gives its split.
    note = (
        f"not the block-diagonal paper's split: {len(dataset.train):,} training and {len(dataset.test):,} test images "
        f"with a positive and {len(blocks)} blocks over {len(names)} classes, where it has 1,211,648, 80,356 and 68 "
        "over 520"
    )
    notes = [note, *dataset.notes]
    return dataclasses.replace(dataset, blocks=blocks, blocks_status="reconstructed", official=False, notes=notes)


def _names(path: Path, labels: Sequence[str]) -> dict[str, str]:
    """The name of each label. Labels that share one, such as the two Jaguars, are told apart by their ids."""
    described = {cells[0]: cells[1].strip() for cells in csv.reader(read_text(path).splitlines()) if len(cells) > 1}
    if absent := [label for label in labels if label not in described]:
        raise InputError(f"{path} does not describe the classes {some(absent)}. Download it again.")
    uses = Counter(described[label].casefold() for label in labels)
    return {
        label: described[label] + (f" ({label})" if uses[described[label].casefold()] > 1 else "") for label in labels
    }


def _blocks(path: Path) -> dict[str, list[str]]:
    """A block for each class that has subclasses: that class, and those of them that have none of their own.

    A class with several parents goes to the first, so that no two blocks overlap.
    """

    def parents(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for child in (*node.get("Subcategory", ()), *node.get("Part", ())):
            yield from [child] if child.get("Subcategory") else []
            yield from parents(child)

    with refusing(f"{path} is not a whole hierarchy", "Download it again."):
        nodes = list(parents(json.loads(read_text(path))))
        block_of = {node["LabelName"]: node["LabelName"] for node in nodes}
        for node in nodes:
            for child in node["Subcategory"]:
                block_of.setdefault(child["LabelName"], node["LabelName"])
    blocks: dict[str, list[str]] = {}
    for label, parent in block_of.items():
        blocks.setdefault(parent, []).append(label)
    return blocks


def _read(folder: Path, files: Mapping[str, Path], names: Mapping[str, str]) -> tuple[Dataset, tuple[int, int]]:
    """The dataset, and the number of rows in each of the two files."""
    tables = (_read_table(path, list(names), folder, split) for split, path in files.items())
    (train, test), rows, conflicts = zip(*tables, strict=True)
    note = f"labels verified as both present and absent ({sum(conflicts):,}) are read as unknown"
    dataset = Dataset(list(names.values()), train, test, notes=[note] if any(conflicts) else [])
    return toolkit.drop_images_without_positive(dataset), rows


def _read_table(path: Path, labels: list[str], folder: Path, split: str) -> tuple[Split, int, int]:
    """The images with a verified label among `labels`, by id; the file's rows, of any class; and its conflicts."""
    sizes, runs, lengths, marks = zip(*_pieces(path, labels), strict=True)
    ids, run_rows = np.unique(np.concatenate(runs), return_inverse=True)
    # One number for each label, which sorts by image, then class, then value.
    keys = np.repeat(run_rows * (2 * len(labels)), np.concatenate(lengths))
    keys += np.concatenate(marks)
    del runs, run_rows, lengths, marks
    keys.sort()
    keep = np.ones(len(keys), bool)
    keep[1:] = keys[1:] != keys[:-1]
    keys = keys[keep]
    values = (keys & 1).astype(np.int8) * 2 - 1
    keys >>= 1
    conflicts = np.flatnonzero(keys[1:] == keys[:-1])
    values[conflicts] = values[conflicts + 1] = 0
    entries = Entries((keys // len(labels)).astype(np.int32), (keys % len(labels)).astype(np.int32), values)
    del keys
    matrix = from_entries(entries, (len(ids), len(labels)), sparse=True)
    photos = first_existing(folder, split, f"images/{split}", f"{split}_0")
    sharded = photos.name != split
    paths = NumberedPaths(str(folder / split if sharded else photos), ids, sharded)
    return Split(paths, matrix), sum(sizes), len(conflicts)


def _pieces(path: Path, labels: list[str]) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each piece of the file: its rows, the id and length of each image's run, and 2 × column + is present."""
    import pandas as pd

    columns = pd.Index(labels)
    types: dict[str, Any] = {"ImageID": object, "LabelName": "category", "Confidence": np.float32}
    with (
        refusing(f"{path} is not a whole table of ImageID, LabelName and Confidence", "Download it again."),
        pd.read_csv(path, usecols=list(types), dtype=types, na_filter=False, chunksize=_ROWS_AT_ONCE) as pieces,
    ):
        for piece in pieces:
            confidence, named = piece["Confidence"].to_numpy(), piece["LabelName"].array
            if len(odd := np.flatnonzero((confidence != 0) & (confidence != 1))):
                raise InputError(
                    f"{path}, row {piece.index[odd[0]] + 2}: Confidence is {confidence[odd[0]]:g}, not 0 or 1. "
                    "Use the table of human-verified labels."
                )
            class_columns = columns.get_indexer(named.categories)[named.codes]
            texts = piece["ImageID"].to_numpy()[class_columns >= 0]
            is_start = np.ones(len(texts), bool)
            is_start[1:] = texts[1:] != texts[:-1]
            starts = np.flatnonzero(is_start)
            marks = (2 * class_columns + (confidence == 1))[class_columns >= 0].astype(np.int32)
            yield len(piece), _numbers(texts[starts].tolist()), np.diff(starts, append=len(texts)), marks


def _numbers(ids: list[str]) -> np.ndarray:
    if odd := [text for text in ids if len(text) != 16]:
        raise ValueError(f"the image id {odd[0][:40]!r} is not 16 hexadecimal digits")
    return np.frombuffer(bytes.fromhex("".join(ids)), ">u8").astype(np.uint64)
