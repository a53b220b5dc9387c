"""MS-COCO (Lin et al., ECCV 2014). As in the papers, the validation split is the test set."""

import json
from pathlib import Path

import numpy as np

from plbench import Dataset, InputError, Split, register_dataset
from plbench.datasets.standard import SIZES, finish, first_existing, with_standard_blocks
from plbench.toolkit import find_folder, refusing

_USED = {"images", "annotations", "categories", "id", "image_id", "category_id", "file_name", "name"}


@register_dataset("coco2014", title="COCO 2014", family="coco", size=SIZES["coco2014"])
def coco2014(root: Path) -> Dataset:
    """MS-COCO 2014: 80 classes; train2014 for training, val2014 for testing."""
    return finish(_read(root, "2014"), "coco2014")


@register_dataset("coco2017", title="COCO 2017", family="coco", size=SIZES["coco2017"])
def coco2017(root: Path) -> Dataset:
    """MS-COCO 2017: 80 classes; train2017 for training, val2017 for testing."""
    return finish(_read(root, "2017"), "coco2017")


def _read(root: Path, year: str) -> Dataset:
    layout = f"coco{year}/ with train{year}/, val{year}/ and annotations/instances_{{train,val}}{year}.json"
    folder = find_folder(root, [f"coco{year}", "coco", "."], f"annotations/instances_train{year}.json", layout)
    classes, train = _read_split(folder, f"train{year}")
    test_classes, test = _read_split(folder, f"val{year}")
    if test_classes != classes:
        raise InputError(f"The two annotation files in {folder} list different categories. Download them again.")
    return with_standard_blocks(Dataset(classes, train, test), "coco")


def _read_split(folder: Path, split: str) -> tuple[list[str], Split]:
    path = folder / "annotations" / f"instances_{split}.json"
    with refusing(f"{path} is not a whole COCO instances file", "Download it again."):
        # Outlines are dropped as they are parsed; kept, they take gigabytes.
        content = json.loads(path.read_bytes(), object_hook=lambda item: {key: item[key] for key in _USED & set(item)})
        categories = sorted(content["categories"], key=lambda category: category["id"])
        listed_at = np.argsort([image["id"] for image in content["images"]], kind="stable")
        images = [content["images"][place] for place in listed_at]
        columns = {category["id"]: column for column, category in enumerate(categories)}
        rows = {image["id"]: row for row, image in enumerate(images)}
        labels = np.full((len(images), len(categories)), -1, np.int8)
        for annotation in content["annotations"]:
            labels[rows[annotation["image_id"]], columns[annotation["category_id"]]] = 1
        classes, names = [category["name"] for category in categories], [image["file_name"] for image in images]
    photos = first_existing(folder, split, f"images/{split}")
    return classes, Split([f"{photos}/{name}" for name in names], labels, listed_at=listed_at)
