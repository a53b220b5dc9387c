"""What the readers of the standard datasets share."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from plbench import Dataset
from plbench.toolkit import compare_with_official, drop_images_without_positive, refusing

_BLOCKS = json.loads(Path(__file__).with_name("blocks.json").read_bytes())


def finish(dataset: Dataset, official: tuple[int, int]) -> Dataset:
    """Drop the images with no positive, and compare what is left with the `official` training and test counts."""
    return compare_with_official(drop_images_without_positive(dataset), official, "images with a positive")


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
