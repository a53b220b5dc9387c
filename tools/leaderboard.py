#!/usr/bin/env python3
"""Print the tables of one or more result folders."""

import argparse
import gc
import re

_WRITERS = {"markdown": "markdown", "csv": "spreadsheet", "latex": "latex", "html": "page"}
_BY_SUFFIX = {".csv": "csv", ".tex": "latex", ".html": "html", ".htm": "html"}
# How each format starts.
_LEADERBOARD = re.compile(
    rb"### .*\n\n\| .*\n\|[-:|]+\n|table,section,row,weights,column,"
    rb"|\\documentclass\{article\}\n\\usepackage\[a4paper,margin=15mm\]"
    rb"|<!DOCTYPE html>(?s:.{,600})<title>plbench leaderboard<"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", default=["runs"], metavar="FOLDER", help="a grid's --out (default: runs)")
    parser.add_argument(
        "--format", type=str.lower, choices=_WRITERS, help="default: by the ending of --out, or markdown"
    )
    parser.add_argument("--out", metavar="PATH", help="write to this file and not to standard output")
    parser.add_argument(
        "--select",
        metavar="RULE",
        help="last (default), partial-validation, clean-validation or oracle",
    )
    parser.add_argument(
        "--threshold", default=0.5, help="for F1: a probability (default: 0.5), fitted or fitted-per-class"
    )
    parser.add_argument("--baseline", metavar="METHOD", help="add each method's difference from it, with an interval")
    parser.add_argument("--methods", help="only these, which are then the family that the intervals hold over")
    parser.add_argument("--interval", metavar="seeds|images|both", help="what the intervals cover (default: seeds)")
    parser.add_argument(
        "--show", default="", help="more tables: metrics, groups, classes, values, diagnostics, ranks, trials"
    )
    parser.add_argument("--suite", metavar="NAME", help="only the table and the cells of this suite")
    parser.add_argument("--plots", metavar="DIR", help="also draw plots there, as PNG and PDF")
    parser.add_argument("--wandb", metavar="[ENTITY/]PROJECT", help="also publish tables, plots and records to W&B")


def run(options: argparse.Namespace) -> int:
    # Records are millions of small objects with no cycles, which the collector would walk again and again.
    usual = gc.get_threshold()
    gc.set_threshold(500_000, *usual[1:])
    try:
        return _run(options)
    finally:
        gc.set_threshold(*usual)


def _run(options: argparse.Namespace) -> int:
    import importlib

    from plbench.base.console import count, say, show
    from plbench.base.errors import InputError
    from plbench.base.files import check_replaceable, output_file, user_path, writable_folder
    from plbench.leaderboards.merging import of_methods, read_folders
    from plbench.leaderboards.report import build_report, read_report_options
    from plbench.results.tracking import read_project
    from plbench.suites.description import as_list

    project = None if options.wandb is None else read_project(options.wandb)
    out = user_path(options.out) if options.out else None
    if out and out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / 'leaderboard.html'}.")
    if out:
        check_replaceable(out, "a leaderboard", lambda data: bool(_LEADERBOARD.match(data)))
    records, manifests = read_folders(options.folders, options.suite)
    # A suite that is asked for by name is shown as its last run asked.
    asked = max(manifests, key=lambda manifest: manifest.written) if options.suite else options
    select, baseline = options.select or asked.select or "last", options.baseline or asked.baseline
    view = read_report_options(
        select, options.threshold, baseline, filter(None, options.show.split(",")), options.interval
    )
    if options.methods is not None:
        records, manifests = (
            of_methods(records, [*as_list(options.methods, "--methods"), *filter(None, [baseline])]),
            [],
        )
    plots = options.plots and writable_folder(user_path(options.plots), "Name another folder in --plots.")
    tables = build_report(records, view, manifests)
    kind = options.format or _BY_SUFFIX.get(out.suffix.lower() if out else "", "markdown")
    text = getattr(importlib.import_module(f"plbench.leaderboards.{_WRITERS[kind]}"), f"render_{kind}")(tables)
    if out:
        writable_folder(out.parent, "Name another place in --out.")
        with output_file(out) as file:
            file.write(f"{text}\n".encode(errors="replace"))
    else:
        show(text)
    if plots:
        from plbench.leaderboards.plots import write_plots

        say(f"Drew {count(len(write_plots(records, view, plots)) // 2, 'plot')} in {plots}.")
    if project:
        from plbench.leaderboards.publishing import publish

        return int(not publish(tables, records, manifests, view, *project))
    return 0


if __name__ == "__main__":
    __import__("as_script").run_command("leaderboard")
