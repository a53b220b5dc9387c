"""LogicMix averages a few images, and joins their labels with a logical OR in which unknown is a third value.

Mixtures have more positives and fewer negatives than plain images, so its loss focuses on each kind differently.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, InputError, NonNegative, PositiveCount, Probability, Scan, register_method
from plbench.methods.asl import exponents, focused_loss
from plbench.methods.terms import positives, require_table_fits, unknowns

ABOUT = About(
    url="https://arxiv.org/abs/2405.15860",
    defaults="The authors' code (maxium0526/logic_mix), without its pseudo labels.",
    departures=(
        "An image's partners are other images of its batch, where the authors draw them from the whole dataset.",
        "The authors' 84.3 mAP on COCO is their whole framework, which adds RandAugment and, from epoch 20 of 60, "
        "pseudo labels. Set `pseudo_label_epoch` for those; they come from the live weights, not their EMA.",
    ),
    verified="authors' code",
    check_with={"pseudo_label_epoch": 1, "pseudo_label_logit": 2.5},
)


def logical_or(weights: Tensor, labels: Tensor) -> Tensor:
    """The labels of mixtures [B, B]: present if present in any part, absent if absent in all, and otherwise unknown."""
    any_present, any_unknown = ((weights @ mask).sign() for mask in (positives(labels), unknowns(labels)))
    return any_present - (1 - any_present) * (1 - any_unknown)


def mix(
    labels: Tensor, *, probability: Probability = 0.5, fewest_images: PositiveCount = 2, most_images: PositiveCount = 3
) -> tuple[Tensor, Tensor]:
    size, device = len(labels), labels.device
    counts = torch.randint(fewest_images, most_images + 1, (size, 1), device=device)
    counts = torch.where(torch.rand(size, 1, device=device) < probability, counts, 1)
    # Each image comes first in its own mixture, and is never its own partner unless it is alone in the batch.
    offsets = F.pad(1 + torch.randint(max(size - 1, 1), (size, most_images - 1), device=device), (1, 0))
    parts = (torch.arange(size, device=device)[:, None] + offsets) % size
    is_part = torch.arange(most_images, device=device) < counts
    weights = labels.new_zeros(size, size).scatter_add_(1, parts, is_part.to(labels.dtype)) / counts
    return weights, logical_or(weights, labels)


def check_counts(*, fewest_images: int, most_images: int) -> dict[str, str]:
    if fewest_images > most_images:
        raise InputError(f"logicmix: fewest_images ({fewest_images}) is above most_images ({most_images}). Lower it.")
    return {}


@register_method(
    "logicmix",
    title="LogicMix",
    revision=1,
    mixing=mix,
    prepare=check_counts,
    composable=True,
    search={"probability": (0.1, 1.0), "most_images": (2, 4), "mixed_gamma_pos": (0.0, 4.0)},
    about=ABOUT,
)
class DecoupledAsymmetric(nn.Module):
    """Mixes images and ORs their labels. Alone, it takes an asymmetric loss on known labels, reversed for mixtures."""

    def __init__(
        self,
        *,
        num_images: int,
        num_classes: int,
        pseudo_label_epoch: PositiveCount | None = None,
        pseudo_label_logit: NonNegative = 4.0,
    ) -> None:
        super().__init__()
        self.start_epoch, self.threshold = pseudo_label_epoch or float("inf"), pseudo_label_logit
        rows = num_images if pseudo_label_epoch else 0
        require_table_fits(rows, num_classes, 1, instead="logicmix without pseudo_label_epoch")
        self.completed = nn.Buffer(torch.zeros(rows, num_classes, dtype=torch.int8))

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        if epoch >= self.start_epoch:
            for indices, labels, outputs in scan():
                confident = outputs["logits"].sign() * (outputs["logits"].abs() > self.threshold)
                self.completed[indices] = torch.where(labels == 0, confident, labels).to(torch.int8)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        mixing_weights: Tensor,
        indices: Tensor,
        epoch: int,
        gamma_pos: NonNegative = 0.0,
        gamma_neg: NonNegative = 4.0,
        clip: Probability = 0.05,
        mixed_gamma_pos: NonNegative = 4.0,
        mixed_gamma_neg: NonNegative = 0.0,
        mixed_clip: Probability = 0.0,
    ) -> Tensor:
        if epoch >= self.start_epoch:
            labels = logical_or(mixing_weights, self.completed.index_select(0, indices).to(mixing_weights.dtype))

        def asymmetric(labels: Tensor, gamma_pos: float, gamma_neg: float, clip: float) -> Tensor:
            gamma = exponents(labels, gamma_pos, gamma_neg, 0.0)
            return focused_loss(logits, positives(labels), gamma, clip, detach=True, ignored=unknowns(labels))

        is_mixed = mixing_weights.diagonal()[:, None] < 1
        plain = asymmetric(labels * ~is_mixed, gamma_pos, gamma_neg, clip)
        return plain + asymmetric(labels * is_mixed, mixed_gamma_pos, mixed_gamma_neg, mixed_clip)
