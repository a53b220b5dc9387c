"""A recording gives what the call would, or else says that it cannot."""

import pytest
import torch

from plbench.training.replay import Recording


def recorded(function, *inputs):
    with Recording(inputs, []) as recording:
        outputs = function(*inputs)
    recording.end(outputs)
    return recording


def test_a_replay_gives_the_gradient_and_changes_the_state_as_the_call_does():
    def step(logits, state):
        leaf = logits.detach().requires_grad_()
        loss = (torch.cat([leaf.sigmoid(), leaf.topk(2).values], dim=1).square().sum(dim=1) * state).sum()
        (gradient,) = torch.autograd.grad(loss, leaf)
        state[torch.arange(2)] += gradient[:2, 0]
        return [loss.detach(), gradient]

    first, *later = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0))
    recording, states = recorded(step, first, torch.ones(3)), [torch.ones(3), torch.ones(3)]
    assert recording.is_complete
    for logits in later:
        torch.testing.assert_close(recording.replay([logits, states[0]]), step(logits, states[1]), rtol=0, atol=0)
    assert torch.equal(*states) and states[0][0] != 1


@pytest.mark.parametrize(
    "function",
    [
        lambda values: values * values.sum().item(),
        lambda values: values if values.sum() > 0 else -values,
        lambda values: values / len(values[values > 0]),
        lambda values: values / len(values.nonzero()),
        lambda values: torch.from_numpy(values.numpy() + 1),
        lambda values: torch.tensor(values.tolist()),
    ],
)
def test_a_call_that_reads_its_tensors_is_not_recorded(function):
    assert not recorded(lambda values: [function(values)], torch.ones(3)).is_complete
