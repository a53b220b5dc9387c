"""A timm model's pooled features, which its classifier takes, as the mean of a feature map.

Some families pool by a plain mean. Others have a norm, an attention pool, a convolution or a class token there.
"""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


def pooled_map(model: Any, features: Any, has_regions: bool) -> Tensor:
    """From the output of `forward_features` to a map [B, D, H, W] whose mean is the model's pooled features.

    Each position holds what the head gives for that position alone, shifted by one vector for the image.
    """
    pooled = model.forward_head(features, pre_logits=True).flatten(1)
    pooled = pooled.to(torch.promote_types(pooled.dtype, torch.float32))[..., None, None]
    if not has_regions:
        return pooled
    side, positions = _each_position(model, features)
    in_training = [layer for layer in model.modules() if layer.training]
    for layer in in_training:  # a BatchNorm in the head must keep the statistics of whole images
        layer.training = False
    regions = model.forward_head(positions, pre_logits=True).to(pooled.dtype)
    for layer in in_training:
        layer.training = True
    regions = regions.reshape(-1, side, side, pooled.shape[1]).permute(0, 3, 1, 2)
    return regions - regions.mean(dim=(2, 3), keepdim=True) + pooled


def _each_position(model: Any, features: Tensor) -> tuple[int, Tensor]:
    """The map's side, and its positions as a batch of B·H·W images that each have one position."""
    if features.ndim == 3:
        # Images are square, so tokens beyond a square number are class tokens or registers.
        side = math.isqrt(features.shape[1] - getattr(model, "num_prefix_tokens", 0))
        prefix = features.shape[1] - side**2
        return side, features[:, prefix:].flatten(0, 1)[:, None].repeat(1, prefix + 1, 1)
    if features.shape[2] != features.shape[3]:  # the channels are last
        return features.shape[1], features.flatten(0, 2)[:, None, None]
    return features.shape[2], features.permute(0, 2, 3, 1).flatten(0, 2)[..., None, None]


def has_regions(model: Any, features: Any) -> bool:
    """False for a model that ends in several maps, or whose head takes a map of only one size."""
    try:
        with torch.no_grad():
            pooled_map(model, features, has_regions=True)
    except (AttributeError, AssertionError, RuntimeError, ValueError):
        return False
    return True


def trace(parts: Mapping[str, nn.Module], run: Callable[[], Any]) -> tuple[list[str], Any]:
    """The names of the parts in the order in which `run` calls them, and its result."""
    names: list[str] = []
    with torch.no_grad(), ExitStack() as hooks:
        for name, part in parts.items():
            hooks.enter_context(part.register_forward_pre_hook(lambda *_, name=name: names.append(name)))
        return names, run()


class Head(nn.Module):
    """`pooled_map` as a last stage. It shares the layers of the model's head, and holds none of the others."""

    def __init__(self, model: Any, features: Any) -> None:
        super().__init__()
        self.has_regions = has_regions(model, features)
        calls, _ = trace(dict(model.named_modules()), lambda: model.forward_head(features, pre_logits=True))
        used = {name.partition(".")[0] for name in calls}
        self.model = copy.copy(model)
        self.model._modules = {name: layer if name in used else None for name, layer in model._modules.items()}
        self.model._parameters, self.model._buffers = dict.fromkeys(model._parameters), dict.fromkeys(model._buffers)

    def forward(self, features: Any) -> Tensor:
        return pooled_map(self.model, features, self.has_regions)
