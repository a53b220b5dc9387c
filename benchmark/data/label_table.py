"""What a user's table says: its distinct images, and their labels, groups and sides."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ..base.console import count, silenced
from ..base.errors import InputError, Question, refusing
from ..base.hashing import digest
from ..base.labels import MOST_DENSE_ENTRIES, Entries, Labels, from_entries
from ..table.columns import IMAGE_NAMES, IMAGES_AND_CLASSES, Answers, Reading
from ..table.converting import convert, is_converted
from ..table.layouts import Content
from ..table.locate import NameFinder, locate_images, portable
from ..table.sheet import fold, keyword, open_sheet, quoted
from ..table.values import ABSENT, BLANK, MINUS_ONE, PRESENT, SIDES, UNKNOWN, Meanings, plain
from .dataset import Dataset, FileReader, Split
from .images import find_copies, joined_by, joined_groups
from .splitting import SeededSplit, marked_split, read_split


class LabelTable:
    """`data` stands in for the file's bytes."""

    def __init__(self, reader: FileReader, root: Path | None, reading: Reading, data: bytes = b"") -> None:
        self.reader, self.root, self.reading = reader, root, reading
        try:
            self.content = _read(reader, reading, data)
        except Question as asked:
            raise Question(asked.cause, _working(reader, reading, asked) or asked.answers, reader.name) from None
        self.sheet, self.classes = self.content.sheet, self.content.classes
        written = {text: portable(text) for text in dict.fromkeys(self.content.texts["image"])}
        distinct = sorted(set(written.values()), key=lambda name: (name.casefold(), name))
        beside = reader.path.absolute().parent
        folders = [*([root.absolute()] if root else []), beside, beside / "images", beside / "data"]
        path_of = dict(zip(distinct, locate_images(distinct, folders), strict=True))
        self.paths = list(dict.fromkeys(path_of.values()))
        """Of the distinct images, in an order that does not depend on that of the rows."""
        first_names = {path: name for name, path in reversed(path_of.items())}
        self.names = [first_names[path].casefold() for path in self.paths]
        """By which the files beside the table know each image."""
        images = {path: image for image, path in enumerate(self.paths)}
        self.image_of = {text: images[path_of[name]] for text, name in written.items()}
        self.row_images = np.array([self.image_of[text] for text in self.content.texts["image"]])
        grouping = digest(reading.group, reading.group_pattern)[:6] if reading.group or reading.group_pattern else ""
        self.seeded_split = SeededSplit(reader.path, reading.test_share, reading.split_seed, grouping)

    @cached_property
    def image_finder(self) -> NameFinder:
        """By the table's name for an image, or by its absolute path."""
        paths = ((os.path.normpath(path), image) for image, path in enumerate(self.paths))
        return NameFinder([*self.image_of.items(), *paths], portable, lambda name: fold(portable(name)))

    @cached_property
    def labels(self) -> Labels:
        rows, classes, codes = self.content.marks

        def place(mark: int) -> tuple[int, int]:
            return self.content.numbers[rows[mark]], self.content.class_columns[classes[mark]]

        if (codes == ABSENT).any() and (codes == MINUS_ONE).any():
            number, column = place(int((codes == ABSENT).argmax()))
            raise self.sheet.error(
                *place(int((codes == MINUS_ONE).argmax())),
                f"the table holds -1 here, and 0 or a word for no in row {number}, {self.sheet.column_name(column)}. "
                "Say which is absent and which unknown: --label-values 1,0,-1 if -1 is unknown, or --label-values "
                "1,-1,0 if 0 is.",
            )
        known = np.flatnonzero((codes != BLANK) & (codes != UNKNOWN))
        keys = self.row_images[rows[known]] * len(self.classes) + classes[known]
        order = np.argsort(keys, kind="stable")
        known, is_first = known[order], np.diff(keys[order], prepend=-1) > 0
        values = np.where(codes[known] == PRESENT, np.int8(1), np.int8(-1))
        if len(conflicts := np.flatnonzero(~is_first[1:] & (values[1:] != values[:-1]))):
            first, second = known[conflicts[0] : conflicts[0] + 2]
            name, image = quoted(self.classes[classes[first]]), quoted(self.content.texts["image"][rows[first]])
            raise self.sheet.error(
                *place(second),
                f"this conflicts with row {place(first)[0]}: {name} is both present and absent in {image} "
                f"({count(len(conflicts), 'conflict')} in all). Correct one of the two.",
            )
        kept, shape = known[is_first], (len(self.paths), len(self.classes))
        entries = Entries(self.row_images[rows[kept]], classes[kept], values[is_first])
        return from_entries(entries, shape, sparse=shape[0] * shape[1] > MOST_DENSE_ENTRIES)

    @cached_property
    def copies(self) -> list[bytes]:
        return find_copies(self.paths)

    @cached_property
    def pooled(self) -> list[list[int]]:
        """The sets of copies that count as one image, since their labels add to each other and do not conflict."""
        sets: dict[bytes, list[int]] = {}
        for image, copy in enumerate(self.copies if isinstance(self.labels, np.ndarray) else ()):
            sets.setdefault(copy, []).append(image)
        spreads = ((images, np.ptp(self.labels[images], axis=0).max()) for copy, images in sets.items() if copy)
        return [images for images, spread in spreads if spread == 1]

    def as_dataset(self) -> Dataset:
        labels = self.with_blanks_read(is_test=np.zeros(len(self.paths), bool))
        groups, notes, blank = self.groups(), self.content.notes, self.reading.blank or "unknown"
        if (sides := self.sides()) is not None:
            is_test, on_split = marked_split(self.reader.path, sides)
            notes += on_split
        else:
            is_test = self.seeded_split.of_images(self.names, self.copies, groups, labels)
            notes.append(f"a seeded split, with {is_test.mean():.0%} of the images for testing")
        if blank != "unknown":
            notes.append(f"blank labels{'' if blank == 'negative' else ' of the test rows'} are taken as negatives")
        is_kept = np.ones(len(self.paths), bool)
        for images in self.pooled:
            is_kept[images] = np.arange(len(images)) == is_test[images].argmax()  # a test row, if one is
        if self.pooled:
            notes.append(f"the labels of byte-for-byte copies are joined, for {count(len(self.pooled), 'image')}")
            groups = joined_groups(groups, joined_by(self.copies).tolist())
        whole = Split(self.paths, self.with_blanks_read(is_test), groups if any(groups) else None)
        train, test = (whole._take(np.flatnonzero(side & is_kept)) for side in (~is_test, is_test))
        return Dataset(self.classes, train, test, notes=notes)

    def set_aside(self) -> np.ndarray:
        """Which images the split column, or else a saved split, keeps for testing. Nothing is drawn."""
        if (sides := self.sides()) is not None:
            return sides == ("test" if "test" in sides else "val")
        stored = read_split(self.seeded_split.file)
        return np.array([stored.get(name) == 1 for name in self.names])

    def is_placed(self) -> np.ndarray:
        """Which images the split column, or else a saved split, has put on a side."""
        stored = self.names if self.sides() is not None else read_split(self.seeded_split.file)
        return np.isin(self.names, list(stored))

    def with_blanks_read(self, is_test: np.ndarray) -> Labels:
        """The labels, with those of copies, as the option `blank` has them. A cell that says unknown is no blank."""
        labels, firsts = self.labels.copy() if self.pooled else self.labels, np.arange(len(self.paths))
        for images in self.pooled:
            labels[images], firsts[images] = np.sign(labels[images].sum(axis=0)), images[0]
        if self.reading.blank in (None, "unknown"):
            return labels
        if not isinstance(labels, np.ndarray):
            raise InputError(
                f"{self.reader.name}.blank works on up to {MOST_DENSE_ENTRIES:,} images × classes, and "
                f"{self.reader.path} has more. List its negatives."
            )
        rows, classes, codes = self.content.marks
        is_doubted = np.zeros(labels.shape, bool)
        is_doubted[firsts[self.row_images[rows[codes == UNKNOWN]]], classes[codes == UNKNOWN]] = True
        is_blank = (labels == 0) & ~is_doubted[firsts] & (is_test[:, None] | (self.reading.blank == "negative"))
        return np.where(is_blank, np.int8(-1), labels)

    def groups(self) -> list[str]:
        """Each image's group, or an empty name."""
        option, pattern, texts = f"{self.reader.name}.group_pattern", self.reading.group_pattern, self.content.texts
        if not pattern:
            return self._one_each("group", [plain(text) for text in texts.get("group", ())])
        if "group" in texts:
            raise InputError(f"{self.reader.path} has a column of groups, and {option} gives others. Drop one.")
        with refusing(f"Bad {option} '{pattern}'", "Give a regular expression, such as patient[0-9]+."):
            expression = re.compile(pattern)
        matches = [expression.search(portable(text)) for text in texts["image"]]
        if not any(matches):
            raise InputError(f"{option} matches no image, such as {quoted(texts['image'][0])}. Correct it.")
        if unmatched := matches.count(None):
            self.content.notes.append(f"group_pattern finds no group in {count(unmatched, 'row')}")
        part = min(1, expression.groups)
        return self._one_each("group", [plain(match[part] or "") if match else "" for match in matches])

    def sides(self) -> np.ndarray | None:
        """For each image train, val, test or nothing. None if no row is marked."""
        if not any(texts := self.content.texts.get("split", ())):
            return None
        # A column of yes and no marks the test images, as `is_valid` does, unless it is named for training.
        column, flags = self.content.columns["split"], Meanings(None)
        title = keyword(self.sheet.header[column])
        yes, no = ("train", "test") if "train" in title else ("test", "train")
        by_flag = {} if title == "split" else {PRESENT: yes, ABSENT: no}
        meant = {text: SIDES.get(keyword(text) or text, by_flag.get(flags[text])) for text in set(texts)}
        for number, text in zip(self.content.numbers, texts, strict=True):
            if meant[text] is None:
                raise self.sheet.error(number, column, f"{quoted(text)} is not a split. Write train, val or test.")
        return np.array(self._one_each("split", [meant[text] or "" for text in texts]))

    def _one_each(self, role: str, texts: Sequence[str]) -> list[str]:
        """Each image's split or group, which any of its rows may give."""
        given, sources = [""] * len(self.paths), [0] * len(self.paths)
        for text, image, number in zip(texts, self.row_images.tolist(), self.content.numbers, strict=False):
            if text and not given[image]:
                given[image], sources[image] = text, number
            elif text and text != given[image]:
                problem = f"this conflicts with row {sources[image]}, which has the same image. Give it one {role}."
                raise self.sheet.error(number, self.content.columns.get(role, self.content.columns["image"]), problem)
        return given


def _working(reader: FileReader, reading: Reading, question: Question, depth: int = 2) -> Answers:
    """The answers with which the table can be read, joined to those of any question that they lead to."""
    answers = {}
    for meaning, values in question.answers.items():
        answered = reading._replace(**values)  # type: ignore[arg-type]
        try:
            with silenced():
                _read(reader, answered, b"")
            answers[meaning] = values
        except Question as further:
            for more, others in (_working(reader, answered, further, depth - 1) if depth else {}).items():
                answers[f"{meaning}, and {more[0].lower()}{more[1:]}"] = {**values, **others}
        except InputError:
            continue
    return answers


def _read(reader: FileReader, reading: Reading, data: bytes) -> Content:
    option, encoding, notes = f"{reader.name}.encoding", reading.encoding, list[str]()
    if not data and is_converted(reader.path):
        (data, notes), encoding = convert(reader.path, reading, option), "utf_8"
    names = [*IMAGE_NAMES, *(keyword(title) for title in (reading.image, reading.tags) if title)]
    sheet = open_sheet(reader.path, names, IMAGES_AND_CLASSES, data, given=encoding, option=option)
    content = Content(sheet, reader.name, Meanings(reader.label_values), reading)
    content.notes[:0] = notes
    return content
