"""CAP gives each class as many pseudo-positives as its share of positives among the known labels implies.

Before each epoch the EMA network ranks the unknown labels of each class. This follows the authors' code
(milkxie/SSMLL-CAP), whose warm-up passes both views through the network and takes the loss of the strong one alone.
"""

import torch
from torch import Tensor, nn

from plbench import About, Decline, Labels, Probability, Report, Scan, register_method
from plbench.methods.asl import GAMMA_NEG, GAMMA_POS, exponents, focused_loss
from plbench.methods.terms import positives, require_table_fits, unknowns
from plbench.toolkit import count_by_class

_MOST_NEGATIVE_SHARE = 0.998
"""The authors' code leaves the last few between the two kinds unlabelled."""


def pseudo_labels(
    scores: Tensor, unknown: Tensor, shares: Tensor, positive_share: float, negative_share: float
) -> Tensor:
    """1, -1 or 0 for each unknown label [N, C], given each class's share of positives [C]."""
    size = unknown.sum(dim=0)
    places = scores.masked_fill(~unknown, -torch.inf).argsort(dim=0, descending=True, stable=True).argsort(dim=0)
    is_top = places < (positive_share * shares * size).floor()
    is_bottom = places >= size - (min(negative_share, _MOST_NEGATIVE_SHARE) * (1 - shares) * size).floor()
    return (is_top.char() - is_bottom.char()) * unknown


@register_method(
    "cap",
    title="CAP",
    revision=1,
    search={"warmup_share": (0.1, 0.6), "positive_share": (0.5, 1.0), "negative_share": (0.8, 1.0)},
    about=About(
        url="https://arxiv.org/abs/2305.02795",
        defaults="The authors' code, which warms up for 12 epochs of 40.",
        verified="authors' code",
        departures=(
            "The authors' images are fully labelled or not at all. Here each class has its own known and unknown "
            "labels, and its share is right only if labels are missing at random, which is not so under `bdl`.",
            "Both phases are one run on the recipe's batches, schedule and strong view. The authors start the "
            "optimiser again, and put a fixed number of labelled images in each batch.",
            "A class whose share comes to less than one image gets no pseudo-positive. In the authors' code all of its "
            "labels become positive.",
        ),
    ),
)
class ClassAwarePseudoLabels(nn.Module):
    """ASL on a strong view, with pseudo labels in each class's own proportions."""

    def __init__(
        self,
        *,
        train_labels: Labels,
        num_epochs: int,
        warmup_share: Probability = 0.3,
        positive_share: Probability = 1.0,
        negative_share: Probability = 1.0,
    ) -> None:
        super().__init__()
        images, classes = train_labels.shape
        require_table_fits(images, classes, entry_bytes=24, instead="asl")  # with the scores and their ranks
        present, absent = (torch.from_numpy(count_by_class(train_labels, value)).double() for value in (1, -1))
        if not absent.any():
            raise Decline("it takes each class's share of positives from the known labels, which hold no negative")
        self.first_epoch = max(1, round(warmup_share * num_epochs))
        self.positive_share, self.negative_share = positive_share, negative_share
        self.shares = nn.Buffer(present / (present + absent).clamp(min=1))
        self.guesses = nn.Buffer(torch.zeros(train_labels.shape, dtype=torch.int8))

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        if epoch >= self.first_epoch:
            batches = [(labels == 0, outputs["logits"]) for _, labels, outputs in scan(weights="ema")]
            unknown, scores = map(torch.cat, zip(*batches, strict=True))
            self.guesses.copy_(pseudo_labels(scores, unknown, self.shares, self.positive_share, self.negative_share))

    def forward(
        self, logits: Tensor, labels: Tensor, *, logits_strong: Tensor, indices: Tensor, report: Report
    ) -> Tensor:
        guesses = self.guesses.index_select(0, indices) * unknowns(labels)
        completed = labels + guesses
        report(flipped=guesses > 0, ignored=completed == 0)
        gamma = exponents(completed, GAMMA_POS, GAMMA_NEG, 0.0)
        return focused_loss(
            logits_strong, positives(completed), gamma, clip=0.05, detach=True, ignored=unknowns(completed)
        )
