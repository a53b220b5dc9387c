"""A cell's network at one evaluation: from its stored head or its checkpoint, or else trained again up to there."""

import dataclasses
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

from ..base.console import count, progress_bar, say
from ..base.errors import InputError
from ..base.files import cache_folder
from ..base.hashing import digest
from ..base.labels import Rows
from ..launch.devices import Devices
from ..launch.execution import build_stream
from ..launch.jobs import Job, within_memory
from ..launch.local import run_locally
from ..models.network import Network
from ..planning.cells import Cell
from ..results.best_model import Choice
from ..results.records import CHECKPOINT, read_record
from ..results.schema import Evaluation
from ..results.score_files import stored_head
from ..training.checkpoint import load_checkpoint, save_checkpoint
from ..training.cohort import Cohort
from ..training.contract import Failure, LearnerSpec, Observer
from ..training.hardware import OutOfMemory, autocast, borrowed, device_name, usable_cores
from ..training.learner import Learner
from ..training.ranks import Ranks
from ..training.streams import Stream
from .scorer import usable_precision

_CHECKPOINT_KEYS = {"raw": "weights", "ema": "ema"}


class Conditions(NamedTuple):
    """What a run fixed beyond its cell's spec."""

    device: torch.device
    precision: str
    threads: int
    """Rounding depends on their number."""
    prior: list[float] | None


class Trained(NamedTuple):
    learner: Learner
    network: Network
    conditions: Conditions
    retrained: bool

    @property
    def stream(self) -> Stream:
        return self.learner.stream

    def evaluated(self, part: str) -> np.ndarray:
        """The logits that an evaluation keeps."""
        kept = self.stream.spec.parts[part].kept
        return np.concatenate([kept(positions, logits) for positions, logits in self._batches(part, None)])

    def logits_of(self, part: str, rows: Rows) -> np.ndarray:
        """[rows, C], for some of a part's rows."""
        of_part = self.stream.spec.parts[part].rows
        order = of_part.argsort()
        only = order[of_part.searchsorted(rows, sorter=order)]
        return np.concatenate([logits for _, logits in self._batches(part, only)])

    def _batches(self, part: str, only: Rows | None) -> Iterator[tuple[Rows, np.ndarray]]:
        stream, need = self.stream, self.learner.need.in_scoring
        bar = progress_bar(f"Scoring the {part} images", len(stream.spec.parts[part].rows if only is None else only))
        with borrowed(stream.device, self.conditions.threads), torch.no_grad(), bar:
            for batch in stream.scoring_batches(part, {need}, only):
                with autocast(stream.device, self.learner.precision):
                    logits = self.network(batch.inputs[need])["logits"]
                yield batch.positions, logits.float().cpu().numpy()
                bar.update(len(batch.positions))


def trained_network(cell: Cell, choice: Choice, device: torch.device) -> Trained:
    """Nothing in the folder of results is written to."""
    record, evaluation, precision = choice.record, choice.evaluation, str(cell.recipe.precision)
    if precision == "auto":
        precision = str(usable_precision(record.environment["precision"], device)).removeprefix("torch.")
    threads = min(record.environment["threads"], usable_cores())
    conditions = Conditions(device, precision, threads, _prior(cell, record.folder.parents[1], device))
    weights = {name: torch.from_numpy(values) for name, values in stored_head(record, evaluation).items()}
    last = None if weights else load_checkpoint(record.folder / CHECKPOINT)
    if last and (last["schedule"]["step"] == (evaluation.epoch + 1) * cell.steps_per_epoch or not cell.method.trains):
        weights = last[_CHECKPOINT_KEYS[evaluation.weights]]
    cause = "Only its last epoch was kept, which --select last takes" if last else "Its weights were not kept"
    return trained_to(cell, evaluation, conditions, weights, cause)


def trained_to(
    cell: Cell, evaluation: Evaluation, conditions: Conditions, weights: Any = None, cause: str | None = None
) -> Trained:
    """Without `weights` it is trained, and the user is told of that if there is a `cause`."""
    device, epochs, needs_training = conditions.device, evaluation.epoch + 1, cell.method.trains and not weights
    recipe = dataclasses.replace(cell.recipe, precision=conditions.precision)  # type: ignore[arg-type]
    devices = Devices([[device]], chosen_by_user=True)
    with borrowed(device, conditions.threads), redirect_stdout(sys.stderr):
        resources = devices.resources(recipe, device)
        stream = build_stream(
            [dataclasses.replace(cell, recipe=recipe)], Ranks(device), resources, scores_training=True
        )
        name = digest(cell.id, epochs, recipe.precision, device_name(device), conditions.threads)
        spec = LearnerSpec(
            method=cell.method,
            options=cell.options,
            recipe=dataclasses.replace(recipe, evaluate_every=recipe.epochs),
            setup=cell.setup(conditions.prior),
            gives_prior=False,
            checkpoint=cache_folder("retrained") / f"{name}.unfinished.pt",
            keep_checkpoint=False,
            observer=_Unscored(),  # type: ignore[abstract]
            recompute=within_memory(Job([cell], Path()), devices).recompute,
        )
        if needs_training:
            result = spec.checkpoint.with_name(f"{name}.pt")
            weights = _retrained(spec, stream, epochs, result, cause)[_CHECKPOINT_KEYS[evaluation.weights]]
        learner = Learner(spec, stream)
        network = learner.networks()[evaluation.weights].eval()
        if weights:
            network.load_state_dict(weights)
    return Trained(learner, network, conditions, needs_training)


def _prior(cell: Cell, out: Path, device: torch.device) -> list[float] | None:
    if (stage := cell.first_stage) is None:
        return None
    record = read_record(stage.folder(out))
    if not (record and record.prior):
        say(f"The record of its first stage has gone. Running {stage.title} again.")
        with tempfile.TemporaryDirectory(prefix="plbench-") as scratch:
            run_locally([Job([stage], Path(scratch))], Devices([[device]], chosen_by_user=True))
            record = read_record(stage.folder(Path(scratch)))
    if not (record and record.prior):
        raise InputError(f"Its first stage, {stage.title}, did not finish. Run the grid again.")
    return record.prior


def _retrained(spec: LearnerSpec, stream: Stream, epochs: int, result: Path, cause: str | None) -> dict[str, Any]:
    """The weights stay in the cache, so that another export of them, with other thresholds or to ONNX, is quick."""
    with FileLock(result.with_suffix(".lock")):
        if state := load_checkpoint(result):
            if cause:
                say("Using the weights that an earlier export retrained.")
            return state
        if cause:
            say(f"{cause}. Training {count(epochs, 'epoch')} of {spec.recipe.epochs} again, on the same schedule.")
        learner = _train(spec, stream, epochs)
        state = {_CHECKPOINT_KEYS[kind]: network.state_dict() for kind, network in learner.networks().items()}
        save_checkpoint(result, state)
        spec.checkpoint.unlink(missing_ok=True)
        return state


def _train(spec: LearnerSpec, stream: Stream, epochs: int) -> Learner:
    from ..training.runner import run_cohort  # slow to import, and kept weights never need it

    class Shortened(Cohort):
        def end_epoch(self) -> None:
            super().end_epoch()
            self.learners = [learner for learner in self.learners if learner.epochs_done < epochs]

    try:
        with progress_bar("Retraining", epochs / spec.recipe.epochs) as bar:
            cohort = Shortened(stream, [spec], lambda _, progress: bar.update(min(progress, bar.total) - bar.n))
            (learner,) = cohort.learners
            if learner.epochs_done < epochs:  # an export that was stopped goes on from its checkpoint
                run_cohort(cohort)
    except OutOfMemory as error:
        fix = "Export on a larger device, or run with --keep-checkpoints."
        raise InputError(f"Retraining ran out of memory. {fix}") from error
    return learner


class _Unscored(Observer):
    """It keeps nothing, and gives up at a failure."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def finished(self, details: Mapping[str, Any]) -> bool:
        return True

    def stopped(self, failure: Failure) -> None:
        raise InputError(f"Retraining {failure.status}: {failure.reason}. Run the grid again with --keep-checkpoints.")
