"""Calling a method's hooks. A failure on any rank stops its cell on all."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ..base.errors import Decline, unknown_name
from ..base.hashing import seed_for
from ..base.labels import dense_rows
from ..method.interface import Outputs
from ..results.schema import Weights
from ..results.selection import WEIGHTS
from .contract import Step
from .hardware import reseed, to_device
from .learner import NEEDS_EMA, Learner


def before_epoch(learner: Learner, epoch: int) -> None:
    # Resuming within an epoch, the hook sets the method's plain attributes again, and must change nothing else.
    is_repeated = learner.steps_done and "before_epoch" in learner.objective.hooks
    modules = (learner.objective, learner.network) if is_repeated else ()
    kept = [(module, copy.deepcopy(module.state_dict())) for module in modules]
    seed = seed_for(learner.stream.spec.seed, "before epoch", epoch)
    _call(learner, "before_epoch", seed, epoch, functools.partial(_scan, learner))
    for module, state in () if learner.failure else kept:
        module.load_state_dict(state)


def after_epoch(learner: Learner, epoch: int) -> None:
    seed = seed_for(learner.stream.spec.seed, "after epoch", epoch)
    _call(learner, "after_epoch", seed, epoch, functools.partial(_scan, learner))


def after_step(learner: Learner, step: Step) -> None:
    if "after_step" in learner.objective.hooks:
        _call(learner, "after_step", seed_for(step.loss_seed, "after step"), step.number)


def _call(learner: Learner, name: str, seed: int, *arguments: Any) -> None:
    if learner.failure or name not in learner.objective.hooks:
        return
    reseed(seed, learner.device)
    learner.network.eval()
    with learner.guarded():
        learner.objective.call_hook(name, *arguments)
    learner.network.train()


def _scan(
    learner: Learner, only: Tensor | None = None, weights: Weights = "raw"
) -> Iterator[tuple[Tensor, Tensor, Outputs]]:
    """Every rank passes over all images, so that a method never waits for another rank."""
    if weights not in WEIGHTS:
        raise unknown_name("kind of weights", weights, WEIGHTS)
    if weights not in learner.networks():
        raise Decline(NEEDS_EMA)
    positions = np.arange(learner.labels.shape[0]) if only is None else only.cpu().numpy()
    for batch in learner.stream.scoring_batches("train", [learner.need.in_scoring], positions):
        labels = to_device(dense_rows(learner.labels, batch.positions), learner.device).float()
        yield to_device(batch.positions, learner.device), labels, learner.predict(weights, batch)
