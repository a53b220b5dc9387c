"""ML-GCN, which the papers' tables call GCN-ML.

A graph convolutional network over the classes turns their word vectors into their classifiers. Classes that occur
together are neighbours, and so get similar classifiers.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Labels, NonNegative, PositiveCount, Probability, register_method
from plbench.methods.class_features import conditional_frequencies
from plbench.methods.terms import batch_normalised_bce, in_float32
from plbench.methods.word_vectors import ClassEmbeddings, class_vectors
from plbench.toolkit import Backbone


def adjacency(labels: Labels, threshold: float, neighbour_weight: float) -> Tensor:
    """The normalised graph [C, C], in float64. The column sums and the transpose are the authors' code's."""
    frequencies = conditional_frequencies(labels)
    edges = (frequencies >= threshold) & (frequencies.diagonal() > 0)[:, None]
    np.fill_diagonal(edges, False)
    graph = neighbour_weight * edges / (edges.sum(axis=0) + 1e-6)
    np.fill_diagonal(graph, 1)
    scale = graph.sum(axis=1) ** -0.5
    return torch.from_numpy(np.ascontiguousarray(scale[:, None] * graph.T * scale))


class GraphClassifier(nn.Module):
    def __init__(
        self,
        num_features: int,
        num_classes: int,
        train_labels: Labels,
        prepared: Mapping[str, Any],
        backbone: Backbone | None,
        width: PositiveCount = 1024,
        threshold: Probability = 0.4,
        neighbour_weight: NonNegative = 0.25,
    ) -> None:
        super().__init__()
        self.graph = nn.Buffer(adjacency(train_labels, threshold, neighbour_weight).float())
        self.classes = ClassEmbeddings(num_classes, prepared)
        self.first, self.second = _layer(self.classes.size, width), _layer(width, num_features)
        if backbone and not backbone.trained_parameters:
            # As for the linear classifier: on frozen features a short run never sheds the noise of a random start.
            nn.init.zeros_(self.second)

    def forward(self, maps: Tensor) -> Tensor:
        return in_float32(self._classify, maps.flatten(2).max(dim=2).values)

    def _classify(self, features: Tensor) -> Tensor:
        hidden = F.leaky_relu(self.graph @ self.classes.vectors @ self.first, 0.2)
        return F.linear(features, self.graph @ (hidden @ self.second))


def _layer(inputs: int, outputs: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(inputs, outputs).uniform_(-(outputs**-0.5), outputs**-0.5))


@register_method(
    "ml-gcn",
    title="ML-GCN",
    revision=1,
    reduction="mean",
    head=GraphClassifier,
    composable=True,
    prepare=class_vectors,
    search={"threshold": (0.1, 0.7), "neighbour_weight": (0.05, 0.5)},
    about=About(
        url="https://arxiv.org/abs/1904.03582",
        defaults="The authors' code (Megvii-Nanjing/ML-GCN).",
        departures=(
            "The graph counts known positives only, and a class with none has no edges.",
            "The loss is BN-BCE, since the authors' needs every label.",
            "On a wholly frozen backbone the classifiers start at 0, as the linear classifier does.",
            "Without a `glove` file the class embeddings are learned.",
        ),
        verified="authors' code",
        check_with={"width": 64},
    ),
)
def ml_gcn(logits: Tensor, labels: Tensor) -> Tensor:
    """A head whose classifiers come from word vectors and a graph of the classes; alone, with BN-BCE."""
    return batch_normalised_bce(logits, labels)
