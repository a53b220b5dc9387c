"""One description of a grid stands behind the command line, `run_grid` and suite files."""

import argparse
import shutil
from pathlib import Path

import pandas as pd
import pytest

import plbench
from plbench.base.arguments import read_seeds
from plbench.suites.description import Grid
from plbench.tools import run_grid
from tests.boards import without_details
from tests.helpers import PROJECT, TINY, flags


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("mine.py", "my_helpers.py"):
        shutil.copy(PROJECT / "tests/release/64e3450/project" / name, name)
    shutil.copytree(PROJECT / "tests/release/64e3450/project/photos", "photos")


def test_the_flags_and_the_arguments_are_the_grids_fields():
    parser = argparse.ArgumentParser()
    run_grid.add_arguments(parser)
    of_flags = set(vars(parser.parse_args([])))
    assert of_flags == set(Grid.model_fields) - {"winners"}
    with pytest.raises(plbench.InputError, match="data_root"):
        plbench.run_grid("an", dataroot="data")


def test_seeds_are_numbers_and_ranges():
    assert read_seeds("7, 0-2,2 - 3") == [0, 1, 2, 3, 7] == read_seeds([7, "0-3"])
    with pytest.raises(plbench.InputError, match="lower end first"):
        read_seeds("9-0")


def test_a_saved_command_runs_the_same_cells_from_anywhere(command, monkeypatch, tmp_path):
    arguments = [
        "--plugin",
        "mine.py",
        "--methods",
        "weak-negative,an",
        "--datasets",
        "photos/labels.csv",
        "--seeds",
        "0-1",
    ]
    arguments += [
        "--recipe",
        "probe",
        "--backbone",
        "small-cnn",
        "--sweep",
        "weak-negative.weight=0.1,1",
        "--devices",
        "cpu",
    ]
    arguments += [*flags({"epochs": 1, "image_size": 8, "ema_decay": "none"}), "--baseline", "an"]
    status, output, _ = command(
        "run", *arguments, "--select", "partial-validation", "--out", "a", "--save", "x/exp.toml"
    )
    assert status == 0 and "minus AN" in output and "partial validation" in output
    monkeypatch.chdir("photos")
    status, again, errors = command("run", "--suite", "../x/exp.toml")
    assert (status, again) == (0, output) and "6 already finished, 0 to run" in errors
    frame = plbench.run_grid("an", suite="../x/exp.toml", seeds=[5], overrides={"epochs": 2}, out="b")
    assert frame[["method", "seed", "epoch", "select"]].to_numpy().tolist() == [["an", 5, 1, "partial-validation"]]


def test_a_table_and_the_rest_of_its_experiment_fit_in_one_file(command):
    Path("exp.toml").write_text("""
        version = 2
        plugins = ["mine.py"]
        datasets = ["photos/labels.csv"]
        settings = ["given"]
        rows = ["weak-negative", "an"]
        recipe = "probe"
        backbone = "small-cnn"
        set = { epochs = 1, image_size = 8 }
        seeds = "0-1"
        trials = 2
        baseline = "an"
        devices = "cpu"
    """)
    status, output, _ = command("run", "--suite", "exp.toml")
    assert status == 0 and "### exp" in output and "minus AN" in output and len(plbench.load_results("runs")) == 8
    assert without_details(command("leaderboard", "--suite", "exp")[1]) == output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("wandb = 'x'", "give --wandb"),
        ("methds = 'an'", "Did you mean methods"),
        ("suite = 'exp.toml'", "names itself"),
    ],
)
def test_a_bad_file_is_refused(command, line, message):
    Path("exp.toml").write_text(f"version = 2\n{line}")
    status, _, errors = command("run", "--suite", "exp.toml")
    assert status == 2 and message in errors and "exp.toml" in errors


def test_a_pack_can_be_handed_on(command):
    shutil.copytree(PROJECT / "tests/release/64e3450/project/runs", "runs")
    for _ in range(2):
        assert command("pack", "runs", "--out", "for-you.xz")[0] == 0
    packed, original = (
        plbench.load_results(name).set_index("id")["mAP"].sort_index() for name in ("for-you.xz", "runs")
    )
    pd.testing.assert_series_equal(packed, original, atol=1e-4)
    status, _, errors = command("leaderboard", "for-you.xz", "runs")
    assert status == 0 and "Conflict" not in errors


def test_a_given_value_wins_over_the_file_even_if_it_is_the_default():
    Path("grid.toml").write_text('version = 2\nmethods = "an"\nsettings = "bdl"\nlauncher = "slurm"\nout = "far"')
    results = plbench.run_grid(suite="grid.toml", launcher="local", out="runs", overrides=TINY, devices="cpu")
    assert list(results["status"]) == ["done"] and Path("runs/cells").is_dir() and not Path("far").exists()


def test_a_saved_grid_has_its_out_and_is_kept_once_edited(command):
    arguments = ["run", "--methods", "an", "--settings", "bdl", *flags(TINY), "--save", "grid.toml", "--dry-run"]
    assert command(*arguments, "--out", "elsewhere")[0] == 0
    assert command("run", "--suite", "grid.toml")[0] == 0 and Path("elsewhere/cells").is_dir()
    edited = Path("grid.toml").read_text() + "\n# Ask about the seeds.\n"
    Path("grid.toml").write_text(edited)
    status, _, message = command(*arguments)
    assert status == 2 and "--save" in message and Path("grid.toml").read_text() == edited
