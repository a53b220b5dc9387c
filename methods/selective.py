"""P-ASL gives unknown labels a focusing exponent of their own.

Selective also drops those that are likely, or whose class is common.
"""

import math

import torch
from torch import Tensor

from plbench import About, Count, NonNegative, Probability, Report, register_method
from plbench.methods.asl import GAMMA_NEG, GAMMA_POS, exponents, focused_loss
from plbench.methods.terms import largest_unknowns, positives, unknowns

GAMMA_UNKNOWN = 6.0


@register_method(
    "pasl",
    title="PASL",
    revision=1,
    search={"gamma_neg": (1.0, 5.0), "gamma_unknown": (2.0, 8.0)},
    about=About(
        url="https://arxiv.org/abs/2110.10955", defaults="Those of Shen et al. (2024).", verified="authors' code"
    ),
)
def partial_asymmetric(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma_pos: NonNegative = GAMMA_POS,
    gamma_neg: NonNegative = GAMMA_NEG,
    gamma_unknown: NonNegative = GAMMA_UNKNOWN,
    clip: Probability = 0.0,
    detach_focal: bool = True,
) -> Tensor:
    """Partial asymmetric loss; unknown labels count as negatives, with a steeper focus."""
    gamma = exponents(labels, gamma_pos, gamma_neg, gamma_unknown)
    return focused_loss(logits, positives(labels), gamma, clip, detach_focal)  # Eq. 8 of Shen et al.


@register_method(
    "selective",
    title="Selective",
    revision=1,
    first_stage="ai",
    dataset_defaults={
        "voc": {"prior_threshold": 0.6, "top_k": 100},
        "coco": {"prior_threshold": 0.6, "top_k": 50},
        "nuswide": {"prior_threshold": 0.3, "top_k": 20},
    },
    search={"prior_threshold": (0.3, 0.95), "top_k": (1, 12, "log")},
    about=About(
        url="https://arxiv.org/abs/2110.10955",
        defaults="Those of Shen et al. (2024) on their datasets; elsewhere the authors', scaled to the classes.",
        verified="authors' code",
        departures=(
            "The class prior comes from one pass after the first stage; the authors average it over its training.",
            "The likely labels are chosen in the whole batch, as in the authors' code.",
        ),
    ),
)
def selective(
    logits: Tensor,
    labels: Tensor,
    *,
    prior: Tensor | None,
    report: Report,
    top_k: Count | None = None,
    prior_threshold: Probability = 0.5,
    gamma_pos: NonNegative = GAMMA_POS,
    gamma_neg: NonNegative = GAMMA_NEG,
    gamma_unknown: NonNegative = GAMMA_UNKNOWN,
    clip: Probability = 0.0,
    detach_focal: bool = True,
) -> Tensor:
    """P-ASL without the likeliest unknown labels and those of common classes. Trains `ai` first, for the prior.

    `top_k` counts entries for each image of the batch. None keeps the authors' ratio, 5 for 80 classes.
    """
    images, classes = logits.shape
    unknown = unknowns(labels)
    ignored = largest_unknowns(logits, unknown, images * (math.ceil(classes / 16) if top_k is None else top_k))
    if prior is not None:
        ignored = torch.maximum(ignored, unknown * (prior > prior_threshold))
    report(ignored=ignored)
    gamma = exponents(labels, gamma_pos, gamma_neg, gamma_unknown)
    return focused_loss(logits, positives(labels), gamma, clip, detach_focal, ignored)
