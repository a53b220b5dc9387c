"""IMCL asks an image's predictions and features to be a combination of those of a few similar images.

It finds them afresh at each step, by sparse coding over a dictionary of images, and learns a graph of related classes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import plbench
from plbench import About, Count, Labels, NonNegative, Outputs, Positive, PositiveCount, Probability, Scan
from plbench.methods.terms import batch_normalised_bce, in_float32
from plbench.toolkit import as_sparse, dense_rows

ABOUT = About(
    url="https://openaccess.thecvf.com/content_CVPR_2020/html/Huynh_Interactive_Multi-Label_CNN_Learning_With_Partial_Labels_CVPR_2020_paper.html",
    defaults="The Open Images settings of the authors' code (hbdat/cvpr20_IMCL), and its COCO dictionary and graph "
    "sizes. `warmup_share` is ours.",
    departures=(
        "The class graph starts from the classes that are most often positive together, where the authors count words "
        "on Wikipedia. It trains at the recipe's learning rate.",
        "The dictionary's features are computed once an epoch, on unaugmented images, and pass no gradient to the "
        "backbone. The authors run the chosen images through it again at each step.",
        "The authors' stages (known labels only, then smoothness on fixed features, then end to end) are one run here: "
        "`warmup_share` of the epochs on known labels only, and the rest with smoothness.",
        "An image is kept from its own code by its row, not by its distance, and the least squares have a small ridge.",
        "The dictionary's first image can be chosen like any other; the authors' code ends the search on reaching it.",
        "It declines a cell whose dictionary has more than 300 million labels; 5,000 classes need 250 million.",
    ),
    verified="authors' code",
    check_with={"images_per_class": 1, "warmup_share": 0.34},
)

_MOST_DICTIONARY_LABELS = 300_000_000
_RIDGE, _TINY = 1e-5, 1e-30


class LinearWithFeatures(nn.Module):
    def __init__(self, num_features: int, num_classes: int, initial_bias: float) -> None:
        super().__init__()
        self.classifier = nn.Linear(num_features, num_classes)
        nn.init.normal_(self.classifier.weight, std=0.001)  # a short run never sheds more noise
        nn.init.constant_(self.classifier.bias, initial_bias)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"logits": in_float32(self.classifier, features), "features": features}


def dictionary_rows(labels: Labels, images_per_class: int) -> np.ndarray:
    """For each class, rarest first, that many of its positive images that are not yet taken, spread over the rows."""
    positive = as_sparse(labels == 1).tocsc()
    taken = np.zeros(labels.shape[0], bool)
    for column in np.argsort(np.diff(positive.indptr), kind="stable"):
        rows = positive.indices[positive.indptr[column] : positive.indptr[column + 1]]
        rows = rows[~taken[rows]]
        taken[rows[np.linspace(0, len(rows), min(images_per_class, len(rows)), endpoint=False, dtype=int)]] = True
    return np.flatnonzero(taken)


def class_graph(labels: Labels, related: int) -> tuple[np.ndarray, np.ndarray]:
    """Two of [C, 1 + related]: each class and those most often positive with it, and 1 where there is such a class."""
    positive = as_sparse(labels == 1).astype(np.int32)
    together = (positive.T @ positive).tocsr().sorted_indices()
    sources = np.repeat(np.arange(labels.shape[1])[:, None], 1 + related, axis=1)
    for column in range(labels.shape[1]):
        entries = slice(*together.indptr[column : column + 2])
        others = together.indices[entries][np.argsort(-together.data[entries], kind="stable")]
        others = others[others != column][:related]
        sources[column, 1 : 1 + len(others)] = others
    linked = sources != sources[:, :1]
    linked[:, 0] = True
    return sources, linked.astype(np.float32)


class Modality(NamedTuple):
    """One description of the images, to be rebuilt from the dictionary's."""

    images: Tensor  # [B, D]
    atoms: Tensor  # [M, D]
    weight: Tensor


@torch.no_grad()
def pursue(views: list[Modality], allowed: Tensor, size: int, threshold: float) -> tuple[Tensor, list[Tensor]]:
    """Joint orthogonal matching pursuit: up to `size` atoms for each image [B, size], and each view's coefficients.

    The views share their atoms. An image stops, and its further coefficients are 0, once no atom scores `threshold`.
    """
    norms = [view.atoms.square().sum(1).clamp(min=_TINY) for view in views]
    residuals = [view.images for view in views]
    chosen = torch.zeros(len(allowed), 0, dtype=torch.long, device=allowed.device)
    used, going = allowed[:, :0], torch.ones_like(allowed[:, :1])
    for _ in range(size):
        gain, agreement = torch.zeros_like(allowed), torch.zeros_like(allowed)
        for view, residual, norm in zip(views, residuals, norms, strict=True):
            inner = residual @ view.atoms.T * allowed
            explained = inner.square() / norm
            gain += view.weight * explained / explained.amax(1, keepdim=True).clamp(min=_TINY)
            agreement += inner.sign() * view.weight.sign()
        score, best = (gain * agreement).max(1, keepdim=True)
        going = going * (score >= threshold)
        chosen, used, allowed = torch.cat([chosen, best], 1), torch.cat([used, going], 1), allowed.scatter(1, best, 0)
        bases = [view.atoms[chosen] * used[..., None] for view in views]
        codes = [_least_squares(basis, view.images) for basis, view in zip(bases, views, strict=True)]
        residuals = [_residual(view.images, *fit) for view, *fit in zip(views, codes, bases, strict=True)]
    return chosen, codes


def _least_squares(basis: Tensor, images: Tensor) -> Tensor:
    gram = basis @ basis.mT
    norms = gram.diagonal(dim1=1, dim2=2)
    ridge = torch.diag_embed(_RIDGE * norms + (norms == 0))
    return torch.linalg.solve_ex(gram + ridge, basis @ images[..., None]).result[..., 0]


def _residual(images: Tensor, code: Tensor, basis: Tensor) -> Tensor:
    return images - (code[..., None] * basis).sum(1)


@plbench.register_method(
    "imcl",
    title="IMCL",
    revision=1,
    reduction="mean",
    head=LinearWithFeatures,
    pooled=True,
    search={"lambda_label": (0.1, 4.0, "log"), "lambda_feature": (0.0, 2.0), "similar_images": (1, 5)},
    about=ABOUT,
)
class InteractiveLearning(nn.Module):
    """Cross-entropy on known labels, plus smoothness over similar images and related classes."""

    def __init__(
        self,
        *,
        train_labels: Labels,
        num_features: int,
        num_epochs: int,
        lambda_label: NonNegative = 1.0,
        lambda_feature: NonNegative = 0.5,
        similar_images: PositiveCount = 3,
        related_classes: Count = 5,
        images_per_class: PositiveCount = 10,
        asymmetry: Positive = 2.0,
        threshold: Positive = 1e-3,
        warmup_share: Probability = 0.5,
    ) -> None:
        super().__init__()
        rows = dictionary_rows(train_labels, images_per_class)
        if len(rows) * train_labels.shape[1] > _MOST_DICTIONARY_LABELS:
            raise plbench.Decline(
                f"its dictionary would hold {len(rows):,} × {train_labels.shape[1]:,} labels, and its limit is "
                f"{_MOST_DICTIONARY_LABELS:,}; lower imcl.images_per_class"
            )
        self.lambdas, self.asymmetry = (lambda_label, lambda_feature), asymmetry
        self.similar_images, self.threshold = similar_images, threshold
        # With no positive label there is no dictionary.
        self.start_epoch = math.floor(warmup_share * num_epochs) if len(rows) else math.inf
        sources, linked = class_graph(train_labels, related_classes)
        self.rows = nn.Buffer(torch.as_tensor(rows))
        self.atom_labels = nn.Buffer(torch.as_tensor(dense_rows(train_labels, rows)), persistent=False)
        self.atom_features = nn.Buffer(torch.zeros(len(rows), num_features))
        self.sources = nn.Buffer(torch.as_tensor(sources))
        self.linked = nn.Buffer(torch.as_tensor(linked))
        self.ratios = nn.Buffer(torch.zeros(2))  # of the cross-entropy to each smoothness term; 0 until measured
        self.graph = nn.Parameter(self.linked / self.linked.sum(1, keepdim=True))

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        if epoch >= self.start_epoch:
            for indices, _, outputs in scan(self.rows):
                self.atom_features[torch.searchsorted(self.rows, indices)] = outputs["features"].to(self.atom_features)

    def forward(
        self, logits: Tensor, labels: Tensor, *, outputs: Outputs, head: nn.Module, indices: Tensor, epoch: int
    ) -> Tensor:
        fit = batch_normalised_bce(logits, labels)
        if epoch < self.start_epoch:
            return fit
        images = self._completed(self._signed(logits), labels), _with_bias(outputs["features"])
        lambdas = torch.stack([fit.new_full((), value) for value in self.lambdas])
        with torch.no_grad():
            self.graph.clamp_(0, 1)
            # Until the terms have been measured, the labels alone choose the similar images.
            weights = torch.where(self.ratios.any(), self.ratios * lambdas, torch.eye(2, device=fit.device)[0])
            weights = weights / (weights.max() + 1e-4)
            atoms = self._described(head, self.atom_features, self.atom_labels)
            views = [Modality(*parts) for parts in zip(images, atoms, weights, strict=True)]
            chosen, codes = pursue(views, (indices[:, None] != self.rows).to(fit), self.similar_images, self.threshold)
        similar = self._described(head, self.atom_features[chosen.flatten()], self.atom_labels[chosen.flatten()])
        residuals = [
            _residual(image, code, basis.unflatten(0, chosen.shape))
            for image, code, basis in zip(images, codes, similar, strict=True)
        ]
        roughness = torch.stack([residual.square().sum(1).mean() for residual in residuals])
        # Each term is scaled once, to equal the cross-entropy on the first batch that has both.
        measured = torch.where(roughness > 1e-6, fit / roughness, 0).detach()
        self.ratios.copy_(torch.where(self.ratios > 0, self.ratios, measured))
        return fit + (self.ratios * lambdas * roughness).sum()

    def _signed(self, logits: Tensor) -> Tensor:
        """From -1 / asymmetry for absent to 1 for present, and 0 at a logit of 0."""
        return (1 + 1 / self.asymmetry) * torch.sigmoid(2 * logits - math.log(self.asymmetry)) - 1 / self.asymmetry

    def _completed(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Known labels take the place of their predictions."""
        known = torch.where(labels == 1, 1, predictions.new_full((), -1 / self.asymmetry))
        return torch.where(labels == 0, predictions, known)

    def _described(self, head: nn.Module, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Both views of dictionary images. Unlike a batch's, their predictions pass through the class graph."""
        signed = self._signed(head(features)["logits"])
        edges = zip(self.sources.T, (self.graph * self.linked).T, strict=True)
        spread = torch.zeros_like(signed)
        for sources, weights in edges:
            spread = torch.addcmul(spread, signed.index_select(1, sources), weights)
        return self._completed(spread, labels), _with_bias(features)


def _with_bias(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1)
