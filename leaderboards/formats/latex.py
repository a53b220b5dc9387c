"""Tables as LaTeX in booktabs style: a fragment for a paper to `\\input`, or a document of its own."""

import itertools
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from plbench.base.console import warn

from ..tables.model import Entry, Row, Table, header_rows, slug
from .bibtex import keys_of

FRAGMENT_START = "% Written by plbench. It needs \\usepackage{booktabs,graphicx}."
_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage{booktabs,graphicx}
\pagestyle{empty}
\begin{document}"""
_MOST_LINES, _MOST_COLUMNS = 48, 12
"""In one float. A larger table goes on in the next, since nothing can break across pages in two columns."""
_COLUMN_CHARACTERS = 68
"""About how many fill one column of a two-column paper, in a table."""
_MARKS = {
    "†": "quoted, and not measured here",
    "‡": "trained with another recipe, and not ranked",
    "§": "uses outside pretraining",
    "(oracle)": "chosen on the test split",
    "(unverified)": "built from a description, and may differ from what its authors ran",
}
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


def render_latex(tables: Sequence[Table], fragment: bool = False, cite: bool = False) -> str:
    for warning in dict.fromkeys(warning for table in tables for warning in table.warnings):
        warn(warning)  # in the LaTeX it is only a comment
    texts, labels = [], Counter[str]()
    for table in tables:
        label = slug(table.name)[:80].strip("-") or "results"
        labels[label] += 1
        label += f"-{labels[label]}" if labels[label] > 1 else ""
        texts += ["\n".join(lines) for lines in _floats(table, label, fragment, cite)]
    if fragment:
        return "\n\n".join([FRAGMENT_START, *texts])
    return "\n\n".join([_PREAMBLE, *(f"{text}\n\\clearpage" for text in texts), r"\end{document}"])


def escape(text: str) -> str:
    """Characters that pdfLaTeX has no glyph for are written as their code points."""
    characters = unicodedata.normalize("NFC", " ".join(text.split()))
    printable = "".join(sign if _PRINTABLE.match(sign) else f"[U+{ord(sign):04X}]" for sign in characters)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", _ENCODER.unicode_to_latex(printable))  # doubled, they become one sign


def _floats(table: Table, label: str, fragment: bool, cite: bool) -> Iterator[list[str]]:
    rows_each = _MOST_LINES // (2 if any(row.has_quotes and not row.is_quoted for row in table.rows) else 1)
    parts = itertools.product(_slices(len(table.columns), _MOST_COLUMNS), _slices(len(table.rows), rows_each))
    lead = " ".join([table.lead, *_for_readers(table)])
    comments = [f"% {line}" for sentence in table.caption for line in textwrap.wrap(_comment(sentence), 118)]
    for number, (columns, rows) in enumerate(parts):
        kind = "table*" if fragment and _width(table, columns) > _COLUMN_CHARACTERS else "table"
        name = escape(table.name.rstrip("."))
        caption = f"{name} (continued)." if number else f"\\textbf{{{name}.}} {escape(lead)}"
        yield [
            *([] if number else comments),
            rf"\begin{{{kind}}}[{'t' if fragment else '!ht'}]",
            rf"\caption[{{{name}}}]{{{caption}}}",
            rf"\label{{tab:{label}{f'-part-{number + 1}' if number else ''}}}",
            r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.headings)}{_sides(table, columns)}}}",
            *_head(table, columns),
            *_body(table, table.rows[rows], columns, cite),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{kind}}}",
        ]


def _for_readers(table: Table) -> list[str]:
    """Warnings speak to the author. Of them, a paper's readers need only what would make a number mislead."""
    names = " ".join(table.names(row)[-1] for row in table.rows)
    sentences = [f"{mark}: {meaning}." for mark, meaning in _MARKS.items() if mark in names]
    if any(row.has_quotes and not row.is_quoted for row in table.rows):
        sentences.append("Paper: the quoted score, and in brackets ours minus it.")
    if any("NOT the paper's experiment" in warning for warning in table.warnings):
        sentences.append("This is not the paper's experiment.")
    sentences += [warning for warning in table.warnings if warning.startswith("Approximation: ")]
    return sentences


def _comment(text: str) -> str:
    """For a comment, which no character may end."""
    return " ".join(text.split()).replace("±", "+-").encode("ascii", "backslashreplace").decode()


def _slices(length: int, most: int) -> list[slice]:
    """As few as will do, of about equal size."""
    size = -(-length // max(1, -(-length // most))) or 1
    return [slice(start, start + size) for start in range(0, max(length, 1), size)]


def _width(table: Table, columns: slice) -> float:
    """In characters. Remarks are set smaller."""
    names = [max(map(len, column)) for column in zip(table.headings, *map(table.names, table.rows), strict=True)]
    entries = zip(table.heads[columns], *(row.entries[columns] for row in table.rows), strict=True)
    widths = [
        max([len(head[-1]), *(max(len(entry.number) + 0.8 * len(entry.remark), len(entry.quote)) for entry in column)])
        for head, *column in entries
    ]
    return sum(width + 2 for width in (*names, *widths))


def _sides(table: Table, columns: slice) -> str:
    """Numbers line up on the left where remarks follow them."""
    places = range(len(table.columns))[columns]
    return "".join("l" if any(row.entries[place].remark for row in table.rows) else "r" for place in places)


def _line(parts: Iterable[str]) -> str:
    return " & ".join(parts) + r" \\"


def _head(table: Table, columns: slice) -> list[str]:
    *groups, names = header_rows(table.heads[columns])
    lines = [r"\toprule"]
    for level in groups:
        tops, rules, last = [""] * len(table.headings), "", len(table.headings)
        for name, span in level:
            first, last = last + 1, last + span
            tops.append(rf"\multicolumn{{{span}}}{{c}}{{{escape(name)}}}")
            rules += rf"\cmidrule(lr){{{first}-{last}}}" if name else ""
        lines += [_line(tops), rules]
    centred = [rf"\multicolumn{{1}}{{c}}{{{escape(name)}}}" for name, _ in names]
    return [*filter(None, lines), _line([*map(escape, table.headings), *centred]), r"\midrule"]


def _body(table: Table, rows: Sequence[Row], columns: slice, cite: bool) -> list[str]:
    lines: list[str] = []
    for _, members in itertools.groupby(rows, lambda row: row.section if table.section_corner else ""):
        if lines:
            lines.append(r"\midrule")
        for place, row in enumerate(members):
            section, name = list(map(escape, table.names(row)[:-1])), _name(table, row)
            if cite and (keys := keys_of(row)):
                name += rf"~\cite{{{','.join(keys)}}}"
            lines += _row(row, [*([""] * len(section) if place else section), name], columns)
    return lines


def _name(table: Table, row: Row) -> str:
    """The LaTeX that a suite declared for its label, if any, and then its marks."""
    name, label = table.names(row)[-1], re.sub(r"( \(oracle\))?( [†‡])?$", "", row.label)
    if label not in table.latex_labels:
        return escape(name)
    marks = row.label.removeprefix(label) + name.removeprefix(row.shown.title)
    return f"{{{table.latex_labels[label]}}} {escape(marks)}".rstrip()


def _row(row: Row, names: Sequence[str], columns: slice) -> list[str]:
    entries = row.entries[columns]
    if row.is_quoted:
        return [_line([*names, *(_signed(entry.quote) for entry in entries)])]
    lines = [_line([*names, *map(_entry, entries)])]
    if any(entry.published for entry in entries):
        quotes = [rf"\textit{{\scriptsize {_signed(entry.quote)}}}" if entry.quote else "" for entry in entries]
        lines.append(_line([*[""] * (len(names) - 1), r"\textit{\scriptsize\quad paper}", *quotes]))
    return lines


def _signed(numbers: str) -> str:
    return numbers.replace("-", "$-$")


def _entry(entry: Entry) -> str:
    number = _signed(entry.number)
    if command := {"bold": r"\textbf", "underline": r"\underline"}.get(entry.emphasis or ""):
        number = f"{command}{{{number}}}"
    remark = _signed(entry.remark) if entry.difference else escape(entry.remark)
    return f"{number} {{\\scriptsize {remark}}}" if number and remark else number or remark
