"""Tables and plots as one HTML page that needs no other file and no network. `page.html` is its template."""

import base64
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from plbench.results.schema import Result
from plbench.results.titles import backbone_title, dataset_title, setting_title

from ..tables.model import ReportOptions, Table, header_rows
from . import entry_details
from .drawing import without_folders
from .overview import overviews
from .plot_files import as_bytes
from .plots import draw_plots

_FOLDER = Path(__file__).parent
_MOST_PLOTS = 40
_PAGE_CHARACTERS = 165
"""About how many fill a table on a screen of 1,280 pixels."""
_TEMPLATES = Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    finalize=lambda value: without_folders(value) if isinstance(value, str) and type(value) is not Markup else value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_html(tables: Sequence[Table], records: Sequence[Result], view: ReportOptions) -> str:
    plots = draw_plots(records, view)
    parts: dict[str, int] = {}  # of the dialogs, numbered, since the entries of a row share many
    return _TEMPLATES.get_template("page.html").render(
        overviews=overviews(records, tables, view),
        tables=tables,
        plots=[(plot, _base64(as_bytes(plot, "svg"))) for plot in itertools.islice(plots, _MOST_PLOTS)],
        has_more_plots=any(plots),
        style=(_FOLDER / "page.css").read_text(encoding="utf-8"),
        script=(_FOLDER / "page.js").read_text(encoding="utf-8"),
        parts=parts,
        part=lambda text: parts.setdefault(text, len(parts)),
        sha256=lambda text: _base64(hashlib.sha256(text.encode()).digest()),
        details=entry_details,
        column_parts=_column_parts,
        keywords=_keywords,
        header_rows=header_rows,
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _keywords(titles: Iterable[str], records: Iterable[Result]) -> str:
    """What the filter of tables searches: names as people read them, and as flags take them."""
    words = list(titles)
    for record in {(r.dataset.name, r.setting.name, r.backbone.name): r for r in records}.values():
        dataset, setting, backbone = record.dataset, record.setting.name, record.backbone.name
        words += [dataset.name, dataset_title(dataset), setting, setting_title(setting)]
        words += [backbone, backbone_title(backbone)]
    return "; ".join(dict.fromkeys(words))


def _column_parts(table: Table) -> list[slice]:
    """A table that is too wide for the screen goes on below, if possible where a group of columns ends."""
    names = max((len("".join(table.names(row))) for row in table.rows), default=0)
    # Long remarks and headings wrap, so only their longest unbroken piece counts.
    pieces = [word for head in table.heads for word in head[-1].split()]
    for entry in table.entries:
        pieces += [f"{entry.number} {entry.remark}"[:20], entry.quote and f"paper {entry.quote}"]
    room = max(1, (_PAGE_CHARACTERS - min(names, 50) - 6) // (max(map(len, pieces), default=0) + 3))
    starts, start = [0], 0
    for _, group in itertools.groupby(table.heads, lambda head: head[0] if len(head) > 1 else ""):
        size = len(list(group))
        if start + size - starts[-1] > room:
            starts += range(start, start + size, math.ceil(size / math.ceil(size / room)))
        start += size
    return list(itertools.starmap(slice, itertools.pairwise([*dict.fromkeys(starts), start])))
