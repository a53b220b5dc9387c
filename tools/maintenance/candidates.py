"""Losses from the search for a better method, kept so that it can be repeated: --plugin plbench.tools.candidates"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench.method import Report, register_method
from plbench.methods.apl import AdaptivePseudoLabels
from plbench.methods.asl import GAMMA_NEG, GAMMA_POS, exponents, focused_loss
from plbench.methods.selective import GAMMA_UNKNOWN
from plbench.methods.terms import exceeds, positives, unknowns
from plbench.options import NonNegative, Probability


@register_method(
    "adaptive-views",
    dataset_defaults={"coco": {"tau_bottom": 0.25}, "voc": {"tau_bottom": 0.65, "tau_top": 0.85}},
    search={"tau_bottom": (0.1, 0.7), "strong_weight": (0.03, 1.0, "log")},
)
class AdaptiveViews(AdaptivePseudoLabels):
    """APL on the weak view. The unknown labels that pass its thresholds there are positives for the strong view."""

    def forward(  # type: ignore[override]
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        logits_strong: Tensor,
        epoch: int,
        report: Report,
        strong_weight: NonNegative = 0.3,
    ) -> Tensor:
        # APL's lowest threshold is meant for ignoring a label, and is too low for calling it present.
        passed = exceeds(logits.detach().sigmoid(), self.thresholds(epoch).clamp(min=0.5))
        completed = labels + passed * unknowns(labels)
        gamma = exponents(completed, GAMMA_POS, GAMMA_NEG, GAMMA_UNKNOWN)
        strong = focused_loss(logits_strong, positives(completed), gamma, clip=0, detach=True)
        return super().forward(logits, labels, epoch=epoch, report=report) + strong_weight * strong


@register_method("block-weighted", search={"outside_weight": (0.1, 1.0, "log")})
def block_weighted(logits: Tensor, labels: Tensor, *, outside_weight: NonNegative = 0.5) -> Tensor:
    """AN, trusting the negatives that it assumes less than those of the image's known block."""
    weights = 1 - (1 - outside_weight) * unknowns(labels)
    return F.binary_cross_entropy_with_logits(logits, positives(labels), weights, reduction="sum")


@register_method("block-context", search={"strength": (0.1, 1.0)})
class BlockContext(nn.Module):
    """An unknown label's target is the class's mean prediction on images that share a known positive with this one.

    No image has two known blocks, so how classes of different blocks occur together can come only from predictions.
    """

    totals: Tensor
    counts: Tensor

    def __init__(self, *, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("totals", torch.zeros(num_classes, num_classes))
        self.register_buffer("counts", torch.zeros(num_classes, 1))

    def forward(
        self, logits: Tensor, labels: Tensor, *, strength: Probability = 0.5, memory: Probability = 0.97
    ) -> Tensor:
        positive = positives(labels)
        self.totals.mul_(memory).add_(positive.T @ logits.detach().sigmoid())
        self.counts.mul_(memory).add_(positive.sum(dim=0)[:, None])
        context = positive @ (self.totals / self.counts.clamp(min=1e-6)) / positive.sum(1, keepdim=True).clamp(min=1)
        targets = positive + strength * context * unknowns(labels)
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
