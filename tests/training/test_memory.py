"""A finished cell leaves nothing in memory, and the estimates count what a cell holds."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

from plbench.launch import costs, devices
from plbench.method.objective import Objective, build_head
from plbench.training.learner import Learner
from plbench.training.optimizer import build_optimizer
from plbench.training.recompute import recompute_activations
from tests.helpers import PROBE, TINY, plan, small, tiny_grid


@pytest.mark.parametrize(
    ("methods", "seeds"),
    [(["an"], 3), pytest.param(["an", "apl", "role", "ssgrl", "mean-teacher"], 10, marks=pytest.mark.slow)],
    ids=["3 cells", "50 cells"],
)
def test_finished_cells_that_recomputed_leave_no_weights_behind(tmp_path, monkeypatch, methods, seeds):
    weights, alive, build = [], [], Learner.__init__

    def build_and_watch(learner, *arguments):
        build(learner, *arguments)
        assert learner.spec.recompute
        modules = (*learner.all_networks(), learner.objective)
        weights.append([weakref.ref(value) for module in modules for value in module.parameters()])
        alive.append(sum(any(value() is not None for value in of_cell) for of_cell in weights))

    overrides = {"epochs": 1, "shapes.train_images": 8, "shapes.test_images": 8}
    tiny_grid(tmp_path / "imports", methods, overrides=overrides)  # an import may keep the frames above it
    monkeypatch.setattr(Learner, "__init__", build_and_watch)
    monkeypatch.setattr(devices.Devices, "memory", lambda _: 10**9)
    gc.disable()  # a GPU's memory fills long before the collector looks for cycles
    try:
        results = tiny_grid(tmp_path, methods, seeds=range(seeds), overrides=overrides)
    finally:
        gc.enable()
    assert list(results["status"]) == ["done"] * len(methods) * seeds
    assert alive == [*range(1, len(methods) + 1)] * seeds


def test_recomputing_allows_two_backward_passes_and_a_copy_of_the_network():
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()) for _ in range(2)))
    original, inputs = copy.deepcopy(plain), torch.randn(5, 3)
    recompute_activations(original)
    recomputing = copy.deepcopy(original)
    for network in (plain, recomputing):
        outputs = network(inputs)
        outputs.square().sum().backward(retain_graph=True)
        outputs[0].sum().backward()
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(recomputing.parameters(), plain.parameters(), strict=True))


@pytest.mark.parametrize("method", ["en-scl", "role", "ll-cp", "apl"])
def test_the_estimate_holds_a_methods_state_for_all_images(method):
    overrides = {"shapes.train_images": 2500, "shapes.test_images": 8}
    plain, cell = plan(["an", method], overrides | small([method]), settings=["single-positive"])
    objective = Objective(cell.method, cell.options, cell.setup())
    optimizer = build_optimizer("adam", [{"params": list(objective.parameters())}])
    moments = [value for state in optimizer.state.values() for value in state.values()]
    gradients = list(objective.parameters())
    held = sum(value.nbytes for value in (*objective.state_dict().values(), *moments, *gradients))
    assert costs.weights_bytes(cell) - costs.weights_bytes(plain) == pytest.approx(held, rel=0.01)


def peak_allocated(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("method", ["ssgrl", pytest.param("ml-decoder+an", marks=pytest.mark.slow)])
def test_the_estimate_holds_a_heads_activations(method):
    overrides = {**TINY, "batch_size": 32, "image_size": 64, "precision": "float32"}
    (cell,) = plan([method], overrides, **PROBE)
    head, maps = build_head(cell.method, cell.options, cell.setup()), torch.randn(32, *cell.backbone.map_shape)
    measured = peak_allocated(lambda: head(maps).sum().backward()) - sum(value.nbytes for value in head.parameters())
    one, shared = (costs.peak_bytes([cell], torch.device("cpu"), ranks, False) for ranks in (1, 32))
    assert 0.9 * measured < one - shared < 1.6 * measured
