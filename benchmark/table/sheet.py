"""The header and rows of a CSV, TSV or xlsx file, however it was saved."""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..base.console import warn
from ..base.errors import InputError, refusing, some
from ..base.text import encoding_of

LIMITS = {"bytes": 1_000_000_000, "rows": 20_000_000, "classes": 50_000, "cells": 200_000_000}
IMAGE_FILE = re.compile(r"\.(jpe?g|jfif|png|tiff?|bmp|gif|webp|avif|hei[cf]|jp2|p[bgpn]m)\b", re.IGNORECASE)

_HEADER_WITHIN = 200
_SEPARATORS = ",;\t|"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))
_END = "\0"
_SAVE_AGAIN = "Save it again, as xlsx or CSV."

Row = tuple[int, list[str]]
"""Its number, as a spreadsheet shows it, and its cells."""
Readings = dict[str, Callable[[], Iterator[Row]]]
"""A way to read a file for each separator that it may use, or for each of its worksheets."""


def tidy(text: str) -> str:
    """Without padding or invisible marks."""
    if text.isascii() and text.isprintable():
        return text.strip()
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE)).strip()


def fold(name: str) -> str:
    """Equal for names that differ only in case or spacing."""
    return " ".join(unicodedata.normalize("NFKC", tidy(name)).casefold().split())


def typed_name(name: str) -> str:
    """`fold` for the name of a class or block that is typed again in each row, at times with a full stop."""
    return fold(name).rstrip(".")


def keyword(name: str) -> str:
    """A column's name as the lists of known names hold it: `Image Path` and `image_path` are `imagepath`."""
    return re.sub(r"[\W_]+", "", fold(name))


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def read_decimal(cell: str) -> float:
    """A number as spreadsheets of any country write it, or NaN."""
    with contextlib.suppress(ValueError):
        return float(cell)
    text = "".join(fold(cell).split()).removeprefix("'").replace("−", "-").replace(",", ".")
    with contextlib.suppress(ValueError):
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    return float("nan")


def is_image_file(cell: str) -> bool:
    return bool(IMAGE_FILE.fullmatch(cell, max(cell.rfind("."), 0)))


@dataclass(frozen=True)
class Sheet:
    path: Path
    data: bytes
    separator: str | None
    """None for a workbook."""
    header_row: int
    header: list[str]
    rows: Iterator[Row]
    """Those below the header that are not empty, with at least as many cells as it has. Cells are not yet tidy."""
    encoding: str | None
    worksheet: str | None

    def find(self, names: Collection[str]) -> int | None:
        """The column that has the earliest of `names`."""
        keywords = [keyword(name) for name in self.header]
        return next((keywords.index(name) for name in names if name in keywords), None)

    def require(self, *names: str) -> int:
        if (column := self.find(names)) is None:
            raise InputError(f"{self.path} has no column `{names[0]}`, only {some(self.header, 20)}. Name one so.")
        return column

    def column_name(self, column: int) -> str:
        name = self.header[column] if column < len(self.header) else ""
        return f"column {quoted(name)}" if name else f"column {column + 1}"

    def error(self, row: int, column: int, problem: str) -> InputError:
        return InputError(f"{self.path}, row {row}, {self.column_name(column)}: {problem}")

    def refuse_extra_cells(self, row: int, cells: Sequence[str], fix: str) -> None:
        for column in range(len(self.header), len(cells)):
            if tidy(cells[column]):
                raise self.error(row, column, f"the row has more cells than the header. {fix}")


def open_sheet(path: Path, key_names: Collection[str], expected: str, data: bytes = b"", **decoding: Any) -> Sheet:
    """The table whose header has one of `key_names` or stands above image files. `expected` describes that header.

    `data` stands in for the file, and `decoding` is for `encoding_of`.
    """
    data = data or read_bytes(path)
    encoding = None if data.startswith(b"PK\x03\x04") else encoding_of(path, data, **decoding)
    readings = _separated_texts(path, data, encoding) if encoding else _worksheets(path, data)
    tables, fault = [], None
    for title, rows in readings.items():
        top: list[Row] = []
        try:
            for number, cells in itertools.islice((row for row in rows() if any(map(tidy, row[1]))), _HEADER_WITHIN):
                top.append((number, [" ".join(tidy(cell).split()) for cell in cells[: LIMITS["classes"] + 1]]))
        except _UnclosedQuote as error:
            fault = error
        if header := _find_header(top, key_names):
            tables.append((title, *header))
    if not tables:
        raise _no_table(path, data[:10_000].decode(encoding or "ascii", "ignore"), expected, fault)
    if encoding:
        tables.sort(key=lambda reading: -_width(reading[2]))
    elif len(tables) > 1:
        warn(f"{path} holds several tables, and only the sheet {quoted(tables[0][0])} is read.")
    title, number, names = tables[0]
    check_size(path, classes=len(names))
    separator, worksheet = (title, None) if encoding else (None, title)
    return Sheet(path, data, separator, number, names, _body(readings[title](), number, names), encoding, worksheet)


def _no_table(path: Path, start: str, expected: str, fault: InputError | None) -> InputError:
    if tidy(start).startswith("<"):
        return InputError(f"{path} is XML, which is not read. Export it as COCO JSON, or as CSV with {expected}.")
    if re.search(rf"(?mi)^\S+{IMAGE_FILE.pattern}( +[^\s,;|]+)+\s*$", start):
        return InputError(f"The columns of {path} are separated by spaces. Save it as CSV, with {expected}.")
    cause = f"{path} has no header row, or one that lacks a name"
    return fault or InputError(f"{cause}. Its first row should name the columns: {expected}.")


def read_bytes(path: Path) -> bytes:
    with refusing(f"Cannot read {path}", "Check the path."):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file. Give the path of the table itself.")
        check_size(path, bytes=path.stat().st_size)
        return path.read_bytes()


def check_size(path: Path, **sizes: int) -> None:
    for unit, size in sizes.items():
        if size > LIMITS[unit]:
            raise InputError(
                f"{path} has over {LIMITS[unit]:,} {unit}, which is the limit. List only the known labels, in a long "
                "CSV table, or write a dataset plugin."
            )


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _find_header(top: list[Row], key_names: Collection[str]) -> Row | None:
    first_image = next((place for place, (_, cells) in enumerate(top) if any(map(is_image_file, cells))), None)
    above = top if first_image is None else top[:first_image][::-1]
    named = [row for row in above if _width(row[1]) > 1 and any(keyword(cell) in key_names for cell in row[1])]
    if named:
        return max(named, key=lambda row: _width(row[1]))
    # A line with text in its first cell only is a title.
    return above[0] if first_image and any(above[0][1][1:]) else None


def _body(rows: Iterator[Row], header_row: int, header: list[str]) -> Iterator[Row]:
    for number, cells in rows:
        if number <= header_row or not any(map(tidy, cells)):
            continue
        cells += [""] * (len(header) - len(cells))
        first = tidy(cells[0])
        is_comment = first.startswith(("#", "```")) and not any(map(tidy, cells[1:])) and not is_image_file(first)
        repeats_header = first == header[0] and [tidy(cell) for cell in cells] == header
        if not (is_comment or repeats_header):
            yield number, cells


def _separated_texts(path: Path, data: bytes, encoding: str) -> Readings:
    check_size(path, rows=max(data.count(b"\n"), data.count(b"\r")))
    start = data[:1_000_000].decode(encoding, "ignore")
    if not tidy(start):
        raise InputError(f"{path} is empty. Save the table again.")
    return {mark: partial(_split, path, data, encoding, mark) for mark in _SEPARATORS if mark in start}


def text_lines(data: bytes, encoding: str) -> Iterator[str]:
    """With their line ends as they are, and without a byte order mark."""
    return io.TextIOWrapper(io.BytesIO(data), "utf_8_sig" if encoding == "utf_8" else encoding, newline="")


def _split(path: Path, data: bytes, encoding: str, separator: str) -> Iterator[Row]:
    # A quotation mark that is never closed swallows the line that is added here.
    reader = csv.reader(itertools.chain(text_lines(data, encoding), [_END]), delimiter=separator, skipinitialspace=True)
    number = line = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if cells == [_END]:
                return
            if reader.line_num > line + 1 and any(_swallows_rows(cell, separator) for cell in cells):
                raise _UnclosedQuote(f"{path}, row {number}: a quotation mark is not closed. Close or remove it.")
            line = reader.line_num
            yield number, cells
    except csv.Error as error:
        raise _UnclosedQuote(f"{path}, row {number + 1}: {error}. Is a quotation mark not closed?") from error


class _UnclosedQuote(InputError):
    """May come of trying the wrong separator."""


def _swallows_rows(cell: str, separator: str) -> bool:
    later_lines = cell.splitlines()[1:]
    return cell.endswith(_END) or any(separator in line and IMAGE_FILE.search(line) for line in later_lines)


def _worksheets(path: Path, data: bytes) -> Readings:
    with refusing(f"{path} is not a whole xlsx workbook", _SAVE_AGAIN):
        check_size(path, bytes=sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        pages = [page for page in open_workbook(data, read_only=True).worksheets if page.sheet_state == "visible"]
    return {page.title: partial(_worksheet_rows, path, data, page.title) for page in pages}


def open_workbook(data: bytes, **options: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
        return openpyxl.load_workbook(io.BytesIO(data), **options)


def _worksheet_rows(path: Path, data: bytes, title: str) -> Iterator[Row]:
    results = _numbered_rows(path, data, title, data_only=True)  # a second pass, which only formulas start
    with refusing(f"{path} is not a whole xlsx workbook", _SAVE_AGAIN):
        for number, cells in _numbered_rows(path, data, title, data_only=False):
            values = [cell.value for cell in cells]
            if formulas := [column for column, cell in enumerate(cells) if cell.data_type == "f"]:
                computed = next(row for place, row in results if place == number)
                for column in formulas:
                    # One that was never computed stays as it is written, and so is not taken for a blank.
                    if computed[column].value is not None or computed[column].data_type == "str":
                        values[column] = computed[column].value
            while values and values[-1] is None:
                values.pop()
            # Spreadsheets hold every number as a float, and show a whole one without decimals.
            values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
            yield number, ["" if value is None else str(value) for value in values]


def _numbered_rows(path: Path, data: bytes, title: str, data_only: bool) -> Iterator[tuple[int, Any]]:
    from openpyxl.xml.constants import MAX_ROW

    page = open_workbook(data, read_only=True, data_only=data_only)[title]
    page.reset_dimensions()  # the size that a file declares may be wrong, and openpyxl would cut or pad rows to it
    cells = 0
    for number, row in enumerate(page.iter_rows(), start=1):
        if number > MAX_ROW:  # openpyxl would go on through every gap before it
            raise InputError(f"{path} has a row past {MAX_ROW:,}, the last that a worksheet can have. Save it anew.")
        if row:
            cells += len(row)  # the gaps before a row's last cell take time too
            check_size(path, cells=cells)
            yield number, row
