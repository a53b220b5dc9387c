"""Tables as GitHub-flavoured markdown."""

from collections.abc import Iterable

from tabulate import tabulate

from plbench.base.markup import escape

from .model import Entry, Table


def render_markdown(tables: Iterable[Table]) -> str:
    return "\n\n".join(map(_render, tables))


def _render(table: Table) -> str:
    rows = [[*map(escape, table.names(row)), *map(_entry, row.entries)] for row in table.rows]
    headers = [escape(name) for name in (*table.headings, *table.columns)]
    sides = ["left"] * len(table.headings) + ["right"] * len(table.columns)
    body = tabulate(rows, headers, "pipe", disable_numparse=True, colalign=sides if rows else None)
    return f"### {escape(table.title)}\n\n{body}\n\n{escape(' '.join(table.caption))}"


def _entry(entry: Entry) -> str:
    number = {"bold": "**{}**", "underline": "<u>{}</u>"}.get(entry.emphasis or "", "{}").format(entry.number)
    return " ".join(filter(None, (number, escape(entry.remark), entry.quote and f"[paper {entry.quote}]")))
