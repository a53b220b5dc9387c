"""Sending finished records to Weights & Biases. Only `--wandb` leads here."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..base.console import count, progress_bar, say, warn
from ..base.errors import InputError, describe
from ..base.hashing import digest
from ..results.reproduce import command_for
from ..results.schema import Description, Evaluation, Record
from ..results.selection import RULES, WEIGHTS

_INIT_SECONDS, _FINISH_SECONDS = 30, 120
Project = tuple[str | None, str]
"""The entity, if one is named, and the project."""


def read_project(text: str) -> Project:
    entity, slash, project = (part.strip() for part in str(text).rpartition("/"))
    if not 0 < len(project) <= 128 or set(entity + project) & set("/\\#?%:") or (slash and not entity):
        raise InputError(
            f"Bad --wandb '{text}'. Give PROJECT or ENTITY/PROJECT, in up to 128 characters and with none of \\ # ? % :"
        )
    return entity or None, project


@dataclass(frozen=True)
class Upload:
    """One W&B run. Its id follows from its content, so sending it again cannot make a second."""

    id: str
    options: Mapping[str, Any]
    """For `wandb.init`."""
    fill: Callable[[Any], None]
    failed: bool = False


def send(uploads: Sequence[Upload], entity: str | None, project: str) -> bool:
    """Whether all went as the user asked. What cannot be sent is saved for `wandb sync`."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        return Sender(entity, project).send(uploads)
    except Exception as error:  # whatever W&B raises, the results stand
        warn(f"Could not log to W&B ({describe(error)}). The results are on disk; run this command again to send them.")
        return False


class Sender:
    def __init__(self, entity: str | None, project: str) -> None:
        import wandb

        self.wandb, self.settings = wandb, wandb.setup().settings
        self.entity, self.project = entity or self.settings.entity, project
        self.online = self.settings.mode not in ("offline", "dryrun", "disabled")
        self.trouble = False
        self.receipts = Path(self.settings.wandb_dir) / "plbench"
        self.saved: list[Path] = []
        self.url = ""

    def send(self, uploads: Sequence[Upload]) -> bool:
        if self.settings.mode == "disabled":
            say("W&B is disabled (WANDB_MODE), so nothing was logged.")
            return True
        todo = [upload for upload in uploads if not self._receipt(upload, "sent").exists()]
        if todo and self.online:
            self._log_in()
        with progress_bar("W&B", len(todo)) as bar:
            for upload in todo:
                if self.online:
                    self._send_online(upload)
                if not self.online:
                    self._save_offline(upload)
                bar.update()
        sent = len(todo) - len(self.saved)
        if sent or len(todo) < len(uploads):
            say(f"W&B: {count(sent, 'run')} sent, {len(uploads) - len(todo)} sent before. {self.url}".strip())
        if self.saved:
            where = shlex.quote(str(self.saved[0].parent))
            say(f"W&B: {count(len(self.saved), 'run')} saved offline. To upload: wandb sync {where}/offline-run-*")
        return not self.trouble

    def _receipt(self, upload: Upload, kind: str) -> Path:
        return (
            self.receipts
            / f"{digest(self.settings.base_url, self.entity, self.project, upload.id, upload.failed)}.{kind}"
        )

    def _give_up(self, reason: str) -> None:
        self.online, self.trouble = False, True
        warn(f"{reason} The results are on disk, and their W&B runs are saved offline.")

    def _log_in(self) -> None:
        try:
            # Never a prompt: nobody may be watching by the time that a grid ends.
            if self.wandb.run is None and not self.wandb.login(prompt=False):
                self._give_up("W&B has no API key: run `wandb login`, or set WANDB_API_KEY.")
        except Exception as error:
            self._give_up(f"W&B cannot be reached, or refuses the key ({describe(error)}).")

    def _send_online(self, upload: Upload) -> None:
        try:
            self._run(upload, resume="allow")
        except Exception as error:
            self._give_up(f"W&B did not take the run {upload.id} ({describe(error)}).")
            if self.wandb.run is None:  # the client holds on to the id of a run that failed to start
                self.wandb.teardown()
        else:
            self._write_receipt(upload, "sent", "")

    def _save_offline(self, upload: Upload) -> None:
        receipt = self._receipt(upload, "saved")
        folder = self.receipts.parent / receipt.read_text() if receipt.exists() else None
        if folder is None or not folder.is_dir():
            folder = self._run(upload, mode="offline")
            self._write_receipt(upload, "saved", folder.name)
        self.saved.append(folder)

    def _write_receipt(self, upload: Upload, kind: str, text: str) -> None:
        self.receipts.mkdir(parents=True, exist_ok=True)
        self._receipt(upload, kind).write_text(text)

    def start(self, run_id: str, options: Mapping[str, Any], **how: Any) -> Any:
        settings = self.wandb.Settings(
            init_timeout=self.settings.init_timeout if "WANDB_INIT_TIMEOUT" in os.environ else _INIT_SECONDS,
            finish_timeout=self.settings.finish_timeout or _FINISH_SECONDS,
            finish_timeout_raises=True,
            silent=True,
            # These would describe the process that sends a record, and not the one that trained it.
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        options = {**options, **({"group": self.settings.run_group} if self.settings.run_group else {}), **how}
        return self.wandb.init(
            entity=self.entity, project=self.project, id=run_id, reinit="create_new", settings=settings, **options
        )

    def _run(self, upload: Upload, **how: Any) -> Path:
        run = self.start(upload.id, upload.options, **how)
        folder, exit_code = Path(run.dir).parent, 1
        try:
            self.url = self.url if run.offline else run.project_url or ""
            upload.fill(run)
            exit_code = int(upload.failed)
        finally:
            run.finish(exit_code)
        return folder


def log_cells(records: Sequence[Record], entity: str | None, project: str) -> bool:
    """A run for each cell, grouped by dataset, setting and proportion."""
    return send([_upload(record) for record in records], entity, project)


def _upload(record: Record) -> Upload:
    return Upload(record.id, run_options(record), partial(_fill, record), record.status == "failed")


def run_options(record: Description) -> dict[str, Any]:
    setting = record.setting
    share = "" if setting.proportion is None else f" {100 * setting.proportion:g}%"
    group, method = f"{record.dataset.name}, {setting.name}{share}", record.method.name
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


def _fill(record: Record, run: Any) -> None:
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
