"""Stacked heads: cells that train only a classifier share one matrix product and one fused optimiser step.

Each cell's weights, EMA and optimiser state become views of the stack's, so scoring and checkpoints do not know
the difference. `batching.py` runs their losses.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..results.schema import Weights
from .batching import BatchedLoss, gather_into_one, loss_key
from .contract import Step
from .hardware import reseed
from .learner import Learner
from .optimizer import apply_schedule, build_optimizer

# Class maps of many cells would otherwise take more memory than everything else.
_MOST_OUTPUTS = 2**23


def build_stacks(learners: Sequence[Learner], positions: int) -> list["Stack"]:
    """`positions` is H·W of the feature map."""
    alike: dict[Any, list[Learner]] = {}
    for learner in learners:
        has_bias = learner.network.classifier.bias is not None
        alike.setdefault((learner.need, has_bias, learner.recipe.dropout, learner.recipe.optimizer), []).append(learner)
    stacks = []
    for (need, *_), members in alike.items():
        members.sort(key=lambda learner: (_update_rule(learner), loss_key(learner)))
        outputs = members[0].recipe.batch_size * members[0].spec.labels.shape[1]
        most = max(1, _MOST_OUTPUTS // (outputs * (positions if need.maps else 1) * (1 + need.strong_view)))
        stacks += [Stack(members[start : start + most]) for start in range(0, len(members), most)]
    return stacks


def _update_rule(learner: Learner) -> str:
    recipe = learner.recipe
    schedule = recipe.lr, recipe.bias_lr_scale, recipe.schedule, recipe.lr_drop_epochs, recipe.epochs
    return repr((schedule, recipe.weight_decay, recipe.decay_biases, recipe.ema_decay))


def _runs(learners: Sequence[Learner], key: Callable[[Learner], str]) -> list[slice]:
    """The stretches of neighbours that have one key."""
    ends = itertools.accumulate(len(list(members)) for _, members in itertools.groupby(learners, key))
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]


class _Group(NamedTuple):
    """The weights, or the biases, of several cells as one parameter of the stack's optimiser."""

    leader: Learner
    """The first of the cells, whose schedule and EMA decay they all have."""
    values: Tensor
    ema: Tensor | None
    settings: dict[str, Any]
    state: dict[str, Tensor]

    @staticmethod
    def of(learners: Sequence[Learner], place: int, values: Tensor, gradients: Tensor) -> "_Group":
        """`place` is 0 for the weights and 1 for the biases."""

        def parameters(weights: Weights) -> list[Tensor]:
            return [list(learner.networks()[weights].classifier.parameters())[place] for learner in learners]

        leader, trained = learners[0], parameters("raw")
        values.grad = gradients
        ema = None if leader.ema_decay is None else gather_into_one(parameters("ema"))
        (group,) = (group for group in leader.optimizer.param_groups if any(p is trained[0] for p in group["params"]))
        settings = {"params": [values], "peak_lr": group["peak_lr"], "weight_decay": group["weight_decay"]}
        states = [learner.optimizer.state[parameter] for learner, parameter in zip(learners, trained, strict=True)]
        return _Group(leader, values, ema, settings, _shared_state(states))


def _shared_state(states: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The optimiser state of a merged parameter. The cells' own states become views of it."""
    shared = {name: gather_into_one([state[name] for state in states]) for name in states[0] if name != "step"}
    if "step" in states[0]:  # AdamW counts steps in one number for the whole parameter
        shared["step"] = states[0]["step"].clone()
        for state in states:
            state["step"] = shared["step"]
    return shared


class Stack:
    def __init__(self, learners: Sequence[Learner]) -> None:
        self.learners = learners
        by_learner = [list(learner.network.classifier.parameters()) for learner in learners]
        self._values, self._gradients = [], []
        for parameters in zip(*by_learner, strict=True):  # the weights, then the biases
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            self._values.append(gather_into_one(parameters))
            self._gradients.append(gather_into_one([parameter.grad for parameter in parameters]))

        losses = gather_into_one([learner.losses for learner in learners])
        self._losses = [(run, BatchedLoss(learners[run], losses[run])) for run in _runs(learners, loss_key)]

        # Neighbours with one update rule form one optimiser group for their weights, and one for their biases.
        self._groups = [
            _Group.of(learners[run], place, values[run], gradients[run])
            for run in _runs(learners, _update_rule)
            for place, (values, gradients) in enumerate(zip(self._values, self._gradients, strict=True))
        ]
        self._optimizer = build_optimizer(learners[0].recipe.optimizer, [group.settings for group in self._groups])
        for group in self._groups:
            self._optimizer.state[group.values] = group.state

    def train_step(self, step: Step) -> None:
        first = self.learners[0]
        reseed(step.network_seed, first.device)
        features = first.network.classifier_inputs(first.network.features(step.inputs[first.need]))
        inputs, (cells, classes, depth) = features.flatten(0, -2), self._values[0].shape
        weights = self._values[0].view(-1, depth)
        outputs = F.linear(inputs, weights, self._values[1].view(-1) if len(self._values) > 1 else None)
        by_cell = outputs.view(*features.shape[:-1], cells, classes).movedim(-2, 0)
        gradients = by_cell.clone(memory_format=torch.contiguous_format)
        for run, loss in self._losses:
            loss.replace_by_gradients(gradients[run], step)
        if len(self._values) > 1:  # cell by cell, so that its rounding does not depend on the stack's size
            torch.sum(gradients.flatten(1, -2), dim=1, out=self._gradients[1])
        by_cell.copy_(gradients)  # in place of the outputs, which are no longer needed
        torch.mm(outputs.T, inputs, out=self._gradients[0].view(-1, depth))
        for learner in self.learners:
            if learner.recipe.clip_norm:
                torch.nn.utils.clip_grad_norm_(learner.network.parameters(), learner.recipe.clip_norm)
        for group in self._groups:
            apply_schedule([group.settings], *group.leader.schedule(step))
        self._optimizer.step()
        for group in self._groups:
            if group.ema is not None and group.leader.ema_decay is not None:
                group.ema.lerp_(group.values, 1 - group.leader.ema_decay)
