"""SST: structured semantic transfer.

An unknown label becomes positive if a small network expects its class beside the image's known positives, or if its
class feature resembles those of recent positives. Both kinds of pseudo label train an SSGRL network.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Count, NonNegative, Outputs, PositiveCount, Probability, Report, register_method
from plbench.methods.asl import focused_loss
from plbench.methods.class_features import CODE, Ramp, contrast, decline_if_too_large, unit
from plbench.methods.ssgrl import CHECKED_NETWORK, NETWORK_DEPARTURES, FeatureGraph, SeparateClassifiers, feature_width
from plbench.methods.terms import batch_normalised_bce, positives, unknowns
from plbench.methods.word_vectors import class_vectors


def _count_pairs(num_classes: int, width: int) -> int:
    pairs = num_classes * (num_classes - 1) // 2
    decline_if_too_large(pairs * width, f"the {pairs:,} pairs of {num_classes:,} classes")
    return pairs


class PairNetwork(nn.Module):
    """Class features [B, C, D] to a logit for each pair of classes i < j."""

    def __init__(self, num_classes: int, width: int, pair_width: int) -> None:
        super().__init__()
        pairs = _count_pairs(num_classes, width)
        self.embed = nn.Linear(width, pair_width)
        self.joint, self.mix = nn.Linear(2 * pair_width, width), nn.Linear(width, width)
        self.classifiers = SeparateClassifiers(pairs, width)

    def forward(self, features: Tensor) -> Tensor:
        # The first layer acts on each half of a pair, and the last folds into the classifiers: no matrix meets a pair.
        embedded = self.embed(features.transpose(0, 1))
        left, right = self.joint.weight.chunk(2, dim=1)
        first, second = _pairs(features)
        hidden = F.linear(embedded, left, self.joint.bias).index_select(0, first)
        hidden = hidden.add_(F.linear(embedded, right).index_select(0, second)).relu_()
        weight, bias = self.classifiers.weight, self.classifiers.bias
        logits = ((weight @ self.mix.weight)[:, None] @ hidden.transpose(1, 2)).squeeze(1)
        return logits.T + (weight @ self.mix.bias + bias)


class PairedGraph(FeatureGraph):
    """SSGRL, which also gives its class features and, in training, the logits of the pairs."""

    @functools.wraps(FeatureGraph.__init__)  # type: ignore[misc]  # whose signature declares the hyperparameters
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.pairs = PairNetwork(arguments["num_classes"], self.width, self.attention_width)

    def forward(self, maps: Tensor) -> dict[str, Tensor]:
        outputs = super().forward(maps)
        return outputs | {"pairs": self.pairs(outputs["features"])} if self.training else outputs


def _pairs(by_class: Tensor) -> Tensor:
    return torch.triu_indices(by_class.shape[1], by_class.shape[1], 1, device=by_class.device)


def pair_loss(pairs: Tensor, labels: Tensor) -> Tensor:
    """Mean ASL, with the focusing weight attached. A pair is positive if both its classes are known to be."""
    first, second = _pairs(labels)
    both = positives(labels)[:, first] * positives(labels)[:, second]
    return focused_loss(pairs, both, 2 - both, 0.05, detach=False) / max(pairs.numel(), 1)


def intra_scores(pairs: Tensor, labels: Tensor) -> Tensor:
    """[B, C]: the mean probability that a class occurs with each of the image's known positives."""
    first, second = _pairs(labels)
    positive, together = positives(labels), pairs.sigmoid()
    upper = together.new_zeros(*labels.shape, labels.shape[1])
    upper[:, first, second] = together
    sums = positive + ((upper + upper.transpose(1, 2)) * positive[:, None]).sum(dim=2)
    return sums / positive.sum(dim=1, keepdim=True).clamp(min=1)


def pseudo_label_loss(logits: Tensor, labels: Tensor, intra: Tensor, inter: Tensor, report: Report) -> Tensor:
    """BN-BCE once for each mask, with the unknown labels under it taken as positive."""
    unknown = unknowns(labels)
    flipped = unknown * (intra | inter)
    report(flipped=flipped, ignored=unknown - flipped)
    from_intra, from_inter = (batch_normalised_bce(logits, labels + unknown * mask) for mask in (intra, inter))
    return from_intra + from_inter


class RecentPositives(nn.Module):
    """The directions of each class's latest positive features, in a ring whose newest entry is at `newest`."""

    def __init__(self, num_classes: int, length: int, width: int) -> None:
        super().__init__()
        self.length = length
        # One more slot takes zeros in place of what is not kept, so that no shape depends on the labels.
        self.directions = nn.Buffer(torch.zeros(num_classes, length + 1, width))
        self.newest = nn.Buffer(torch.zeros(num_classes, dtype=torch.int64))

    def push(self, directions: Tensor, positive: Tensor) -> None:
        place = positive.cumsum(dim=0) - 1
        kept = positive & (place < self.length)
        self.newest.sub_(kept.sum(dim=0)).remainder_(self.length)
        slots = torch.where(kept, (self.newest + place) % self.length, self.length)
        classes = torch.arange(len(self.newest), device=slots.device)
        self.directions[classes, slots] = (directions * kept[:, :, None]).to(self.directions.dtype)

    def similarity(self, directions: Tensor) -> Tensor:
        """[B, C]: the mean cosine with the ring, whose empty slots count as 0."""
        return (directions * self.directions.sum(dim=1)).sum(dim=2) / self.length


@register_method(
    "sst",
    title="SST",
    revision=1,
    reduction="mean",
    head=PairedGraph,
    prepare=class_vectors,
    search={"threshold_floor": (0.5, 0.95), "pair_weight": (1.0, 30.0, "log"), "contrast_weight": (0.01, 0.5, "log")},
    about=About(
        url="https://arxiv.org/abs/2112.10941",
        defaults=CODE,
        departures=NETWORK_DEPARTURES,
        verified="authors' code",
        check_with={**CHECKED_NETWORK, "start_epoch": 1, "queue_length": 4, "threshold": 0.8},
    ),
)
class StructuredTransfer(nn.Module):
    """SSGRL with pseudo positives from co-occurrence within an image and from similarity across images."""

    def __init__(
        self, num_images: int, num_classes: int, num_features: int, width: int | None, queue_length: PositiveCount = 100
    ) -> None:
        super().__init__()
        width = feature_width(num_features, width)
        _count_pairs(num_classes, width)  # to decline before the ring takes gigabytes
        self.ramp, self.recent = Ramp(num_images), RecentPositives(num_classes, queue_length, width)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        outputs: Outputs,
        report: Report,
        start_epoch: Count = 5,
        threshold: Probability = 0.95,
        threshold_step: NonNegative = 0.025,
        threshold_floor: Probability = 0.75,
        pair_weight: NonNegative = 10.0,
        contrast_weight: NonNegative = 0.05,
    ) -> Tensor:
        features, pairs = outputs["features"], outputs["pairs"]
        directions = unit(features.detach())
        self.recent.push(directions, labels == 1)
        auxiliary = pair_weight * pair_loss(pairs, labels) + contrast_weight * contrast(features, labels)
        loss = batch_normalised_bce(logits, labels) + self.ramp(epoch, len(labels)) * auxiliary
        if epoch < start_epoch:
            return loss
        least = max(min(threshold_floor, threshold), threshold - threshold_step * (epoch - start_epoch))
        intra, inter = intra_scores(pairs.detach(), labels), self.recent.similarity(directions)
        return loss + pseudo_label_loss(logits, labels, intra >= least, inter >= least, report)
