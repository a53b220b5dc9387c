"""A run says why its cells ran and what is unfinished. Records say neither, and are never written again."""

import json
import shutil

import numpy as np
import pytest

import plbench
from plbench.launch.launcher import Launch
from plbench.results.reading import read_results
from plbench.results.runs import read_runs
from plbench.results.score_files import stored_groups
from plbench.results.spec import CellSpec
from tests.helpers import PROBE, tiny_grid

HELD_OUT = {"validation": 0.25}


def cell_files(out):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in out.glob("cells/*/*.*[nz]")}


def stop_after_one_cell(out, methods, **arguments):
    def train_one(launch, cells, train=Launch.train):
        train(launch, cells[:1])
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Launch, "train", train_one)
        tiny_grid(out, methods, **arguments)


def test_an_id_is_the_hash_of_the_stored_spec(tmp_path):
    tiny_grid(tmp_path, "selective,apl", tune=2, **PROBE)
    paths = list(tmp_path.glob("**/record.json"))
    assert len(paths) > 3
    for path in paths:
        record = json.loads(path.read_text())
        assert CellSpec.model_validate(record).hash == record["id"] == path.parent.name.rpartition("-")[2]


def test_a_cell_in_another_role_is_neither_trained_nor_written_again(tmp_path):
    """First as a first stage, then as a row, then as one trial of a sweep."""
    tiny_grid(tmp_path, "selective", overrides=HELD_OUT, **PROBE)
    before = cell_files(tmp_path)
    assert list(plbench.load_results(tmp_path)["method"]) == ["selective"] and len(before) == 6
    (row,) = tiny_grid(tmp_path, "ai", overrides=HELD_OUT, **PROBE)["id"]
    (lr,) = {result.recipe.values["lr"] for result in read_results([tmp_path])}
    assert cell_files(tmp_path) == before
    assert row in set(tiny_grid(tmp_path, "ai", overrides=HELD_OUT, sweep={"lr": [lr, lr / 2]}, **PROBE)["id"])
    assert before.items() < cell_files(tmp_path).items() and len(list(tmp_path.glob("cells/*"))) == 3


@pytest.mark.slow
def test_readers_say_what_a_stopped_run_lacks_and_export_does_not_choose(tmp_path, command):
    runs, arguments = tmp_path / "runs", {"seeds": [0, 1, 2], "overrides": HELD_OUT, **PROBE}
    stop_after_one_cell(runs, "an,apl,asl", **arguments)
    lacks = "lacks 8 of its 9 cells"
    status, table, message = command("leaderboard", runs)
    assert status == 0 and lacks in table and lacks in message
    assert lacks in command("pack", runs, "--out", tmp_path / "part.records.xz")[2]
    assert lacks in command("leaderboard", tmp_path / "part.records.xz")[1]
    status, _, message = command("export", runs, "--out", tmp_path / "model")
    assert status == 2 and lacks in message and not (tmp_path / "model").exists()
    (finished,) = plbench.load_results(runs)["id"]
    assert command("export", runs, "--cell", finished, "--out", tmp_path / "model")[0] == 0

    tiny_grid(runs, "an,apl,asl", **arguments)
    assert "Unfinished" not in "".join(command("leaderboard", runs)[1:])
    assert command("export", runs, "--out", tmp_path / "chosen")[0] == 0


def test_a_later_run_takes_over_from_a_stopped_one(tmp_path, command):
    stop_after_one_cell(tmp_path, "an,apl", **PROBE)
    tiny_grid(tmp_path, "an,apl", overrides={"epochs": 2}, **PROBE)
    assert "Unfinished" not in "".join(command("leaderboard", tmp_path)[1:])


def test_a_tuned_command_leaves_one_run(tmp_path):
    for _ in range(2):
        tiny_grid(tmp_path, "an", tune=2, **PROBE)
        (run,) = read_runs(tmp_path)
        assert run.has_ended and all(listing.cell and listing.tuning for listing in run.cells)


def test_a_stopped_search_is_unfinished_too(tmp_path, command):
    tiny_grid(tmp_path, "an", tune=2, **PROBE)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Launch, "search", lambda *_: 1 / 0)
        tiny_grid(tmp_path, "an,apl", tune=2, **PROBE)
    assert "apl" in command("leaderboard", tmp_path)[2].partition("Unfinished")[2]


def test_a_file_of_scores_is_not_called_a_damaged_pack(tmp_path, command):
    tiny_grid(tmp_path, "an", **PROBE)
    (tmp_path / "scores.csv").write_text("image,cat\na.jpg,0.5\n")
    status, _, message = command("leaderboard", tmp_path, tmp_path / "scores.csv")
    assert status == 2 and "neither a results folder nor a pack" in message and "remove" not in message


def test_the_groups_of_test_images_are_stored_for_the_bootstrap(tmp_path):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 4)
    split = np.where(groups < 15, "train", "test")
    features, labels = rng.normal(size=(80, 5)), rng.choice([-1, 1], (80, 3))
    np.savez(tmp_path / "vectors.npz", features=features, labels=labels, group=groups, split=split)
    plbench.run_grid("an", datasets=tmp_path / "vectors.npz", overrides={"epochs": 1}, out=tmp_path / "runs")
    stored = stored_groups(read_results([tmp_path / "runs"])[0])
    assert ((stored[:, None] == stored) == (groups[60:, None] == groups[60:])).all()


def test_cells_that_were_copied_without_their_run_still_open(tmp_path):
    tuned = tiny_grid(tmp_path, "an", tune=2, **PROBE)
    shutil.rmtree(tmp_path / "runs")
    assert list(plbench.load_results(tmp_path)["mAP"]) == list(tuned["mAP"])
