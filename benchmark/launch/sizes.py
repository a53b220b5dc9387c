"""The size of a method's head and of its state, found by building them."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..method.interface import Piece
from ..method.objective import Objective, build_head
from ..planning.cells import Cell
from ..training.contract import contained
from ..training.hardware import keeping_random_state

T = TypeVar("T")
_MAP_ENTRY = 1e3
"""The operations that an entry of a class map is priced at."""
_SAMPLED_ROWS = 1009
"""A prime, by which a tensor that grows with the training images is told from the others."""
_measured: dict[str, Any] = {}


class HeadSize(NamedTuple):
    work: float
    """For one image."""
    parameters: int
    """Those that train."""
    fixed_bytes: int = 0
    """Of its buffers and frozen parameters."""
    activations: int = 0
    """The most numbers that it holds at once in a step."""


class StateSize(NamedTuple):
    bytes: int = 0
    """Of its buffers, and of its parameters with their gradients and moments."""
    networks: int = 0
    """Those that it trains beside the cell's own."""


def head_size(cell: Cell, images: int | None = None) -> HeadSize:
    """Of the method's own head, or else of the classifier, in a step of so many `images` or of a batch."""
    depth, height, width = cell.backbone.map_shape
    classes, images = len(cell.data.dataset.classes), images or cell.recipe.batch_size
    positions = height * width if cell.need.maps else 1
    work = classes * (2 * depth * positions + _MAP_ENTRY * (positions - 1))
    linear = HeadSize(work, depth * classes, activations=4 * images * positions * (depth + classes))
    # A built-in solved head on pooled features is linear too, and measuring one would import for two seconds.
    if cell.method.head is None or (cell.method.built_in and cell.method.pooled and not cell.method.trains):
        return linear
    if cell.method.pixels:  # a guess: the backbone on the image, and on two crops of it
        return HeadSize(3 * (cell.backbone.frozen_flops + cell.backbone.trained_flops), 0)
    return _once(cell, cell.method.head, images, lambda: _measure_head(cell, images), guess=linear)


def state_size(cell: Cell) -> StateSize:
    """Of the method's loss."""
    if cell.method.constructor is None:
        return StateSize()
    table = StateSize(cell.mask.labels.size)
    if "teacher_features" in cell.method.reserved:  # which only training computes
        return table
    return _once(cell, cell.method.constructor, cell.mask.labels.shape[0], lambda: _measure_state(cell), guess=table)


def _once(cell: Cell, piece: Piece, images: int, measure: Callable[[], T], guess: T) -> T:
    """Trials that differ only in real-valued hyperparameters are taken to have one size."""
    sizing = {name: value for name, value in piece.arguments(cell.options).items() if not isinstance(value, float)}
    shapes = cell.backbone.map_shape, len(cell.data.dataset.classes), images
    key = repr((piece.target, cell.source_hash, sizing, shapes, type(guess)))
    if key not in _measured:
        try:
            with keeping_random_state(), contained(), redirect_stdout(StringIO()):
                _measured[key] = measure()
        except Exception:  # its cell will meet the error, if it is one
            _measured[key] = guess
    return _measured[key]


def _measure_head(cell: Cell, images: int) -> HeadSize:
    """Counted on tensors that hold no values."""
    from torch.utils.flop_counter import FlopCounterMode

    head: Any = build_head(cell.method, cell.options, cell.setup())
    shape = cell.backbone.map_shape if cell.need.maps else cell.backbone.map_shape[:1]
    features = torch.empty(images, *shape, device="meta", requires_grad=cell.backbone.trained_parameters > 0)
    head.to("meta")
    features = head.summarise(features) if hasattr(head, "summarise") else features
    saved: dict[Any, int] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() // 4

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda _: features)
    with torch.enable_grad(), hooks, FlopCounterMode(display=False) as counter:
        head(features)
    own = [*head.parameters(), *head.buffers()]
    for value in own:
        saved.pop(value.untyped_storage(), None)
    return HeadSize(
        work=counter.get_total_flops() / images,
        parameters=sum(value.numel() for value in own if value.requires_grad),
        fixed_bytes=sum(value.nbytes for value in own if not value.requires_grad),
        activations=sum(saved.values()) + 2 * max(saved.values(), default=0),  # with two gradients on their way
    )


def _measure_state(cell: Cell) -> StateSize:
    """On a sample of the rows, since all of a table may take gigabytes."""
    (images, classes), networks = cell.mask.labels.shape, list[nn.Module]()
    rows = min(images, _SAMPLED_ROWS)

    def new_network() -> nn.Module:
        networks.append(nn.Identity())
        return networks[-1]

    setup = dataclasses.replace(
        cell.setup([0.5] * classes),
        train_labels=cell.mask.labels[:rows],
        new_network=new_network,
        new_optimizer=lambda *_, **__: None,
    )
    objective = Objective(cell.method, cell.options, setup)

    def whole_size(value: Tensor) -> int:
        growth = images / rows if value.numel() % rows == 0 else 1
        return math.ceil(value.nbytes * growth) * (4 if value.requires_grad else 1)

    return StateSize(sum(map(whole_size, [*objective.parameters(), *objective.buffers()])), len(networks))
