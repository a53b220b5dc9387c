"""Optimisers and schedules, against torch's own."""

import pytest
import torch

from plbench.recipes import build_recipe
from plbench.training import cohort
from plbench.training.optimizer import apply_schedule, build_optimizer, parameter_groups, schedule_at
from tests.helpers import PROBE, assert_same_scores, tiny_grid


@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_adam_under_a_cosine_schedule_is_torchs(name, kind):
    values = {"optimizer": name, "schedule": "cosine", "lr": 0.05, "weight_decay": 0.3, "epochs": 4}
    recipe, generator = build_recipe("demo", changes=values), torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((3, 5), (3,))]
    actual, expected = ([value.clone().requires_grad_() for value in start] for _ in range(2))
    optimizer = build_optimizer(name, parameter_groups(recipe, [(value, 1.0) for value in actual]))
    reference = kind([{"params": expected[:1]}, {"params": expected[1:], "weight_decay": 0}], lr=0.05, weight_decay=0.3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(reference, T_max=4 * 7)
    for step in range(4 * 7):
        for parameter, other in zip(actual, expected, strict=True):
            parameter.grad = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
            other.grad = parameter.grad.clone()
        apply_schedule(optimizer.param_groups, *schedule_at(recipe, step, 7))
        optimizer.step()
        reference.step()
        scheduler.step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


def test_a_stack_under_adam_does_what_separate_optimisers_do(tmp_path, monkeypatch):
    overrides = {"optimizer": "adam", "schedule": "cosine", "lr": 0.02}
    arguments = {"overrides": overrides, "sweep": {"weight_decay": [0, 0.5]}, **PROBE}
    results = tiny_grid(tmp_path / "stacked", ["an", "role"], **arguments)
    assert list(results["status"]) == ["done"] * 4
    monkeypatch.setattr(cohort, "build_stacks", lambda learners, positions: learners)
    tiny_grid(tmp_path / "plain", ["an", "role"], **arguments)
    assert_same_scores(tmp_path / "stacked", tmp_path / "plain", atol=1e-4)


@pytest.mark.parametrize(("name", "decayed"), [("bdl-paper", [True, False]), ("sst-paper", [True, True])])
def test_the_papers_recipes_decay_what_their_programs_do(name, decayed):
    """With no other gradient, Adam's L2 term moves a value by the learning rate, where AdamW's decay would not."""
    recipe, values = build_recipe(name), [torch.ones(shape, requires_grad=True) for shape in ((2, 2), (2,))]
    optimizer = build_optimizer(recipe.optimizer, parameter_groups(recipe, [(value, 1.0) for value in values]))
    for value in values:
        value.grad = torch.zeros_like(value)
    apply_schedule(optimizer.param_groups, 1.0, 0.9)
    optimizer.step()
    moved = [1 - value.max().item() for value in values]
    assert moved == pytest.approx([recipe.lr * share for share in decayed], rel=0.01)
