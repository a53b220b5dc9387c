"""Print the tables of one or more result folders."""

import argparse
import re
from dataclasses import replace
from typing import Any

from plbench.base.console import count, say, show
from plbench.base.errors import InputError
from plbench.base.files import check_replaceable, output_file, user_path, writable_folder

from .arguments import add_folders, flag
from .compare import add_comparison_arguments

_FORMATS = ("markdown", "csv", "latex", "html")
_BY_SUFFIX = {".csv": "csv", ".tex": "latex", ".html": "html", ".htm": "html"}
# How each format starts.
_LEADERBOARD = re.compile(
    rb"### .*\n\n\| .*\n\|[-:|]+\n|table,section,row,weights,column,"
    rb"|\\documentclass\{article\}\n\\usepackage\[a4paper,margin=15mm\]|% Written by plbench\. It needs"
    rb"|<!DOCTYPE html>(?s:.{,600})<title>plbench leaderboard<"
)
_BIBTEX = re.compile(rb"% Written by plbench: the papers of")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    chosen = parser.add_argument_group("what to show (lists are separated by commas)")
    add_comparison_arguments(chosen)
    flag(chosen, "--metrics METRICS", "the metrics to show, such as mAP,CF1,OF1-top3; the first one sorts the rows")
    usual = "default: a suite's own choice, both in CSV, or else raw"
    flag(chosen, "--weights raw|ema|both", f"show the raw weights, their EMA or both ({usual})")
    flag(chosen, "--digits N", "decimal places", default="2")
    flag(chosen, "--suite NAME", "show only the table and the cells of this suite")
    thresholds = "a probability, fitted or fitted-per-class"
    flag(chosen, "--threshold THRESHOLD", f"the threshold for precision, recall and F1: {thresholds}", default=0.5)
    flag(chosen, "--baseline METHOD", "add each method's difference from this method, with a confidence interval")
    flag(chosen, "--show SHOW", "add tables: any of metrics, groups, classes, values, diagnostics, ranks and trials")
    flag(chosen, "--tables KINDS", "show only these kinds of table: any of main, ablation and sensitivity")
    output = parser.add_argument_group("output")
    meaning = "the output format (default: from the extension of --out, or else markdown)"
    output.add_argument("--format", type=str.lower, choices=_FORMATS, help=meaning)
    flag(output, "--out PATH", "write to this file instead of standard output")
    flag(output, "--fragment", "write LaTeX for a paper to \\input, instead of a whole document")
    flag(output, "--cite", "with --fragment, \\cite each method's paper")
    flag(output, "--bibtex FILE.bib", "add the papers of the built-in methods shown to this BibTeX file")
    flag(output, "--plots DIR", "also draw plots in this folder, as PNG and PDF")
    flag(output, "--wandb [ENTITY/]PROJECT", "also publish tables, plots and records to W&B")


def run(options: argparse.Namespace) -> int:
    from plbench.leaderboards.formats import latex, markdown, spreadsheet
    from plbench.leaderboards.formats.bibtex import add_entries
    from plbench.leaderboards.report import build_report, read_table_kinds
    from plbench.tracking.cells import read_project

    project = None if options.wandb is None else read_project(options.wandb)
    out, kind = options.out and user_path(options.out), _format(options)
    bibtex = options.bibtex and user_path(options.bibtex)
    if out:
        check_replaceable(out, "a leaderboard", _LEADERBOARD.match)
    if bibtex:
        check_replaceable(bibtex, "plbench's BibTeX", _BIBTEX.search, "--bibtex")
    results, suite_runs, view = _chosen(options)
    kinds = read_table_kinds(options.tables)
    tables = build_report(results, replace(view, for_programs=kind == "csv"), suite_runs)
    if not (tables := [table for table in tables if table.kind in kinds]) and options.tables:
        raise InputError(f"There is no {' or '.join(kinds)} table here. Run a grid with --ablate or --sensitivity.")
    figures = []
    if options.plots:
        from plbench.leaderboards.formats.plots import write_plots

        plots, has_curves = user_path(options.plots), any(table.kind == "sensitivity" for table in tables)
        folder = latex.plots_folder(plots, out) if options.fragment and has_curves else None
        drawn = write_plots(results, view, writable_folder(plots, "Name another folder in --plots."))
        say(f"Drew {count(len(drawn), 'plot')} in {plots}.")
        curves = {name: plot for name, plot in drawn.items() if plot.paper_caption and folder}
        figures = [latex.Figure(f"{folder}/{name}", plot.title, plot.paper_caption) for name, plot in curves.items()]
    if kind == "html":
        from plbench.leaderboards.formats.page import render_html  # it draws plots, and matplotlib is slow to import

        text = render_html(tables, results, view)
    elif kind == "latex":
        text = latex.render_latex(tables, options.fragment, options.cite, figures)
    else:
        text = spreadsheet.render_csv(tables) if kind == "csv" else markdown.render_markdown(tables)
    if out:
        with output_file(out) as file:
            file.write(f"{text}\n".encode(errors="replace"))
    else:
        show(text)
    if bibtex:
        add_entries(bibtex, tables)
    if project:
        from plbench.leaderboards.formats.wandb_board import publish

        tables = build_report(results, view, suite_runs) if kind == "csv" else tables
        return int(not publish(tables, results, suite_runs, view, project))
    return 0


def _format(options: argparse.Namespace) -> str:
    kind = options.format or _BY_SUFFIX.get(user_path(options.out or "").suffix.lower())
    if options.fragment and kind not in (None, "latex"):
        raise InputError(f"--fragment writes LaTeX, not {kind}. Drop --format, and end --out in .tex.")
    if options.cite and not options.fragment:
        raise InputError("--cite is for a table inside a paper, which has the bibliography. Add --fragment.")
    return kind or ("latex" if options.fragment else "markdown")


def _chosen(options: argparse.Namespace) -> tuple[Any, ...]:
    """The results, the runs of suites among them, and how to show them."""
    from plbench.base.arguments import read_names
    from plbench.leaderboards.merging import narrow, read_folders
    from plbench.leaderboards.report import read_report_options
    from plbench.plugins.registry import load_plugins
    from plbench.results.user_metrics import USER_METRICS, find_metric

    results, suite_runs = read_folders(options.folders, options.suite, with_variants=True)
    # A suite that is asked for by name is shown as its last run asked.
    asked = max(suite_runs, key=lambda suite_run: suite_run.written) if options.suite else options
    select, baseline = options.select or asked.select or "last", options.baseline or asked.baseline
    shown = filter(None, (options.show or "").split(","))
    view = read_report_options(
        select,
        options.threshold,
        baseline,
        shown,
        options.interval,
        options.weights,
        options.digits,
        options.known_only,
    )
    results, suite_runs, view = narrow(results, suite_runs, view, options.methods, options.seeds)
    names = ["mAP", *USER_METRICS.all()] if load_plugins(options.plugins) and USER_METRICS.all() else []
    names = names if options.metrics is None else read_names(options.metrics, "--metrics")
    metrics = dict.fromkeys(find_metric(name, results) for name in names)
    return results, suite_runs, replace(view, metrics=tuple(metrics))
