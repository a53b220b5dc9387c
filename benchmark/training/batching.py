"""Running one loss for the like cells of a stack: under `torch.vmap`, or for each cell alone.

A loss is written for one cell and promises nothing. So before each epoch it is tried on a copy of its state. That shows
whether it is a function of its tensors and buffers alone.
"""

import copy
import functools
import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.console import say
from ..base.errors import describe
from ..method.interface import MASK_REPORTS
from ..method.objective import Objective
from .contract import Step, contained
from .hardware import is_from_loader
from .learner import Learner
from .reports import one_number

State = dict[str, Tensor]
"""A loss's buffers, and its prior."""
Reported = dict[str, Tensor]
_PRIOR = "prior"
_say_once = functools.cache(say)
# vmap runs an operation that it has no rule for in a loop, which is no matter for the user.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented the batching rule")


def loss_key(learner: Learner) -> str:
    """Equal for cells whose losses differ in nothing but their tensors."""
    method, setup = learner.spec.method, learner.spec.setup
    known = {name: getattr(setup, name) for name in ("num_epochs", "num_steps", "initial_bias")}
    known |= {"train_labels": id(setup.train_labels), "prepared": id(setup.prepared)}
    keeps_prior = any(_PRIOR in piece.keys for piece in (method.constructor, method.pooling) if piece)
    return repr((method.name, learner.spec.options, method.asked_for(known), keeps_prior and id(learner)))


def gather_into_one(tensors: Sequence[Tensor]) -> Tensor:
    """Stack the tensors, and make each a view of its place in the result."""
    stacked = torch.stack([tensor.detach() for tensor in tensors])
    for tensor, place in zip(tensors, stacked, strict=True):
        tensor.data = place
    return stacked


class BatchedLoss:
    def __init__(self, learners: Sequence[Learner], losses: Tensor) -> None:
        """`losses` [cells, steps] is where the cells' own are kept."""
        self.learners, self._first, self._losses = learners, learners[0], losses
        self._epoch, self._is_batched = -1, False
        self._stacked: State = {}

    def replace_by_gradients(self, outputs: Tensor, step: Step) -> None:
        """Each cell's classifier's outputs [cells, B, ..., C] become the gradient of its loss with respect to them."""
        if step.epoch != self._epoch:
            self._plan(outputs[0], step)
        if self._is_batched:
            try:
                return self._run_batched(outputs, step)
            except Exception as error:  # a loss with no state may fail at any step; each cell then meets that alone
                self._set_path(f"alone: {_reason(error)}")
        for learner, of_cell in zip(self.learners, outputs, strict=True):
            of_cell.copy_(_gradient_alone(learner, of_cell, step))

    def _set_path(self, path: str) -> None:
        self._is_batched, name = not path.startswith("alone"), self._first.spec.method.name
        for learner in self.learners:
            learner.loss_path = path
        if not (self._is_batched or self._first.spec.method.built_in):
            _say_once(
                f"The loss of {name} runs for each cell {path.rstrip('.')}. That is slower, with the same result."
            )

    def _plan(self, outputs: Tensor, step: Step) -> None:
        self._epoch = step.epoch
        if len(self.learners) == 1:
            return
        if obstacle := self._obstacle(outputs, step):
            return self._set_path(f"alone: {obstacle}")
        # Anew in each epoch, since a loss that ran alone may have put other tensors in its buffers' places.
        states = [_state_of(learner.objective) for learner in self.learners]
        self._stacked = {name: gather_into_one([state[name] for state in states]) for name in states[0]}
        self._set_path("batched")

    def _obstacle(self, outputs: Tensor, step: Step) -> str | None:
        """Whatever keeps the loss from being batched at this step."""
        objective, labels = self._first.objective, step.labels[id(self._first.labels)]
        if objective.hooks:
            return f"it has the hook {objective.hooks[0]}"
        if list(objective.parameters()):
            return "it has parameters"
        if list(objective.buffers()) and "step" in objective.method.reserved:
            return "it has state, and may run other code at each step"
        try:
            trial = copy.copy(objective)
            trial._modules = copy.deepcopy(objective._modules)
            before, state = _python_state(trial), {name: tensor[None] for name, tensor in _state_of(trial).items()}
            with contained():
                loss = torch.func.grad(self._function(trial, step), argnums=1, has_aux=True)
                torch.vmap(loss, (0, 0, 0, None))(state, outputs[None].clone(), labels[None].clone(), step.indices)
            is_changed = _python_state(trial) != before
        except Exception as error:
            return _reason(error)
        return "it keeps state outside its buffers, or draws random numbers" if is_changed else None

    def _function(self, objective: Objective, step: Step) -> Callable[..., tuple[Tensor, Reported]]:
        """The loss and the reports of one cell, as a function of its tensors."""
        first = self._first

        def loss_of(state: State, outputs: Tensor, labels: Tensor, indices: Tensor) -> tuple[Tensor, Reported]:
            reported: Reported = {}

            def report(**values: Any) -> None:
                for name, value in values.items():
                    if value is not None:
                        kept = value.detach().bool() if name in MASK_REPORTS else one_number(name, value)
                        reported[name] = kept if isinstance(kept, Tensor) else outputs.new_full((), kept).detach()

            logits = first.network.logits(outputs)
            weak, *strong = logits.chunk(2) if first.need.strong_view else [logits]
            given = {"epoch": step.epoch, "step": step.number, "indices": indices, "report": report}
            given |= {"logits_strong": strong[0] if strong else None, "prior": state.get(_PRIOR)}
            buffers = {name: value for name, value in state.items() if name != _PRIOR}
            if not buffers:
                return first.rescaled(objective(weak, labels, **given), weak), reported
            loss = torch.func.functional_call(objective, buffers, (weak, labels), given)
            for name, value in buffers.items():
                if value is not state[name]:  # the loss gave the buffer's name to a new tensor
                    state[name].copy_(value.detach())
            return first.rescaled(loss, weak), reported

        return loss_of

    def _run_batched(self, outputs: Tensor, step: Step) -> None:
        masks, leaf = tuple(id(learner.labels) for learner in self.learners), outputs.clone().requires_grad_()
        if masks not in step.labels:
            step.labels[masks] = torch.stack([step.labels[mask] for mask in masks])
        with contained():
            loss = torch.vmap(self._function(self._first.objective, step), (0, 0, 0, None))
            losses, reported = loss(self._stacked, leaf, step.labels[masks], step.indices)
        outputs.copy_(torch.autograd.grad(losses, leaf, torch.ones_like(losses))[0])
        self._losses[:, step.number % self._losses.shape[1]] = losses.detach()
        for place, learner in enumerate(self.learners):
            of_cell = {name: by_cell[place] for name, by_cell in reported.items()}
            learner.reports.add(step.number, step.first_position, **of_cell)


def _reason(error: Exception) -> str:
    if is_from_loader(error):
        raise error
    if "randomness" in str(error):
        return "it draws random numbers"
    if "vmap" in str(error):
        return "it reads a tensor's values, as `.item()`, `if tensor` and a boolean index do"
    return describe(error)[:100]


def _state_of(objective: Objective) -> State:
    prior = objective.arguments.get(_PRIOR)
    return dict(objective.named_buffers()) | ({} if prior is None else {_PRIOR: prior})


def _python_state(objective: Objective) -> list[Any]:
    """Whatever a loss may change that is no buffer."""

    def version(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        return value.tobytes() if isinstance(value, np.ndarray) else repr(value)

    members = [item for module in objective.modules() if module is not objective for item in vars(module).items()]
    attributes = [(name, value) for name, value in members if name not in vars(nn.Module())]
    leaves = torch.utils._pytree.tree_leaves(attributes)
    return [*map(version, leaves), random.getstate(), pickle.dumps(np.random.get_state())]


def _gradient_alone(learner: Learner, outputs: Tensor, step: Step) -> Tensor:
    """Zero once the cell has failed."""
    leaf = outputs.clone().requires_grad_()
    if not learner.failure:
        with learner.guarded():
            logits = learner.network.logits(leaf).unflatten(0, (learner.need.view_count, -1))
            learner.backpropagate_loss({"logits": logits}, step.labels[id(learner.labels)], step)
    return torch.zeros_like(leaf) if learner.failure or leaf.grad is None else leaf.grad
