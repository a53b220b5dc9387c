"""CUB-200-2011 (Wah et al., 2011), with its 312 attributes as the classes, as in Cole et al. (CVPR 2021).

An attribute is present where its annotator marked it so, however certain they were.
"""

from pathlib import Path

import numpy as np

from plbench import Dataset, InputError, Split, register_dataset
from plbench.datasets.standard import SIZES, first_existing, numbered_fields, official
from plbench.toolkit import compare_with_official, count, find_folder

_LABELS = "attributes/image_attribute_labels.txt"
_FLAGS = {"1": 1, "0": -1}


@register_dataset("cub", title="CUB", default_settings=["cole"], size=SIZES["cub"])  # it has no blocks
def cub(root: Path) -> Dataset:
    """CUB-200-2011: 312 attributes of birds, with the official split."""
    candidates = ["cub/CUB_200_2011", "CUB_200_2011", "cub/CUB_200_2011/CUB_200_2011", "CUB_200_2011/CUB_200_2011", "."]
    folder = find_folder(root, candidates, _LABELS, "attributes.txt and CUB_200_2011/, as the archive unpacks")
    classes = _by_id(first_existing(folder, "../attributes.txt", "attributes/attributes.txt", "attributes.txt"))
    images, sides = _by_id(folder / "images.txt"), _by_id(folder / "train_test_split.txt")
    if sides.keys() != images.keys() or not set(sides.values()) <= _FLAGS.keys():
        raise InputError(f"{folder / 'train_test_split.txt'} should give 1 or 0 for each image. Download it again.")
    rows, columns = ({key: place for place, key in enumerate(keys)} for keys in (images, classes))
    labels = np.zeros((len(rows), len(columns)), np.int8)
    for number, fields in numbered_fields(folder / _LABELS):
        match fields:
            case [image, attribute, flag, *_] if image in rows and attribute in columns and flag in _FLAGS:
                labels[rows[image], columns[attribute]] = _FLAGS[flag]
            case _:
                problem = "expected the id of an image, the id of an attribute, and 1 or 0"
                raise InputError(f"{folder / _LABELS}, line {number}: {problem}. Download it again.")
    if not labels.all():
        raise InputError(f"{folder / _LABELS} lacks {count(int((labels == 0).sum()), 'label')}. Download it again.")
    train, test = (
        Split([f"{folder}/images/{images[key]}" for key in keys], labels[[rows[key] for key in keys]])
        for keys in ([key for key in images if sides[key] == side] for side in "10")
    )
    return compare_with_official(Dataset(list(classes.values()), train, test), official("cub"))


def _by_id(path: Path) -> dict[str, str]:
    values = {}
    for number, (key, *words) in numbered_fields(path):
        if not words or key in values:
            raise InputError(f"{path}, line {number}: expected a new id and its value. Download it again.")
        values[key] = " ".join(words)
    return values
