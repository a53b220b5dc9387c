"""Running one job in this process: claiming its cells, training them, and recording how each ends."""

import dataclasses
import gc
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from ..base.console import count, say
from ..base.errors import InputError
from ..base.files import remove_drafts
from ..planning.cells import Cell, with_first_stages
from ..results.records import CHECKPOINT, LOG, RECORD, read_record
from ..results.schema import Record
from ..results.score_files import HEADS, SCORES
from ..training.cohort import Cohort
from ..training.contract import Failure, LearnerSpec
from ..training.hardware import OutOfMemory, borrowed, breaks_device
from ..training.ranks import Ranks
from ..training.streams import FeatureStream, ImageStream, Resources, Stream
from .jobs import Job, second_tries
from .scorekeeper import Event, Listener, Scorekeeper


def is_settled(record: Record | None, cell: Cell) -> bool:
    """Whether the cell need not run again. A failed one does, and so does a first stage that left no prior."""
    if record is None or record.status == "failed":
        return False
    return record.status != "done" or not cell.gives_prior or record.prior is not None


def unfinished(cells: Sequence[Cell], out: Path, quiet: bool = False) -> list[Cell]:
    return [cell for cell in cells if not is_settled(read_record(cell.folder(out), quiet), cell)]


def cell_lock(cell: Cell, job: Job) -> FileLock:
    """Held while a cell trains. The system releases it when its process dies, however that happens."""
    return FileLock(cell.folder(job.out) / ".lock", blocking=False)


def build_stream(cells: Sequence[Cell], ranks: Ranks, resources: Resources, scores_training: bool = False) -> Stream:
    spec = cells[0].stream_spec()
    if spec.recipe.cache_features:
        needs = {cell.need._replace(scored_only=False) if scores_training else cell.need for cell in cells}
        return FeatureStream(spec, ranks, resources, needs)
    return ImageStream(spec, ranks, resources)


def build_learner_spec(
    cell: Cell, out: Path, keeper: Scorekeeper, prior: list[float] | None, keep_checkpoint: bool = False
) -> LearnerSpec:
    return LearnerSpec(
        method=cell.method,
        options=cell.options,
        recipe=cell.recipe,
        setup=cell.setup(prior),
        gives_prior=cell.gives_prior,
        checkpoint=cell.folder(out) / CHECKPOINT,
        keep_checkpoint=keep_checkpoint,
        observer=keeper,
    )


def run_job(job: Job, ranks: Ranks, resources: Resources, tell: Listener) -> None:
    """All ranks call this together. What a plugin prints goes to standard error."""
    with borrowed(ranks.device, resources.threads), redirect_stdout(sys.stderr):
        _Execution(job, ranks, resources, tell).run()


class _Execution:
    def __init__(self, job: Job, ranks: Ranks, resources: Resources, tell: Listener) -> None:
        self.job, self.ranks, self.resources, self.tell = job, ranks, resources, tell
        self.outcomes: dict[str, Event] = {}
        self._progress: dict[str, float] = {}
        self._progress_told = 0.0

    def run(self) -> None:
        cells = with_first_stages(self.job.cells)
        for depth in sorted({len(cell.stages) for cell in cells.values()}):
            waiting = [cell for cell in cells.values() if len(cell.stages) == depth]
            announced = False
            while waiting:
                with ExitStack() as locks:
                    claimed = [cell.id for cell in waiting if self.ranks.leads and self._claim(cell, locks)]
                    claimed, self.outcomes = self.ranks.from_leader((claimed, self.outcomes))
                    self._train_or_split([cells[cell_id] for cell_id in claimed])
                waiting = [cell for cell in waiting if cell.id not in self.outcomes]
                if waiting and not claimed:
                    if self.ranks.leads and not announced:
                        say(f"Waiting for {count(len(waiting), 'cell')} that another process is running.")
                    announced = True
                    time.sleep(0.5)

    def _claim(self, cell: Cell, locks: ExitStack) -> bool:
        folder = cell.folder(self.job.out)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            locks.enter_context(cell_lock(cell, self.job))
        except Timeout:
            return False
        except OSError as error:
            self._hear(Event(cell.id, 1.0, "failed", Failure.of(error).reason))
            return False
        record = read_record(folder, quiet=cell in self.job.cells)  # the plan has named any damage in those
        if record and is_settled(record, cell):
            self._hear(Event(cell.id, 1.0, record.status, record.reason or ""))
            return False
        for name in (RECORD, SCORES, HEADS, CHECKPOINT, LOG):
            remove_drafts(folder / name)
        if cell.first_stage and (earlier := self.outcomes[cell.first_stage.id]).status != "done":
            reason = f"its first stage, {cell.first_stage.method.name}, {earlier.status}: {earlier.reason}"
            self._keeper(cell).stopped(Failure(earlier.status or "failed", reason))
            return False
        return True

    def _hear(self, event: Event) -> None:
        if event.status:
            self.outcomes[event.cell_id] = event
        if self.ranks.leads:
            self.tell(event)

    def _keeper(self, cell: Cell) -> Scorekeeper:
        return Scorekeeper(cell, self.job.out, self._hear, self.ranks.leads)

    def _train_or_split(self, cells: Sequence[Cell]) -> None:
        if not cells:
            return
        try:
            self._train(cells)
            return
        except OutOfMemory as error:
            failure, is_common = error.args[0], False
        except Exception as error:
            if self.ranks.size > 1 or breaks_device(error) or isinstance(error, BrokenPipeError):
                raise  # the other ranks do not know of it, or nothing more can run in this process
            failure, is_common = Failure.of(error), isinstance(error, OSError | InputError)
        gc.collect()
        torch.cuda.empty_cache()
        left = [cell for cell in cells if cell.id not in self.outcomes]
        jobs = [] if is_common else second_tries(self.job.with_cells(cells), left, failure, self.ranks.leads)
        for job in jobs:
            self.job = dataclasses.replace(self.job, recompute=self.job.recompute or job.recompute)
            self._train_or_split(job.cells)
        for cell in () if jobs else left:
            self._keeper(cell).stopped(failure)

    def _train(self, cells: Sequence[Cell]) -> None:
        from ..training.runner import run_cohort  # slow to import, and a process that only plans never needs it

        ids = {self._learner_spec(cell): cell.id for cell in cells}
        stream = build_stream(cells, self.ranks, self.resources)
        run_cohort(Cohort(stream, list(ids), lambda spec, progress: self._advance(ids[spec], progress)))

    def _learner_spec(self, cell: Cell) -> LearnerSpec:
        prior = None
        if cell.first_stage:
            record = read_record(cell.first_stage.folder(self.job.out)) if self.ranks.leads else None
            prior = self.ranks.from_leader(record.prior if record else None)
            if prior is None:
                raise FileNotFoundError(f"the record of {cell.first_stage.title} has gone")
        # Only of the cells that tables show, unlike trials and first stages.
        keeps_checkpoint = self.job.keep_checkpoints and cell.sees_test and cell in self.job.cells
        spec = build_learner_spec(cell, self.job.out, self._keeper(cell), prior, keeps_checkpoint)
        return dataclasses.replace(spec, recompute=self.job.recompute)

    def _advance(self, cell_id: str, progress: float) -> None:
        self._progress[cell_id] = progress
        if self.ranks.leads and time.monotonic() - self._progress_told > 0.5:
            self._progress_told = time.monotonic()
            for event in map(Event, self._progress, self._progress.values()):
                self.tell(event)
            self._progress.clear()
