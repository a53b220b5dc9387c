"""Labels that are no table, as the text of a CSV file: COCO's JSON, JSON Lines, and a folder for each class."""

import contextlib
import csv
import filecmp
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..base.errors import InputError, refusing
from ..base.text import decode
from .sheet import check_size, is_image_file, keyword, read_bytes
from .values import SIDES

_MOST_LABELS = 50_000_000
_COCO_NEEDS = (
    "Each image needs `id` and `file_name`, each category `id` and `name`, and each annotation an `image_id` and a "
    "`category_id` that are among those."
)


def is_converted(path: Path) -> bool:
    """Whether it is a folder or JSON."""
    if not path.is_file():
        return path.is_dir()
    if path.suffix.lower() in (".json", ".jsonl"):
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:  # reading the table names the error
        # With its marks and zero bytes dropped, the start reads alike in every encoding.
        return bool(re.match(r'\s*(\[\s*)?\{\s*"', file.read(1000).decode("ascii", "ignore").replace("\0", "")))
    return False


def convert(path: Path, encoding: str | None, option: str) -> tuple[bytes, list[str]]:
    """The table, and notes on how it was read."""
    if path.is_dir():
        return _from_folder(path), []
    text = decode(path, read_bytes(path), encoding, option)
    values, place, decoder, spaces = [], 0, json.JSONDecoder(), re.compile(r"\s*")
    with refusing(f"{path} is not whole JSON", "Correct it, or save it again."):
        while (place := spaces.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            value, place = decoder.raw_decode(text, place)
            values += value if isinstance(value, list) else [value]
    if not values or not all(isinstance(value, dict) for value in values):
        raise InputError(f'{path} must hold an object for each image, such as {{"image": "a.jpg", "tags": ["cat"]}}.')
    if len(values) == 1 and {"images", "categories"} <= values[0].keys():
        with refusing(f"{path} is not in COCO's format", _COCO_NEEDS):
            return _from_coco(path, values[0])
    keys = list(dict.fromkeys(key for value in values for key in value))
    check_size(path, classes=len(keys), cells=len(keys) * len(values))
    return _as_csv(keys, ([value.get(key) for key in keys] for value in values)), []


def _from_coco(path: Path, content: dict[str, Any]) -> tuple[bytes, list[str]]:
    """COCO annotates all that an image shows. LVIS lists what it checked and did not find, and the rest is unknown."""
    names = {category["id"]: str(category["name"]) for category in content["categories"]}
    present: dict[Any, set[str]] = {image["id"]: set() for image in content["images"]}
    for annotation in content["annotations"]:
        present[annotation["image_id"]].add(names[annotation["category_id"]])
    lists_negatives = any("neg_category_ids" in image for image in content["images"])
    if not lists_negatives and len(present) * len(names) > _MOST_LABELS:
        raise InputError(f"{path} has over {_MOST_LABELS:,} images × classes, which is the limit. Use a table of tags.")

    def row(image: dict[str, Any]) -> list[object]:
        checked = image.get("neg_category_ids") or () if lists_negatives else names
        unsure = {names[number] for number in image.get("not_exhaustive_category_ids") or ()}
        absent = {names[number] for number in checked} - unsure - present[image["id"]]
        file = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
        return [file, sorted(present[image["id"]]), sorted(absent)]

    notes = [] if lists_negatives else ["a class with no annotation in an image is absent, as in COCO"]
    return _as_csv(["image", "tags", "absent"], map(row, content["images"])), notes


def _from_folder(folder: Path) -> bytes:
    """FOLDER/CLASS/IMAGE, or FOLDER/SPLIT/CLASS/IMAGE. Images are named from beside the folder, as a table's are."""
    files = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(place, name) for name in names if is_image_file(name) and not name.startswith(".")]
    parts = {file: file.relative_to(folder).parts for file in sorted(files)}
    has_splits = all(len(steps) > 2 and SIDES.get(keyword(steps[0])) for steps in parts.values())
    loose = [file for file, steps in parts.items() if len(steps) < 2]
    if loose or not files:
        problem = f"{loose[0].name} is in none" if loose else "it holds no image"
        raise InputError(
            f"{folder} is not a folder for each class: {problem}. Sort the images into such folders, or give the path "
            "of a table of their labels."
        )
    rows: dict[tuple[str, str], list[tuple[Path, list[str]]]] = {}
    for file, steps in parts.items():
        # An image that has several classes is copied into each one's folder.
        namesakes = rows.setdefault((steps[0] if has_splits else "", file.name), [])
        readable = ((other, tags) for other, tags in namesakes if file.is_file() and other.is_file())
        tags = next((tags for other, tags in readable if filecmp.cmp(file, other, shallow=False)), None)
        if tags is None:
            namesakes.append((file, tags := []))
        tags.append(steps[has_splits])
    lines = (
        [file.relative_to(folder.parent).as_posix(), split, tags, []]
        for (split, _), namesakes in rows.items()
        for file, tags in namesakes
    )
    return _as_csv(["image", "split", "tags", "absent"], lines)


def _as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    def cell(value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *(map(cell, row) for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")
