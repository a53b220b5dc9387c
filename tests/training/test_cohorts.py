"""Sharing work changes no result."""

import random

import numpy as np
import pytest
import torch

import plbench
from plbench.launch.devices import read_devices
from plbench.launch.jobs import balance, make_jobs
from plbench.launch.local import run_locally
from plbench.models.stages import Before
from plbench.results.reading import read_results
from plbench.training import cohort as cohort_module, pixels
from plbench.training.stack import Stack
from tests.helpers import (
    PROBE,
    TINY,
    assert_same_scores,
    checkpoints,
    linear_methods,
    method_groups,
    plan,
    small,
    tiny_grid,
)

STRESS = {"dropout": 0.3, "clip_norm": 0.5}
VARIANTS = [{"lr": 0.02}, {"lr": 0.003, "epochs": 2, "ema_decay": 0.5, "clip_norm": None}]
RECIPES = {
    "whole network": ({}, {}),
    "frozen stem": ({}, {"freeze": "stem", "optimizer": "sgd"}),
    "stacked": (PROBE, {"image_size": 32}),
    "stacked, sgd": (PROBE, {"image_size": 32, "optimizer": "sgd"}),
}


def mixed_cells(methods, arguments, overrides):
    if arguments:  # with two masks, so that like losses are stacked too
        arguments = {**arguments, "settings": ["partial"], "proportions": [0.2, 0.7]}
    return [
        cell
        for variant in VARIANTS
        for cell in plan(methods, {**TINY, **STRESS, **small(methods), **overrides, **variant}, **arguments)
    ]


def run(groups, out):
    jobs = [job for cells in groups for job in make_jobs(cells, out, True, memory=2**40)]
    run_locally(jobs, read_devices("cpu", 1))
    return len(jobs)


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=() if name == "stacked" else pytest.mark.slow) for name in RECIPES]
)
@pytest.mark.parametrize("methods", method_groups())
def test_every_method_scores_the_same_alone_and_in_a_cohort(tmp_path, recipe, methods):
    cells = mixed_cells([*methods, "an"], *RECIPES[recipe])
    # A head that takes pixels gets other batches.
    assert run([cells], tmp_path / "together") == len({cell.method.pixels for cell in cells})
    assert run([[cell] for cell in cells], tmp_path / "alone") == len(cells)
    assert len(plbench.load_results(tmp_path / "alone").query("status == 'done'")) == len(cells)
    assert_same_scores(tmp_path / "alone", tmp_path / "together", atol=1e-5)


@pytest.mark.parametrize("recipe", ["stacked", "stacked, sgd"])
@pytest.mark.slow
def test_a_stack_does_what_autograd_and_separate_optimisers_do(tmp_path, monkeypatch, recipe):
    cells = mixed_cells(linear_methods(), *RECIPES[recipe])
    run([cells], tmp_path / "stacked")
    monkeypatch.setattr(cohort_module, "build_stacks", lambda learners, positions: learners)
    run([cells], tmp_path / "plain")
    assert_same_scores(tmp_path / "stacked", tmp_path / "plain", atol=1e-4)


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
def test_a_diverging_or_raising_cell_does_not_disturb_its_neighbours(tmp_path, arguments):
    @plbench.register_method("diverges")
    def diverges(logits, labels, epoch):
        return logits.sum() * (torch.nan if epoch else 1)

    @plbench.register_method("raises")
    def raises(logits, labels, epoch):
        return logits.sum() * (1 // (1 - epoch))

    overrides = {"clip_norm": 1.0}
    results = tiny_grid(tmp_path / "mixed", ["an", "diverges", "raises", "apl"], overrides=overrides, **arguments)
    assert list(results["status"]) == ["done", "done", "failed", "failed"]
    assert results["reason"][2].startswith("the loss is nan at step") and results["reason"][3].startswith(
        "ZeroDivisionError"
    )
    assert results["mAP"][2:].isna().all()
    tiny_grid(tmp_path / "clean", ["an", "apl"], overrides=overrides, **arguments)
    assert_same_scores(tmp_path / "clean", tmp_path / "mixed", atol=1e-6)


def test_plugins_are_stacked_with_the_built_in_methods(tmp_path, monkeypatch):
    @plbench.register_method("awkward")
    def awkward(logits, labels):
        known = labels.view(-1) != 0
        return torch.nn.functional.softplus(-logits.view(-1)[known] * labels.view(-1)[known]).sum() / known.sum().item()

    sizes, step = set(), Stack.train_step
    monkeypatch.setattr(Stack, "train_step", lambda self, batch: (sizes.add(len(self.learners)), step(self, batch)))
    assert set(tiny_grid(tmp_path, ["awkward", "apl", "ll"], **PROBE)["status"]) == {"done"}
    assert sizes == {5}


def test_a_cohort_decodes_and_runs_its_frozen_stages_once(tmp_path, monkeypatch):
    calls = []
    for owner, name in ((pixels, "load_checked"), (Before, "forward")):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given, name=name, original=original: (calls.append(name), original(*given))[1]
        )
    counts = []
    for methods in (["an"], ["ai"], ["apl", "asl", "splc", "ll"]):
        calls.clear()
        tiny_grid(tmp_path, methods, overrides={"freeze": "stage1"})
        counts.append((calls.count("load_checked"), calls.count("forward")))
    assert counts[2][0] == counts[0][0] == 3 * 43 + 2 * 21
    assert counts[2][1] <= counts[0][1]


def test_the_average_follows_the_papers_rule(tmp_path):
    """One step an epoch at a constant rate, so that a shorter run is the start of a longer one."""
    overrides = {"batch_size": 64, "schedule": "constant", "ema_decay": 0.75}
    states = []
    for epochs in (1, 2):
        tiny_grid(tmp_path / str(epochs), "an", overrides={**overrides, "epochs": epochs}, keep_checkpoints=True)
        states += checkpoints(tmp_path / str(epochs)).values()
    for name, value in states[1]["ema"].items():
        if value.is_floating_point():  # BatchNorm statistics too
            torch.testing.assert_close(value, 0.75 * states[0]["ema"][name] + 0.25 * states[1]["weights"][name])


def test_jobs_are_split_to_fit_in_memory_and_to_fill_idle_devices(tmp_path):
    cells = plan(["ai", "selective", "an", "apl"], {}, settings=["bdl", "partial"])
    (whole,) = make_jobs(cells, tmp_path, False, memory=2**40)
    small = make_jobs(cells, tmp_path, False, memory=4 * 2**20)
    assert 4 <= len(small) <= 12 and sorted(cell.id for job in small for cell in job.cells) == sorted(
        cell.id for cell in cells
    )
    assert balance([whole], 1) == [whole]
    dealt = balance([whole], 4)
    assert len(dealt) == 4 and [job.work for job in dealt] == sorted((job.work for job in dealt), reverse=True)
    assert np.ptp([job.work for job in dealt]) < 0.1 * dealt[0].work
    for job in dealt:
        assert {cell.stages[0].id for cell in job.cells} <= {cell.id for cell in job.cells}
    two_seeds = [cell for seed in (0, 1) for cell in plan(["an", "apl"], {}, seeds=[seed])]
    assert len(balance(make_jobs(two_seeds, tmp_path, False, memory=2**40), 2)) == 2


def test_only_the_classes_biases_take_their_own_rate(tmp_path):
    """Adam's first step moves each value by its rate. `an` trains in a stack, and `imcl` has a head."""
    one_step = {"epochs": 1, "batch_size": 4096, "schedule": "constant", "lr": 1e-3, "validation": 0, "weight_decay": 0}
    arguments = {"sweep": {"bias_lr_scale": [1, 100]}, "keep_checkpoints": True, **PROBE}
    tiny_grid(tmp_path, ["an", "imcl"], "full", overrides=one_step, **arguments)
    saved, records = checkpoints(tmp_path), read_results([tmp_path])
    assert len(records) == 4
    for record in records:
        weights = saved[record.folder.name]["weights"]
        prefix = "classifier" if record.method.name == "an" else "head.classifier"
        rate = 1e-3 * record.recipe.values["bias_lr_scale"]
        assert (weights[f"{prefix}.bias"] + 2).abs().max().item() == pytest.approx(rate, rel=0.01)
        assert weights[f"{prefix}.weight"].abs().max() < 0.01


def test_plugins_that_draw_from_numpy_or_python_repeat_and_leave_the_callers_state_alone(tmp_path):
    @plbench.register_augmentation("dimmed")
    def dimmed(image):
        return image // np.random.randint(1, 4) // random.randint(1, 2)

    @plbench.register_method("noisy", version=1)
    def noisy(logits, labels):
        return torch.nn.functional.softplus(-logits * labels + np.random.rand() + random.random()).sum()

    for seed, methods in enumerate((["noisy"], ["an", "noisy"])):
        np.random.seed(seed)
        random.seed(seed)
        tiny_grid(tmp_path / str(seed), methods, overrides={"augmentation": "dimmed", "epochs": 1})
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert_same_scores(tmp_path / "0", tmp_path / "1")


def test_a_grid_leaves_the_callers_process_as_it_was(tmp_path, monkeypatch):
    tuned = []
    monkeypatch.setattr("ctypes.CDLL.mallopt", lambda *arguments: tuned.append(arguments), raising=False)
    before = torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.get_rng_state().tolist()
    tiny_grid(tmp_path, "an", overrides={"epochs": 1})
    assert (torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.get_rng_state().tolist()) == before
    assert not tuned and torch.tensor(1e-39).mul(2).item() > 0  # a denormal number
