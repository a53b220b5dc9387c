"""Four ways to learn from one positive an image: weaken the assumed negatives, smooth them, or drop them.

Without them, something must keep the model from calling everything positive: EPR and ROLE are told how many positives
an image has on average.
"""

import math

import torch
from torch import Tensor, nn

from plbench import About, Decline, Labels, Positive, Probability, register_method
from plbench.methods.terms import negatives, positives, require_table_fits, unknowns
from plbench.toolkit import dense_rows

LOG_EPS = 1e-5
_KNOWN_START, _UNKNOWN_START = (math.log(p / (1 - p)) for p in (0.995, 0.6))  # of ROLE's estimates, as logits
NEGATIVES_ARE_OURS = "The authors' code refuses known negatives; here they get the usual cross-entropy."
_MEAN_POSITIVES = {"voc": 1.5, "coco": 2.9, "nuswide": 1.9, "cub": 31.4, "shapes": 3.0}
EXPECTED_POSITIVES = {family: {"expected_positives": mean} for family, mean in _MEAN_POSITIVES.items()}
_NEEDS_A_COUNT = (
    "The authors'. `expected_positives` is outside knowledge and is never read from hidden labels: on other data the "
    "method declines until it is set."
)


def _about(defaults: str = "The authors'.", departure: str = NEGATIVES_ARE_OURS) -> About:
    return About(
        url="https://arxiv.org/abs/2106.09708", defaults=defaults, verified="authors' code", departures=(departure,)
    )


def log_losses(logits: Tensor, log_eps: float) -> tuple[Tensor, Tensor]:
    """Each entry's loss as a positive and as a negative, with the authors' floor."""
    return -(logits.sigmoid() + log_eps).log(), -((-logits).sigmoid() + log_eps).log()


def count_penalty(logits: Tensor, expected_positives: float) -> Tensor:
    """It squares the batch's mean, not each image's count."""
    return ((logits.sigmoid().sum(dim=1).mean() - expected_positives) / logits.shape[-1]) ** 2


def required(expected_positives: float | None, name: str) -> float:
    if expected_positives is None:
        raise Decline(f"it must be told the mean number of positives an image: --set {name}.expected_positives=N")
    return expected_positives


@register_method("wan", title="WAN", revision=1, reduction="mean", about=_about())
def weak_assumed_negatives(logits: Tensor, labels: Tensor, *, log_eps: Positive = LOG_EPS) -> Tensor:
    """Unknown labels count as negatives of weight 1/(C-1)."""
    as_positive, as_negative = log_losses(logits, log_eps)
    weights = negatives(labels) + unknowns(labels) / max(labels.shape[-1] - 1, 1)
    return (positives(labels) * as_positive + weights * as_negative).mean()


@register_method(
    "an-ls",
    title="AN-LS",
    revision=1,
    reduction="mean",
    search={"smoothing": (0.01, 0.3, "log")},
    about=_about(departure="The authors' code refuses known negatives; here they are smoothed like unknown labels."),
)
def label_smoothing(
    logits: Tensor, labels: Tensor, *, smoothing: Probability = 0.1, log_eps: Positive = LOG_EPS
) -> Tensor:
    """Unknown labels count as negatives, and all targets are smoothed."""
    as_positive, as_negative = log_losses(logits, log_eps)
    return torch.lerp(as_negative, as_positive, smoothing + (1 - 2 * smoothing) * positives(labels)).mean()


@register_method(
    "epr",
    title="EPR",
    revision=1,
    reduction="mean",
    mixable=False,  # a mixture of images has more positives than the expected number
    dataset_defaults=EXPECTED_POSITIVES,
    about=_about(_NEEDS_A_COUNT),
)
def expected_positive_regularisation(
    logits: Tensor, labels: Tensor, *, expected_positives: Positive | None = None, log_eps: Positive = LOG_EPS
) -> Tensor:
    """Unknown labels are ignored, and the predicted number of positives is held near the expected one."""
    as_positive, as_negative = log_losses(logits, log_eps)
    known = (positives(labels) * as_positive + negatives(labels) * as_negative).mean()
    return known + count_penalty(logits, required(expected_positives, "epr"))


@register_method(
    "role",
    title="ROLE",
    revision=1,
    reduction="mean",
    dataset_defaults=EXPECTED_POSITIVES,
    search={"lr_scale": (100.0, 30000.0, "log")},
    about=_about(_NEEDS_A_COUNT),
)
class OnlineLabelEstimation(nn.Module):
    """A trained table of label estimates and the network teach each other, both under EPR."""

    def __init__(
        self,
        *,
        train_labels: Labels,
        num_images: int,
        num_classes: int,
        expected_positives: Positive | None = None,
        lr_scale: Positive = 10.0,
    ) -> None:
        super().__init__()
        self.expected_positives, self.lr_scale = required(expected_positives, "role"), lr_scale
        require_table_fits(num_images, num_classes, entry_bytes=16, instead="epr")  # with its gradient and two moments
        labels = torch.tensor(dense_rows(train_labels, slice(None)), dtype=torch.float32)
        guesses = (2 * torch.rand(labels.shape) - 1) * _UNKNOWN_START
        self.estimates = nn.Parameter(labels * _KNOWN_START + unknowns(labels) * guesses)

    def forward(self, logits: Tensor, labels: Tensor, *, indices: Tensor, log_eps: Positive = LOG_EPS) -> Tensor:
        def taught(student: Tensor, teacher: Tensor) -> Tensor:
            as_positive, as_negative = log_losses(student, log_eps)
            target = teacher.detach().sigmoid()
            terms = (positives(labels) + target) * as_positive + (negatives(labels) + 1 - target) * as_negative
            return terms.mean() + count_penalty(student, self.expected_positives)

        estimates = self.estimates.index_select(0, indices)
        return (taught(logits, estimates) + taught(estimates, logits)) / 2
