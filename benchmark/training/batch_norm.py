"""BatchNorm over the batches of all ranks. Unlike torch's SyncBatchNorm, it never waits for the device."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def synchronise(network: nn.Module) -> None:
    """In place. The layers keep their weights, their statistics and their names."""
    for module in network.modules():
        if isinstance(module, _BatchNorm):
            module.__class__ = _SynchronisedBatchNorm


class _SynchronisedBatchNorm(_BatchNorm):
    def _check_input_dim(self, inputs: Tensor) -> None:
        """It stands for the layers of every dimension."""

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._over_all_ranks(inputs) if self.training else super().forward(inputs)
        for layer in self.children():  # timm's layers hold their dropout and activation
            outputs = layer(outputs)
        return outputs

    def _over_all_ranks(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            mean, variance, count = _statistics(inputs)
            if self.track_running_stats:
                layer: Any = self
                layer.num_batches_tracked.add_(1)
                momentum = 1 / layer.num_batches_tracked if self.momentum is None else self.momentum
                layer.running_mean.lerp_(mean, momentum)
                layer.running_var.lerp_(variance * count / (count - 1), momentum)
        weight = torch.ones_like(mean) if self.weight is None else self.weight
        return _Normalise.apply(inputs, weight, self.bias, mean, variance, count, self.eps)


def _statistics(inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of each channel over all ranks, in float32: the mean, the biased variance and the number of values."""
    own = inputs.new_zeros((3, inputs.shape[1]), dtype=torch.float32)
    # The running statistics that it is given only set the precision of its results.
    own[0], own[1] = torch.batch_norm_update_stats(inputs, own[0], own[1], 0.0)
    own[2].fill_(inputs.numel() // inputs.shape[1])
    by_rank = own.new_empty((dist.get_world_size(), *own.shape))
    dist.all_gather(list(by_rank), own)
    means, variances, counts = by_rank.unbind(1)
    count = counts.sum(dim=0)
    mean = (counts * means).sum(dim=0) / count
    return mean, (counts * (variances + (means - mean).square())).sum(dim=0) / count, count


class _Normalise(torch.autograd.Function):
    """Its backward pass also follows the way from the inputs through the statistics."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Any,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        context.save_for_backward(inputs, weight, mean, variance, count)
        context.eps, context.has_bias = eps, bias is not None
        return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight, mean, variance, count), eps = context.saved_tensors, context.eps
        inverse_deviation = (variance + eps).rsqrt()
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, inputs, weight, None, None, mean, inverse_deviation, True, eps, [False, True, True]
        )
        sums = torch.stack([of_weight, of_bias])  # DDP averages the parameters' own gradients later
        dist.all_reduce(sums)
        # With y the normalised inputs and g the gradient: scale · (g − mean(g) − y · mean(g · y)).
        scale = weight * inverse_deviation
        slope, offset = sums * (-scale / count)
        of_inputs = F.batch_norm(inputs, mean, variance, slope, offset, eps=eps)
        of_inputs.addcmul_(gradient, scale.view(-1, *[1] * (inputs.ndim - 2)))
        return of_inputs, of_weight, of_bias if context.has_bias else None, None, None, None, None
