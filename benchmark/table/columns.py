"""Which columns hold a table's images, split and groups: as the user names them, or else by their headings."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ..base.errors import InputError, Question, some
from ..base.options import Count, OpenShare
from .sheet import Sheet, fold, is_image_file, keyword, quoted, tidy
from .values import BAD, BLANK, PRESENT, SIDES, Meanings, plain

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
_TOTAL = re.compile(r"(grand)?totals?|sum(me)?|gesamt|(n|num|numberof)(labels|tags|classes)|(label|tag)?count")
STUDIO_MARKS = ("annotationid", "leadtime")
"""The headings that show an export of Label Studio. It has the others for its own records, too."""
_STUDIO_RECORDS = (*STUDIO_MARKS, "id", "annotator", "createdat", "updatedat", "agreement", "reviews")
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
    blank: Literal["unknown", "negative", "negative-in-test"] | None = None
    """None is `unknown`, unless the file's format says otherwise."""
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
        self.sample = [row for row in self.sample if not self._is_total_row(row[1])]
        self.is_studio = set(STUDIO_MARKS) <= {*map(keyword, sheet.header)}
        if self.is_studio:
            self.free = {column: word for column, word in self.free.items() if word not in _STUDIO_RECORDS}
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

    def _holds_counts(self, column: int) -> bool:
        """Whether a column holds other whole numbers than labels, too often for typing errors."""
        others = [text for _, cells in self.sample if self.meanings[text := cells[column]] == BAD]
        return len(others) > max(1, len(self.sample) / 20) and all(plain(text).isdigit() for text in others)

    def _is_total_row(self, cells: Sequence[str]) -> bool:
        """Whether it adds up the rows above it, and has a word such as Total for its image."""
        name = cells[self.columns["image"]] or cells[0]
        return bool(_TOTAL.fullmatch(name.rstrip(": ").replace(" ", "").lower()))

    def _is_total(self, column: int) -> bool:
        """Whether a column is called a total, and counts the classes that are present in each row."""
        if not _TOTAL.fullmatch(self.free[column]):
            return False
        others = [at for at, word in self.free.items() if word and at != column and not ASIDES.fullmatch(word)]
        totals = [str(sum(self.meanings[cells[at]] == PRESENT for at in others)) for _, cells in self.sample]
        return totals == [plain(cells[column]) or "0" for _, cells in self.sample]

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
        others = (at for at in faulty if self._holds_words(at) or self._holds_counts(at))
        titles = {column: self.sheet.header[column] for column in others}
        texts = {column: [cells[column] for _, cells in self.sample] for column in titles}
        with_words = [column for column in titles if re.search(r"[^\W\d]|\[", " ".join(texts[column]))]
        answers = {}
        if 0 < len(titles) < columns:
            ignored = ",".join(filter(None, [self.reading.ignore, *titles.values()]))
            answers[f"To leave out {some(list(titles.values()))}"] = {"ignore": ignored}
        for column in sorted(with_words, key=lambda column: -max(map(len, texts[column])))[:2]:
            answers[f"If {quoted(titles[column])} lists each image's tags"] = {"tags": titles[column]}
        return answers
