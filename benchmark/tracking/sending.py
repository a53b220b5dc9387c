"""Sending runs to Weights & Biases, each once. What the service does not take is saved for `wandb sync`."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..base.console import count, progress_bar, say, warn
from ..base.errors import describe
from ..base.hashing import digest

_INIT_SECONDS, _FINISH_SECONDS = 30, 120
Project = tuple[str | None, str]
"""The entity, if one is named, and the project."""


class Upload(NamedTuple):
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
    def __init__(self, entity: str | None, project: str) -> None:
        import wandb

        self.wandb, self.settings = wandb, wandb.setup().settings
        self.entity, self.project = entity or self.settings.entity, project
        self.folder, self.url, self.has_given_up = Path(self.settings.wandb_dir), "", False

    def send(self, uploads: Sequence[Upload]) -> bool:
        if self.settings.mode == "disabled":
            say("W&B is disabled (WANDB_MODE), so nothing was logged.")
            return True
        fates = Counter[str]()
        with progress_bar("W&B", len(uploads)) as bar:
            for upload in uploads:
                fates[self._deliver(upload)] += 1
                bar.update()
        if fates["sent"] or fates["sent before"]:
            say(f"W&B: {count(fates['sent'], 'run')} sent, {fates['sent before']} sent before. {self.url}".strip())
        if saved := fates["saved"]:
            where = shlex.quote(str(self.folder))
            say(f"W&B: {count(saved, 'run')} saved offline. To upload: wandb sync {where}/offline-run-*")
        if deleted := fates["deleted"]:
            warn(f"W&B: {count(deleted, 'run')} left out, which you deleted there. Only another project can take them.")
        return not (self.has_given_up or deleted)

    def _deliver(self, upload: Upload) -> str:
        """Gives its fate. A receipt in `wandb/plbench` says that it was sent, saved offline or deleted there."""
        name = digest(self.settings.base_url, self.entity, self.project, upload.id, upload.failed)
        sent, saved, deleted = (self.folder / "plbench" / f"{name}.{fate}" for fate in ("sent", "saved", "deleted"))
        sent.parent.mkdir(parents=True, exist_ok=True)
        if sent.exists():
            return "sent before"
        if not deleted.exists() and self.is_online:
            try:
                self._run(upload, resume="allow")
                sent.touch()
                return "sent"
            except Exception as error:
                if was_deleted(error):
                    deleted.touch()
                else:
                    self._give_up(f"W&B did not take the run {upload.id} ({describe(error)}).")
        if not (deleted.exists() or (saved.exists() and (self.folder / saved.read_text()).is_dir())):
            saved.write_text(self._run(upload, mode="offline").name)
        return "deleted" if deleted.exists() else "saved"

    @cached_property
    def is_online(self) -> bool:
        """It logs in when first asked, and never with a prompt: nobody may be watching by the time that a grid ends."""
        if self.settings.mode in ("offline", "dryrun", "disabled"):
            return False
        try:
            if self.wandb.run is None and not self.wandb.login(prompt=False):
                self._give_up("W&B has no API key: run `wandb login`, or set WANDB_API_KEY.")
        except Exception as error:
            self._give_up(f"W&B cannot be reached, or refuses the key ({describe(error)}).")
        return not self.has_given_up

    def _give_up(self, reason: str) -> None:
        self.is_online, self.has_given_up = False, True
        warn(f"{reason} The results are on disk, and their W&B runs are saved offline.")
        if self.wandb.run is None:  # the client holds on to the id of a run that failed to start
            self.wandb.teardown()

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
