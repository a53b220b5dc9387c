"""From held-out logits to probabilities: a rising line for each class, in log odds.

Known labels are seldom a random sample, so the lines are fitted by the likelihood of the annotation, in which the
blanks take part. A small table has a handful of positives a class, too few to fit a line alone. So each class's logits
are standardised, and its line is drawn towards one that all classes share.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.annotation import Annotation
from ..base.hashing import generator_for
from ..base.labels import count_by_class
from ..method.registry import METHODS
from ..planning.cells import Cell

# The mean and the standard deviation, before any label, of the shared log slope and offset:
_STANDARDISED, _ON_ONE_SCALE = ((0.5, -3.0), (1.0, 10.0)), ((0.0, 0.3), (0.22, 0.7))
_CLASS_DEVIATIONS = 0.1, 1.0
"""How far a class's log slope and offset stray from those."""
_PROCESS_DEVIATION = 1.5
"""Of each number that describes the annotation, which are all log odds or log ratios."""


class Calibration(NamedTuple):
    slopes: np.ndarray
    offsets: np.ndarray
    chances: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From logits and labels [N, C]: each class's chance of being present, given what its row was drawn to show."""

    def log_odds(self, logits: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.slopes[columns] * logits + self.offsets[columns]


@dataclasses.dataclass(frozen=True)
class Calibrator:
    annotation: Annotation
    positives: np.ndarray
    """Each class's known positives, among all training images."""
    on_one_scale: bool = False
    """Whether logits can be compared between classes even where labels are few or none, as those of a model that reads
    the class names can. Each line then starts from the logits as they are."""

    @staticmethod
    def of(cell: Cell) -> "Calibrator":
        return Calibrator(cell.mask.annotation, count_by_class(cell.mask.visible, 1), cell.method.scores_by_names)

    def fit(
        self, logits: np.ndarray, labels: np.ndarray, weight: float = 1.0, rng: np.random.Generator | None = None
    ) -> Calibration:
        """Both are [N, C]. Each image's logits must come from a model that did not train on it.

        Each row counts `weight` times. With `rng` the priors' means are drawn too, so that repeated fits differ in all
        that the labels leave open.
        """
        centres, spreads, frequencies = self._starts(logits)
        (mean, deviation), classes = _ON_ONE_SCALE if self.on_one_scale else _STANDARDISED, labels.shape[1]
        scores, known = _tensor((logits - centres) / spreads), _tensor(_as_drawn(self.annotation, labels))
        process = _Process(self.annotation, labels)
        shared, by_class, start = torch.zeros(2, 1), torch.zeros(2, classes), _tensor(mean)[:, None]
        curvature = 0.3 * weight * (known == 1).sum(dim=0)
        of_lines = [
            _Unknown.drawn(shared, _tensor(deviation)[:, None], curvature.sum(), rng),
            _Unknown.drawn(by_class, _tensor(_CLASS_DEVIATIONS)[:, None], curvature, rng),
        ]
        of_process = [
            _Unknown.drawn(values, _tensor(_PROCESS_DEVIATION), share * curvature.sum(), rng)
            for values, share in process.unknowns()
        ]

        def lines() -> tuple[Tensor, Tensor]:
            log_slopes, offsets = start + shared + by_class
            return log_slopes.exp(), offsets + _tensor(frequencies)

        def odds() -> Tensor:
            slopes, offsets = lines()
            return slopes * scores + offsets

        def in_units_of_logits() -> tuple[np.ndarray, np.ndarray]:
            slopes, offsets = (values.detach().double().numpy() for values in lines())
            return slopes / spreads, offsets - slopes * centres / spreads

        _maximise(lambda: weight * process.log_likelihood(odds(), known).double().sum(), [*of_lines, *of_process])
        slopes, offsets = in_units_of_logits()

        def chances(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
            shown = _as_drawn(self.annotation, labels)
            return process.chances(_tensor(slopes * logits + offsets), _tensor(shown)).numpy()

        # A model scores each class by itself, so its lines must take in what the process says of whole rows.
        completed = _tensor(chances(logits, labels))
        _maximise(lambda: -weight * F.binary_cross_entropy_with_logits(odds(), completed, reduction="sum"), of_lines)
        return Calibration(*in_units_of_logits(), chances)

    def _starts(self, logits: np.ndarray) -> tuple[Any, Any, Any]:
        """Each class's centre and spread, and its log frequency against the others'."""
        if self.on_one_scale:
            return 0.0, 1.0, 0.0
        spreads = logits.std(axis=0, dtype=float)
        frequencies = np.log((self.positives + 0.5) / (self.positives.mean() + 0.5))
        return logits.mean(axis=0, dtype=float), np.where(spreads < 1e-6, 1, spreads), frequencies


def _as_drawn(annotation: Annotation, labels: np.ndarray) -> np.ndarray:
    """Without the labels that partial rows have beyond their blocks, such as accepted suggestions or a second tag.

    Those are known for being positive, which the draw of blocks does not explain. They would pass for a random sample.
    """
    if not annotation.by_positive:
        return labels
    members, known = annotation.members(labels.shape[1]), labels != 0
    sizes = members.sum(axis=1)
    wide, is_alone = members[np.flatnonzero(sizes > 1)], members[np.flatnonzero(sizes == 1)].sum(axis=0) > 0
    held = known @ wide.T >= annotation.HELD * wide.sum(axis=1)
    kept = (held @ wide > 0) | known[:, members.sum(axis=0) > 0].all(axis=1, keepdims=True)
    # Blocks of one class take the places that are left, positives first and otherwise by lot.
    singles = known & is_alone & ~kept
    lots = np.where(singles, generator_for("as drawn").random(labels.shape) - labels, np.inf)
    places = annotation.per_image - held.sum(axis=1, keepdims=True)
    return labels * (kept | singles & (lots.argsort(axis=1).argsort(axis=1) < places))


class _Process:
    """The likelihood of `annotation-likelihood`, with two more unknowns where blocks were drawn by their positives.

    That draw says how many blocks an image shows, but only if one knows how often it shows none. Photo sets have far
    fewer such images than independent classes would give. And an empty row may be one of them, or have been skipped.
    """

    def __init__(self, annotation: Annotation, labels: np.ndarray) -> None:
        self.is_drawn, self.most_skipped = annotation.by_positive > 0, annotation.skipped
        annotation = dataclasses.replace(annotation, skipped=0.0) if self.is_drawn else annotation
        self.loss = METHODS.get("annotation-likelihood").target(annotation, labels)
        self.emptiness, self.skipping = torch.zeros(()), torch.zeros(())

    def unknowns(self) -> list[tuple[Tensor, float]]:
        """Each with the share of the positives that bear on it."""
        of_rows = [(self.emptiness, 0.01), (self.skipping, 0.01)] if self.is_drawn else []
        return [*((values, 1.0) for values in self.loss.parameters()), *of_rows]

    def log_likelihood(self, odds: Tensor, labels: Tensor) -> Tensor:
        """Of each row."""
        independent = self._if_independent(odds, labels)
        if not self.is_drawn:
            return independent
        log_none = F.logsigmoid(-odds).sum(dim=1)
        given_none = self._if_independent(torch.full_like(odds, -30), labels)
        looked_at = independent + self._log_tilt(log_none + given_none - independent) - self._log_tilt(log_none)
        skipped = (self.most_skipped * (3 * self.skipping).sigmoid()).clamp(1e-9, 1 - 1e-6)
        looked_at = looked_at + torch.log1p(-skipped)
        return torch.where(labels.any(dim=1), looked_at, looked_at.logaddexp(skipped.log()))

    def _if_independent(self, odds: Tensor, labels: Tensor) -> Tensor:
        of_known = (F.logsigmoid(odds * labels) * labels.abs()).sum(dim=1)
        return of_known if self.loss.pattern is None else of_known + self.loss.pattern(odds, labels)

    def _log_tilt(self, log_none: Tensor) -> Tensor:
        """The total probability, once that of showing no class, exp(`log_none`), is multiplied by a factor."""
        factor = (2 * self.emptiness).clamp(-12, 12).exp()
        return torch.log1p((factor - 1) * log_none.clamp(max=0).exp())

    @torch.enable_grad()
    def chances(self, odds: Tensor, labels: Tensor) -> Tensor:
        """The gradient of a log likelihood is what a row shows of each class, less what was expected of it."""
        odds = odds.requires_grad_()
        (surprise,) = torch.autograd.grad(self.log_likelihood(odds, labels).sum(), odds)
        expected = odds.sigmoid() * (-self._log_tilt(F.logsigmoid(-odds).sum(dim=1, keepdim=True))).exp()
        return torch.where(labels == 0, expected + surprise, labels).detach().clamp(0, 1)


class _Unknown(NamedTuple):
    values: Tensor
    prior_mean: Tensor
    prior_deviation: Tensor
    unit: Tensor
    """Roughly its standard error. L-BFGS needs these evened out."""

    @staticmethod
    def drawn(values: Tensor, deviation: Tensor, curvature: Tensor, rng: np.random.Generator | None) -> "_Unknown":
        mean = _tensor(rng.normal(size=values.shape) if rng else 0) * deviation
        return _Unknown(values.requires_grad_(), mean, deviation, (deviation**-2 + curvature).rsqrt().expand_as(values))


@torch.enable_grad()
def _maximise(log_likelihood: Callable[[], Tensor], unknowns: list[_Unknown]) -> None:
    """Leave the unknowns at the mode of their posterior."""
    from scipy.optimize import minimize

    tensors, units = [unknown.values for unknown in unknowns], _flat([unknown.unit for unknown in unknowns])

    def loss_and_gradient(evened: np.ndarray) -> tuple[float, np.ndarray]:
        torch.nn.utils.vector_to_parameters(_tensor(evened * units), tensors)
        loss = sum(((values - mean) / deviation).square().sum() / 2 for values, mean, deviation, _ in unknowns)
        loss = loss - log_likelihood()
        return loss.item(), _flat(torch.autograd.grad(loss, tensors)) * units

    options = {"ftol": 1e-6, "maxiter": 100}
    best = minimize(loss_and_gradient, _flat(tensors) / units, jac=True, method="L-BFGS-B", options=options).x
    torch.nn.utils.vector_to_parameters(_tensor(best * units), tensors)


def _flat(tensors: Any) -> np.ndarray:
    return np.concatenate([tensor.detach().double().numpy().ravel() for tensor in tensors])


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
