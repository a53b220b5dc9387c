"""SSGRL, which is also the network of SST, HST, SARB and DSRB.

Each class's word vector guides an attention over the feature map, which gives the image a feature for that class. A
gated graph network passes messages between the features of classes that occur together.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Labels, PositiveCount, register_method
from plbench.methods.class_features import conditional_frequencies, decline_if_too_large
from plbench.methods.terms import batch_normalised_bce
from plbench.methods.word_vectors import ClassEmbeddings, class_vectors

NETWORK_DEPARTURES = (
    "The width is half the backbone's, which is the authors' 1024 on ResNet-101.",
    "The 2×2 pooling keeps the last row and column of a map with an odd side.",
    "A class with no known positive has no edges, where the authors' code gives NaN.",
    "Without a `glove` file the class embeddings are learned.",
)
# On CPUs each process normalises its own share of a batch, so two would not give the result of one.
CHECKED_NETWORK = {"width": 32, "batch_norm": False}
_KEPT_BY_A_STEP = 10  # tensors [C, width] that one step of the graph network keeps for the backward pass


def feature_width(num_features: int, width: int | None) -> int:
    """Half of what comes in, unless it is given."""
    return width or max(num_features // 2, 1)


class ClassAttention(nn.Module):
    """Positions [B, R, D] and word vectors [C, E] to each class's weights over the positions, [B, C, R]."""

    def __init__(self, width: int, word_size: int, attention_width: int) -> None:
        super().__init__()
        # A bias in the last two would shift all positions alike, which the softmax undoes.
        self.position = nn.Linear(width, attention_width, bias=False)
        self.word = nn.Linear(word_size, attention_width, bias=False)
        self.mix = nn.Linear(attention_width, attention_width, bias=False)
        self.score = nn.Linear(attention_width, 1, bias=False)

    def forward(self, positions: Tensor, words: Tensor) -> Tensor:
        joint = torch.tanh(self.position(positions)[:, None] * self.word(words)[:, None])
        # Nothing lies between the two maps, so their product does the work of both.
        return F.linear(joint, self.score.weight @ self.mix.weight).squeeze(3).softmax(dim=2)


class GatedGraph(nn.Module):
    """A GRU cell whose input is the sum of the neighbours' states, along each direction of the edges."""

    def __init__(self, graph: Tensor, width: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.graph = nn.Buffer(graph)
        self.from_messages = nn.Linear(2 * width, 3 * width)  # update gate, reset gate, candidate
        self.gates, self.candidate = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, states: Tensor) -> Tensor:
        states = states.transpose(0, 1).contiguous()  # with the classes first, one product serves the whole batch
        for _ in range(self.steps):
            messages = [(graph @ states.flatten(1)).view_as(states) for graph in (self.graph, self.graph.T)]
            width = states.shape[2]
            to_gates, to_candidate = self.from_messages(torch.cat(messages, dim=2)).split([2 * width, width], dim=2)
            update, reset = torch.sigmoid(to_gates + self.gates(states)).chunk(2, dim=2)
            states = states + update * (torch.tanh(to_candidate + self.candidate(reset * states)) - states)
        return states.transpose(0, 1)


class SeparateClassifiers(nn.Module):
    """Features [B, N, D] to logits [B, N], each with a classifier of its own."""

    def __init__(self, count: int, width: int, initial_bias: float = 0.0) -> None:
        super().__init__()
        bound = width**-0.5
        self.weight = nn.Parameter(torch.empty(count, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count).uniform_(-bound, bound) + initial_bias)

    def forward(self, features: Tensor) -> Tensor:
        # In the weights' precision, since half-precision logits would tie.
        return (features * self.weight).sum(dim=2) + self.bias


class SemanticGraph(nn.Module):
    def __init__(
        self,
        num_features: int,
        num_classes: int,
        train_labels: Labels,
        initial_bias: float,
        prepared: Mapping[str, Any],
        width: PositiveCount | None = None,
        attention_width: PositiveCount | None = None,
        graph_steps: PositiveCount = 3,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        self.width = width = feature_width(num_features, width)
        self.attention_width = feature_width(width, attention_width)
        decline_if_too_large(_KEPT_BY_A_STEP * graph_steps * num_classes * width, f"{num_classes:,} class features")
        graph = torch.from_numpy(conditional_frequencies(train_labels)).float().contiguous()
        self.reduce = nn.Linear(num_features, width, bias=False) if width != num_features else nn.Identity()
        self.norm = nn.BatchNorm2d(width) if width != num_features and batch_norm else None
        self.classes = ClassEmbeddings(num_classes, prepared)
        self.attention = ClassAttention(width, self.classes.size, self.attention_width)
        self.interaction = GatedGraph(graph, width, graph_steps)
        self.output = nn.Linear(2 * width, width)
        self.classifiers = SeparateClassifiers(num_classes, width, initial_bias)

    def forward(self, maps: Tensor) -> Tensor | dict[str, Tensor]:
        return self.classify(self.attend(self.reduced(maps))[0])

    def reduced(self, maps: Tensor) -> Tensor:
        """The map at half its height and width, with `width` channels."""
        maps = F.avg_pool2d(maps, 2, ceil_mode=True, count_include_pad=False)
        maps, norm = self.reduce(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), self.norm
        if norm is None:
            return maps
        if self.training and maps[:, 0].numel() == 1:  # one value has no variance
            return F.batch_norm(maps, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
        return norm(maps)

    def attend(self, reduced: Tensor) -> tuple[Tensor, Tensor]:
        """The class features [B, C, D], and the weights [B, C, H·W] that gave them."""
        positions = reduced.flatten(2).transpose(1, 2)
        weights = self.attention(positions, self.classes.vectors)
        return weights @ positions, weights

    def classify(self, features: Tensor) -> Tensor:
        """Class features [B, C, D] to logits."""
        return self.classifiers(torch.tanh(self.output(torch.cat([self.interaction(features), features], dim=2))))


class FeatureGraph(SemanticGraph):
    """SSGRL, which also gives its class features."""

    def forward(self, maps: Tensor) -> dict[str, Tensor]:
        features, _ = self.attend(self.reduced(maps))
        return {"logits": self.classify(features), "features": features}


@register_method(
    "ssgrl",
    title="SSGRL",
    revision=1,
    reduction="mean",
    head=SemanticGraph,
    composable=True,
    prepare=class_vectors,
    search={"graph_steps": (1, 4)},
    about=About(
        url="https://arxiv.org/abs/1908.07325",
        defaults="The authors' code for partial labels (HCPLab-SYSU/HCP-MLR-PL). Their first code has `width=2048`.",
        departures=(
            *NETWORK_DEPARTURES,
            "Each gate has its own weights, as in their later code. In the first, the two gates share a matrix.",
            "The graph counts known positives only, and the loss is BN-BCE.",
        ),
        verified="authors' code",
        check_with=CHECKED_NETWORK,
    ),
)
def ssgrl(logits: Tensor, labels: Tensor) -> Tensor:
    """A head with a feature for each class and a gated graph network between them; alone, with BN-BCE."""
    return batch_normalised_bce(logits, labels)
