"""A head that starts from what the class names say, and lets the labels correct it.

    logit = trust · zero-shot scores + weight · features + bias

The zero-shot scores compare each class's name with the whole image and with its regions. They have no parameter, so on
cached features they are computed once. Alone, the head is solved like `ridge-likelihood`. In a combination, any loss
trains it.

Regions are embedded as in MaskCLIP (Zhou et al., ECCV 2022), and compete with names of backgrounds as in CLIP-ES (Lin
et al., CVPR 2023).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Annotation, Positive, register_method
from plbench.methods.clip_prompts import PHOTO, cosines, embedding_of, filled, require_clip
from plbench.methods.linear import kept_axes
from plbench.methods.ridge_likelihood import fit_stacked, spreads_of
from plbench.methods.terms import in_float32, positives
from plbench.toolkit import Backbone, read_descriptions, text_embeddings, user_path

_BACKGROUNDS = (
    *("ground", "grass", "tree", "sky", "water", "wall", "floor", "ceiling", "building", "road"),
    *("mountain", "rock", "sand", "snow", "room", "window", "fence", "food", "furniture", "object"),
)
"""They join each softmax, so that an image or a region can show none of the classes."""
_IMAGE_SCALE, _REGION_SCALE, _BEST_REGIONS = 100.0, 50.0, 2
_FIRST_TRUST = (0.4, 0.6, 1.3)
"""In the image's probability, its logarithm, and the log probability of the best regions."""
_FIRST_BIAS = -3.0
_TRUST_PENALTY, _CLASS_TRUST_PENALTY, _CLASS_BIAS_PENALTY = 50.0, 5.0, 1.0
_RIDGE_SCALE, _RIDGE_TRUST_PENALTY = 10.0, 5.0


class Weighing(nn.Module):
    """Logits [B, C] from zero-shot scores [B, C, 3]. Each class departs from what all classes share."""

    lr_scale = 10.0

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.shared_trust, self.class_trust = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(classes * 3))
        self.shared_bias, self.class_bias = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(classes))
        self.first_trust = nn.Buffer(torch.tensor(_FIRST_TRUST))

    def forward(self, scores: Tensor) -> Tensor:
        trust = self.first_trust + self.shared_trust + self.class_trust.view(-1, 3)
        return (scores * trust).sum(dim=2) + _FIRST_BIAS + self.shared_bias + self.class_bias


class TextPriorHead(nn.Module):
    def __init__(
        self,
        num_features: int,
        num_classes: int,
        backbone: Backbone,
        prepared: Mapping[str, Any],
        penalty: Positive = 0.15,
    ) -> None:
        super().__init__()
        self.penalty, self.classes = penalty, num_classes
        # A linear probe's learning rate is made for features about ten times as long. It applies to the weighing too.
        self.lr_scale = 1.0 if backbone.trained_parameters else 10.0
        self.texts = nn.Buffer(text_embeddings(backbone, prepared["prompts"]))
        self.feature_mean = nn.Buffer(torch.zeros(num_features))
        self.score_mean, self.score_factor = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))
        self.weighing = Weighing(num_classes)
        self.weight = nn.Parameter(torch.zeros(num_classes, num_features))

    def summarise(self, maps: Tensor) -> Tensor:
        """[B, D + 3C] from maps [B, D, H, W]: the mean feature, and then the zero-shot scores."""
        features, regions = maps.float().mean(dim=(2, 3)), maps[:, : maps.shape[1] // 2].flatten(2).transpose(1, 2)
        of_image = (_IMAGE_SCALE * cosines(embedding_of(features), self.texts)).log_softmax(dim=1)
        by_region = (_REGION_SCALE * cosines(regions, self.texts)).log_softmax(dim=2)
        of_regions = by_region.topk(min(_BEST_REGIONS, regions.shape[1]), dim=1).values.mean(dim=1)
        scores = torch.stack([of_image.exp(), of_image, of_regions], dim=2)[:, : self.classes]
        return torch.cat([features, scores.flatten(1)], dim=1)

    def forward(self, summaries: Tensor) -> Tensor:
        return in_float32(lambda precise: self.logits(*self.inputs(precise)), summaries)

    def logits(self, features: Tensor, scores: Tensor) -> Tensor:
        return self.weighing(scores) + features @ self.weight.T

    def inputs(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """The features [B, D], and the standardised scores [B, C, 3].

        A penalty on the weight is the same as shorter features, and in that form it holds under any loss.
        """
        features, scores = self._split(summaries)
        shortened = F.normalize(features - self.feature_mean, dim=1) * self.penalty**-0.5
        return shortened, (scores - self.score_mean) * self.score_factor

    def _split(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        width = self.feature_mean.shape[0]
        return summaries[:, :width], summaries[:, width:].unflatten(1, (self.classes, 3))

    def solve(self, summaries: Tensor, labels: Tensor) -> None:
        """Take the training images' statistics. All classes share them, so the names also say which are common."""
        features, scores = self._split(summaries)
        self.feature_mean.copy_(features.mean(dim=0))
        self.score_mean.copy_(scores.mean(dim=(0, 1)))
        self.score_factor.copy_(1 / scores.std(dim=0, correction=0).mean(dim=0).clamp(min=1e-3))
        self.score_factor.mul_(worth_of_names(self.weighing(self.inputs(summaries)[1]), labels == 1))


def worth_of_names(logits: Tensor, is_positive: Tensor) -> Tensor:
    """From 0 to 1, by how far the zero-shot `logits` [N, C] set a class's known positives above its other images.

    Real names do so by about two standard deviations, and codes by none. Before any label, one is assumed.
    """
    standardised = (logits - logits.mean(dim=0)) / logits.std(dim=0, correction=0).clamp(min=1e-6)
    positives = is_positive.sum(dim=0)
    others = (1 - positives / len(logits)).clamp(min=0.05)
    gaps = (standardised * is_positive).sum(dim=0) / positives.clamp(min=1) / others
    evidence = positives / (positives + 2)
    return (2 * (evidence @ gaps + 1) / (evidence.sum() + 1) - 0.5).clamp(0, 1)


def prepare(
    *, class_names: Sequence[str], backbone: Backbone, template: str = PHOTO, descriptions: str | None = None
) -> dict[str, Any]:
    described = read_descriptions(user_path(descriptions), class_names) if descriptions else {}
    names = [described.get(name, name) for name in class_names]
    require_clip(backbone, "clip-vit-b-32.openai", template, names)
    # A background that is among the classes would take half of that class's probability.
    words = {word.removesuffix("s") for name in names for word in name.lower().replace("_", " ").split()}
    return {"prompts": filled(template, [*names, *(name for name in _BACKGROUNDS if name not in words)])}


@register_method(
    "text-prior",
    title="Text prior",
    revision=3,
    head=TextPriorHead,
    raw_features=True,
    prepare=prepare,
    composable=True,
    trains=False,
    search={"penalty": (0.02, 1.0, "log")},
    about=About(
        citation="plbench's own, on the zero-shot scores of Radford et al. (2021).",
        defaults="Chosen on held-out training photos of VOC and COCO, with CLIP ViT-B/32.",
        verified="equations",
        departures=(
            "Alone, it is solved like `ridge-likelihood`, with ten times the penalty. The backbone stays as it starts.",
        ),
        outside_pretraining=True,
        check_with={"backbone": "clip-vit-tiny"},
    ),
)
class SolvedTextPrior(nn.Module):
    """Zero-shot scores from the class names, for the image and its regions, plus a linear correction."""

    def __init__(self, annotation: Annotation) -> None:
        super().__init__()
        self.annotation = annotation

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return 0 * logits.sum()

    def solve(self, head: TextPriorHead, summaries: Tensor, labels: Tensor) -> None:
        """The weight is that of a ridge regression, and the likelihood decides how far it is trusted."""
        (features, scores), weighing = head.inputs(summaries), head.weighing
        ridge_trust, spreads = labels.new_zeros(2, requires_grad=True), labels.new_ones(labels.shape[1], 2)

        def model(ridge_scores: Tensor) -> Callable[[], Tensor]:
            spreads.copy_(spreads_of(ridge_scores, labels))
            return lambda: weighing(scores) + ridge_scores * (ridge_trust / spreads).sum(dim=1)

        curvature = 0.5 * positives(labels).sum(dim=0) + 1
        terms = [
            (ridge_trust, _RIDGE_TRUST_PENALTY, curvature.sum()),
            (weighing.shared_trust, _TRUST_PENALTY, curvature.sum()),
            (weighing.class_trust, _CLASS_TRUST_PENALTY, curvature.repeat_interleave(3)),
            (weighing.shared_bias, 0.1, curvature.sum()),
            (weighing.class_bias, _CLASS_BIAS_PENALTY, curvature),
        ]
        # Trials differ in how far their features are shortened, and share those of length 1.
        axes = kept_axes(summaries, "of length 1", lambda _: features * head.penalty**0.5)
        weight = fit_stacked(axes, labels, self.annotation, _RIDGE_SCALE * head.penalty, model, terms)
        head.weight.copy_(weight * (ridge_trust / spreads).sum(dim=1, keepdim=True) * head.penalty**0.5)
