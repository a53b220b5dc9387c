"""False negatives shrink the peaks of a class's map more than they move them, so BoostLU scales its positive part up.

The boost follows the classifier's bias, and applies in testing too.
"""

import torch
from torch import Tensor

from plbench import About, Positive, register_method
from plbench.methods.large_loss import PERMANENT_DELTAS, SEARCH, CorrectPermanently


def boosted_mean(maps: Tensor, *, alpha: Positive = 5.0) -> Tensor:
    """Class maps [B, C, H, W] to logits: their mean, with the positive values times alpha."""
    return torch.add(maps, maps.relu(), alpha=alpha - 1).mean(dim=(2, 3))


@register_method(
    "boostlu",
    title="BoostLU",
    revision=1,
    reduction="mean",
    pooling=boosted_mean,
    composable=True,
    dataset_defaults=PERMANENT_DELTAS,
    search={"alpha": (1.0, 10.0), **SEARCH},
    about=About(
        url="https://arxiv.org/abs/2304.01804",
        defaults="The authors' `alpha`. Alone it takes `ll-cp` with its defaults, as in Shen et al. (2024).",
        verified="authors' code",
    ),
)
class BoostLU(CorrectPermanently):
    """A pooling rule that amplifies the positive part of each class map. Alone, it trains with LL-Cp."""
