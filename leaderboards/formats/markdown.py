"""Tables as GitHub-flavoured markdown."""

from collections.abc import Iterable, Iterator

from tabulate import tabulate

from plbench.base.markup import escape

from ..entries import Entry
from ..tables.model import Row, Table, header_rows


def render_markdown(tables: Iterable[Table], with_details: bool = True) -> str:
    return "\n\n".join(_render(table, with_details) for table in tables)


def _render(table: Table, with_details: bool) -> str:
    lines = [line for row in table.rows for line in _lines(table, row)]
    headers = [escape(name) for name in (*table.headings, *_headers(table))]
    sides = ["left"] * len(table.headings) + ["right"] * len(table.columns)
    parts = [
        f"### {escape(table.name)}",
        tabulate(lines, headers, "pipe", disable_numparse=True, colalign=sides if lines else None),
        escape(table.lead),
        "\n".join(f"- {escape(warning)}" for warning in table.warnings),
    ]
    if with_details and table.details:
        parts.append(f"<details><summary>Details</summary>\n\n{escape(' '.join(table.details))}\n\n</details>")
    return "\n\n".join(filter(None, parts))


def _headers(table: Table) -> list[str]:
    """Markdown has no heading that spans columns, so a group is named in its first."""
    levels = [[text for name, span in row for text in (name, *[""] * (span - 1))] for row in header_rows(table.heads)]
    return [": ".join(filter(None, parts)) for parts in zip(*levels, strict=True)]


def _lines(table: Table, row: Row) -> Iterator[list[str]]:
    names, quotes = list(map(escape, table.names(row))), [entry.quote for entry in row.entries]
    yield [*names, *(quotes if row.is_quoted else map(_entry, row.entries))]
    if row.has_quotes and not row.is_quoted:
        yield [*[""] * (len(names) - 1), "*paper*", *(quote and f"*{quote}*" for quote in quotes)]


def _entry(entry: Entry) -> str:
    number = {"bold": "**{}**", "underline": "<u>{}</u>"}.get(entry.emphasis or "", "{}").format(entry.number)
    return " ".join(filter(None, (number, escape(entry.remark))))
