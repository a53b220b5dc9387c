"""The two baselines of the block-diagonal paper: ignore the unknown labels, or take them for negatives."""

import dataclasses

from torch import Tensor

from plbench import About, register_method
from plbench.methods.terms import bce, known_bce, positives

_COLE = About(url="https://arxiv.org/abs/2106.09708")
_ABOUT = About(
    url="https://doi.org/10.1145/3664647.3680793",
    verified="equations",
    departures=(
        "The paper gives one image's loss. It is summed over the batch, as in the code base that it builds on.",
    ),
)


@register_method("ai", title="AI", revision=1, about=_ABOUT)
def all_ignore(logits: Tensor, labels: Tensor) -> Tensor:
    """Unknown labels are ignored."""
    return known_bce(logits, labels)  # Eq. 4


@register_method(
    "an",
    title="AN",
    revision=1,
    about=dataclasses.replace(
        _ABOUT,
        cite=f"{_COLE.cite},{_ABOUT.cite}",
        citation=f'As "assume negative": {_COLE.citation} As "all negative": {_ABOUT.citation}',
    ),
)
def all_negative(logits: Tensor, labels: Tensor) -> Tensor:
    """Unknown labels count as negatives."""
    return bce(logits, positives(labels)).sum()  # Eq. 5
