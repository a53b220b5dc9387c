"""Methods that have no golden case, against other libraries and worked examples."""

import math

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from torchvision.ops import sigmoid_focal_loss

import plbench
from plbench.method.objective import Objective, Setup
from plbench.method.registry import METHODS
from plbench.results.reading import read_results
from scripts.docs import method_sheets
from tests.boards import pretend, stand_ins
from tests.helpers import PROBE, PROJECT, built_in_methods, checkpoints, tiny_grid


def build(name, labels, **options):
    method = METHODS.get(name)
    return Objective(method, method.resolve_options("", options), Setup(labels, num_epochs=20))


@pytest.mark.parametrize("gamma", [0, 1.5, 2])
def test_focal_loss_is_torchvisions_when_attached(gamma):
    rng = np.random.default_rng(0)
    labels, logits = (
        rng.integers(-1, 2, (6, 9), dtype=np.int8),
        torch.tensor(rng.normal(0, 3, (6, 9)), requires_grad=True),
    )
    expected = sigmoid_focal_loss(logits, torch.tensor(labels == 1).double(), alpha=-1, gamma=gamma, reduction="sum")
    for detach in (True, False):
        loss = build("focal", labels, gamma=gamma, detach_focal=detach)
        actual = loss(logits, torch.tensor(labels), epoch=0, indices=torch.arange(6))
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


def test_the_curriculum_relabels_twice_from_the_original_labels():
    labels = np.array([[1, 0, 0, 0], [-1, 0, 0, 1]], np.int8)
    plcl, indices = build("plcl", labels), torch.arange(2)
    scored = {10: [[-9, 2.0, -2.0, -2.1], [9, 1.9, 0, -9]], 15: [[0, 0, 0, 0], [0, 0, 5.0, 0]]}
    losses = []
    for epoch in range(20):
        plcl.call_hook(
            "before_epoch", epoch, lambda epoch=epoch: [(indices, None, {"logits": torch.tensor(scored[epoch])})]
        )
        logits = torch.zeros(2, 4, requires_grad=True)
        losses.append(plcl(logits, torch.tensor(labels), epoch=epoch, indices=indices))
        if epoch == 10:
            assert (-torch.autograd.grad(losses[-1], logits)[0].sign()).tolist() == [[1, 1, 0, -1], [-1, 0, 0, 1]]

    def worked(*known):  # each known label costs log 2 at a logit of 0
        return sum((5.45 - 4.45 * count / 4) * count * math.log(2) for count in known) / 8

    expected = [worked(1, 2)] * 10 + [worked(3, 2)] * 5 + [worked(1, 3)] * 5
    assert [loss.item() for loss in losses] == pytest.approx(expected)


def test_role_starts_from_the_known_labels_whether_dense_or_sparse():
    labels = np.random.default_rng(0).integers(-1, 2, (50, 9), dtype=np.int8)
    for form in (labels, csr_array(labels)):
        estimates = build("role", form, expected_positives=2).loss.estimates.detach().sigmoid().numpy()
        assert estimates[labels == 1] == pytest.approx(0.995) and estimates[labels == -1] == pytest.approx(0.005, 1e-4)
        assert 0.4 <= estimates[labels == 0].min() < 0.42 and 0.58 < estimates[labels == 0].max() <= 0.6


def test_roles_table_learns_ten_times_as_fast(tmp_path):
    """Adam's first step moves each parameter by its rate."""
    overrides = {"epochs": 1, "batch_size": 64, "schedule": "constant", "lr": 0.01, "bias_lr_scale": 1}
    tiny_grid(tmp_path, "role", overrides=overrides, keep_checkpoints=True, **PROBE)
    (state,) = checkpoints(tmp_path).values()
    assert abs(state["method"]["loss.estimates"].max().item() - math.log(199)) == pytest.approx(0.1, abs=2e-3)
    assert (state["weights"]["classifier.bias"] + 2).abs().max().item() == pytest.approx(0.01, abs=1e-4)


@pytest.mark.parametrize("name", ["epr", "role"])
def test_without_the_expected_positives_a_method_declines(tmp_path, name):
    results = tiny_grid(tmp_path, name, overrides={f"{name}.expected_positives": None}, **PROBE)
    assert results["status"][0] == "declined" and f"--set {name}.expected_positives" in results["reason"][0]


@pytest.mark.parametrize("name", ["ll-cp", "plcl", "role"])
def test_a_table_too_large_for_memory_is_declined(name):
    with pytest.raises(plbench.Decline, match="3,400,000 × 5,000"):
        build(name, csr_array((3_400_000, 5_000), dtype=np.int8), **{"expected_positives": 3} if name == "role" else {})


def test_every_method_says_where_it_comes_from(command):
    listing = command("list", "methods")[1]
    for method in METHODS.expand(built_in_methods()):
        assert method.summary and method.about.citation and method.source.is_ours
        assert bool(method.about.defaults) == bool(method.options), method.name
        assert f"{method.name}: " in listing
    sheet = " ".join(command("list", "methods", "apl+sr")[1].split())
    assert sheet.startswith("sr+apl: ") and "Verified against the paper's equations" in sheet
    assert "On coco tau_bottom=0.25" in sheet and "k 1 to 10" in sheet and "an empty bank" in sheet


def test_the_docs_table_of_methods_is_up_to_date():
    page = (PROJECT / "docs" / "methods.md").read_text(encoding="utf-8")
    assert page.endswith(method_sheets.as_markdown()), method_sheets.GENERATED


def test_tables_mark_what_is_unverified_or_pretrained_outside(tmp_path, command):
    about = METHODS.get("an").about
    outside = type(about)(**{**vars(about), "outside_pretraining": True})
    plbench.register_method("taught", about=outside, prepare=lambda: {"note": "a <note>"})(lambda logits, labels: 0)
    with stand_ins():
        pretend(tmp_path, methods=["an", "plcl", "taught"], settings=["bdl"])
    assert len(read_results([tmp_path])) == 3
    table = command("leaderboard", tmp_path)[1]
    assert "| PLCL (unverified) " in table and "| taught § " in table and "| AN  " in table
    assert "§ uses outside pretraining." in table and "Note on taught: a &lt;note&gt;." in table
