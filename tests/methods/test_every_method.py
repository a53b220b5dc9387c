import functools
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import plbench
from plbench.conformance import CHECKS, Subject, check_method
from plbench.method.objective import Objective, Setup
from plbench.method.registry import METHODS
from plbench.methods.terms import largest_unknowns
from plbench.training.diagnosis import train_alone
from plbench.training.reports import Reports
from tests.helpers import (
    assert_same_scores,
    built_in_methods,
    each_method,
    method_groups,
    scores,
    small,
    tiny_grid,
    write_plugin,
)


def gradient(name, logits, labels, epoch, **options):
    method = METHODS.get(name)
    objective = Objective(method, method.resolve_options("", options), Setup(labels.numpy()))
    logits = logits.clone().requires_grad_()
    objective(logits, labels, epoch=epoch, indices=torch.arange(len(labels))).backward()
    return logits.grad


@pytest.mark.parametrize("name", each_method())
def test_conformance(name):
    assert dict(check_method(METHODS.get(name))) == dict.fromkeys(CHECKS)


@pytest.mark.parametrize(
    ("check", "body", "advice"),
    [
        ("is finite in half precision", "return -(1 - logits.sigmoid()).log().sum()", "not finite"),
        ("survives empty batches", "return logits[labels != 0].mean()", "no known label"),
        ("leaves its inputs alone", "labels[labels == 0] = -1\n    return (logits * labels).sum()", "labels in place"),
        ("restores its state", "CALLS.append(1)\n    return len(CALLS) * logits.sum()", "buffers"),
        ("learns on the built-in data", "return F.softplus(logits * labels).sum()", "chance"),
    ],
)
def test_check_catches_each_fault(tmp_path, command, monkeypatch, check, body, advice):
    monkeypatch.setattr("plbench.conformance.CHECKS", {check: CHECKS[check]})
    plugin = write_plugin(
        tmp_path, f"CALLS = []\n@plbench.register_method('bad')\ndef bad(logits, labels):\n    {body}"
    )
    status, output, _ = command("check", "bad", "--plugin", plugin)
    assert status == 1
    assert output.startswith(f"FAIL  bad {check}") and advice in output


@pytest.mark.parametrize(
    ("name", "options"),
    [("splc", {}), *((name, {"delta_rel_percent": 100}) for name in ("ll-r", "ll-ct", "ll-cp"))],
)
def test_a_known_negative_with_a_large_loss_is_never_rejected_or_flipped(name, options):
    labels = torch.tensor([[-1, 0, 1], [0, -1, 0]], dtype=torch.int8)
    pushed_down = gradient(name, torch.full((2, 3), 9.0), labels, epoch=5, **options) > 0.01
    assert pushed_down.tolist() == (labels == -1).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_largest_unknowns_agrees_with_a_stable_sort(seed):
    rng = np.random.default_rng(seed)
    logits, unknown = rng.integers(-3, 4, (5, 7)).astype(np.float32), rng.random((5, 7)) < rng.random()
    k = int(rng.integers(0, 40))
    expected = np.zeros(35)
    expected[[place for place in np.argsort(-logits.ravel(), kind="stable") if unknown.flat[place]][:k]] = 1
    mask = largest_unknowns(torch.tensor(logits), torch.tensor(unknown).float(), k)
    assert mask.flatten().tolist() == expected.tolist()


def test_defaults_follow_the_papers_for_each_dataset():
    def defaults(name, *keys):
        return [
            tuple(METHODS.get(name).resolve_options(family, {})[key] for key in keys)
            for family in ("voc", "coco", "nuswide")
        ]

    assert defaults("apl", "tau_bottom", "tau_top") == [(0.65, 0.85), (0.25, 0.9), (0.6, 0.9)]
    assert defaults("selective", "prior_threshold", "top_k") == [(0.6, 100), (0.6, 50), (0.3, 20)]
    assert defaults("ll-r", "delta_rel_percent") == [(0.2,), (0.3,), (0.1,)]
    assert defaults("ll-cp", "delta_rel_percent") == [(0.3,), (0.5,), (0.3,)]
    assert defaults("hpl", "tau") == [(0.75,), (0.575,), (0.75,)]
    assert defaults("splc", "tau") == [(0.65,)] * 3


@pytest.mark.parametrize(("classes", "dropped"), [(80, 5), (24, 2), (3, 1)])
def test_selective_scales_its_top_k_with_the_classes(classes, dropped):
    logits = torch.linspace(-1, 1, classes)[None]
    assert (gradient("selective", logits, torch.zeros(1, classes, dtype=torch.int8), 0) == 0).sum() == dropped


@pytest.mark.parametrize("methods", method_groups())
def test_with_every_label_known_all_methods_run_and_ai_equals_an(tmp_path, methods):
    results = tiny_grid(tmp_path, [*methods, "ai", "an"], "partial", small(methods), proportions=[1.0])
    assert set(results["status"]) == {"done"} and set(results["known_share"]) == {1.0}
    ai, an = (
        next(arrays for cell, arrays in scores(tmp_path).items() if cell.startswith(f"{name}-on"))
        for name in ("ai", "an")
    )
    assert all(np.array_equal(ai[name], an[name]) for name in ai)


def test_a_plugin_that_changes_its_inputs_cannot_reach_its_neighbours(tmp_path):
    @plbench.register_method("a-vandal")
    def vandal(logits, labels, indices):
        labels.fill_(1)
        indices.zero_()
        return logits.mul_(2).sigmoid().sum()

    tiny_grid(tmp_path / "alone", ["ll-cp"])
    assert set(tiny_grid(tmp_path / "together", ["a-vandal", "ll-cp"])["status"]) == {"done"}
    assert_same_scores(tmp_path / "alone", tmp_path / "together")


# TagCLIP has no loss to train, and its crops depend on its scores.
@pytest.mark.parametrize("name", [name for name in built_in_methods() if name != "tagclip"])
def test_no_loss_reads_a_value_back_from_the_device(name):
    """Meta tensors hold no values, so `.item()`, boolean indexing and `if tensor` all raise."""
    learner, calls = Subject(METHODS.get(name), {}).learner(), {}

    def keep(module, *given):
        calls[module] = given

    for module in (learner.network, learner.objective):
        module.register_forward_pre_hook(keep, with_kwargs=True)
    if learner.spec.method.trains:
        next(train_alone(learner, [10]))
    else:
        learner.predict("raw", next(learner.stream.scoring_batches("train", [learner.need])))
    assert learner.failure is None and learner.network in calls

    def on_meta(tree):
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.detach().to("meta").requires_grad_(tensor.requires_grad), tree
        )

    # The default device stays the CPU, so that a new tensor that names no device raises too.
    network, objective = learner.network.to("meta"), learner.objective.to("meta")
    (inputs,), _ = on_meta(calls[network])
    with mock.patch("torch.autocast", lambda *_, **__: nullcontext()):  # it knows no meta device
        outputs = network(inputs.requires_grad_())
    if objective in calls:
        (logits, labels), offered = on_meta(calls[objective])
        objective.arguments = on_meta(objective.arguments)
        offered["report"] = functools.partial(Reports(labels.shape, 1, labels.device).add, 0, 0)
        labels = objective.mix(labels)[1] if learner.spec.method.mixing else labels
        objective(logits, labels, **offered).backward()
    sum(value.sum() for value in outputs.values() if value.requires_grad).backward()
    assert inputs.grad.shape == inputs.shape
