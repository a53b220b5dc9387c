"""Sending runs to Weights & Biases, each once. What the service does not take is saved for `wandb sync`."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.console import count, progress_bar, say, warn
from ..base.errors import describe
from ..base.hashing import digest

_INIT_SECONDS, _FINISH_SECONDS = 30, 120


@dataclass(frozen=True)
class Upload:
    """One W&B run. Its id follows from its content, so sending it again cannot make a second."""

    id: str
    options: Mapping[str, Any]
    """For `wandb.init`."""
    fill: Callable[[Any], None]
    failed: bool = False


def send(uploads: Sequence[Upload], entity: str | None, project: str) -> bool:
    """Whether all went as the user asked."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        return Sender(entity, project).send(uploads)
    except Exception as error:  # whatever W&B raises, the results stand
        warn(f"Could not log to W&B ({describe(error)}). The results are on disk; run this command again to send them.")
        return False


def was_deleted(error: Exception) -> bool:
    """W&B refuses a deleted run's id for good. Its client raises the same class of error as for an outage."""
    return "previously created and deleted" in str(error)


class Sender:
    """A receipt in `wandb/plbench` says that a run was `sent`, `saved` offline, or `deleted` by its owner."""

    def __init__(self, entity: str | None, project: str) -> None:
        import wandb

        self.wandb, self.settings = wandb, wandb.setup().settings
        self.entity, self.project = entity or self.settings.entity, project
        self.online = self.settings.mode not in ("offline", "dryrun", "disabled")
        self.has_given_up = False
        self.folder = Path(self.settings.wandb_dir)
        self.url = ""

    def send(self, uploads: Sequence[Upload]) -> bool:
        if self.settings.mode == "disabled":
            say("W&B is disabled (WANDB_MODE), so nothing was logged.")
            return True
        sent_before = self._count(uploads, "sent")
        todo = [upload for upload in uploads if not self._count([upload], "sent") + self._count([upload], "deleted")]
        if todo and self.online:
            self._log_in()
        saved = 0
        with progress_bar("W&B", len(todo)) as bar:
            for upload in todo:
                if self.online:
                    self._send_online(upload)
                if not self.online:
                    self._save_offline(upload)
                    saved += 1
                bar.update()
        if (sent := self._count(todo, "sent")) or sent_before:
            say(f"W&B: {count(sent, 'run')} sent, {sent_before} sent before. {self.url}".strip())
        if saved:
            where = shlex.quote(str(self.folder))
            say(f"W&B: {count(saved, 'run')} saved offline. To upload: wandb sync {where}/offline-run-*")
        if deleted := self._count(uploads, "deleted"):
            warn(f"W&B: {count(deleted, 'run')} left out, which you deleted there. Only another project can take them.")
        return not (self.has_given_up or deleted)

    def _receipt(self, upload: Upload, kind: str) -> Path:
        name = digest(self.settings.base_url, self.entity, self.project, upload.id, upload.failed)
        return self.folder / "plbench" / f"{name}.{kind}"

    def _count(self, uploads: Sequence[Upload], kind: str) -> int:
        return sum(self._receipt(upload, kind).exists() for upload in uploads)

    def _write_receipt(self, upload: Upload, kind: str, text: str = "") -> None:
        receipt = self._receipt(upload, kind)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(text)

    def _give_up(self, reason: str) -> None:
        self.online, self.has_given_up = False, True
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
            self._write_receipt(upload, "sent")
        except Exception as error:
            if was_deleted(error):
                self._write_receipt(upload, "deleted")
                return
            self._give_up(f"W&B did not take the run {upload.id} ({describe(error)}).")
            if self.wandb.run is None:  # the client holds on to the id of a run that failed to start
                self.wandb.teardown()

    def _save_offline(self, upload: Upload) -> None:
        receipt = self._receipt(upload, "saved")
        if not (receipt.exists() and (self.folder / receipt.read_text()).is_dir()):
            self._write_receipt(upload, "saved", self._run(upload, mode="offline").name)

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
        """Gives the run's folder."""
        run = self.start(upload.id, upload.options, **how)
        folder, exit_code = Path(run.dir).parent, 1
        try:
            self.url = self.url if run.offline else run.project_url or ""
            upload.fill(run)
            exit_code = int(upload.failed)
        finally:
            run.finish(exit_code)
        return folder
