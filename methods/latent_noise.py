"""Latent noise takes a label for a noisy report: one classifier says what is visible, and another what gets reported.

Training fits the chance of a report, summed over whether the class is visible, and testing uses the first classifier.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Labels, Outputs, Probability, register_method
from plbench.methods.terms import bce, in_float32, positives
from plbench.toolkit import count_by_class

ABOUT = About(
    url="https://arxiv.org/abs/1512.06974",
    defaults="The authors' classification model (imisra/latent-noise-icnm), which spends 2 of 4 epochs on plain "
    "cross-entropy.",
    departures=(
        "The authors' labels are only reported or not. Here an unknown label is one not reported, and a known negative "
        "is neither reported nor visible.",
        "Both phases are one run, and the head trains at the recipe's learning rate, not ten times it.",
        "The classifier's bias starts at each class's share of positives, not at -6.58 or at the recipe's bias.",
        "Probabilities have no floor of 1e-5: the loss is computed in logarithms.",
        "The authors' variant that pools image regions by a noisy OR is left out.",
    ),
    verified="authors' code",
    check_with={"warmup_share": 0.34},
)

# The authors' biases are -6.58 where report and visibility agree and -9.87 elsewhere. Only their difference counts.
_DISAGREEMENT_BIAS = -3.29


class VisibleAndReported(nn.Module):
    def __init__(self, num_features: int, train_labels: Labels) -> None:
        super().__init__()
        num_images, num_classes = train_labels.shape
        self.visible = nn.Linear(num_features, num_classes)
        self.joint = nn.Linear(num_features, 4 * num_classes)  # [reported, visible, class]
        for layer in (self.visible, self.joint):
            nn.init.normal_(layer.weight, std=0.001)
        # From too high a start the reports' own classifier fits better, takes over, and leaves this one blank.
        shares = (count_by_class(train_labels, 1) + 1) / (num_images + 2)
        self.visible.bias.data.copy_(torch.as_tensor(shares).logit())
        nn.init.zeros_(self.joint.bias)
        nn.init.constant_(self.joint.bias[num_classes : 3 * num_classes], _DISAGREEMENT_BIAS)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """`reporting` [B, 2, C] holds the logits of a report, given that the class is absent, and visible."""
        joint = in_float32(self.joint, features).unflatten(1, (2, 2, -1))
        # A softmax over the four cases, conditioned on visibility, leaves a sigmoid of this difference.
        return {"logits": in_float32(self.visible, features), "reporting": joint[:, 1] - joint[:, 0]}


@register_method(
    "latent-noise",
    title="Latent noise",
    revision=1,
    reduction="mean",
    head=VisibleAndReported,
    pooled=True,
    search={"warmup_share": (0.0, 0.75)},
    about=ABOUT,
)
def latent_noise(
    logits: Tensor, labels: Tensor, *, outputs: Outputs, epoch: int, num_epochs: int, warmup_share: Probability = 0.5
) -> Tensor:
    """An unknown label is either absent, or visible and not reported; a second classifier learns which."""
    if epoch < math.floor(warmup_share * num_epochs):
        return bce(logits, positives(labels)).mean()
    if_absent, if_visible = (-bce(z, positives(labels)) for z in outputs["reporting"].unbind(1))
    absent, visible = F.logsigmoid(-logits) + if_absent, F.logsigmoid(logits) + if_visible
    return -torch.where(labels == -1, absent, torch.logaddexp(absent, visible)).mean()
