"""A quick sort for losses, as an operator so that `torch.vmap` can batch it.

It is not in methods/, whose files may be copied out: a second operator of one name would destroy the first.
"""

import numpy as np
import torch
from torch import Tensor


@torch.library.custom_op("plbench::sorted_values", mutates_args=())
def _sort(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


_sort.register_fake(torch.empty_like)
_sort.register_vmap(lambda info, dims, values: (_sort(values.movedim(dims[0], 0)), 0))


def sorted_values(values: Tensor) -> Tensor:
    """A vector in rising order, with no gradient. On a CPU, it is four times as fast as `topk` on a batch's logits."""
    return _sort(values)
