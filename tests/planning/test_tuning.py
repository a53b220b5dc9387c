"""`--tune`: searches for each method and condition, whose winners the seeds then train with."""

import json
import math
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch.nn.functional as F

import plbench
from plbench.datasets.shapes import shapes
from plbench.planning.proposals import Optimiser
from plbench.results.reading import read_results
from plbench.results.reproduce import command_for
from plbench.results.selection import partial_criteria
from plbench.training.cohort import Cohort
from tests.boards import without_details
from tests.helpers import PROBE, TINY, assert_same_scores, flags, tiny_grid

SIZES = {"shapes.train_images": 120, "shapes.test_images": 21, "batch_size": 48, "epochs": 3}
TUNED = {"tune": 8, "searches": 1, "seeds": "0-1", "overrides": SIZES, **PROBE}
FLAGS = ["--recipe", "probe", "--backbone", "small-cnn", "--devices", "cpu", *flags({**SIZES, "image_size": 32})]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    return out, tiny_grid(out, "an,apl,selective", **TUNED)


def search(score, space, defaults, seed, rounds=(5, 3, 3, 2)):
    optimiser = Optimiser(space, defaults, seed, lambda point: True)
    tried = optimiser.first(rounds[0])
    for count in rounds[1:]:
        tried += optimiser.further(tried, list(map(score, tried)), count)
    assert len({repr(point) for point in tried}) == len(tried) and tried[0] == defaults
    return max(tried, key=score)


@pytest.mark.parametrize("peak", [1e-4, 1e-3, 6e-3], ids=["low", "high", "past the edge"])
def test_thirteen_trials_find_a_learning_rate_and_a_hyperparameter(peak):
    def score(point):
        return 50 - 8 * math.log10(point["lr"] / peak) ** 2 - 10 * (point["m.tau"] - 0.7) ** 2

    space, defaults = {"lr": (3e-5, 3e-3, "log"), "m.tau": (0.0, 1.0)}, {"lr": 3e-4, "m.tau": 0.3}
    assert np.median([score(search(score, space, defaults, seed)) for seed in range(7)]) > 49.7


def test_choices_and_whole_numbers_stay_what_they_are_and_a_small_space_runs_out():
    space, defaults = {"m.kind": ["a", "b"], "m.k": (1, 3)}, {"m.kind": "a", "m.k": 1}
    best = search(lambda point: 5 + (point["m.kind"] == "b") - abs(point["m.k"] - 2), space, defaults, 0)
    assert best == {"m.kind": "b", "m.k": 2}


def test_soft_recall_is_its_definition():
    rng = np.random.default_rng(0)
    scores, visible = (
        rng.normal(size=(200, 3)),
        rng.choice(np.array([1, -1, 0], np.int8), (200, 3), p=[0.02, 0.1, 0.88]),
    )
    ranks = (scores[None] >= scores[:, None]).sum(axis=1)
    by_class = [ranks[visible[:, at] == 1, at] for at in range(3)]
    expected = 100 * np.mean([np.mean(1 / (1 + found / max(4, len(found)))) for found in by_class if len(found)])
    assert partial_criteria(scores, visible)["soft_recall"] == pytest.approx(expected)


def test_every_seed_trains_on_all_images_with_the_one_winner(tuned):
    out, frame = tuned
    pd.testing.assert_frame_equal(plbench.load_results(out), frame)
    assert frame[["method", "seed", "chosen"]].to_numpy().tolist() == [
        [name, seed, True] for name in ("an", "apl", "selective") for seed in (0, 1)
    ]
    assert frame["options"][2] == frame["options"][3] and "apl.tau_top" in frame["options"][2]
    assert {record.mask.validation_images for record in read_results([out])} == {0}


def test_trials_have_equal_budgets_other_seeds_and_no_sight_of_test_or_hidden_labels(tuned):
    trials = read_results([tuned[0] / "tuning"])
    for method in ("an", "apl", "selective"):
        epochs = sum(len(record.epochs) for record in trials if record.method.name == method)
        assert 7 * 3 < epochs <= 8 * 3
    assert len({record.seed for record in trials}) == 2 and min(record.seed for record in trials) > 1
    assert not any(item.test or "clean_mAP" in item.validation for record in trials for item in record.evaluations)
    kept = [name for path in tuned[0].glob("tuning/cells/*/scores.npz") for name in np.load(path)]
    assert sorted(set(kept)) == ["validation/ema/2", "validation/raw/2"] and len(kept) == 3 * 2 * 2


def test_the_test_split_has_no_say(tuned, tmp_path):
    source = shapes(train_images=120, test_images=21)
    other = plbench.Split(source.test.images[::-1], -source.test.labels)
    plbench.register_dataset("other", family="shapes")(
        lambda: plbench.Dataset(source.classes, source.train, other, source.blocks)
    )
    values = {"batch_size": 48, "epochs": 3, "image_size": 32}
    frame = plbench.run_grid(
        "apl", "bdl", datasets="other", tune=8, overrides=values, devices="cpu", out=tmp_path, **PROBE
    )
    assert frame["options"][0].items() <= tuned[1]["options"][2].items()


def test_a_stopped_search_resumes_to_the_same_result_whatever_else_is_in_the_grid(tuned, tmp_path, monkeypatch):
    begin, epochs = Cohort.begin_epoch, iter(range(100))

    def begin_or_stop(self, epoch):
        if next(epochs) == 4:
            raise KeyboardInterrupt
        begin(self, epoch)

    monkeypatch.setattr(Cohort, "begin_epoch", begin_or_stop)
    with pytest.raises(KeyboardInterrupt):
        tiny_grid(tmp_path, "apl", **TUNED)
    assert list(tiny_grid(tmp_path, "apl", **TUNED)["id"]) == list(tuned[1]["id"][2:4])
    assert_same_scores(tmp_path, tuned[0], atol=1e-5)


def test_another_tune_seed_draws_anew_and_the_latest_search_is_shown(tmp_path):
    # Every search also tries the defaults. These fail, so that two searches cannot both end with them.
    @plbench.register_method("drawn", search={"weight": (0.1, 1.0)})
    def drawn(logits, labels, weight: float = 0.0):
        return (1 / weight * F.softplus(-logits * labels) * labels.abs()).sum()

    frames = [tiny_grid(tmp_path, "drawn", **{**TUNED, "seeds": [0]}, tune_seed=seed) for seed in (0, 1, 0)]
    assert all(frame["status"][0] == "done" for frame in frames)
    assert frames[0]["id"][0] == frames[2]["id"][0] != frames[1]["id"][0]
    assert list(plbench.load_results(tmp_path)["id"]) == list(frames[0]["id"])


def test_hopeless_trials_are_pruned_and_their_steps_buy_others(tmp_path):
    @plbench.register_method("cliff", search={"sign": [1, -1, -2, -3, -4, 2, "broken"]})
    def cliff(logits, labels, sign: int | str = 1):
        return (sign * 1.0 * F.softplus(-logits * labels) * labels.abs()).sum()

    frame = tiny_grid(tmp_path, "cliff", "full", tune=12, overrides={**SIZES, "lr": 0.1}, **PROBE)
    trials = read_results([tmp_path / "tuning"])
    assert frame["options"][0]["cliff.sign"] in (1, 2) and frame["status"][0] == "done"
    assert {len(record.epochs) for record in trials if record.status == "pruned"} == {0, 1}


def test_a_fault_of_the_machine_halts_a_search_and_is_not_taken_for_a_bad_trial(tmp_path, command, monkeypatch):
    arguments = ["run", "--methods", "an", "--settings", "bdl", "--tune", 2, *FLAGS, "--out", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr(Cohort, "begin_epoch", lambda *_: (tmp_path / "no-such-disk").read_bytes())
        status, output, _ = command(*arguments)
    assert status == 1 and "a trial of its search failed" in output and not (tmp_path / "winners.toml").exists()
    assert command(*arguments)[0] == 0


def test_the_winners_can_be_reused_edited_and_taken_to_another_recipe(tuned, tmp_path, command):
    out, frame = tuned
    status, _, errors = command("run", "--suite", out / "winners.toml", "--out", out, "--devices", "cpu")
    assert status == 0 and "6 already finished, 0 to run" in errors
    text = (out / "winners.toml").read_text()
    winners = {winner["method"]: winner["values"] for winner in tomllib.loads(text)["winners"]}
    assert winners["apl"]["tau_top"] == frame["options"][2]["apl.tau_top"]

    (edited := tmp_path / "mine.toml").write_text(
        text.replace(f"tau_top = {winners['apl']['tau_top']}", "tau_top = 0.777")
    )
    found = plbench.run_grid("apl", suite=edited, seeds=[0], recipe="demo", devices="cpu", out=tmp_path)
    assert found["options"][0]["apl.tau_top"] == 0.777 and "lr" not in found["options"][0]
    assert "values from a file of winners" in command("leaderboard", tmp_path)[1]


def test_no_caption_says_that_validation_chose_a_tuned_cells_epoch(tuned, command):
    for name in ("leaderboard", "compare"):
        status, output, _ = command(name, tuned[0], "--select", "partial-validation")
        assert status == 0 and "Last epoch" in output and "Epoch chosen" not in output
        status, _, errors = command(name, tuned[0], "--select", "clean-validation")
        assert status == 2 and "held none out. Use --select last" in errors


@pytest.mark.slow
def test_fitted_thresholds_and_the_choice_of_an_export_take_their_validation_from_the_search(tuned, tmp_path, command):
    out, frame = tuned
    fitted = plbench.load_results(out, "partial-validation", threshold="fitted")
    assert list(fitted["mAP"]) == list(frame["mAP"]) and fitted["OF1"].notna().all()
    status, _, errors = command("export", out, "--out", tmp_path / "model")
    assert status == 0 and "the last trial of tuning" in errors, errors
    about = json.loads((tmp_path / "model/model.json").read_text())["provenance"]
    assert "held out" in about["calibrated_on"] and about["checks"]["from_record"] < 1e-3


def test_a_tuned_cells_command_gives_that_cell(tuned, command):
    record = read_results([tuned[0]])[-1]
    errors = command(*shlex.split(command_for(record))[1:], "--out", tuned[0], "--devices", "cpu")[2]
    assert "1 already finished, 0 to run" in errors


def test_a_suite_and_a_dry_run_can_be_tuned(tmp_path, command):
    (suite := tmp_path / "suite.toml").write_text(
        "version = 2\ndatasets = 'shapes'\nsettings = 'bdl'\nrows = ['an']\ntune = 2"
    )
    arguments = ["run", "--suite", suite, *FLAGS, "--out", tmp_path / "runs"]
    assert "up to 2 trials" in command(*arguments, "--dry-run")[1] and not (tmp_path / "runs").exists()
    status, output, _ = command(*arguments)
    assert status == 0 and "missing" not in output
    assert without_details(command("leaderboard", tmp_path / "runs")[1]) == output
    assert "0 to run" in command(*arguments, "--dry-run")[1]


def test_a_dry_run_promises_no_learning_rate_to_a_solved_method(tmp_path, command):
    grid = ["--methods", "an,ridge", "--settings", "bdl", "--recipe", "probe", "--backbone", "small-cnn", "--tune", "2"]
    lines = command("run", *grid, *FLAGS, "--out", tmp_path, "--dry-run")[1].splitlines()
    trained, solved = (next(line for line in lines if f"| {name} " in line) for name in ("an", "ridge"))
    assert "lr=to tune" in trained and "lr=" not in solved and "ridge.penalty=to tune" in solved


@pytest.mark.slow
def test_workers_find_the_same_winners(tuned, tmp_path):
    assert list(tiny_grid(tmp_path, "an,apl,selective", devices="cpu,cpu", **TUNED)["id"]) == list(tuned[1]["id"])


@pytest.mark.slow
def test_a_method_may_have_a_learning_rate_of_its_own_and_is_still_ranked(tmp_path, command):
    frame = tiny_grid(tmp_path / "own", "an,apl", overrides={"apl.lr": 0.05}, **PROBE)
    assert frame["mAP"][0] == tiny_grid(tmp_path / "usual", "an", **PROBE)["mAP"][0]
    assert frame["mAP"][1] == tiny_grid(tmp_path / "all", "apl", overrides={"lr": 0.05}, **PROBE)["mAP"][0]
    table = command("leaderboard", tmp_path / "own")[1]
    assert table.count("###") == 1 and "APL (lr=0.05)" in table and "set for one method alone: apl lr" in table
    assert command("export", tmp_path / "own", "--method", "apl", "--out", tmp_path / "model")[0] == 0

    frame = tiny_grid(tmp_path / "tuned", "an,apl", overrides={"apl.lr": 0.05}, tune=2, **PROBE)
    assert frame["options"][1]["lr"] == 0.05 and command("leaderboard", tmp_path / "tuned")[1].count("###") == 1


def test_a_methods_own_option_wins_over_the_recipe_value_of_its_name(tmp_path):
    plbench.register_method("mine")(lambda logits, labels, lr=1.0: lr * logits.sum())
    tiny_grid(tmp_path, "mine", overrides={"mine.lr": 0.5, "epochs": 1})
    (record,) = read_results([tmp_path])
    assert (record.method.options["lr"], record.recipe.values["lr"]) == (0.5, 0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tune", 4, "--trials", 4], "Keep one"),
        (["--tune-seed", 1], "Add --tune"),
        (["--tune", 4, "--set", "validation=0"], "validation images"),
        (["--tune", 4, "--sweep", "image_size=16,32"], "cannot vary image_size"),
        (["--set", "an.backbone=resnet18"], "Run it apart"),
    ],
)
def test_bad_tuning_is_refused(tmp_path, command, arguments, message):
    status, _, errors = command("run", "--methods", "an", *flags(TINY), *arguments, "--out", Path(tmp_path))
    assert status == 2 and message in errors


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    out = tmp_path_factory.mktemp("searched")
    return out, tiny_grid(out, "an,apl", tune=4, seeds="0-2", overrides=SIZES, **PROBE)


def test_by_default_each_seed_has_a_search_with_its_own_masks_and_draws(searched):
    results, trials = read_results([searched[0]]), read_results([searched[0] / "tuning"])
    by_method = {name: [item for item in results if item.method.name == name] for name in ("an", "apl")}
    assert [len({item.tuning.search for item in rows}) for rows in by_method.values()] == [3, 3]
    assert len({trial.seed for trial in trials}) == 3 * 2 == len({trial.mask.hash for trial in trials})
    # Both methods search on the same splits, so that their differences stay paired.
    splits = [{item.seed: item.tuning.split for item in rows} for rows in by_method.values()]
    assert splits[0] == splits[1] and len(set(splits[0].values())) == 3
    assert len({trial.recipe.values["lr"] for trial in trials if trial.method.name == "an"}) > 3


def test_seeds_are_dealt_among_the_searches_and_more_seeds_repeat_no_search(tmp_path):
    tiny_grid(tmp_path, "an", tune=2, searches=2, seeds="0-1", overrides=SIZES, **PROBE)
    trials = set(tmp_path.glob("tuning/cells/*"))
    tiny_grid(tmp_path, "an", tune=2, searches=2, seeds="0-4", overrides=SIZES, **PROBE)
    search_of = {item.seed: item.tuning.search for item in read_results([tmp_path])}
    assert search_of[0] == search_of[2] == search_of[4] != search_of[1] == search_of[3]
    assert set(tmp_path.glob("tuning/cells/*")) == trials


def test_two_tune_seeds_share_no_search(searched, tmp_path):
    tiny_grid(tmp_path, "an", tune=4, seeds="0-2", tune_seed=1, overrides=SIZES, **PROBE)
    first, second = ({trial.seed for trial in read_results([out / "tuning"])} for out in (searched[0], tmp_path))
    assert len(second) == 6 and not first & second


def test_the_file_of_winners_gives_each_seed_its_search_back(searched, tmp_path, command):
    out, frame = searched
    again = plbench.run_grid(suite=out / "winners.toml", devices="cpu", out=tmp_path)
    assert list(again["id"]) == list(frame["id"])
    table = command("leaderboard", out, "--baseline", "an")[1]
    assert "6 already finished" in command("run", "--suite", out / "winners.toml", "--out", out)[2]
    assert command("leaderboard", out, "--baseline", "an")[1] == table


def test_the_command_of_a_later_searchs_cell_gives_that_cell(searched, command):
    record = max(read_results([searched[0]]), key=lambda record: record.seed)
    errors = command(*shlex.split(command_for(record))[1:], "--out", searched[0], "--devices", "cpu")[2]
    assert "1 already finished, 0 to run" in errors


def test_tables_show_all_seeds_of_the_latest_command_whatever_its_searches(tmp_path):
    """The first search is the same for any number of them."""
    for searches in (1, 3, 1, 3):
        ran = tiny_grid(tmp_path, "an", tune=4, seeds=range(3), searches=searches, **PROBE)
        assert list(plbench.load_results(tmp_path)["id"]) == list(ran["id"]) and len(ran) == 3
