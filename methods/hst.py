"""HST: heterogeneous semantic transfer.

As SST, but a class feature is compared with prototypes of the class's positives. The two thresholds for pseudo labels
are learned from the known labels.
"""

import torch
from torch import Tensor, nn

from plbench import About, Count, NonNegative, Outputs, PositiveCount, Probability, Report, Scan, register_method
from plbench.methods.class_features import CODE, PROTOTYPE_DEPARTURE, Prototypes, Ramp, contrast, is_due
from plbench.methods.ssgrl import CHECKED_NETWORK, NETWORK_DEPARTURES, feature_width
from plbench.methods.sst import PairedGraph, intra_scores, pair_loss, pseudo_label_loss
from plbench.methods.terms import batch_normalised_bce
from plbench.methods.word_vectors import class_vectors

_THRESHOLD_DECAY = 5e-4  # the L2 term of the authors' optimiser


@register_method(
    "hst",
    title="HST",
    revision=1,
    reduction="mean",
    head=PairedGraph,
    prepare=class_vectors,
    search={
        "initial_threshold": (0.7, 1.0),
        "pair_weight": (1.0, 30.0, "log"),
        "contrast_weight": (0.01, 0.5, "log"),
        "prototype_weight": (0.01, 0.5, "log"),
    },
    about=About(
        url="https://arxiv.org/abs/2205.11131",
        defaults=CODE,
        departures=(
            *NETWORK_DEPARTURES,
            "The prototype loss draws positives towards their prototypes. In the authors' code it pushes them away.",
            "The thresholds keep the L2 term of the authors' optimiser under any recipe, since only it lowers them.",
            PROTOTYPE_DEPARTURE,
        ),
        verified="authors' code",
        check_with={**CHECKED_NETWORK, "start_epoch": 1, "refresh_every": 2, "prototypes": 2, "initial_threshold": 0.5},
    ),
)
class HeterogeneousTransfer(nn.Module):
    """SST with prototypes in place of recent positives, and with learned thresholds."""

    def __init__(
        self,
        num_images: int,
        num_classes: int,
        num_features: int,
        width: int | None,
        start_epoch: Count = 5,
        refresh_every: PositiveCount = 5,
        prototypes: PositiveCount = 10,
        initial_threshold: Probability = 1.0,
    ) -> None:
        super().__init__()
        self.start_epoch, self.refresh_every = start_epoch, refresh_every
        self.ramp = Ramp(num_images)
        self.prototypes = Prototypes(num_classes, prototypes, feature_width(num_features, width))
        self.thresholds = nn.Parameter(torch.full((2,), float(initial_threshold)))  # intra, inter

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        if is_due(epoch, self.start_epoch, self.refresh_every):
            self.prototypes.fit(scan)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        outputs: Outputs,
        report: Report,
        pair_weight: NonNegative = 10.0,
        contrast_weight: NonNegative = 0.05,
        prototype_weight: NonNegative = 0.05,
        threshold_weight: NonNegative = 0.1,
        clamp_margins: bool = True,
    ) -> Tensor:
        features, pairs = outputs["features"], outputs["pairs"]
        auxiliary = pair_weight * pair_loss(pairs, labels) + contrast_weight * contrast(features, labels)
        loss = batch_normalised_bce(logits, labels) + self.ramp(epoch, len(labels)) * auxiliary
        if epoch < self.start_epoch:
            return loss
        similarity, has_prototypes = self.prototypes.similarity(features), self.prototypes.counts > 0
        intra, inter = intra_scores(pairs, labels) - self.thresholds[0], similarity - self.thresholds[1]
        loss = loss + pseudo_label_loss(logits, labels, intra > 0, (inter > 0) & has_prototypes, report)
        if clamp_margins:
            # The decay lowers a threshold until the known negatives above it push back. Unclamped, all negatives push,
            # so it rises past 1 and no label is ever added.
            intra, inter = intra.clamp(0, 1), inter.clamp(0, 1)
            loss = loss + _THRESHOLD_DECAY / 2 * self.thresholds.square().sum()
        margins = batch_normalised_bce(intra, labels) + batch_normalised_bce(inter, labels * has_prototypes)
        return loss + threshold_weight * margins + prototype_weight * (1 - labels * similarity).mean()
