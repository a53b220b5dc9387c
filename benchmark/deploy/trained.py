"""A cell's network at one evaluation: from its stored head or its checkpoint, or else trained again up to there."""

import dataclasses
import sys
import tempfile
from collections.abc import Mapping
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
from ..launch.devices import Devices
from ..launch.execution import build_stream
from ..launch.jobs import Job, within_memory
from ..launch.local import run_locally
from ..models.network import Network
from ..planning.cells import Cell
from ..results.best_model import Choice
from ..results.records import CHECKPOINT, read_record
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


class Trained(NamedTuple):
    network: Network
    stream: Stream
    prior: list[float] | None
    logits: dict[str, np.ndarray]
    """Of the test and validation images, as an evaluation gives them."""
    retrained: bool


def trained_network(cell: Cell, choice: Choice, device: torch.device) -> Trained:
    """Nothing in the folder of results is written to."""
    folder, environment = choice.record.folder, choice.record.environment
    epochs, kind = choice.evaluation.epoch + 1, choice.evaluation.weights
    prior, recipe = _prior(cell, folder.parents[1], device), cell.recipe
    if recipe.precision == "auto":
        precision = str(usable_precision(environment["precision"], device)).removeprefix("torch.")
        recipe = dataclasses.replace(recipe, precision=precision)  # type: ignore[arg-type]
    threads = min(environment["threads"], usable_cores())  # rounding depends on their number
    devices = Devices([[device]], chosen_by_user=True)
    resources = devices.resources(recipe, device)
    with borrowed(device, threads), redirect_stdout(sys.stderr):
        stream = build_stream([dataclasses.replace(cell, recipe=recipe)], Ranks(device), resources)
        name = digest(cell.id, epochs, recipe.precision, device_name(device), threads)
        spec = LearnerSpec(
            method=cell.method,
            options=cell.options,
            recipe=dataclasses.replace(recipe, evaluate_every=recipe.epochs),
            setup=cell.setup(prior),
            gives_prior=False,
            checkpoint=cache_folder("retrained") / f"{name}.unfinished.pt",
            keep_checkpoint=False,
            observer=_Unscored(),  # type: ignore[abstract]
            recompute=within_memory(Job([cell], folder), devices).recompute,
        )
        head = stored_head(choice.record, choice.evaluation)
        weights = {name: torch.from_numpy(values) for name, values in head.items()}
        last = None if weights else load_checkpoint(folder / CHECKPOINT)
        if last and (last["schedule"]["step"] == epochs * stream.steps_per_epoch or not cell.method.trains):
            weights = last[_CHECKPOINT_KEYS[kind]]
        was_kept = bool(weights)
        if cell.method.trains and not was_kept:
            result = spec.checkpoint.with_name(f"{name}.pt")
            weights = _retrained(spec, stream, epochs, result, has_last=bool(last))[_CHECKPOINT_KEYS[kind]]
        learner = Learner(spec, stream)
        is_solved = hasattr(learner.network.head, "solve")
        network = learner.networks()[kind].eval()
        if weights:
            network.load_state_dict(weights)
        logits = {part: _scores(learner, network, part) for part in stream.spec.parts if part != "train"}
    return Trained(network, stream, prior, logits, retrained=not was_kept and (cell.method.trains or is_solved))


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


def _retrained(spec: LearnerSpec, stream: Stream, epochs: int, result: Path, has_last: bool) -> dict[str, Any]:
    """The weights stay in the cache, so that another export of them, with other thresholds or to ONNX, is quick."""
    with FileLock(result.with_suffix(".lock")):
        if state := load_checkpoint(result):
            say("Using the weights that an earlier export retrained.")
            return state
        cause = "Only its last epoch was kept, which --select last takes" if has_last else "Its weights were not kept"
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


def _scores(learner: Learner, network: Network, part: str) -> np.ndarray:
    stream, need, pieces = learner.stream, learner.need.in_scoring, []
    with torch.no_grad(), progress_bar(f"Scoring the {part} images", len(stream.spec.parts[part].rows)) as bar:
        for batch in stream.scoring_batches(part, {need}):
            with autocast(stream.device, learner.precision):
                logits = network(batch.inputs[need])["logits"]
            pieces.append(stream.spec.parts[part].kept(batch.positions, logits.float().cpu().numpy()))
            bar.update(len(batch.positions))
    return np.concatenate(pieces)


class _Unscored(Observer):
    """It keeps nothing, and gives up at a failure."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def finished(self, details: Mapping[str, Any]) -> bool:
        return True

    def stopped(self, failure: Failure) -> None:
        raise InputError(f"Retraining {failure.status}: {failure.reason}. Run the grid again with --keep-checkpoints.")
