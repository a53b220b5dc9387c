"""Two processes that synchronise BatchNorm give what torch's own layer gives on their whole batch."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from plbench.training.batch_norm import synchronise
from tests.helpers import PROJECT, needs_gpus, run_process


def cases():
    from timm.layers import BatchNormAct2d

    yield nn.BatchNorm2d(5), (7, 5, 3, 4), torch.float32
    yield nn.BatchNorm2d(5), (7, 5, 3, 4), torch.bfloat16
    yield BatchNormAct2d(5), (7, 5, 3, 4), torch.float32
    yield nn.BatchNorm1d(5, affine=False, momentum=None), (7, 5), torch.float32
    yield nn.BatchNorm1d(5, track_running_stats=False), (7, 5, 2), torch.float32


def compare(rank, device, rendezvous):
    dist.init_process_group("gloo", rendezvous, world_size=2, rank=rank)
    torch.manual_seed(0)
    share = slice(4, None) if rank else slice(4)
    for layer, shape, precision in cases():
        for parameter in layer.parameters():
            nn.init.normal_(parameter)
        whole = copy.deepcopy(layer).to(device)
        synchronise(layer.to(device))
        tolerance = {"rtol": 0, "atol": 1e-4 if precision == torch.float32 else 0.06, "check_dtype": False}
        for is_training in (True, True, not layer.track_running_stats):
            inputs, gradient = (3 + torch.randn(shape)).to(device, precision), torch.randn(shape).to(device, precision)
            inputs = inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs
            all_inputs, own_inputs = inputs.float().clone().requires_grad_(), inputs[share].clone().requires_grad_()
            expected, actual = whole.train(is_training)(all_inputs), layer.train(is_training)(own_inputs)
            expected.backward(gradient.float())
            actual.backward(gradient[share])
            assert actual.dtype == precision
            torch.testing.assert_close(actual, expected[share], **tolerance)
            torch.testing.assert_close(own_inputs.grad, all_inputs.grad[share], **tolerance)
        torch.testing.assert_close(layer.state_dict(), whole.state_dict(), rtol=0, atol=1e-5)
        for ours, theirs in zip(layer.parameters(), whole.parameters(), strict=True):
            dist.all_reduce(ours.grad)
            torch.testing.assert_close(ours.grad, theirs.grad, **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpus(1))])
def test_outputs_gradients_and_statistics_are_those_of_the_whole_batch(tmp_path, monkeypatch, device):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = run_process(sys.executable, "-m", __name__, device, f"file://{tmp_path}/rendezvous", cwd=PROJECT)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    torch.multiprocessing.start_processes(compare, tuple(sys.argv[1:]), nprocs=2, start_method="fork")
