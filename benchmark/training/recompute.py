"""Recomputing a backbone's activations in the backward pass, which trades a third more time for most of its memory."""

import functools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..models.backbone import Backbone

_OVERHEAD = 1.15
"""Beyond the saved activations: gradients on their way, workspaces, and the allocator's gaps."""
_KEPT_SHARE = 0.35
"""Of the activations, when only each block's input is kept."""


def activation_bytes(backbone: Backbone, images: int, precision: torch.dtype, recomputed: bool = False) -> int:
    """For one step on one device."""
    return round(backbone.activations * images * precision.itemsize * _OVERHEAD * (_KEPT_SHARE if recomputed else 1))


def recompute_activations(stages: nn.Module) -> None:
    """The gradients and BatchNorm's statistics stay the same, and so do the names in `state_dict`."""
    for block in _blocks(stages):
        kind: Any = type(block)
        block.__class__ = _recomputing(kind)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of a network's sequences that are made of layers, and are not sequences of such members."""
    is_sequence = isinstance(module, nn.Sequential | nn.ModuleList)
    for child in module.children():
        is_stage = isinstance(child, nn.Sequential | nn.ModuleList) and any(map(_has_layers, child))
        if is_sequence and _has_layers(child) and not is_stage and not hasattr(child, "blocks"):
            yield child
        else:
            yield from _blocks(child)


def _has_layers(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


@functools.cache
def _recomputing(kind: Any) -> Any:
    """A subclass. A `forward` set on the block itself would refer to it, and so keep a finished cell in memory."""

    def forward(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        plain = functools.partial(kind.forward, block)
        if not torch.is_grad_enabled():
            return plain(*arguments, **keywords)
        contexts = nullcontext(), _OnCopiesOfBuffers(block)  # of the first pass, and of each later one
        return checkpoint(plain, *arguments, use_reentrant=False, context_fn=lambda: contexts, **keywords)

    return type(kind.__name__, (kind,), {"forward": forward})


class _OnCopiesOfBuffers:
    """Or else a later pass would update the running statistics again."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._originals = [(module, dict(module.named_buffers(recurse=False))) for module in self._block.modules()]
        for module, buffers in self._originals:
            module._buffers.update({name: buffer.clone() for name, buffer in buffers.items()})

    def __exit__(self, *_: object) -> None:
        for module, buffers in self._originals:
            module._buffers.update(buffers)
