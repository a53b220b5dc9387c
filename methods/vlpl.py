"""VLPL adds pseudo labels to entropy maximisation: an unknown label that a frozen CLIP finds likely counts as present.

CLIP is only a teacher. Any backbone learns from it, and the trained model does not need it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plbench import About, NonNegative, Positive, Probability, Report, register_method
from plbench.methods.clip_prompts import PHOTO, cosines, embedding_of, filled
from plbench.methods.entropy import entropy_maximisation
from plbench.methods.single_positive import LOG_EPS, NEGATIVES_ARE_OURS, log_losses
from plbench.methods.terms import require_table_fits, unknowns
from plbench.toolkit import UNTRAINED, Backbone, describe_teacher, text_embeddings, tokenise

_PSEUDO_TARGET = 0.9
_ROWS_AT_ONCE = 4096


def prepare(
    *,
    class_names: Sequence[str],
    download: bool,
    template: str,
    clip_model: str = "clip-vit-l-14-336.openai",
    clip_weights: str | None = None,
) -> dict[str, Any]:
    tokenise(filled(template, class_names))
    teacher = describe_teacher(clip_model, clip_weights, download, ("vlpl.clip_model", "vlpl.clip_weights"))
    untrained = "an untrained " if teacher.weights_hash == UNTRAINED else ""
    return {"teacher": teacher, "note": f"pseudo labels from {untrained}{teacher.name}"}


@register_method(
    "vlpl",
    title="VLPL",
    revision=1,
    reduction="mean",
    prepare=prepare,
    dataset_defaults={"voc": {"alpha": 0.2, "template": "{}"}, "coco": {"template": "{}"}},
    search={"threshold": (0.1, 0.3), "temperature": (0.01, 0.1, "log"), "alpha": (0.01, 0.5, "log")},
    about=About(
        url="https://arxiv.org/abs/2310.15985",
        defaults="Those of the authors' code for VOC, COCO and NUS-WIDE.",
        verified="authors' code",
        departures=(
            "CLIP sees each plain image once, with its own normalisation. The authors show it every flipped training "
            "image, with ImageNet's.",
            "The authors ship text embeddings with no code that makes them. Those for VOC and COCO are called "
            f"'labelonly', so bare names are used there, and elsewhere '{PHOTO}'",
            "Negative pseudo labels are left out, as in the authors' code.",
            NEGATIVES_ARE_OURS,
        ),
        outside_pretraining=True,
        check_with={"clip_model": "clip-vit-tiny"},
    ),
)
class VisionLanguagePseudoLabels(nn.Module):
    """Entropy maximisation, with positive pseudo labels from a frozen CLIP."""

    def __init__(
        self,
        num_images: int,
        class_names: Sequence[str],
        teacher: Backbone,
        teacher_features: Callable[[], Tensor],
        template: str = PHOTO,
        temperature: Positive = 0.01,
        threshold: Probability = 0.3,
    ) -> None:
        super().__init__()
        require_table_fits(num_images, len(class_names), 1, "em")
        classes = text_embeddings(teacher, filled(template, class_names))
        likely = [
            (cosines(embedding_of(features), classes) / temperature).softmax(dim=1) > threshold
            for features in teacher_features().split(_ROWS_AT_ONCE)
        ]
        self.likely = nn.Buffer(torch.cat(likely))

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        indices: Tensor,
        report: Report,
        alpha: NonNegative = 0.1,
        beta: NonNegative = 0.7,
    ) -> Tensor:
        pseudo = unknowns(labels) * self.likely[indices]
        report(flipped=pseudo)
        as_positive, as_negative = log_losses(logits, LOG_EPS)
        entropy = torch.lerp(as_negative, as_positive, logits.sigmoid())
        taught = beta * torch.lerp(as_negative, as_positive, _PSEUDO_TARGET)
        # A pseudo label takes the place of its entry's entropy term.
        return entropy_maximisation(logits, labels, alpha=alpha) + (pseudo * (taught + alpha * entropy)).mean()
