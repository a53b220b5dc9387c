"""The asymmetric loss down-weights easy negatives more steeply than easy positives, and drops those below a margin.

Focal loss is its symmetric case.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from plbench import About, NonNegative, Probability, register_method
from plbench.methods.terms import positives

GAMMA_POS, GAMMA_NEG = 0.0, 4.0


def focused_loss(
    logits: Tensor,
    positive: Tensor,
    gamma: Tensor | float,
    clip: float,
    detach: bool,
    ignored: Tensor | None = None,
    eps: float = 1e-8,
) -> Tensor:
    """The sum of -(1 - p)^gamma · log p, where p is the probability of the target. A negative's p rises by `clip`."""
    margins = logits * (2 * positive - 1)
    if clip:
        p = (margins.sigmoid() + clip * (1 - positive)).clamp(max=1)
        log_p, log_wrong = p.clamp(min=eps).log(), (1 - p).clamp(min=1e-30).log()
    else:
        log_p = F.logsigmoid(margins)
        log_wrong = log_p - margins
    weight = torch.exp(gamma * (log_wrong.detach() if detach else log_wrong))
    if ignored is not None:
        weight = weight * (1 - ignored)
    return -(weight * log_p).sum()  # Eq. 7 of Shen et al.


def exponents(labels: Tensor, gamma_pos: float, gamma_neg: float, gamma_unknown: float) -> Tensor:
    """Each label's: `gamma_pos` at 1, `gamma_neg` at -1 and `gamma_unknown` at 0."""
    middle = (gamma_pos + gamma_neg) / 2
    return gamma_unknown + (middle - gamma_unknown) * labels.abs() + (gamma_pos - middle) * labels


@register_method(
    "asl",
    title="ASL",
    revision=1,
    search={"gamma_neg": (1.0, 7.0), "clip": (0.0, 0.2)},
    about=About(
        url="https://arxiv.org/abs/2009.14119",
        defaults="The authors' training script.",
        verified="authors' code",
        departures=("The focusing weight is detached, as in the authors' code; their formula does not show that.",),
    ),
)
def asymmetric(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma_pos: NonNegative = GAMMA_POS,
    gamma_neg: NonNegative = GAMMA_NEG,
    clip: Probability = 0.05,
    detach_focal: bool = True,
) -> Tensor:
    """Asymmetric loss; unknown labels count as negatives."""
    gamma = exponents(labels, gamma_pos, gamma_neg, gamma_neg)
    return focused_loss(logits, positives(labels), gamma, clip, detach_focal)


@register_method(
    "focal",
    title="Focal",
    revision=1,
    search={"gamma": (0.5, 5.0)},
    about=About(
        url="https://arxiv.org/abs/1708.02002",
        defaults="The focal setting of ASL's code, which the multi-label papers compare with.",
        verified="equations",
        departures=(
            "As in ASL's code there is no class weight, and the focusing weight is detached unless `detach_focal` is "
            "false.",
        ),
    ),
)
def focal(logits: Tensor, labels: Tensor, *, gamma: NonNegative = 2.0, detach_focal: bool = True) -> Tensor:
    """Focal loss; unknown labels count as negatives."""
    return focused_loss(logits, positives(labels), gamma, clip=0, detach=detach_focal)
