"""Running one loss for the like cells of a stack: under `torch.vmap`, or for each cell alone.

A loss is written for one cell and promises nothing. So each call is watched, and undone unless the loss proves to be a
function of its tensors and numbers alone. Cells that cannot share a call are divided. A built-in loss is watched only
once: its second call is recorded, and the later ones replay it.
"""

import functools
import itertools
import random
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.console import say
from ..base.errors import describe
from ..method.interface import MASK_REPORTS
from .contract import Step, contained
from .hardware import is_from_loader
from .learner import Learner
from .loss_state import copy_of, has_aliases, loss_key, numbers, python_state, tensors
from .per_cell import Call, Disagreement, PerCell
from .replay import Recording
from .reports import one_number

Results = tuple[Tensor, Tensor, dict[str, Tensor]]
"""The losses, their gradients and the reports, each with a row for each cell."""
_STEPS_WORTH_RECORDING, _MOST_RECORDED_OUTPUTS = 8, 2**19
"""A recording holds all its tensors at once while it is made, and with large ones it would gain nothing."""
_MOST_WATCHED_STATE = 2**17
"""Numbers in a cell's buffers. A watched call copies them, which for more would cost more than sharing saves."""
_say_once = functools.cache(say)
# vmap runs an operation that it has no rule for in a loop, which is no matter for the user.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented the batching rule")


def gather_into_one(tensors: Sequence[Tensor]) -> Tensor:
    """Stack the tensors, and make each a view of its place in the result."""
    stacked = torch.stack([tensor.detach() for tensor in tensors])
    for tensor, place in zip(tensors, stacked, strict=True):
        tensor.data = place
    return stacked


def runs_of(keys: Iterable[Any]) -> list[slice]:
    """The stretches of neighbours that are equal."""
    ends = itertools.accumulate(len(list(members)) for _, members in itertools.groupby(keys))
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]


def numbers_of(learner: Learner) -> list[float]:
    return [holder[name] for holder, name in numbers(learner.objective)]


class _Obstacle(Exception):
    """Why a loss cannot run for several cells at once."""


class _SharedCall:
    """The loss of cells that have one `loss_key`, on a copy of the first one's objective."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self.learners, self.call = learners, Call(learners[0].device)
        self.objective = copy_of(learners[0].objective)
        self._slots, self._places = tensors(self.objective), torch.arange(len(learners), device=learners[0].device)
        by_number = zip(*map(numbers_of, learners), strict=True)
        for (holder, name), values in zip(numbers(self.objective), by_number, strict=True):
            holder[name] = self.call.number(values)
        self._recordings: dict[int, tuple[Recording, list[str]]] = {}
        self.varies = any(numbers_of(learner) != numbers_of(learners[0]) for learner in learners)

    def run(self, state: Sequence[Tensor], outputs: Tensor, labels: Tensor, step: Step) -> Results:
        """All tensors have a row for each cell, but `labels` may be one [B, C] for all."""
        first, leaf, reported = self.learners[0], outputs.detach().requires_grad_(), dict[str, Tensor]()

        def report(**values: Any) -> None:
            for name, value in values.items():
                if value is not None:
                    value = self.call.tensor(value.of_cells, [outputs]) if type(value) is PerCell else value
                    kept = value.detach().bool() if name in MASK_REPORTS else one_number(name, value)
                    reported[name] = kept if isinstance(kept, Tensor) else outputs.new_full((), kept)

        def loss_of(outputs: Tensor, *others: Tensor) -> Any:
            rest = iter(others)
            own_labels = labels if labels.ndim == 2 else next(rest)
            if self.varies:
                self.call.place = next(rest)
            placed = list(zip(self._slots, rest, strict=True))
            for (holder, name), tensor in placed:
                holder[name] = tensor
            logits = pool(outputs.permute(0, 3, 1, 2)) if (pool := self.objective.pool) else outputs
            weak, strong = logits.chunk(2) if first.need.strong_view else (logits, None)
            given = {"epoch": step.epoch, "step": step.number, "indices": step.indices, "report": report}
            loss = first.rescaled(self.objective(weak, own_labels, logits_strong=strong, **given), weak)
            for (holder, name), tensor in placed:
                if holder[name] is not tensor:  # the loss gave the buffer's name to a new tensor
                    tensor.copy_(holder[name].detach())
            return (loss, *reported.values()) if reported else loss

        # Every further argument and result makes the call slower.
        others = [*([] if labels.ndim == 2 else [labels]), *([self._places] if self.varies else []), *state]
        with contained():
            results = torch.vmap(loss_of)(leaf, *others)
        if self.call.answers:
            raise Disagreement
        losses, *values = results if reported else [results]
        (gradients,) = torch.autograd.grad(losses, leaf, torch.ones_like(losses))
        return losses.detach(), gradients, dict(zip(reported, values, strict=True))

    def replay(self, state: Sequence[Tensor], outputs: Tensor, labels: Tensor, step: Step) -> Results:
        """As `run`, from a recording of the first call with a batch of this size."""
        inputs, size = [outputs, labels, step.indices, *state], len(step.indices)
        if size not in self._recordings:
            with Recording(inputs, [self._places, *self.call.tables.values()]) as recording:
                losses, gradients, reported = self.run(state, outputs, labels, step)
            recording.end([losses, gradients, *reported.values()])
            self._recordings[size] = recording, list(reported)
            return losses, gradients, reported
        recording, names = self._recordings[size]
        if not recording.is_complete:
            return self.run(state, outputs, labels, step)
        losses, gradients, *values = recording.replay(inputs)
        return losses, gradients, dict(zip(names, values, strict=True))


class BatchedLoss:
    def __init__(self, learners: Sequence[Learner], losses: Tensor, may_share_labels: bool = True) -> None:
        """`losses` [cells, steps] is where the cells' own are kept."""
        self.learners, self._first, self._losses = learners, learners[0], losses
        self._masks = tuple(id(learner.labels) for learner in learners)
        # Trials have one mask, and whatever a loss computes from it alone is then computed once.
        self._shares_labels = may_share_labels and len(set(self._masks)) == 1
        method = self._first.spec.method
        # Only a built-in loss is known to take its course from nothing but the epoch and its numbers.
        self._is_steady = method.source.is_ours and "step" not in method.reserved
        is_worth_it = "epoch" not in method.reserved or self._first.steps_per_epoch >= _STEPS_WORTH_RECORDING
        self._is_replayed = self._is_steady and is_worth_it
        self._epoch, self._watched_sizes = -1, set[int]()
        self._shared: _SharedCall | None = None
        self._parts: list[tuple[slice, BatchedLoss]] = []

    def replace_by_gradients(self, outputs: Tensor, step: Step) -> None:
        """Each cell's classifier's outputs [cells, B, ..., C] become the gradient of its loss with respect to them."""
        if step.epoch != self._epoch:
            self._epoch, self._reports = step.epoch, dict[str, Tensor]()
            if not (self._shared and self._is_replayed) or "epoch" in self._first.spec.method.reserved:
                self._plan()
        if self._shared:
            try:
                return self._run(self._shared, outputs, step)
            except Exception as error:  # which may come at any step
                self._fall_back(self._shared, error)
        if len(self.learners) == 1:
            outputs[0] = _gradient_alone(self._first, outputs[0], step)
        for run, part in self._parts:
            part.replace_by_gradients(outputs[run], step)

    def _plan(self) -> None:
        """Anew in each epoch, since a loss that ran alone may have changed its attributes and replaced its buffers."""
        self._watched_sizes, self._shared = set(), None
        if len(self.learners) == 1 and not self._is_replayed:
            return
        if len(runs := runs_of(map(loss_key, self.learners))) > 1:
            return self._divide(runs)
        try:
            _refuse_unfit(self._first, self._is_steady)
            self._shared = _SharedCall(self.learners)
        except Exception as error:
            return self._divide(runs_of(self.learners), _reason(error))
        states = [[holder[name] for holder, name in tensors(learner.objective)] for learner in self.learners]
        self._state = [gather_into_one(of_cells) for of_cells in zip(*states, strict=True)]
        for learner in self.learners if len(self.learners) > 1 else ():
            learner.loss_path = "batched"

    def _fall_back(self, shared: _SharedCall, error: Exception) -> None:
        self._shared, answers = None, shared.call.answers
        reason = _reason(Disagreement() if answers else error)
        if answers:
            self._divide(runs_of(answers), reason)
        elif self._shares_labels and len(self.learners) > 1:  # it may write a cell's own values into the labels
            self._parts = [(slice(None), BatchedLoss(self.learners, self._losses, may_share_labels=False))]
        else:
            self._divide(runs_of(map(numbers_of, self.learners) if shared.varies else self.learners), reason)

    def _divide(self, runs: Sequence[slice], reason: str = "") -> None:
        if len(self.learners) == 1:
            return
        self._parts = [(run, BatchedLoss(self.learners[run], self._losses[run], self._shares_labels)) for run in runs]
        for learner in (part.learners[0] for _, part in self._parts if len(part.learners) == 1):
            learner.loss_path, method = f"alone: {reason}" if reason else "alone", learner.spec.method
            if reason and not method.built_in:
                sentence = f"In some or all epochs, the loss of {method.name} runs {learner.loss_path.rstrip('.')}."
                _say_once(f"{sentence} That is slower, with the same result.")

    def _run(self, shared: _SharedCall, outputs: Tensor, step: Step) -> None:
        if self._masks not in step.labels and not self._shares_labels:
            step.labels[self._masks] = torch.stack([step.labels[mask] for mask in self._masks])
        labels = step.labels[self._masks[0] if self._shares_labels else self._masks]
        # An epoch's last batch is watched too, since its size may lead to other code.
        if self._is_steady and len(step.indices) in self._watched_sizes:
            run = shared.replay if self._is_replayed and outputs.numel() <= _MOST_RECORDED_OUTPUTS else shared.run
            losses, gradients, reported = run(self._state, outputs, labels, step)
        else:
            losses, gradients, reported = self._watch(shared, outputs, labels, step)
        column = step.number % self._losses.shape[1]
        rows = slice(step.first_position, step.first_position + len(step.indices))
        for name, values in reported.items():
            if name not in self._reports and self._first.reports.keeps(name):
                self._reports[name] = gather_into_one([learner.reports.table(name) for learner in self.learners])
            if name in self._reports:
                self._reports[name][:, rows if name in MASK_REPORTS else column] = values
        self._losses[:, column] = losses
        outputs.copy_(gradients)

    def _watch(self, shared: _SharedCall, outputs: Tensor, labels: Tensor, step: Step) -> Results:
        state, before = [tensor.clone() for tensor in self._state], (python_state(shared.objective), _random_state())
        losses, gradients, reported = shared.run(state, outputs, labels, step)
        if (python_state(shared.objective), _random_state()) != before:
            raise _Obstacle("it keeps state outside its buffers, or draws random numbers")
        # Nothing can hide from `type(gamma)` that it is no float, so a plugin is checked against its plain numbers.
        is_doubtful = shared.varies and not self._first.spec.method.built_in
        for place in (0, -1) if is_doubtful and len(step.indices) not in self._watched_sizes else ():
            of_cell = [tensor[place][None].clone() for tensor in (outputs, *self._state)]
            own_labels = step.labels[self._masks[place]][None]
            expected = _SharedCall([self.learners[place]]).run(of_cell[1:], of_cell[0], own_labels, step)[1][0]
            if (gradients[place] - expected).abs().nan_to_num(torch.inf).max() > 1e-5 * expected.abs().max():
                raise _Obstacle("it needs its hyperparameters as plain numbers")
        for kept, tensor in zip(self._state, state, strict=True):
            kept.copy_(tensor)
        self._watched_sizes.add(len(step.indices))
        return losses, gradients, reported


def _refuse_unfit(learner: Learner, is_steady: bool) -> None:
    objective = learner.objective
    if objective.hooks:
        raise _Obstacle(f"it has the hook {objective.hooks[0]}")
    if list(objective.parameters()):
        raise _Obstacle("it has parameters")
    if has_aliases(objective):
        raise _Obstacle("it has two names for one buffer")
    if not is_steady and sum(buffer.numel() for buffer in objective.buffers()) > _MOST_WATCHED_STATE:
        raise _Obstacle("its buffers are large")


def _random_state() -> Any:
    _, keys, *position = np.random.get_state()
    return random.getstate(), keys.tobytes(), position  # type: ignore[attr-defined]


def _reason(error: Exception) -> str:
    if is_from_loader(error):
        raise error
    if isinstance(error, _Obstacle):
        return str(error)
    if isinstance(error, Disagreement) or PerCell.__name__ in str(error):
        return "it branches on a hyperparameter, or needs it as a plain number"
    if "randomness" in str(error):
        return "it draws random numbers"
    if "vmap" in str(error):
        return "it needs a plain number, as `.item()`, `if tensor`, a boolean index and some of PyTorch's arguments do"
    return describe(error)[:100]


def _gradient_alone(learner: Learner, outputs: Tensor, step: Step) -> Tensor:
    """Zero once the cell has failed."""
    leaf = outputs.clone().requires_grad_()
    if not learner.failure:
        with learner.guarded():
            logits = learner.network.logits(leaf).unflatten(0, (learner.need.view_count, -1))
            learner.backpropagate_loss({"logits": logits}, step.labels[id(learner.labels)], step)
    return torch.zeros_like(leaf) if learner.failure or leaf.grad is None else leaf.grad
