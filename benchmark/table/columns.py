"""Which columns hold a table's images, split and groups: as the user names them, or else by their headings."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ..base.errors import InputError, Question, some
from ..base.options import Count, OpenShare
from .sheet import Sheet, fold, is_image_file, keyword, quoted, tidy
from .values import BAD, BLANK, SIDES, Meanings

IMAGE_NAMES = (
    *("image", "imagepath", "path", "filepath", "filename", "file", "imagefile", "imagename", "images", "img"),
    *("imgpath", "photo", "picture", "imageid", "id", "name"),
)
IMAGES_AND_CLASSES = "`image`, and then a column for each class"
CLASS_NAMES = ("class", "classname", "category", "concept", "attribute", "labelname", "tag", "label")
VALUE_NAMES = ("value", "present", "confidence", "answer", "status", "label")
TAG_NAMES = ("tags", "labels", "classes", "categories", "keywords", "positives", "present", *CLASS_NAMES)
ABSENT_NAMES = ("absent", "negatives")
ASIDES = re.compile(r"(image)?id|index|(note|comment|remark)s?|url|unnamed\d+")
# Not `train` alone, which is a class of VOC and COCO.
_SPLIT_FLAG = re.compile(r"(is|in|for)?(val|valid|validation|test|testing|training|holdout|heldout)(set)?|istrain")
NO_SPLIT = "no"
TEST_SHARE = 0.2

Answers = Mapping[str, Mapping[str, str]]
"""For each meaning that a table may have, the fields of `Reading` that say it."""


class Reading(NamedTuple):
    """A table's options, which docs/own-data.md describes."""

    test_share: OpenShare = TEST_SHARE
    split_seed: Count = 0
    blank: Literal["unknown", "negative", "negative-in-test"] = "unknown"
    image: str | None = None
    tags: str | None = None
    split: str | None = None
    """`NO_SPLIT` says that no column is one, unless it is called `split`."""
    group: str | None = None
    group_pattern: str | None = None
    ignore: str = ""
    tag_separator: str | None = None
    encoding: str | None = None


class Columns:
    def __init__(self, sheet: Sheet, name: str, meanings: Meanings, reading: Reading) -> None:
        self.sheet, self.name, self.meanings, self.reading = sheet, name, meanings, reading
        self.sample = list(itertools.islice(sheet.rows, 1000))
        if not self.sample:
            raise InputError(f"{sheet.path} has no rows below its header. Add a row for each image.")
        self.free = {column: keyword(title) for column, title in enumerate(sheet.header)}
        """The columns that have no role yet."""
        self.notes: list[str] = []
        is_one_name = fold(reading.ignore) in map(fold, filter(None, sheet.header))
        for title in [reading.ignore] if is_one_name else filter(fold, reading.ignore.split(",")):
            for column in self._called(title, "ignore"):
                self.free.pop(column, None)
        named = {"image": reading.image, "split": reading.split != NO_SPLIT and reading.split, "group": reading.group}
        self.columns = {role: self._take_named(role) for role, title in named.items() if title}
        if "image" not in self.columns:
            self.columns["image"] = self._take_image_column()
        for role in ("split", "group"):
            if role not in self.columns and (taken := self._take([role])) is not None:
                self.columns[role] = taken
        if "split" not in self.columns and reading.split is None:
            self._ask_of_a_split()

    def _called(self, title: str, option: str) -> list[int]:
        if columns := [column for column, heading in enumerate(self.sheet.header) if fold(heading) == fold(title)]:
            return columns
        purpose = "to ignore" if option == "ignore" else f"for {self.name}.{option}"
        header = some(self.sheet.header, 20)
        raise InputError(f"{self.sheet.path} has no column {quoted(title)} {purpose}. It has: {header}.")

    def _take_named(self, role: str) -> int:
        column, *twins = self._called(getattr(self.reading, role), role)
        if twins or self.free.pop(column, None) is None:
            problem = "two columns have this name. Keep one." if twins else "this column has two roles. Give it one."
            raise self.sheet.error(self.sheet.header_row, column, problem)
        return column

    def _find(self, names: Iterable[str], but: int | None = None) -> int | None:
        return next((at for name in names for at, word in self.free.items() if word == name and at != but), None)

    def _take(self, names: Iterable[str]) -> int | None:
        if (column := self._find(names)) is not None:
            word = self.free.pop(column)
            if word and (twin := self._find([word])) is not None:
                raise self.sheet.error(self.sheet.header_row, twin, "two columns have this name. Keep one.")
        return column

    def _take_image_column(self) -> int:
        files = [at for at in self.free if any(is_image_file(tidy(cells[at])) for _, cells in self.sample[:20])]
        words = {self.free[column] for column in files} if files else set(self.free.values())
        column = self._take(name for name in IMAGE_NAMES if name in words)
        if column is None and not files:
            raise InputError(
                f"{self.sheet.path} has no column of image paths. Name one `image`, or say which: "
                f"--set {self.name}.image=COLUMN."
            )
        self.free.pop(column := files[0] if column is None else column, None)
        return column

    def _holds_words(self, column: int) -> bool:
        """Whether a column holds names. One of label values may have a typing error."""
        codes = Counter(self.meanings[cells[column]] for _, cells in self.sample)
        return 2 * codes[BAD] >= len(self.sample) - codes[BLANK] > 0

    def _ask_of_a_split(self) -> None:
        for column, word in self.free.items():
            is_flag = _SPLIT_FLAG.fullmatch(word) and not self._holds_words(column)
            if word and word not in TAG_NAMES and (is_flag or self._holds_sides(column)):
                raise Question(
                    f"{self.sheet.path}, {self.sheet.column_name(column)}: does this say which images are for testing?",
                    {"If it does": {"split": self.sheet.header[column]}, "If it does not": {"split": NO_SPLIT}},
                )

    def _holds_sides(self, column: int) -> bool:
        texts = [cells[column] for _, cells in self.sample]
        return all(keyword(text) in SIDES for text in texts if text) and any(map(keyword, texts))

    def _other_readings(self, faulty: Sequence[int], columns: int) -> Answers:
        """For a wide table of so many `columns`, some of which hold other things than labels."""
        titles = {column: self.sheet.header[column] for column in faulty if self._holds_words(column)}
        texts = {column: [cells[column] for _, cells in self.sample] for column in titles}
        with_words = [column for column in titles if re.search(r"[^\W\d]|\[", " ".join(texts[column]))]
        answers = {}
        if 0 < len(titles) < columns:
            ignored = ",".join(filter(None, [self.reading.ignore, *titles.values()]))
            answers[f"To leave out {some(list(titles.values()))}"] = {"ignore": ignored}
        for column in sorted(with_words, key=lambda column: -max(map(len, texts[column])))[:2]:
            answers[f"If {quoted(titles[column])} lists each image's tags"] = {"tags": titles[column]}
        return answers
