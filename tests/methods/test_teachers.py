"""Mean teacher, CAP and spatial consistency, against the authors' code and worked examples."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import plbench
from plbench.method.objective import Objective, Setup
from plbench.method.registry import METHODS

CAP = json.loads((Path(__file__).parents[1] / "golden/cap.json").read_text())


def build(name, labels, **options):
    method = METHODS.get(name)
    return Objective(
        method, method.resolve_options("", options), Setup(np.asarray(labels).astype(np.int8), num_steps=100)
    )


@pytest.mark.parametrize("case", CAP["cases"])
def test_cap_gives_the_authors_pseudo_labels_loss_and_gradient(case):
    known, ema = torch.tensor(CAP["known"]).double(), torch.tensor(CAP["ema_logits"])
    labels = torch.cat([known, torch.zeros_like(ema)])
    cap, indices = build("cap", labels, **case["options"]), torch.arange(len(labels))

    def scan(weights):
        assert weights == "ema"
        return [(indices, labels, {"logits": torch.cat([9 * known, ema])})]

    cap.call_hook("before_epoch", 2, scan)
    assert not cap.loss.guesses.any()
    cap.call_hook("before_epoch", 3, scan)
    assert cap.loss.guesses[len(known) :].tolist() == case["pseudo_labels"]
    strong = torch.tensor(CAP["strong_logits"], dtype=torch.float64, requires_grad=True)
    loss = cap(torch.zeros_like(strong), labels, epoch=3, indices=indices, logits_strong=strong)
    assert loss.item() == pytest.approx(case["loss"], rel=1e-9)
    np.testing.assert_allclose(*torch.autograd.grad(loss, strong), case["gradient"], atol=1e-8)


def test_cap_warms_up_on_the_strong_view_alone_as_the_authors_do():
    """Their `train()` computes `logits_w` and `logits_s`, and its loss is `criterion(logits_s, targets).sum()`."""
    labels = torch.tensor([[1.0, -1.0, 0.0]])
    weak, strong = torch.ones(1, 3, requires_grad=True), torch.zeros(1, 3)
    loss = build("cap", labels)(weak, labels, epoch=0, indices=torch.arange(1), logits_strong=strong)
    assert loss.item() == pytest.approx(-math.log(0.5) - 0.45**4 * math.log(0.55)) and not loss.requires_grad


def test_cap_declines_positives_alone():
    with pytest.raises(plbench.Decline, match="no negative"):
        build("cap", [[1, 0], [0, 1]])


@pytest.mark.parametrize(("step", "ramp"), [(0, math.exp(-5)), (10, math.exp(-5 * 0.36)), (25, 1), (99, 1)])
def test_mean_teacher_by_hand(step, ramp):
    zeros, teacher = torch.zeros(1, 2), torch.tensor([[0.9, 0.2]]).logit()
    given = {"epoch": 0, "indices": torch.arange(1), "step": step, "logits_strong": zeros, "logits_ema": teacher}
    loss = build("mean-teacher", [[1, 0]])(zeros, torch.tensor([[1, 0]]), **given)
    assert loss.item() == pytest.approx(math.log(2) + 10 * ramp * (0.4**2 + 0.3**2) / 2)


def spatial_step(method, maps, labels, box=(0, 0, 1, 1), flipped=False):
    size, reported = len(labels), {}
    view = plbench.View(maps.mean(dim=(2, 3)), maps, torch.tensor([box] * size).float(), torch.tensor([flipped] * size))
    given = {"epoch": 0, "step": 0, "indices": torch.arange(size), "views": {"weak": view}, "report": reported.update}
    method(view.logits, torch.tensor(labels), **given)
    return reported


def test_a_heat_map_takes_a_flipped_crop_in_its_place_and_gives_it_back():
    method = build("en-scl", [[0]], expected_positives=1, momentum=0, heat_map_size=4)
    maps, crop = torch.tensor([[[[1.0, 0.2], [0.4, 0.6]]]]).logit(1e-9), {"box": (0.5, 0, 1, 0.5), "flipped": True}
    assert spatial_step(method, maps, [[0]], **crop)["consistency"].item() == pytest.approx(0.55)
    assert method.loss.heat_maps[0, 0].tolist() == [[0, 0, 51, 255], [0, 0, 153, 102], [0] * 4, [0] * 4]
    assert spatial_step(method, maps, [[0]], **crop)["consistency"].item() == pytest.approx(0, abs=1e-6)


def test_each_class_expects_its_share_of_the_positives():
    labels = [[1, 0], [1, 0], [0, 1], [0, 0], [0, 0], [0, -1]]
    method = build("en-scl", labels, expected_positives=1)  # six in all: four of the first class, and two
    maps = torch.tensor([[0, -3], [0, 2], [-2, 0], [3, 1], [1, -1], [-1, 9.0]])[..., None, None]
    assert not spatial_step(method, maps, labels)["ignored"].any()
    method.call_hook("after_epoch", 0, None)
    assert spatial_step(method, maps, labels)["ignored"].nonzero().tolist() == [[1, 1], [3, 0], [4, 0]]
