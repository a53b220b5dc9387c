"""CLIP as it was pretrained: a class scores by how well a sentence with its name matches the image.

It sees no label and trains nothing, so it shows what the methods on CLIP start from.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plbench import Decline, register_method
from plbench.methods.clip_prompts import PHOTO, about_clip, filled, require_clip, scaled_cosines
from plbench.toolkit import NOT_FETCHED, Backbone, text_embeddings, text_encoder


def softmax_logits(scores: Tensor) -> Tensor:
    """The z whose sigmoid is the softmax of `scores` [B, C]. It stays exact where that probability rounds to 1."""
    is_best = scores.argmax(dim=1, keepdim=True) == torch.arange(scores.shape[1], device=scores.device)
    without_best = scores.masked_fill(is_best, -torch.inf).logsumexp(dim=1, keepdim=True)
    log_p = scores.log_softmax(dim=1).masked_fill(is_best, -1)
    return torch.where(is_best, scores - without_best, log_p - (1 - log_p.exp()).log())


class ZeroShotHead(nn.Module):
    def __init__(
        self, class_names: Sequence[str], backbone: Backbone, template: str = PHOTO, softmax: bool = True
    ) -> None:
        super().__init__()
        self.classes, self.softmax = nn.Buffer(text_embeddings(backbone, filled(template, class_names))), softmax
        is_exported = backbone.weights_hash == NOT_FETCHED  # then its stored buffers are about to be loaded
        self.scale = nn.Buffer(torch.ones(()) if is_exported else text_encoder(backbone).logit_scale.exp())

    def forward(self, features: Tensor) -> Tensor:
        scores = scaled_cosines(features, self.classes, self.scale)
        return softmax_logits(scores) if self.softmax else scores


def prepare(*, class_names: Sequence[str], backbone: Backbone, template: str, softmax: bool) -> dict[str, Any]:
    require_clip(backbone, "clip-vit-b-32.openai", template, class_names)
    if softmax and len(class_names) < 2:
        raise Decline("a softmax over one class is always 1; add --set clip-zero-shot.softmax=false")
    return {"note": "it sees no label"}


@register_method(
    "clip-zero-shot",
    title="Zero-shot CLIP",
    revision=1,
    trains=False,
    head=ZeroShotHead,
    pooled=True,
    raw_features=True,
    prepare=prepare,
    about=about_clip(
        url="https://arxiv.org/abs/2103.00020",
        defaults="One plain template, and CLIP's own softmax over the classes.",
        departures=(
            "CLIP picks one class for an image. Here each class's probability is its score, so at most one passes 0.5.",
            "Images are squashed to a square, not cropped.",
        ),
        check_with={},
    ),
)
def zero_shot(logits: Tensor, labels: Tensor) -> Tensor:
    """CLIP's own match of each image with each class name, with no training."""
    return 0 * logits.sum()
