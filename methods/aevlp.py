"""AEVLP (https://arxiv.org/abs/2508.20381) trains with GPR Loss on pseudo labels from a frozen CLIP.

GPR Loss is GR Loss with terms for pseudo labels and for the expected number of positives. CLIP sees each image whole
and in tiles. The paper also has negative pseudo labels and overlapping tiles, and the authors' code switches both off.
The defaults follow the code.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plbench import (
    About,
    InputError,
    Labels,
    NonNegative,
    Positive,
    PositiveCount,
    Probability,
    Report,
    register_method,
)
from plbench.methods.clip_prompts import PHOTO, cosines, embedding_of, filled
from plbench.methods.gr_loss import scheduled, unknown_terms
from plbench.methods.scpnet import GraphNetwork, likeness_graph
from plbench.methods.single_positive import EXPECTED_POSITIVES, NEGATIVES_ARE_OURS, count_penalty, log_losses, required
from plbench.methods.terms import negatives, positives, require_table_fits, unknowns
from plbench.toolkit import UNTRAINED, Backbone, dense_rows, describe_teacher, text_embeddings, tokenise

_URL = "https://arxiv.org/abs/2508.20381"
_LOG_EPS = 1e-7
_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_GRAPH_WIDTH, _NEIGHBOUR_WEIGHT = 1024, 0.2
_MOST_DRAWS, _ROWS_AT_ONCE = 10, 4096

_MANY_CLASSES = {"w_end": 10.0, "b_end": -8.0}
_LOSS_DEFAULTS: dict[str, dict[str, Any]] = {
    "voc": {"count_weight": 0.05},
    "coco": _MANY_CLASSES,
    "nuswide": _MANY_CLASSES,
    "cub": _MANY_CLASSES | {"q3": 1.5, "count_weight": 0.01},
}
_NARROW_WEIGHTS = {"most_weight": 0.7, "least_weight": 0.5}
_TEACHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "voc": {"most_weight": 0.7, "least_weight": 0.4, "tile_threshold": 0.0, "negative_share": 0.2},
    "coco": _NARROW_WEIGHTS | {"tile_threshold": 0.3, "negative_share": 0.3, "neighbour_share": 62 / 80},
    "nuswide": _NARROW_WEIGHTS
    | {"tile_threshold": 0.3, "threshold": 0.6, "negative_share": 0.2, "neighbour_share": 50 / 81},
    "cub": {"least_weight": 0.2, "grid": 5, "temperature": 0.1, "top_k": 32}
    | {"tile_threshold": 0.005, "threshold": 0.005, "negative_share": 0.2},
}
_GPR_DEFAULTS = {family: count | _LOSS_DEFAULTS.get(family, {}) for family, count in EXPECTED_POSITIVES.items()}
_SOURCE = (
    "The authors' files for four datasets, and their program's defaults elsewhere. There, set `expected_positives`."
)


@register_method(
    "gpr",
    title="GPR Loss",
    revision=1,
    reduction="mean",
    mixable=False,  # a mixture of images has more positives than the expected number
    dataset_defaults=_GPR_DEFAULTS,
    search={"w_end": (0.0, 10.0), "b_end": (-8.0, -1.0), "q3": (0.5, 1.5), "count_weight": (0.001, 1.0, "log")},
    about=About(url=_URL, defaults=_SOURCE, verified="authors' code", departures=(NEGATIVES_ARE_OURS,)),
)
class GeneralizedPseudoLabelRobust(nn.Module):
    """AEVLP's loss with no pseudo labels: GR Loss, and a penalty on the predicted number of positives."""

    name = "gpr"

    def __init__(self, expected_positives: Positive | None = None) -> None:
        super().__init__()
        self.expected_positives = required(expected_positives, self.name)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        num_epochs: int,
        indices: Tensor,
        report: Report,
        w_start: float = 0.0,
        w_end: float = 2.0,
        b_start: float = -2.0,
        b_end: float = -2.0,
        mu_start: Probability = 0.5,
        mu_end: Probability = 0.8,
        sigma_start: Positive = 2.0,
        sigma_end: Positive = 0.5,
        q2: Positive = 0.01,
        q3: Positive = 1.0,
        count_weight: NonNegative = 0.001,
    ) -> Tensor:
        w, b = scheduled(w_start, w_end, epoch, num_epochs), scheduled(b_start, b_end, epoch, num_epochs)
        mu = scheduled(mu_start, mu_end, epoch + 1, num_epochs)
        sigma = scheduled(sigma_start, sigma_end, epoch + 1, num_epochs)
        weight, robust = unknown_terms(logits, w, b, mu, sigma, q2, q3)
        as_positive, as_negative = log_losses(logits, _LOG_EPS)
        known = positives(labels) * as_positive + negatives(labels) * as_negative
        unknown = self._of_unknowns(logits, unknowns(labels), weight, robust, epoch, indices, report)
        return (known + unknown).mean() + count_weight * count_penalty(logits, self.expected_positives)

    def _of_unknowns(
        self,
        logits: Tensor,
        unknown: Tensor,
        weight: Tensor,
        robust: Tensor,
        epoch: int,
        indices: Tensor,
        report: Report,
    ) -> Tensor:
        return unknown * weight * robust


def prepare(
    *,
    class_names: Sequence[str],
    download: bool,
    template: str,
    flips: bool,
    grid: PositiveCount = 4,
    clip_model: str = "clip-vit-b-16.openai",
    clip_weights: str | None = None,
) -> dict[str, Any]:
    """The teacher's crops are the whole image and its tiles, and then the mirror images of all those."""
    tokenise(filled(template, class_names))
    teacher = describe_teacher(clip_model, clip_weights, download, ("aevlp.clip_model", "aevlp.clip_weights"))
    tiles = [(x / grid, y / grid, (x + 1) / grid, (y + 1) / grid) for y in range(grid) for x in range(grid)]
    crops = [(0, 0, 1, 1), *tiles]
    if flips:
        crops += [(right, top, left, bottom) for left, top, right, bottom in crops]
    untrained = "an untrained " if teacher.weights_hash == UNTRAINED else ""
    return {
        # The authors normalise CLIP's input as they do their own network's.
        "teacher": dataclasses.replace(teacher, crops=tuple(crops), mean=_IMAGENET_MEAN, std=_IMAGENET_STD),
        "note": f"pseudo labels from {untrained}{teacher.name}",
    }


def pseudo_labels(
    probabilities: Tensor, labels: Tensor, tile_threshold: float, threshold: float, top_k: int, negative_share: float
) -> Tensor:
    """1, -1 or 0 [N, C], from the teacher's probabilities [1 + tiles, N, C] for the whole images and their tiles."""
    whole, tiles, classes = probabilities[0], probabilities[1:], labels.shape[1]
    # A class that beats the known positive in some tile takes its best tile's score. Any other takes its worst tile's.
    bar = (whole * positives(labels)).amax(dim=1, keepdim=True).clamp(max=tile_threshold)
    local = torch.where(tiles.amax(dim=0) > bar, tiles.amax(dim=0), tiles.amin(dim=0))
    likeliest = ((whole + local) / 2).topk(min(top_k, classes))
    unlikeliest = (whole + tiles.mean(dim=0)).topk(int(negative_share * classes), largest=False)
    pseudo = torch.zeros_like(labels, dtype=torch.int8)
    pseudo.scatter_(1, likeliest.indices, (likeliest.values >= threshold).to(torch.int8))
    return pseudo.scatter_(1, unlikeliest.indices, -1)


@register_method(
    "aevlp",
    title="AEVLP",
    revision=1,
    reduction="mean",
    prepare=prepare,
    mixable=False,
    dataset_defaults={family: values | _TEACHER_DEFAULTS.get(family, {}) for family, values in _GPR_DEFAULTS.items()},
    search={"w_end": (0.0, 10.0), "b_end": (-8.0, -1.0), "threshold": (0.2, 0.7), "pseudo_negatives": [False, True]},
    about=About(
        url=_URL,
        defaults=_SOURCE,
        verified="authors' code",
        departures=(
            "CLIP sees each crop and its mirror image once, in float32, and the flips are drawn for ten epochs and "
            "then repeated. The authors run it at every step, in float16.",
            "The tiles cover the whole image. The authors round their size down to whole pixels.",
            "The class graph comes from the teacher's text embeddings. The authors ship it with no code that makes it.",
            NEGATIVES_ARE_OURS,
        ),
        outside_pretraining=True,
        check_with={"clip_model": "clip-vit-tiny", "grid": 2},
    ),
)
class VisionLanguageTiles(GeneralizedPseudoLabelRobust):
    """GPR Loss, with pseudo labels from a frozen CLIP that sees each image whole and in tiles."""

    name = "aevlp"

    def __init__(
        self,
        train_labels: Labels,
        class_names: Sequence[str],
        num_epochs: int,
        teacher: Backbone,
        teacher_features: Callable[[int], Tensor],
        expected_positives: Positive | None = None,
        template: str = PHOTO,
        flips: bool = True,
        neighbour_share: Probability = 1.0,
        temperature: Positive = 0.01,
        tile_threshold: Probability = 0.1,
        threshold: Probability = 0.5,
        top_k: PositiveCount = 3,
        negative_share: Probability = 0.1,
        pseudo_negatives: bool = False,
        pseudo_target: Probability = 0.9,
        least_weight: Probability = 0.3,
        most_weight: Probability = 0.8,
    ) -> None:
        """Without `pseudo_negatives`, the least likely classes are only kept from being pseudo positives."""
        if least_weight > most_weight:
            raise InputError(f"aevlp.least_weight is {least_weight}. Keep it at or below most_weight, {most_weight}.")
        super().__init__(expected_positives)
        self.pseudo_target, self.least_weight, self.most_weight = pseudo_target, least_weight, most_weight
        images, crops = train_labels.shape[0], len(teacher.crops)
        require_table_fits(images, len(class_names), 4 * crops, "gpr")

        classes = text_embeddings(teacher, filled(template, class_names))
        graph, _ = likeness_graph(classes, round(neighbour_share * len(classes)), _NEIGHBOUR_WEIGHT)
        with torch.no_grad():  # an untrained graph network adds noise that alike classes share
            classes = classes + GraphNetwork(classes.shape[1], _GRAPH_WIDTH, lr_scale=0)(classes, graph)
        probabilities = torch.empty(crops, images, len(classes))
        for crop in range(crops):
            embeddings = embedding_of(teacher_features(crop)).to(classes.dtype)
            probabilities[crop] = (cosines(embeddings, classes) / temperature).softmax(dim=1)

        pseudo = torch.empty(min(num_epochs, _MOST_DRAWS) if flips else 1, images, len(classes), dtype=torch.int8)
        for start in range(0, images, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            labels = torch.tensor(dense_rows(train_labels, rows), dtype=probabilities.dtype)
            for draw in pseudo:
                seen = probabilities[:, rows]
                if flips:
                    plain, mirrored = seen.chunk(2)
                    seen = torch.where(torch.rand(*plain.shape[:2], 1) < 0.5, plain, mirrored)
                draw[rows] = pseudo_labels(seen, labels, tile_threshold, threshold, top_k, negative_share)
        self.pseudo = nn.Buffer(pseudo if pseudo_negatives else positives(pseudo))

    def _of_unknowns(
        self,
        logits: Tensor,
        unknown: Tensor,
        weight: Tensor,
        robust: Tensor,
        epoch: int,
        indices: Tensor,
        report: Report,
    ) -> Tensor:
        pseudo = unknown * self.pseudo[epoch % len(self.pseudo)][indices]
        report(flipped=positives(pseudo))
        as_positive, as_negative = log_losses(logits, _LOG_EPS)
        positive_weight = (1 - weight).clamp(self.least_weight, self.most_weight)
        return (
            positives(pseudo) * positive_weight * torch.lerp(as_negative, as_positive, self.pseudo_target)
            + negatives(pseudo) * weight * as_negative
            + unknown * unknowns(pseudo) * weight * robust
        )
