"""A method that owns its training step keeps the batches, resuming, DDP and export."""

import json

import pytest
import torch

import plbench
from plbench.conformance import check_method
from plbench.method.registry import METHODS
from plbench.plugins.registry import load_plugins
from plbench.training import cohort
from tests.helpers import PROBE, assert_same_scores, checkpoints, scores, tiny_grid, write_plugin
from tests.pages import block

CO_TEACHING = block("docs/plugins.md", "# co_teaching.py")
OWN = """
@plbench.register_method("own-an")
class OwnAn(torch.nn.Module):
    def training_step(self, inputs, labels, *, network, optimizer):
        loss = F.binary_cross_entropy_with_logits(network(inputs)["logits"], labels.clamp(min=0), reduction="sum")
        optimizer.step(loss)
        return loss

@plbench.register_method("adversarial")
class Adversarial(torch.nn.Module):
    def __init__(self, num_features, new_optimizer):
        super().__init__()
        self.critic = torch.nn.Linear(num_features, 1)
        self.critic_optimizer = new_optimizer(self.critic, lr=0.005)

    def training_step(self, inputs, labels, *, network, network_ema, optimizer):
        (slope,) = torch.autograd.grad(network(inputs.requires_grad_())["logits"].square().mean(), inputs)
        outputs = network(inputs.detach() + 30 * slope + 0.01 * torch.rand_like(inputs))
        self.critic_optimizer.step((self.critic(outputs["features"].detach()) - 1).square().mean())
        loss = F.softplus(-outputs["logits"] * labels).mean() + self.critic(outputs["features"]).square().mean()
        optimizer.step(loss + (outputs["logits"] - network_ema(inputs)["logits"].detach()).square().mean())
        return loss
"""


@pytest.fixture
def plugins(tmp_path):
    return [write_plugin(tmp_path, CO_TEACHING, "co_teaching.py"), write_plugin(tmp_path, OWN)]


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "features"])
def test_a_step_that_does_what_the_runner_does_gives_the_runners_scores(tmp_path, plugins, arguments):
    tiny_grid(tmp_path, "an,own-an", overrides={"clip_norm": 9.0, "dropout": 0.2}, plugins=plugins, **arguments)
    stepped, plain = scores(tmp_path).values()
    torch.testing.assert_close(stepped, plain, atol=2e-4, rtol=0)


def test_co_teaching_trains_two_networks_and_resumes_exactly_within_an_epoch(tmp_path, plugins, monkeypatch):
    arguments = {"methods": "co-teaching,adversarial", "plugins": plugins, "keep_checkpoints": True}
    tiny_grid(tmp_path / "whole", **arguments)
    state = next(state for name, state in checkpoints(tmp_path / "whole").items() if name.startswith("co-"))
    peer = {name.removeprefix("loss.peer.network."): value for name, value in state["method"].items()}
    assert peer.keys() == state["weights"].keys() and state["own_optimizers"]["0"]["state"][0]["step"] == 9
    assert not any(torch.equal(peer[name], value) for name, value in state["weights"].items() if value.ndim > 1)

    def save_and_stop(self, learners, least_seconds):
        if (self.epoch, self._step) == (1, 2):
            self._saved_at = -1e9
            save(self, learners, 0)
            raise KeyboardInterrupt

    save = cohort.Cohort._save_if_due
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cohort.Cohort, "_save_if_due", save_and_stop)
        tiny_grid(tmp_path / "stopped", **arguments)
    assert {state["schedule"]["step"] for state in checkpoints(tmp_path / "stopped").values()} == {5}
    tiny_grid(tmp_path / "stopped", **arguments)
    assert_same_scores(tmp_path / "whole", tmp_path / "stopped")
    whole, resumed = (next((tmp_path / out).glob("cells/co-*/record.json")) for out in ("whole", "stopped"))
    assert json.loads(whole.read_text())["epochs"] == json.loads(resumed.read_text())["epochs"]


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(tmp_path, plugins):
    overrides = {"optimizer": "sgd", "lr": 0.03, "clip_norm": 2.0, "backbone": "test_convnext"}
    arguments = {"methods": "co-teaching,adversarial", "plugins": plugins, "overrides": overrides, "weights": "none"}
    assert set(tiny_grid(tmp_path / "one", **arguments)["status"]) == {"done"}
    assert set(tiny_grid(tmp_path / "two", devices="cpu,cpu", devices_per_cell=2, **arguments)["status"]) == {"done"}
    assert_same_scores(tmp_path / "one", tmp_path / "two", atol=2e-5)


@pytest.mark.slow
def test_co_teaching_passes_the_checks_and_exports(tmp_path, plugins, command):
    load_plugins(plugins)
    assert not any(problem for _, problem in check_method(METHODS.get("co-teaching")))
    tiny_grid(tmp_path / "runs", "co-teaching", overrides={"validation": 0.3}, plugins=plugins)
    status, _, errors = command("export", tmp_path / "runs", "--out", tmp_path / "model")
    assert status == 0, errors
    assert json.loads((tmp_path / "model/model.json").read_text())["provenance"]["checks"]["from_record"] < 1e-3


def test_an_optimiser_that_could_not_resume_is_refused(tmp_path):
    @plbench.register_method("lossy")
    class Lossy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)

        def training_step(self, inputs, labels): ...

    with pytest.raises(plbench.InputError, match="new_optimizer"):
        tiny_grid(tmp_path, "lossy")
