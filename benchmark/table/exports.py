"""Other tools' exports, as the rows of one of our tables: COCO, YOLO, Label Studio and FiftyOne."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..base.console import count
from ..base.errors import InputError, Question, refusing, unknown_name
from ..base.text import decode
from .columns import NO_SPLIT, STUDIO_MARKS, Reading
from .sheet import is_image_file, keyword, read_bytes
from .tags import labels_of
from .values import SIDES, plain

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
            "and outlines. Export the labels as CSV, or in the JSON format of Label Studio or FiftyOne."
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


def from_label_studio(tasks: Sequence[dict[str, Any]], reading: Reading, notes: list[str]) -> Rows:
    """A row for each annotation, and a column for each control, as in Label Studio's own CSV export."""
    rows: Rows = []
    for task in tasks:
        files = [value for value in task["data"].values() if isinstance(value, str) and is_image_file(value)]
        fields = {title: value for title, value in task["data"].items() if title in (reading.group, reading.split)}
        for annotation in (annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")):
            controls: dict[str, list[str]] = {}
            for result in annotation["result"]:
                if labels := labels_of([result.get("value", {})]):
                    controls.setdefault(result["from_name"], []).extend(labels)
            # A lone word, such as Yes, may be a value.
            cells = {name: tags[0] if ",".join(tags).isalnum() else tags for name, tags in controls.items()}
            image = task["data"].get("image") or files[0]
            rows.append({"image": image, **dict.fromkeys(STUDIO_MARKS), **fields, **cells})
    if skipped := sum(all(annotation.get("was_cancelled") for annotation in task["annotations"]) for task in tasks):
        notes.append(f"left out for having no annotation: {count(skipped, 'task')}")
    return rows


def from_fiftyone(path: Path, content: dict[str, Any], notes: list[str]) -> Rows:
    """An image has a target or a list of them. A target is a class's number or name, or an object with its `label`."""
    classes, folder = content.get("classes") or [], "data/" if (path.parent / "data").is_dir() else ""
    labelled = {name: targets for name, targets in content["labels"].items() if targets is not None}
    # Blank rows keep the classes that no image has, and the images that have no class.
    rows = [{"image": folder + next(iter(labelled)), "class": name, "value": None} for name in classes]
    for name, targets in labelled.items():
        rows.append({"image": folder + name, "class": None, "value": None})
        for target in targets if isinstance(targets, list) else [targets]:
            label = target["label"] if isinstance(target, dict) else target
            label = classes[int(plain(str(label)))] if classes and label not in classes else label
            rows.append({"image": folder + name, "class": label, "value": 1})
    if skipped := len(content["labels"]) - len(labelled):
        notes.append(f"left out for having no annotation: {count(skipped, 'image')}")
    return rows
