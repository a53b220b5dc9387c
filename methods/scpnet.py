"""SCPNet takes the likeness of class names in CLIP as a graph, and passes learned prompts' embeddings through it.

SPLC trains it, and so does agreement between a strong view and the weak view's pseudo labels, hard and graph-smoothed.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from plbench import Count, NonNegative, Positive, PositiveCount, Probability, Report, register_method
from plbench.methods.clip_prompts import PHOTO, CosineHead, Prompts, about_clip, cosines, filled, require_clip
from plbench.methods.splc import self_paced_loss_correction
from plbench.methods.terms import negatives, positives, require_table_fits
from plbench.toolkit import Backbone, text_encoder

Share = Annotated[float, Field(gt=0, le=1)]
GRAPH_IS_COMPUTED = (
    "The authors ship their class likenesses as files, with no code that makes them. Here they are the cosines of "
    f"the backbone's own embeddings of '{PHOTO}'"
)
NEGATIVES_STAND = "The authors' code knows no known negative. Here none becomes a positive."
WHEN_FROZEN = "On a frozen encoder, a fixed bias starts the mean logit at -2, and the learning rate is a tenth."
_CONTEXT = "a photo of a"
_LOG_FLOOR = math.log(1e-8)


def likeness_graph(embeddings: Tensor, neighbours: int, neighbour_weight: float) -> tuple[Tensor, Tensor]:
    """Weights [C, C], and a mask of the links kept: each row's `neighbours` most alike, itself among them.

    The others share `neighbour_weight` in proportion to their likeness, and the class keeps the rest.
    """
    itself = torch.eye(len(embeddings))
    likeness = cosines(embeddings, embeddings).clamp(min=0) * (1 - itself)
    kept = torch.zeros_like(likeness).scatter(1, (likeness + 2 * itself).topk(max(neighbours, 1)).indices, 1)
    return neighbour_weight * F.normalize(likeness * kept, p=1) + (1 - neighbour_weight) * itself, kept


class GraphNetwork(nn.Module):
    """Three graph convolutions, from embeddings [C, E] back to that width."""

    def __init__(self, width: int, hidden_width: int, lr_scale: float) -> None:
        super().__init__()
        self.lr_scale = lr_scale
        self.weights = nn.ParameterList(
            torch.empty(inputs, outputs).uniform_(-(outputs**-0.5), outputs**-0.5)
            for inputs, outputs in pairwise((width, hidden_width, hidden_width, width))
        )

    def forward(self, embeddings: Tensor, graph: Tensor) -> Tensor:
        for layer, weight in enumerate(self.weights):
            embeddings = graph @ ((F.leaky_relu(embeddings, 0.2) if layer else embeddings) @ weight)
        return embeddings


class SemanticPromptHead(CosineHead):
    def __init__(
        self,
        class_names: Sequence[str],
        backbone: Backbone,
        prepared: Mapping[str, Any],
        neighbour_share: Share = 62 / 80,
        neighbour_weight: Probability = 0.2,
        temperature: Positive = 0.2,
        graph_width: PositiveCount = 2048,
        graph_lr_scale: NonNegative = 1 / 3,
        scale: Positive | None = 10.0,
    ) -> None:
        """With no `scale`, CLIP's own is taken, and trained."""
        super().__init__(prepared)
        encoder = text_encoder(backbone)
        self.context = nn.Parameter(encoder.words([_CONTEXT])[0][:, 1:-1].clone(memory_format=torch.contiguous_format))
        self.prompts = Prompts(encoder, class_names, self.context.shape[1])
        self.network = GraphNetwork(encoder.embedding_width, graph_width, graph_lr_scale)
        self.log_scale = (
            nn.Buffer(torch.tensor(math.log(scale))) if scale else nn.Parameter(encoder.logit_scale.clone())
        )
        neighbours = round(neighbour_share * len(class_names))
        graph, kept = likeness_graph(encoder.embed(filled(PHOTO, class_names)), neighbours, neighbour_weight)
        self.graph = nn.Buffer(graph)
        self.smoothing = nn.Buffer((graph / temperature).masked_fill(kept == 0, -torch.inf).softmax(dim=1))

    def class_side(self) -> dict[str, Tensor]:
        classes = self.prompts(self.context)
        classes = classes + self.network(classes, self.graph)
        return {"classes": classes, "scale": self.log_scale.exp(), "bias": self.bias}


def prepare(*, class_names: Sequence[str], backbone: Backbone) -> dict[str, Any]:
    require_clip(backbone, "clip-rn50.openai", PHOTO, class_names, learned=True)
    return {"frozen": backbone.trained_parameters == 0}


@register_method(
    "scpnet",
    title="SCPNet",
    revision=2,
    head=SemanticPromptHead,
    pooled=True,
    raw_features=True,
    prepare=prepare,
    dataset_defaults={
        "voc": {"top_k": 5, "lambda_soft": 2.0, "temperature": 0.3, "neighbour_share": 1.0, "graph_lr_scale": 5.0},
        "nuswide": {"top_k": 6, "neighbour_share": 50 / 81, "graph_lr_scale": 10 / 3, "scale": None},
    },
    search={"lambda_u": (0.03, 0.5, "log"), "top_k": (1, 6), "graph_lr_scale": (0.1, 10.0, "log")},
    about=about_clip(
        url="https://arxiv.org/abs/2303.13223",
        defaults="The authors' for VOC, COCO and NUS-WIDE; other data takes COCO's.",
        departures=(
            "The authors draw two weak views, one for SPLC and one for the pseudo labels. Here one serves both.",
            "The strong view is SR-ST's, not RandAugment.",
            GRAPH_IS_COMPUTED,
            NEGATIVES_STAND,
            WHEN_FROZEN,
        ),
        check_with={"graph_width": 16, "graph_lr_scale": 1, "neighbour_weight": 0.05},
    ),
)
class SemanticCorrespondence(nn.Module):
    """CLIP with learned prompts and a graph of class names; SPLC, and consistency between two views."""

    def __init__(self, num_images: int, num_classes: int, top_k: PositiveCount = 2, cutoff: Probability = 0.95) -> None:
        super().__init__()
        require_table_fits(num_images, num_classes, 1, "hspnet or dualcoop")
        self.top_k, self.cutoff = min(top_k, num_classes), cutoff
        self.chosen = nn.Buffer(torch.zeros(num_images, num_classes, dtype=torch.bool))
        self.counts = nn.Buffer(torch.zeros(num_classes, dtype=torch.int64))

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        indices: Tensor,
        logits_strong: Tensor,
        head: Any,
        report: Report,
        lambda_u: NonNegative = 0.125,
        lambda_soft: NonNegative = 1.0,
        tau: Probability = 0.6,
        start_epoch: Count = 1,
    ) -> Tensor:
        supervised = self_paced_loss_correction(
            logits, labels, epoch=epoch, report=report, tau=tau, start_epoch=start_epoch
        )
        weak = logits.detach().sigmoid()
        is_top = torch.zeros_like(weak).scatter(1, weak.topk(self.top_k).indices, 1)
        confident = is_top * (weak >= self._thresholds()) * (1 - negatives(labels))
        hard, soft = torch.maximum(confident, positives(labels)), weak @ head.smoothing.T.to(weak.dtype)
        self._remember(indices, hard.bool())
        log_present, log_absent = (F.logsigmoid(sign * logits_strong).clamp(min=_LOG_FLOOR) for sign in (1, -1))
        with_hard, with_soft = (torch.lerp(log_absent, log_present, target) for target in (hard, soft))
        agreement = with_hard + lambda_soft * with_soft
        return supervised - lambda_u * (confident.amax(dim=1, keepdim=True) * agreement).sum()

    def _thresholds(self) -> Tensor:
        """[C]. Each rises to `cutoff` as its class gathers labels, and all stay low until most images have some."""
        images, classes = self.chosen.shape
        progress = self.counts / torch.maximum(self.counts.max(), self.top_k * images - self.counts.sum())
        progress = progress.clamp(min=1 / classes)
        return self.cutoff * progress / (2 - progress)

    def _remember(self, indices: Tensor, hard: Tensor) -> None:
        """An image with no label this time keeps its earlier ones."""
        earlier = self.chosen[indices]
        latest = torch.where(hard.any(dim=1, keepdim=True), hard, earlier)
        self.counts.add_(latest.sum(dim=0) - earlier.sum(dim=0))
        self.chosen[indices] = latest
