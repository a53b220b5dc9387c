"""Status 0 means that the work is done, and no command costs the user a file."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import plbench
from tests.helpers import PLBENCH, PROBE, PROJECT, TINY, flags, tiny_grid, write_plugin

TABLE = ["--methods", "an", "--recipe", "probe", "--backbone", "small-cnn", "--devices", "cpu"]
TABLE += flags({"image_size": 32, "epochs": 2})


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project():
    return Path(shutil.copytree(PROJECT / "tests/release/64e3450/project/photos", "project/photos")).parent


@pytest.mark.parametrize("suffix", ["csv", "md", "tex", "html"])
def test_a_leaderboard_replaces_only_a_leaderboard(command, suffix):
    shutil.copytree(PROJECT / "tests/release/64e3450/project/packed", "runs")
    for _ in range(2):
        assert command("leaderboard", "--out", f"board.{suffix}")[0] == 0
    Path(f"labels.{suffix}").write_text("image,cat\na.jpg,1\n")
    status, _, errors = command("leaderboard", "--out", f"labels.{suffix}")
    assert status == 2 and "is kept" in errors and Path(f"labels.{suffix}").read_text() == "image,cat\na.jpg,1\n"


def test_no_other_command_replaces_a_users_file(command, project):
    shutil.copytree(PROJECT / "tests/release/64e3450/project/packed", "runs")
    Path("mine.toml").write_text("version = 1")
    for name, *arguments in (
        ("project/photos/00.png", "inspect", "shapes", "--picture"),
        ("project/photos/labels.csv", "pack", "runs", "--out"),
        ("mine.toml", "run", "--methods", "an", "--save"),
    ):
        before = Path(name).read_bytes()
        status, _, errors = command(*arguments, name)
        assert status == 2 and "is kept" in errors and Path(name).read_bytes() == before


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda loss: exit(0), "sys.exit(0)"),
        (lambda loss: (torch.set_grad_enabled(False), loss)[1], "switches gradients off"),
        (
            lambda loss: loss * 0 / 0,
            "nan at step 0 (epoch 0); look for 0/0 or log(0) in it or its gradient with `plbench check a-fault`",
        ),
    ],
    ids=["exit", "no gradients", "0/0"],
)
def test_a_loss_that_misbehaves_fails_alone_and_says_how(fault, reason, arguments):
    plbench.register_method("a-fault")(lambda logits, labels: fault(logits.sum()))
    frame = tiny_grid("runs", "a-fault,an,ll-cp", overrides={"epochs": 1}, **arguments)
    assert list(frame["status"]) == ["failed", "done", "done"] and reason in frame["reason"][0]


def test_a_plugin_that_exits_as_it_is_imported_is_refused(command):
    status, _, errors = command("run", "--methods", "an", "--plugin", write_plugin(".", "raise SystemExit(0)"))
    assert status == 2 and "failed to load at line 4" in errors


@pytest.mark.slow
@pytest.mark.parametrize("both", [True, False], ids=["messages and table", "table"])
def test_a_closed_pipe_never_hides_unfinished_work(both):
    plugin = write_plugin(".", "plbench.register_method('broken')(lambda logits, labels: 1 / 0)")
    arguments = ["run", "--methods", "an" if both else "broken", "--settings", "bdl", "--plugin", plugin, *flags(TINY)]
    reading, writing = os.pipe()
    os.close(reading)
    status = subprocess.run([*PLBENCH, *arguments], stdout=writing, stderr=writing if both else None).returncode
    os.close(writing)
    assert status == (141 if both else 1)


@pytest.mark.slow
def test_after_an_edit_is_undone_export_and_suggest_work(command, project):
    table = project / "photos/labels.csv"
    original = table.read_text()
    for text in (original, original.replace(",1\n", ",-1\n", 1), original):
        table.write_text(text)
        assert command("run", "--datasets", table, *TABLE)[0] == 0
    assert command("export", "--out", "model")[0] == 0
    assert command("suggest", "runs", "--out", "review.csv", "--folds", 2, "--devices", "cpu")[0] == 0


@pytest.mark.slow
def test_a_copy_of_a_project_exports_from_its_own_table(command, project):
    assert command("run", "--datasets", project / "photos/labels.csv", *TABLE, "--out", project / "runs")[0] == 0
    shutil.copytree(project, "copy")
    (project / "photos/labels.csv").write_text("image,cat\n00.png,1\n01.png,0\n")
    status, _, errors = command("export", "copy/runs", "--out", "model")
    assert status == 0, errors
    assert json.loads(Path("model/model.json").read_text())["classes"] == ["red", "green", "blue"]


@pytest.mark.slow
def test_what_a_killed_export_or_prediction_left_is_cleared_by_the_next(command, project):
    command("run", "--datasets", project / "photos/labels.csv", *TABLE)
    Path(".model.0123abcd.tmp").mkdir()
    Path(".model.0123abcd.tmp/model.json").touch()
    Path(".tags.csv.0123abcd.tmp").touch()
    Path(".model.notes").touch()
    assert command("export", "--out", "model")[0] == 0
    assert command("predict", "model", project / "photos/00.png", "--out", "tags.csv")[0] == 0
    assert [path.name for path in Path().glob(".*")] == [".model.notes"]


def test_a_draft_that_is_being_written_is_left_alone():
    from plbench.base.files import output_file

    with output_file(Path("tags.csv")) as first:
        with output_file(Path("tags.csv")) as second:
            second.write(b"second")
        first.write(b"first")
    assert Path("tags.csv").read_text() == "first"


def test_sweeping_a_settings_option_gets_the_true_reason(command):
    status, _, errors = command("run", "--methods", "an", "--settings", "bdl", "--sweep", "bdl.per_image=1,2")
    assert status == 2 and "it changes the labels" in errors and "--set bdl.per_image=VALUE" in errors


@pytest.mark.parametrize(
    "argument",
    [{"recipe": 3}, {"out": None}, {"seeds": True}, {"proportions": True}, {"plugins": 3}, {"launcher": 1}],
    ids=str,
)
def test_an_argument_of_the_wrong_type_is_bad_input(argument):
    with pytest.raises(plbench.InputError, match=next(iter(argument)).rstrip("s")):
        plbench.run_grid("an", **{"dry_run": True, **argument})
