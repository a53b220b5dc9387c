"""MIME learns one Gaussian feature for each class under an information bottleneck, and predicts the class from it.

Unknown labels count as negatives until the model is nearly sure of one, which then stays a positive.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from plbench import About, NonNegative, Positive, PositiveCount, Probability, Report, Scan, register_method
from plbench.methods.terms import bce, in_float32, positives, require_table_fits, unknowns

ABOUT = About(
    url="https://proceedings.mlr.press/v202/liu23ar.html",
    defaults="The authors' code (palm-biaoliu/mime) as of September 2024.",
    departures=(
        "Pseudo labels follow that code's threshold. Its first release instead ignored each class's likeliest unknown "
        "labels, in a number that it took from the hidden labels.",
        "The authors have no known negatives. Here they take cross-entropy and never become pseudo labels.",
        "The noise is drawn for each logit, with the distribution that the authors' mean of ten sampled features gives "
        "it. Testing and pseudo-labelling use the mean feature and unaugmented images, where the authors sample.",
        "No 1e-5 is added inside the logarithms, and the classifier starts from the recipe's bias.",
        "The head trains with the recipe's optimiser and learning rate, where the authors use Adamax at ten times the "
        "backbone's.",
        "Features are projected to the head's width if `width` is set, or if theirs is no multiple of 4.",
    ),
    verified="authors' code",
    # A transformer barely learns at the demo recipe's learning rate.
    check_with={
        "lr": 3e-3,
        "width": 32,
        "feedforward": 32,
        "z_dim": 16,
        "dropout": 0.0,
        "warmup_epochs": 1,
        "theta": 0.2,
    },
)

_HEADS, _DECODER_LAYERS, _SAMPLES = 4, 2, 10
Width = Annotated[int, Field(ge=_HEADS, multiple_of=_HEADS)]


def sine_positions(maps: Tensor, width: int) -> Tensor:
    """[H·W, width]: sines and cosines of each place's row, then of its column, at geometrically falling frequencies."""
    rows, columns = maps.shape[-2:]
    frequencies = 10_000 ** (-4 / width * torch.arange(width // 4, device=maps.device))

    def along(length: int) -> Tensor:
        angles = torch.arange(1, length + 1, device=maps.device)[:, None] * (2 * math.pi / length) * frequencies
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)

    by_row, by_column = along(rows)[:, None].expand(-1, columns, -1), along(columns).expand(rows, -1, -1)
    return torch.cat([by_row, by_column], dim=-1).flatten(0, 1)


class _Block(nn.Module):
    """Attention, then a feed-forward layer, each normalised after its residual. Positions reach no value."""

    def __init__(self, width: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, _HEADS, dropout=dropout, batch_first=True)
        self.widen, self.narrow = nn.Linear(width, feedforward), nn.Linear(feedforward, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def forward(self, tokens: Tensor, identities: Tensor, memory: Tensor, positions: Tensor) -> Tensor:
        attended, _ = self.attention(tokens + identities, memory + positions, memory, need_weights=False)
        tokens = self.first_norm(tokens + self.dropout(attended))
        return self.second_norm(tokens + self.dropout(self.narrow(self.dropout(self.widen(tokens).relu()))))


class BottleneckHead(nn.Module):
    """A transformer in which each class queries the feature map, and gets the mean and variance of its own feature."""

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        initial_bias: float,
        width: Width | None = None,
        feedforward: PositiveCount = 8192,
        z_dim: PositiveCount = 256,
        dropout: Probability = 0.1,
    ) -> None:
        super().__init__()
        width = width or _HEADS * math.ceil(num_features / _HEADS)
        self.project = nn.Identity() if width == num_features else nn.Linear(num_features, width)
        self.encoder = _Block(width, feedforward, dropout)
        self.decoder = nn.ModuleList(_Block(width, feedforward, dropout) for _ in range(_DECODER_LAYERS))
        self.queries = nn.Parameter(torch.randn(num_classes, width))
        self.norm, self.hidden = nn.LayerNorm(width), nn.Linear(width, width)
        self.gaussian = nn.Linear(width, 2 * z_dim)
        self.weight = nn.Parameter(torch.empty(num_classes, z_dim).uniform_(-(z_dim**-0.5), z_dim**-0.5))
        self.bias = nn.Parameter(torch.full((num_classes,), initial_bias))

    def forward(self, maps: Tensor) -> dict[str, Tensor]:
        """Also `spread` [B, C], each logit's standard deviation, and `divergence` [B], the mean KL from N(0, 1)."""
        memory = self.project(maps.flatten(2).transpose(1, 2))
        positions = sine_positions(maps, memory.shape[-1]).to(memory.dtype)
        memory = self.encoder(memory, positions, memory, positions)
        tokens = torch.zeros_like(self.queries).expand(memory.shape[0], -1, -1)
        for block in self.decoder:
            tokens = block(tokens, self.queries, memory, positions)
        mean, log_variance = in_float32(self.gaussian, self.hidden(self.norm(tokens)).relu()).chunk(2, dim=-1)
        log_variance = log_variance.clamp(-12, 12)
        variance = log_variance.exp()
        return {
            "logits": (mean * self.weight).sum(-1) + self.bias,
            "spread": ((variance * self.weight.square()).sum(-1) / _SAMPLES).clamp(min=1e-20).sqrt(),
            "divergence": 0.5 * (mean.square() + variance - log_variance - 1).mean(dim=(1, 2)),
        }


@register_method(
    "mime",
    title="MIME",
    revision=1,
    reduction="mean",
    head=BottleneckHead,
    search={"theta": (0.5, 0.99), "beta": (1e-5, 1e-1, "log")},
    about=ABOUT,
)
class Mime(nn.Module):
    """A stochastic feature for each class; unknown labels count as negatives until they pass a threshold."""

    def __init__(
        self, *, num_images: int, num_classes: int, theta: Probability = 0.95, warmup_epochs: PositiveCount = 2
    ) -> None:
        super().__init__()
        require_table_fits(num_images, num_classes, 1, instead="splc")
        self.theta, self.warmup_epochs = theta, warmup_epochs
        self.pseudo_labels = nn.Buffer(torch.zeros(num_images, num_classes, dtype=torch.bool))

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        if epoch >= self.warmup_epochs:
            for indices, _, outputs in scan():
                self.pseudo_labels[indices] |= outputs["logits"].sigmoid() > self.theta

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        outputs: dict[str, Tensor],
        indices: Tensor,
        report: Report,
        beta: NonNegative = 1e-4,
        temperature: Positive = 1.0,
    ) -> Tensor:
        flipped = self.pseudo_labels.index_select(0, indices) * unknowns(labels)
        report(flipped=flipped)
        sampled = (logits + outputs["spread"] * torch.randn_like(logits)) / temperature
        fit = bce(sampled, positives(labels) + flipped).mean()
        return fit + beta * outputs["divergence"].mean()
