"""The likelihood of everything that the annotation lets one see: the known labels, and which labels are known.

It is AI's loss plus one term, the log probability of an image's pattern of blanks, in which each blank is present with
its predicted probability and independently of the others. The term is constant if the known labels are a random sample.

To model why a value is missing is the selection model of missing-data statistics. With positives only, it is the model
of Elkan and Noto (KDD 2008), fitted jointly as in Furmańczyk et al. (https://arxiv.org/abs/2209.07787).
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Annotation, Labels, register_method
from plbench.methods.terms import Penalised, known_bce, negatives, positives, unknowns
from plbench.toolkit import count_by_class, never_labelled

_MOST_NODES = 8
"""Of the quadrature. It is exact for images with positives in up to 16 blocks, and within 1 % for up to 30."""
_CERTAIN = 50.0
"""The log odds of a known label."""
_MOST_KEPT = 0.999


class DrawnBlocks(nn.Module):
    """The log probability [B] that an image gets the blocks that it got, when they are drawn by its positives."""

    def __init__(self, annotation: Annotation, classes: int) -> None:
        super().__init__()
        self.annotation, blocks = annotation, len(annotation.blocks)
        is_each_class = annotation.blocks == tuple((column,) for column in range(classes))
        members = None if is_each_class else torch.tensor(annotation.members(classes).T.toarray()).float()
        self.members: Tensor | None
        self.register_buffer("members", members, persistent=False)
        nodes, weights = np.polynomial.legendre.leggauss(min((blocks + 1) // 2, _MOST_NODES))
        self.nodes = nn.Buffer(torch.tensor((nodes + 1) / 2).float(), persistent=False)
        self.log_weights = nn.Buffer(torch.tensor(weights / 2).log().float(), persistent=False)

    def by_block(self, values: Tensor) -> Tensor:
        """Sums [B, K] from [B, C]."""
        return values if self.members is None else values @ self.members

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        annotation, known, positive = self.annotation, labels.abs(), positives(labels)
        is_held = self.by_block(known) >= annotation.HELD * self.by_block(torch.ones_like(known[:1]))
        drawn = (is_held & (self.by_block(positive) > 0)).to(logits.dtype)
        count = drawn.sum(dim=1, keepdim=True)
        # For each block that was not drawn, the log probability that the image has no positive in it.
        log_none = self.by_block(F.logsigmoid(-logits) * (1 - known) - _CERTAIN * positive) * (1 - drawn)

        # If N other blocks have a positive, these m were drawn with probability 1 / C(N + m, m), which is the integral
        # of m (1 - t)^(m - 1) t^N over t from 0 to 1. The mean of t^N is a product over the blocks.
        log_powers = torch.log1p(log_none.expm1()[:, None] * (1 - self.nodes[:, None])).sum(dim=2)
        log_density = count.clamp(min=1).log() + (count - 1) * torch.log1p(-self.nodes)
        log_draw = (self.log_weights + log_density + log_powers).logsumexp(dim=1)
        # An image with fewer blocks than its due had no others to draw.
        log_draw = torch.where(count[:, 0] < annotation.per_image, log_none.sum(dim=1), log_draw)

        # An empty row shows nothing or was skipped. Any other with no drawn block was labelled regardless.
        share, is_empty = annotation.by_positive, known.sum(dim=1) == 0
        regardless = (1 - share) / math.comb(len(annotation.blocks), annotation.per_image)
        log_pattern = _mixed(log_draw, share, regardless) * (count[:, 0] > 0)
        return torch.where(
            is_empty, _mixed(log_draw, share * (1 - annotation.skipped), annotation.skipped), log_pattern
        )


class KeptLabels(nn.Module):
    """The log probability [B] of an image's blanks, when present and absent labels are each kept at their own rate.

    Rates that the annotation leaves open follow from each class's counts and from two parameters. One says how many
    times as often a present label is kept as an absent one. The other is for the classes with next to no negative.
    """

    def __init__(self, annotation: Annotation, train_labels: Labels) -> None:
        super().__init__()
        self.annotation = annotation
        looked_at = max(train_labels.shape[0] * (1 - annotation.skipped), 1)
        counts = np.stack([count_by_class(train_labels, value) for value in (1, -1)])
        self.shares = nn.Buffer(torch.tensor(counts / looked_at).float(), persistent=False)
        self.is_asked = nn.Buffer(torch.tensor(~never_labelled(train_labels)), persistent=False)
        is_open = annotation.keep_present is None or annotation.keep_absent is None
        self.estimates = nn.Parameter(torch.zeros(2)) if is_open else None

    def rates(self) -> tuple[Tensor, Tensor]:
        """For each class [C], the chances that a present and that an absent label is kept."""
        positive, negative = self.shares
        if self.estimates is None:
            stated = self.annotation.keep_present, self.annotation.keep_absent
            present, absent = (torch.full_like(positive, rate or 0) for rate in stated)
        else:
            log_ratio, log_odds = self.estimates
            in_ratio, alone = positive + log_ratio.exp() * negative, positive + (1 - positive) * log_odds.sigmoid()
            present = torch.where(10 * negative > positive, in_ratio, alone * self.is_asked).clamp(1e-6, _MOST_KEPT)
            absent = negative / (1 - positive / present).clamp(min=1e-3)
        return present.clamp(1e-6, _MOST_KEPT), absent.clamp(1e-6, _MOST_KEPT)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        present, absent = self.rates()
        if_present, if_absent = torch.log1p(-present), torch.log1p(-absent)
        if_blank = if_absent + F.softplus(logits + if_present - if_absent) - F.softplus(logits)
        log_pattern = (unknowns(labels) * if_blank).sum(dim=1)
        log_pattern = log_pattern + positives(labels) @ present.log() + negatives(labels) @ absent.log()
        skipped = self.annotation.skipped
        return torch.where(labels.any(dim=1), log_pattern, _mixed(log_pattern, 1 - skipped, skipped))


def _mixed(log_probability: Tensor, weight: float, otherwise: float) -> Tensor:
    """log(weight · probability + otherwise)."""
    weighted = log_probability + math.log(max(weight, 1e-6))
    return weighted.logaddexp(torch.full_like(weighted, math.log(otherwise))) if otherwise else weighted


@register_method(
    "annotation-likelihood",
    title="Annotation likelihood",
    revision=1,
    mixable=False,
    about=About(
        citation="plbench's own, for the block-diagonal labels of Shen et al. (2024).",
        verified="equations",
    ),
)
class AnnotationLikelihood(nn.Module):
    """The cross-entropy of the known labels, and of the fact that these are the ones that are known."""

    lr_scale = 100.0

    def __init__(self, annotation: Annotation, train_labels: Labels) -> None:
        super().__init__()
        self.positives = float(count_by_class(train_labels, 1).sum())
        self.pattern: nn.Module | None = None
        if annotation.by_positive:
            self.pattern = DrawnBlocks(annotation, train_labels.shape[1])
        elif not (annotation.blocks or annotation.random_sample):
            self.pattern = KeptLabels(annotation, train_labels)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = known_bce(logits, labels)
        return loss if self.pattern is None else loss - self.pattern(logits, labels).sum()

    @torch.enable_grad()
    def chances(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each class's probability of being present [B, C], given all that is seen of the image."""
        # The gradient is that of complete labels, with each blank at that probability.
        logits = logits.detach().requires_grad_()
        return logits.detach().sigmoid() - torch.autograd.grad(self(logits, labels), logits)[0]

    def penalised(self) -> list[Penalised]:
        """What it has to estimate, for a head that is solved."""
        return [(estimates, 0.25, estimates.new_tensor(self.positives / 4)) for estimates in self.parameters()]
