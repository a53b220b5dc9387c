"""PASCAL VOC (Everingham et al., IJCV 2010), from the per-class lists in ImageSets/Main.

In those lists 0 means that the class is present only as "difficult" objects. It does not mean unknown.
"""

from pathlib import Path
from typing import Literal

import numpy as np

from plbench import Dataset, InputError, Split, register_dataset
from plbench.datasets.standard import SIZES, numbered_fields, official, standard_classes, with_standard_blocks
from plbench.toolkit import compare_with_official, drop_images_without_positive, find_folder, some

Difficult = Literal["negative", "positive", "unknown"]
_DIFFICULT_LABEL = {"negative": -1, "positive": 1, "unknown": 0}


@register_dataset("voc2007", title="VOC 2007", family="voc", size=SIZES["voc2007"])
def voc2007(root: Path, *, difficult: Difficult = "negative") -> Dataset:
    """PASCAL VOC 2007: 20 classes; trainval for training, test for testing."""
    return _read(root, "VOC2007", "trainval", "test", difficult)


@register_dataset("voc2012", title="VOC 2012", family="voc", size=SIZES["voc2012"])
def voc2012(root: Path, *, difficult: Difficult = "negative") -> Dataset:
    """PASCAL VOC 2012: 20 classes; train for training, val for testing."""
    return _read(root, "VOC2012", "train", "val", difficult)


def _read(root: Path, edition: str, train: str, test: str, difficult: Difficult) -> Dataset:
    # The editions share a layout, so only its name tells that `root` is the other one.
    is_other_edition = root.resolve().name.upper() in {"VOC2007", "VOC2012"} - {edition}
    candidates = [f"VOCdevkit/{edition}", edition, f"../{edition}" if is_other_edition else "."]
    layout = f"VOCdevkit/{edition}/ with JPEGImages/ and ImageSets/Main/"
    folder = find_folder(root, candidates, "ImageSets/Main", layout)
    classes = standard_classes("voc")
    splits = [_read_split(folder, split, classes, _DIFFICULT_LABEL[difficult]) for split in (train, test)]
    dataset = with_standard_blocks(Dataset(classes, splits[0], splits[1]), "voc")
    # Compared first, since `difficult` decides which images have a positive.
    return drop_images_without_positive(compare_with_official(dataset, official(edition.lower())))


def _read_split(folder: Path, split: str, classes: list[str], difficult_label: int) -> Split:
    paths = [folder / "ImageSets" / "Main" / f"{name}_{split}.txt" for name in classes]
    flags = [_read_flags(path) for path in paths]
    images = sorted(set().union(*flags))
    for path, listed in zip(paths, flags, strict=True):
        if len(listed) < len(images):
            absent = [image for image in images if image not in listed]
            raise InputError(f"{path} lacks images that other classes list: {some(absent)}. Download it again.")
    labels = np.array([[listed[image] for image in images] for listed in flags], np.int8).T
    labels[labels == 0] = difficult_label
    return Split([f"{folder}/JPEGImages/{image}.jpg" for image in images], np.ascontiguousarray(labels))


def _read_flags(path: Path) -> dict[str, int]:
    flags: dict[str, int] = {}
    for number, fields in numbered_fields(path):
        match fields:
            case [image, "1" | "0" | "-1" as flag] if flags.get(image, int(flag)) == int(flag):
                flags[image] = int(flag)
            case _:
                raise InputError(f"{path}, line {number}: expected a new image id and 1, 0 or -1. Download it again.")
    return flags
