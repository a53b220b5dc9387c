"""Partial-BCE weights each image by the share of its labels that is known.

Its curriculum, PLCL, stops twice to score the training set and label the confident unknowns.
"""

import torch
from torch import Tensor, nn

from plbench import About, NonNegative, Probability, Report, Scan, register_method
from plbench.methods.terms import bce, positives, require_table_fits, unknowns

_DEFAULTS = "The paper's, as a third party's implementation has them: the authors' code was not found."
ALPHA, BETA, GAMMA = -4.45, 5.45, 1.0


@register_method(
    "partial-bce",
    title="Partial-BCE",
    revision=1,
    reduction="mean",
    search={"gamma": (0.25, 4.0, "log")},
    about=About(url="https://arxiv.org/abs/1902.09720", defaults=_DEFAULTS, verified="equations"),
)
def partial_bce(
    logits: Tensor, labels: Tensor, *, alpha: float = ALPHA, beta: float = BETA, gamma: float = GAMMA
) -> Tensor:
    """Cross-entropy of the known labels, times alpha·(the image's known share)^gamma + beta."""
    known = labels.abs()
    share = known.sum(dim=-1, keepdim=True).clamp(min=1) / known.shape[-1]  # an image with none adds 0 anyway
    return (bce(logits, positives(labels)) * known * (alpha * share**gamma + beta)).mean()


@register_method(
    "plcl",
    title="PLCL",
    revision=1,
    reduction="mean",
    search={"threshold": (1.0, 5.0), "gamma": (0.25, 4.0, "log")},
    about=About(
        url="https://arxiv.org/abs/1902.09720",
        defaults=_DEFAULTS,
        verified="unverified",
        departures=(
            "It relabels by a threshold on the score, each time from the original labels. The paper's best variant "
            "selects by Bayesian uncertainty and adds a graph network.",
            "It relabels after a half and three quarters of training: the paper's epochs 10 and 15 of 20.",
        ),
    ),
)
class Curriculum(nn.Module):
    """Partial-BCE, with unknown labels filled in twice where the logit is beyond ±threshold."""

    def __init__(
        self,
        *,
        num_images: int,
        num_classes: int,
        num_epochs: int,
        threshold: NonNegative = 2.0,
        relabel_at: tuple[Probability, ...] = (0.5, 0.75),
    ) -> None:
        super().__init__()
        require_table_fits(num_images, num_classes, entry_bytes=1, instead="partial-bce")
        self.threshold, self.epochs = threshold, {max(1, round(share * num_epochs)) for share in relabel_at}
        self.guesses = nn.Buffer(torch.zeros(num_images, num_classes, dtype=torch.int8))

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        for indices, _, outputs in scan() if epoch in self.epochs else ():
            logits = outputs["logits"]
            self.guesses[indices] = (logits >= self.threshold).char() - (logits < -self.threshold).char()

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        indices: Tensor,
        report: Report,
        alpha: float = ALPHA,
        beta: float = BETA,
        gamma: float = GAMMA,
    ) -> Tensor:
        guesses = self.guesses.index_select(0, indices) * unknowns(labels)
        report(flipped=guesses.clamp(min=0), ignored=unknowns(labels) - guesses.abs())
        return partial_bce(logits, labels + guesses, alpha=alpha, beta=beta, gamma=gamma)
