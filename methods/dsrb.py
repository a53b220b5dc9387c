"""DSRB: dual-perspective representation blending, which the papers' tables call SARB*.

As SARB, but a class has a prototype for each quadrant in which its response can peak, and an image is blended with one
from another quadrant. The authors blend attention-weighted maps and then sum them, which equals blending their sums.
"""

import torch
from torch import Tensor

from plbench import About, Count, Outputs, PositiveCount, Scan, register_method
from plbench.methods.class_features import CODE, Prototypes, positive_features
from plbench.methods.sarb import BLENDING_DEPARTURES, BLENDING_SEARCH, RepresentationBlending
from plbench.methods.ssgrl import CHECKED_NETWORK, SemanticGraph
from plbench.methods.word_vectors import class_vectors

_QUADRANTS = 4


class QuadrantGraph(SemanticGraph):
    """SSGRL, which also gives its class features and the quadrant, from 0 to 3, of each class's peak response."""

    def forward(self, maps: Tensor) -> dict[str, Tensor]:
        reduced = self.reduced(maps)
        features, weights = self.attend(reduced)
        rows, columns = reduced.shape[2:]
        peaks = (weights * reduced.sum(dim=1).flatten(1)[:, None]).argmax(dim=2)
        quadrants = 2 * (peaks // columns >= rows // 2) + (peaks % columns >= columns // 2)
        return {"logits": self.classify(features), "features": features, "quadrants": quadrants.to(features.dtype)}


class QuadrantPrototypes(Prototypes):
    """The mean feature of the positives that peak in each quadrant. An empty quadrant takes the class's mean."""

    def fit(self, scan: Scan) -> None:
        sums = torch.zeros(self.centres.shape, dtype=torch.float64)
        counts = torch.zeros(*self.centres.shape[:2], 1, dtype=torch.float64)
        for classes, outputs in positive_features(scan):
            places = classes, outputs["quadrants"].long()
            sums.index_put_(places, outputs["features"].double(), accumulate=True)
            counts.index_put_(places, counts.new_ones(()), accumulate=True)
        overall = sums.sum(dim=1, keepdim=True) / counts.sum(dim=1, keepdim=True).clamp(min=1)
        self.centres.copy_(torch.where(counts > 0, sums / counts, overall))
        self.counts.copy_(_QUADRANTS * (counts.sum(dim=(1, 2)) > 0))


@register_method(
    "dsrb",
    title="DSRB",
    revision=1,
    reduction="mean",
    head=QuadrantGraph,
    prepare=class_vectors,
    search=BLENDING_SEARCH,
    about=About(
        url="https://arxiv.org/abs/2205.13092",
        defaults=f"{CODE} They leave the weights of the two blends undefined, and both are 1, as in SARB.",
        departures=(
            *BLENDING_DEPARTURES,
            "A prototype is the mean of all its positives. The authors' code takes 100 of them and a row of zeros.",
            "A class with no known positive is left out.",
        ),
        verified="authors' code",
        check_with={**CHECKED_NETWORK, "start_epoch": 1, "refresh_every": 2},
    ),
)
class DualBlending(RepresentationBlending):
    """SARB with prototypes by the place of the object (SARB*)."""

    def __init__(
        self,
        num_images: int,
        num_classes: int,
        num_features: int,
        width: int | None,
        start_epoch: Count = 5,
        refresh_every: PositiveCount = 5,
    ) -> None:
        super().__init__(num_images, num_classes, num_features, width, start_epoch, refresh_every, _QUADRANTS)
        self.prototypes = QuadrantPrototypes(*self.prototypes.centres.shape)

    def draw_slots(self, outputs: Outputs) -> Tensor:
        quadrants = outputs["quadrants"].detach().long()
        return (quadrants - torch.randint_like(quadrants, 1, _QUADRANTS)) % _QUADRANTS
