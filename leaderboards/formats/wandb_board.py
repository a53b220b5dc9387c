"""A leaderboard as one W&B run: its tables, its plots, and its records as an artifact."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from plbench.base.hashing import digest
from plbench.results.records import write_record
from plbench.results.runs import SuiteRun, write_run
from plbench.results.schema import Result
from plbench.tracking.sending import Upload, send

from ..tables.model import Entry, ReportOptions, Table, slug
from .plot_files import write_plots
from .spreadsheet import render_csv

ARTIFACT = "plbench-records"


def publish(
    tables: Sequence[Table],
    records: Sequence[Result],
    manifests: Sequence[SuiteRun],
    view: ReportOptions,
    entity: str | None,
    project: str,
) -> bool:
    """The same tables of the same records are the same run."""
    content = digest(render_csv(tables), sorted(record.id for record in records))
    config = {"select": view.rule.name, "threshold": view.threshold, "baseline": view.baseline, "cells": len(records)}
    options = {
        "name": f"leaderboard {content[:8]}",
        "group": "leaderboards",
        "job_type": "leaderboard",
        "config": config,
    }
    return send(
        [Upload(f"leaderboard-{content}", options, partial(_fill, tables, records, manifests, view))], entity, project
    )


def _fill(
    tables: Sequence[Table], records: Sequence[Result], manifests: Sequence[SuiteRun], view: ReportOptions, run: Any
) -> None:
    import wandb

    with tempfile.TemporaryDirectory() as scratch:
        if not (run.resumed and run.summary.get("captions")):
            keys = [f"tables/{place}-{slug(table.name)[:50]}" for place, table in enumerate(tables, 1)]
            values = {key: wandb.Table(*_columns_and_rows(table)) for key, table in zip(keys, tables, strict=True)}
            captions = [
                [key, table.name, table.lead, " ".join(table.warnings), " ".join(table.details)]
                for key, table in zip(keys, tables, strict=True)
            ]
            values["captions"] = wandb.Table(["key", "title", "caption", "warnings", "details"], captions)
            plots = write_plots(records, view, Path(scratch), ["png"])
            for name, plot in plots.items():
                values[f"plots/{name}"] = wandb.Image(f"{scratch}/{name}.png", caption=f"{plot.title}. {plot.caption}")
            run.log(values, step=0, commit=True)
        # Laid out as a result folder, so that a download of it makes a leaderboard.
        folder = Path(scratch) / "records"
        (folder / "cells").mkdir(parents=True)
        for record in records:
            cell = folder / "cells" / record.folder.name
            cell.mkdir(exist_ok=True)
            write_record(cell, record)
        for manifest in manifests:
            write_run(folder, manifest)
        artifact = wandb.Artifact(ARTIFACT, type="results")
        artifact.add_dir(str(folder))
        run.log_artifact(artifact)


def _columns_and_rows(table: Table) -> tuple[list[str], list[list[Any]]]:
    """A W&B column has one type, so each number's spread, quote and note get columns of their own."""
    columns: list[tuple[str, list[Any]]] = [
        (name, [table.names(row)[place] for row in table.rows]) for place, name in enumerate(table.headings)
    ]
    for place, head in enumerate(table.heads):
        name = " ".join(filter(None, head))
        parts = [_parts(row.entries[place]) for row in table.rows]
        for suffix in _parts(Entry()):
            values = [part[suffix] for part in parts]
            if not suffix or any(value is not None for value in values):
                columns.append((name + suffix, values))
    return [name for name, _ in columns], [list(row) for row in zip(*(values for _, values in columns), strict=True)]


def _parts(entry: Entry) -> dict[str, Any]:
    return {
        "": entry.value,
        " std": entry.spread,
        " margin": entry.difference.margin if entry.difference else None,
        " quoted from paper": entry.published_value,
        " minus paper": entry.from_published,
        " note": entry.text or None,
        " verdict": entry.verdict,
    }
