"""Centring and scaling a frozen backbone's features, or given ones, by the statistics of the training images."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.labels import Rows

_ROWS_AT_ONCE = 2048
_PRIOR_COLUMNS = 32
"""An image's variance is estimated as if it had so many more columns of average size. Among hundreds of columns that
gives all images one length. Among a few, length is much of the signal, and it stays."""
_WIDEST_GAP, _WIDEST_SPREAD, _WIDEST_COLUMN = 2.0, 5.0, 20.0
"""Ratios of standard deviations beyond which columns are taken to have different units."""
_CAP = 3.0


class Scaling(NamedTuple):
    mean: Tensor
    """[D]."""
    factor: Tensor
    """One number, or [D] with `per_image`. It gives the training images' features a mean variance of 1."""
    per_image: bool = False
    """Whether each image is then brought to a length of about √D."""

    def apply(self, features: Tensor) -> Tensor:
        """To features [B, D], or to maps [B, H, W, D], whose mean over positions then equals the scaled feature."""
        scaled = (features - self.mean).mul_(self.factor)
        if not self.per_image:
            return scaled
        pooled = scaled.mean(dim=(1, 2), keepdim=True) if scaled.ndim == 4 else scaled
        variance = (pooled.square().sum(dim=-1, keepdim=True) + _PRIOR_COLUMNS) / (len(self.mean) + _PRIOR_COLUMNS)
        return scaled * variance.rsqrt()


def fit_scaling(features: np.ndarray, rows: Rows, standardise: bool | str, device: torch.device) -> Scaling:
    """From some rows of the features [N, D], for a recipe's value of `standardise`."""
    columns, per_image = features.shape[1], standardise == "per-image"
    if not standardise:
        return Scaling(torch.zeros(columns, device=device), torch.ones((), device=device))
    pieces = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
    mean = np.sum([features[piece].astype(np.float64).sum(axis=0) for piece in pieces], axis=0) / len(rows)
    variances = np.sum([np.square(features[piece] - mean).sum(axis=0) for piece in pieces], axis=0) / len(rows)
    factors = _unit_factors(np.sqrt(variances)) if per_image else np.ones(())
    factors /= math.sqrt(max((variances * factors**2).mean(), 1e-24))
    centre, factor = (torch.tensor(values, dtype=torch.float32, device=device) for values in (mean, factors))
    return Scaling(centre, factor, per_image)


def _unit_factors(deviations: np.ndarray) -> np.ndarray:
    """A factor for each column that undoes differences of unit, given the columns' standard deviations.

    Those of an embedding differ too, but little and gradually, and the wider columns tell more: making them equal costs
    accuracy, and on principal components most of it. So they keep their proportions.
    """
    factors, varying = np.ones_like(deviations), np.flatnonzero(deviations)
    order = varying[np.argsort(deviations[varying])]
    rising = deviations[order]
    if len(rising) and np.quantile(rising, 0.9) > _WIDEST_SPREAD * np.median(rising):
        factors[order] = np.median(rising) / rising
    elif len(rising):
        # A wide gap between one column and the next is closed. The median column keeps its size.
        steps = np.diff(np.log(rising), prepend=np.log(rising[0]))
        excess = np.cumsum(steps * (steps > math.log(_WIDEST_GAP)))
        factors[order] = np.exp(excess[len(excess) // 2] - excess)
        widths = rising * factors[order] / np.median(rising * factors[order])
        if widths.max() > _WIDEST_COLUMN:  # a few columns in many units, with no gap between them
            factors[order] *= np.minimum(1, _CAP / widths)
    return factors
