"""Expected negatives with spatial consistency.

An unknown label counts as a negative unless its running score is among its class's highest. Each class map is also held
near a running heat map of the whole image, which still teaches the network when a crop cuts the labelled object out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import plbench
from plbench import About, Labels, NonNegative, Positive, PositiveCount, Probability, Report, Scan, View
from plbench.methods.single_positive import EXPECTED_POSITIVES, required
from plbench.methods.terms import bce, positives, require_table_fits, unknowns
from plbench.toolkit import dense_rows

_LEVELS = 255
"""Heat maps are kept in a byte."""


def _resampled(maps: Tensor, scale: Tensor, shift: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`maps` at scale · position + shift, where positions run from -1 to 1, and which positions fall inside them."""
    across, down = ((2 * torch.arange(length, device=maps.device) + 1) / length - 1 for length in reversed(size))
    positions = torch.stack(torch.meshgrid(across, down, indexing="xy"), dim=-1)
    grid = positions * scale[:, None, None] + shift[:, None, None]
    values = F.grid_sample(maps, grid.to(maps.dtype), padding_mode="border", align_corners=False)
    return values, (grid.abs() <= 1).all(dim=-1)[:, None]


def _placement(view: View) -> tuple[Tensor, Tensor]:
    """The scale and shift [B, 2] from a position in the view to one in the whole image."""
    starts, ends = view.boxes.split(2, dim=1)
    signs = torch.stack([1 - 2 * view.flipped.float(), torch.ones_like(starts[:, 0])], dim=1)
    return (ends - starts) * signs, starts + ends - 1


@plbench.register_method(
    "en-scl",
    title="EN + SCL",
    revision=1,
    reduction="mean",
    dataset_defaults=EXPECTED_POSITIVES,
    search={"weight": (0.01, 3.0, "log"), "momentum": (0.5, 0.95)},
    about=About(
        url="https://arxiv.org/abs/2203.06127",
        defaults="Ours. Only the paper's abstract could be read, and no code by its authors was found.",
        verified="unverified",
        departures=(
            "How many labels are expected to be positive, the L1 distance, the heat maps' start and size and the "
            "linear rise of the weight are not checked against the paper.",
            "The paper trains on random crops: add `--set augmentation=random-crop`, which all methods then share.",
        ),
    ),
)
class ExpectedNegativesWithSpatialConsistency(nn.Module):
    """Unknown labels count as negatives unless they are expected positives, and class maps keep to their past."""

    def __init__(
        self,
        *,
        train_labels: Labels,
        expected_positives: Positive | None = None,
        momentum: Probability = 0.8,
        heat_map_size: PositiveCount = 14,
    ) -> None:
        super().__init__()
        (images, classes), self.momentum = train_labels.shape, momentum
        require_table_fits(images, classes, heat_map_size**2 + 5, instead="a smaller en-scl.heat_map_size")
        known = torch.from_numpy(dense_rows(train_labels, slice(None)) == 1)
        # The dataset's expected positives are shared among the classes as the known ones are.
        shares = known.sum(dim=0) / known.sum().clamp(min=1)
        self.counts = nn.Buffer((required(expected_positives, "en-scl") * images * shares).round())
        self.scores = nn.Buffer(known.float())
        self.expected = nn.Buffer(known.clone())
        self.heat_maps = nn.Buffer((_LEVELS * known.byte())[..., None, None].repeat(1, 1, *[heat_map_size] * 2))

    def after_epoch(self, epoch: int, scan: Scan) -> None:
        places = self.scores.argsort(dim=0, descending=True, stable=True).argsort(dim=0)
        self.expected.copy_(places < self.counts)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        views: dict[str, View],
        indices: Tensor,
        step: int,
        num_steps: int,
        report: Report,
        weight: NonNegative = 1.0,
        ramp_share: Probability = 0.2,
    ) -> Tensor:
        ignored = self.expected.index_select(0, indices) * unknowns(labels)
        expected_negative = (bce(logits, positives(labels)) * (1 - ignored)).mean()
        consistency = self._consistency(views["weak"], indices)
        report(ignored=ignored, expected_negative=expected_negative, consistency=consistency)
        running = torch.lerp(logits.detach().sigmoid().float(), self.scores.index_select(0, indices), self.momentum)
        self.scores.index_copy_(0, indices, torch.where(labels == 0, running, positives(labels).float()))
        return expected_negative + weight * min(1, (step + 1) / max(ramp_share * num_steps, 1)) * consistency

    def _consistency(self, view: View, indices: Tensor) -> Tensor:
        """The distance of the view's maps from their part of the heat maps, which then move towards them."""
        if view.maps is None:
            raise plbench.Decline("it needs class maps, which this head does not give")
        predicted, (scale, shift) = view.maps.float().sigmoid(), _placement(view)
        heat_maps = self.heat_maps.index_select(0, indices) / _LEVELS
        target, _ = _resampled(heat_maps, scale, shift, predicted.shape[2:])
        seen, is_inside = _resampled(predicted.detach(), 1 / scale, -shift / scale, heat_maps.shape[2:])
        updated = torch.where(is_inside, torch.lerp(seen, heat_maps, self.momentum), heat_maps)
        self.heat_maps.index_copy_(0, indices, (_LEVELS * updated).round().byte())
        return (predicted - target).abs().mean()
