"""Two losses for missing positives, both with a focal margin loss on the known ones and nothing detached.

Hill gives the likeliest negatives little gradient. Self-paced loss correction takes them for positives.
"""

from torch import Tensor

from plbench import About, Count, NonNegative, Probability, Report, register_method
from plbench.methods.asl import focused_loss
from plbench.methods.terms import positives, unknowns


@register_method(
    "hill",
    title="Hill",
    revision=1,
    search={"margin": (0.0, 2.0), "gamma": (0.5, 3.0)},
    about=About(url="https://arxiv.org/abs/2112.07368", defaults="The authors'.", verified="authors' code"),
)
def hill(logits: Tensor, labels: Tensor, *, lam: float = 1.5, margin: float = 1.0, gamma: NonNegative = 2.0) -> Tensor:
    """Focal margin loss on positives; every other label costs (lam - p)·p²."""
    positive, probabilities = positives(labels), logits.sigmoid()
    of_positives = focused_loss(logits - margin, positive, gamma, clip=0, detach=False, ignored=1 - positive)
    return of_positives + ((1 - positive) * (lam - probabilities) * probabilities.square()).sum()


@register_method(
    "splc",
    title="SPLC",
    revision=1,
    dataset_defaults={family: {"tau": 0.65} for family in ("voc", "coco", "nuswide")},  # Shen et al., 2024
    search={"tau": (0.5, 0.9), "margin": (0.0, 2.0)},
    about=About(
        url="https://arxiv.org/abs/2112.07368",
        defaults="The authors', with the `tau` of Shen et al. (2024) on their datasets.",
        verified="authors' code",
        departures=(
            "The authors' code knows no known negatives and can flip one; here a verified label stands unless "
            "`protect_known_negatives` is false.",
            "A corrected entry gets no margin, as in the authors' code and unlike its documentation.",
        ),
    ),
)
def self_paced_loss_correction(
    logits: Tensor,
    labels: Tensor,
    *,
    epoch: int,
    report: Report,
    tau: Probability = 0.6,
    start_epoch: Count = 1,
    margin: float = 1.0,
    gamma: NonNegative = 2.0,
    protect_known_negatives: bool = True,
) -> Tensor:
    """Focal margin loss; unknown labels count as negatives, or as positives once they are likely enough."""
    target = positive = positives(labels)
    if epoch >= start_epoch:
        may_flip = unknowns(labels) if protect_known_negatives else 1 - positive
        flipped = (logits.sigmoid() > tau) * may_flip
        report(flipped=flipped)
        target = positive + flipped
    return focused_loss(logits - margin * positive, target, gamma, clip=0, detach=False)
