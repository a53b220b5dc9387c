"""Changing cells of a CSV, TSV or xlsx file, and leaving the rest as it was saved.

Rows have the numbers that `Sheet` gives them, and columns count from 0. A "stored" value is a cell as the file holds
it, with its type, so a copy of one is spelt as the user spells it.
"""

import csv
import io
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..base.console import count, warn
from ..table.sheet import Sheet, open_workbook, text_lines

_WITH_A_MARK = ("utf_8", "utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be")


class TextEditor:
    """A changed row is written anew by the csv module, with all its values. The others keep their bytes."""

    def __init__(self, sheet: Sheet, last_row: int) -> None:
        assert sheet.encoding and sheet.separator
        # A copy keeps its byte order and the mark of it, where Python would write its own.
        marked = next((name for name in _WITH_A_MARK if sheet.data.startswith("\ufeff".encode(name))), None)
        self._mark, self._encoding = ("\ufeff", marked) if marked else ("", sheet.encoding)
        self._separator = sheet.separator
        lines = list(text_lines(sheet.data, sheet.encoding))
        reader = self._reader(lines)
        ends = [reader.line_num for _ in reader]
        self._rows = ["".join(lines[start:end]) for start, end in itertools.pairwise([0, *ends])]
        self._added: list[str] = []
        self._width, self._last_row = len(sheet.header), last_row
        header, self._line_end = self._split(sheet.header_row)
        self._quotes_all = header.startswith('"') and header.count(f'"{sheet.separator}"') == self._width - 1

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True)

    def _split(self, row: int) -> tuple[str, str]:
        """A row's text and its line end."""
        text = self._rows[row - 1].rstrip("\r\n")
        return text, self._rows[row - 1][len(text) :]

    def _cells(self, row: int) -> list[str]:
        return next(self._reader([self._rows[row - 1]]))

    def _written(self, cells: Iterable[str]) -> str:
        text, quoting = io.StringIO(), csv.QUOTE_ALL if self._quotes_all else csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=self._separator, quoting=quoting).writerow(cells)  # type: ignore[arg-type]
        return text.getvalue().removesuffix("\r\n")

    def stored(self, row: int, column: int) -> Any:
        cells = self._cells(row)
        return cells[column] if column < len(cells) else ""

    def put(self, row: int, column: int, stored: Any) -> None:
        cells = self._cells(row)
        cells += [""] * (column + 1 - len(cells))
        cells[column] = stored
        self._rows[row - 1] = self._written(cells) + self._split(row)[1]

    def append(self, cells: Mapping[int, Any]) -> None:
        self._added.append(self._written(cells.get(column, "") for column in range(self._width)))

    def saved(self) -> bytes:
        text, end = self._split(self._last_row)
        last = self._line_end.join([text, *self._added]) + end
        rows = [*self._rows[: self._last_row - 1], last, *self._rows[self._last_row :]]
        return "".join([self._mark, *rows]).encode(self._encoding)


class WorkbookEditor:
    def __init__(self, sheet: Sheet, rows: Sequence[int], columns_read: Collection[Any]) -> None:
        self._book = open_workbook(sheet.data, keep_vba=sheet.path.suffix.lower() == ".xlsm")
        self._page, self._last_row, self._width = self._book[sheet.worksheet], rows[-1], len(sheet.header)
        cells = (self._page.cell(row, column + 1) for row in (sheet.header_row, *rows) for column in columns_read)
        # A saved formula has no result until a spreadsheet opens it, and plbench could not read it meanwhile.
        if formulas := [cell for cell in cells if cell.data_type == "f"]:
            results = open_workbook(sheet.data, data_only=True)[sheet.worksheet]
            for cell in formulas:
                put_value(cell, results[cell.coordinate].value)
            warn(f"The copy holds the results of {count(len(formulas), 'formula')} among the images and labels.")

    def stored(self, row: int, column: int) -> Any:
        return self._page.cell(row, column + 1).value

    def put(self, row: int, column: int, stored: Any) -> None:
        put_value(self._page.cell(row, column + 1), None if stored == "" else stored)

    def append(self, cells: Mapping[int, Any]) -> None:
        self._last_row += 1
        while any(self.stored(self._last_row, column) for column in range(self._width)):  # a comment below the table
            self._last_row += 1
        for column, stored in cells.items():
            self.put(self._last_row, column, stored)

    def saved(self) -> bytes:
        self._book.save(file := io.BytesIO())

        return file.getvalue()


def put_value(cell: Any, value: Any) -> None:
    """Text stays text in a workbook's cell, also if it starts with an equals sign."""
    cell.value = value
    if isinstance(value, str):
        cell.data_type = "s"
