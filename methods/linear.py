"""The baselines that a method should beat: ridge and class-balanced logistic regression on a frozen backbone.

Both are solved to convergence. They take no gradient step, so the recipe's learning rate, epochs and weight decay have
no effect on them. Their penalties are meant for features of length 1.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Annotation, Positive, Probability, register_method
from plbench.methods.terms import blank_weights, in_float32

Derivatives = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
"""From logits [N, C] to each label's weighted loss, and its first and second derivatives."""

_BIAS_PENALTY = 1e-3
"""Next to none, but it keeps the bias of a class with no positive finite."""
_TOLERANCE, _MOST_NEWTON_STEPS, _MOST_INNER_STEPS = 1e-5, 50, 100


class SolvedHead(nn.Module):
    """Its hyperparameters take their defaults from the method's function."""

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        annotation: Annotation,
        penalty: float,
        blank_weight: float,
        scaled_per_image: bool = False,
    ) -> None:
        super().__init__()
        self.annotation, self.scaled_per_image = annotation, scaled_per_image
        self.penalty, self.blank_weight = penalty, blank_weight
        self.centre = nn.Buffer(torch.zeros(num_features))
        self.linear = nn.Linear(num_features, num_classes)
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        return in_float32(lambda precise: self.linear(self.unit(precise)), features)

    def unit(self, features: Tensor) -> Tensor:
        """Where the recipe has scaled each image, only a constant sets them apart from what other methods get."""
        if self.scaled_per_image:
            return features * features.shape[1] ** -0.5
        return F.normalize(features - self.centre, dim=1)

    def axes(self, features: Tensor) -> "PrincipalAxes":
        """Of all training images' features [N, D], whose centre it takes."""
        self.centre.copy_(features.mean(dim=0))
        return kept_axes(features, f"scaled per image: {self.scaled_per_image}", self.unit)

    def solve(self, features: Tensor, labels: Tensor) -> None:
        """`features` [N, D] and `labels` [N, C] are those of all training images."""
        positive, negative = (labels == 1).float(), (labels == -1).float()
        blank_weight = blank_weights(positive, negative, self.annotation).clamp(min=self.blank_weight)
        derivatives = self.derivatives(positive, negative + blank_weight * (labels == 0))
        weight, bias = minimise(self.axes(features), derivatives, labels.shape[1], self.penalty)
        self.linear.weight.copy_(weight)
        self.linear.bias.copy_(bias)

    def derivatives(self, positive: Tensor, negative: Tensor) -> Derivatives:
        """The arguments [N, C] are how much each label counts as a positive, and as a negative."""
        raise NotImplementedError


class RidgeHead(SolvedHead):
    def derivatives(self, positive: Tensor, negative: Tensor) -> Derivatives:
        # With targets of ±2, the sigmoid of a logit near 0 is the regression's estimate of the probability.
        weights, targets = positive + negative, 4 * positive - 2

        def squared_error(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            errors = logits - targets
            return weights * errors.square() / 2, weights * errors, weights

        return squared_error


class LogisticHead(SolvedHead):
    def derivatives(self, positive: Tensor, negative: Tensor) -> Derivatives:
        # Each side of a class gets half of the total weight.
        half = (positive + negative).sum(dim=0) / 2
        weights = sum(side * half / side.sum(dim=0).clamp(min=1e-6) for side in (positive, negative))
        signs = 1 - 2 * positive

        def cross_entropy(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            wrong = (signs * logits).sigmoid()
            return weights * F.softplus(signs * logits), weights * signs * wrong, weights * wrong * (1 - wrong)

        return cross_entropy


class PrincipalAxes:
    """Features [N, D] along their K principal axes, where every Hessian is nearly diagonal."""

    def __init__(self, features: Tensor) -> None:
        if len(features) > features.shape[1]:
            axes = torch.linalg.eigh((features.T @ features).double()).eigenvectors.float()
            rotated, self._to_features = features @ axes, [axes]
        else:  # from the images' inner products, which takes a fraction of the time of an SVD
            precise = features.double()
            variances, vectors = torch.linalg.eigh(precise @ precise.T)
            is_kept = variances > 1e-12 * variances[-1]
            lengths, vectors = variances[is_kept].sqrt().float(), vectors[:, is_kept].float()
            rotated, self._to_features = vectors * lengths, [vectors / lengths, features.T]
        self.inputs = F.pad(rotated, (0, 1), value=1.0)
        """[N, K + 1]. The last column is the bias's."""
        self.squares = self.inputs.square()

    def weight_of(self, solution: Tensor) -> Tensor:
        """[C, D] from [K, C]."""
        for matrix in self._to_features:
            solution = matrix @ solution
        return solution.T


def kept_axes(inputs: Tensor, name: str, to_features: Callable[[Tensor], Tensor]) -> PrincipalAxes:
    """A cohort gives all its heads one tensor. Kept on that, the axes are found once, and are freed with it."""
    kept, key = vars(inputs), f"principal axes, {name}"
    if key not in kept:
        kept[key] = PrincipalAxes(to_features(inputs))
    return kept[key]


def minimise(axes: PrincipalAxes, derivatives: Derivatives, classes: int, penalty: float) -> tuple[Tensor, Tensor]:
    """The weight [C, D] and bias [C] with the least loss + penalty · |weight|² / 2, by Newton's method.

    Each class has its own Hessian, since other labels of it are known. Conjugate gradients never form them.
    """
    inputs = axes.inputs
    penalties = F.pad(inputs.new_full((inputs.shape[1] - 1,), penalty), (0, 1), value=_BIAS_PENALTY)[:, None]

    def at(solution: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        losses, slopes, curvatures = derivatives(inputs @ solution)
        return losses.sum(dim=0) + (penalties * solution.square()).sum(dim=0) / 2, slopes, curvatures

    solution = inputs.new_zeros(inputs.shape[1], classes)
    loss, slopes, curvatures = at(solution)
    for _ in range(_MOST_NEWTON_STEPS):
        gradient = inputs.T @ slopes + penalties * solution
        step = _newton_step(axes, curvatures, penalties, gradient)
        is_near = (gradient * step).sum(dim=0) <= _TOLERANCE * (1 + loss)
        if is_near.all():
            break
        for _ in range(20):  # a class whose loss would rise, beyond rounding, takes half the step
            reached = at(solution - step)
            if not (has_risen := reached[0] > loss * (1 + 1e-5)).any():
                break
            step = torch.where(has_risen, step / 2, step)
        solution, (loss, slopes, curvatures) = solution - step, reached
    solution = solution - step * is_near
    return axes.weight_of(solution[:-1]), solution[-1]


def _newton_step(axes: PrincipalAxes, curvatures: Tensor, penalties: Tensor, gradient: Tensor) -> Tensor:
    """Each class's inverse Hessian times its gradient, to within about a tenth."""
    inputs, diagonal = axes.inputs, axes.squares.T @ curvatures + penalties  # which preconditions it
    step, residual, direction = torch.zeros_like(gradient), gradient, gradient / diagonal
    size = first_size = (residual * direction).sum(dim=0)
    for _ in range(_MOST_INNER_STEPS):
        product = ((curvatures * (inputs @ direction)).T @ inputs).T + penalties * direction  # quicker than inputs.T @
        length = size / (direction * product).sum(dim=0).clamp(min=1e-30)
        step, residual = step + length * direction, residual - length * product
        size, earlier = (residual.square() / diagonal).sum(dim=0), size
        if (size <= 1e-2 * first_size).all():
            break
        direction = residual / diagonal + size / earlier.clamp(min=1e-30) * direction
    return step


def _about(citation: str) -> About:
    return About(
        citation=citation,
        defaults="Chosen on small tables of VOC and COCO photos, with ResNet-18 features.",
        verified="equations",
        departures=(
            "The backbone stays as it starts under every recipe. Outside `probe`, which scales each image's features "
            "for all methods, the head centres them and scales them to length 1.",
            "A blank counts as a negative of weight blank_weight, or of up to 0.3 as far as the known labels favour "
            "positives, as under `bdl`. It is 0.3 in a class with under a tenth as many known negatives as positives.",
        ),
    )


@register_method(
    "ridge",
    title="Ridge",
    revision=1,
    head=RidgeHead,
    pooled=True,
    trains=False,
    search={"penalty": (0.2, 20.0, "log"), "blank_weight": [0.0, 0.3]},
    about=_about('Hoerl and Kennard, "Ridge Regression: Biased Estimation for Nonorthogonal Problems", 1970.'),
)
def ridge(logits: Tensor, labels: Tensor, *, penalty: Positive = 2.0, blank_weight: Probability = 0.0) -> Tensor:
    """Ridge regression on the known labels, solved to convergence."""
    return 0 * logits.sum()


@register_method(
    "logistic",
    title="Logistic",
    revision=1,
    head=LogisticHead,
    pooled=True,
    trains=False,
    search={"penalty": (0.01, 1.0, "log"), "blank_weight": [0.0, 0.3]},
    about=_about('King and Zeng, "Logistic Regression in Rare Events Data", 2001.'),
)
def logistic(logits: Tensor, labels: Tensor, *, penalty: Positive = 0.1, blank_weight: Probability = 0.0) -> Tensor:
    """Class-balanced logistic regression on the known labels, solved to convergence."""
    return 0 * logits.sum()
