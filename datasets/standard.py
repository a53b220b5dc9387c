"""What the readers of the standard datasets share."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from plbench import Dataset, DatasetSize
from plbench.toolkit import compare_with_official, drop_images_without_positive, refusing

_BLOCKS = json.loads(Path(__file__).with_name("blocks.json").read_bytes())


def finish(dataset: Dataset, name: str) -> Dataset:
    """Drop the images with no positive, and compare what is left with the official counts."""
    return compare_with_official(drop_images_without_positive(dataset), official(name), "images with a positive")


def official(name: str) -> tuple[int, int]:
    """The numbers of training and test images."""
    return SIZES[name].train_images, SIZES[name].test_images


def read_text(path: Path) -> str:
    with refusing(f"Cannot read {path}", "Unpack all of the dataset's archives."):
        return path.read_text(encoding="utf-8-sig")


def read_lines(path: Path) -> list[str]:
    """The lines that are not empty, without padding."""
    return [line for line in map(str.strip, read_text(path).splitlines()) if line]


def numbered_fields(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is not empty."""
    return ((number, line.split()) for number, line in enumerate(read_text(path).splitlines(), start=1) if line.strip())


def first_existing(folder: Path, *names: str) -> Path:
    """The first of `names` that exists in `folder`; failing that the very first, for an error to name."""
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


def standard_classes(family: str) -> list[str]:
    """In alphabetical order."""
    return sorted(name for block in _BLOCKS[family]["blocks"].values() for name in block)


def with_standard_blocks(dataset: Dataset, family: str) -> Dataset:
    """With the blocks of Shen et al. (ACM MM 2024), cut down to its classes; unchanged if they leave a class out."""
    entry, classes = _BLOCKS[family], set(dataset.classes)
    if not classes <= set(standard_classes(family)):
        return dataset
    blocks = {title: [name for name in block if name in classes] for title, block in entry["blocks"].items()}
    blocks = {title: block for title, block in blocks.items() if block}
    return dataclasses.replace(dataset, blocks=blocks, blocks_status=entry["status"])


SIZES = {
    "coco2014": DatasetSize(82_081, 40_137, standard_classes("coco"), has_blocks=True),
    "coco2017": DatasetSize(117_266, 4_952, standard_classes("coco"), has_blocks=True),
    "voc2007": DatasetSize(5_011, 4_952, standard_classes("voc"), has_blocks=True),
    "voc2012": DatasetSize(5_717, 5_823, standard_classes("voc"), has_blocks=True),
    "nuswide": DatasetSize(125_449, 83_898, standard_classes("nuswide"), has_blocks=True),
    "cub": DatasetSize(5_994, 5_794, 312),
    "vg200": DatasetSize(82_904, 10_000, 200),
    # Nobody has all of these photos. The images are as many as the SR-ST and the block-diagonal paper had.
    "openimages": DatasetSize(3_400_000, 125_436, 5_000, labels_per_image=(6, 13), is_rough=True),
    "openimages-boxable": DatasetSize(1_211_648, 80_356, 538, True, labels_per_image=(6, 13), is_rough=True),
}
