"""From the names that a user gives to datasets whose images have been checked."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..base.errors import InputError, Question
from ..base.files import PathName, user_path
from ..base.hashing import digest
from ..base.labels import label_counts
from ..base.names import normalise
from ..base.options import options_of, parameters_of, resolve
from ..plugins.plugin import Source
from ..results.metrics import unscored_note
from ..table.columns import Reading
from ..table.values import LabelValues, read_label_values
from .dataset import DATASETS, Dataset, DatasetReader, FileReader
from .features import COLE_FAMILIES, COLE_FEATURES, read_cole_folder, read_npz
from .images import CheckedImages, accept_images, common_whites, survey_images
from .label_table import LabelTable
from .settings import SETTINGS

_FIX = "Give the path of a CSV, TSV, xlsx, JSON or npz file or a folder, or a name from `plbench list datasets`."


def find_readers(names: Iterable[PathName], label_values: str | Iterable[object] | None = None) -> list[DatasetReader]:
    """A reader for each registered name and each path of a table, once."""
    values = read_label_values(label_values)
    given = [os.fspath(name) for name in names]
    tables = {name: user_path(name) for name in given if _is_table(name)}
    if values and not tables:
        raise InputError("--label-values would have no effect: it is for a table of your own. Drop it.")
    readers: dict[str | Path, DatasetReader] = {}
    paths = {path.resolve() for path in tables.values()}
    for name in given:
        if name not in tables:
            readers |= {reader.name: reader for reader in DATASETS.expand([name])}
        elif (path := tables[name]).exists():
            readers.setdefault(path.resolve(), file_reader(path, _table_name(path.resolve(), paths), values))
        else:
            raise InputError(f"The table {name} does not exist. {_FIX}")
    return list(readers.values())


def file_reader(path: Path, name: str, label_values: LabelValues | None) -> FileReader:
    """For a user's own file or folder."""
    is_cole = (path / COLE_FEATURES.format("train")).is_file()
    target: Any = read_npz if path.suffix.lower() == ".npz" else read_table
    parameters = parameters_of(Reading) if target is read_table else parameters_of(read_npz)[2:]
    return FileReader(
        name=name,
        target=partial(read_cole_folder, path, label_values) if is_cole else target,
        options={} if is_cole else options_of(parameters),
        reserved=frozenset(() if is_cole else ("reader", "root")),
        source=Source(),
        family=COLE_FAMILIES.get(path.resolve().name, "table") if is_cole else "table",
        default_settings=("cole",) if is_cole else ("given",),
        path=path.resolve() if path.name in ("", "..") else path,
        label_values=label_values,
    )


def read_table(reader: FileReader, root: Path | None, **options: Any) -> Dataset:
    """A table of your own labels."""
    return LabelTable(reader, root, Reading(**options)).as_dataset()


def open_table(name: str, root: str | None, label_values: str | None, given: Mapping[str, Any]) -> LabelTable:
    return open_tables([name], root, label_values, given)[0]


def open_tables(
    names: Iterable[str], root: str | None, label_values: str | None, given: Mapping[str, Any]
) -> list[LabelTable]:
    """For a command that trains nothing. `given` holds what `--set` gave, for the table that it names or for all."""
    readers, tables = find_readers(names, label_values), []
    for reader in readers:
        if not (isinstance(reader, FileReader) and reader.target is read_table):
            raise InputError(f"{reader.name} is no table of labels. Give a table with a row for each image.")
        others = tuple(f"{other.name}." for other in readers if other is not reader)
        keys = {key: normalise(key).removeprefix(f"{reader.name}.") for key in given}
        values = {name.replace("-", "_"): given[key] for key, name in keys.items() if not name.startswith(others)}
        reading = Reading(**resolve(reader.name, reader.options, values))
        tables.append(LabelTable(reader, user_path(root) if root else None, reading))
    return tables


def _is_table(name: str) -> bool:
    looks_like_a_path = bool(re.search(r"[/\\]|\.[A-Za-z]{2,4}$", name))
    return normalise(name) not in DATASETS.all() and (looks_like_a_path or os.path.exists(name))  # noqa: PTH110


def _table_name(path: Path, among: Collection[Path]) -> str:
    """Its file's name, as `--set NAME.option` can write it; with more of the path where that is ambiguous."""

    def choices(path: Path) -> list[str]:
        texts = path.stem, f"{path.parent.name}-{path.stem}", path.name, f"{path.stem}-{digest(str(path))[:6]}"
        return ["-".join(re.findall(r"[^\W_]+", text.lower())) or "table" for text in texts]

    taken = {name for other in among if other != path for name in choices(other)}
    name = next(name for name in choices(path) if name not in taken)
    return f"{name}-table" if name in DATASETS.all() or name in SETTINGS.all() else name


def load(
    reader: DatasetReader, root: Path | None, options: Mapping[str, Any], *, skip_bad_images: bool = False
) -> tuple[Dataset, CheckedImages, CheckedImages]:
    """A dataset to train on, and its training and test images."""
    dataset = reader.read(root, options)
    train, test = surveys = survey_images(reader, dataset)
    dataset = accept_images(reader, dataset, surveys, skip_bad_images)
    if reader.is_table:
        _ask_for_negatives(reader, dataset)
    whites = common_whites(surveys)
    return with_test_note(dataset), train.checked(dataset.train, whites), test.checked(dataset.test, whites)


def with_test_note(dataset: Dataset) -> Dataset:
    """`dataset`, with notes on the test labels that are unknown, and on the classes that cannot be scored."""
    counts, notes = label_counts(dataset.test.labels), list(dataset.notes)
    if counts["unknown"]:
        known = counts["positives"] + counts["negatives"]
        notes.append(
            f"the test rows are partly labelled, and only their known labels ({known:,} of "
            f"{known + counts['unknown']:,}) are scored"
        )
    if unscored := unscored_note(dataset.classes, dataset.test.labels, "test"):
        notes.append(unscored)
    return dataclasses.replace(dataset, notes=notes)


def _ask_for_negatives(table: DatasetReader, dataset: Dataset) -> None:
    if not label_counts(dataset.test.labels)["negatives"]:
        raise Question(
            f"The test rows of {table.name} have no known negative, so every method would score 100. Label some rows "
            "fully, with the absent classes too, and mark them `test` in a column called `split`.",
            {
                "If the test rows list every class that is present": {"blank": "negative-in-test"},
                "If all rows do": {"blank": "negative"},
            },
            table.name,
        )
