"""What a cell's loss holds, which decides whether it can share a call with another cell's."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from ..method.objective import Objective
from .learner import Learner
from .per_cell import PerCell

Slot = tuple[dict[str, Any], str]
"""Where an objective keeps a value: a dict, and the key in it."""
_COMPARED = ("prior", "class_names", "num_features", "num_epochs", "num_steps", "initial_bias")
"""Of a setup, the tensors and numbers, and what is equal throughout a cohort. The rest must be one object."""
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def loss_key(learner: Learner) -> str:
    """Equal for cells whose losses differ in nothing but their `tensors` and `numbers`."""
    method, setup, objective = learner.spec.method, learner.spec.setup, learner.objective
    held = [(name, holder[name]) for holder, name in _attributes(objective)]
    # What a constructor has put in a closure or another object cannot be compared, so its arguments must be.
    is_opaque = any(not isinstance(value, int | float | str | Tensor | None) for _, value in held)
    keeps_prior = any("prior" in piece.keys for piece in (method.constructor, method.pooling) if piece)
    held += [(name, holder[name]) for holder, name in _hyperparameters(objective)]
    return repr(
        (
            method.name,
            {name: id(value) for name, value in method.asked_for(vars(setup)).items() if name not in _COMPARED},
            keeps_prior and id(learner),
            is_opaque and (learner.spec.options, setup.num_epochs, setup.num_steps, setup.initial_bias),
            [type(module).__name__ for module in objective.modules()],
            [(name, type(value) if _is_number(value) else _content(value)) for name, value in held],
            [(name, holder[name].shape, holder[name].dtype) for holder, name in tensors(objective)],
        )
    )


def tensors(objective: Objective) -> list[Slot]:
    """Its buffers, and its prior."""
    slots: list[Slot] = [(module._buffers, name) for module in objective.modules() for name in module._buffers]
    slots += [(objective.arguments, name) for name, key in objective.method.step.keys.items() if key == "prior"]
    return [(holder, name) for holder, name in slots if holder[name] is not None]


def numbers(objective: Objective) -> list[Slot]:
    return [slot for slot in (*_attributes(objective), *_hyperparameters(objective)) if _is_number(slot[0][slot[1]])]


def python_state(objective: Objective) -> list[Any]:
    """Whatever a loss may change in itself, but for the values of its buffers. A pickle shows what a repr omits."""
    held = [(name, _content(holder[name], _version, cloudpickle.dumps)) for holder, name in _attributes(objective)]
    return [*held, *(name for _, name in tensors(objective))]


def has_aliases(objective: Objective) -> bool:
    """Whether one of its `tensors` goes by another name too."""
    held = [id(holder[name]) for holder, name in (*tensors(objective), *_attributes(objective))]
    return any(held.count(id(holder[name])) > 1 for holder, name in tensors(objective))


def copy_of(objective: Objective) -> Objective:
    """It has the same `tensors`, until others are put in their slots."""
    result, kept = copy.copy(objective), [holder[name] for holder, name in tensors(objective)]
    result._modules = copy.deepcopy(objective._modules, {id(tensor): tensor for tensor in kept})
    result.arguments = dict(objective.arguments)
    result.pool = objective.pool and functools.partial(objective.pool)  # with keywords of its own
    return result


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _attributes(objective: Objective) -> list[Slot]:
    modules = [module for module in objective.modules() if module is not objective]
    return [(vars(module), name) for module in modules for name in vars(module) if name not in _OF_EVERY_MODULE]


def _hyperparameters(objective: Objective) -> list[Slot]:
    """Of its step and its pooling, with the numbers of their setup, such as `num_epochs`."""
    method, slots = objective.method, [(vars(objective), "weight")]
    for piece, given in ((method.step, objective.arguments), (method.pooling, getattr(objective.pool, "keywords", {}))):
        slots += [
            (given, name) for name in given if piece and (piece.keys[name] in method.options or _is_number(given[name]))
        ]
    return slots


def _version(tensor: Tensor) -> Any:
    return id(tensor), tensor._version


def _values(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype, hash(tensor.detach().double().cpu().numpy().tobytes())


def _without_addresses(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _content(
    value: Any, of_tensor: Callable[[Tensor], Any] = _values, of_other: Callable[[Any], Any] = _without_addresses
) -> Any:
    def of_leaf(leaf: Any) -> Any:
        if type(leaf) is PerCell:
            return leaf.of_cells
        if isinstance(leaf, Tensor):
            return of_tensor(leaf)
        return hash(leaf.tobytes()) if isinstance(leaf, np.ndarray) else of_other(leaf)

    return torch.utils._pytree.tree_map(of_leaf, value)
