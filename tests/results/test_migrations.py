"""What release 64e3450 stored opens whole, and programs written against it still run. These tests stay for good."""

import csv
import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import plbench
from plbench.aliases import MOVED
from plbench.launch import execution, slurm
from plbench.results.reading import read_results
from tests.helpers import PROJECT, run_process
from tests.release import commands

RELEASE = PROJECT / "tests/release"
EXPECTED = json.loads((RELEASE / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "project", tmp_path / "project"))
    yield Path.cwd()
    sys.modules.pop("my_helpers", None)


def cells_in(folder):
    return sorted(path.name for path in Path(folder, "cells").iterdir())


@pytest.mark.parametrize("name", commands.FRAMES)
def test_results_read_as_they_did(project, name, capsys):
    folder, arguments = commands.FRAMES[name]
    expected = pd.DataFrame(**EXPECTED["frames"][name]).set_index("id").sort_index()
    found = json.loads(plbench.load_results(folder, **arguments).to_json(orient="split", index=False))
    pd.testing.assert_frame_equal(pd.DataFrame(**found).set_index("id").sort_index()[expected.columns], expected)
    assert "damaged" not in capsys.readouterr().err


@pytest.mark.parametrize("arguments", commands.LEADERBOARDS)
def test_leaderboards_keep_their_columns_and_numbers(project, command, arguments):
    def numbers(lines):
        kept = ("section", "row", "weights", "column", "value", "std", "seeds", "rank", "cells")
        return sorted([row[name] for name in kept] for row in csv.DictReader(lines))

    expected = EXPECTED[f"leaderboard {arguments}"]
    status, output, _ = command("leaderboard", *arguments.split(), "--format", "csv")
    assert status == 0 and output.startswith(expected[0])
    assert numbers(output.splitlines()) == numbers(expected)


def test_no_finished_cell_runs_again(project, command, monkeypatch):
    monkeypatch.setattr(execution, "build_stream", lambda *_: pytest.fail("A finished cell is trained again."))
    before, split = plbench.load_results("runs"), Path("photos/labels.split.json").read_bytes()
    for line in commands.FINISHED.values():
        status, _, errors = command("run", *line.split())
        assert status == 0 and " 0 to run" in errors, errors
    pd.testing.assert_frame_equal(plbench.load_results("runs"), before)
    assert Path("photos/labels.split.json").read_bytes() == split


@pytest.mark.parametrize("out", commands.STOPPED)
def test_a_checkpoint_resumes(project, command, out):
    cells = cells_in(out)
    status, _, errors = command("run", *commands.STOPPED[out].split(), "--out", out)
    assert status == 0 and cells_in(out) == cells
    assert "slow-teacher begins epoch 2" in errors and "slow-teacher begins epoch 1" not in errors
    for cell in cells:
        with np.load(f"{out}/cells/{cell}/scores.npz") as scores:
            np.testing.assert_allclose(scores["test/raw/3"], EXPECTED["uninterrupted"][cell], atol=1e-3)


def test_queued_cells_are_not_submitted_again(project, command, monkeypatch):
    queued = set(json.loads(Path("queued/slurm/submissions.json").read_text())["cells"].values())
    monkeypatch.setattr(slurm, "check_slurm", lambda: None)
    monkeypatch.setattr(slurm, "_jobs_in_queue", lambda: queued)
    status, _, errors = command("run", *commands.QUEUED.split())
    assert status == 0 and "2 running or queued, 0 failed, 0 missing" in errors


def test_a_cell_of_a_moved_project_exports(project, command):
    (record,) = [record for record in read_results(["runs"]) if record.method.name == "weak-negative"]
    status, _, errors = command("export", "runs", "--cell", record.id, "--out", "model")
    assert status == 0, errors
    assert json.loads(Path("model/model.json").read_text())["provenance"]["checks"]["from_record"] < 1e-3


@pytest.mark.slow
def test_a_script_with_every_public_name_runs_and_keeps_its_cells(project):
    result = run_process(sys.executable, "script.py", PROJECT / "tests/expected/model-v1")
    assert result.returncode == 0, result.stderr
    found, expected = json.loads(result.stdout), dict(EXPECTED["script"])
    assert found.pop("scores") == pytest.approx(expected.pop("scores"), abs=1e-4)
    assert found == expected
    if sys.implementation.cache_tag == EXPECTED["python"]:  # the release hashed a script's bytecode
        assert "3 already finished, 0 to run" in result.stderr


def test_all_that_built_in_plugins_imported_is_still_there():
    for module, names in EXPECTED["imports"].items():
        exec(f"from {module} import {', '.join(names)}", {})


def test_a_copy_of_a_built_in_method_trains_like_the_original(project):
    text = Path("splc.py.txt").read_text(encoding="utf-8").replace("from .", "from plbench.methods.")
    Path("copy.py").write_text(text.replace('"hill"', '"my-hill"').replace('"splc"', '"my-splc"'), encoding="utf-8")
    sizes = {"shapes.train_images": 40, "shapes.test_images": 12, "epochs": 2}
    frame = plbench.run_grid("splc,my-splc", "bdl", plugins="copy.py", overrides=sizes, devices="cpu", out="copied")
    assert frame["mAP"][0] == pytest.approx(frame["mAP"][1])


def test_an_old_name_gives_the_very_same_module():
    for old, new in MOVED.items():
        if not old.endswith("candidates"):  # it registers methods
            assert importlib.import_module(old) is importlib.import_module(new)
