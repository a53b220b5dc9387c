"""Labels that are no table, as the text of a CSV file: JSON, other tools' exports, and a folder for each class."""

import contextlib
import csv
import filecmp
import io
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ..base.errors import InputError, Question, refusing
from ..base.text import decode
from .columns import IMAGE_NAMES, IMAGES_AND_CLASSES, Reading
from .exports import Rows, from_coco, from_fiftyone, from_label_studio, from_yolo
from .sheet import check_size, fold, is_image_file, keyword, open_sheet, quoted, read_bytes
from .values import SIDES

_COCO_NEEDS = (
    "Each image needs `id` and `file_name`, each category `id` and `name`, and each annotation an `image_id` and a "
    "`category_id` that are among those."
)
_LABEL_FILES = ("metadata.jsonl", "metadata.csv", "labels.json", "_classes.csv", "_annotations.coco.json")
"""What Hugging Face, FiftyOne and Roboflow put in the folder of each split."""
_TABLES = ("labels.csv", "labels.tsv", "labels.xlsx")
_YOLO_FILES = ("data.y*ml", "dataset.y*ml", "*.yaml", "classes.txt", "labels/classes.txt", "obj.names")


def is_converted(path: Path) -> bool:
    """Whether it is a folder, JSON, or YOLO's YAML."""
    if not path.is_file():
        return path.is_dir()
    if path.suffix.lower() in (".json", ".jsonl", ".yaml", ".yml"):
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:  # reading the table names the error
        # With its marks and zero bytes dropped, the start reads alike in every encoding.
        return bool(re.match(r'\s*(\[\s*)?\{\s*"', file.read(1000).decode("ascii", "ignore").replace("\0", "")))
    return False


def convert(path: Path, reading: Reading, option: str) -> tuple[bytes, list[str]]:
    """The table, and notes on how it was read. `option` is the `--set` name of the encoding."""
    notes, is_yolo = list[str](), path.suffix.lower() in (".yaml", ".yml")
    if path.is_dir():
        folder = path
        while len(inside := _visible(folder)) == 1 and inside[0].is_dir() and not inside[0].is_symlink():
            folder = inside[0]  # as an archive unpacks
        start = folder.relative_to(path.parent).as_posix()  # images are named from beside the folder, as a table's are
        rows = [row | {"image": f"{start}/{row['image']}"} for row in _from_folder(folder, reading, option, notes)]
    elif is_yolo:
        rows = from_yolo(path.parent, path, _images_in(path.parent), reading, notes)
    else:
        rows = _from_json(path, reading, option, notes)
    if not rows:
        raise InputError(f"{path} holds no labelled image. Label some, and export it again.")
    if (path.is_dir() or is_yolo) and len({str(row.get("split")) for row in rows}) == 1:  # such as `train` alone
        rows = [row | {"split": ""} for row in rows]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    check_size(path, classes=len(keys), cells=len(keys) * len(rows))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([keys, *([_cell(row.get(key)) for key in keys] for row in rows)])
    return text.getvalue().encode(errors="backslashreplace"), list(dict.fromkeys(notes))


def _cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _from_json(path: Path, reading: Reading, option: str, notes: list[str]) -> Rows:
    text = decode(path, read_bytes(path), reading.encoding, option)
    values, place, decoder, spaces = [], 0, json.JSONDecoder(), re.compile(r"\s*")
    with refusing(f"{path} is not whole JSON", "Correct it, or save it again."):
        while (place := spaces.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            value, place = decoder.raw_decode(text, place)
            values += value if isinstance(value, list) else [value]
    if not values or not all(isinstance(value, dict) for value in values):
        raise InputError(f'{path} must hold an object for each image, such as {{"image": "a.jpg", "tags": ["cat"]}}.')
    if len(values) == 1 and {"images", "categories"} <= values[0].keys():
        with refusing(f"{path} is not in COCO's format", _COCO_NEEDS):
            return from_coco(path, values[0], reading, notes)
    if len(values) == 1 and isinstance(values[0].get("labels"), dict):
        with refusing(f"{path} is not in FiftyOne's format", "Each label must be a name, or a place in `classes`."):
            return from_fiftyone(path, values[0], notes)
    if {"data", "annotations"} <= values[0].keys():
        with refusing(f"{path} is not in Label Studio's format", "Export a project of images as JSON or CSV."):
            return from_label_studio(values, reading, notes)
    return values


def _visible(folder: Path) -> list[Path]:
    """Without hidden files, and without the split that plbench keeps for a folder in this one."""
    return [entry for entry in sorted(folder.iterdir()) if not re.match(r"\.|__MACOSX|.*\.split.*\.json$", entry.name)]


def _images_in(folder: Path) -> list[Path]:
    files = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(place, name) for name in names if is_image_file(name) and not name.startswith(".")]
    return sorted(files)


def _from_folder(folder: Path, reading: Reading, option: str, notes: list[str]) -> Rows:
    rows: Rows = []
    for place in (folder, *(child for child in _visible(folder) if SIDES.get(keyword(child.name)))):
        if file := next((place / name for name in _LABEL_FILES if (place / name).is_file()), None):
            is_json = is_converted(file)
            for row in _from_json(file, reading, option, notes) if is_json else _from_csv(file, reading, option):
                titles = {keyword(title): title for title in row}
                name = row.pop(next((titles[word] for word in IMAGE_NAMES if word in titles), ""), None)
                if not isinstance(name, str) or not name.strip():
                    raise InputError(f"A row of {file} names no image. Give each one a `file_name`.")
                side, start = ({}, "") if place == folder else ({"split": place.name}, f"{place.name}/")
                rows.append({"image": start + name.strip(), **side, **row})
    if rows:
        return rows
    images = _images_in(folder)
    config = next((file for pattern in _YOLO_FILES for file in sorted(folder.glob(pattern))), None)
    if config and any(
        "images" in file.relative_to(folder).parts or file.with_suffix(".txt").exists() for file in images
    ):
        return from_yolo(folder, config, images, reading, notes)
    if table := next((file for file in _visible(folder) if file.name.lower() in _TABLES), None):
        raise InputError(f"{folder} holds a table. Give {table}, or move it out to read the folders as classes.")
    return _from_class_folders(folder, images, reading)


def _from_csv(path: Path, reading: Reading, option: str) -> Rows:
    sheet, rows = open_sheet(path, IMAGE_NAMES, IMAGES_AND_CLASSES, given=reading.encoding, option=option), []
    for number, cells in sheet.rows:
        sheet.refuse_extra_cells(number, cells, "Quote any that holds the separator.")
        rows.append(dict(zip(sheet.header, cells, strict=False)))
    return rows


def _from_class_folders(folder: Path, images: Sequence[Path], reading: Reading) -> Rows:
    """FOLDER/CLASS/IMAGE, or FOLDER/SPLIT/CLASS/IMAGE."""
    parts = {file: file.relative_to(folder).parts for file in images}
    has_splits = all(len(steps) > 2 and SIDES.get(keyword(steps[0])) for steps in parts.values())
    names = {steps[has_splits] for steps in parts.values()}
    loose = [file for file, steps in parts.items() if len(steps) < 2]
    if loose or all(fold(name) in (*SIDES, "images", "data") for name in names):
        problem = f"{(loose or images)[0].relative_to(folder)} is in none" if images else "it holds no image"
        raise InputError(
            f"{folder} is not a folder for each class: {problem}. Sort the images into such folders, or give the path "
            "of a table of their labels. YOLO's labels need their data.yaml."
        )
    separator = {None: "/", "space": " "}.get(reading.tag_separator, reading.tag_separator)
    if not reading.tag_separator:
        _ask_of_combined(folder, names)
    rows: dict[tuple[str, str], list[tuple[Path, list[str]]]] = {}
    for file, steps in parts.items():
        # An image that has several classes is copied into each one's folder.
        namesakes = rows.setdefault((steps[0] if has_splits else "", file.name), [])
        readable = ((other, tags) for other, tags in namesakes if file.is_file() and other.is_file())
        tags = next((tags for other, tags in readable if filecmp.cmp(file, other, shallow=False)), None)
        if tags is None:
            namesakes.append((file, tags := []))
        tags += steps[has_splits].split(separator)
    return [
        {"image": "/".join(parts[file]), "split": split, "tags": tags, "absent": []}
        for (split, _), namesakes in rows.items()
        for file, tags in namesakes
    ]


def _ask_of_combined(folder: Path, names: Collection[str]) -> None:
    """About a name such as `cat dog`: one of its words is a folder, and every one recurs in another folder's name."""
    for mark in ",;+&_- ":
        words = {name: {fold(word) for word in name.split(mark)} for name in names}
        alone = {fold(name) for name in names}
        for name in sorted(name for name in names if len(words[name]) > 1 and words[name] & alone):
            if words[name] <= set().union(*(words[other] for other in names if other != name)):
                raise Question(
                    f"{folder}: is the folder {quoted(name)} one class or several?",
                    {
                        "If it is several": {"tag_separator": mark.strip() or "space"},
                        "If it is one": {"tag_separator": "/"},
                    },
                )
