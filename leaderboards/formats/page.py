"""Tables as one HTML page that needs no other file and no network."""

import base64
import gzip
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from plbench.results.records import stored_form
from plbench.results.reproduce import command_for
from plbench.results.schema import Result

from ..tables.model import VERDICT_MARKS, Entry, ReportOptions, Row, Table, header_rows
from .overview import overview
from .plot_files import as_bytes
from .plots import draw_plots

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src '{style_hash}'; \
script-src '{script_hash}'">
<title>plbench leaderboard</title>
<link rel="icon" href="data:,">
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
{tables}
{plots}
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


_MOST_PLOTS = 40
_HOW_TO_USE = "Click a heading to sort by it, and a number for its records and the commands that reproduce them."


def render_html(tables: Iterable[Table], results: Sequence[Result], view: ReportOptions) -> str:
    records: dict[str, Result] = {}
    sections = [_table(table, records) for table in tables]
    if results:
        table, verdicts = overview(results, view)
        sections.insert(0, _table(table, records, verdicts))
    body = "\n".join(sections)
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
        plots=_plots(results, view),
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


def _summary(record: Result) -> list[str]:
    setting = record.setting
    share = "" if setting.proportion is None else f" {setting.proportion:g}"
    title = f"{record.method.name} on {record.dataset.name}, {setting.name}{share}, seed {record.seed}"
    status = record.status + (f": {record.reason}" if record.reason else "")
    return [title, status, str(record.folder), command_for(record)]


def _plots(records: Sequence[Result], view: ReportOptions) -> str:
    plots, figures = draw_plots(records, view), []
    for plot in itertools.islice(plots, _MOST_PLOTS):
        title, picture = escape(plot.title), base64.b64encode(as_bytes(plot, "svg")).decode()
        figures.append(
            f'<figure><img alt="{title}" src="data:image/svg+xml;base64,{picture}">'
            f"<figcaption><b>{title}.</b> {escape(plot.caption)}</figcaption></figure>"
        )
    more = f"<p>These are the first {_MOST_PLOTS}. --plots draws them all.</p>" if next(plots, None) else ""
    return f'<h2 id="plots">Plots</h2>{more}<div class="plots">{"".join(figures)}</div>' if figures else ""


def _table(table: Table, records: dict[str, Result], verdicts: Sequence[tuple[str, str]] | None = None) -> str:
    """With `verdicts` it is the overview."""
    rows = [
        f'<tr data-section="{escape(row.section if table.section_corner else "")}" data-label="{escape(row.label)}">'
        + _names(table, row)
        + "".join(_entry(entry, records, row.is_quoted, verdicts is not None) for entry in row.entries)
        + "</tr>"
        for row in table.rows
    ]
    findings = [f"<b>{escape(place)}:</b> {escape(verdict)}" for place, verdict in verdicts or ()]
    lines = [
        f'<section data-title="{escape(table.title)}">\n<h2>{escape(table.name)}</h2>',
        _list(findings, "verdicts"),
        f'<div class="scroll" tabindex="0"><table>\n<thead>{_head(table)}</thead>\n<tbody>',
        *rows,
        f'</tbody></table></div>\n<p class="caption">{escape(table.lead)} {_HOW_TO_USE if findings else ""}</p>',
        _list(list(map(escape, table.warnings)), "caption warnings"),
    ]
    if table.details:
        details = escape(" ".join(table.details))
        lines.append(f'<details class="caption"><summary>Details</summary>{details}</details>')
    return "\n".join([*filter(None, lines), "</section>"])


def _list(items: Sequence[str], kind: str) -> str:
    return f'<ul class="{kind}">{"".join(f"<li>{item}</li>" for item in items)}</ul>' if items else ""


def _head(table: Table) -> str:
    *groups, names = header_rows(table.heads)
    rows = [
        '<th class="name"></th>' * len(table.headings)
        + "".join(
            f'<th scope="colgroup" colspan="{span}" class="{"group" if name else ""}">{escape(name)}</th>'
            for name, span in level
        )
        for level in groups
    ]
    in_full = [*table.headings, *(" ".join(filter(None, head)) for head in table.heads)]
    own = [*(("name", name) for name in table.headings), *(("score", name) for name, _ in names)]
    rows.append(
        "".join(
            f'<th scope="col" class="{kind}" title="{escape(whole)}"><button>{escape(name)}</button></th>'
            for (kind, name), whole in zip(own, in_full, strict=True)
        )
    )
    return "".join(f"<tr>{row}</tr>" for row in rows)


def _names(table: Table, row: Row) -> str:
    *section, name = map(escape, table.names(row))
    if (url := row.shown.url).startswith(("https://", "http://")):
        name = f'<a href="{escape(url)}" rel="noreferrer">{name}</a>'
    return "".join(f'<th scope="row" class="name">{text}</th>' for text in (*section, name))


def _entry(entry: Entry, records: dict[str, Result], is_quoted: bool, with_rank: bool) -> str:
    if is_quoted:
        return f'<td data-value="{entry.published_value}">{entry.quote}</td>' if entry.published else "<td></td>"
    number = {"bold": "<b>{}</b>", "underline": "<u>{}</u>"}.get(entry.emphasis or "", "{}").format(entry.number)
    text = " ".join(filter(None, (number, entry.remark and f'<span class="remark">{escape(entry.remark)}</span>')))
    attributes = "" if entry.value is None else f' data-value="{entry.value:.6f}"'
    if with_rank and entry.rank:
        verdict = entry.verdict or ("best" if entry.rank == 1 else "")
        text = f'<span class="rank">{entry.rank}</span> {number}'
        attributes += f' class="{verdict}" title="{verdict}"'
        text += f' <span class="mark">{VERDICT_MARKS.get(verdict, "")}</span>'
    if cells := {record.id: record for record in entry.records}:
        records |= cells
        text = f'<button data-cells="{escape(" ".join(cells))}">{text}</button>'
    quote = f"<small>paper {entry.quote}</small>" if entry.quote else ""
    return f"<td{attributes}>{text}{quote}</td>"
