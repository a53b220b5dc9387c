"""A user's table as a dataset."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ..base.console import count, silenced
from ..base.errors import InputError, Question
from ..base.hashing import digest
from ..base.labels import MOST_DENSE_ENTRIES, Entries, Labels, from_entries, label_counts
from ..base.options import Count
from ..table.columns import IMAGE_NAMES, Reading
from ..table.converting import convert, is_converted
from ..table.layouts import Content, read_content
from ..table.locate import locate_images, portable
from ..table.sheet import keyword, open_sheet, quoted
from ..table.values import ABSENT, BLANK, MINUS_ONE, PRESENT, SIDES, UNKNOWN, Meanings, plain
from .dataset import Dataset, DatasetReader, FileReader, Split
from .splitting import TEST_SHARE, SeededSplit, marked_split

READING_OPTIONS = Reading._fields


def read_table(
    table: FileReader,
    root: Path | None,
    *,
    test_share: Annotated[float, Field(gt=0, lt=1)] = TEST_SHARE,
    split_seed: Count = 0,
    blank: Literal["unknown", "negative", "negative-in-test"] = "unknown",
    image: str | None = None,
    tags: str | None = None,
    split: str | None = None,
    group: str | None = None,
    group_pattern: str | None = None,
    ignore: str = "",
    tag_separator: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """A table of your own labels."""
    content = open_table(table, Reading(image, tags, split, group, ignore, tag_separator, encoding)._asdict())
    names, paths, owners = images_of(content, root)
    labels, unsure = label_matrix(content, owners, len(paths))
    written = _groups_in_paths(table, content, group_pattern) if group_pattern else content.texts.get("group", ())
    groups = _one_each(content, "group", [plain(text) for text in written], owners, len(paths))
    notes = list(content.notes)
    if blank == "negative":
        labels = _with_blanks_absent(labels, unsure, np.ones(len(paths), bool), table)
    if any(content.texts.get("split", ())):
        is_test, on_split = marked_split(_sides(content, owners, len(paths)), groups)
        notes += on_split
    else:
        grouping = digest(group, group_pattern)[:6] if group or group_pattern else ""
        is_test = SeededSplit(table.path, test_share, split_seed, grouping).of_images(names, paths, groups, labels)
        notes.append(f"a seeded split, with {is_test.mean():.0%} of the images for testing")
    if is_test.all() or not is_test.any():
        raise InputError(f"{table.path} needs both training and test images. Mark them in a column called `split`.")
    if blank == "negative-in-test":
        labels = _with_blanks_absent(labels, unsure, is_test, table)
    if blank != "unknown":
        notes.append(f"blank labels{'' if blank == 'negative' else ' of the test rows'} are taken as negatives")
    whole = Split(paths, labels, groups if any(groups) else None)
    train, test = (whole._take(np.flatnonzero(side)) for side in (~is_test, is_test))
    return Dataset(content.classes, train, test, notes=notes)


def open_table(table: FileReader, options: Mapping[str, Any]) -> Content:
    """`options` has the values of `READING_OPTIONS`."""
    reading = Reading(*(options[name] for name in READING_OPTIONS))
    try:
        return _read(table, reading)
    except Question as question:
        raise Question(question.cause, _working(table, reading, question) or question.answers) from None


def _working(table: FileReader, reading: Reading, question: Question, depth: int = 2) -> dict[str, dict[str, str]]:
    """The answers with which the table can be read, joined to those of any question that they lead to."""
    answers = {}
    for meaning, values in question.answers.items():
        answered = reading._replace(**{name.rpartition(".")[2]: value for name, value in values.items()})
        try:
            with silenced():
                _read(table, answered)
            answers[meaning] = dict(values)
        except Question as further:
            for more, others in (_working(table, answered, further, depth - 1) if depth else {}).items():
                answers[f"{meaning}, and {more[0].lower()}{more[1:]}"] = {**values, **others}
        except InputError:
            continue
    return answers


def _read(table: FileReader, reading: Reading) -> Content:
    option = f"{table.name}.encoding"
    converted, notes = convert(table.path, reading.encoding, option) if is_converted(table.path) else (None, [])
    names = [*IMAGE_NAMES, *(keyword(title) for title in (reading.image, reading.tags) if title)]
    expected, encoding = "`image`, and then a column for each class", "utf_8" if converted else reading.encoding
    sheet = open_sheet(table.path, names, expected, encoding, option, converted)
    content = read_content(sheet, table.name, Meanings(table.label_values), reading)
    if not content.classes:
        raise InputError(f"{table.path} names no class. Give it a column for each class, or one called `tags`.")
    return replace(content, notes=[*notes, *content.notes])


def _groups_in_paths(table: FileReader, content: Content, pattern: str) -> list[str]:
    """Each row's group: what the pattern's first parentheses, or else all of it, match in the image's path."""
    option = f"{table.name}.group_pattern"
    if "group" in content.columns:
        raise InputError(
            f"{table.path} has a column of groups, and {option} gives others. Drop it, or ignore that one."
        )
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"Bad {option} '{pattern}': {error}. Give a regular expression, such as patient[0-9]+."
        ) from error
    matches = [expression.search(portable(text)) for text in content.texts["image"]]
    if not any(matches):
        raise InputError(f"{option} matches no image, such as {quoted(content.texts['image'][0])}. Correct it.")
    if unmatched := matches.count(None):
        content.notes.append(f"group_pattern finds no group in {count(unmatched, 'row')}")
    return [match[min(1, expression.groups)] or "" if match else "" for match in matches]


def refuse_unless_rankable(table: DatasetReader, dataset: Dataset) -> None:
    counts = label_counts(dataset.test.labels)
    if not counts["negatives"]:
        raise Question(
            f"The test rows of {table.name} have no known negative, so every method would score 100. Label some rows "
            "fully, with the absent classes too, and mark them `test` in a column called `split`.",
            {
                "If the test rows list every class that is present": {f"{table.name}.blank": "negative-in-test"},
                "If all rows do": {f"{table.name}.blank": "negative"},
            },
        )
    if not counts["positives"]:
        raise InputError(
            f"The test rows of {table.name} have no positive, so nothing can be scored. Label some rows fully, and "
            "mark them `test` in a column called `split`."
        )


def images_of(content: Content, root: Path | None) -> tuple[list[str], list[str], np.ndarray]:
    """The names and paths of the distinct images, sorted so that row order has no effect, and each row's image."""
    folders = [*([root.absolute()] if root else []), content.sheet.path.absolute().parent]
    written = {text: portable(text) for text in dict.fromkeys(content.texts["image"])}
    distinct = sorted(set(written.values()), key=lambda name: (name.casefold(), name))
    path_of = dict(zip(distinct, locate_images(distinct, folders), strict=True))
    names: dict[str, str] = {}
    for name, path in path_of.items():
        names.setdefault(path, name.casefold())
    places = {path: place for place, path in enumerate(names)}
    owners = np.array([places[path_of[written[text]]] for text in content.texts["image"]])
    return list(names.values()), list(names), owners


def label_matrix(content: Content, owners: np.ndarray, images: int) -> tuple[Labels, tuple[np.ndarray, np.ndarray]]:
    """The label matrix, and the places that are marked as unknown."""
    rows, classes, codes = content.marks

    def place(mark: int) -> tuple[int, int]:
        return content.numbers[rows[mark]], content.class_columns[classes[mark]]

    if (codes == ABSENT).any() and (codes == MINUS_ONE).any():
        number, column = place(int((codes == ABSENT).argmax()))
        raise content.sheet.error(
            *place(int((codes == MINUS_ONE).argmax())),
            f"the table holds -1 here, and 0 or a word for no in row {number}, {content.sheet.column_name(column)}. "
            "Say which is absent and which unknown: --label-values 1,0,-1 if -1 is unknown, or --label-values 1,-1,0 "
            "if 0 is.",
        )
    known = np.flatnonzero((codes != BLANK) & (codes != UNKNOWN))
    keys = owners[rows[known]] * len(content.classes) + classes[known]
    order = np.argsort(keys, kind="stable")
    known, keys = known[order], keys[order]
    values = np.where(codes[known] == PRESENT, np.int8(1), np.int8(-1))
    is_first = np.diff(keys, prepend=-1) > 0
    if len(conflicts := np.flatnonzero(~is_first[1:] & (values[1:] != values[:-1]))):
        first, second = known[conflicts[0] : conflicts[0] + 2]
        raise content.sheet.error(
            *place(second),
            f"this conflicts with row {place(first)[0]}: {quoted(content.classes[classes[first]])} is both present and "
            f"absent in {quoted(content.texts['image'][rows[first]])} ({count(len(conflicts), 'conflict')} in all). "
            "Correct one of the two.",
        )
    shape = images, len(content.classes)
    kept = known[is_first]
    entries = Entries(owners[rows[kept]], classes[kept], values[is_first])
    labels = from_entries(entries, shape, sparse=shape[0] * shape[1] > MOST_DENSE_ENTRIES)
    return labels, (owners[rows[codes == UNKNOWN]], classes[codes == UNKNOWN])


def _with_blanks_absent(
    labels: Labels, unsure: tuple[np.ndarray, np.ndarray], rows: np.ndarray, table: FileReader
) -> Labels:
    if not isinstance(labels, np.ndarray):
        raise InputError(
            f"{table.name}.blank works on up to {MOST_DENSE_ENTRIES:,} images × classes, and {table.path} has more. "
            "List its negatives."
        )
    is_blank = (labels == 0) & rows[:, None]
    is_blank[unsure] = False
    return np.where(is_blank, np.int8(-1), labels)


def _one_each(content: Content, role: str, texts: Sequence[str], owners: np.ndarray, images: int) -> list[str]:
    """Each image's split or group, which any of its rows may give."""
    given, sources = [""] * images, [0] * images
    for text, image, number in zip(texts, owners.tolist(), content.numbers, strict=False):
        if text and not given[image]:
            given[image], sources[image] = text, number
        elif text and text != given[image]:
            problem = f"this conflicts with row {sources[image]}, which has the same image. Give it one {role}."
            raise content.sheet.error(number, content.columns.get(role, content.columns["image"]), problem)
    return given


def _sides(content: Content, owners: np.ndarray, images: int) -> np.ndarray:
    # A column of yes and no marks the test images, as `is_valid` does, unless it is named for training.
    title, flags = keyword(content.sheet.header[content.columns["split"]]), Meanings(None)
    yes, no = ("train", "test") if "train" in title else ("test", "train")
    by_flag = {} if title == "split" else {PRESENT: yes, ABSENT: no}
    meant = {text: SIDES.get(keyword(text) or text, by_flag.get(flags[text])) for text in set(content.texts["split"])}
    for number, text in zip(content.numbers, content.texts["split"], strict=True):
        if meant[text] is None:
            problem = f"{quoted(text)} is not a split. Write train, val or test."
            raise content.sheet.error(number, content.columns["split"], problem)
    texts = [meant[text] or "" for text in content.texts["split"]]
    return np.array(_one_each(content, "split", texts, owners, images))
