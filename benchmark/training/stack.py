"""Stacked heads: cells that train only a classifier share one matrix product and one fused optimiser step.

Each cell's weights become views of the stack's, and it keeps its EMA and its optimiser state, so scoring and
checkpoints do not know the difference. `batching.py` runs their losses.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .batching import BatchedLoss, gather_into_one, numbers_of, runs_of
from .contract import Step
from .hardware import reseed
from .learner import Learner
from .loss_state import loss_key
from .optimizer import fused_step, parameter_groups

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
        members.sort(key=lambda learner: (loss_key(learner), numbers_of(learner), _update_rule(learner)))
        outputs = members[0].recipe.batch_size * members[0].spec.labels.shape[1]
        most = max(1, _MOST_OUTPUTS // (outputs * (positions if need.maps else 1) * (1 + need.strong_view)))
        stacks += [Stack(members[start : start + most]) for start in range(0, len(members), most)]
    return stacks


def _update_rule(learner: Learner) -> str:
    recipe = learner.recipe
    schedule = recipe.lr, recipe.bias_lr_scale, recipe.schedule, recipe.lr_drop_epochs, recipe.epochs
    return repr((schedule, recipe.weight_decay, recipe.decay_biases))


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
        runs = runs_of(learner.spec.method for learner in learners)
        self._losses = [(run, BatchedLoss(learners[run], losses[run])) for run in runs]

        # Neighbours with one update rule are one tensor to the optimiser.
        self._updates, self._counts = list[Any](), list[Any]()
        for place, parameters in enumerate(zip(*by_learner, strict=True)):
            states = [learner.optimizer.state[value] for learner, value in zip(learners, parameters, strict=True)]
            state = {name: gather_into_one([of_cell[name] for of_cell in states]) for name in states[0]}
            self._counts += [state["step"]] if "step" in state else []
            for run in runs_of(map(_update_rule, learners)):
                leader = learners[run.start]
                (group,) = parameter_groups(leader.recipe, [leader.scales[place]])
                tensors = {name: value[run.start if name == "step" else run] for name, value in state.items()}
                tensors |= {"values": self._values[place][run], "gradients": self._gradients[place][run]}
                self._updates.append((leader, group, tensors))
        self._averages = []
        for run in runs_of(learner.ema_decay for learner in learners):
            if (decay := learners[run.start].ema_decay) is not None:
                emas = zip(*(learner.networks()["ema"].parameters() for learner in learners[run]), strict=True)
                pairs = zip(map(gather_into_one, emas), self._values, strict=True)
                self._averages += [(ema, values[run], 1 - decay) for ema, values in pairs]

    def train_step(self, step: Step) -> None:
        first = self.learners[0]
        reseed(step.network_seed, first.device)
        features = first.network.classifier_inputs(first.network.features(step.inputs[first.need]))
        inputs, (cells, classes, depth) = features.flatten(0, -2), self._values[0].shape
        outputs = inputs @ self._values[0].view(-1, depth).T
        by_cell = outputs.view(*features.shape[:-1], cells, classes).movedim(-2, 0)
        gradients = by_cell.new_empty(by_cell.shape)
        biases = self._values[1].view(cells, *[1] * (by_cell.ndim - 2), classes) if len(self._values) > 1 else 0
        torch.add(by_cell, biases, out=gradients)  # which also gives each cell's outputs a block of their own
        for run, loss in self._losses:
            loss.replace_by_gradients(gradients[run], step)
        if len(self._values) > 1:  # cell by cell, so that its rounding does not depend on the stack's size
            torch.sum(gradients.flatten(1, -2), dim=1, out=self._gradients[1])
        by_cell.copy_(gradients)  # in place of the outputs, which are no longer needed
        torch.mm(outputs.T, inputs, out=self._gradients[0].view(-1, depth))
        for learner in self.learners:
            if learner.recipe.clip_norm:
                torch.nn.utils.clip_grad_norm_(learner.network.parameters(), learner.recipe.clip_norm)
        for counts in self._counts:
            counts.add_(1)
        for leader, group, tensors in self._updates:
            fused_step(leader.recipe.optimizer, group, leader.schedule(step), tensors)
        for ema, values, weight in self._averages:
            ema.lerp_(values, weight)
