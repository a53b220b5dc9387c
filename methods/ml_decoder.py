"""In ML-Decoder, fixed random queries attend to the feature map, in one transformer layer without self-attention.

Each query gives the logits of a group of classes, so the cost hardly grows with their number.
"""

import functools
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from plbench import About, PositiveCount, register_method
from plbench.methods.asl import asymmetric
from plbench.methods.terms import in_float32

_HEADS = 8


class Decoder(nn.Module):
    def __init__(
        self,
        num_features: int,
        num_classes: int,
        initial_bias: float,
        groups: PositiveCount = 100,
        width: Annotated[int, Field(ge=_HEADS, multiple_of=_HEADS)] = 768,
        hidden_width: PositiveCount = 2048,
        decoder_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    ) -> None:
        super().__init__()
        groups = min(groups, num_classes)
        self.queries = nn.Buffer(torch.randn(groups, width))
        self.embed = nn.Linear(num_features, width)
        self.attention = nn.MultiheadAttention(width, _HEADS, dropout=decoder_dropout, batch_first=True)
        self.widen, self.narrow = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.drop = nn.Dropout(decoder_dropout)
        self.classifiers = nn.Parameter(nn.init.xavier_normal_(torch.empty(groups, width, -(-num_classes // groups))))
        self.bias = nn.Parameter(torch.full((num_classes,), float(initial_bias)))

    def forward(self, maps: Tensor) -> Tensor:
        tokens = F.relu(self.embed(maps.flatten(2).transpose(1, 2)))
        states = self.queries.expand(maps.shape[0], -1, -1)
        states = self.norms[0](states + self.drop(states))
        states = self.norms[1](states + self.drop(self.attention(states, tokens, tokens, need_weights=False)[0]))
        states = self.norms[2](states + self.drop(self.narrow(self.drop(F.relu(self.widen(states))))))
        grouped = in_float32(torch.bmm, states.transpose(0, 1), self.classifiers).transpose(0, 1)
        return grouped.flatten(1)[:, : len(self.bias)] + self.bias


@register_method(
    "ml-decoder",
    title="ML-Decoder",
    revision=1,
    head=Decoder,
    composable=True,
    search={"decoder_dropout": (0.0, 0.3), "gamma_neg": (1.0, 7.0), "clip": (0.0, 0.2)},
    about=About(
        url="https://arxiv.org/abs/2111.12933",
        defaults="The authors' code (Alibaba-MIIL/ML_Decoder).",
        departures=(
            "The biases start at the recipe's `initial_bias`, which is the authors' 0 in the papers' recipes.",
        ),
        verified="authors' code",
        check_with={"width": 32, "hidden_width": 32, "decoder_dropout": 0.0},
    ),
)
@functools.wraps(asymmetric, assigned=())  # whose signature declares the hyperparameters
def ml_decoder(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    """A head in which queries attend to the feature map; alone, with ASL."""
    return asymmetric(logits, labels, **options)
