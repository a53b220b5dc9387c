"""Saliency regularisation adds the mean of the peaks of a class's map to its logit.

With self-training, confident predictions on a weak view become labels for a strong view. The paper's two baselines
ignore unknown labels, and differ only in their divisor.
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from plbench import About, NonNegative, PositiveCount, Report, register_method
from plbench.methods.terms import batch_normalised_bce, known_bce, unknowns

_URL = "https://openaccess.thecvf.com/content/ICCV2023/html/Wang_Saliency_Regularization_for_Self-Training_with_Partial_Annotations_ICCV_2023_paper.html"


@register_method(
    "s-bce",
    title="S-BCE",
    revision=1,
    reduction="mean",
    about=About(
        url=_URL,
        verified="equations",
        departures=("The paper says only that it divides by the classes; here the images are averaged too.",),
    ),
)
def standard_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of the known labels, divided by all B·C entries."""
    return known_bce(logits, labels) / logits.numel()


@register_method(
    "bn-bce", title="BN-BCE", revision=1, reduction="mean", about=About(url=_URL, verified="authors' code")
)
def normalised_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy averaged over the batch's known entries."""
    return batch_normalised_bce(logits, labels)


def saliency_pooling(maps: Tensor, *, alpha: NonNegative = 0.5, k: PositiveCount = 5) -> Tensor:
    """Class maps [B, C, H, W] to logits: their mean, plus alpha times the mean of their k largest values."""
    values = maps.flatten(2)
    return values.mean(dim=2) + alpha * values.topk(min(k, values.shape[2]), sorted=False).values.mean(dim=2)


@register_method(
    "sr",
    title="SR",
    revision=1,
    reduction="mean",
    pooling=saliency_pooling,
    bias=False,
    composable=True,
    search={"alpha": (0.0, 1.0), "k": (1, 10)},
    about=About(url=_URL, defaults="The authors', chosen for maps of 14×14.", verified="authors' code"),
)
def saliency_regularisation(logits: Tensor, labels: Tensor) -> Tensor:
    """A pooling rule that adds the peaks of each class map to its mean. Alone, it trains with BN-BCE."""
    return batch_normalised_bce(logits, labels)


@register_method(
    "sr-st",
    title="SR-ST",
    revision=1,
    reduction="mean",
    pooling=saliency_pooling,
    bias=False,
    dataset_defaults={"openimages": {"lambda_u": 0.1}},
    search={"alpha": (0.0, 1.0), "tau": (0.55, 0.95), "lambda_u": (0.1, 2.0, "log")},
    about=About(
        url=_URL,
        defaults="The authors', with the paper's `lambda_u` on Open Images.",
        verified="authors' code",
        departures=(
            "The paper's Eqs. 9-11 divide by each image's labels and show one supervised term. The authors' code "
            "divides by the batch's and has two, and this follows the code.",
        ),
    ),
)
def self_training(
    logits: Tensor,
    labels: Tensor,
    *,
    logits_strong: Tensor,
    report: Report,
    tau: Annotated[float, Field(gt=0.5, le=1)] = 0.6,
    lambda_u: NonNegative = 1.0,
) -> Tensor:
    """Saliency pooling, with pseudo labels from a weak view that train a strong view."""
    probabilities, unknown = logits.detach().sigmoid(), unknowns(labels)
    present, absent = (probabilities >= tau) * unknown, (1 - probabilities >= tau) * unknown
    report(flipped=present, ignored=unknown - present - absent)
    supervised = batch_normalised_bce(logits, labels) + batch_normalised_bce(logits_strong, labels)
    return supervised + lambda_u * batch_normalised_bce(logits_strong, present - absent)
