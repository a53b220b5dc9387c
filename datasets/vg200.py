"""VG-200: the 200 commonest classes of Visual Genome (Krishna et al., IJCV 2017), as split by Chen et al., ICCV 2019.

The label file numbers its classes and does not name them.
"""

import json
from pathlib import Path

import numpy as np

from plbench import Dataset, InputError, Split, register_dataset
from plbench.datasets.standard import SIZES, official, read_lines, read_text
from plbench.toolkit import compare_with_official, drop_images_without_positive, find_folder, refusing

CLASSES = 200
_LABELS = "vg_category_200_labels_index.json"
_OTHER_FOLDERS = "VG_100K/images", "VG_100K_2"
_NOTE = "the public list has 82,904 training images, where the SR-ST paper counts 98,249"


@register_dataset("vg200", title="VG-200", default_settings=["partial"], size=SIZES["vg200"])  # it has no blocks
def vg200(root: Path, *, keep_without_positive: bool = False) -> Dataset:
    """Visual Genome's 200 commonest classes, with the public training and test lists."""
    layout = f"vg200/ with VG_100K/, VG_100K_2/, {{train,test}}_list_500.txt and {_LABELS}"
    folder = find_folder(root, ["vg200", "vg", "VG", "."], _LABELS, layout)
    with refusing(f"{folder / _LABELS} is not whole", "Download it again."):
        present = dict(json.loads(read_text(folder / _LABELS)))
    # The publisher ships the photos in two folders. Many users merge them, the authors into VG_100K/images/.
    places = {path.name: place for place in _OTHER_FOLDERS for path in folder.glob(f"{place}/*")}
    train, test = (_read_split(folder, split, present, places) for split in ("train", "test"))
    dataset = Dataset([f"class {number}" for number in range(CLASSES)], train, test, notes=[_NOTE])
    dataset = compare_with_official(dataset, official("vg200"))
    return dataset if keep_without_positive else drop_images_without_positive(dataset)


def _read_split(folder: Path, split: str, present: dict[str, list[int]], places: dict[str, str]) -> Split:
    names = read_lines(folder / f"{split}_list_500.txt")
    labels = np.full((len(names), CLASSES), -1, np.int8)
    for row, name in enumerate(names):
        columns = present.get(name)
        if not isinstance(columns, list) or not all(type(item) is int and 0 <= item < CLASSES for item in columns):
            raise InputError(
                f"{folder / _LABELS} should give {name} a list of class numbers below {CLASSES}, but gives "
                f"{str(columns)[:60]}. Download it again."
            )
        labels[row, columns] = 1
    return Split([f"{folder}/{places.get(name, 'VG_100K')}/{name}" for name in names], labels)
