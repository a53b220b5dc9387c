"""Pieces that several losses share. All tensors are [B, C], for one cell."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from plbench import Annotation, Decline
from plbench.toolkit import sorted_values

Penalised = tuple[Tensor, float, Tensor]
"""A parameter, its L2 penalty, and roughly the curvature that the loss adds to that."""

_MOST_BLANK_WEIGHT = 0.3
_MOST_TABLE_BYTES = 2**31


def positives(labels: Tensor) -> Tensor:
    """1 where a label is known to be present, and 0 elsewhere."""
    return labels.clamp(min=0)


def negatives(labels: Tensor) -> Tensor:
    return (-labels).clamp(min=0)


def unknowns(labels: Tensor) -> Tensor:
    return 1 - labels.abs()


def bce(logits: Tensor, targets: Tensor) -> Tensor:
    """Each entry's binary cross-entropy: -log p where its target is 1, and -log(1 - p) where it is 0."""
    return -F.logsigmoid(logits * (2 * targets - 1))


def known_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy summed over the known entries."""
    return (bce(logits, positives(labels)) * labels.abs()).sum()


def batch_normalised_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy averaged over the batch's known entries."""
    return known_bce(logits, labels) / labels.abs().sum().clamp(min=1)


def largest_unknowns(logits: Tensor, unknown: Tensor, k: int) -> Tensor:
    """A mask of the min(k, |U|) unknown entries with the highest logits in the batch. Ties go to the lower index."""
    if k <= 0 or k >= logits.numel():
        return unknown * (k > 0)
    scores = (logits.detach() - (1 - unknown) * torch.finfo(logits.dtype).max).flatten()
    sides = (scores - sorted_values(scores)[-k]).sign()  # of the k-th largest
    above, tied = sides.clamp(min=0), 1 - sides.abs()
    return (above + tied * (tied.cumsum(0) <= k - above.sum())).view_as(unknown) * unknown


def blank_weights(positive: Tensor, negative: Tensor, annotation: Annotation) -> Tensor:
    """How much a blank counts as a negative in each class [C], for a solved head. The masks are [N, C].

    Where the known labels favour positives, a fit to them alone would call too much present. With next to no known
    negative, it would call everything so.
    """
    lacks_negatives = 10 * negative.sum(dim=0) < positive.sum(dim=0).clamp(min=1)
    return _MOST_BLANK_WEIGHT * lacks_negatives.float().clamp(min=annotation.favours_positives)


def minimise_penalised(loss: Callable[[], Tensor], terms: Sequence[Penalised], steps: int) -> None:
    """Move the parameters to the least loss plus penalties by L-BFGS, which needs their curvatures evened out."""
    parameters, units = [term[0] for term in terms], [(penalty + added).rsqrt() for _, penalty, added in terms]
    evened = [parameter.detach() / unit for parameter, unit in zip(parameters, units, strict=True)]

    def loss_and_gradients() -> Tensor:
        place_parameters()
        total = loss() + sum(penalty * parameter.square().sum() for parameter, penalty, _ in terms) / 2
        for value, gradient, unit in zip(evened, torch.autograd.grad(total, parameters), units, strict=True):
            value.grad = gradient * unit
        return total.detach()

    @torch.no_grad()
    def place_parameters() -> None:
        for parameter, value, unit in zip(parameters, evened, units, strict=True):
            parameter.copy_(value * unit)

    optimizer = torch.optim.LBFGS(
        evened, max_iter=steps, tolerance_change=1e-5, history_size=10, line_search_fn="strong_wolfe"
    )
    optimizer.step(loss_and_gradients)
    place_parameters()


def in_float32(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call it outside autocast, as a head does its last projection: half-precision logits would tie."""
    device = tensors[0].device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        return function(*(tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors))


def require_table_fits(images: int, classes: int, entry_bytes: int, instead: str) -> None:
    """For a method that keeps something for every image and class."""
    if images * classes * entry_bytes > _MOST_TABLE_BYTES:
        raise Decline(f"it would keep a table of {images:,} × {classes:,} entries; use {instead}")
