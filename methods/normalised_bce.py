"""The two baselines of the SR-ST paper. Both ignore unknown labels, and they differ only in their divisor."""

from torch import Tensor

from plbench import About, register_method
from plbench.methods.citations import SR_ST
from plbench.methods.terms import batch_normalised_bce, known_bce


@register_method(
    "s-bce",
    title="S-BCE",
    revision=1,
    reduction="mean",
    about=About(
        cite="wang2023saliency",
        url="https://openaccess.thecvf.com/content/ICCV2023/html/Wang_Saliency_Regularization_for_Self-Training_with_Partial_Annotations_ICCV_2023_paper.html",
        citation=SR_ST,
        verified="equations",
        departures=("The paper says only that it divides by the classes; here the images are averaged too.",),
    ),
)
def standard_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of the known labels, divided by all B·C entries."""
    return known_bce(logits, labels) / logits.numel()


register_method(
    "bn-bce",
    title="BN-BCE",
    revision=1,
    reduction="mean",
    about=About(
        cite="wang2023saliency",
        url="https://openaccess.thecvf.com/content/ICCV2023/html/Wang_Saliency_Regularization_for_Self-Training_with_Partial_Annotations_ICCV_2023_paper.html",
        citation=SR_ST,
        verified="authors' code",
    ),
)(batch_normalised_bce)
