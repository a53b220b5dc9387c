"""What the graph models share: their edges, and the contrast and the prototypes of class features [B, C, D]."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import Decline, Labels, Scan
from plbench.toolkit import MOST_DENSE_ENTRIES, as_sparse

CODE = "The authors' scripts for COCO (HCPLab-SYSU/HCP-MLR-PL)."
PROTOTYPE_DEPARTURE = "A class with fewer positives than prototypes keeps them all, and one with none is left out."
_MOST_CLUSTERED_VALUES = 2**30  # 13,000 positives for each of 80 classes at the authors' width
_MOST_VALUES_AN_IMAGE = 2**28  # a gigabyte


def conditional_frequencies(labels: Labels) -> np.ndarray:
    """[C, C]: of the images known to show class i, the share also known to show j. Zeros if there are none."""
    classes = labels.shape[1]
    if classes**2 > MOST_DENSE_ENTRIES:
        raise Decline(f"a graph over {classes:,} classes has {classes**2:,} edges, too many to keep in memory")
    positive = as_sparse(labels == 1).astype(np.int32)
    together = (positive.T @ positive).toarray()
    return together / np.maximum(together.diagonal(), 1)[:, None]


def decline_if_too_large(values_an_image: int, what: str) -> None:
    if values_an_image > _MOST_VALUES_AN_IMAGE:
        gigabytes = 4 * values_an_image / 1e9
        raise Decline(f"{what} would take {gigabytes:,.1f} GB for each image; a smaller `width` takes less")


def unit(features: Tensor) -> Tensor:
    return F.normalize(features, dim=-1, eps=1e-9)


def contrast(features: Tensor, labels: Tensor) -> Tensor:
    """Over pairs of images and the classes known in both: 1 - cosine if both are positive, otherwise 1 + cosine.

    With n > 0 positive pairs, the mixed and the negative pairs are each cut to 2n at random plus their n hardest.
    """
    directions = unit(features).transpose(0, 1)
    cosines = (directions @ directions.transpose(1, 2)).flatten()
    first, second = labels.T[:, :, None], labels.T[:, None, :]
    known = (first * second != 0).triu(1).flatten()
    sums = (first + second).flatten()
    if known.is_cpu:  # no device to wait for, and far less to sort
        places = known.nonzero().squeeze(1)
        cosines, known, sums = cosines.index_select(0, places), known[places], sums[places]
    positive = known & (sums == 2)
    count = positive.sum()
    shuffled = torch.randperm(len(known), device=known.device)
    hardest = cosines.detach().argsort(descending=True, stable=True)
    weights = torch.zeros_like(cosines)
    for kind in (known & (sums == 0), known & (sums == -2)):
        weights += kind & (count == 0)
        for order, most in ((shuffled, 2 * count), (hardest, count)):
            ordered = kind[order]
            weights.scatter_add_(0, order, (ordered & (ordered.cumsum(0) <= most)).to(weights.dtype))
    return (positive * (1 - cosines) + weights * (1 + cosines)).sum() / (count + weights.sum()).clamp(min=1)


class Ramp(nn.Module):
    """A factor that rises from 0 to 1 over the first epoch."""

    def __init__(self, num_images: int) -> None:
        super().__init__()
        self.num_images = num_images
        self.seen = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def forward(self, epoch: int, batch_size: int) -> Tensor | float:
        if epoch > 0:
            return 1.0
        share = self.seen / self.num_images
        self.seen.add_(batch_size)
        return share


def is_due(epoch: int, start_epoch: int, every: int) -> bool:
    return epoch >= start_epoch and (epoch - start_epoch) % every == 0


def positive_features(scan: Scan) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """For each batch, on the CPU: the class of each known positive, and the head's outputs for it."""
    for _, labels, outputs in scan():
        rows, classes = (labels == 1).nonzero(as_tuple=True)
        yield classes.cpu(), {name: values[rows, classes].cpu() for name, values in outputs.items()}


class Prototypes(nn.Module):
    """`centres` [C, K, D] of each class's positives. The first `counts` [C] of them exist, and the rest are zeros."""

    def __init__(self, num_classes: int, count: int, width: int) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.zeros(num_classes, count, width))
        self.counts = nn.Buffer(torch.zeros(num_classes, dtype=torch.int64))

    def fit(self, scan: Scan) -> None:
        num_classes, count, width = self.centres.shape
        most = max(_MOST_CLUSTERED_VALUES // (num_classes * width), count)
        examples: list[list[np.ndarray]] = [[] for _ in range(num_classes)]
        for classes, outputs in positive_features(scan):
            for column, feature in zip(classes.tolist(), outputs["features"].float().numpy(), strict=True):
                if len(examples[column]) < most:
                    examples[column].append(feature.copy())
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        self.centres.zero_()
        for column, points in enumerate(examples):
            centres = _cluster(np.array(points, np.float64).reshape(-1, width), count, rng)
            self.centres[column, : len(centres)] = torch.from_numpy(centres).to(self.centres)
            self.counts[column] = len(centres)

    def similarity(self, features: Tensor) -> Tensor:
        """[B, C]: the mean cosine with a class's prototypes, or 0 if it has none."""
        return (unit(features) * unit(self.centres).sum(dim=1)).sum(dim=2) / self.counts.clamp(min=1)


def _cluster(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    from scipy.cluster.vq import kmeans2

    distinct = list({point.tobytes(): row for row, point in enumerate(points)}.values())
    if len(distinct) <= count:
        return points[distinct]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster keeps its last centre
        return kmeans2(points, count, iter=30, minit="++", seed=rng)[0]
