"""The three layouts of a table: wide (a column a class), long (image, class, value) and tag lists."""

import itertools
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base.errors import InputError, Question
from .columns import ABSENT_NAMES, ASIDES, CLASS_NAMES, TAG_NAMES, VALUE_NAMES, Answers, Columns, Reading
from .sheet import Sheet, check_size, fold, quoted, tidy, typed_name
from .tags import SPACES, USUAL, are_vectors, find_pattern, is_fragment, tags_in
from .values import ABSENT, BAD, BLANK, MINUS_ONE, PRESENT, UNKNOWN, Meanings

_LIKE_LABELS = ({PRESENT}, {PRESENT, ABSENT}, {PRESENT, MINUS_ONE}, {PRESENT, ABSENT, MINUS_ONE})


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
    width: int
    """Over how many cells, from `present` on, the longest list spills."""
    cells: dict[int, list[str]]
    """For each of the two columns, every row's text."""


class Content(Columns):
    """A whole table, read in whichever layout it has."""

    classes: list[str]
    class_columns: Sequence[int]
    """Where each class's values stand."""
    marks: Marks
    layout: Long | TagLists | None = None
    """The columns that hold the labels. None for a wide table."""

    def __init__(self, sheet: Sheet, name: str, meanings: Meanings, reading: Reading) -> None:
        super().__init__(sheet, name, meanings, reading)
        self.numbers = array("i")
        """Each row's number in the file."""
        self.texts: dict[str, list[str]] = {role: [] for role in self.columns}
        """Each row's image, and its split and group if the table has those columns."""
        named, tags = self._find(CLASS_NAMES), self._find(TAG_NAMES)
        value = self._find(VALUE_NAMES, but=named)
        if self.is_studio and len(controls := [at for at, word in self.free.items() if word]) == 1:
            (tags,) = controls  # whatever the project calls it
        # A wide table may have classes called "label" or "present", so the cells decide.
        if reading.tags:
            self._read_tags(self._take_named("tags"), self._take(ABSENT_NAMES))
        elif named is not None and value is not None and (len(self.free) == 2 or self._holds_words(named)):
            self._read_long(named, value)
        elif tags is not None and (self._holds_words(tags) or self._is_alone_and_plural(tags)):
            del self.free[tags]
            self._read_tags(tags, self._take(ABSENT_NAMES))
        else:
            self._read_wide()
        if not self.classes:
            raise InputError(f"{sheet.path} names no class. Give it a column for each class, or one called `tags`.")

    def _is_alone_and_plural(self, column: int) -> bool:
        others = [word for at, word in self.free.items() if at != column and word and not ASIDES.fullmatch(word)]
        return not self.is_studio and self.free[column].endswith("s") and set(others) <= set(ABSENT_NAMES)

    def _rows(self, open_ended: bool = False) -> Iterator[list[str]]:
        """The cells of each row, once its image, split and group are noted."""
        for number, cells in itertools.chain(self.sample, self.sheet.rows):
            if self._is_total_row(cells):
                continue
            if not open_ended:
                self.sheet.refuse_extra_cells(number, cells, "Quote any that holds the separator.")
            self.numbers.append(number)
            for role, column in self.columns.items():
                texts, text = self.texts[role], tidy(cells[column])
                texts.append(texts[-1] if texts and texts[-1] == text else text)  # one copy of a repeated name
            if not self.texts["image"][-1]:
                raise self.sheet.error(number, self.columns["image"], "no image is named. Name one, or delete the row.")
            yield cells

    def _read_wide(self) -> None:
        header = self.sheet.header
        codes, first_bad = bytearray(), dict[int, tuple[int, str]]()
        columns = list(self.free)
        for cells in self._rows():
            row = bytes([self.meanings[cells[column]] for column in columns])
            place = -1
            while (place := row.find(BAD, place + 1)) >= 0:
                first_bad.setdefault(columns[place], (self.numbers[-1], cells[columns[place]]))
            codes += row
            check_size(self.sheet.path, cells=len(codes))
        grid = np.frombuffer(codes, np.uint8).reshape(len(self.numbers), len(columns))
        kept = [place for place, at in enumerate(columns) if self._is_class(at, grid[:, place], first_bad.get(at))]
        columns = [columns[place] for place in kept]
        if faults := sorted((number, at, text) for at, (number, text) in first_bad.items() if at in columns):
            answers = self._other_readings(sorted(at for _, at, _ in faults), len(columns))
            raise self._bad_value(*faults[0], int((grid[:, kept] == BAD).sum()) - 1, answers)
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
        self.classes, self.class_columns = [header[column] for column in columns], columns
        self.marks = Marks(rows, classes, grid[rows, classes])

    def _is_class(self, column: int, codes: np.ndarray, first_bad: tuple[int, str] | None) -> bool:
        title = self.sheet.header[column]
        if not title:
            if codes.any() and column > self.columns["image"]:  # before the images, it holds row numbers
                number = self.numbers[int(codes.argmax())]
                raise self.sheet.error(number, column, "this column has values but no name. Name it, or delete it.")
            return False
        if (ASIDES.fullmatch(self.free[column]) and (first_bad or not codes.any())) or self._is_total(column):
            self.notes.append(f"the column {quoted(title)} is not read as a class")
            return False
        return True

    def _bad_value(self, number: int, column: int, text: str, others: int, answers: Answers) -> InputError:
        problem = f"{quoted(text)} is not a label{f' (nor are {others:,} more cells)' if others else ''}."
        if not answers or len({fold(cells[column]) for _, cells in self.sample} - {""}) <= 3:
            problem += f" Write {self.meanings.choices}. Other values need --label-values POSITIVE,NEGATIVE,UNKNOWN."
        error = self.sheet.error(number, column, problem)
        return Question(str(error), answers) if answers else error

    def _read_long(self, named: int, value: int) -> None:
        def marks() -> Iterator[tuple[int, str, int]]:
            for place, cells in enumerate(self._rows()):
                if (code := self.meanings[cells[value]]) == BAD:
                    raise self._bad_value(self.numbers[-1], value, cells[value], 0, {})
                if tidy(cells[named]):
                    yield place, cells[named], code
                elif code != BLANK:
                    raise self.sheet.error(self.numbers[-1], named, "no class is named. Name one, or delete the row.")

        self.layout = Long(named, value)
        self._keep_named(marks(), value)

    def _read_tags(self, present: int, absent: int | None) -> None:
        others = [column for column, word in self.free.items() if word and not ASIDES.fullmatch(word)]
        if others and not self.reading.tags:
            problem = "a table of tags has no use for this column. If it says whether the class is present, name it"
            error = self.sheet.error(self.sheet.header_row, others[0], f"{problem} `value`.")
            raise Question(str(error), {"To read the tags alone": {"tags": self.sheet.header[present]}})
        # Tags at the end of a row are often left unquoted, and so spill into further cells.
        spills = not any(self.sheet.header[present + 1 :])
        lists: dict[int, list[str]] = {column: [] for column in (present, absent) if column is not None}
        width = 1
        for cells in self._rows(open_ended=spills):
            pieces = cells[present : None if spills else present + 1]
            width = max([width, *(place for place, piece in enumerate(pieces, start=1) if piece)])
            lists[present].append(",".join(filter(None, pieces)))
            if absent is not None:
                lists[absent].append(cells[absent])
        distinct = set().union(*lists.values())
        pattern = self._tag_pattern(distinct, present)
        tags = {cell: tags_in(cell, pattern) for cell in distinct}
        self._refuse_odd_tags(tags.values(), present)
        self.layout = TagLists(present, absent, pattern, width, lists)
        marks = (
            (place, tag, PRESENT if column == present else ABSENT)
            for column, cells in lists.items()
            for place, cell in enumerate(cells)
            for tag in tags[cell]
        )
        self._keep_named(marks, present)

    def _tag_pattern(self, cells: set[str], column: int) -> str:
        if separator := self.reading.tag_separator:
            return {"space": SPACES, "any": USUAL}.get(separator.lower(), re.escape(separator))
        pattern, example = find_pattern(cells - {""})
        if pattern is None:
            several, one = ("any", "|" if "|" in "".join(cells) else ";") if "," in example else ("space", ",")
            raise Question(
                f"{self.sheet.path}, {self.sheet.column_name(column)}: is {quoted(example)} one tag or several?",
                {"If it is several": {"tag_separator": several}, "If it is one": {"tag_separator": one}},
            )
        if pattern == SPACES:
            self.notes.append("tags are read as separated by spaces")
        return pattern

    def _refuse_odd_tags(self, lists: Collection[list[str]], column: int) -> None:
        place, fix = f"{self.sheet.path}, {self.sheet.column_name(column)}", "Write each cell as cat;dog"
        if are_vectors(lists):
            raise InputError(f"{place}: its lists hold values, and name no class. {fix}, or give each class a column.")
        fragment = min((tag for tags in lists for tag in tags if is_fragment(tag)), default=None)
        if fragment and not self.reading.tag_separator:
            raise Question(
                f"{place}: the tag {quoted(fragment)} looks like a piece of a list. {fix}.",
                {f"Or, if `{mark}` alone separates the tags": {"tag_separator": mark} for mark in ",;"},
            )

    def _keep_named(self, marks: Iterable[tuple[int, str, int]], column: int) -> None:
        """For marks that name their class, in any case. The classes are sorted, each in its commonest spelling."""
        spellings: dict[str, int] = {}
        rows, spelled, codes = array("i"), array("i"), array("B")
        for place, name, code in marks:
            if name not in spellings:
                spellings[name] = len(spellings)
                check_size(self.sheet.path, classes=len(spellings))
            rows.append(place)
            spelled.append(spellings[name])
            codes.append(code)
        uses, names = np.bincount(spelled, minlength=len(spellings)), dict[str, str]()
        for name in sorted(spellings, key=lambda name: (typed_name(name), -uses[spellings[name]], name)):
            names.setdefault(typed_name(name), " ".join(tidy(name).split()))
        places = {key: place for place, key in enumerate(names)}
        classes = np.array([places[typed_name(name)] for name in spellings], np.int32)[np.asarray(spelled)]
        self.classes, self.class_columns = list(names.values()), [column] * len(names)
        self.marks = Marks(np.asarray(rows), classes, np.asarray(codes))
