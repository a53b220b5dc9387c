"""Recomputing a backbone's activations in the backward pass, which trades a third more time for most of its memory."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
        block.forward = functools.partial(_checkpointed, block, block.forward)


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


def _checkpointed(block: nn.Module, forward: Any, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    contexts = nullcontext(), _on_copies_of_buffers(block)  # of the first pass and the second
    return checkpoint(forward, *arguments, use_reentrant=False, context_fn=lambda: contexts, **keywords)


@contextmanager
def _on_copies_of_buffers(block: nn.Module) -> Iterator[None]:
    """Or else the second pass would update the running statistics again."""
    originals = [(module, dict(module.named_buffers(recurse=False))) for module in block.modules()]
    for module, buffers in originals:
        module._buffers.update({name: buffer.clone() for name, buffer in buffers.items()})
    try:
        yield
    finally:
        for module, buffers in originals:
            module._buffers.update(buffers)
