"""The three layouts of a table: wide (a column a class), long (image, class, value) and tag lists."""

import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base.errors import InputError, some
from .sheet import MOST_COLUMNS, Row, Sheet, fold, is_image_file, keyword, quoted, tidy, typed_name
from .values import ABSENT, BAD, BLANK, MINUS_ONE, PRESENT, UNKNOWN, Meanings

MOST_TABLE_ENTRIES = 200_000_000

IMAGE_NAMES = (
    *("image", "imagepath", "path", "filepath", "filename", "file", "imagefile", "imagename", "images", "img"),
    *("imgpath", "photo", "picture", "imageid", "id", "name"),
)
CLASS_NAMES = ("class", "classname", "category", "concept", "attribute", "labelname", "tag", "label")
_VALUE_NAMES = ("value", "present", "confidence", "answer", "status", "label")
_TAG_NAMES = ("tags", "labels", "classes", "categories", "keywords", "positives", "present", *CLASS_NAMES)
_ABSENT_NAMES = ("absent", "negatives")
_ASIDES = re.compile(r"(image)?id|index|(note|comment|remark)s?|url|unnamed\d+")
_LIKE_LABELS = ({PRESENT}, {PRESENT, ABSENT}, {PRESENT, MINUS_ONE}, {PRESENT, ABSENT, MINUS_ONE})
_NO_TAGS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "?")
_QUOTED_TAG = re.compile(r"""'([^']*)'|"([^"]*)\"""")


class Marks(NamedTuple):
    """The cells that say something: for each, its place among the rows, its class, and its code."""

    rows: np.ndarray
    classes: np.ndarray
    codes: np.ndarray


class Long(NamedTuple):
    named: int
    value: int


class TagLists(NamedTuple):
    present: int
    absent: int | None
    pattern: str
    spills: bool
    """Whether the cells after `present` continue it."""


@dataclass(frozen=True)
class Content:
    sheet: Sheet
    numbers: Sequence[int]
    """Each row's number in the file."""
    texts: dict[str, list[str]]
    """Each row's image, and its split and group if the table has those columns."""
    columns: dict[str, int]
    classes: list[str]
    class_columns: Sequence[int]
    """Where each class's values stand."""
    marks: Marks
    notes: list[str]
    layout: Long | TagLists | None
    """The columns that hold the labels. None for a wide table."""


def read_content(sheet: Sheet, name: str, meanings: Meanings, ignore: Iterable[str], separator: str | None) -> Content:
    return _Parser(sheet, name, meanings).parse(ignore, separator)


class _Parser:
    def __init__(self, sheet: Sheet, name: str, meanings: Meanings) -> None:
        self.sheet, self.name, self.meanings = sheet, name, meanings
        self.sample = list(itertools.islice(sheet.rows, 1000))
        if not self.sample:
            raise InputError(f"{sheet.path} has no rows below its header. Add a row for each image.")
        self.free = {column: keyword(title) for column, title in enumerate(sheet.header)}
        self.columns: dict[str, int] = {}
        self.numbers = array("i")
        self.texts: dict[str, list[str]] = {}
        self.notes: list[str] = []
        self.layout: Long | TagLists | None = None

    def parse(self, ignore: Iterable[str], separator: str | None) -> Content:
        self._leave_out(ignore)
        self.columns["image"] = self._take_image_column()
        for role in ("split", "group"):
            if (column := self._take([role])) is not None:
                self.columns[role] = column
        self.texts = {role: [] for role in self.columns}
        named = self._find(CLASS_NAMES)
        value = self._find(_VALUE_NAMES, but=named)
        tags = self._find(_TAG_NAMES)
        # A wide table may have classes called "label" or "present", so the cells decide.
        if named is not None and value is not None and (len(self.free) == 2 or self._holds_words(named)):
            found = self._long(named, value)
        elif tags is not None and (self._holds_words(tags) or self._is_alone_and_plural(tags)):
            del self.free[tags]
            found = self._tags(tags, self._take(_ABSENT_NAMES), separator)
        else:
            found = self._wide()
        return Content(self.sheet, self.numbers, self.texts, self.columns, *found, self.notes, self.layout)

    def _leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            columns = [column for column, title in enumerate(self.sheet.header) if fold(title) == fold(name)]
            if not columns:
                raise InputError(
                    f"{self.sheet.path} has no column {quoted(name)} to ignore. It has: {some(self.sheet.header, 20)}."
                )
            self.free = {column: word for column, word in self.free.items() if column not in columns}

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
            raise InputError(f"{self.sheet.path} has no column of image paths. Name one `image`.")
        self.free.pop(column := files[0] if column is None else column, None)
        return column

    def _holds_words(self, column: int) -> bool:
        """Whether a column holds names. One of label values may have a typing error."""
        codes = Counter(self.meanings[cells[column]] for _, cells in self.sample)
        return 2 * codes[BAD] >= len(self.sample) - codes[BLANK] > 0

    def _is_alone_and_plural(self, column: int) -> bool:
        others = [word for at, word in self.free.items() if at != column and word and not _ASIDES.fullmatch(word)]
        return self.free[column].endswith("s") and set(others) <= set(_ABSENT_NAMES)

    def _rows(self, open_ended: bool = False) -> Iterator[list[str]]:
        """The cells of each row, once its image, split and group are noted."""
        width = len(self.sheet.header)
        rows: Iterator[Row] = itertools.chain(self.sample, self.sheet.rows)
        for number, cells in rows:
            if len(cells) > width and not open_ended and any(map(tidy, cells[width:])):
                column = next(column for column in range(width, len(cells)) if tidy(cells[column]))
                raise self.sheet.error(
                    number, column, "the row has more cells than the header. Quote any that holds the separator."
                )
            self.numbers.append(number)
            for role, column in self.columns.items():
                texts, text = self.texts[role], tidy(cells[column])
                texts.append(texts[-1] if texts and texts[-1] == text else text)  # one copy of a repeated name
            if not self.texts["image"][-1]:
                raise self.sheet.error(number, self.columns["image"], "no image is named. Name one, or delete the row.")
            yield cells

    def _wide(self) -> tuple[list[str], Sequence[int], Marks]:
        header = self.sheet.header
        codes, first_bad = bytearray(), dict[int, tuple[int, str]]()
        columns = list(self.free)
        for cells in self._rows():
            row = bytes([self.meanings[cells[column]] for column in columns])
            place = -1
            while (place := row.find(BAD, place + 1)) >= 0:
                first_bad.setdefault(columns[place], (self.numbers[-1], cells[columns[place]]))
            codes += row
            if len(codes) > MOST_TABLE_ENTRIES:
                raise InputError(
                    f"{self.sheet.path} is over the limit of {MOST_TABLE_ENTRIES:,} cells. Use a long table."
                )
        grid = np.frombuffer(codes, np.uint8).reshape(len(self.numbers), len(columns))
        kept = [place for place, at in enumerate(columns) if self._is_class(at, grid[:, place], first_bad.get(at))]
        columns = [columns[place] for place in kept]
        if faults := sorted((number, at, text) for at, (number, text) in first_bad.items() if at in columns):
            raise self._bad_value(*faults[0], others=int((grid[:, kept] == BAD).sum()) - 1)
        seen: dict[str, int] = {}
        for column in columns:
            if (first := seen.setdefault(fold(header[column]), column)) != column:
                problem = f"columns {first + 1} and {column + 1} have this name. Merge them, or rename one."
                raise self.sheet.error(self.sheet.header_row, column, problem)
        if {self.meanings[text] for text in self.texts.get("group", ())} - {BLANK, UNKNOWN} in _LIKE_LABELS:
            problem = "this column holds label values. Rename it if it is a class, or else give the groups names."
            raise self.sheet.error(self.sheet.header_row, self.columns["group"], problem)
        grid = grid[:, kept]
        rows, classes = np.nonzero(grid)
        return [header[column] for column in columns], columns, Marks(rows, classes, grid[rows, classes])

    def _is_class(self, column: int, codes: np.ndarray, first_bad: tuple[int, str] | None) -> bool:
        title = self.sheet.header[column]
        if not title:
            if codes.any() and column > self.columns["image"]:  # before the images, it holds row numbers
                number = self.numbers[int(codes.argmax())]
                raise self.sheet.error(number, column, "this column has values but no name. Name it, or delete it.")
            return False
        if _ASIDES.fullmatch(self.free[column]) and (first_bad or not codes.any()):
            self.notes.append(f"the column {quoted(title)} is not read as a class")
            return False
        return True

    def _bad_value(self, number: int, column: int, text: str, others: int = 0) -> InputError:
        return self.sheet.error(
            number,
            column,
            f"{quoted(text)} is not a label{f' (nor are {others:,} more cells)' if others else ''}. Write "
            f"{self.meanings.choices}. Other values need --label-values POSITIVE,NEGATIVE,UNKNOWN, and a column that "
            f"is not a class needs --set {self.name}.ignore=COLUMN.",
        )

    def _long(self, named: int, value: int) -> tuple[list[str], Sequence[int], Marks]:
        self.layout, marks = Long(named, value), _NamedMarks(self.sheet)
        for place, cells in enumerate(self._rows()):
            code = self.meanings[cells[value]]
            if code == BAD:
                raise self._bad_value(self.numbers[-1], value, cells[value])
            if tidy(cells[named]):
                marks.add(place, cells[named], code)
            elif code != BLANK:
                raise self.sheet.error(self.numbers[-1], named, "no class is named. Name one, or delete the row.")
        return marks.finish(value)

    def _tags(self, present: int, absent: int | None, separator: str | None) -> tuple[list[str], Sequence[int], Marks]:
        for column, word in self.free.items():
            if word and not _ASIDES.fullmatch(word):
                raise self.sheet.error(
                    self.sheet.header_row,
                    column,
                    f"a table of tags has no use for this column. If it says whether the class is present, name it "
                    f"`value`. Otherwise leave it out: --set {self.name}.ignore=COLUMN.",
                )
        # Tags at the end of a row are often left unquoted, and so spill into further cells.
        spills = not any(self.sheet.header[present + 1 :])
        lists: dict[int, list[str]] = {PRESENT: [], ABSENT: []}
        for cells in self._rows(open_ended=spills):
            lists[PRESENT].append(",".join(filter(None, cells[present:])) if spills else cells[present])
            lists[ABSENT].append("" if absent is None else cells[absent])
        distinct = {*lists[PRESENT], *lists[ABSENT]}
        pattern = self._tag_pattern(distinct, separator, present)
        tags = {cell: tags_in(cell, pattern) for cell in distinct}
        self.layout, marks = TagLists(present, absent, pattern, spills), _NamedMarks(self.sheet)
        for code, cells in lists.items():
            for place, cell in enumerate(cells):
                for tag in tags[cell]:
                    marks.add(place, tag, code)
        return marks.finish(present)

    def _tag_pattern(self, cells: set[str], separator: str | None, column: int) -> str:
        usual, spaces = r"[,;|\n]", r"[,;|\s]"
        if separator:
            return spaces if separator.lower() == "space" else re.escape(separator)
        lists = {tuple(fold(cell).split()) for cell in cells}
        if any(re.search(r"[,;|\n\[]", cell) for cell in cells) or all(len(words) < 2 for words in lists):
            return usual
        # "cat dog" is two tags and "traffic light" is one. Tags also stand alone, and mix freely.
        uses = Counter(word for words in lists for word in set(words))
        mixed = np.mean([uses[word] > 1 for word in {word for words in lists if len(words) > 1 for word in words}])
        stand_alone = any(len(words) > 1 and all((word,) in lists for word in words) for words in lists)
        if stand_alone and mixed > 0.75:
            self.notes.append("tags are read as separated by spaces")
            return spaces
        if mixed < 0.4 and not stand_alone:
            return usual
        example = quoted(min(" ".join(words) for words in lists if len(words) > 1))
        raise InputError(
            f"{self.sheet.path}, {self.sheet.column_name(column)}: is {example} one tag or several? Say which: "
            f"--set {self.name}.tag_separator=space for several, or --set {self.name}.tag_separator=, for one."
        )


def tags_in(cell: str, pattern: str) -> list[str]:
    return [] if tidy(cell) in _NO_TAGS else split_tags(cell, pattern)


def split_tags(cell: str, pattern: str = ",") -> list[str]:
    """The tags in `cat, dog` or in a list as Python or JSON writes it."""
    cell = tidy(cell)
    if cell.startswith("[") and cell.endswith("]"):
        cell = cell[1:-1].strip()
        if cell.startswith(("'", '"')) and not _QUOTED_TAG.sub("", cell).strip(", \n"):
            return [tag for single, double in _QUOTED_TAG.findall(cell) if (tag := tidy(single or double))]
    return [tag for tag in map(tidy, re.split(pattern, cell)) if tag]


class _NamedMarks:
    """Marks whose classes are named in the cells, in any case."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self.spellings: dict[str, int] = {}
        self.rows, self.spelled, self.codes = array("i"), array("i"), array("B")

    def add(self, place: int, name: str, code: int) -> None:
        self.rows.append(place)
        self.spelled.append(self.spellings.setdefault(name, len(self.spellings)))
        self.codes.append(code)
        if len(self.spellings) > MOST_COLUMNS:
            raise InputError(f"{self.sheet.path} names over {MOST_COLUMNS:,} classes, which is the limit. Use fewer.")

    def finish(self, column: int) -> tuple[list[str], Sequence[int], Marks]:
        """The classes are in alphabetical order, each in its commonest spelling."""
        spelled = np.asarray(self.spelled)
        uses = np.bincount(spelled, minlength=len(self.spellings))
        names: dict[str, str] = {}
        for name in sorted(self.spellings, key=lambda name: (typed_name(name), -uses[self.spellings[name]], name)):
            names.setdefault(typed_name(name), " ".join(tidy(name).split()))
        places = {key: place for place, key in enumerate(names)}
        classes = np.array([places[typed_name(name)] for name in self.spellings], np.int32)[spelled]
        marks = Marks(np.asarray(self.rows), classes, np.asarray(self.codes))
        return list(names.values()), [column] * len(names), marks
