"""Tables as LaTeX in booktabs style, for a paper to `\\input` or as a document. `tables.tex` is the template."""

import itertools
import os
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment
from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from plbench.base.console import warn
from plbench.base.errors import InputError

from ..tables.model import Disclosure, Row, Table, header_rows, slices, slug
from .bibtex import keys_of

_MOST_LINES, _MOST_COLUMNS = 48, 12
"""In one float. A larger table goes on in the next, since nothing can break across pages in two columns."""
_COLUMN_CHARACTERS = 68
"""About how many fill one column of a two-column paper, in a table."""
_SPELLINGS = {
    **{character: f"{{{character}}}" for character in "[]*"},  # bare, they would join the line break before them
    **{"'": "'", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}", "|": r"\textbar{}"},  # in any font encoding
    **{"†": r"$\dagger$", "‡": r"$\ddagger$", "§": r"$\mathsection$"},  # the text symbols may be bitmaps
}
# The library also knows letters of other scripts, whose commands need packages that a paper seldom loads.
_PRINTABLE = re.compile(r"[ -~¡-ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-žΔΣΩα-ξπρσ-ω–—‘’“”†‡•…→≈≤≥]")
_ENCODER = UnicodeToLatexEncoder(
    conversion_rules=[
        UnicodeToLatexConversionRule(RULE_DICT, {ord(old): new for old, new in _SPELLINGS.items()}),
        "defaults",
    ],
    replacement_latex_protection="braces-after-macro",
)


class Figure(NamedTuple):
    """A plot that a fragment includes."""

    file: str
    """As seen from the fragment's folder, without its extension."""
    title: str
    caption: str


def plots_folder(plots: Path, fragment: Path | None) -> str:
    """As a fragment names it."""
    folder = Path(os.path.relpath(plots, fragment.parent if fragment else ".")).as_posix()
    if not re.fullmatch(r"[\w./ +-]+", folder):
        raise InputError(f"LaTeX cannot include plots from {folder}. Name a folder of letters and digits in --plots.")
    return folder


def render_latex(
    tables: Sequence[Table], fragment: bool = False, cite: bool = False, figures: Sequence[Figure] = ()
) -> str:
    for warning in dict.fromkeys(warning for table in tables for warning in table.warnings):
        warn(warning)  # in the LaTeX, most are only comments
    labelled: dict[str, Table] = {}
    for table in tables:
        stem = slug(table.name)[:80].strip("-") or "results"
        labels = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        labelled[next(label for label in labels if label not in labelled)] = table
    templates = Environment("<%", "%>", "<<", ">>", "<#", "#>", trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"tex": escape, "signed": lambda numbers: numbers.replace("-", "$-$")}
    helpers = floats, comments, is_wide, sides, name_of, keys_of, header_rows, Disclosure
    templates.globals |= {helper.__name__: helper for helper in helpers}
    template = templates.from_string(Path(__file__).with_name("tables.tex").read_text(encoding="utf-8"))
    return template.render(tables=labelled, fragment=fragment, cite=cite, figures=figures).rstrip()


def escape(text: str) -> str:
    """Characters that pdfLaTeX has no glyph for are written as their code points."""
    characters = unicodedata.normalize("NFC", " ".join(text.split()))
    printable = "".join(sign if _PRINTABLE.match(sign) else f"[U+{ord(sign):04X}]" for sign in characters)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", _ENCODER.unicode_to_latex(printable))  # doubled, they become one sign


def floats(table: Table) -> Iterable[tuple[slice, slice]]:
    """The columns and the rows of each."""
    rows_each = _MOST_LINES // (2 if any(row.has_quotes and not row.is_quoted for row in table.rows) else 1)
    return itertools.product(slices(len(table.columns), _MOST_COLUMNS), slices(len(table.rows), rows_each))


def comments(table: Table) -> list[str]:
    """Its whole caption, with no character that could end a comment."""
    unaccented = (re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)) for text in table.caption)
    sentences = (" ".join(text.split()).replace("±", "+-").encode("ascii", "backslashreplace") for text in unaccented)
    return [line for sentence in sentences for line in textwrap.wrap(sentence.decode(), 118)]


def is_wide(table: Table, columns: slice) -> bool:
    """For one column of a paper. Remarks are set smaller."""
    names = [max(map(len, column)) for column in zip(table.headings, *map(table.names, table.rows), strict=True)]
    widths = [
        max([len(head[-1]), *(max(len(entry.number) + 0.8 * len(entry.remark), len(entry.quote)) for entry in column)])
        for head, column in table.by_column[columns]
    ]
    return sum(width + 2 for width in (*names, *widths)) > _COLUMN_CHARACTERS


def sides(table: Table) -> str:
    """Numbers line up on the left where remarks follow them."""
    return "".join("l" if any(entry.remark for entry in entries) else "r" for _, entries in table.by_column)


def name_of(table: Table, row: Row) -> str:
    """The LaTeX that a suite declared for its label, if any, and then its marks."""
    name, label = table.names(row)[-1], re.sub(r"( \(oracle\))?( [†‡])?$", "", row.label)
    if label not in table.latex_labels:
        return escape(name)
    marks = row.label.removeprefix(label) + name.removeprefix(row.shown.title)
    return f"{{{table.latex_labels[label]}}} {escape(marks)}".rstrip()
