"""Writing labels into a table, in its own layout and spelling."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..table.columns import IMAGE_NAMES
from ..table.layouts import Content, Long, TagLists
from ..table.sheet import keyword, open_sheet, tidy, typed_name
from ..table.tags import tags_in
from ..table.values import ABSENT, MINUS_ONE, PRESENT, LabelValues, opposite_of
from .editing import Editor, TextEditor, WorkbookEditor

_SAMPLE = 200


class Change(NamedTuple):
    image: int
    column: int
    """The class."""
    label: int


def holds_negatives(content: Content) -> bool:
    return not (isinstance(content.layout, TagLists) and content.layout.absent is None)


def with_changes(content: Content, owners: np.ndarray, changes: Sequence[Change], values: LabelValues | None) -> bytes:
    """The bytes of a changed copy. `owners` gives each row's image."""
    writer = _Writer(content, owners, values)
    for change in changes:
        if isinstance(content.layout, TagLists):
            writer.write_tag(content.layout, change)
        else:
            writer.write_value(change)
    return writer.editor.saved()


class _Writer:
    def __init__(self, content: Content, owners: np.ndarray, values: LabelValues | None) -> None:
        self.content, self.values = content, values
        self.numbers = np.asarray(content.numbers)
        self.rows_of: dict[int, list[int]] = {}
        for number, image in zip(content.numbers, owners.tolist(), strict=True):
            self.rows_of.setdefault(image, []).append(number)
        self.keys = owners[content.marks.rows] * len(content.classes) + content.marks.classes
        self.editor: Editor
        if content.sheet.separator:
            self.editor = TextEditor(content.sheet, content.numbers[-1])
        else:
            self.editor = WorkbookEditor(content.sheet, self._columns_read())
        self.spellings = {} if isinstance(content.layout, TagLists) else self._spellings()

    def _columns_read(self) -> set[int]:
        layout = self.content.layout
        others = [] if layout is None else [column for column in layout[:2] if column is not None]
        return {*self.content.columns.values(), *self.content.class_columns, *others}

    def _spellings(self) -> dict[int, Any]:
        """How the table most often writes present and absent."""
        rows, classes, codes = self.content.marks
        spellings = {}
        for label, wanted in ((1, [PRESENT]), (-1, [ABSENT, MINUS_ONE])):
            marks = np.flatnonzero(np.isin(codes, wanted))
            cells = [
                self.editor.stored(int(self.numbers[rows[mark]]), self.content.class_columns[classes[mark]])
                for mark in marks[:: max(1, len(marks) // _SAMPLE)]
            ]
            if cells:  # with their types, since True equals 1
                spellings[label] = Counter((cell, type(cell)) for cell in cells).most_common(1)[0][0][0]
        for label, place in ((1, 0), (-1, 1)):
            if label not in spellings:
                other = spellings.get(-label, "")
                if self.values:
                    spellings[label] = self.editor.to_store(self.values[place])
                elif isinstance(other, str):
                    spellings[label] = self.editor.to_store(opposite_of(other.strip(' "'), present=label == 1))
                else:
                    spellings[label] = type(other)(label == 1)
        return spellings

    def _marked_rows(self, change: Change) -> list[int]:
        marks = self.keys == change.image * len(self.content.classes) + change.column
        return self.numbers[self.content.marks.rows[marks]].tolist()

    def _append(self, image: int, cells: dict[int, Any]) -> None:
        first = self.rows_of[image][0]
        self.editor.append({at: self.editor.stored(first, at) for at in self.content.columns.values()} | cells)

    def write_value(self, change: Change) -> None:
        layout, stored, rows = self.content.layout, self.spellings[change.label], self._marked_rows(change)
        if isinstance(layout, Long) and not rows:
            name = self.editor.to_store(self.content.classes[change.column])
            self._append(change.image, {layout.named: name, layout.value: stored})
            return
        for row in rows or self.rows_of[change.image][:1]:
            self.editor.put(row, self.content.class_columns[change.column], stored)

    @cached_property
    def tags(self) -> "_TagCells":
        assert isinstance(self.content.layout, TagLists)
        return _TagCells(self.content, self.content.layout, self.editor)

    def write_tag(self, layout: TagLists, change: Change) -> None:
        name = self.content.classes[change.column]
        into, out_of = (layout.present, layout.absent) if change.label == 1 else (layout.absent, layout.present)
        for row in self._marked_rows(change) if out_of is not None else ():
            assert out_of is not None
            kept = [tag for tag in self.tags.get(row, out_of) if typed_name(tag) != typed_name(name)]
            self.tags.put(row, out_of, kept)
        if into is None:
            return
        row = self.rows_of[change.image][0]
        is_plural = keyword(self.content.sheet.header[layout.present]).endswith("s")
        has_a_row_each = self.tags.are_single and (len(self.rows_of) < len(self.numbers) or not is_plural)
        if has_a_row_each and self.tags.get(row, into):
            self._append(change.image, {into: self.editor.to_store(self.tags.written([name]))})
        else:
            self.tags.put(row, into, [*self.tags.get(row, into), name])


class _TagCells:
    """The tags of each cell, written back in the form that the table mostly uses."""

    def __init__(self, content: Content, layout: TagLists, editor: Editor) -> None:
        self._layout, self._editor = layout, editor
        self._texts: dict[tuple[int, int], str] = {}
        self._widths: dict[int, int] = {}
        sheet = content.sheet
        names = [*IMAGE_NAMES, keyword(sheet.header[content.columns["image"]])]
        for row, cells in open_sheet(sheet.path, names, "", sheet.encoding, converted=sheet.converted).rows:
            tag_cells = cells[layout.present : None if layout.spills else layout.present + 1]
            self._texts[row, layout.present] = ",".join(filter(None, tag_cells))
            self._widths[row] = max((place for place, cell in enumerate(tag_cells, start=1) if cell), default=1)
            if layout.absent is not None:
                self._texts[row, layout.absent] = cells[layout.absent]
        self._spills = max(self._widths.values()) > 1
        lists = {tidy(text): tags for text in set(self._texts.values()) if (tags := tags_in(text, layout.pattern))}
        several = [text for text, tags in lists.items() if len(tags) > 1]
        self.are_single = not several
        starts = Counter(start[0] if (start := re.match(r"""\[['"]?""", text)) else "" for text in sorted(lists))
        self._start = starts.most_common(1)[0][0] if starts else ""
        joins = Counter(join for text in sorted(several) for join in re.findall(rf" *(?:{layout.pattern}) *", text))
        usual = next((join for join in (", " if self._start else ";", ",", "|") if re.search(layout.pattern, join)), "")
        self._join = joins.most_common(1)[0][0] if joins else usual or re.sub(r"\\(.)", r"\1", layout.pattern)

    def get(self, row: int, column: int) -> list[str]:
        return tags_in(self._texts[row, column], self._layout.pattern)

    def written(self, tags: Sequence[str]) -> str:
        if self._start == '["':
            return json.dumps(list(tags), ensure_ascii=False)
        if mark := self._start[1:]:
            other = "'\"".replace(mark, "")
            return (
                "[" + ", ".join(f"{other}{tag}{other}" if mark in tag else f"{mark}{tag}{mark}" for tag in tags) + "]"
            )
        return f"[{self._join.join(tags)}]" if self._start else self._join.join(tags)

    def put(self, row: int, column: int, tags: Sequence[str]) -> None:
        text = self._texts[row, column] = self.written(tags)
        pieces = [text]
        if self._spills and column == self._layout.present:
            pieces = [piece.strip() for piece in text.split(",")]
            pieces += [""] * (self._widths[row] - len(pieces))
            self._widths[row] = len(pieces)
        for place, piece in enumerate(pieces, start=column):
            self._editor.put(row, place, self._editor.to_store(piece))
