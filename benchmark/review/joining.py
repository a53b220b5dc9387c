"""Joining tables that were labelled for different classes into one wide table."""

import csv
import difflib
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ..base.console import count, say, silenced, warn
from ..base.errors import InputError, some
from ..base.files import check_output, check_replaceable, is_as_written, output_file
from ..base.labels import Labels, Rows, dense_rows
from ..base.markup import guarded
from ..data.images import find_copies, joined_by, joined_groups
from ..data.label_table import LabelTable
from ..data.loading import file_reader
from ..data.splitting import SeededSplit
from ..table.columns import TEST_SHARE, Reading
from ..table.sheet import check_size, typed_name


def join_tables(tables: Sequence[LabelTable], out: Path) -> None:
    """Write `out`, with a row for each distinct photo, and beside it the labels on which the tables disagree."""
    conflicts_file = out.with_name(f"{out.stem}.conflicts.csv")
    _check_destination(tables, out, conflicts_file)
    paths = [path for table in tables for path in table.paths]
    if missing := [path for path in paths if not Path(path).is_file()]:
        raise InputError(
            f"Photos are matched by content, and these are missing: {some(missing)}. Check --data-root, or delete "
            "their rows."
        )
    photos = joined_by(find_copies(paths))  # for each image of each table, its row in the new one
    firsts = np.unique(photos, return_index=True)[1]
    folder = out.parent.resolve()
    names = [_relative(paths[first], folder) for first in firsts]
    classes, columns = _match_classes(tables)
    check_size(out, cells=len(paths) * len(classes))
    given = np.zeros((len(paths), len(classes)), np.int8)
    starts = np.cumsum([0, *(len(table.paths) for table in tables)])
    for table, start, places in zip(tables, starts, columns, strict=False):
        labels = dense_rows(table.with_blanks_read(table.set_aside()), slice(None))
        given[start : start + len(labels), places] = labels
    present, absent = np.zeros((2, len(names), len(classes)), bool)
    np.logical_or.at(present, photos, given == 1)
    np.logical_or.at(absent, photos, given == -1)
    in_conflict = present & absent

    linked = joined_groups([group for table in tables for group in table.groups()], photos.tolist())
    groups = [linked[first] for first in firsts]
    sides = _sides(tables, photos, names, groups, present.astype(np.int8) - absent, out)
    roles = {title: cells for title, cells in {"image": names, "split": sides, "group": groups}.items() if any(cells)}
    cells = np.array(["", "0", "1", "?"])[2 * present.astype(np.int8) + absent]
    rows = ([*row, *labels] for *row, labels in zip(*roles.values(), cells, strict=True))
    data = _as_csv([[*roles, *classes], *rows])
    _check_copy(out, data, classes)

    sources = [table.reader.path for table in tables for _ in table.paths]
    conflicts = sorted(
        (names[photos[at]], classes[column], "present" if given[at, column] == 1 else "absent", sources[at], paths[at])
        for at, column in np.argwhere(in_conflict[photos] & (given != 0))
    )
    if conflicts:
        with output_file(conflicts_file) as file:
            lines = ([guarded(str(cell)) for cell in line] for line in conflicts)
            file.write(_as_csv([["image", "class", "label", "table", "file"], *lines]))
    elif is_as_written(conflicts_file):
        conflicts_file.unlink(missing_ok=True)  # of an earlier join
    with output_file(out) as file:
        file.write(data)
    say(
        f"Wrote {out}: {count(len(names), 'photo')} from {len(paths):,} in the tables, and {len(classes):,} classes. "
        f"{(present ^ absent).mean():.0%} of the labels are known."
    )
    if conflicts:
        warn(f"The tables disagree on {count(in_conflict.sum(), 'label')}, now marked `?`. See {conflicts_file}.")


def _check_destination(tables: Sequence[LabelTable], out: Path, conflicts_file: Path) -> None:
    check_output(out, (".csv",))
    if len(tables) < 2:
        raise InputError("A join needs two different tables or more. Name another.")
    for path in (out, conflicts_file):
        if any(path.exists() and path.samefile(table.reader.path) for table in tables):
            raise InputError(f"{path} is one of the tables to join, and is kept. Name another place in --out.")
        if not is_as_written(path):
            raise InputError(f"{path} is not as plbench wrote it, and is kept. Name another place in --out.")
        check_replaceable(path, "a joined table", lambda data: b"image," in data[:9])


def _relative(path: str, folder: Path) -> str:
    name = os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder)
    return name if guarded(name) == name else f"./{name}"


def _match_classes(tables: Sequence[LabelTable]) -> tuple[list[str], list[list[int]]]:
    """The names, each in its first spelling, and where each table's classes are among them."""
    places: dict[str, int] = {}
    names, columns = list[str](), []
    for table in tables:
        keys, earlier = [typed_name(name.replace("_", " ")) for name in table.classes], list(places)
        if len(set(keys)) < len(keys):
            raise InputError(f"{table.reader.path} has classes that differ only by `_` or a full stop. Rename one.")
        for key, name in zip(keys, table.classes, strict=True):
            if places.setdefault(key, len(names)) == len(names):
                names.append(name)
                for near in set(difflib.get_close_matches(key, earlier, n=1, cutoff=0.85)) - set(keys):
                    warn(f"'{names[places[near]]}' and '{name}' stay two classes. If they are one, name them alike.")
        columns.append([places[key] for key in keys])
    return names, columns


def _sides(
    tables: Sequence[LabelTable], photos: Rows, names: list[str], groups: list[str], labels: Labels, out: Path
) -> list[str]:
    """A photo that any table tests on is for testing. A table with no split gets one, so its classes are scored."""
    is_test = np.bincount(photos, np.concatenate([table.set_aside() for table in tables])) > 0
    if not is_test.any():
        return []
    is_placed = np.bincount(photos, np.concatenate([table.is_placed() for table in tables])) > 0
    if not is_placed.all():
        stored = {names[row]: int(is_test[row]) for row in np.flatnonzero(is_placed)}
        is_test |= ~is_placed & SeededSplit(out, TEST_SHARE, 0).place(stored, names, groups, (), labels)
    return np.where(is_test, "test", "train").tolist()


def _check_copy(out: Path, data: bytes, classes: Sequence[str]) -> None:
    """A tag such as `group` or `split` would have another meaning as a heading."""
    try:
        with silenced():
            found = LabelTable(file_reader(out, "joined", None), None, Reading(), data).classes
    except InputError as error:
        raise InputError(f"The joined table could not be read, so it was not written. {error}") from error
    if lost := sorted(set(classes) - set(found)):
        raise InputError(f"As columns, these would not be read as classes: {some(lost)}. Rename them in their tables.")


def _as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")  # Excel needs the mark
