"""Which way each loss runs in a stack, and that no way changes its result."""

import pytest

from plbench.results.reading import read_results
from plbench.training import batching
from tests.helpers import PROBE, assert_same_scores, linear_methods, tiny_grid, write_plugin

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
