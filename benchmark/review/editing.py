"""Changing cells of a CSV, TSV or xlsx file, and leaving the rest as it was saved.

Rows have the numbers that `Sheet` gives them, and columns count from 0. A "stored" value is a cell as the file holds
it, with its quotation marks or its type, so a copy of one is spelt as the user spells it.
"""

import codecs
import csv
import io
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from ..base.console import count, warn
from ..table.sheet import Sheet, read_bytes

# Python writes its own byte order after a mark, so the other one is named, and its mark is kept as text.
_BIG_ENDIAN = {("utf-16", codecs.BOM_UTF16_BE): "utf-16-be", ("utf-32", b"\0\0"): "utf-32-be"}


class TextEditor:
    def __init__(self, sheet: Sheet, last_row: int) -> None:
        assert sheet.encoding and sheet.separator
        data = read_bytes(sheet.path)
        self._encoding = _BIG_ENDIAN.get((sheet.encoding, data[:2]), sheet.encoding)
        self._separator, self._width, self._last_row = sheet.separator, len(sheet.header), last_row
        self._field = re.compile(rf' *(?:"(?:[^"]|"")*")?[^{re.escape(sheet.separator)}]*')
        lines = list(io.StringIO(data.decode(self._encoding), newline=""))
        reader = csv.reader(lines, delimiter=sheet.separator, skipinitialspace=True)
        ends = [reader.line_num for _ in reader]
        self._rows = ["".join(lines[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        self._added: list[str] = []
        self._line_end = self._parts(sheet.header_row)[1]
        self._quotes_all = all(field.lstrip().startswith('"') for field in self._parts(sheet.header_row)[0])

    def _parts(self, row: int) -> tuple[list[str], str]:
        """A row's fields and its line end."""
        text = self._rows[row - 1].rstrip("\r\n")
        fields, start = [], 0
        while start <= len(text) and (field := self._field.match(text, start)):
            fields.append(field[0])
            start = field.end() + 1
        return fields, self._rows[row - 1][len(text) :]

    def stored(self, row: int, column: int) -> Any:
        fields, _ = self._parts(row)
        return fields[column] if column < len(fields) else ""

    def to_store(self, text: str) -> Any:
        needs_quotes = self._quotes_all or any(mark in text for mark in (self._separator, '"', "\n", "\r"))
        return '"' + text.replace('"', '""') + '"' if text and needs_quotes else text

    def put(self, row: int, column: int, stored: Any) -> None:
        fields, end = self._parts(row)
        fields += [""] * (column + 1 - len(fields))
        fields[column] = stored
        self._rows[row - 1] = self._separator.join(fields) + end

    def append(self, cells: Mapping[int, Any]) -> None:
        self._added.append(self._separator.join(cells.get(column, "") for column in range(self._width)))

    def saved(self) -> bytes:
        fields, end = self._parts(self._last_row)
        last = self._line_end.join([self._separator.join(fields), *self._added]) + end
        return "".join([*self._rows[: self._last_row - 1], last, *self._rows[self._last_row :]]).encode(self._encoding)


class WorkbookEditor:
    def __init__(self, sheet: Sheet, columns_read: Collection[int]) -> None:
        self._book = _load(sheet, results=False)
        self._page = self._book[sheet.worksheet]
        filled = [cell for row in self._page.iter_rows() for cell in row if cell.value is not None]
        self._last_row = filled[-1].row
        # A saved formula has no result until a spreadsheet opens it, and plbench could not read it meanwhile.
        if formulas := [cell for cell in filled if cell.data_type == "f" and cell.column - 1 in columns_read]:
            results = _load(sheet, results=True)[sheet.worksheet]
            for cell in formulas:
                self.put(cell.row, cell.column - 1, results[cell.coordinate].value)
            warn(f"The copy holds the results of {count(len(formulas), 'formula')} among the images and labels.")

    def stored(self, row: int, column: int) -> Any:
        return self._page.cell(row, column + 1).value

    def to_store(self, text: str) -> Any:
        return text or None

    def put(self, row: int, column: int, stored: Any) -> None:
        put_value(self._page.cell(row, column + 1), stored)

    def append(self, cells: Mapping[int, Any]) -> None:
        self._last_row += 1
        for column, stored in cells.items():
            self.put(self._last_row, column, stored)

    def saved(self) -> bytes:
        file = io.BytesIO()
        self._book.save(file)
        return file.getvalue()


Editor = TextEditor | WorkbookEditor


def put_value(cell: Any, value: Any) -> None:
    """Text stays text in a workbook's cell, also if it starts with an equals sign."""
    cell.value = value
    if isinstance(value, str):
        cell.data_type = "s"


def _load(sheet: Sheet, results: bool) -> Any:
    import openpyxl

    has_macros = sheet.path.suffix.lower() == ".xlsm"
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
        return openpyxl.load_workbook(io.BytesIO(read_bytes(sheet.path)), data_only=results, keep_vba=has_macros)
