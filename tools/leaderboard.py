#!/usr/bin/env python3
"""Print the tables of one or more result folders."""

import argparse
import gc
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plbench.leaderboards.tables.model import ReportOptions, Table
    from plbench.results.runs import SuiteRun
    from plbench.results.schema import Result

_FORMATS = ("markdown", "csv", "latex", "html")
_BY_SUFFIX = {".csv": "csv", ".tex": "latex", ".html": "html", ".htm": "html"}
# How each format starts.
_LEADERBOARD = re.compile(
    rb"### .*\n\n\| .*\n\|[-:|]+\n|table,section,row,weights,column,"
    rb"|\\documentclass\{article\}\n\\usepackage\[a4paper,margin=15mm\]|% Written by plbench\. It needs"
    rb"|<!DOCTYPE html>(?s:.{,600})<title>plbench leaderboard<"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from .arguments import add_folders
    from .compare import add_comparison_arguments

    add_folders(parser)
    chosen = parser.add_argument_group("what to show (lists are separated by commas)")
    add_comparison_arguments(chosen)
    chosen.add_argument("--metrics", help="the metrics to show, such as mAP,CF1,OF1-top3; the first one sorts the rows")
    chosen.add_argument(
        "--weights",
        metavar="raw|ema|both",
        help="show the raw weights, their EMA or both (default: a suite's own choice, both in CSV, or else raw)",
    )
    chosen.add_argument("--digits", default="2", metavar="N", help="decimal places (default: 2)")
    chosen.add_argument("--suite", metavar="NAME", help="show only the table and the cells of this suite")
    chosen.add_argument(
        "--threshold",
        default=0.5,
        help="the threshold for precision, recall and F1: a probability (default: 0.5), fitted or fitted-per-class",
    )
    chosen.add_argument(
        "--baseline", metavar="METHOD", help="add each method's difference from this method, with a confidence interval"
    )
    chosen.add_argument(
        "--show", default="", help="add tables: any of metrics, groups, classes, values, diagnostics, ranks and trials"
    )
    output = parser.add_argument_group("output")
    output.add_argument(
        "--format",
        type=str.lower,
        choices=_FORMATS,
        help="the output format (default: from the extension of --out, or else markdown)",
    )
    output.add_argument("--out", metavar="PATH", help="write to this file instead of standard output")
    output.add_argument(
        "--fragment", action="store_true", help="write LaTeX for a paper to \\input, instead of a whole document"
    )
    output.add_argument("--cite", action="store_true", help="with --fragment, \\cite each method's paper")
    output.add_argument(
        "--bibtex", metavar="FILE.bib", help="add the papers of the built-in methods shown to this BibTeX file"
    )
    output.add_argument("--plots", metavar="DIR", help="also draw plots in this folder, as PNG and PDF")
    output.add_argument("--wandb", metavar="[ENTITY/]PROJECT", help="also publish tables, plots and records to W&B")


def run(options: argparse.Namespace) -> int:
    # Records are millions of small objects with no cycles, which the collector would walk again and again.
    usual = gc.get_threshold()
    gc.set_threshold(500_000, *usual[1:])
    try:
        return _run(options)
    finally:
        gc.set_threshold(*usual)


def _run(options: argparse.Namespace) -> int:
    from dataclasses import replace

    from plbench.base.console import count, say, show
    from plbench.base.files import user_path, writable_folder
    from plbench.leaderboards.formats.bibtex import add_entries, check_bibtex
    from plbench.leaderboards.report import build_report
    from plbench.tracking.cells import read_project

    project = None if options.wandb is None else read_project(options.wandb)
    out = _output(options.out, "--out", "a leaderboard", _LEADERBOARD)
    bibtex = options.bibtex and check_bibtex(user_path(options.bibtex))
    kind = _format(options, out)
    records, manifests, view = _chosen(options)
    plots = options.plots and writable_folder(user_path(options.plots), "Name another folder in --plots.")
    tables = build_report(records, replace(view, for_programs=kind == "csv"), manifests)
    text = _rendered(kind, tables, records, view, options)
    if out:
        _write(out, text, "--out")
    else:
        show(text)
    if bibtex:
        add_entries(bibtex, tables)
    if plots:
        from plbench.leaderboards.formats.plot_files import write_plots

        say(f"Drew {count(len(write_plots(records, view, plots)), 'plot')} in {plots}.")
    if project:
        from plbench.leaderboards.formats.wandb_board import publish

        tables = build_report(records, view, manifests) if kind == "csv" else tables
        return int(not publish(tables, records, manifests, view, *project))
    return 0


def _output(name: str | None, flag: str, kind: str, start: re.Pattern[bytes]) -> Path | None:
    from plbench.base.errors import InputError
    from plbench.base.files import check_replaceable, user_path

    if not name:
        return None
    if (path := user_path(name)).is_dir():
        raise InputError(f"{flag} {path} is a folder. Name a file in it.")
    check_replaceable(path, kind, lambda data: bool(start.match(data)), flag)
    return path


def _write(path: Path, text: str, flag: str) -> None:
    from plbench.base.files import output_file, writable_folder

    writable_folder(path.parent, f"Name another place in {flag}.")
    with output_file(path) as file:
        file.write(f"{text}\n".encode(errors="replace"))


def _format(options: argparse.Namespace, out: Path | None) -> str:
    from plbench.base.errors import InputError

    kind = options.format or _BY_SUFFIX.get(out.suffix.lower() if out else "")
    if options.fragment and kind not in (None, "latex"):
        raise InputError(f"--fragment writes LaTeX, not {kind}. Drop --format, and end --out in .tex.")
    if options.cite and not options.fragment:
        raise InputError("--cite is for a table inside a paper, which has the bibliography. Add --fragment.")
    return kind or ("latex" if options.fragment else "markdown")


def _chosen(options: argparse.Namespace) -> tuple[list["Result"], list["SuiteRun"], "ReportOptions"]:
    from dataclasses import replace

    from plbench.base.arguments import read_names
    from plbench.leaderboards.merging import read_folders
    from plbench.leaderboards.narrowing import narrow
    from plbench.leaderboards.report import read_report_options
    from plbench.plugins.registry import load_plugins
    from plbench.results.user_metrics import USER_METRICS, find_metric

    records, manifests = read_folders(options.folders, options.suite)
    # A suite that is asked for by name is shown as its last run asked.
    asked = max(manifests, key=lambda manifest: manifest.written) if options.suite else options
    select, baseline = options.select or asked.select or "last", options.baseline or asked.baseline
    shown = filter(None, options.show.split(","))
    view = read_report_options(
        select, options.threshold, baseline, shown, options.interval, options.weights, options.digits
    )
    records, manifests, view = narrow(records, manifests, view, options.methods, options.seeds)
    registered = list(USER_METRICS.all()) if load_plugins(options.plugins) else []
    names = (
        (registered and ["mAP", *registered]) if options.metrics is None else read_names(options.metrics, "--metrics")
    )
    return records, manifests, replace(view, metrics=tuple(dict.fromkeys(find_metric(name, records) for name in names)))


def _rendered(
    kind: str, tables: list["Table"], records: list["Result"], view: "ReportOptions", options: argparse.Namespace
) -> str:
    from plbench.leaderboards.formats import latex, markdown, spreadsheet

    if kind == "html":
        from plbench.leaderboards.formats.page import render_html  # it draws plots, and matplotlib is slow to import

        return render_html(tables, records, view)
    if kind == "latex":
        return latex.render_latex(tables, options.fragment, options.cite)
    return spreadsheet.render_csv(tables) if kind == "csv" else markdown.render_markdown(tables)


if __name__ == "__main__":
    __import__("as_script").run_command("leaderboard")
