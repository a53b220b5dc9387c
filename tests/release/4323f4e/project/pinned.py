"""A user's plugin file. Its method has a `version`, so its cells keep their ids under any Python."""

import torch.nn.functional as F

import plbench


@plbench.register_method("signed", search={"sign": [1, -1, -2, -3, 2]}, version="1")
def signed(logits, labels, *, sign: int = 1):
    """With a negative sign it learns the opposite of the labels, so a search prunes that trial."""
    return (sign * F.softplus(-logits * labels) * labels.abs()).sum()
