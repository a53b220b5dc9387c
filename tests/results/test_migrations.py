"""What the releases stored opens whole, resumes, and scores as it did. These tests stay for good.

They use only commands, public names and the documented files, so that they hold however the code is arranged.
"""

import csv
import json
import os
import re
import runpy
import shutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit

import plbench
from tests.helpers import PROJECT, run_process

UPGRADE_FLAGS = {
    r"--tune |tuned-suite\.toml": "--searches 1",
    r"--recipe probe|\.npz|winners\.toml": "--set standardise=true",
}
"""For each pattern in an old command, the flags that CHANGELOG.md tells its user to add, to keep the old cells."""


def read_release(name):
    folder = PROJECT / "tests/release" / name
    commands = {key: value for key, value in runpy.run_path(str(folder / "commands.py")).items() if key.isupper()}
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    return SimpleNamespace(name=name, folder=folder, expected=expected, **commands)


FIRST, SECOND = read_release("64e3450"), read_release("4323f4e")


def cases(table, releases=(FIRST, SECOND)):
    """A case for each entry of this table in the releases' commands.py."""
    return [
        pytest.param(release, key, id=f"{release.name}: {key}")
        for release in releases
        for key in getattr(release, table)
    ]


@pytest.fixture
def release():
    """For a test that is not given another."""
    return SECOND


@pytest.fixture(autouse=True)
def project(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release.folder / "project", tmp_path / "project"))
    yield
    sys.modules.pop("my_helpers", None)


@pytest.fixture
def succeed(command):
    """Runs a line of arguments that must succeed. Gives its standard output and its messages."""

    def run(line):
        status, output, messages = command(*line.split())
        assert status == 0, messages
        return output, messages

    return run


@pytest.fixture
def run_again(succeed):
    """Repeats an old `plbench run` as the upgrade steps say. Gives its messages."""

    def run(arguments, out):
        line = f"run {arguments} --out {out}"
        added = [flags for pattern, flags in UPGRADE_FLAGS.items() if re.search(pattern, line)]
        return succeed(" ".join([line, *added]))[1]

    return run


def files(pattern="*"):
    """The content of the project's files that match, at any depth."""
    paths = (path for path in Path().rglob(pattern) if path.is_file())
    return {path: path.read_bytes() for path in paths if path.name != ".lock" and path.suffix != ".pyc"}


def changed(before):
    return [str(path) for path, content in before.items() if not path.exists() or path.read_bytes() != content]


def stored_work():
    """All but the files that a run keeps up to date: its winners, its tables' layouts and its submissions."""
    return {
        path: content
        for path, content in files().items()
        if path.name != "winners.toml" and path.parent.name not in ("suites", "slurm")
    }


def needs_the_releases_python(release):
    if sys.implementation.cache_tag != release.expected["python"]:
        pytest.skip(f"the plugin's fingerprint is of the bytecode of {release.expected['python']}")


def assert_reads_as(expected, results):
    expected = pd.DataFrame(**expected).set_index("id").sort_index()
    # Today's probe scales its features in another way, so the old cells name theirs.
    for options in expected.loc[expected["recipe"] == "probe", "options"]:
        options["standardise"] = True
    as_stored = pd.DataFrame(**json.loads(results.to_json(orient="split", index=False)))
    pd.testing.assert_frame_equal(as_stored.set_index("id").sort_index()[expected.columns], expected)


@pytest.mark.parametrize(("release", "view"), cases("FRAMES"))
def test_results_read_as_they_did(release, view, capsys):
    (folder, arguments), before = release.FRAMES[view], files()
    assert_reads_as(release.expected["frames"][view], plbench.load_results(folder, **arguments))
    assert "damaged" not in capsys.readouterr().err
    assert not changed(before)


@pytest.mark.parametrize(("release", "arguments"), cases("LEADERBOARDS"))
def test_leaderboards_keep_their_columns_and_numbers(release, arguments, succeed):
    def numbers(lines, as_released=False):
        # In the releases, a suite had no table of differences.
        rows = [row for row in csv.DictReader(lines) if not re.match("suite: .* minus ", row["table"])]
        for row in rows:
            if " minus " in row["table"]:  # the releases left these two empty
                row["std"] = row["seeds"] = ""
        places = [[row[name] for name in ("table", "section", "weights", "column")] for row in rows]
        ranks = [(place, int(row["rank"] or 0)) for place, row in zip(places, rows, strict=True)]
        for row, (place, rank) in zip(rows, ranks, strict=True):
            if as_released and rank:  # they left no gap after a tie
                row["rank"] = str(1 + sum(other == place and 0 < ahead < rank for other, ahead in ranks))
        kept = ("section", "row", "weights", "column", "value", "std", "seeds", "rank", "cells")
        return sorted([row[name] for name in kept] for row in rows)

    expected, before = release.expected[f"leaderboard {arguments}"], files()
    output, _ = succeed(f"leaderboard {arguments} --format csv --known-only")  # as the releases ranked
    assert output.startswith(expected[0])
    assert numbers(output.splitlines()) == numbers(expected, as_released=True) != []
    assert not changed(before)


def test_old_runs_pack_to_the_same_results(succeed):
    succeed(SECOND.PACK.replace("packed/", ""))
    assert_reads_as(SECOND.expected["frames"]["pack"], plbench.load_results("all.records.xz"))


@pytest.mark.parametrize("release", [FIRST], ids=[FIRST.name])
def test_no_finished_cell_of_a_built_in_method_trains_again(release, run_again):
    before, records = stored_work(), files("record.json")
    for arguments in release.FINISHED.values():
        if "--plugin" not in arguments:
            assert " 0 to run" in run_again(arguments, "runs")
    assert not changed(before) and files("record.json").keys() == records.keys()
    assert_reads_as(release.expected["frames"]["last"], plbench.load_results("runs"))


@pytest.mark.parametrize("out", SECOND.FINISHED)
def test_no_finished_cell_or_trial_trains_again(out, run_again):
    if "mine.py" in SECOND.FINISHED[out]:
        needs_the_releases_python(SECOND)
    before, records = stored_work(), files("record.json")
    assert " 0 to run" in run_again(SECOND.FINISHED[out], out)
    assert not changed(before) and files("record.json").keys() == records.keys()
    assert_reads_as(SECOND.expected["frames"][out], plbench.load_results(out))


def test_another_seed_of_an_old_search_needs_no_trial(run_again):
    trials, old = files("tuning/cells/*/record.json"), plbench.load_results("tuned")
    run_again(SECOND.FINISHED["tuned"].replace("--seeds 0,1", "--seeds 0-2"), "tuned")
    assert files("tuning/cells/*/record.json") == trials
    results = plbench.load_results("tuned")
    assert set(old["id"]) < set(results["id"])
    # The release trained this seed with the same winners.
    from_winners = plbench.load_results("from-winners").set_index("method")
    added = results.query("seed == 2").set_index("method")
    assert added["options"].to_dict() == from_winners["options"].to_dict()


def last_logits(cell):
    with np.load(cell / "scores.npz") as arrays:
        return arrays[max(name for name in arrays if name.startswith("test/raw/"))]


def by_condition(uninterrupted):
    """Without the ids, since a plugin's cell of 64e3450 may start again under another."""
    grouped = {}
    for cell, logits in uninterrupted.items():
        grouped.setdefault(cell.rpartition("-")[0], []).append(np.array(logits))
    return grouped


@pytest.mark.parametrize(("release", "out"), cases("STOPPED"))
def test_a_stopped_run_ends_with_the_scores_of_an_uninterrupted_one(release, out, run_again):
    stopped = list(Path(out).glob("cells/*"))
    run_again(release.STOPPED[out], out)
    finished, expected = plbench.load_results(out), by_condition(release.expected["uninterrupted"])
    assert list(finished["status"]) == ["done"] * len(stopped)
    for cell in map(Path, finished["folder"]):
        logits = last_logits(cell)
        assert min(abs(logits - other).max() for other in expected[cell.name.rpartition("-")[0]]) < 1e-3, cell.name


def shift_the_weights(checkpoint):
    state = torch.load(checkpoint, weights_only=True)
    state["weights"] = {
        name: tensor + 1 if name.endswith("bias") else tensor for name, tensor in state["weights"].items()
    }
    torch.save(state, checkpoint)


@pytest.mark.parametrize(
    ("release", "out"),
    [pytest.param(FIRST, "stopped-features", id=f"{FIRST.name}: stopped-features"), *cases("STOPPED", [SECOND])],
)
def test_a_stopped_run_goes_on_from_its_checkpoints(release, out, run_again):
    """Starting again would also give the right scores, so here the checkpoints hold other weights."""
    cells = list(Path(out).glob("cells/role-*" if release is FIRST else "cells/*"))
    assert cells
    for cell in cells:
        shift_the_weights(cell / "checkpoint.pt")
    run_again(release.STOPPED[out], out)
    for cell in cells:
        assert abs(last_logits(cell) - release.expected["uninterrupted"][cell.name]).max() > 0.1, cell.name


@pytest.mark.parametrize("out", SECOND.STOPPED_SEARCH)
def test_a_stopped_search_keeps_its_trials_and_finds_the_same_winner(out, run_again):
    finished = files(f"{out}/tuning/cells/*/record.json")
    stopped = [path.parent for path in files(f"{out}/tuning/cells/*/checkpoint.pt")]
    messages = run_again(SECOND.STOPPED_SEARCH[out], out)
    assert finished and not changed(finished) and "damaged" not in messages
    assert stopped and all((trial / "record.json").exists() for trial in stopped)
    assert len(files(f"{out}/tuning/cells/*/record.json")) == 6  # its budget, so none ran again under another id
    (winner,) = tomllib.loads(Path(out, "winners.toml").read_text())["winners"]
    assert winner["values"] == SECOND.expected["uninterrupted winners"][out][0]["values"]
    (cell,) = map(Path, plbench.load_results(out)["folder"])
    title = cell.name.rpartition("-")[0]  # it had not begun, so it has an id of today
    (expected,) = (logits for name, logits in SECOND.expected["uninterrupted"].items() if name.startswith(title))
    np.testing.assert_allclose(last_logits(cell), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("release", "out", "arguments"),
    [(FIRST, "queued", FIRST.QUEUED), *((SECOND, *entry) for entry in SECOND.QUEUED.items())],
    ids=[FIRST.name, *SECOND.QUEUED],
)
def test_queued_cells_are_not_submitted_again(out, arguments, run_again, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    for name, body in {"squeue": "echo 4101", "sbatch": "exit 1", "srun": "exit 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert "2 running or queued, 0 failed, 0 missing" in run_again(arguments, out)


@pytest.mark.parametrize("folder", SECOND.MODELS)
def test_a_model_scores_and_tags_as_it_did(folder):
    expected, before = SECOND.expected["models"][folder], files()
    model = plbench.load_model(folder, device="cpu")
    tagged = model.predict(SECOND.MODELS[folder][1])
    np.testing.assert_allclose(tagged[model.classes], expected["scores"], atol=1e-4)
    assert list(tagged["tags"]) == expected["tags"] and model.thresholds == expected["thresholds"]
    assert not changed(before)


def scores_of_export(succeed, arguments, inputs):
    before = files()
    succeed(f"export {arguments} --devices cpu --out exported")
    assert not changed(before)
    model = plbench.load_model("exported", device="cpu")
    return model.predict(inputs)[model.classes].to_numpy()


def assert_same_but_for_calibration(scores, expected):
    """A new export is calibrated anew, so each class's earlier log odds are a rising line of today's."""
    for now, then in zip(logit(scores).T, np.transpose(expected), strict=True):
        slope, offset = np.polyfit(now, logit(then), 1, w=then * (1 - then))
        np.testing.assert_allclose(expit(slope * now + offset), then, atol=1e-3)
        assert slope > 0


@pytest.mark.slow
@pytest.mark.parametrize("arguments", SECOND.EXPORTS)
def test_an_old_run_exports_the_model_that_it_did(arguments, succeed):
    if arguments == "carried":
        needs_the_releases_python(SECOND)
    scores = scores_of_export(succeed, arguments, SECOND.EXPORTS[arguments])
    assert_same_but_for_calibration(scores, SECOND.expected["exports"][arguments])


@pytest.mark.parametrize("folder", SECOND.MODELS)
def test_the_run_of_an_old_model_exports_it_again(folder, succeed):
    scores = scores_of_export(succeed, *SECOND.MODELS[folder])
    assert_same_but_for_calibration(scores, SECOND.expected["models"][folder]["scores"])


@pytest.mark.parametrize("release", [FIRST], ids=[FIRST.name])
def test_a_cell_of_a_moved_project_exports(release, succeed):
    cell = plbench.load_results("runs").query("method == 'splc'")["id"].iloc[0]
    succeed(f"export runs --cell {cell} --devices cpu --out model")
    assert json.loads(Path("model/model.json").read_text())["provenance"]["checks"]["from_record"] < 1e-3


def suggested(rows):
    return {(Path(row["image"]).name, row["class"], row["suggested"]) for row in rows}


def suggest(succeed, file):
    succeed(f"{SECOND.SUGGEST} --out {file}")
    return suggested(csv.DictReader(Path(file).read_text(encoding="utf-8-sig").splitlines()))


def test_an_old_run_suggests_from_its_old_folds_and_repeats_no_rejected_suggestion(succeed):
    expected = {kind: suggested(rows) for kind, rows in SECOND.expected["suggestions"].items()}
    before, records = stored_work(), files("record.json")
    suggestions = suggest(succeed, "again.csv")
    # Today's calibration is less ready to doubt a label.
    assert suggestions <= expected["afterwards"] and len(suggestions) > len(expected["afterwards"]) / 2
    assert suggestions.isdisjoint(expected["rejected"])
    assert not changed(before) and files("record.json").keys() == records.keys()
    Path("colours/labels.rejected.json").unlink()
    assert suggest(succeed, "all.csv") == suggestions | expected["rejected"]


def test_an_old_review_merges_as_it_did(succeed):
    succeed("merge colours/labels.csv review.csv --out colours/labels-3.csv")
    assert Path("colours/labels-3.csv").read_bytes() == Path("colours/labels-2.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST], ids=[FIRST.name])
def test_a_script_with_every_public_name_runs(release):
    result = run_process(sys.executable, "script.py", PROJECT / "tests/expected/model-v1")
    assert result.returncode == 0, result.stderr
    printed, expected = json.loads(result.stdout), dict(release.expected["script"])
    assert printed.pop("scores") == pytest.approx(expected.pop("scores"), abs=1e-4)
    assert printed == expected
