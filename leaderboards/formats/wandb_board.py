"""A leaderboard as one W&B run: its tables, its plots, and its records as an artifact."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plbench.base.hashing import digest
from plbench.results.comparability import copy_key
from plbench.results.records import write_record
from plbench.results.runs import SuiteRun, write_run
from plbench.results.schema import Result
from plbench.tracking.sending import Project, Upload, send

from ..tables.model import ReportOptions, Table, slug
from .plots import write_plots
from .spreadsheet import fields, render_csv

ARTIFACT = "plbench-records"
_FIELDS = ("value", "std", "interval_low", "interval_high", "quoted_from_paper", "minus_paper", "note", "verdict")


def publish(
    tables: Sequence[Table], records: Sequence[Result], runs: Sequence[SuiteRun], view: ReportOptions, project: Project
) -> bool:
    """The same tables of the same records are the same W&B run."""

    def fill(board: Any) -> None:
        import wandb

        with tempfile.TemporaryDirectory() as scratch:
            if not (board.resumed and board.summary.get("captions")):
                keyed = {f"tables/{at}-{slug(table.name)[:50]}": table for at, table in enumerate(tables, 1)}
                values = {key: wandb.Table(*_columns_and_rows(table)) for key, table in keyed.items()}
                captions = [
                    [key, t.name, t.lead, " ".join(t.warnings), " ".join(t.details)] for key, t in keyed.items()
                ]
                values["captions"] = wandb.Table(["key", "title", "caption", "warnings", "details"], captions)
                for name, plot in write_plots(records, view, Path(scratch), ["png"]).items():
                    caption = f"{plot.title}. {plot.caption}"
                    values[f"plots/{name}"] = wandb.Image(f"{scratch}/{name}.png", caption=caption)
                board.log(values, step=0, commit=True)
            artifact = wandb.Artifact(ARTIFACT, type="results")
            artifact.add_dir(str(write_folder(Path(scratch) / "records", records, runs)))
            board.log_artifact(artifact)

    content = digest(render_csv(tables), sorted(map(copy_key, records)))
    config = {"select": view.rule.name, "threshold": view.threshold, "baseline": view.baseline, "cells": len(records)}
    options = {"name": f"leaderboard {content[:8]}", "group": "leaderboards", "job_type": "leaderboard"}
    return send([Upload(f"leaderboard-{content}", {**options, "config": config}, fill)], *project)


def write_folder(folder: Path, records: Sequence[Result], runs: Sequence[SuiteRun]) -> Path:
    """A result folder that makes the same leaderboard. A cell with several roles has a record for each."""
    (folder / "cells").mkdir(parents=True)
    for record in records:
        cell = folder / "cells" / f"{digest(copy_key(record))[:8]}-{record.id}"
        cell.mkdir()
        write_record(cell, record)
    for run in runs:
        write_run(folder, run)
    return folder


def _columns_and_rows(table: Table) -> tuple[list[str], list[list[Any]]]:
    """A W&B column has one type, so each number's spread, quote and note get columns of their own."""
    columns = list(zip(table.headings, zip(*map(table.names, table.rows), strict=True), strict=False))
    for head, entries in table.by_column:
        lines = [fields(entry) | {"verdict": entry.verdict} for entry in entries]
        for field in (name for name in _FIELDS if name == "value" or any(line[name] is not None for line in lines)):
            name = " ".join(filter(None, [*head, field.replace("_", " ")])).removesuffix(" value")
            columns.append((name, tuple(line[field] for line in lines)))
    return [name for name, _ in columns], [list(row) for row in zip(*(values for _, values in columns), strict=True)]
