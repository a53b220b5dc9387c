"""Tensor pieces that the losses share.

Masks are floats, since a processor multiplies them several times faster than it selects by booleans. Nothing here
waits for a GPU.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plbench.base.errors import Decline

_MOST_TABLE_BYTES = 2**31


def once_per_batch(derive: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep the result on the tensor that it came from, since the cells of a cohort are handed the same labels."""

    @functools.wraps(derive)
    def derived(tensor: Tensor, *values: Any) -> Tensor:
        known, key = vars(tensor).setdefault("derived", {}), (derive, values, tensor._version)
        if key not in known:
            known[key] = derive(tensor, *values)
        return known[key]

    return derived


@once_per_batch
def positives(labels: Tensor) -> Tensor:
    return labels.clamp(min=0)


@once_per_batch
def negatives(labels: Tensor) -> Tensor:
    return (-labels).clamp(min=0)


@once_per_batch
def unknowns(labels: Tensor) -> Tensor:
    return 1 - labels.abs()


@once_per_batch
def _error_signs(positive: Tensor) -> Tensor:
    return torch.rsub(positive, 1, alpha=2)


@once_per_batch
def _floor_outside(mask: Tensor) -> Tensor:
    return (mask - 1) * torch.finfo(mask.dtype).max


def in_float32(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call it outside autocast, as a head does its last projection: half-precision logits would tie."""
    device = tensors[0].device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        return function(*(tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors))


def total(terms: Tensor) -> Tensor:
    """The sum over images and classes, for one cell or for each of a stack."""
    return terms.sum(dim=(-2, -1))


def entries(batch: Tensor) -> int:
    """B·C."""
    return batch.shape[-2] * batch.shape[-1]


def mean(terms: Tensor) -> Tensor:
    return total(terms) / max(entries(terms), 1)


def exceeds(values: Tensor, threshold: Tensor | float) -> Tensor:
    """1 where a value is strictly above the threshold, with no gradient."""
    return torch.gt(values, threshold, out=torch.empty_like(values))


def error_logits(logits: Tensor, positive: Tensor) -> Tensor:
    """The logit of being wrong: -z where the target is positive, z elsewhere."""
    return logits * _error_signs(positive)


def cross_entropy(errors: Tensor) -> Tensor:
    """The loss of each entry from its error logit: ℓ⁺ on positives, ℓ⁻ elsewhere."""
    # The default threshold of 20 is visible in float64.
    return _Softplus.apply(errors) if errors.is_cpu else F.softplus(errors, threshold=40)


class _Softplus(torch.autograd.Function):
    """On a processor log1p costs four times all the rest. Plain log moves a loss by under 1e-7, and no gradient."""

    @staticmethod
    def forward(context: Any, errors: Tensor) -> Tensor:
        context.save_for_backward(errors)
        return errors.abs().neg_().exp_().add_(1).log_().add_(errors.relu())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * context.saved_tensors[0].sigmoid()


def known_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy summed over the known entries."""
    return total(cross_entropy(error_logits(logits, positives(labels))) * labels.abs())


def batch_normalised_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy averaged over the batch's known entries."""
    return known_bce(logits, labels) / total(labels.abs()).clamp(min=1)


def require_table_fits(images: int, classes: int, entry_bytes: int, instead: str) -> None:
    """For a method that keeps something for every image and class."""
    if images * classes * entry_bytes > _MOST_TABLE_BYTES:
        raise Decline(f"it would keep a table of {images:,} × {classes:,} entries; use {instead}")


def largest_unknowns(logits: Tensor, unknown: Tensor, k: int) -> Tensor:
    """A mask of the min(k, |U|) unknown entries with the highest logits in the batch. Ties go to the lower index."""
    if k <= 0 or k >= entries(logits):
        return unknown * (k > 0)
    scores = torch.addcmul(_floor_outside(unknown), logits.detach(), unknown).flatten(-2)
    if scores.is_cpu:  # numpy selects several times faster, and without a tie at the cut that is all there is to do
        values = scores.numpy()
        lowest_unknown = np.finfo(values.dtype).min / 2
        chosen = values >= np.maximum(np.sort(values)[..., -k, None], lowest_unknown)
        if chosen.sum(axis=-1, dtype=np.int32).max() <= k:
            return torch.from_numpy(chosen.astype(values.dtype).reshape(unknown.shape))
    cut = scores.kthvalue(entries(logits) - k + 1, keepdim=True).values
    above = exceeds(scores, cut)
    tied = torch.eq(scores, cut, out=torch.empty_like(scores))
    places_left = k - above.sum(dim=-1, keepdim=True)
    return (above + tied * (1 - exceeds(tied.cumsum(-1), places_left))).view(unknown.shape) * unknown
