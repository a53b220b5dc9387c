"""DualCoOp learns two prompts for a frozen CLIP: one says that a class is present, the other that it is absent.

Each region of the image is matched with both, and the regions that match the first count most.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plbench import Labels, NonNegative, Positive, PositiveCount, Probability, register_method
from plbench.methods.asl import exponents, focused_loss
from plbench.methods.clip_prompts import PromptHead, Prompts, about_clip, blank_context, cosines, require_clip
from plbench.methods.terms import positives, unknowns
from plbench.toolkit import Backbone, clip, text_encoder

CONTEXT_SPREAD, _LOG_EPS = 0.02, 1e-6
AS_DUALCOOP = (
    "The recipe decides what is frozen, and a ViT is accepted. The authors freeze a ResNet; a caption notes any other "
    "choice.",
    "Where only positives are known, unknown labels count as negatives. Otherwise every class would be found.",
)


def region_logits(
    region_features: Tensor, text_positive: Tensor, text_negative: Tensor, *, region_scale: float, output_scale: float
) -> Tensor:
    """Logits [B, C] from regions [B, R, E] and embeddings [C, E]. Their sigmoid is the authors' two-way softmax."""
    present, absent = (region_scale * cosines(region_features, text) for text in (text_positive, text_negative))
    return output_scale * (present.softmax(dim=1) * (present - absent)).sum(dim=1)


def match_regions(
    maps: Tensor, positive: Tensor, negative: Tensor, mean_region_offset: Tensor, **scales: float
) -> Tensor:
    """The first half of a CLIP backbone's channels embeds the regions. Their mean counts as one more."""
    regions = maps[:, : maps.shape[1] // 2].flatten(2).transpose(1, 2).to(mean_region_offset.dtype)
    regions = torch.cat([regions.mean(dim=1, keepdim=True) + mean_region_offset, regions], dim=1)
    return region_logits(regions, positive, negative, **scales)


class DualPromptHead(PromptHead):
    def __init__(
        self,
        class_names: Sequence[str],
        backbone: Backbone,
        context_length: PositiveCount = 16,
        class_specific: bool = False,
        region_scale: Positive = 20.0,
        output_scale: Positive = 5.0,
    ) -> None:
        super().__init__()
        encoder = text_encoder(backbone)
        self.match = functools.partial(match_regions, region_scale=region_scale, output_scale=output_scale)
        self.prompts = Prompts(encoder, class_names, context_length)
        self.mean_region_offset = nn.Buffer(encoder.mean_region_offset.clone())
        shape = (len(class_names) if class_specific else 1, context_length, encoder.width)
        self.positive_context = nn.Parameter(CONTEXT_SPREAD * torch.randn(shape))
        self.negative_context = nn.Parameter(CONTEXT_SPREAD * torch.randn(shape))

    def class_side(self) -> dict[str, Tensor]:
        positive, negative = self.prompts(self.positive_context), self.prompts(self.negative_context)
        return {"positive": positive, "negative": negative, "mean_region_offset": self.mean_region_offset}


def prepare(*, class_names: Sequence[str], backbone: Backbone, context_length: int) -> dict[str, Any]:
    return check_backbone("DualCoOp", class_names, backbone, context_length)


def check_backbone(title: str, class_names: Sequence[str], backbone: Backbone, context_length: int) -> dict[str, Any]:
    require_clip(backbone, "clip-rn101.openai", blank_context(context_length), class_names, learned=True)
    departures = [
        *([] if clip.is_resnet(backbone.name) else ["its regions come from a ViT"]),
        *([] if backbone.trained_parameters == 0 else ["the image encoder trains"]),
    ]
    return {"note": f"unlike the authors' {title}, {' and '.join(departures)}"} if departures else {}


@register_method(
    "dualcoop",
    title="DualCoOp",
    revision=2,
    head=DualPromptHead,
    raw_features=True,
    composable=True,
    loss_weight=0.03,
    prepare=prepare,
    search={"loss_weight": (0.01, 0.3, "log"), "class_specific": [False, True]},
    about=about_clip(
        url="https://arxiv.org/abs/2206.09541",
        defaults="The authors' example for COCO with half of the labels. With fewer they raise loss_weight.",
        departures=AS_DUALCOOP,
        check_with={
            "context_length": 2,
            "class_specific": True,
            "region_scale": 10,
            "output_scale": 1,
            "loss_weight": 0.003,
        },
    ),
)
def dual_context_optimisation(
    logits: Tensor,
    labels: Tensor,
    *,
    train_labels: Labels,
    gamma_pos: NonNegative = 1.0,
    gamma_neg: NonNegative = 2.0,
    clip: Probability = 0.05,
    detach_focal: bool = True,
) -> Tensor:
    """Two learned prompts for each class on CLIP's regions; asymmetric loss on the known labels."""
    gamma = exponents(labels, gamma_pos, gamma_neg, gamma_neg)
    has_only_positives = train_labels.min() >= 0 and train_labels.max() == 1
    ignored = unknowns(labels) * (not has_only_positives)
    return focused_loss(logits, positives(labels), gamma, clip, detach_focal, ignored, _LOG_EPS)
