"""Unknown labels count as negatives, and those with the largest loss in the batch are rejected or corrected."""

import math

import torch
from torch import Tensor, nn

from plbench import About, NonNegative, Report, register_group, register_method
from plbench.methods.terms import bce, largest_unknowns, positives, require_table_fits, unknowns

register_group("ll", ["ll-r", "ll-ct", "ll-cp"])

SEARCH = {"delta_rel_percent": (0.01, 1.0, "log")}
_ABOUT = About(
    url="https://arxiv.org/abs/2206.03740",
    defaults="Those of Shen et al. (2024) on their datasets, and elsewhere those of the authors' later code.",
    verified="authors' code",
    departures=(
        "The share is taken of all B·C entries, as in the authors' code. Unlike that code, exactly that many are "
        "chosen, and never a known label.",
    ),
)


def _deltas(**by_family: float) -> dict[str, dict[str, float]]:
    return {family: {"delta_rel_percent": delta} for family, delta in by_family.items()}


PERMANENT_DELTAS = _deltas(voc=0.3, coco=0.5, nuswide=0.3)


def _largest_losses(logits: Tensor, unknown: Tensor, percent: float) -> Tensor:
    # Rounded first, or a whole number that floating point puts a hair too high would gain one.
    return largest_unknowns(logits, unknown, math.ceil(round(logits.numel() * percent / 100, 9)))


@register_method(
    "ll-r",
    title="LL-R",
    revision=1,
    reduction="mean",
    dataset_defaults=_deltas(voc=0.2, coco=0.3, nuswide=0.1),
    search=SEARCH,
    about=_ABOUT,
)
def reject(
    logits: Tensor, labels: Tensor, *, epoch: int, report: Report, delta_rel_percent: NonNegative = 0.5
) -> Tensor:
    """The unknown labels with the largest loss are left out, more of them each epoch."""
    rejected = _largest_losses(logits, unknowns(labels), epoch * delta_rel_percent)
    report(ignored=rejected)
    return (bce(logits, positives(labels)) * (1 - rejected)).mean()


@register_method(
    "ll-ct",
    title="LL-Ct",
    revision=1,
    reduction="mean",
    dataset_defaults=_deltas(voc=0.1, coco=0.1, nuswide=0.1),
    search=SEARCH,
    about=_ABOUT,
)
def correct_temporarily(
    logits: Tensor, labels: Tensor, *, epoch: int, report: Report, delta_rel_percent: NonNegative = 0.2
) -> Tensor:
    """The unknown labels with the largest loss are positives for one step, more of them each epoch."""
    flipped = _largest_losses(logits, unknowns(labels), epoch * delta_rel_percent)
    report(flipped=flipped)
    return bce(logits, positives(labels) + flipped).mean()


@register_method(
    "ll-cp", title="LL-Cp", revision=1, reduction="mean", dataset_defaults=PERMANENT_DELTAS, search=SEARCH, about=_ABOUT
)
class CorrectPermanently(nn.Module):
    """The unknown labels with the largest loss become positives for good."""

    def __init__(self, *, num_images: int, num_classes: int) -> None:
        super().__init__()
        require_table_fits(num_images, num_classes, entry_bytes=1, instead="ll-ct")
        self.corrected = nn.Buffer(torch.zeros(num_images, num_classes, dtype=torch.int8))

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        indices: Tensor,
        report: Report,
        delta_rel_percent: NonNegative = 0.1,
    ) -> Tensor:
        unknown = unknowns(labels)
        flipped = self.corrected.index_select(0, indices).to(logits.dtype) * unknown
        if epoch >= 1:
            flipped = flipped + _largest_losses(logits, unknown - flipped, delta_rel_percent)
            self.corrected[indices] = flipped.to(torch.int8)
        report(flipped=flipped)
        return bce(logits, positives(labels) + flipped).mean()
