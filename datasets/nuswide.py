"""NUS-WIDE (Chua et al., CIVR 2009), from the publisher's lists or from the CSV file that came with ASL."""

import csv
from pathlib import Path
from typing import Literal

import numpy as np

from plbench import Dataset, InputError, Split, register_dataset
from plbench.datasets import standard
from plbench.toolkit import find_folder, some, split_tags

_CSV = "nus_wid_data.csv"
_LABELS = ("Groundtruth/TrainTestLabels", "TrainTestLabels")
# The publisher's Labels_lake_Train.txt holds this in place of one 0 or 1.
_STRAY_FLAG = "-1130179"


@register_dataset("nuswide", title="NUS-WIDE", size=standard.SIZES["nuswide"])
def nuswide(root: Path, *, source: Literal["auto", "official", "csv"] = "auto") -> Dataset:
    """NUS-WIDE: 81 classes; the official files, or else nus_wid_data.csv."""
    markers = {"auto": (*_LABELS, _CSV), "official": _LABELS, "csv": (_CSV,)}[source]
    names = "nuswide", "NUS-WIDE", "nus_wide", "."
    marker = next((marker for marker in markers for name in names if (root / name / marker).exists()), markers[0])
    layout = f"nuswide/ with Groundtruth/, ImageList/, Concepts81.txt and Flickr/, or with {_CSV} and images/"
    folder = find_folder(root, names, marker, layout)
    dataset = _read_csv(folder) if marker == _CSV else _read_official(folder, folder / marker)
    return standard.finish(standard.with_standard_blocks(dataset, "nuswide"), "nuswide")


def _read_official(folder: Path, labels: Path) -> Dataset:
    classes = standard.read_lines(standard.first_existing(folder, "Concepts81.txt", "ConceptsList/Concepts81.txt"))
    photos = standard.first_existing(folder, "Flickr", "images")
    splits, notes = [], list[str]()
    for split in ("Train", "Test"):
        listing = standard.first_existing(folder, f"ImageList/{split}Imagelist.txt", f"{split}Imagelist.txt")
        names = [name.replace("\\", "/") for name in standard.read_lines(listing)]
        columns = [_read_flags(labels / f"Labels_{name}_{split}.txt", listing, len(names), notes) for name in classes]
        splits.append(Split([f"{photos}/{name}" for name in names], np.stack(columns, axis=1)))
    return Dataset(classes, splits[0], splits[1], notes=notes)


def _read_flags(path: Path, listing: Path, images: int, notes: list[str]) -> np.ndarray:
    flags = standard.read_text(path).split()
    if len(flags) != images:
        raise InputError(f"{path} has {len(flags):,} lines for the {images:,} images of {listing}. Download it again.")
    if strange := set(flags) - {"0", "1", _STRAY_FLAG}:
        raise InputError(f"{path}, line {min(map(flags.index, strange)) + 1}: expected 0 or 1. Download it again.")
    if _STRAY_FLAG in flags:
        notes.append(f"the stray value {_STRAY_FLAG} in {path.name} is read as absent")
    return np.where(np.array(flags) == "1", np.int8(1), np.int8(-1))


def _read_csv(folder: Path) -> Dataset:
    path, classes = folder / _CSV, standard.standard_classes("nuswide")
    columns = {name: column for column, name in enumerate(classes)}
    images: dict[str, list[str]] = {"train": [], "val": []}
    labels: dict[str, list[np.ndarray]] = {"train": [], "val": []}
    for number, cells in list(enumerate(csv.reader(standard.read_text(path).splitlines()), start=1))[1:]:
        match [cell.strip() for cell in cells]:
            case [image, tags, "train" | "val" as split]:
                names, image = split_tags(tags), image.replace("\\", "/")
                if strangers := [name for name in names if name not in columns]:
                    raise InputError(f"{path}, row {number}: NUS-WIDE has no class {some(strangers)}. Correct it.")
                images[split].append(f"{folder}/{image}" if "/" in image else f"{folder}/images/{image}")
                labels[split].append(np.full(len(classes), -1, np.int8))
                labels[split][-1][[columns[name] for name in names]] = 1
            case others if any(others):
                raise InputError(f"{path}, row {number}: expected an image, its classes, and train or val. Correct it.")
    train, test = (Split(images[split], np.reshape(labels[split], (-1, len(classes)))) for split in images)
    return Dataset(classes, train, test, notes=[f"the split is that of {_CSV}"])
