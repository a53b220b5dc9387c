"""From a cell's trained network to what its folder holds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..method.interface import Method
from ..method.registry import METHODS
from ..models.backbone import GIVEN_FEATURES
from ..planning.cells import Cell
from ..training.hardware import autocast
from ..training.streams import FeatureStream
from .folder import Architecture, Borrowed, Manifest, Preprocessing
from .model import probabilities
from .scorer import PREPARED, deployed
from .trained import Trained


def manifest_of(cell: Cell, trained: Trained, cuts: np.ndarray, calibrated: bool) -> Manifest:
    """`cuts` are the thresholds as logits."""
    backbone, classes, classifier = cell.backbone, list(cell.data.dataset.classes), trained.network.classifier
    steps: dict[str, Any] = {"size": backbone.image_size, "mean": backbone.mean, "std": backbone.std}
    steps["white"] = cell.data.train_images.whites._asdict()
    return Manifest(
        classes=classes,
        thresholds={name: float(f"{cut:.12g}") for name, cut in zip(classes, probabilities(cuts), strict=True)},
        preprocessing=None if backbone.name == GIVEN_FEATURES else Preprocessing.model_validate(steps),
        architecture=Architecture(
            backbone=backbone.name,
            map_shape=backbone.map_shape,  # type: ignore[arg-type]
            cached_features=cell.recipe.cache_features,
            scaled_per_image=cell.recipe.standardise == "per-image" and not cell.need.raw,
            bias=classifier is not None and classifier.bias is not None,
            borrowed=_borrowed(cell, trained.prior),
            precision=str(trained.stream.precision).removeprefix("torch."),  # type: ignore[arg-type]
            calibrated=calibrated,
        ),
    )


def tensors_of(cell: Cell, trained: Trained) -> dict[str, Tensor]:
    """The state of a `Scorer`, with the whole backbone under its own names however it was cut for training."""
    stream, network = trained.stream, trained.network
    parts = cell.backbone.build(seed=0) if isinstance(stream, FeatureStream) else stream.backbone
    if parts.trained is not None and network.stages is not None:
        parts.trained.load_state_dict(network.stages.state_dict())
    whole: Any = parts.trained if parts.frozen is None else parts.frozen
    tensors = {f"backbone.{name}": value for name, value in whole.state_dict().items()}
    with autocast(stream.device, stream.precision):
        part, last = ("classifier", network.classifier) if network.head is None else ("head", deployed(network.head))
    tensors |= {f"network.{part}.{name}": value for name, value in last.state_dict().items()}
    if isinstance(stream, FeatureStream):
        mean, factor, _ = stream.scaling
        mean, factor = (torch.zeros_like(mean), torch.ones(())) if cell.need.raw else (mean, factor)
        tensors |= {"feature_mean": mean, "feature_scale": factor}
    arrays = {name: value for name, value in _prepared(cell).items() if isinstance(value, np.ndarray)}
    return tensors | {PREPARED + name: torch.tensor(value) for name, value in arrays.items()}


def _lender(method: Method) -> Method | None:
    """The registered method whose head or pooling this one has. The other parts of a combination only train."""
    parts = [METHODS.get(name) for name in method.parts] or [method]
    return next((part for part in parts if part.head or part.pooling), None)


def _borrowed(cell: Cell, prior: list[float] | None) -> Borrowed | None:
    lender, piece = _lender(cell.method), cell.method.head or cell.method.pooling
    if lender is None or piece is None:
        return None
    return Borrowed(
        method=lender.name,
        built_in=lender.built_in,
        options=piece.arguments(cell.options),
        num_images=cell.mask.labels.shape[0],
        num_epochs=cell.recipe.epochs,
        initial_bias=cell.recipe.initial_bias,
        prior=prior if "prior" in piece.keys else None,
        prepared={name: value for name, value in _prepared(cell).items() if not isinstance(value, np.ndarray)},
    )


def _prepared(cell: Cell) -> dict[str, Any]:
    piece = cell.method.head or cell.method.pooling
    return dict(cell.prepared.values) if piece and "prepared" in piece.keys else {}
