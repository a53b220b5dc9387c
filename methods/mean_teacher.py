"""Mean teacher: the EMA of the weights predicts on a weak view, and the network learns to agree on a strong one.

The paper is about one label an image. Here each class has a sigmoid of its own.
"""

import math

from torch import Tensor

from plbench import About, NonNegative, Probability, Report, register_method
from plbench.methods.terms import batch_normalised_bce


def ramp_up(step: int, length: float) -> float:
    """The authors' sigmoid-shaped rise from exp(-5) to 1."""
    return math.exp(-5 * (1 - step / length) ** 2) if step < length else 1.0


@register_method(
    "mean-teacher",
    title="Mean Teacher",
    revision=1,
    reduction="mean",
    search={"weight": (0.3, 100.0, "log")},
    about=About(
        url="https://arxiv.org/abs/1703.01780",
        defaults="Ours, and not tuned: the authors' weights of 10 and 100 are for a softmax.",
        verified="equations",
        departures=(
            "Sigmoids replace the softmax, and the supervised term is averaged over the known labels.",
            "The teacher is the recipe's EMA. It sees the weak view and the student the strong one, where the authors "
            "draw the same kind of noise twice.",
            "The weight rises with each step, not with each epoch.",
        ),
    ),
)
def mean_teacher(
    logits: Tensor,
    labels: Tensor,
    *,
    logits_strong: Tensor,
    logits_ema: Tensor,
    step: int,
    num_steps: int,
    report: Report,
    weight: NonNegative = 10.0,
    ramp_share: Probability = 0.25,
) -> Tensor:
    """Cross-entropy of the known labels, plus the squared distance from the EMA network's predictions."""
    supervised = batch_normalised_bce(logits, labels)
    consistency = (logits_strong.sigmoid() - logits_ema.sigmoid()).square().mean()
    report(supervised=supervised, consistency=consistency)
    return supervised + weight * ramp_up(step, ramp_share * num_steps) * consistency
