"""Entropy maximisation: an unknown label is pushed towards a probability of one half, not towards absent.

Nothing is detached, and the loss can be negative.
"""

import torch
from torch import Tensor

from plbench import About, NonNegative, Positive, register_method
from plbench.methods.single_positive import LOG_EPS, NEGATIVES_ARE_OURS, log_losses
from plbench.methods.terms import negatives, positives, unknowns


@register_method(
    "em",
    title="EM",
    revision=1,
    reduction="mean",
    dataset_defaults={"voc": {"alpha": 0.2}},
    search={"alpha": (0.001, 0.3, "log")},
    about=About(
        url="https://arxiv.org/abs/2203.16219",
        defaults="The authors' for VOC, COCO and NUS-WIDE; other data takes COCO's.",
        verified="authors' code",
        departures=(NEGATIVES_ARE_OURS, "The paper's second stage, asymmetric pseudo-labelling, is left out."),
    ),
)
def entropy_maximisation(
    logits: Tensor, labels: Tensor, *, alpha: NonNegative = 0.1, log_eps: Positive = LOG_EPS
) -> Tensor:
    """The entropy of the predictions for unknown labels is rewarded."""
    as_positive, as_negative = log_losses(logits, log_eps)
    entropy = torch.lerp(as_negative, as_positive, logits.sigmoid())
    known = positives(labels) * as_positive + negatives(labels) * as_negative
    return (known - alpha * unknowns(labels) * entropy).mean()
