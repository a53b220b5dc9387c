"""Ridge regression whose scores become probabilities by the likelihood of the annotation.

1. Ridge regression is fitted with each blank at 0. Each training image gets the scores of the fit that leaves it out.
2. A small model turns an image's scores into logits. Its classes compete in a softmax, so each depends on the others.
   It is fitted by `annotation-likelihood` to the left-out scores, which is known as stacking.
3. Each blank is set to its probability of being present, and both fits are repeated, as in EM.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from plbench import About, Annotation, Positive, register_method
from plbench.methods.annotation_likelihood import AnnotationLikelihood
from plbench.methods.linear import PrincipalAxes, SolvedHead
from plbench.methods.terms import Penalised, in_float32, minimise_penalised, positives

_ROUNDS, _STEPS, _SOFTMAX_SCALE = 2, 30, 1.5
_FIRST_TRUST = (1.0, 0.0, 0.0, 0.0)
_TRUST_PENALTY, _CLASS_BIAS_PENALTY = 5.0, 1.0
_PRIOR_POSITIVES = 5


def left_out_ridge(axes: PrincipalAxes, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The weight [C, D] for `targets` [N, C], and each image's scores under the weight that the other images give."""
    features, squares, images = axes.inputs[:, :-1], axes.squares[:, :-1], len(targets)
    targets, inverses = targets - targets.mean(dim=0), 1 / (squares.sum(dim=0) + penalty)
    solution = inverses[:, None] * (features.T @ targets)
    leverage = (squares @ inverses + 1 / images).clamp(max=0.999)[:, None]
    left_out = (features @ solution - leverage * targets) / (1 - leverage)
    # That includes the other images' mean, which would give the image's own label away.
    return axes.weight_of(solution), left_out + targets / max(images - 1, 1)


def spreads_of(scores: Tensor, labels: Tensor) -> Tensor:
    """[C, 2]: the standard deviation of each class's scores [N, C], and that of all classes'.

    Each class's is as if it had a few more positives, or else one with none would have its noise magnified.
    """
    variances = scores.var(dim=0, correction=0)
    variances = variances + _PRIOR_POSITIVES * variances.sum() / (positives(labels).sum() + 1) + 1e-8
    return torch.stack([variances, variances.mean().expand_as(variances)], dim=1).sqrt()


def fit_stacked(
    axes: PrincipalAxes,
    labels: Tensor,
    annotation: Annotation,
    penalty: float,
    model: Callable[[Tensor], Callable[[], Tensor]],
    terms: Sequence[Penalised],
) -> Tensor:
    """The ridge weight [C, D]. Given the scores, `model` returns a function from the `terms` to the logits."""
    likelihood = AnnotationLikelihood(annotation, labels.cpu().numpy()).to(labels.device)
    # Only the first round's scores owe nothing to an image's own labels, so it alone estimates the keep rates.
    targets, rates, known = positives(labels), likelihood.penalised(), positives(labels).sum()
    for _ in range(_ROUNDS):
        # The smaller the share of the positives that is known, the noisier are the targets.
        weight, left_out = left_out_ridge(axes, targets, penalty * float((targets.sum() + 1) / (known + 1)))
        logits = model(left_out)
        minimise_penalised(lambda logits=logits: likelihood(logits(), labels), [*terms, *rates], _STEPS)  # type: ignore[misc]
        targets, rates = likelihood.chances(logits(), labels), []
    return weight


class StackedRidge(SolvedHead):
    def __init__(
        self, num_features: int, num_classes: int, annotation: Annotation, penalty: float, scaled_per_image: bool
    ) -> None:
        super().__init__(num_features, num_classes, annotation, penalty, 0.0, scaled_per_image)
        nn.init.zeros_(self.linear.bias)
        self.spreads, self.first_bias = nn.Buffer(torch.ones(num_classes, 2)), nn.Buffer(torch.zeros(num_classes))
        self.first_trust, self.view_means = nn.Buffer(torch.tensor(_FIRST_TRUST)), nn.Buffer(torch.zeros(4))
        self.trust, self.shared_bias = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(()))
        self.class_bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, features: Tensor) -> Tensor:
        return in_float32(lambda scores: self.logits(self.views(scores)), super().forward(features))

    def views(self, scores: Tensor) -> Tensor:
        """[B, C, 4] from [B, C]: a score in its class's units and in common ones, its softmax, and the log divisor."""
        by_class, common = scores / self.spreads[:, 0], scores / self.spreads[:, 1]
        log_divisor = (_SOFTMAX_SCALE * by_class).logsumexp(dim=1, keepdim=True).expand_as(scores)
        softmax = (_SOFTMAX_SCALE * by_class - log_divisor).exp()
        return torch.stack([by_class, common, 4 * softmax, -log_divisor], dim=2)

    def logits(self, views: Tensor) -> Tensor:
        trust = self.first_trust + self.trust
        return views @ trust + (self.first_bias + self.shared_bias + self.class_bias - self.view_means @ trust)

    def solve(self, features: Tensor, labels: Tensor) -> None:
        def model(scores: Tensor) -> Callable[[], Tensor]:
            self.spreads.copy_(spreads_of(scores, labels))
            views = self.views(scores)
            self.view_means.copy_(views.mean(dim=(0, 1)))
            return lambda: self.logits(views)

        counts = positives(labels).sum(dim=0)
        self.first_bias.copy_(((counts + 0.5) / (len(labels) + 1)).logit())
        curvature = 0.5 * counts + 1
        terms = [
            (self.trust, _TRUST_PENALTY, curvature.sum()),
            (self.shared_bias, 0.1, curvature.sum()),
            (self.class_bias, _CLASS_BIAS_PENALTY, curvature),
        ]
        self.linear.weight.copy_(fit_stacked(self.axes(features), labels, self.annotation, self.penalty, model, terms))


@register_method(
    "ridge-likelihood",
    title="Ridge likelihood",
    revision=1,
    head=StackedRidge,
    pooled=True,
    trains=False,
    search={"penalty": (0.2, 20.0, "log")},
    about=About(
        citation="plbench's own.",
        defaults="Chosen on held-out training photos of COCO, with CLIP ViT-B/32.",
        verified="equations",
        departures=("The backbone stays as it starts under every recipe.",),
    ),
)
def ridge_likelihood(logits: Tensor, labels: Tensor, *, penalty: Positive = 1.5) -> Tensor:
    """Ridge regression whose blanks are filled, and whose scores are calibrated, by `annotation-likelihood`."""
    return 0 * logits.sum()
