"""The whole way from pixels to logits in one module, which computes what a cell's evaluation computed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError, refusing, some
from ..base.labels import MOST_DENSE_ENTRIES, Entries, from_entries
from ..method.interface import Method
from ..method.objective import Setup, bind, build_head
from ..method.registry import METHODS
from ..models.backbone import NOT_FETCHED, Backbone
from ..models.network import Network
from ..models.scaling import Scaling
from ..models.stages import CutBackbone, Layout
from ..training.hardware import autocast, choose_precision
from .folder import MANIFEST, WEIGHTS, Borrowed, Manifest, read_weights

PREPARED = "prepared."
"""Marks the weights that are arrays of a method's `prepared`."""
_LARGEST_HALF = 65504
_PATTERN_TOLERANCE = 5e-3
"""Float32 logits differ by about 1e-5 between CPUs."""


class Scorer(nn.Module):
    """Built with blank weights, from a manifest alone. It reads no file and downloads nothing."""

    def __init__(self, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        design, backbone = manifest.architecture, _backbone(manifest)
        self.precision, self.cached = torch.float32, design.cached_features
        self.scaled_per_image = design.scaled_per_image
        self.takes_pixels = bool(design.borrowed and _find_method(design.borrowed).pixels)
        whole = (backbone.bypassed() if self.takes_pixels else backbone).build(seed=0)
        self.backbone: Any = whole.frozen
        self.layout, self.needs_maps = whole.layout, False
        head = pool = None
        if design.borrowed:
            method = _find_method(design.borrowed)
            self.needs_maps, setup = method.needs_maps, _setup(manifest, design.borrowed, backbone, tensors)
            head = deployed(build_head(method, design.borrowed.options, setup))
            pool = bind(method.pooling, setup.values_for(method, design.borrowed.options))
        depth = design.map_shape[0]
        classifier = None if head is not None else nn.Linear(depth, len(manifest.classes), design.bias)
        self.network = Network(CutBackbone(None, None, (), Layout()), classifier, pool, 0.0, head)
        self.pixel_mean = nn.Buffer(255 * torch.tensor(backbone.mean).view(3, 1, 1), persistent=False)
        self.pixel_std = nn.Buffer(255 * torch.tensor(backbone.std).view(3, 1, 1), persistent=False)
        self.feature_mean = nn.Buffer(torch.zeros(depth), persistent=self.cached)
        self.feature_scale = nn.Buffer(torch.ones(depth if self.scaled_per_image else ()), persistent=self.cached)
        self.slopes = nn.Buffer(torch.ones(len(manifest.classes)), persistent=design.calibrated)
        self.offsets = nn.Buffer(torch.zeros(len(manifest.classes)), persistent=design.calibrated)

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


def _find_method(borrowed: Borrowed) -> Method:
    if borrowed.method not in METHODS.all():
        fix = "Upgrade plbench" if borrowed.built_in else "Give the file that defines it with --plugin FILE"
        raise InputError(f"This model needs the code of the head or pooling of the method {borrowed.method!r}. {fix}.")
    return METHODS.get(borrowed.method)


def usable_precision(name: str, device: torch.device) -> torch.dtype:
    """The named precision where the device computes in it. Emulated, it would be several times slower than float32."""
    precision = getattr(torch, name)
    is_native = precision == choose_precision("auto", device) or (name == "float16" and device.type == "cuda")
    return precision if is_native else torch.float32


def _backbone(manifest: Manifest) -> Backbone:
    design, steps = manifest.architecture, manifest.preprocessing
    blank = Backbone.of_features(design.map_shape[0])
    if steps is None:
        return blank
    named = replace(blank, name=design.backbone, weights_hash=NOT_FETCHED, map_shape=list(design.map_shape))
    return replace(named, image_size=steps.size, mean=list(steps.mean), std=list(steps.std))


def _setup(manifest: Manifest, borrowed: Borrowed, backbone: Backbone, tensors: Mapping[str, Tensor]) -> Setup:
    arrays = {name.removeprefix(PREPARED): tensors[name].numpy() for name in tensors if name.startswith(PREPARED)}
    shape, no_entries = (borrowed.num_images, len(manifest.classes)), Entries(*np.zeros((3, 0), np.int32))
    return Setup(
        train_labels=from_entries(no_entries, shape, sparse=math.prod(shape) > MOST_DENSE_ENTRIES),
        prior=None if borrowed.prior is None else torch.tensor(borrowed.prior),
        annotation=borrowed.annotation,
        class_names=tuple(manifest.classes),
        num_features=backbone.map_shape[0],
        num_epochs=borrowed.num_epochs,
        initial_bias=borrowed.initial_bias,
        scaled_per_image=manifest.architecture.scaled_per_image,
        prepared={**borrowed.prepared, **arrays},
        backbone=backbone,
    )


def open_scorer(folder: Path, manifest: Manifest) -> Scorer:
    """On the CPU, in float32."""
    tensors, borrowed = read_weights(folder, manifest), manifest.architecture.borrowed
    has_plugin = borrowed and not borrowed.built_in
    fix = "Give --plugin the file as it was, or export again." if has_plugin else "Export it again."
    with refusing(f"{folder} does not fit the code that would run it", fix):
        scorer = build_scorer(manifest, tensors)
        logits, expected = torch.tensor(pattern_logits(scorer, manifest)), torch.tensor(manifest.pattern_logits)
    if logits.shape != expected.shape or not torch.allclose(logits, expected, rtol=1e-3, atol=_PATTERN_TOLERANCE):
        raise InputError(
            f"{folder} no longer scores its test pattern as it did at export: {MANIFEST} was edited, or the code of "
            f"its backbone or head has changed. {fix}"
        )
    return scorer


def build_scorer(manifest: Manifest, tensors: Mapping[str, Tensor]) -> Scorer:
    state = {name: value for name, value in tensors.items() if not name.startswith(PREPARED)}
    with torch.random.fork_rng(devices=[]):
        _refuse_other_shapes(manifest, tensors, state)
        scorer = Scorer(manifest, tensors)
    scorer.load_state_dict(state)
    return scorer.requires_grad_(False).eval().to(memory_format=torch.channels_last)


def pattern_logits(scorer: Scorer, manifest: Manifest) -> list[float]:
    """Of one input that is made from whole numbers, and so is the same everywhere."""
    if manifest.preprocessing is None:
        inputs = scorer.feature_mean + (torch.arange(manifest.architecture.map_shape[0]) % 7 - 3) / scorer.feature_scale
    else:  # coloured bands and checks
        columns = torch.arange(manifest.preprocessing.size)[None] * 32 // manifest.preprocessing.size
        rows = columns.T
        inputs = torch.stack([(rows * 37 + columns * 11) % 256, (rows // 4 ^ columns // 4) * 36, rows * columns % 256])
    with torch.no_grad():
        return scorer(inputs[None])[0].tolist()


def _refuse_other_shapes(manifest: Manifest, tensors: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    """Before any memory is taken, since a few bytes of a manifest could ask for any amount."""
    try:
        with torch.device("meta"):
            shapes = {name: value.shape for name, value in Scorer(manifest, tensors).state_dict().items()}
    except Exception:  # a constructor may need real numbers; any other fault shows again when it has them
        return
    held = {name: value.shape for name, value in state.items()}
    if strays := sorted(name for name in shapes.keys() | held.keys() if shapes.get(name) != held.get(name)):
        raise ValueError(f"{WEIGHTS} and the network differ in {some(strays, 3)}")
