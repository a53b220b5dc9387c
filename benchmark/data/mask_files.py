"""The files that settings read: class blocks, our masks, the lists of Hill and SPLC, and matrices of Cole et al."""

import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..base.console import count
from ..base.errors import InputError, check_version, refusing, some
from ..base.files import output_file
from ..base.labels import Entries, Labels, from_entries, is_sparse, known_entries
from ..base.text import decode
from ..table.columns import CLASS_NAMES
from ..table.locate import ClassFinder, portable
from ..table.sheet import LIMITS, check_size, open_sheet, quoted, read_bytes, tidy, typed_name
from .dataset import Dataset
from .features import read_array
from .published import cole_order

MASK_VERSION = 2
"""Version 1 numbered the rows of a .npz file within its training split."""
_LIST_LINE = re.compile(r"([^,]+),([\d\s]*)", re.ASCII)

_Stored = tuple[list[str], Entries]
"""A file's images and entries. Rows count those images, and columns the dataset's classes."""
Blocks = Mapping[str, Sequence[str]]
"""For each block's name, the names of its classes."""


def write_mask(path: Path, dataset: Dataset, visible: Labels) -> None:
    rows, columns, values = known_entries(visible)
    names = dataset.train._names
    about = {"version": MASK_VERSION, "classes": dataset.classes, "images": tails(names, telling_depth(names))}
    encoded = np.frombuffer(json.dumps(about).encode(), np.uint8)
    with output_file(path) as file:
        np.savez_compressed(file, about=encoded, rows=np.int32(rows), columns=np.int32(columns), values=values)


def read_mask(path: Path, dataset: Dataset) -> Labels:
    """The training labels that the file leaves visible. It may hold more images than the dataset, but not fewer."""
    data = read_bytes(path)
    read = {b"PK\x03\x04": _read_ours, b"\x93NUM": _read_matrix}.get(data[:4], _read_list)
    images, stored = read(path, data, dataset)
    truth, names = dataset.train.labels, dataset.train._names
    rows = _match(path, images, names)[stored.rows]
    entries = Entries(*(part[rows >= 0] for part in (rows, *stored[1:])))
    if len(entries.rows) and len(wrong := np.flatnonzero(truth[entries.rows, entries.columns] != entries.values)):
        examples = [f"{dataset.classes[entries.columns[at]]} in {names[entries.rows[at]]}" for at in wrong[:3]]
        raise InputError(
            f"{path} disagrees with the dataset on {count(len(wrong), 'label')}, such as {some(examples)}. "
            "A mask only hides labels: use one that was made for this dataset, with the same options."
        )
    return from_entries(entries, truth.shape, sparse=is_sparse(truth))


def tails(names: Sequence[str], depth: int) -> list[str]:
    return ["/".join(name.split("/")[-depth:]) for name in names]


def telling_depth(names: Sequence[str]) -> int:
    """How many of the last parts of these paths tell them apart."""
    distinct, depth = len(set(names)), 1
    while len(set(tails(names, depth))) < distinct:
        depth += 1
    return depth


def _match(path: Path, stored: list[str], names: Sequence[str]) -> np.ndarray:
    """The dataset's row for each stored image, or -1."""
    if len(set(stored)) < len(stored):
        repeated = [name for name, times in Counter(stored).items() if times > 1]
        raise InputError(f"{path} lists images more than once: {some(repeated)}. Keep one line for each.")
    depth = max(telling_depth(stored), telling_depth(names))
    places = {name: place for place, name in enumerate(tails(stored, depth))}
    stored_rows = np.array([places.pop(name, -1) for name in tails(names, depth)])
    if len(absent := np.flatnonzero(stored_rows < 0)):
        raise InputError(
            f"{path} lacks {len(absent):,} of the {len(names):,} training images, such as "
            f"{some([names[row] for row in absent[:3].tolist()])}. Use a mask that was made for this dataset and split."
        )
    rows = np.full(len(stored), -1)
    rows[stored_rows] = np.arange(len(names))
    return rows


def _read_ours(path: Path, data: bytes, dataset: Dataset) -> _Stored:
    with refusing(f"{path} is not a whole mask", "Export it again."):
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            if sum(member.file_size for member in arrays.zip.infolist()) > 4 * LIMITS["bytes"]:
                raise ValueError("it unpacks to over 4 GB")
            about = json.loads(arrays["about"].tobytes())
            check_version(path, about["version"], MASK_VERSION)
            rows, columns, values = (arrays[name] for name in Entries._fields)
        images, finder = [portable(name) for name in about["images"]], ClassFinder(dataset.classes)
        if about["version"] == 1 and dataset.train.file_rows is not None:
            by_position = {str(row): name for row, name in enumerate(dataset.train._names)}
            images = [by_position.get(name, f"training row {name}") for name in images]
        dataset_columns = np.array([finder.column(name, str(path)) for name in about["classes"]], np.int32)
        places = np.sort(np.ravel_multi_index((rows, dataset_columns[columns]), (len(images), len(dataset.classes))))
        if not (rows.shape == columns.shape == values.shape == (len(places),) and columns.min(initial=0) >= 0):
            raise ValueError("its arrays do not fit together")
        if not (np.diff(places).all() and (abs(values) == 1).all()):
            raise ValueError("an entry is repeated, or is not 1 or -1")
    return images, Entries(rows, dataset_columns[columns], values.astype(np.int8))


def _read_matrix(path: Path, data: bytes, dataset: Dataset) -> _Stored:
    """It names no image, so its rows are taken to be in the order of Cole et al."""
    matrix = read_array(path)
    if matrix.shape != dataset.train.labels.shape:
        raise InputError(
            f"{path} has the shape {matrix.shape}, and the training labels {dataset.train.labels.shape}. Give the "
            "formatted_train_labels_obs.npy that was made for this dataset."
        )
    if matrix.dtype.kind not in "biuf" or not np.isin(matrix, (1, -1, 0)).all():
        raise InputError(f"{path} holds other values than 1 (present), -1 (absent) and 0 (unknown). Give such a mask.")
    names = dataset.train._names
    return [names[row] for row in cole_order(dataset.train).tolist()], known_entries(matrix.astype(np.int8))


def _read_list(path: Path, data: bytes, dataset: Dataset) -> _Stored:
    if data.startswith(b"\x1f\x8b"):
        with refusing(f"{path} cannot be unpacked", "Download it again."):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(LIMITS["bytes"] + 1)
        check_size(path, bytes=len(data))
    images, pairs = list[str](), list[tuple[int, int]]()
    for number, line in enumerate(map(tidy, decode(path, data).splitlines()), start=1):
        if not line:
            continue
        parts = _LIST_LINE.fullmatch(line)
        if not parts or any(len(word) > 9 or int(word) >= len(dataset.classes) for word in parts[2].split()):
            raise InputError(
                f"{path}, line {number}: expected an image, a comma and class numbers from 0 to "
                f"{len(dataset.classes) - 1}, but found {quoted(line)}. Give such a list, or an exported mask."
            )
        pairs += [(len(images), column) for column in set(map(int, parts[2].split()))]
        images.append(portable(parts[1].strip()))
    rows, columns = np.array(pairs, np.int32).reshape(-1, 2).T
    return images, Entries(rows, columns, np.ones(len(rows), np.int8))


def read_blocks(path: Path, classes: Sequence[str]) -> Blocks:
    """The blocks in a JSON file, or in a table with the columns `class` and `block`.

    They are sorted, so that the order of the file's lines does not change the masks.
    """
    finder, blocks = ClassFinder(classes), dict[str, set[int]]()
    for place, block, name in _json_members(path) if path.suffix.lower() == ".json" else _table_members(path):
        blocks.setdefault(typed_name(block), set()).add(finder.column(name, place))
    if not blocks:
        raise InputError(f"{path} holds no block. List each class with its block.")
    ordered = sorted(blocks, key=lambda block: sorted(blocks[block]))
    return {block: [classes[column] for column in sorted(blocks[block])] for block in ordered}


def read_descriptions(path: Path, classes: Sequence[str]) -> dict[str, str]:
    """The words for each class that has some, from a table with the columns `class` and `description`."""
    finder, sheet = ClassFinder(classes), open_sheet(path, ("description",), "`class` and `description`")
    named, described = sheet.require(*CLASS_NAMES), sheet.require("description")
    descriptions: dict[str, str] = {}
    for number, cells in sheet.rows:
        if words := typed_name(cells[described]):
            name = classes[finder.column(cells[named], f"{path}, row {number}")]
            if descriptions.setdefault(name, words) != words:
                raise sheet.error(number, described, f"{name} has another description above. Keep one.")
    return descriptions


def _table_members(path: Path) -> Iterator[tuple[str, str, str]]:
    sheet = open_sheet(path, ("block",), "`class` and `block`")
    named, block = sheet.require(*CLASS_NAMES), sheet.require("block")
    for number, cells in sheet.rows:
        if not tidy(cells[block]):
            raise sheet.error(number, block, "no block is named. Name one, or delete the row.")
        yield f"{path}, row {number}", cells[block], cells[named]


def _json_members(path: Path) -> Iterator[tuple[str, str, str]]:
    def unrepeated(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("two blocks have one name")
        return dict(pairs)

    fix = 'Write {"animals": ["cat", "dog"], ...}.'
    with refusing(f"{path} is not valid JSON", fix):
        content = json.loads(decode(path, read_bytes(path)), object_pairs_hook=unrepeated)
    if not isinstance(content, dict) or not all(isinstance(names, list) for names in content.values()):
        raise InputError(f"{path} does not map each block to a list of classes. {fix}")
    yield from ((f"{path}, block {block!r}", block, str(name)) for block, names in content.items() for name in names)
