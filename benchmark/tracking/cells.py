"""What a cell logs to Weights & Biases. Only `--wandb` leads here."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..base.errors import InputError
from ..results.reproduce import command_for
from ..results.schema import Description, Evaluation, Result
from ..results.selection import RULES, WEIGHTS
from .sending import Project, Upload, send


def read_project(text: str) -> Project:
    entity, slash, project = (part.strip() for part in str(text).rpartition("/"))
    if not 0 < len(project) <= 128 or set(entity + project) & set("/\\#?%:") or (slash and not entity):
        raise InputError(
            f"Bad --wandb '{text}'. Give PROJECT or ENTITY/PROJECT, in up to 128 characters and with none of \\ # ? % :"
        )
    return entity or None, project


def log_cells(records: Sequence[Result], entity: str | None, project: str) -> bool:
    """A run for each cell, grouped by dataset, setting and proportion. A cell with several roles trained once."""
    cells = {record.id: record for record in sorted(records, key=lambda record: not record.variant)}.values()
    uploads = [Upload(cell.id, run_options(cell), partial(_fill, cell), cell.status == "failed") for cell in cells]
    return send(uploads, entity, project)


def run_options(record: Description) -> dict[str, Any]:
    setting = record.setting
    share = "" if setting.proportion is None else f" {100 * setting.proportion:g}%"
    group, method = f"{record.dataset.name}, {setting.name}{share}", record.method.name
    if record.variant:  # or else W&B would average it into its method
        method += f" ({record.variant.label})"
    config = record.model_dump(include={"dataset", "setting", "mask", "method", "recipe", "backbone", "seed"})
    return {
        "name": f"{method} on {group}, seed {record.seed}",
        "group": group[:128],
        "job_type": method[:64],
        "config": {**config, "tuned": sorted(record.tuned), "cell": record.id, "command": command_for(record)},
    }


def curve_points(epochs: Sequence[Mapping[str, Any]], evaluations: Sequence[Evaluation]) -> dict[int, dict[str, Any]]:
    """What is logged at each epoch."""
    points = {}
    for item in epochs:
        points[item["epoch"]] = {f"train/{name}": item[name] for name in item if name not in ("epoch", "scalars")}
        points[item["epoch"]] |= {f"method/{name}": value for name, value in item.get("scalars", {}).items()}
    for evaluation in evaluations:
        points.setdefault(evaluation.epoch, {}).update(_scores(evaluation))
    return {epoch: {"epoch": epoch, **values} for epoch, values in sorted(points.items())}


def _fill(record: Result, run: Any) -> None:
    # A resumed run drops the steps that it holds already. So a failed cell adds none, and its next attempt can.
    for epoch, values in curve_points(record.epochs, record.evaluations).items() if record.status == "done" else ():
        run.log(values, step=epoch, commit=True)
    for weights in WEIGHTS:
        if last := RULES["last"].epoch(record.evaluations, weights):
            run.summary.update(_scores(last))
    run.summary.update({"status": record.status, "reason": record.reason, **dict(record.cost or {})})


def _scores(evaluation: Evaluation) -> dict[str, float]:
    suffix = "_ema" if evaluation.weights == "ema" else ""
    return {
        f"{split}{suffix}/{name}": value
        for split, metrics in (("test", evaluation.test), ("validation", evaluation.validation))
        for name, value in metrics.items()
        if value is not None
    }
