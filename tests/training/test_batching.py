"""Which way each loss runs in a stack, and that no way changes its result."""

import pytest
import torch

import plbench
from plbench.launch import kernels
from plbench.results.reading import read_results
from plbench.training import batching
from plbench.training.compiling import has_compiler
from scripts.speed.probe import copy_out
from tests.helpers import PROBE, TINY, assert_same_scores, linear_methods, plan, tiny_grid, write_plugin

TWO_MASKS = {"settings": "partial", "proportions": [0.2, 0.7], **PROBE}
ALONE = {
    "plcl": "alone: it has the hook before_epoch",
    **dict.fromkeys(["cap", "role"], "alone"),  # each cell's module is built from its own labels
    **dict.fromkeys(["logicmix", "mean-teacher", "en-scl"], "alone"),  # these train outside a stack
}
AWKWARD = """
import random
TABLE = torch.linspace(1, 2, 24)

def base(logits, labels):
    return F.softplus(-logits * labels).sum()

plbench.register_method("reads")(lambda logits, labels: base(logits[labels != 0], labels[labels != 0]))
plbench.register_method("later")(lambda z, y, epoch: base(z, y) / (y.abs().sum().item() if epoch == 1 else 1))
plbench.register_method("draws")(lambda logits, labels: base(logits + torch.rand_like(logits), labels))
plbench.register_method("in-place")(lambda logits, labels: base(logits.mul_(2), labels.clamp_(min=0)))
plbench.register_method("global")(lambda logits, labels: base(logits * TABLE, labels))
plbench.register_method("stepping")(lambda logits, labels, step: base(logits - step, labels))

@plbench.register_method("counts")
class Counts(torch.nn.Module):
    calls = 0

    def forward(self, logits, labels):
        self.calls += 1
        return base(logits - self.calls, labels)

@plbench.register_method("rebinds")
class Rebinds(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.register_buffer("seen", torch.zeros(num_classes))

    def forward(self, logits, labels, report):
        self.seen = 0.5 * self.seen + labels.mean(dim=0)
        report(seen=self.seen.sum(), constant=2)
        return base(logits - self.seen, labels)

@plbench.register_method("remembers")
class Remembers(torch.nn.Module):
    def __init__(self, train_labels):
        super().__init__()
        self.share = float(abs(train_labels).mean())

    def forward(self, logits, labels):
        return base(logits - 5 * self.share, labels)
"""
NAMES = ["reads", "later", "draws", "in-place", "global", "stepping", "counts", "rebinds", "remembers"]


def paths(out):
    return {record.method.name: record.environment["loss"] for record in read_results([out])}


def run_alone(monkeypatch, out, methods, **arguments):
    with monkeypatch.context() as patch:
        patch.setattr(batching.BatchedLoss, "_plan", lambda *_: None)
        tiny_grid(out, methods, **arguments)


def test_the_path_of_each_built_in_loss(tmp_path):
    tiny_grid(tmp_path, linear_methods(), overrides={"epochs": 2}, **TWO_MASKS)
    assert paths(tmp_path) == {name: ALONE.get(name, "batched") for name in linear_methods()}


def test_a_loss_that_cannot_be_batched_runs_alone_with_a_note(tmp_path, monkeypatch, capsys):
    arguments = {"plugins": write_plugin(tmp_path, AWKWARD), **TWO_MASKS}
    assert set(tiny_grid(tmp_path / "a", NAMES, **arguments)["status"]) == {"done"}
    path_of, message = paths(tmp_path / "a"), capsys.readouterr().err
    assert {name for name in NAMES if path_of[name] == "batched"} == {
        "later",
        "in-place",
        "global",
        "stepping",
        "rebinds",
    }
    assert "reads a tensor's values" in path_of["reads"] and "outside its buffers" in path_of["counts"]
    assert message.count("The loss of draws runs for each cell alone: it draws random numbers") == 1
    assert "The loss of later runs for each cell alone" in message
    run_alone(monkeypatch, tmp_path / "b", NAMES, **arguments)
    assert_same_scores(tmp_path / "a", tmp_path / "b", atol=1e-5)
    batched, alone = (
        [record.epochs[-1]["scalars"] for record in read_results([tmp_path / side]) if record.method.name == "rebinds"]
        for side in "ab"
    )
    assert batched == [pytest.approx(scalars, abs=1e-5) for scalars in alone] and batched[0]["constant"] == 2


@pytest.mark.slow
@pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
def test_compiled_losses_give_the_results_of_plain_ones(tmp_path, monkeypatch):
    methods = ["my-apl", "selective", "ll-cp", "ll-ct", "global", "stepping", "rebinds", "in-place"]
    arguments = {"plugins": [write_plugin(tmp_path, AWKWARD), copy_out("apl", tmp_path)], **TWO_MASKS}
    monkeypatch.setattr(kernels, "_LEAST_ENTRIES", 0)
    tiny_grid(tmp_path / "a", methods, **arguments)
    assert {name for name, path in paths(tmp_path / "a").items() if path != "compiled"} == {
        "global",
        "stepping",
        "ll-ct",
    }
    run_alone(monkeypatch, tmp_path / "b", methods, **arguments)
    assert_same_scores(tmp_path / "a", tmp_path / "b", atol=1e-4)
    for compiled, plain in zip(read_results([tmp_path / "a"]), read_results([tmp_path / "b"]), strict=True):
        assert compiled.epochs[-1]["loss"] == pytest.approx(plain.epochs[-1]["loss"], rel=1e-4)
        assert compiled.epochs[-1].get("ignored") == plain.epochs[-1].get("ignored")


def test_the_whole_request_decides_what_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_LEAST_ENTRIES", 2 * 3 * 43 * 24)  # two cells of one loss
    monkeypatch.setattr(kernels, "_LEAST_IN_ALL", 1)
    monkeypatch.setattr(kernels, "has_compiler", lambda: True)
    monkeypatch.setattr(batching, "compiled", lambda *_: None)
    tiny_grid(tmp_path, "an", **PROBE)
    tiny_grid(tmp_path, "an", seeds=[0, 1], **PROBE)  # only one cell is left to run
    assert [record.environment["compiles_losses"] for record in read_results([tmp_path])] == [False, True]
    assert not any(cell.compiles for cell in kernels.with_compiled_losses(plan(["an"], TINY, seeds=[0, 1])))


def test_without_a_compiler_nothing_is_compiled_and_a_broken_one_only_warns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "_LEAST_ENTRIES", 0)
    monkeypatch.setenv("CXX", "no-such-compiler")
    tiny_grid(tmp_path / "none", "an", **TWO_MASKS)
    monkeypatch.setattr(kernels, "has_compiler", lambda: True)
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda *_, **__: 1 / 0)
    plbench.register_method("cubed")(lambda logits, labels: torch.pow(logits - labels, 4).sum())
    tiny_grid(tmp_path / "broken", "cubed", **TWO_MASKS)
    assert paths(tmp_path / "none") == {"an": "batched"} and paths(tmp_path / "broken") == {"cubed": "batched"}
    assert capsys.readouterr().err.count("could not be compiled") == 1
