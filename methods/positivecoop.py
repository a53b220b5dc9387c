"""PositiveCoOp (https://arxiv.org/abs/2409.08381) is DualCoOp without the negative prompt.

Captions seldom say what is absent, so each class's negative embedding is learned directly in CLIP's joint space. The
authors' code also adds a learned offset to each positive prompt's embedding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plbench import Labels, NonNegative, Positive, PositiveCount, Probability, register_method
from plbench.methods.clip_prompts import PromptHead, Prompts, about_clip
from plbench.methods.dualcoop import (
    AS_DUALCOOP,
    CONTEXT_SPREAD,
    check_backbone,
    dual_context_optimisation,
    match_regions,
)
from plbench.toolkit import Backbone, text_encoder


class _Embeddings(nn.Module):
    """What is learned in the joint space, [C, E] each."""

    def __init__(self, classes: int, width: int, lr_scale: float) -> None:
        super().__init__()
        self.negative = nn.Parameter(torch.randn(classes, width))
        self.positive_offset = nn.Parameter(torch.randn(classes, width))
        self.lr_scale = lr_scale


class PositivePromptHead(PromptHead):
    def __init__(
        self,
        class_names: Sequence[str],
        backbone: Backbone,
        context_length: PositiveCount = 16,
        class_specific: bool = True,
        embedding_lr_scale: Positive = 100.0,
        region_scale: Positive = 20.0,
        output_scale: Positive = 5.0,
    ) -> None:
        super().__init__()
        encoder, classes = text_encoder(backbone), len(class_names)
        self.match = functools.partial(match_regions, region_scale=region_scale, output_scale=output_scale)
        self.prompts = Prompts(encoder, class_names, context_length)
        self.mean_region_offset = nn.Buffer(encoder.mean_region_offset.clone())
        shape = (classes if class_specific else 1, context_length, encoder.width)
        self.context = nn.Parameter(CONTEXT_SPREAD * torch.randn(shape))
        self.embeddings = _Embeddings(classes, encoder.embedding_width, embedding_lr_scale)

    def class_side(self) -> dict[str, Tensor]:
        return {
            "positive": self.prompts(self.context) + self.embeddings.positive_offset,
            "negative": self.embeddings.negative,
            "mean_region_offset": self.mean_region_offset,
        }


def prepare(*, class_names: Sequence[str], backbone: Backbone, context_length: int) -> dict[str, Any]:
    return check_backbone("PositiveCoOp", class_names, backbone, context_length)


@register_method(
    "positivecoop",
    title="PositiveCoOp",
    revision=1,
    head=PositivePromptHead,
    raw_features=True,
    composable=True,
    loss_weight=0.03,
    prepare=prepare,
    search={"loss_weight": (0.01, 0.3, "log"), "class_specific": [False, True]},
    about=about_clip(
        url="https://arxiv.org/abs/2409.08381",
        defaults="The authors' example for VOC. The recipe's learning rate is that of the prompts, so their "
        "0.5 is `lr=0.005`, with SGD and no weight decay.",
        departures=AS_DUALCOOP,
        check_with={
            "context_length": 2,
            "embedding_lr_scale": 10,
            "region_scale": 10,
            "output_scale": 1,
            "loss_weight": 0.003,
        },
    ),
)
def positive_context_optimisation(
    logits: Tensor,
    labels: Tensor,
    *,
    train_labels: Labels,
    gamma_pos: NonNegative = 1.0,
    gamma_neg: NonNegative = 2.0,
    clip: Probability = 0.05,
) -> Tensor:
    """A learned prompt and a learned negative embedding for each class on CLIP's regions; DualCoOp's loss."""
    return dual_context_optimisation(
        logits, labels, train_labels=train_labels, gamma_pos=gamma_pos, gamma_neg=gamma_neg, clip=clip
    )
