"""A cell runs again exactly when something that its method reads has changed."""

import inspect
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import plbench
from plbench.method.registry import METHODS
from tests.helpers import (
    PLBENCH,
    PROBE,
    PROJECT,
    TINY,
    assert_same_scores,
    flags,
    plan,
    run_process,
    tiny_grid,
    write_plugin,
)

LOSS = """
@plbench.register_method("mine")
def mine(logits, labels):
    {}
    loss = F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), reduction="none")
    return torch.where(labels == 0, {} * loss, loss).sum()
"""
HEAD = "import dataclasses, enum, functools, importlib, json, os, plbench, torch\nimport torch.nn.functional as F\n"
SHORT = {"epochs": 1}


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a cached module can outlive an edit in the same second
    yield
    forget()


def forget():
    """As a new process would."""
    for name in [name for name in sys.modules if name.partition(".")[0] in ("pk", "my_losses", "my_helpers")]:
        del sys.modules[name]
    for module in ("__main__", "my_losses"):
        METHODS.forget_module(module)


def run(out="runs", **arguments):
    (row,) = tiny_grid(out, "mine", overrides=SHORT, **PROBE, **arguments).itertuples()
    assert row.status == "done", row.reason
    return row.id, row.mAP


def script(text, **arguments):
    forget()
    exec(HEAD + text, {"__name__": "__main__"})
    return run(**arguments)


def follows(run_with):
    first, second, again = map(run_with, (0.0, 1.0, 0.0))
    assert first == again and first[0] != second[0] and first[1] != second[1]


@pytest.mark.parametrize(
    ("definition", "reading"),
    [
        ("class W(enum.Enum):\n    UNKNOWN = {}", "W.UNKNOWN.value"),
        ("@dataclasses.dataclass(slots=True)\nclass C:\n    w: float\nc = C({})", "c.w"),
        ("class C: pass\nc = C()\nc._w = {}", "c._w"),
        ("@functools.lru_cache\ndef weight(): return {}", "weight()"),
        ("class C:\n    def get(self): return self.w\nc = C()\nc.w = {}\nget = c.get", "get()"),
        ("@torch.no_grad()\ndef weight(): return {}", "weight()"),
        ("W = {}", "globals()['W']"),
    ],
    ids=["enum", "slots", "private", "lru_cache", "bound method", "decorated", "globals"],
)
def test_a_scripts_method_runs_again_however_it_reaches_a_value(definition, reading):
    follows(lambda weight: script(definition.format(weight) + LOSS.format("", reading)))


@pytest.mark.parametrize(
    "statement",
    [
        "from pk.sub import W",
        "import pk.sub; W = pk.sub.W",
        "W = importlib.import_module('pk.sub').W",
        "from pk import sub; W = getattr(sub, 'w'.upper())",
    ],
)
def test_a_helper_that_is_imported_inside_the_function_is_followed(statement):
    Path("pk").mkdir()
    Path("pk/__init__.py").touch()
    Path("my_losses.py").write_text(HEAD + LOSS.format(statement, "W"))

    def run_with(weight):
        forget()
        Path("pk/sub.py").write_text(f"W = {weight}")
        return run(plugins="my_losses")

    follows(run_with)


@pytest.mark.parametrize("constant", ["0.5", "float(os.environ['W'])", "json.load(open('w.json'))"])
def test_a_constant_counts_by_its_value_wherever_that_came_from(constant, monkeypatch):
    Path("my_losses.py").write_text(f"{HEAD}W = {constant}{LOSS.format('', 'W')}")

    def run_with(weight):
        forget()
        monkeypatch.setenv("W", str(weight))
        Path("w.json").write_text(str(weight))
        __import__("my_losses").W = weight if constant == "0.5" else __import__("my_losses").W
        return run()

    follows(run_with)


@pytest.mark.slow
def test_workers_see_the_helper_that_was_fingerprinted():
    Path("my_helpers.py").write_text("W = 0.0")
    text = "import my_helpers\nmy_helpers.W = 1.0" + LOSS.format("from my_helpers import W", "W")
    script(text, out="here")
    script(text, out="workers", devices="cpu,cpu")
    assert_same_scores("here", "workers")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (LOSS.format("w = float(os.environ.get('W', 1))", "w"), "`environ`"),
        (LOSS.format("w = importlib.import_module('ma' + chr(116) + 'h').e", "w"), "imports by a name"),
        ("draws = (0.5 for _ in iter(int, 1))" + LOSS.format("", "next(draws)"), "generator in `draws`"),
    ],
)
def test_what_cannot_be_fingerprinted_is_named(text, named, capsys):
    script(text)
    assert named in capsys.readouterr().err.partition("The fingerprint of mine cannot follow")[2]


def test_comments_docstrings_and_other_methods_change_nothing(command):
    body = LOSS.format("", "0.5")
    first = tiny_grid("runs", "mine", plugins=write_plugin(".", body), seeds=[0, 1, 2], overrides=SHORT, **PROBE)
    other = "\n@plbench.register_method('other')\ndef other(logits, labels): return logits.sum()\n"
    plugin = write_plugin(".", "# A remark.\nUNUSED = 3" + other + LOSS.format('"""A docstring."""', "0.5"))
    assert run(plugins=plugin)[0] == first["id"][0] and len(plbench.load_results("runs")) == 3

    run(plugins=write_plugin(".", LOSS.format("", "0.25")))
    assert "Left out: 3 cells of an older version" in command("leaderboard", "runs")[1]


def test_a_pinned_version_alone_decides():
    def pinned(weight, version):
        return script(LOSS.format("", weight).replace('"mine"', f'"mine", version={version!r}'))

    assert pinned(0.0, "1") == pinned(1.0, "1") != pinned(1.0, "2")


@pytest.mark.parametrize("pin", ["", ", version=1"])
def test_an_untrained_score_does_not_count_once_the_method_trains(pin):
    def run_with(trains):
        return script(LOSS.format("", 0.5).replace('"mine"', f'"mine", trains={bool(trains)}{pin}'))

    follows(run_with)


def test_every_argument_of_the_decorator_that_moves_a_score_is_in_the_id():
    def mine(logits, labels, *, weight: float = 1.0):
        return logits.sum()

    class Head(torch.nn.Module):
        pass

    moving = {
        "reduction": "mean",
        "dataset_defaults": {"shapes": {"weight": 2.0}},
        "head": Head,
        "pooling": lambda maps: maps,
        "bias": False,
        "mixing": lambda labels: labels,
        "first_stage": "ai",
        "revision": 2,
        "version": 1,
        "loss_weight": 0.5,
        "prepare": dict_of_nothing,
        "trains": False,
    }
    of_a_head = {"pooled": True, "raw_features": True, "pixels": True}
    # Views are hashed as functions, and a search's range is in the search's id. The rest allow, refuse or name.
    others = {"views", "search", "name", "title", "about", "composable", "mixable", "same_scores", "unknown"}
    assert {*moving, *of_a_head, *others} == set(inspect.signature(plbench.register_method).parameters)
    cases = [{}, *({name: value} for name, value in moving.items())]
    cases += [{"head": Head, name: value} for name, value in of_a_head.items()]
    ids = set()
    for arguments in cases:
        METHODS.forget_module(__name__)
        plbench.register_method("mine", **arguments)(mine)
        ids.add(plan(["mine"], TINY)[0].id)
    assert len(ids) == len(cases)


def dict_of_nothing():
    return {}


@pytest.mark.parametrize("method", ["mine", "sr+mine"])
def test_after_another_report_a_run_offers_to_keep_the_results_until_the_next_edit(command, method):
    def run_with(line, weight=0.5, kept="", *more):
        text = LOSS.format(line, weight).replace("labels):", "labels, report):").replace('"mine"', f'"mine", {kept}')
        arguments = ["--methods", method, "--settings", "bdl", "--tune", 2, *flags({**TINY, **SHORT}), *more]
        status, _, errors = command("run", "--plugin", write_plugin(".", text), "--devices", "cpu", *arguments)
        assert status == 0
        return re.findall(r"same_scores=\(.*?\)", errors), len(list(Path("runs").rglob("record.json")))

    offers, trained = run_with("")
    assert not offers
    (offer,), _ = run_with("report(mean=logits.mean())", 0.5, "", "--dry-run")
    assert run_with("report(mean=logits.mean())", 0.5, offer) == ([], trained)
    offers, later = run_with("report(mean=logits.mean())", 0.1, offer)
    assert len(offers) == 1 and later == 2 * trained


def test_the_offer_names_the_version_that_ran_last(capsys):
    def offered(weight):
        script(LOSS.format("", weight))
        return re.findall(r'same_scores=\("(\w+)", "(\w+)"', capsys.readouterr().err)

    _, ((first, _),), _, ((earlier, _),) = map(offered, (0.0, 0.5, 0.0, 1.0))
    assert earlier == first


@pytest.mark.parametrize("reading", ["float(os.environ['W'])", "json.load(open('w.json'))", "float(FILE.read_text())"])
def test_a_file_or_variable_that_is_read_during_training_is_followed(reading, monkeypatch):
    def run_with(weight):
        monkeypatch.setenv("W", str(weight))
        Path("w.json").write_text(str(weight))
        return script("import pathlib\nFILE = pathlib.Path('w.json')" + LOSS.format("", reading))

    follows(run_with)


@pytest.mark.parametrize(
    "reading",
    [
        "read('code/w.json')",
        "read(SETTINGS['weights'])",
        "read(os.path.join(FOLDER, 'w.json'))",
        "read(pathlib.Path(__file__).with_name('w.json'))",
    ],
)
def test_so_is_a_file_that_a_helper_reads_or_whose_name_is_put_together(reading):
    Path("code").mkdir()
    header = "import json, pathlib\ndef read(path): return json.load(open(path))\n"
    header += "FOLDER, SETTINGS = 'code', {'weights': 'code/w.json'}"
    plugin = write_plugin("." if "__file__" not in reading else "code", header + LOSS.format("", reading))

    def run_with(weight):
        Path("code/w.json").write_text(str(weight))
        return run(plugins=plugin)

    follows(run_with)


def test_a_file_whose_name_is_worked_out_is_followed_by_its_ending():
    plugin = write_plugin(".", "import numpy as np" + LOSS.format("", "float(np.load(f'w{logits.shape[1]}.npy'))"))

    def run_with(weight):
        np.save("w24.npy", weight)
        return run(plugins=plugin)

    follows(run_with)


def test_an_array_named_like_a_mode_of_writing_is_still_an_input():
    plugin = write_plugin(".", "import numpy as np" + LOSS.format("", "float(np.load('weights.npz')['w'])"))

    def run_with(weight):
        np.savez("weights.npz", w=weight)
        return run(plugins=plugin)

    follows(run_with)


def test_a_log_that_a_method_writes_is_no_input():
    text = LOSS.format("with open('log.txt', 'a') as log: print('step', file=log)", 0.5)
    assert script(text) == script(text)


def test_an_earlier_version_can_be_recovered_from_beside_its_cells(command):
    Path("my_helpers.py").write_text("W = 0.5")
    plugin = write_plugin(".", "from my_helpers import W" + LOSS.format("", "W"))
    cell, _ = run(plugins=plugin)
    write_plugin(".", LOSS.format("", "2.0"))
    Path("my_helpers.py").unlink()
    status, _, errors = command("export", "runs", "--out", "model")
    kept = shlex.split(errors.partition("--plugin ")[2].partition(", or")[0])[0]
    assert status == 2 and "has been edited" in errors and Path(kept).with_name("my_helpers.py").exists()
    for module in [name for name in sys.modules if name.startswith("plbench_plugin_")]:
        METHODS.forget_module(module)
    forget()
    assert command("export", "runs", "--out", "model", "--plugin", kept)[0] == 0
    assert json.loads(Path("model/model.json").read_text())["provenance"]["cell"] == cell


@pytest.mark.slow
def test_a_subclass_of_a_built_in_runs_again_when_its_revision_is_raised(tmp_path):
    package = Path(shutil.copytree(Path(plbench.__file__).parent, "site/plbench"))
    for folder in ("methods", "datasets", "leaderboards", "tools"):
        shutil.copytree(
            PROJECT / folder, package / folder, ignore=shutil.ignore_patterns("results"), dirs_exist_ok=True
        )
    body = """
        from plbench.methods.large_loss import CorrectPermanently
        @plbench.register_method("mine")
        class Mine(CorrectPermanently): pass
    """
    arguments = ["run", "--plugin", write_plugin(".", body), "--methods", "mine", "--settings", "bdl", *flags(TINY)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]),
    }
    assert run_process(*PLBENCH, *arguments, env=environment).returncode == 0
    file = package / "methods/large_loss.py"
    file.write_text(file.read_text().replace('"LL-Cp", revision=1', '"LL-Cp", revision=12'))
    assert "0 already finished, 1 to run" in run_process(*PLBENCH, *arguments, env=environment).stderr
