"""Building a cell's network, and each of its parameters' factor on the learning rate."""

import itertools
import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import Decline
from ..base.hashing import seed_for
from ..method.objective import Setup, bind, build_head
from ..models.network import Network
from ..recipes import Recipe
from .contract import LearnerSpec
from .hardware import autocast, reseed
from .streams import Need, Stream

SolvedOn = dict[Any, Tensor]
"""The training images' features, which the solved heads of a cohort share."""


def build_network(spec: LearnerSpec, setup: Setup, stream: Stream, number: int = 0) -> Network:
    """Number 0 starts the same for every method. A method's further networks start from other random weights."""
    method, recipe, backbone = spec.method, spec.recipe, stream.backbone
    seed = seed_for(stream.spec.seed, "classifier", *([number] if number else []))
    if number and backbone.trained is not None:
        backbone = stream.spec.backbone.build(seed)
    reseed(seed, stream.device)
    head, classifier = build_head(method, spec.options, setup), None
    if head is None:
        # Centring cached features removes the constant direction that stands in for a bias in the real network.
        has_bias = method.bias or recipe.cache_features
        classifier = nn.Linear(setup.num_features, spec.labels.shape[1], has_bias)
        if has_bias:
            nn.init.constant_(classifier.bias, recipe.initial_bias)
        if backbone.trained is None and recipe.zero_head and not number:
            # On frozen features nothing needs a symmetry broken, and a short run never sheds the noise.
            nn.init.zeros_(classifier.weight)
    pool = bind(method.pooling, setup.values_for(method, spec.options)) if method.pooling else None
    network = Network(backbone, classifier, pool, recipe.dropout, head, method.extra_outputs)
    stream.ranks.synchronise_batch_norm(network)
    return network.to(stream.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]


def solve_head(network: Network, stream: Stream, spec: LearnerSpec, need: Need, loss: Any, shared: SolvedOn) -> float:
    """Fit a head to all training images at once, in float32 and on every rank alike. Gives the seconds that it took.

    If the `loss` of a method that takes no gradient step has a `solve` too, that goes on from there.
    """
    head: Any = network.head
    if not (hasattr(head, "solve") and (head.pooled or hasattr(head, "summarise"))):
        return 0.0
    if not isinstance(spec.labels, np.ndarray):
        raise Decline("it is solved on all labels at once, and these are too many to hold as a matrix")
    began, key = time.monotonic(), (need, hasattr(head, "summarise") and (type(head), id(spec.setup.prepared)))
    # Only the built-in heads are known to run on any device, and to leave the cohort's features as they are.
    is_ours = spec.method.source.is_ours
    device = stream.device if is_ours else torch.device("cpu")
    with torch.no_grad():
        network.eval()
        if key not in shared:
            pieces = []
            for batch in stream.scoring_batches("train", [need], np.arange(len(spec.labels))):
                with autocast(stream.device, stream.precision):
                    pieces.append(network.head_inputs(network.features(batch.inputs[need])).float())
            shared[key] = torch.cat(pieces)
        features = shared[key].to(device, copy=not is_ours)
        known = torch.tensor(spec.labels, dtype=torch.float32, device=device)
        head.to(device).solve(features, known)
        if not spec.method.trains and hasattr(loss, "solve"):
            loss.solve(head, features, known)
    network.to(stream.device).train()
    return time.monotonic() - began


def lr_scales(network: Network, recipe: Recipe, classes: int) -> list[tuple[Tensor, float]]:
    """A head, or any module in it, may set its own with the attribute `lr_scale`."""

    def scale(name: str, value: Tensor) -> float:
        if name.startswith(network.last_stage) and recipe.last_stage_lr_scale is not None:
            return recipe.last_stage_lr_scale
        if name.startswith("stages."):
            return recipe.backbone_lr_scale
        owners = itertools.accumulate(name.split(".")[:-1], getattr, initial=network)
        start = recipe.bias_lr_scale if name.endswith(".bias") and value.shape == (classes,) else 1.0
        return math.prod((getattr(owner, "lr_scale", 1.0) for owner in owners), start=start)

    return [(value, scale(name, value)) for name, value in network.named_parameters() if value.requires_grad]
