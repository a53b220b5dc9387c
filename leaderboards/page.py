"""Tables as one HTML page that needs no other file and no network."""

import base64
import gzip
import hashlib
import json
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from plbench.results.records import stored_form
from plbench.results.reproduce import command_for
from plbench.results.schema import Record

from .model import Entry, Table

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src '{style_hash}'; \
script-src '{script_hash}'">
<title>plbench leaderboard</title>
<style>{style}</style>
</head>
<body>
<header>
<h1>plbench leaderboard</h1>
<label>Rows <input id="row-filter" type="search" placeholder="such as apl, splc"></label>
<label>Tables <input id="table-filter" type="search" placeholder="such as coco"></label>
<span id="shown" role="status"></span>
</header>
<main>
<p>Click a heading to sort by it, and a number for its records and the commands that reproduce them.</p>
{tables}
</main>
<dialog id="details" aria-labelledby="details-title">
<form method="dialog"><h2 id="details-title"></h2><button>Close</button></form>
<div id="cells"></div>
</dialog>
<script id="summaries" type="application/json">{summaries}</script>
<script id="records" type="text/plain">{records}</script>
<script>{script}</script>
</body>
</html>"""


def render_html(tables: Iterable[Table]) -> str:
    records: dict[str, Record] = {}
    body = "\n".join(_table(table, records) for table in tables)
    style, script = (Path(__file__).with_name(f"page.{kind}").read_text(encoding="utf-8") for kind in ("css", "js"))
    summaries = {cell: _summary(record) for cell, record in records.items()}
    # Records repeat one another, so they pack well.
    packed = gzip.compress(
        _as_json({cell: stored_form(record) for cell, record in records.items()}), compresslevel=1, mtime=0
    )
    return _PAGE.format(
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        tables=body,
        summaries=json.dumps(summaries).replace("<", "\\u003c"),
        records=base64.b64encode(packed).decode(),
    )


def _as_json(records: dict[str, dict[str, Any]]) -> bytes:
    try:
        return to_json(records)  # several times faster than the standard library on floats
    except PydanticSerializationError:  # a path that is not UTF-8
        return json.dumps(records).encode()


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _summary(record: Record) -> list[str]:
    setting = record.setting
    share = "" if setting.proportion is None else f" {setting.proportion:g}"
    title = f"{record.method.name} on {record.dataset.name}, {setting.name}{share}, seed {record.seed}"
    status = record.status + (f": {record.reason}" if record.reason else "")
    return [title, status, str(record.folder), command_for(record)]


def _table(table: Table, records: dict[str, Record]) -> str:
    head = "".join(
        f'<th scope="col" class="{kind}"><button>{escape(name)}</button></th>'
        for kind, names in (("name", table.headings), ("score", table.columns))
        for name in names
    )
    rows = [
        f'<tr data-section="{escape(row.section if table.section_corner else "")}">'
        + "".join(f'<th scope="row" class="name">{escape(name)}</th>' for name in table.names(row))
        + "".join(_entry(entry, records) for entry in row.entries)
        + "</tr>"
        for row in table.rows
    ]
    lines = [
        f"<section>\n<h2>{escape(table.title)}</h2>",
        f'<div class="scroll"><table>\n<thead><tr>{head}</tr></thead>\n<tbody>',
        *rows,
        f'</tbody></table></div>\n<p class="caption">{escape(" ".join(table.caption))}</p>\n</section>',
    ]
    return "\n".join(lines)


def _entry(entry: Entry, records: dict[str, Record]) -> str:
    number = {"bold": "<b>{}</b>", "underline": "<u>{}</u>"}.get(entry.emphasis or "", "{}").format(entry.number)
    text = " ".join(filter(None, (number, entry.remark and f'<span class="remark">{escape(entry.remark)}</span>')))
    if cells := {record.id: record for record in entry.records}:
        records |= cells
        text = f'<button data-cells="{escape(" ".join(cells))}">{text}</button>'
    quote = f"<small>paper {entry.quote}</small>" if entry.quote else ""
    value = entry.published_value if entry.published and not (entry.values or entry.text) else entry.value
    return f"<td>{text}{quote}</td>" if value is None else f'<td data-value="{value:.6f}">{text}{quote}</td>'
