"""The table of suggestions that a person reviews: writing it, reading the answers, and keeping those that say no."""

import contextlib
import csv
import io
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.errors import InputError, check_version, refusing
from ..base.files import check_output, is_as_written, output_file, write_json
from ..base.markup import guarded
from ..table.sheet import Sheet, fold, open_sheet, quoted, tidy
from ..table.values import ABSENT, BAD, MINUS_ONE, PRESENT, Meanings
from .editing import put_value

REJECTIONS_VERSION = 1
COLUMNS = ("image", "class", "current", "suggested", "score", "split", "accept")
_NEEDED = ("image", "class", "current", "suggested", "accept")
_WORDS = {1: "present", -1: "absent", 0: "unknown"}
ASKED = 0
"""In place of a suggested label: the line asks whether the class is present, and yes and no both become labels."""
_QUESTION = "present?"
_LABELS = {PRESENT: 1, ABSENT: -1, MINUS_ONE: -1}
_VERDICTS = {"ok": PRESENT, "accept": PRESENT, "accepted": PRESENT, "reject": ABSENT, "rejected": ABSENT}
_SUFFIXES = (".csv", ".tsv", ".xlsx")


class Line(NamedTuple):
    image: str
    name: str
    current: int
    suggested: int
    score: float | None
    split: str
    file: str | None
    """Where the image is, for a link."""


class Answer(NamedTuple):
    row: int
    image: str
    name: str
    current: int
    suggested: int
    accepted: bool | None
    is_test: bool


class Rejection(NamedTuple):
    """A suggestion that was answered with no. It is kept in a file beside the table, and is never made again."""

    image: str
    """As the table's split file names it."""
    name: str
    """The class, as `typed_name` spells it."""
    suggested: int


def check_destination(path: Path) -> None:
    """Only a review that is still as it was written may be replaced. Deleting its bad rows is a way to answer it."""
    check_output(path, _SUFFIXES)
    with contextlib.suppress(InputError):  # from a file that is no table
        if not path.exists() or (is_as_written(path) and open_sheet(path, _NEEDED, "").header == list(COLUMNS)):
            return
    raise InputError(f"{path} exists, and may hold answers or other work of yours. Name another --out.")


def write_review(path: Path, lines: Sequence[Line]) -> None:
    rows = []
    for line in lines:
        suggested = _QUESTION if line.suggested == ASKED else _WORDS[line.suggested]
        score = line.score and round(line.score, 4)
        rows.append((line.image, line.name, _WORDS[line.current], suggested, score, line.split, None))
    if path.suffix.lower() == ".xlsx":
        data = _as_workbook(rows, [line.file for line in lines])
    else:
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
        writer.writerows([COLUMNS, *((guarded(image), guarded(name), *rest) for image, name, *rest in rows)])
        data = text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")  # Excel needs the mark
    with output_file(path) as file:
        file.write(data)


def _as_workbook(rows: Sequence[Sequence[object]], files: Sequence[str | None]) -> bytes:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = openpyxl.Workbook()
    page = book.active
    page.append(COLUMNS)
    for number, (row, file) in enumerate(zip(rows, files, strict=True), start=2):
        for column, value in enumerate(row, start=1):
            if isinstance(value, str) and ILLEGAL_CHARACTERS_RE.search(value):
                raise InputError(f"A workbook cannot hold the name {quoted(value)}. Name a .csv file in --out.")
            put_value(page.cell(number, column), value)
        if file:
            page.cell(number, 1).hyperlink, page.cell(number, 1).style = Path(file).as_uri(), "Hyperlink"
    page.freeze_panes = "A2"
    page.column_dimensions["A"].width, page.column_dimensions["B"].width = 50, 20
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def read_review(path: Path) -> tuple[Sheet, list[Answer]]:
    """Rows may be sorted or deleted, and columns moved or added."""
    sheet = open_sheet(path, _NEEDED, ", ".join(COLUMNS))
    columns = {name: sheet.require(name) for name in _NEEDED}
    meanings, split = Meanings(None), sheet.find(["split"])

    def label(row: int, cells: Sequence[str], name: str, choices: str) -> int:
        text = cells[columns[name]]
        code = _VERDICTS.get(fold(text), meanings[text]) if name == "accept" else meanings[text]
        if code == BAD or (name == "suggested" and code not in _LABELS):
            raise sheet.error(row, columns[name], f"{quoted(tidy(text))} is not understood. Write {choices}.")
        return _LABELS.get(code, 0)

    answers = []
    for row, cells in sheet.rows:
        sheet.refuse_extra_cells(row, cells, "Name the column, or clear it.")
        accepted = label(row, cells, "accept", "yes or no, or leave it empty")
        current = label(row, cells, "current", "present, absent or unknown")
        is_asked = fold(cells[columns["suggested"]]) == _QUESTION
        suggested = ASKED if is_asked else label(row, cells, "suggested", "present or absent")
        image, name = tidy(cells[columns["image"]]), tidy(cells[columns["class"]])
        is_test = split is not None and fold(cells[split]) == "test"
        answers.append(Answer(row, image, name, current, suggested, accepted == 1 if accepted else None, is_test))
    return sheet, answers


def rejections_file(table: Path) -> Path:
    return table.with_name(f"{table.stem}.rejected.json")


def read_rejections(table: Path) -> set[Rejection]:
    file = rejections_file(table)
    if not file.exists():
        return set()
    with refusing(f"The answers in {file} cannot be read", "Restore it, or delete it to be asked again."):
        content = json.loads(file.read_bytes())
        check_version(file, content["version"], REJECTIONS_VERSION)
        return {Rejection(*entry) for entry in content["rejected"]}


def write_rejections(table: Path, rejections: Collection[Rejection]) -> None:
    write_json(rejections_file(table), {"version": REJECTIONS_VERSION, "rejected": sorted(rejections)})
