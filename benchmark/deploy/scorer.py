"""The whole way from pixels to logits in one module, which computes what a cell's evaluation computed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.labels import MOST_DENSE_ENTRIES, Labels
from ..method.interface import Method
from ..method.objective import Setup, bind, build_head
from ..method.registry import METHODS
from ..models import clip
from ..models.backbone import UNTRAINED, Backbone
from ..models.network import Network
from ..models.scaling import Scaling
from ..models.stages import CutBackbone, Layout
from ..training.hardware import autocast, choose_precision
from .folder import Borrowed, Manifest

PREPARED = "prepared."
"""Marks the weights that are arrays of a method's `prepared`."""
_LARGEST_HALF = 65504


class Scorer(nn.Module):
    """Built with blank weights, from a manifest alone. It reads no file and downloads nothing."""

    pixel_mean: Tensor
    pixel_std: Tensor
    feature_mean: Tensor
    feature_scale: Tensor
    slopes: Tensor
    offsets: Tensor

    def __init__(self, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        design, backbone = manifest.architecture, _backbone(manifest)
        self.precision, self.cached = torch.float32, design.cached_features
        self.scaled_per_image = design.scaled_per_image
        whole = backbone.build(seed=0)
        self.backbone: Any = whole.frozen
        self.layout, self.needs_maps = whole.layout, False
        head = pool = None
        if design.borrowed:
            method = find_method(design.borrowed)
            self.needs_maps, setup = method.needs_maps, _setup(manifest, design.borrowed, backbone, tensors)
            head = deployed(build_head(method, design.borrowed.options, setup))
            pool = bind(method.pooling, setup.values_for(method, design.borrowed.options))
        depth = design.map_shape[0]
        classifier = None if head is not None else nn.Linear(depth, len(manifest.classes), design.bias)
        self.network = Network(CutBackbone(None, None, (), Layout()), classifier, pool, 0.0, head)
        for name, values in (("pixel_mean", backbone.mean), ("pixel_std", backbone.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)
        if self.cached:
            self.register_buffer("feature_mean", torch.zeros(depth))
            self.register_buffer("feature_scale", torch.ones(depth if self.scaled_per_image else ()))
        self.register_buffer("slopes", torch.ones(len(manifest.classes)), persistent=design.calibrated)
        self.register_buffer("offsets", torch.zeros(len(manifest.classes)), persistent=design.calibrated)

    def forward(self, pixels: Tensor) -> Tensor:
        """RGB pixels [B, 3, S, S] from 0 to 255, or given features [B, D], to logits [B, C]."""
        return self.logits(self.maps(pixels), self.precision)

    def maps(self, pixels: Tensor) -> Tensor:
        """The backbone's last feature map [B, D, H, W]."""
        if pixels.ndim == 2:
            return pixels[..., None, None]
        inputs = ((pixels - self.pixel_mean) / self.pixel_std).contiguous(memory_format=torch.channels_last)
        with autocast(pixels.device, self.precision):
            return self.layout.to_map(self.backbone(inputs))

    def logits(self, maps: Tensor, precision: torch.dtype) -> Tensor:
        features = self._as_cached(maps) if self.cached else maps
        with autocast(maps.device, precision):
            return self.network(features)["logits"] * self.slopes + self.offsets

    def class_maps(self, maps: Tensor) -> Tensor:
        """A linear classifier's logits at every position, [B, C, H, W]."""
        features = maps.float().permute(0, 2, 3, 1)
        return self.network.classifier(self._centred(features) if self.cached else features).permute(0, 3, 1, 2)

    def _as_cached(self, maps: Tensor) -> Tensor:
        values = maps.float().permute(0, 2, 3, 1)
        if not self.needs_maps:
            return self._centred(values.mean(dim=(1, 2)))
        return self._centred(values.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()).permute(0, 3, 1, 2)

    def _centred(self, features: Tensor) -> Tensor:
        return Scaling(self.feature_mean, self.feature_scale, self.scaled_per_image).apply(features)


def deployed(head: Any) -> Any:
    """A head may give, by `deployed()`, a simpler module with the same logits to be exported in its place."""
    if not hasattr(head, "deployed"):
        return head
    with torch.no_grad():
        simpler = head.deployed()
    simpler.pooled = head.pooled
    return simpler


def find_method(borrowed: Borrowed) -> Method:
    if borrowed.method not in METHODS.all():
        fix = "Upgrade plbench" if borrowed.built_in else "Give the file that defines it with --plugin FILE"
        raise InputError(
            f"This model needs the head or pooling of the method {borrowed.method!r}, which is code. {fix}."
        )
    return METHODS.get(borrowed.method)


def usable_precision(name: str, device: torch.device) -> torch.dtype:
    """The named precision where the device computes in it. Emulated, it would be several times slower than float32."""
    precision = getattr(torch, name)
    is_native = precision == choose_precision("auto", device) or (name == "float16" and device.type == "cuda")
    return precision if is_native else torch.float32


def pattern(size: int) -> Tensor:
    """One image of coloured bands and checks, [1, 3, S, S], from whole numbers so that it is the same everywhere."""
    steps = torch.arange(size) * 32 // size
    rows, columns = steps[:, None], steps[None, :]
    return torch.stack([(rows * 37 + columns * 11) % 256, (rows // 4 ^ columns // 4) * 36, rows * columns % 256])[None]


def _backbone(manifest: Manifest) -> Backbone:
    if manifest.preprocessing is None:
        return Backbone.of_features(manifest.architecture.map_shape[0])
    if manifest.architecture.backbone.startswith("clip-") and not clip.is_installed():
        raise InputError(clip.INSTALL)
    return Backbone(
        name=manifest.architecture.backbone,
        image_size=manifest.preprocessing.size,
        freeze="all",
        weights_file=None,
        weights_hash=UNTRAINED,
        mean=list(manifest.preprocessing.mean),
        std=list(manifest.preprocessing.std),
        map_shape=list(manifest.architecture.map_shape),
        frozen_flops=0,
        trained_flops=0,
        trained_parameters=0,
    )


def _setup(manifest: Manifest, borrowed: Borrowed, backbone: Backbone, tensors: Mapping[str, Tensor]) -> Setup:
    arrays = {
        name.removeprefix(PREPARED): value.numpy() for name, value in tensors.items() if name.startswith(PREPARED)
    }
    return Setup(
        train_labels=_blank_labels(borrowed.num_images, len(manifest.classes)),
        prior=None if borrowed.prior is None else torch.tensor(borrowed.prior),
        class_names=tuple(manifest.classes),
        num_features=backbone.map_shape[0],
        num_epochs=borrowed.num_epochs,
        initial_bias=borrowed.initial_bias,
        scaled_per_image=manifest.architecture.scaled_per_image,
        prepared={**borrowed.prepared, **arrays},
        backbone=backbone,
    )


def _blank_labels(images: int, classes: int) -> Labels:
    if images * classes <= MOST_DENSE_ENTRIES:
        return np.zeros((images, classes), np.int8)
    from scipy.sparse import csr_array

    return csr_array((images, classes), dtype=np.int8)
