"""The generalized robust loss gives each unknown label a soft target and a weight, both set by its own probability.

As training goes on, the target follows that probability more closely, and the weight narrows around the likely labels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from plbench import About, Positive, Probability, register_method
from plbench.methods.terms import known_bce, unknowns

ABOUT = About(
    url="https://arxiv.org/abs/2405.03501",
    defaults="The authors' code (yan4xi1/GRLoss), which gives one set of values, with VOC as its default dataset. "
    "They give every unknown label a target of at least 0.12, so lower `b_end` where positives are rarer.",
    departures=(
        "The authors have no known negatives. Here they take plain cross-entropy, as known positives do.",
        "No 1e-7 is added inside the positives' logarithm, so one with a logit below -16 keeps its gradient.",
        "The authors' optional first epochs with a frozen backbone, which are off by default, are left out.",
    ),
    verified="authors' code",
)


def _power_loss(logits: Tensor, q: float) -> Tensor:
    """(1 - p^q) / q: cross-entropy as q nears 0, and the absolute error at 1."""
    return -torch.expm1(q * F.logsigmoid(logits)) / q


def scheduled(start: float, end: float, epoch: int, num_epochs: int) -> float:
    return start + (end - start) * min(epoch / num_epochs, 1)


def unknown_terms(
    logits: Tensor, w: float, b: float, mu: float, sigma: float, q2: float, q3: float
) -> tuple[Tensor, Tensor]:
    """Each entry's weight and its robust loss, were it unknown."""
    probability = logits.detach().sigmoid()
    target = torch.sigmoid(w * probability + b)
    weight = torch.exp(-0.5 * ((probability - mu) / sigma).square())
    return weight, torch.lerp(_power_loss(-logits, q3), _power_loss(logits, q2), target)


@register_method(
    "gr-loss",
    title="GR Loss",
    revision=1,
    reduction="mean",
    search={"w_end": (0.0, 10.0), "b_end": (-8.0, -1.0), "mu_end": (0.5, 1.0), "q3": (0.5, 1.5)},
    about=ABOUT,
)
def generalized_robust(
    logits: Tensor,
    labels: Tensor,
    *,
    epoch: int,
    num_epochs: int,
    w_start: float = 0.0,
    w_end: float = 2.0,
    b_start: float = -2.0,
    b_end: float = -2.0,
    mu_start: Probability = 0.5,
    mu_end: Probability = 0.8,
    sigma_start: Positive = 2.0,
    sigma_end: Positive = 0.5,
    q2: Positive = 0.01,
    q3: Positive = 1.0,
) -> Tensor:
    """Unknown labels get soft targets and a robust loss, on a schedule that spans the training."""
    # The authors' weight runs one epoch ahead of their target.
    w, b = scheduled(w_start, w_end, epoch, num_epochs), scheduled(b_start, b_end, epoch, num_epochs)
    mu = scheduled(mu_start, mu_end, epoch + 1, num_epochs)
    sigma = scheduled(sigma_start, sigma_end, epoch + 1, num_epochs)
    weight, robust = unknown_terms(logits, w, b, mu, sigma, q2, q3)
    summed = known_bce(logits, labels) + (unknowns(labels) * weight * robust).sum()
    return summed / logits.numel()
