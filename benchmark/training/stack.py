"""Stacked heads: cells that train only a classifier share one matrix product and one fused optimiser step.

Each cell's weights, average and optimiser state become views of the stack's, so scoring and checkpoints do not know
the difference. Its loss runs alone unless it is marked stackable, which is why any plugin stacks unchanged.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..results.schema import Weights
from .contract import contained, method_failure
from .hardware import reseed
from .learner import Learner, Step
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
        members.sort(key=lambda learner: (_update_rule(learner), _loss(learner)))
        outputs = members[0].recipe.batch_size * members[0].spec.labels.shape[1]
        most = max(1, _MOST_OUTPUTS // (outputs * (positions if need.maps else 1) * (1 + need.strong_view)))
        stacks += [Stack(members[start : start + most]) for start in range(0, len(members), most)]
    return stacks


def _update_rule(learner: Learner) -> str:
    recipe = learner.recipe
    rates = recipe.lr, recipe.bias_lr_scale, recipe.schedule, recipe.lr_drop_epochs, recipe.epochs
    return repr((rates, recipe.weight_decay, recipe.ema_decay))


def _loss(learner: Learner) -> str:
    method, setup = learner.spec.method, learner.spec.setup
    of_recipe = method.asked_for({"num_epochs": setup.num_epochs, "initial_bias": setup.initial_bias})
    return repr((method.name, learner.spec.options, of_recipe))


def _runs(learners: Sequence[Learner], key: Callable[[Learner], str]) -> list[slice]:
    """The stretches of neighbours that have one key."""
    ends = itertools.accumulate(len(list(members)) for _, members in itertools.groupby(learners, key))
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]


def _gather_into_one(tensors: Sequence[Tensor]) -> Tensor:
    """Stack the tensors, and make each a view of its place in the result."""
    stacked = torch.stack([tensor.detach() for tensor in tensors])
    for tensor, place in zip(tensors, stacked, strict=True):
        tensor.data = place
    return stacked


def _stacked_loss(learners: Sequence[Learner]) -> Callable[..., Tensor] | None:
    """One loss for cells of one method and options, with their priors and buffers stacked, if it allows that."""
    objectives = [learner.objective for learner in learners]
    loss, arguments = objectives[0].loss, dict(objectives[0].arguments)
    if not objectives[0].method.is_stackable:
        return None
    if arguments.get("prior") is not None:
        arguments["prior"] = torch.stack([objective.arguments["prior"] for objective in objectives])[:, None]
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss)
        for name, _ in list(loss.named_buffers()):
            setattr(loss, name, _gather_into_one([objective.loss.get_buffer(name) for objective in objectives]))
    return functools.partial(loss, **arguments)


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

        leader, own = learners[0], parameters("raw")
        values.grad = gradients
        ema = None if leader.ema_decay is None else _gather_into_one(parameters("ema"))
        (group,) = (group for group in leader.optimizer.param_groups if any(p is own[0] for p in group["params"]))
        settings = {"params": [values], "peak_lr": group["peak_lr"], "weight_decay": group["weight_decay"]}
        states = [learner.optimizer.state[parameter] for learner, parameter in zip(learners, own, strict=True)]
        return _Group(leader, values, ema, settings, _shared_state(states))


def _shared_state(states: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The optimiser state of a merged parameter. The cells' own states become views of it."""
    shared = {name: _gather_into_one([state[name] for state in states]) for name in states[0] if name != "step"}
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
            self._values.append(_gather_into_one(parameters))
            self._gradients.append(_gather_into_one([parameter.grad for parameter in parameters]))

        self._losses = _gather_into_one([learner.losses for learner in learners])
        self._like_losses = [(run, _stacked_loss(learners[run])) for run in _runs(learners, _loss)]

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
        features = first.network.classifier_inputs(first.network.layout.to_map(step.inputs[first.need]))
        inputs, (cells, classes, depth) = features.flatten(0, -2), self._values[0].shape
        weights = self._values[0].view(-1, depth)
        outputs = F.linear(inputs, weights, self._values[1].view(-1) if len(self._values) > 1 else None)
        by_cell = outputs.view(*features.shape[:-1], cells, classes).movedim(-2, 0)
        for like, loss in self._like_losses:
            gradients = self._gradients_at_once(like, loss, by_cell[like], step) if loss else None
            if gradients is None:
                alone = [_gradient(*pair, step) for pair in zip(self.learners[like], by_cell[like], strict=True)]
                gradients = torch.stack(alone) if len(alone) > 1 else alone[0][None]
            by_cell[like].copy_(gradients)  # in place of the outputs, which are no longer needed
            if len(self._values) > 1:
                torch.sum(gradients.flatten(1, -2), dim=1, out=self._gradients[1][like])
        torch.mm(outputs.T, inputs, out=self._gradients[0].view(-1, depth))
        for learner in self.learners:
            learner.clip()
        for group in self._groups:
            apply_schedule([group.settings], *group.leader.schedule(step))
        self._optimizer.step()
        for group in self._groups:
            if group.ema is not None and group.leader.ema_decay is not None:
                group.ema.lerp_(group.values, 1 - group.leader.ema_decay)

    def _gradients_at_once(self, like: slice, loss: Callable[..., Tensor], logits: Tensor, step: Step) -> Tensor | None:
        """One call of a stackable loss. None if it raises, so that each cell can meet its own failure."""
        learners, leaf = self.learners[like], _leaf(logits)
        masks = tuple(id(learner.spec.labels) for learner in learners)
        if masks not in step.labels:
            step.labels[masks] = torch.stack([step.labels[mask] for mask in masks])

        def report(**stacked: Tensor) -> None:
            for kind, marks in stacked.items():
                for learner, own in zip(learners, marks, strict=True):
                    learner.report(step, **{kind: own})

        arguments = learners[0].spec.method.step.arguments({"epoch": step.epoch, "report": report})
        try:
            losses = learners[0].rescaled(loss(leaf, step.labels[masks], **arguments), leaf)
            losses.backward(torch.ones_like(losses))
        except Exception:
            return None
        self._losses[like, step.number % self._losses.shape[1]] = losses.detach()
        return leaf.grad


def _leaf(outputs: Tensor) -> Tensor:
    return outputs.clone(memory_format=torch.contiguous_format).requires_grad_()


def _gradient(learner: Learner, outputs: Tensor, step: Step) -> Tensor:
    """Of one cell's loss, with respect to its classifier's outputs. Zero once the cell has failed."""
    leaf = _leaf(outputs)
    if not learner.failure:
        try:
            with contained():
                logits = learner.network.logits(leaf)
        except Exception as error:
            learner.failure = method_failure(error)
        else:
            views = logits.unflatten(0, (2, -1)) if learner.need.strong_view else logits
            learner.failure = learner.backpropagate_loss({"logits": views}, step)
    return torch.zeros_like(leaf) if learner.failure or leaf.grad is None else leaf.grad
