"""Other tools' exports, as the rows of one of our tables: COCO and YOLO."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..base.console import count
from ..base.errors import InputError, Question, refusing, unknown_name
from ..base.text import decode
from .columns import NO_SPLIT, Reading
from .sheet import keyword, read_bytes
from .values import SIDES

Rows = list[dict[str, Any]]
"""Each maps headings to cells."""
_MOST_LABELS = 50_000_000
_USUALLY_EMPTY = 0.05
"""Up to this share of images with no annotation show none of the classes. COCO itself has 1 %."""


def from_coco(path: Path, content: dict[str, Any], reading: Reading, notes: list[str]) -> Rows:
    """COCO annotates all that an image shows. LVIS lists what it checked and did not find, and the rest is unknown."""
    images, names = content["images"], {category["id"]: str(category["name"]) for category in content["categories"]}
    if not content.get("annotations"):
        raise InputError(
            f"{path} has no annotations. Tools leave tags of whole images out of a COCO export, which holds only boxes "
            "and outlines. Export the labels as CSV."
        )
    present: dict[Any, set[str]] = {image["id"]: set() for image in images}
    for annotation in content["annotations"]:
        present[annotation["image_id"]].add(names[annotation["category_id"]])
    fields = {field for image in images for field in image}
    # COCO Camera Traps marks a photo of nothing with the category `empty`.
    is_trap = "seq_id" in fields or "location" in fields or names.get(0) == "empty"
    no_classes = {"empty"} if is_trap else set()
    columns = {title: title for title in (reading.group, reading.split) if title and title != NO_SPLIT}
    if strangers := sorted(columns.keys() - fields):
        raise unknown_name("field of an image", strangers[0], fields)
    if "seq_id" in fields and not (reading.group or reading.group_pattern):
        columns["group"] = "seq_id"
        notes.append("the images of one seq_id are a group")
    lists_negatives = "neg_category_ids" in fields
    unannotated = sum(not tags for tags in present.values())
    are_empty = lists_negatives or _are_empty(path, unannotated, len(images), reading, notes)
    if not lists_negatives:
        _check_size(path, len(present) * len(names))
        notes.append("a class with no annotation in an image is absent, as in COCO")

    def row(image: dict[str, Any]) -> dict[str, Any]:
        is_complete = not lists_negatives and (are_empty or present[image["id"]])
        checked = names if is_complete else image.get("neg_category_ids") or ()
        unsure = {names[number] for number in image.get("not_exhaustive_category_ids") or ()}
        absent = {names[number] for number in checked} - unsure - present[image["id"]]
        return {
            "image": image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:]),
            **{title: image.get(field) for title, field in columns.items()},
            "tags": sorted(present[image["id"]] - no_classes),
            "absent": sorted(absent - no_classes),
        }

    return list(map(row, images))


def _check_size(path: Path, labels: int) -> None:
    if labels > _MOST_LABELS:
        raise InputError(f"{path} has over {_MOST_LABELS:,} images × classes, which is the limit. Use a table of tags.")


def _are_empty(path: Path, unannotated: int, images: int, reading: Reading, notes: list[str]) -> bool:
    """Whether the images with no annotation show no class. If not, nobody has labelled them yet."""
    if reading.blank is None and unannotated > _USUALLY_EMPTY * images:
        raise Question(
            f"{path}: {unannotated:,} of the {images:,} images have no annotation. Has anyone looked at them?",
            {"If they are not labelled yet": {"blank": "unknown"}, "If they show no class": {"blank": "negative"}},
        )
    are_empty = reading.blank in (None, "negative")
    if unannotated:
        notes.append(f"{count(unannotated, 'image')} with no annotation: {'empty' if are_empty else 'not labelled'}")
    return are_empty


def from_yolo(folder: Path, config: Path, images: Sequence[Path], reading: Reading, notes: list[str]) -> Rows:
    """Each line of labels/NAME.txt starts with the number of a class in images/NAME.jpg. `config` names the classes."""
    import yaml

    with refusing(f"{config} is not in YOLO's format", "It needs `names`, with a name for each class."):
        text, is_yaml = _text(config), config.suffix.lower() in (".yaml", ".yml")
        # This loader builds only text, so that a class called `no` stays one.
        values = yaml.load(text, yaml.BaseLoader) if is_yaml else {"names": text.strip().splitlines()}
        listed = values["names"]
        names = listed if isinstance(listed, dict) else {str(number): name for number, name in enumerate(listed)}
        sides = _yolo_sides(folder, values)
    paths = {image: image.relative_to(folder).as_posix() for image in images}
    paths = {image: path for image, path in paths.items() if "/images/" in f"/{path}"} or paths  # not plots of a run
    _check_size(config, len(paths) * len(names))
    files = {image: folder / re.sub(r"^(.*/|)images/", r"\1labels/", path) for image, path in paths.items()}
    files = {image: file.with_suffix(".txt") for image, file in files.items() if file.with_suffix(".txt").is_file()}
    if not files:
        raise InputError(f"{folder} holds no YOLO labels. Put those of images/NAME.jpg in labels/NAME.txt.")
    are_empty, rows = _are_empty(folder, len(paths) - len(files), len(paths), reading, notes), []
    notes.append("a class with no box in an image is absent, as in YOLO")
    for image, path in paths.items():
        with refusing(f"{files.get(image)} has a class that {config.name} does not name", "Correct one of them."):
            lines = _text(files[image]).splitlines() if image in files else []
            tags = {names[line.split()[0].removesuffix(".0")] for line in lines if line.strip()}
        by_name = next(filter(None, (SIDES.get(keyword(part)) for part in path.split("/"))), "")
        side = next((sides[place] for place in (image, *image.parents) if place in sides), by_name)
        absent = set(names.values()) - tags if are_empty or image in files else ()
        rows.append({"image": path, "split": side, "tags": sorted(tags), "absent": sorted(absent)})
    return rows


def _yolo_sides(folder: Path, config: Mapping[str, Any]) -> dict[Path, str]:
    """The side of each folder or image that `config` names, itself or in a list in a .txt file."""
    sides = {}
    for side in ("train", "val", "test"):
        entries = config.get(side) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            is_list = entry.endswith(".txt") and (folder / entry).is_file()
            for name in filter(None, _text(folder / entry).splitlines() if is_list else [entry]):
                sides[folder / name.replace("\\", "/").removeprefix("../")] = side  # Roboflow writes ../train/images
    return sides


def _text(path: Path) -> str:
    return decode(path, data) if (data := read_bytes(path)) else ""
