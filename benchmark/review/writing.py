"""Writing labels into a table, in its own layout and spelling."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data.label_table import LabelTable
from ..table.layouts import Long, TagLists
from ..table.sheet import keyword, tidy, typed_name
from ..table.tags import tags_in
from ..table.values import ABSENT, MINUS_ONE, PRESENT, opposite_of
from .editing import TextEditor, WorkbookEditor

_SAMPLE = 200


class Change(NamedTuple):
    image: int
    column: int
    """The class."""
    label: int


def holds_negatives(table: LabelTable) -> bool:
    return not (isinstance(table.content.layout, TagLists) and table.content.layout.absent is None)


def with_changes(table: LabelTable, changes: Iterable[Change]) -> bytes:
    """The bytes of a changed copy."""
    layout = table.content.layout
    writer = _TagWriter(table, layout) if isinstance(layout, TagLists) else _ValueWriter(table)
    for change in changes:
        writer.write(change)
    return writer.editor.saved()


def _commonest(items: Iterable[Any], default: Any) -> Any:
    return next((item for item, _ in Counter(items).most_common(1)), default)


class _Writer:
    def __init__(self, table: LabelTable) -> None:
        self.content = content = table.content
        self.rows_of: dict[int, list[int]] = {}
        for number, image in zip(content.numbers, table.row_images.tolist(), strict=True):
            self.rows_of.setdefault(image, []).append(number)
        self.mark_rows = np.asarray(content.numbers)[content.marks.rows]
        self.mark_keys = table.row_images[content.marks.rows] * len(content.classes) + content.marks.classes
        read = {*content.columns.values(), *content.class_columns, *(content.layout or ())[:2]} - {None}
        sheet, rows = table.sheet, content.numbers
        self.editor = TextEditor(sheet, rows[-1]) if sheet.separator else WorkbookEditor(sheet, rows, read)

    def _marked_rows(self, change: Change) -> list[int]:
        return self.mark_rows[self.mark_keys == change.image * len(self.content.classes) + change.column].tolist()

    def _append(self, image: int, cells: dict[int, Any]) -> None:
        first = self.rows_of[image][0]
        self.editor.append({at: self.editor.stored(first, at) for at in self.content.columns.values()} | cells)


class _ValueWriter(_Writer):
    """For a wide or a long table."""

    def __init__(self, table: LabelTable) -> None:
        super().__init__(table)
        present, absent = self._usual([PRESENT]), self._usual([ABSENT, MINUS_ONE])
        fallbacks = table.reader.label_values or (opposite_of(absent, True), opposite_of(present, False))
        self.spellings = {1: fallbacks[0] if present == "" else present, -1: fallbacks[1] if absent == "" else absent}

    def _usual(self, codes: Sequence[int]) -> Any:
        """How the table most often writes such a label, or empty if it has none."""
        marks = np.flatnonzero(np.isin(self.content.marks.codes, codes))
        cells = [
            self.editor.stored(int(self.mark_rows[mark]), self.content.class_columns[self.content.marks.classes[mark]])
            for mark in marks[:: max(1, len(marks) // _SAMPLE)]
        ]
        return _commonest(((cell, type(cell)) for cell in cells), [""])[0]  # with their types, since True equals 1

    def write(self, change: Change) -> None:
        layout, stored, rows = self.content.layout, self.spellings[change.label], self._marked_rows(change)
        if isinstance(layout, Long) and not rows:
            self._append(change.image, {layout.named: self.content.classes[change.column], layout.value: stored})
            return
        for row in rows or self.rows_of[change.image][:1]:
            self.editor.put(row, self.content.class_columns[change.column], stored)


class _TagWriter(_Writer):
    """Lists are written in the form that the table mostly uses."""

    def __init__(self, table: LabelTable, layout: TagLists) -> None:
        super().__init__(table)
        self.layout, self.width, pattern = layout, layout.width, layout.pattern
        self.texts = {at: dict(zip(self.content.numbers, cells, strict=True)) for at, cells in layout.cells.items()}
        lists = sorted({tidy(text) for text in set().union(*layout.cells.values()) if tags_in(text, pattern)})
        several = [text for text in lists if len(tags_in(text, pattern)) > 1]
        is_plural = keyword(table.sheet.header[layout.present]).endswith("s")
        self.has_a_row_each = not several and (len(self.rows_of) < len(self.content.numbers) or not is_plural)
        self.start = _commonest((re.findall(r"""^\[['"]?|^""", text)[0] for text in lists), "")
        usual = next((join for join in (", " if self.start else ";", ",", "|") if re.search(pattern, join)), "")
        joins = (join for text in several for join in re.findall(rf" *(?:{pattern}) *", text))
        self.join = _commonest(joins, usual or re.sub(r"\\(.)", r"\1", pattern))

    def write(self, change: Change) -> None:
        name, present, absent = self.content.classes[change.column], self.layout.present, self.layout.absent
        into, out_of = (present, absent) if change.label == 1 else (absent, present)
        if out_of is not None:
            for row in self._marked_rows(change):
                self._put(row, out_of, [tag for tag in self._get(row, out_of) if typed_name(tag) != typed_name(name)])
        if into is None:
            return
        row = self.rows_of[change.image][0]
        if self.has_a_row_each and self._get(row, into):
            self._append(change.image, {into: self._written([name])})
        else:
            self._put(row, into, [*self._get(row, into), name])

    def _get(self, row: int, column: int) -> list[str]:
        return tags_in(self.texts[column][row], self.layout.pattern)

    def _written(self, tags: list[str]) -> str:
        if self.start == '["':
            return json.dumps(tags, ensure_ascii=False)
        if self.start == "['":
            return "[" + ", ".join(f'"{tag}"' if "'" in tag else f"'{tag}'" for tag in tags) + "]"
        return f"[{self.join.join(tags)}]" if self.start else self.join.join(tags)

    def _put(self, row: int, column: int, tags: list[str]) -> None:
        text = self.texts[column][row] = self._written(tags)
        if self.width == 1 or column != self.layout.present:
            self.editor.put(row, column, text)
            return
        pieces = [piece.strip() for piece in text.split(",")]
        self.width = max(self.width, len(pieces))
        for place, piece in enumerate(pieces + [""] * (self.width - len(pieces)), start=column):
            if piece or self.editor.stored(row, place):
                self.editor.put(row, place, piece)
