"""Why a cell's loss or weights are no longer finite. A step never waits to check, so that shows at the epoch's end."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from . import hooks
from .checkpoint import load_checkpoint
from .contract import Failure, make_step
from .learner import Learner

_TORCH = Path(torch.__file__).parent


def diverged(epoch: int) -> Failure:
    reason = f"diverged in epoch {epoch}: the weights or scores are no longer finite; lower lr or set clip_norm"
    return Failure("failed", reason, is_methods=True)


def diagnose(learner: Learner) -> Failure:
    """A loss that had been growing diverged. Any other has a fault, which may be in its gradient at the step before."""
    epoch, losses = learner.epochs_done, learner.losses.tolist()
    first = epoch * len(losses)
    place = next((place for place, loss in enumerate(losses) if not math.isfinite(loss)), len(losses))
    has_grown = place and abs(losses[place - 1]) > 1e3 * max(abs(losses[0]), 1)
    if place and not has_grown and (source := _replay(learner, first + place - 1)):
        return Failure("failed", f"at step {first + place - 1} (epoch {epoch}), {source}", is_methods=True)
    if place == len(losses):
        return diverged(epoch)
    reason = f"the loss is {losses[place]} at step {first + place} (epoch {epoch})"
    if has_grown:
        return Failure("failed", f"diverged: {reason}; lower lr or set clip_norm", is_methods=True)
    reason += f"; look for 0/0 or log(0) in it or its gradient with `plbench check {learner.spec.method.name}`"
    return Failure("failed", reason + (", unless it diverged" if place or epoch else ""), is_methods=True)


def source_of_nan(backpropagate: Callable[[], object]) -> str | None:
    """Names the first operation whose gradient is NaN in that call, and the line that ran it."""
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        suppress(RuntimeError),
        torch.autograd.detect_anomaly(),
    ):
        backpropagate()
    for text in (str(warning.message) for warning in caught):
        if operation := re.match(r"Error detected in (\w+?)(Backward\d*)?\.", text):
            frames = re.findall(r'File "(.+)", line (\d+)', text)
            lines = [f" at {Path(file).name}:{line}" for file, line in frames if _TORCH not in Path(file).parents]
            return (
                f"the gradient of {operation[1].lower()}{lines[-1] if lines else ''} is NaN. If torch.where or a mask "
                "drops its result, its gradient still counts: give it safe inputs, as with clamp"
            )
    return None


def _replay(failed: Learner, last: int) -> str | None:
    """Train a copy of the cell from its checkpoint, and watch the gradients of step `last`."""
    if failed.ranks.size > 1:  # the other ranks would have to take part
        return None
    learner = Learner(dataclasses.replace(failed.spec, observer=None), failed.stream)  # type: ignore[arg-type]
    if state := load_checkpoint(failed.spec.checkpoint):
        learner.load_state_dict(state)
    steps = train_alone(learner, range(learner.epochs_done, failed.epochs_done + 1))
    earlier = last - (learner.epochs_done * learner.steps_per_epoch + learner.steps_done)
    for _ in range(earlier):
        next(steps)
    return source_of_nan(steps.__next__) if earlier >= 0 else None


def train_alone(learner: Learner, epochs: Iterable[int]) -> Iterator[None]:
    """Train a cell outside a cohort, pausing after each step. Nothing is scored or saved."""
    for epoch in epochs:
        learner.epochs_done = epoch
        hooks.before_epoch(learner, epoch)
        for batch in learner.stream.training_batches(epoch, [learner.need], learner.steps_done):
            step = make_step(learner.stream, batch, epoch, learner.steps_done, [learner.labels])
            learner.train_step(step)
            hooks.after_step(learner, step)
            learner.steps_done += 1
            yield
        hooks.after_epoch(learner, epoch)
        learner.steps_done = 0
