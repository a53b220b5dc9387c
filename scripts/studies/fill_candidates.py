"""The candidates in the search for a better method: --plugin scripts/studies/fill_candidates.py

A model that takes unknown labels as negatives learns its own mistakes. Each candidate instead fills them in from scores
that did not fit that image's labels. Each head also runs under a plain loss, to tell the fill's gain from the head's:
`ridge`, `kernel-ridge` and `two-layer`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import Positive, Probability, register_method

ROUNDS = 30
"""Of filling and fitting. With a tenth of the labels known, each closes a tenth of the remaining distance."""
NEIGHBOURS = 10
RIDGE_SEARCH = {"penalty": (0.2, 20.0, "log"), "blank_weight": [0.0, 0.3]}  # the same as the floor's

Scorer = Callable[[Tensor], Tensor]
"""From the training images' targets [N, C] to a score for each of them [N, C]."""


def filled_targets(labels: Tensor, scorer: Scorer, blank_weight: float) -> Tensor:
    """Targets in which each unknown label is its score, shrunk towards 0 by `blank_weight`.

    With the fit's own scores, this converges to the fit in which an unknown label is a negative of that weight.
    """
    positive = targets = (labels == 1).float()
    for _ in range(ROUNDS):
        targets = positive + (labels == 0) * (1 - blank_weight) * scorer(targets)
    return targets


def leave_one_out(fit: Scorer, leverage: Tensor) -> Scorer:
    """Each image's score from a fit to all the other images. `leverage` [N] is the hat matrix's diagonal."""
    own = leverage[:, None]
    return lambda targets: ((fit(targets) - own * targets) / (1 - own)).clamp(0, 1)


def neighbour_graph(features: Tensor) -> Tensor:
    """[N, N], sparse. A row weighs an image's nearest neighbours and the images that have it as one, and sums to 1."""
    similarities = (features @ features.T).fill_diagonal_(-torch.inf)
    nearest = similarities.topk(NEIGHBOURS)
    weights = similarities.zero_().scatter_(1, nearest.indices, (10 * nearest.values).softmax(dim=1))
    return F.normalize(weights + weights.T, p=1, dim=1).to_sparse()


class SolvedHead(nn.Module):
    """Least squares on centred features of length 1, as in the floor `ridge`."""

    centre: Tensor

    def __init__(self, num_features: int, penalty: float, blank_weight: float) -> None:
        super().__init__()
        self.penalty, self.blank_weight = penalty, blank_weight
        self.register_buffer("centre", torch.zeros(num_features))

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return 4 * self.regress(F.normalize(features.float() - self.centre, dim=1)) - 2  # 0.5 is a logit of 0

    def solve(self, features: Tensor, labels: Tensor) -> None:
        self.centre.copy_(features.mean(dim=0))
        self.fit(F.normalize(features - self.centre, dim=1), labels)

    def regress(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def fit(self, features: Tensor, labels: Tensor) -> None:
        raise NotImplementedError


class LinearFill(SolvedHead):
    def __init__(
        self,
        num_features: int,
        num_classes: int,
        penalty: Positive = 2.0,
        blank_weight: Probability = 0.0,
        neighbour_share: Probability = 0.0,
    ) -> None:
        super().__init__(num_features, penalty, blank_weight)
        self.neighbour_share = neighbour_share
        self.linear = nn.Linear(num_features, num_classes)

    def regress(self, features: Tensor) -> Tensor:
        return self.linear(features)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        inputs = F.pad(features, (0, 1), value=1.0)
        penalties = F.pad(torch.full((features.shape[1],), self.penalty), (0, 1))  # the bias is free
        solver = torch.linalg.solve(inputs.T @ inputs + penalties.diag(), inputs.T)
        held_out = leave_one_out(lambda targets: inputs @ (solver @ targets), (inputs * solver.T).sum(dim=1))
        graph = neighbour_graph(features) if self.neighbour_share else None

        def scorer(targets: Tensor) -> Tensor:
            scores = held_out(targets)
            return scores if graph is None else scores.lerp(graph @ targets, self.neighbour_share)

        solution = solver @ filled_targets(labels, scorer, self.blank_weight)
        self.linear.weight.copy_(solution[:-1].T)
        self.linear.bias.copy_(solution[-1])


class KernelRidge(SolvedHead):
    """A Gaussian kernel. It keeps the training features, and inverts a matrix of N × N."""

    support: Tensor

    def __init__(
        self,
        num_images: int,
        num_features: int,
        num_classes: int,
        penalty: Positive = 2.0,
        blank_weight: Probability = 0.0,
        sharpness: Positive = 1.5,
    ) -> None:
        super().__init__(num_features, penalty, blank_weight)
        self.sharpness = sharpness
        self.register_buffer("support", torch.zeros(num_images, num_features))
        self.coefficients = nn.Parameter(torch.zeros(num_images, num_classes))

    def kernel(self, features: Tensor) -> Tensor:
        return (self.sharpness * (features @ self.support.T - 1)).exp() + 1  # the constant stands for a bias

    def regress(self, features: Tensor) -> Tensor:
        return self.kernel(features) @ self.coefficients

    def fit(self, features: Tensor, labels: Tensor) -> None:
        self.support.copy_(features)
        gram = self.kernel(features)
        gram.diagonal().add_(self.penalty)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        leverage = 1 - self.penalty * inverse.diagonal()
        scorer = self.scorer(lambda targets: targets - self.penalty * (inverse @ targets), leverage)
        self.coefficients.copy_(inverse @ filled_targets(labels, scorer, self.blank_weight))

    def scorer(self, fit: Scorer, leverage: Tensor) -> Scorer:
        return fit


class KernelFill(KernelRidge):
    def scorer(self, fit: Scorer, leverage: Tensor) -> Scorer:
        return leave_one_out(fit, leverage)


class TwoLayers(nn.Sequential):
    def __init__(self, num_features: int, num_classes: int, initial_bias: float) -> None:
        classifier = nn.Linear(256, num_classes)
        nn.init.zeros_(classifier.weight)
        nn.init.constant_(classifier.bias, initial_bias)
        super().__init__(nn.Linear(num_features, 256), nn.GELU(), classifier)


@register_method(
    "linear-fill",
    head=LinearFill,
    pooled=True,
    trains=False,
    search={**RIDGE_SEARCH, "neighbour_share": [0.0, 0.3, 0.6]},
)
def linear_fill(logits: Tensor, labels: Tensor) -> Tensor:
    """Ridge regression whose unknown labels are filled from leave-one-out scores, and from the nearest images."""
    return 0 * logits.sum()


KERNEL_SEARCH = {**RIDGE_SEARCH, "sharpness": (0.5, 3.0, "log")}


@register_method("kernel-ridge", head=KernelRidge, pooled=True, trains=False, search=KERNEL_SEARCH)
def kernel_ridge(logits: Tensor, labels: Tensor) -> Tensor:
    """Kernel ridge regression, with an unknown label as a negative of weight `blank_weight`."""
    return 0 * logits.sum()


@register_method("kernel-fill", head=KernelFill, pooled=True, trains=False, search=KERNEL_SEARCH)
def kernel_fill(logits: Tensor, labels: Tensor) -> Tensor:
    """Kernel ridge regression whose unknown labels are filled from leave-one-out scores."""
    return 0 * logits.sum()


@register_method("two-layer", head=TwoLayers, pooled=True, search={"blank_weight": (0.01, 1.0, "log")})
def two_layer(logits: Tensor, labels: Tensor, *, blank_weight: Probability = 0.3) -> Tensor:
    """A head of two layers, with an unknown label as a negative of weight `blank_weight`."""
    weights = torch.where(labels == 0, blank_weight, 1.0)
    return F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), weights, reduction="sum")


@register_method("two-layer-teacher", head=TwoLayers, pooled=True, search={"blank_weight": (0.01, 1.0, "log")})
def two_layer_teacher(logits: Tensor, labels: Tensor, *, logits_ema: Tensor, blank_weight: Probability = 0.3) -> Tensor:
    """A head of two layers, whose unknown labels are filled from its EMA's probabilities."""
    targets = torch.where(labels == 0, (1 - blank_weight) * logits_ema.sigmoid(), (labels == 1).float())
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
