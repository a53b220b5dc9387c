"""From the names that a user gives to datasets whose images have been checked."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..base.console import count, warn
from ..base.errors import InputError
from ..base.files import PathName, user_path
from ..base.hashing import digest
from ..base.labels import label_counts
from ..base.names import normalise
from ..base.options import options_of, parameters_of, resolve
from ..plugins.source import Source
from ..results.metrics import unscored_note
from ..table.values import LabelValues, read_label_values
from .dataset import (
    DATASETS,
    FREQUENCY_GROUPS,
    Dataset,
    DatasetReader,
    FileReader,
    Split,
    keep_images,
    with_frequency_groups,
)
from .features import COLE_FAMILIES, is_feature_folder, read_cole_folder, read_npz
from .images import (
    CheckedImages,
    Survey,
    common_whites,
    copies_across,
    describe_bad_images,
    joined_by,
    refuse_bad_images,
)
from .settings import SETTINGS
from .table_reader import READING_OPTIONS, read_table, refuse_unless_rankable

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
        if name in tables:
            path = tables[name]
            if not path.exists():
                raise InputError(f"The table {name} does not exist. {_FIX}")
            readers.setdefault(path.resolve(), file_reader(path, _table_name(path.resolve(), paths), values))
        else:
            readers |= {reader.name: reader for reader in DATASETS.expand([name])}
    return list(readers.values())


def table_to_read(path: Path, label_values: str | None, given: Mapping[str, Any]) -> tuple[FileReader, dict[str, Any]]:
    """A table whose labels alone are wanted, and its options from what `--set` has `given`."""
    table = file_reader(path, _table_name(path.resolve(), ()), read_label_values(label_values))
    if table.target is not read_table:
        raise InputError(f"{path} holds feature vectors. Give a table of labels, with a row for each image.")
    values = {name.removeprefix(f"{table.name}."): value for name, value in given.items()}
    return table, resolve(table.name, {name: table.options[name] for name in READING_OPTIONS}, values)


def file_reader(path: Path, name: str, label_values: LabelValues | None) -> FileReader:
    """For a user's own file or folder."""
    is_cole = is_feature_folder(path)
    target: Any = _read_cole_folder if is_cole else read_npz if path.suffix.lower() == ".npz" else read_table
    return FileReader(
        name=name,
        target=target,
        options=options_of(parameters_of(target)[2:]),
        reserved=frozenset(),
        source=Source(),
        family=COLE_FAMILIES.get(path.resolve().name, "table") if is_cole else "table",
        default_settings=("cole",) if is_cole else ("given",),
        path=path.resolve() if path.name in ("", "..") else path,
        label_values=label_values,
    )


def _read_cole_folder(reader: FileReader, root: Path | None) -> Dataset:
    return read_cole_folder(reader.path, reader.label_values)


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
        refuse_unless_rankable(reader, dataset)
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


def survey_images(reader: DatasetReader, dataset: Dataset) -> tuple[Survey, Survey]:
    train = Survey(dataset.train.images, f"training images of {reader.name}")
    return train, Survey(dataset.test.images, f"test images of {reader.name}")


def accept_images(
    reader: DatasetReader, dataset: Dataset, surveys: tuple[Survey, Survey], skip_bad_images: bool
) -> Dataset:
    """`dataset` with good images only, and notes on what the surveys found."""
    train, test = surveys
    if not skip_bad_images:
        refuse_bad_images([train, test])
    elif faults := describe_bad_images([train, test]):
        warn(faults)
        dataset = keep_images(dataset, train.good, test.good, "that are missing or unreadable were skipped")
        if dataset.official:
            dataset = dataclasses.replace(dataset, official=False, notes=["not the official split", *dataset.notes])
        if reader.built_in and tuple(dataset.class_groups or ()) == FREQUENCY_GROUPS:
            dataset = with_frequency_groups(dataset)
    if reader.is_table and (copies := copies_across(train, test)):
        note = f"the test rows include {count(len(copies), 'image')} also found among the training rows"
        dataset = dataclasses.replace(dataset, notes=[*dataset.notes, note])
    elif reader.is_table:
        dataset = dataclasses.replace(dataset, train=_with_copies_grouped(dataset.train, train))
    return dataset


def _with_copies_grouped(split: Split, survey: Survey) -> Split:
    """No test image has a copy in training, so no validation image should. A stray few cannot move a score."""
    contents = survey.digests[survey.good].tolist()
    if len(set(contents)) >= 0.99 * len(contents):
        return split
    return dataclasses.replace(split, groups=[f"copies {unit}" for unit in joined_by(contents, split.groups or ())])
