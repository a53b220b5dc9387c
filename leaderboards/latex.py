"""Tables as a LaTeX document in booktabs style. Each table can be copied out on its own."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator

from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from .model import Entry, Row, Table

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage{booktabs,graphicx,longtable}
\pagestyle{empty}
\begin{document}"""
_MOST_LINES = 64
"""On one page. A longer table breaks across pages, and then cannot be scaled to their width."""
_MOST_LONG_COLUMNS = 6
_OWN_SPELLINGS = {
    **{character: f"{{{character}}}" for character in "[]*"},  # bare, they would join the line break before them
    **{"'": "'", '"': r"\textquotedbl{}", "`": r"\textasciigrave{}"},
}
# The library also knows letters of other scripts, whose commands need packages that a paper seldom loads.
_PRINTABLE = re.compile(r"[ -~¡-ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-žΔΣΩα-ξπρσ-ω–—‘’“”†‡•…→≈≤≥]")
_ENCODER = UnicodeToLatexEncoder(
    conversion_rules=[
        UnicodeToLatexConversionRule(RULE_DICT, {ord(old): new for old, new in _OWN_SPELLINGS.items()}),
        "defaults",
    ],
    replacement_latex_protection="braces-after-macro",
)


def render_latex(tables: Iterable[Table]) -> str:
    return "\n\n".join([_PREAMBLE, *(text for table in tables for text in _render(table)), r"\end{document}"])


def escape(text: str) -> str:
    """Characters that pdfLaTeX has no glyph for are written as their code points."""
    characters = unicodedata.normalize("NFC", " ".join(text.split()))
    printable = "".join(own if _PRINTABLE.match(own) else f"[U+{ord(own):04X}]" for own in characters)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", _ENCODER.unicode_to_latex(printable))  # doubled, they become one sign


def _render(table: Table) -> Iterator[str]:
    title = escape(table.title)
    notes = r"\parbox{\linewidth}{\footnotesize\sloppy " + escape(" ".join(table.caption)) + "}"
    everything = slice(None)
    if len(body := _body(table, everything)) <= _MOST_LINES:
        lines = [
            r"\begin{table}[!ht]",
            r"\centering\footnotesize",
            rf"\caption{{{title}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{_sides(table, everything)}}}",
            *_head(table, everything),
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\par\medskip{notes}",
            r"\end{table}",
        ]
        yield "\n".join([*lines, r"\clearpage"])
        return
    for start in range(0, len(table.columns), _MOST_LONG_COLUMNS):
        columns = slice(start, start + _MOST_LONG_COLUMNS)
        lines = [
            r"{\footnotesize",
            rf"\begin{{longtable}}{{{_sides(table, columns)}}}",
            rf"\caption{{{title}{' (more columns)' * bool(start)}}} \\",
            *_head(table, columns),
            r"\endhead",
            *_body(table, columns),
            r"\bottomrule",
            r"\end{longtable}}",
        ]
        yield "\n".join([*lines, rf"\noindent{notes}", r"\clearpage"])


def _sides(table: Table, columns: slice) -> str:
    return "l" * len(table.headings) + "r" * len(table.columns[columns])


def _line(parts: Iterable[str]) -> str:
    return " & ".join(parts) + r" \\"


def _head(table: Table, columns: slice) -> list[str]:
    lines, names = [r"\toprule"], table.columns[columns]
    if spans := table.spans[columns]:
        tops, rules, last = [""] * len(table.headings), "", len(table.headings)
        for name, group in itertools.groupby(spans):
            first, last = last + 1, last + len(list(group))
            tops.append(rf"\multicolumn{{{last - first + 1}}}{{c}}{{{escape(name)}}}")
            rules += rf"\cmidrule(lr){{{first}-{last}}}"
        lines += [_line(tops), rules]
        names = [name.removeprefix(span) for name, span in zip(names, spans, strict=True)]
    return [*lines, _line(map(escape, [*table.headings, *names])), r"\midrule"]


def _body(table: Table, columns: slice) -> list[str]:
    lines: list[str] = []
    for _, rows in itertools.groupby(table.rows, lambda row: row.section if table.section_corner else ""):
        lines += [r"\midrule"] * bool(lines)
        for place, row in enumerate(rows):
            lines += _row(table, row, columns, first=place == 0)
    return lines


def _row(table: Table, row: Row, columns: slice, first: bool) -> list[str]:
    *section, name = map(escape, table.names(row))
    entries, blank = row.entries[columns], [""] * len(section)
    lines = [_line([*(section if first else blank), name, *map(_entry, entries)])]
    if any(entry.published for entry in entries):
        quotes = [rf"\textit{{\scriptsize {_signed(entry.quote)}}}" if entry.quote else "" for entry in entries]
        lines.append(_line([*blank, r"\textit{\scriptsize\quad paper}", *quotes]))
    return lines


def _signed(numbers: str) -> str:
    return numbers.replace("-", "$-$")


def _entry(entry: Entry) -> str:
    number = _signed(entry.number)
    if command := {"bold": r"\textbf", "underline": r"\underline"}.get(entry.emphasis or ""):
        number = f"{command}{{{number}}}"
    remark = _signed(entry.remark) if entry.difference else escape(entry.remark)
    return f"{number} {{\\scriptsize {remark}}}" if number and remark else number or remark
