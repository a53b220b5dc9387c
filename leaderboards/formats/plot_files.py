"""Plots as files. Their titles and captions go into `plots.md` beside them, and not into the pictures."""

import io
from collections.abc import Sequence
from pathlib import Path

from plbench.base.files import check_replaceable, is_plot, output_file
from plbench.base.hashing import digest
from plbench.base.markup import escape
from plbench.results.schema import Result

from ..tables.model import ReportOptions, slug
from .drawing import styled
from .plots import KINDS, Plot, draw_plots

_INDEX_START = "<!-- Written by plbench: the captions of the plots beside it. -->"
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def as_bytes(plot: Plot, kind: str) -> bytes:
    content = io.BytesIO()
    with styled():
        plot.figure.savefig(content, format=kind, dpi=250, metadata=_UNDATED.get(kind))
    return content.getvalue()


def write_plots(
    records: Sequence[Result],
    view: ReportOptions,
    folder: Path,
    kinds: Sequence[str] = ("png", "pdf"),
    only: Sequence[str] = KINDS,
) -> dict[str, Plot]:
    """Every plot that the records allow, as a file of each kind. Gives them by their files' stems."""
    index, plots = folder / "plots.md", {}
    check_replaceable(index, "plots' captions", lambda data: data.startswith(_INDEX_START.encode()), "--plots")
    for plot in draw_plots(records, view, only):
        name = slug(plot.title)[:120]
        name += f"-{digest(plot.title)[:6]}" if name in plots else ""
        for kind in kinds:
            check_replaceable(path := folder / f"{name}.{kind}", "a plot", is_plot, "--plots")
            with output_file(path) as file:
                file.write(as_bytes(plot, kind))
        plot.figure.clear()
        plots[name] = plot
    parts = [f"![]({name}.png)\n\n**{escape(plot.title)}.** {escape(plot.caption)}" for name, plot in plots.items()]
    with output_file(index) as file:
        file.write("\n\n".join([_INDEX_START, *parts]).encode(errors="replace") + b"\n")
    return plots
