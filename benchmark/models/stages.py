"""Cutting any backbone into a frozen part, which a cohort runs once, and a part that each cell trains."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import InputError, unknown_name
from .pooling import Head, pooled_map, trace

_STAGE = re.compile(r"(^|\.)((layer|s|stage|denseblock)\d+|(stages|layers|blocks|features)\.\d+)$")


class Features(nn.Module):
    """A timm model up to its last feature map, or with a `head` up to the map of its pooled features."""

    def __init__(self, model: Any, head: Head | None = None) -> None:
        super().__init__()
        self.model, self.has_head, self.has_regions = model, head is not None, bool(head and head.has_regions)

    def forward(self, images: Tensor) -> Tensor:
        features = self.model.forward_features(images)
        return pooled_map(self.model, features, self.has_regions) if self.has_head else features


class _Reached(Exception):
    pass


class Before(Features):
    """A model's own forward pass, stopped at the input of one of its modules."""

    def __init__(self, model: nn.Module, module_name: str) -> None:
        super().__init__(model)
        self.module_name = module_name

    def forward(self, images: Tensor) -> Tensor:
        def stop(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _Reached(inputs[0])

        with self.model.get_submodule(self.module_name).register_forward_pre_hook(stop):
            try:
                return super().forward(images)
            except _Reached as reached:
                return reached.args[0]


@dataclass(frozen=True)
class Layout:
    """How a backbone marks its output, and the way from there to a map [B, D, H, W]."""

    channels_last: bool = False
    prefix_tokens: int = 0

    @staticmethod
    def of(model: Any) -> "Layout":
        return Layout(str(getattr(model, "output_fmt", "")).endswith("NHWC"), getattr(model, "num_prefix_tokens", 0))

    def to_map(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            patches = features[:, self.prefix_tokens :].transpose(1, 2)
            side = round(patches.shape[2] ** 0.5)
            return patches.unflatten(2, (side, side)) if side**2 == patches.shape[2] else patches[..., None]
        return features.permute(0, 3, 1, 2) if self.channels_last else features


def needs_head(model: Any, features: Any) -> bool:
    """Whether the mean of the last map would miss a part of the model, or take a class token for a patch."""
    if not isinstance(features, Tensor) or features.ndim < 3:
        return True
    layout = Layout.of(model)
    features = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        pooled, maps = model.forward_head(features, pre_logits=True), layout.to_map(features)
    if pooled.requires_grad or pooled.shape != maps.shape[:2] or maps.shape[2] != maps.shape[3]:
        return True
    # A plain ViT's class token has passed through no layer that its patches have not.
    class_tokens = [features[:, : 1 + last].mean(dim=1) for last in range(layout.prefix_tokens) if features.ndim == 3]
    return not any(torch.allclose(plain, pooled, atol=1e-5) for plain in (maps.mean(dim=(2, 3)), *class_tokens))


@dataclass(frozen=True)
class CutBackbone:
    frozen: nn.Module | None
    trained: nn.Module | None
    last_stage: tuple[str, ...]
    """The names, within `trained`, of the last stage and what follows it."""
    layout: Layout
    keeps_statistics: bool = False
    """Whether the BatchNorms of `trained` normalise by their stored statistics in training too."""


def cut(model: Any, freeze: str, image_size: int, with_head: bool = False) -> CutBackbone:
    """Freeze the model as a recipe's `freeze` says, such as "stage2" or "stage2+statistics"."""
    place, _, statistics = freeze.partition("+")
    return replace(_cut_after(model, place, image_size, with_head), keeps_statistics=bool(statistics))


def _cut_after(model: Any, freeze: str, image_size: int, with_head: bool) -> CutBackbone:
    """Freeze the model up to and including `freeze`: "none", "stem", "stage1", "stage2", ... or "all"."""
    model.eval()
    if freeze == "all" and not with_head:
        return CutBackbone(Features(model).requires_grad_(False), None, (), Layout.of(model))
    sample = torch.rand(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    names, features = trace(_top_level(model), lambda: model.forward_features(sample))
    head, layout = (Head(model, features), Layout()) if with_head else (None, Layout.of(model))
    whole = Features(model, head)
    stages = [place for place, name in enumerate(names) if _STAGE.search(name)]
    last = stages[-1] if stages else len(names)
    if freeze == "all" or (stages and freeze == f"stage{len(stages)}"):
        return CutBackbone(whole.requires_grad_(False), None, (), layout)
    if freeze == "none":
        _freeze_unused(whole, sample)
        names += [name for name, _ in head.model.named_children()] if head else []
        return CutBackbone(None, whole, tuple(f"model.{name}." for name in names[last:]), layout)
    starts = {"stem" if number == 0 else f"stage{number}": place for number, place in enumerate(stages)}
    if freeze not in starts:
        raise unknown_name("place to freeze this backbone up to", freeze, ["none", *starts, "all"])
    start = starts[freeze]
    frozen, trained = Before(model, names[start]), nn.Sequential(*map(model.get_submodule, names[start:]))
    if head:
        trained.append(head)
    if not _reproduces(frozen, trained, sample, whole):
        raise InputError("This backbone's stages do not run one after another. Use --set freeze=none or freeze=all.")
    model.requires_grad_(False)
    trained.requires_grad_(True)
    return CutBackbone(frozen, trained, tuple(f"{place}." for place in range(last - start, len(trained))), layout)


def _top_level(model: nn.Module) -> dict[str, nn.Module]:
    """Its children by name, with a sequence of stages opened."""
    found: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        parts = {f"{name}.{inner}": part for inner, part in child.named_children()}
        opened = isinstance(child, nn.Sequential | nn.ModuleList) and any(map(_STAGE.search, parts))
        found |= parts if opened and not _STAGE.search(name) else {name: child}
    return found


def _reproduces(frozen: nn.Module, trained: nn.Module, sample: Tensor, whole: nn.Module) -> bool:
    try:
        with torch.no_grad():
            output, expected = trained(frozen(sample)), whole(sample)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return output.shape == expected.shape and torch.allclose(output, expected, rtol=1e-4, atol=1e-6)


def _freeze_unused(model: nn.Module, sample: Tensor) -> None:
    """What is left of the model's own head gets no gradient, which DDP would wait for."""
    with torch.enable_grad():
        model(sample).sum().backward()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None)
        parameter.grad = None
