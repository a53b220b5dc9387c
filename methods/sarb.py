"""SARB: semantic-aware representation blending.

Where a label is unknown, the class feature is blended with that of an image where it is positive, or with a prototype
of the class. The blend trains an SSGRL network towards a soft label: the positive's share of it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Count, NonNegative, Outputs, PositiveCount, Scan, register_method
from plbench.methods.class_features import CODE, PROTOTYPE_DEPARTURE, Prototypes, Ramp, contrast, is_due
from plbench.methods.ssgrl import CHECKED_NETWORK, NETWORK_DEPARTURES, FeatureGraph, feature_width
from plbench.methods.terms import batch_normalised_bce, positives, unknowns
from plbench.methods.word_vectors import class_vectors

BLENDING_SEARCH = {"contrast_weight": (0.01, 0.5, "log"), "start_epoch": (1, 8)}
BLENDING_DEPARTURES = (
    *NETWORK_DEPARTURES,
    "An image with no unknown label gets no prototype, where the authors' code overwrites a known label.",
)


@register_method(
    "sarb",
    title="SARB",
    revision=1,
    reduction="mean",
    head=FeatureGraph,
    prepare=class_vectors,
    search=BLENDING_SEARCH,
    about=About(
        url="https://arxiv.org/abs/2203.02172",
        defaults=CODE,
        departures=(*BLENDING_DEPARTURES, PROTOTYPE_DEPARTURE),
        verified="authors' code",
        check_with={**CHECKED_NETWORK, "start_epoch": 1, "refresh_every": 2, "prototypes": 2},
    ),
)
class RepresentationBlending(nn.Module):
    """SSGRL trained on blends of unknown class features with positive ones and with prototypes."""

    def __init__(
        self,
        num_images: int,
        num_classes: int,
        num_features: int,
        width: int | None,
        start_epoch: Count = 5,
        refresh_every: PositiveCount = 5,
        prototypes: PositiveCount = 10,
    ) -> None:
        super().__init__()
        self.start_epoch, self.refresh_every = start_epoch, refresh_every
        self.ramp = Ramp(num_images)
        self.prototypes = Prototypes(num_classes, prototypes, feature_width(num_features, width))
        self.own_shares = nn.Parameter(torch.full((2,), 0.5))  # the paper's alpha and beta

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        if is_due(epoch, self.start_epoch, self.refresh_every):
            self.prototypes.fit(scan)

    def draw_slots(self, outputs: Outputs) -> Tensor:
        """Which prototype to blend in: [C], or [B, C]."""
        counts = self.prototypes.counts
        return (torch.rand((), device=counts.device) * counts).long()  # one draw serves the batch

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        outputs: Outputs,
        head: FeatureGraph,
        contrast_weight: NonNegative = 0.05,
    ) -> Tensor:
        features = outputs["features"]
        contrasted = contrast_weight * self.ramp(epoch, len(labels)) * contrast(features, labels)
        loss = batch_normalised_bce(logits, labels) + contrasted
        if epoch < self.start_epoch:
            return loss
        with torch.no_grad():
            self.own_shares.clamp_(0, 1)
        alpha, beta = self.own_shares
        unknown = unknowns(labels)
        from_partner = (1 - alpha) * unknown * positives(labels).flip(0)
        from_prototype = (1 - beta) * _one_of_each_row(unknown * (self.prototypes.counts > 0))
        classes = torch.arange(labels.shape[1], device=labels.device)
        prototypes = self.prototypes.centres[classes, self.draw_slots(outputs)]
        for other, shares in ((features.flip(0), from_partner), (prototypes, from_prototype)):
            blended = features + shares[:, :, None] * (other - features)
            loss = loss + _soft_bce(head.classify(blended), labels, shares)
        return loss


def _one_of_each_row(mask: Tensor) -> Tensor:
    chosen = (torch.rand_like(mask) + mask).argmax(dim=1, keepdim=True)
    return torch.zeros_like(mask).scatter_(1, chosen, 1.0) * mask


def _soft_bce(logits: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """BN-BCE in which an unknown entry with a share above 0 is known, and has that share as its target."""
    known = labels.abs() + (shares > 0)
    losses = F.softplus(logits, threshold=40) - (positives(labels) + shares) * logits
    return (known * losses).sum() / known.sum().clamp(min=1)
