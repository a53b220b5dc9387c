import importlib
import os
import re
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import plbench
from plbench.method.registry import METHODS
from plbench.plugins.registry import load_plugins
from tests.helpers import (
    PLBENCH,
    PROBE,
    PROJECT,
    TINY,
    assert_same_scores,
    checkpoints,
    flags,
    run_process,
    tiny_grid,
    write_plugin,
)

WEAK_NEGATIVE = """
    @plbench.register_method("weak-negative")
    def weak_negative(logits, labels, *, weight: float = 0.1):
        loss = F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), reduction="none")
        return torch.where(labels == 0, weight * loss, loss).sum()
"""


def test_a_plugin_file_runs_and_takes_values(tmp_path, command):
    plugin = write_plugin(tmp_path, WEAK_NEGATIVE)
    arguments = ["run", "--methods", "Weak_Negative,an", "--settings", "bdl", "--plugin", plugin, "--out", tmp_path]
    status, output, _ = command(*arguments, *flags(TINY), "--set", "weak-negative.weight=1")
    assert status == 0 and "weak-negative (weight=1.0)" in output
    an, weak = plbench.load_results(tmp_path)["mAP"]
    assert weak == pytest.approx(an, abs=0.1)


def test_an_edited_plugin_runs_again_and_only_its_newest_version_is_shown(tmp_path, command):
    plugin = write_plugin(tmp_path, WEAK_NEGATIVE)
    first = tiny_grid(tmp_path, "weak-negative", plugins=plugin, seeds=[0, 1])
    write_plugin(tmp_path, WEAK_NEGATIVE.replace("weight * loss", "5 * weight * loss"))
    second = tiny_grid(tmp_path, "weak-negative", plugins=plugin)
    assert second["mAP"][0] != first["mAP"][0]
    assert list(plbench.load_results(tmp_path)["id"]) == list(second["id"])

    tiny_grid(tmp_path, ["weak-negative", "an"], "full", plugins=plugin)
    write_plugin(tmp_path, WEAK_NEGATIVE)
    assert list(tiny_grid(tmp_path, "weak-negative", plugins=plugin)["id"]) == [first["id"][0]]
    assert list(plbench.load_results(tmp_path).query("setting == 'bdl'")["id"]) == list(first["id"])
    lines = command("leaderboard", tmp_path, "--format", "csv")[1].splitlines()
    assert {line.partition('",')[0] for line in lines if "older version=" in line} == {'"shapes, full'}


@pytest.mark.parametrize(
    "definition",
    [
        "import my_constants\ndef m(logits, labels): return my_constants.FACTOR",
        "from my_constants import FACTOR\ndef m(logits, labels): return FACTOR",
        "def m(logits, labels):\n    from my_constants import FACTOR",
        "import functools, my_constants\nm = functools.partial(lambda logits, labels, by: by, by=my_constants.FACTOR)",
    ],
)
def test_the_hash_of_a_plugin_covers_the_files_that_it_imports(tmp_path, definition):
    def source_hash(folder, factor):
        folder.mkdir()
        (folder / "my_constants.py").write_text(f"FACTOR = {factor}\n")
        sys.path.insert(0, str(folder))
        load_plugins([write_plugin(folder, f"{definition}\nplbench.register_method('m')(m)")])
        source = METHODS.get("m").source
        version = source.version()
        METHODS.forget_module(source.module)
        sys.modules.pop("my_constants", None)
        return version.hash

    assert source_hash(tmp_path / "a", 1) == source_hash(tmp_path / "b", 1) != source_hash(tmp_path / "c", 2)


def test_a_reloaded_helper_changes_the_hash_and_an_edit_alone_does_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helper.py").write_text("def scale(x): return x")
    namespace = {"__name__": "__main__"}
    exec("import plbench, my_helper\nplbench.register_method('m')(lambda z, y: my_helper.scale(z))", namespace)
    before = METHODS.get("m").source.version().hash
    (tmp_path / "my_helper.py").write_text("def scale(x): return 2 * x")
    assert METHODS.get("m").source.version().hash == before
    importlib.reload(namespace["my_helper"])
    assert METHODS.get("m").source.version().hash != before
    del sys.modules["my_helper"]


def test_a_method_in_a_script_is_hashed_by_what_it_uses():
    def source_hash(factor=2, helper="x", unrelated=0, weight=1.0, bias=True):
        source = f"""
import plbench, torch
FACTOR, OTHER, CRITERION = {factor}, {unrelated}, torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor({weight}))
@plbench.register_method("scripted", bias={bias})
def loss(logits, labels): return FACTOR * CRITERION(helper(logits), labels)
def helper(x): return {helper}
"""
        exec(source, {"__name__": "__main__"})
        fingerprint = METHODS.get("scripted").source.version().hash
        METHODS.forget_module("__main__")
        return fingerprint

    assert source_hash() == source_hash(unrelated=5)
    edits = [{}, {"factor": 3}, {"helper": "-x"}, {"weight": 30.0}, {"bias": False}]
    assert len({source_hash(**edit) for edit in edits}) == len(edits)


def test_a_new_file_in_methods_is_hashed_until_it_declares_a_revision():
    for name, revision in (("new", None), ("settled", 1)):
        code = f"import plbench\nplbench.register_method('{name}', revision={revision})(lambda z, y: z.sum())"
        exec(code, {"__name__": "plbench.methods.new"})
    new, settled = (METHODS.get(name).source.version() for name in ("new", "settled"))
    METHODS.forget_module("plbench.methods.new")
    assert new is not None and settled is None


def test_a_subclass_of_a_built_in_method_sees_one_cell_at_a_time(tmp_path):
    @plbench.register_method("my-apl")
    class Mine(METHODS.get("apl").target):
        def forward(self, logits, labels, epoch, report):
            assert logits.ndim == 2
            return super().forward(logits, labels, epoch=epoch, report=report)

    assert tiny_grid(tmp_path, ["apl", "my-apl"], **PROBE)["mAP"].nunique() == 1


def test_a_result_stays_when_it_is_run_again_as_a_first_stage(tmp_path):
    tiny_grid(tmp_path, "an")
    plbench.register_method("second", first_stage="an")(lambda logits, labels, prior: logits.sum())
    tiny_grid(tmp_path, "second")
    assert list(plbench.load_results(tmp_path)["method"]) == ["an", "second"]


@pytest.mark.slow
def test_a_method_in_an_unguarded_script_reaches_workers(tmp_path):
    call = f"plbench.run_grid(['weak-negative', 'an'], 'bdl', overrides={TINY}, devices=DEVICES, out=DEVICES)"
    script = write_plugin(tmp_path, f"{WEAK_NEGATIVE}\n    for DEVICES in ('cpu', 'cpu,cpu'): {call}")
    result = run_process(sys.executable, script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert list(plbench.load_results(tmp_path / "cpu,cpu")["status"]) == ["done", "done"]
    assert_same_scores(tmp_path / "cpu", tmp_path / "cpu,cpu")


def test_plugins_arrive_by_module_name_and_by_entry_point(tmp_path):
    for name in ("by_name", "by_entry"):
        write_plugin(tmp_path, f"@plbench.register_setting('{name}')\ndef hide(labels): return labels", f"{name}.py")
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text("[plbench.plugins]\nmine = by_entry\n")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    output = run_process(*PLBENCH, "list", "settings", "--plugin", "by_name", env=environment).stdout
    assert "by-name" in output and "by-entry" in output


def test_names():
    assert METHODS.get("SR_ST") is METHODS.get("sr-st")
    assert [method.name for method in METHODS.expand(["LL", "ll-r", "an"])] == ["ll-r", "ll-ct", "ll-cp", "an"]
    with pytest.raises(plbench.InputError, match="Did you mean splc"):
        METHODS.get("spcl")
    for taken in ("APL", "ll"):
        with pytest.raises(plbench.InputError, match="already taken"):
            plbench.register_method(taken)(lambda logits, labels: logits.sum())
    with pytest.raises(plbench.InputError, match="needs a name"):
        plbench.register_method(lambda logits, labels: logits.sum())


def test_a_module_keeps_state_and_learns_its_own_parameters(tmp_path):
    @plbench.register_method("stateful")
    class Stateful(torch.nn.Module):
        def __init__(self, num_images, num_classes, start=0.5):
            super().__init__()
            self.register_buffer("visits", torch.zeros(num_images))
            self.shift = torch.nn.Parameter(torch.full([num_classes], start))

        def forward(self, logits, labels, *, indices, epoch, step_size=1):
            self.visits[indices] += step_size * (epoch + 1)
            return F.softplus(-(logits + self.shift) * labels).sum()

    tiny_grid(tmp_path, "stateful", overrides={"stateful.start": 2, "stateful.step_size": 0.5}, keep_checkpoints=True)
    (state,) = (checkpoint["method"] for checkpoint in checkpoints(tmp_path).values())
    assert state["loss.visits"].tolist() == [0.5 * (1 + 2 + 3)] * 43
    assert 0 < (state["loss.shift"] - 2).abs().max() < 0.1


def test_a_method_may_decline_a_cell(tmp_path, command):
    body = "@plbench.register_method('picky')\ndef picky(logits, labels):\n    raise plbench.Decline('needs negatives')"
    arguments = ["--methods", "picky,an", "--settings", "single-positive", "--plugin", write_plugin(tmp_path, body)]
    status, output, _ = command("run", *arguments, *flags(TINY), "--out", tmp_path)
    assert status == 0 and re.search(r"picky +\| +declined", output)
    assert list(plbench.load_results(tmp_path)["reason"].fillna("")) == ["", "needs negatives"]


def test_datasets_and_settings_register_alike(tmp_path):
    @plbench.register_dataset("noise")
    def noise(*, images: int = 8):
        rng = np.random.default_rng(0)
        split = plbench.Split(rng.integers(0, 255, (images, 9, 9, 3), np.uint8), rng.choice([1, -1], (images, 3)))
        return plbench.Dataset(["a", "b", "c"], split, split)

    @plbench.register_setting("first-classes")
    def first_classes(labels, *, kept=1):
        labels[:, kept:] = 0
        return labels

    overrides = {"noise.images": 12, "first-classes.kept": 2, "epochs": 1}
    results = plbench.run_grid(
        "an", "first-classes", datasets="noise", recipe="demo", overrides=overrides, out=tmp_path
    )
    assert results[["dataset", "status", "known_share"]].to_numpy().tolist() == [["noise", "done", 2 / 3]]


@pytest.mark.parametrize("page", ["README.md", "docs/plugins.md"])
@pytest.mark.slow
def test_the_methods_in_the_docs_conform(tmp_path, command, page):
    examples = [
        code
        for code in re.findall(r"```python\n(.*?)```", (PROJECT / page).read_text(), re.S)
        if "register_method" in code
    ]
    assert examples
    for number, example in enumerate(examples):
        plugin = tmp_path / f"example{number}.py"
        plugin.write_text(example)
        status, output, _ = command("check", re.search(r'register_method\(\s*"(.+?)"', example)[1], "--plugin", plugin)
        assert status == 0, output
