"""Building a cell's network, and each of its parameters' factor on the learning rate."""

import itertools
import math

import torch
from torch import Tensor, nn

from ..base.hashing import seed_for
from ..method.objective import Setup, bind, build_head
from ..models.network import Network, initial_classifier
from ..recipes import Recipe
from .contract import LearnerSpec
from .hardware import reseed
from .streams import Stream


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
        bias = recipe.initial_bias if method.bias or recipe.cache_features else None
        classifier = initial_classifier(setup.num_features, spec.labels.shape[1], bias, seed)
        if backbone.trained is None and recipe.zero_head and not number:
            # On frozen features nothing needs a symmetry broken, and a short run never sheds the noise.
            nn.init.zeros_(classifier.weight)
    pool = bind(method.pooling, setup.values_for(method, spec.options)) if method.pooling else None
    network = Network(backbone, classifier, pool, recipe.dropout, head, method.extra_outputs)
    stream.ranks.synchronise_batch_norm(network)
    return network.to(stream.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]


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
