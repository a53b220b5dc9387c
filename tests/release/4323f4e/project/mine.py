"""A user's plugin file."""

import torch
import torch.nn.functional as F

import plbench
from my_helpers import weighted

FLOOR = 0.05


@plbench.register_method("weak-negative", search={"weight": (0.01, 1.0, "log")})
def weak_negative(logits, labels, *, weight: float = 0.1, step: float = 1.0, features: int = 1):
    """`step` and `features` are hyperparameters here, whatever a later release reserves."""
    loss = F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), reduction="none")
    return weighted(loss, labels, max(weight, FLOOR)) * step * features


@plbench.register_method("slow-teacher", reduction="mean")
class SlowTeacher(torch.nn.Module):
    def __init__(self, num_images, num_classes, momentum: float = 0.5):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("targets", torch.zeros(num_images, num_classes))

    def before_epoch(self, epoch, scan):
        print(f"slow-teacher begins epoch {epoch}")

    def forward(self, logits, labels, *, indices):
        self.targets[indices] = torch.lerp(logits.detach().sigmoid(), self.targets[indices], self.momentum)
        targets = torch.where(labels == 0, self.targets[indices], (labels == 1).float())
        return F.binary_cross_entropy_with_logits(logits, targets)


@plbench.register_setting("some-classes")
def some_classes(labels, *, rng, proportion):
    labels[:, rng.random(labels.shape[1]) >= proportion] = 0
    return labels
