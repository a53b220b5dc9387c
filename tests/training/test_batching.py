"""Which way each loss runs in a stack, and that no way changes its result."""

import pytest

from plbench.results.reading import read_results
from plbench.training import batching
from plbench.training.replay import Recording
from tests.helpers import PROBE, assert_same_scores, linear_methods, tiny_grid, write_plugin

TWO_MASKS = {"settings": "partial", "proportions": [0.2, 0.7], **PROBE}
ALONE = {
    "plcl": "alone: it has the hook before_epoch",
    **dict.fromkeys(["cap", "role"], "alone"),  # each cell's module is built from its own labels
    **dict.fromkeys(["logicmix", "mean-teacher", "en-scl"], "alone"),  # these train outside a stack
}
AWKWARD = """
import numpy as np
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

@plbench.register_method("draws-later")
def draws_later(logits, labels, step):
    return base(logits - (np.random.rand() if step % 2 else 0), labels)

@plbench.register_method("decays")
class Decays(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.total = 2.0, torch.nn.Buffer(torch.zeros(()))

    def forward(self, logits, labels, step):
        self.total.add_(0.1)
        if step == 1:
            self.shift /= 4
        return base(logits - self.shift - self.total, labels)

@plbench.register_method("own-generator")
class OwnGenerator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, logits, labels):
        return base(logits - 3 * self.generator.random(), labels)

@plbench.register_method("rebinds")
class Rebinds(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.register_buffer("seen", torch.zeros(num_classes))

    def forward(self, logits, labels, report):
        self.seen = 0.5 * self.seen + labels.mean(dim=0)
        report(seen=self.seen.sum(), constant=2)
        return base(logits - self.seen, labels)

@plbench.register_method("starts-empty")
class StartsEmpty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", None)

    def forward(self, logits, labels):
        self.seen = labels.mean(dim=0) + (0 if self.seen is None else self.seen / 2)
        return base(logits - self.seen, labels)

@plbench.register_method("fixes")
class Fixes(torch.nn.Module):
    def forward(self, logits, labels, epoch):
        if epoch == 0:
            self.level = labels.abs().mean(dim=0)
        return base(logits - 5 * self.level, labels)

@plbench.register_method("remembers")
class Remembers(torch.nn.Module):
    def __init__(self, train_labels):
        super().__init__()
        self.share = float(abs(train_labels).mean())

    def forward(self, logits, labels):
        return base(logits - 5 * self.share, labels)
"""
NAMES = ["reads", "later", "draws", "in-place", "global", "stepping", "counts", "rebinds", "remembers"]
NAMES += ["starts-empty", "fixes", "draws-later", "decays", "own-generator"]

WITH_GAMMA = """
import math
import numpy as np

def base(logits, labels):
    return F.softplus(-logits * labels).sum()

def register(name, loss):
    plbench.register_method(name)(lambda z, y, epoch, report, gamma=1.0: loss(z, y, gamma, epoch, report))

def halves(z, y, gamma, *_):
    whole = gamma
    gamma *= 0.5
    return base(z - gamma + whole, y)

def catches(z, y, gamma, *_):
    try:
        gamma = math.log(1 + gamma)
    except Exception:
        gamma = 0.0
    return base(z - gamma, y)

def relabels(z, y, gamma, *_):
    return base(z, y.masked_fill_(z > gamma - 2.5, 1.0))

register("halves", halves)
register("catches", catches)
register("relabels", relabels)
register("powers", lambda z, y, gamma, *_: (F.softplus(-z * y) * (1 - z.sigmoid()) ** gamma).sum())
register("clamps", lambda z, y, gamma, *_: base(z.clamp(min=-1.9 - gamma / 10), y))
register("doubles", lambda z, y, gamma, *_: base(z - ((1 + gamma * 1e-9) - 1) * 1e9, y))
register("reports", lambda z, y, gamma, epoch, report: report(gamma=gamma) or base(z - gamma * epoch, y))
register("instance", lambda z, y, gamma, *_: base(z - (gamma if isinstance(gamma, float) else 0), y))
register("branches", lambda z, y, gamma, *_: base(z - 1 if gamma > 0.7 else z - gamma, y))
register("type", lambda z, y, gamma, *_: base(z - (gamma if type(gamma) is float else 0), y))
register("numpy", lambda z, y, gamma, *_: base(z - float(np.sqrt(gamma)), y))
register("looks-up", lambda z, y, gamma, *_: base(z - {0.5: 1, 2.0: 3}.get(gamma, 0), y))
register("number", lambda z, y, gamma, *_: F.softplus(-z * y, beta=1 + gamma).sum())
register("divides", lambda z, y, gamma, *_: base(z - 1 / (gamma - 3), y))

@plbench.register_method("keeps")
class Keeps(torch.nn.Module):
    def __init__(self, num_classes, gamma=1.0):
        super().__init__()
        self.shift, self.seen = math.sqrt(gamma), torch.nn.Buffer(torch.zeros(num_classes))

    def forward(self, logits, labels):
        self.seen.add_(0.01 * self.shift)
        return base(logits - self.seen - (1 if len(logits) * self.shift > 20 else 0), labels)

@plbench.register_method("closes")
class Closes(torch.nn.Module):
    def __init__(self, gamma=1.0):
        super().__init__()
        self.shifted = lambda logits: logits - gamma

    def forward(self, logits, labels):
        return base(self.shifted(logits), labels)
"""
SHARING = ["halves", "relabels", "powers", "clamps", "doubles", "reports", "instance", "branches", "keeps"]
NOT_SHARING = ["catches", "type", "numpy", "looks-up", "number", "closes"]


def paths(out):
    return {record.method.name: record.environment["loss"] for record in read_results([out])}


def run_alone(monkeypatch, out, methods, **arguments):
    with monkeypatch.context() as patch:
        patch.setattr(batching.BatchedLoss, "_plan", lambda self: self._divide(batching.runs_of(self.learners)))
        tiny_grid(out, methods, **arguments)


def test_the_path_of_each_built_in_loss(tmp_path):
    tiny_grid(tmp_path, linear_methods(), overrides={"epochs": 2}, **TWO_MASKS)
    alone = ALONE | {"annotation-likelihood": "alone"}  # each mask has its own annotation
    assert paths(tmp_path) == {name: alone.get(name, "batched") for name in linear_methods()}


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
        "decays",  # from its second epoch
        "starts-empty",  # from its second epoch
    }
    assert "needs a plain number" in path_of["reads"] and "outside its buffers" in path_of["counts"]
    assert message.count("the loss of draws runs alone: it draws random numbers") == 1
    assert "the loss of later runs alone" in message
    run_alone(monkeypatch, tmp_path / "b", NAMES, **arguments)
    assert_same_scores(tmp_path / "a", tmp_path / "b", atol=1e-5)
    batched, alone = (
        [record.epochs[-1]["scalars"] for record in read_results([tmp_path / side]) if record.method.name == "rebinds"]
        for side in "ab"
    )
    assert batched == [pytest.approx(scalars, abs=1e-5) for scalars in alone] and batched[0]["constant"] == 2


def test_trials_share_a_call_unless_the_loss_needs_plain_numbers(tmp_path, monkeypatch, capsys):
    names = [*SHARING, *NOT_SHARING, "divides"]
    sweep = {f"{name}.gamma": [0.25, 0.5, 2.0, 3.0] for name in names}
    arguments = {"plugins": write_plugin(tmp_path, WITH_GAMMA), "sweep": sweep, "overrides": {"epochs": 2}, **PROBE}
    results = tiny_grid(tmp_path / "a", names, **arguments)
    assert list(results.query("status != 'done'")["method"]) == ["divides"]
    records = [record for record in read_results([tmp_path / "a"]) if record.status == "done"]
    assert {record.method.name for record in records if record.environment["loss"] != "batched"} == {*NOT_SHARING}
    assert "the loss of numpy runs alone: it branches on a hyperparameter" in capsys.readouterr().err
    for record in (record for record in records if record.method.name == "reports"):
        assert record.epochs[-1]["scalars"] == {"gamma": record.method.options["gamma"]}
    run_alone(monkeypatch, tmp_path / "b", names, **arguments)
    assert_same_scores(tmp_path / "a", tmp_path / "b", atol=1e-5)


def test_the_trials_of_each_built_in_loss_share_a_call_and_score_as_they_do_alone(tmp_path, monkeypatch):
    """With enough steps in an epoch for each loss to be replayed."""
    arguments, recordings, end = {"trials": 3, "overrides": {"epochs": 2, "batch_size": 4}, **PROBE}, [], Recording.end
    monkeypatch.setattr(Recording, "end", lambda self, outputs: recordings.append(self) or end(self, outputs))
    tiny_grid(tmp_path / "a", linear_methods(), **arguments)
    assert len(recordings) > 20 and all(recording.is_complete for recording in recordings)
    batched = {
        record.method.name for record in read_results([tmp_path / "a"]) if record.environment["loss"] == "batched"
    }
    assert batched == set(linear_methods()) - ALONE.keys() - {"sr", "boostlu"}  # their pooling needs plain numbers
    run_alone(monkeypatch, tmp_path / "b", linear_methods(), **arguments)
    assert_same_scores(tmp_path / "a", tmp_path / "b", atol=1e-5)
