"""The default comparison on a table: folds, the refit, and the calibrated model that is exported."""

import copy
import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import plbench
from plbench.leaderboards.tables.recommendation import recommend
from plbench.planning.building import CellBuilder
from plbench.planning.folds import validation_folds
from plbench.planning.inputs import hold_out
from plbench.planning.search import with_winners
from plbench.planning.shortlist import plan_shortlist
from plbench.results.best_model import choose
from plbench.results.reading import read_results
from plbench.results.rescoring import validation_split
from plbench.results.schema import Evaluation
from plbench.results.selection import RULES, best_challenger
from plbench.suites.description import Grid
from tests.tables import QUICK, printed_commands, rows_in, shapes_table

FLAGS = [*QUICK, "--set", "epochs=2", "--trials", "1"]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """The last class has one positive."""
    folder = tmp_path_factory.mktemp("compared")
    table, truth = shapes_table(folder, 150, blank=0.4)
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([f"{header},rare", *(f"{row},{int(not place)}" for place, row in enumerate(rows))]))
    values = {"backbone": "small-cnn", "image_size": 32, "epochs": 2}
    plbench.run_grid(datasets=table, overrides=values, trials=1, devices="cpu", out=folder / "runs")
    return table, folder / "runs", truth


@pytest.mark.parametrize("seed", range(4))
def test_folds_part_no_group_and_start_with_the_usual_validation_images(seed):
    rng = np.random.default_rng(seed)
    images, groups = rng.integers(0, 255, (60, 2, 2, 3), np.uint8), [f"g{n}" for n in rng.integers(25, size=60)]
    split = plbench.Split(images, np.ones((60, 1)), groups if seed % 2 else None)
    dataset = plbench.Dataset(["a"], split, plbench.Split(images[:1] + 1, np.ones((1, 1))))
    folds = validation_folds(dataset, seed)
    assert np.flatnonzero(folds == 0).tolist() == hold_out(dataset, 0.2, seed)[1].tolist()
    assert len(np.bincount(folds)) == 5 and np.bincount(folds).min() >= 9
    assert not seed % 2 or len(set(zip(groups, folds, strict=True))) == len(set(groups))


def test_the_incumbent_stands_unless_it_is_beaten_by_a_standard_error():
    incumbent, lucky, steady = [50, 60, 70, np.nan], [70, 52, 67, np.nan], [51, 61.5, 70.5, np.nan]
    assert (
        stats.ttest_rel(lucky[:3], incumbent[:3]).statistic < 1 < stats.ttest_rel(steady[:3], incumbent[:3]).statistic
    )
    assert best_challenger([lucky, incumbent], 1) == 1 and best_challenger([incumbent, lucky, steady], 0) == 2


@pytest.mark.parametrize(("best", "rounds"), [(3e-4, 1), (1.0, 3), (1e-9, 3)])
def test_the_search_goes_on_past_the_edge_where_its_best_lies(compared, tmp_path, best, rounds):
    grid = Grid.read({"datasets": [compared[0]], "overrides": {"backbone": "small-cnn", "image_size": 32}})
    request = next(item for item in plan_shortlist(grid, CellBuilder(tmp_path)) if item.cell.method.name == "an")
    asked = []

    def record(trial):
        validation = {"known_mAP": 90 - abs(np.log(trial.recipe.lr / best))}
        evaluations = [Evaluation(epoch=0, weights="raw", test={}, validation=validation)]
        return SimpleNamespace(status="done", evaluations=evaluations, folder=Path(trial.id), cost=None, epochs=[])

    def run(trials):
        asked.append(trials)
        return {trial.id: record(trial) for trial in trials}

    (chosen,) = with_winners([request], run)
    assert len(asked) == rounds and not any("test" in trial.stream_spec().parts for trial in asked[0])
    assert (3e-5 <= chosen.cell.recipe.lr <= 3e-3) == (rounds == 1)


def test_every_row_is_scored_once_and_the_winner_trains_on_all(compared, command):
    table, runs, _ = compared
    status, report, message = command("run", "--datasets", table, *FLAGS, "--out", runs)
    choice = choose(read_results([runs]))
    assert status == 0 and " 0 to run" in message and f"Recommendation: {choice.record.method.name}." in report
    assert printed_commands(report)[-1] == f"plbench export {runs} --out model" and len(report.splitlines()) < 32
    scores, labels = validation_split(choice.record, choice.evaluation, RULES["last"])
    assert len(scores) == choice.record.dataset.train_images and (labels == 1).sum() == choice.record.mask.positives
    assert choice.record.mask.validation_images == 0 and choice.record.is_solved
    assert "5-fold cross-validation" in command("leaderboard", runs, "--threshold", "fitted")[1]


def with_merits(runs, merits):
    records = [copy.deepcopy(record) for record in read_results([runs]) if record.method.name in merits]
    for record in records:
        by_fold = merits[record.method.name]
        for fold, merit in zip(record.folds, by_fold, strict=True):
            fold.validation = {kind: {"known_mAP": merit} for kind in fold.validation}
        record.tuning.validation = {kind: {"known_mAP": np.mean(by_fold)} for kind in record.tuning.validation}
    return [record.with_tuning(record.tuning) for record in records]


def test_a_method_must_beat_the_baseline_and_intervals_allow_for_shared_training_images(compared):
    merits = {"ridge": [50, 60, 70, 55, 65], "an": [62, 55, 68, 53, 66]}
    text = recommend(with_merits(compared[1], merits), compared[1])
    gaps = np.subtract(merits["an"], merits["ridge"])
    half = stats.t.ppf(0.975, 4) * gaps.std(ddof=1) * np.sqrt(1 / 5 + 1 / 4)
    assert "Recommendation: ridge." in text and f"({gaps.mean() - half:+.2f} to {gaps.mean() + half:+.2f})" in text
    merits["ai"] = [51, 61, 70, 56, 66]
    assert choose(with_merits(compared[1], merits)).record.method.name == "ai"


def test_a_fine_tuned_model_meets_the_winner_on_its_first_fold(compared, command, tmp_path):
    runs = shutil.copytree(compared[1], tmp_path / "runs")
    winner = choose(read_results([runs])).record
    finetune = shlex.split(printed_commands(recommend(read_results([runs]), runs, "cpu"))[0])
    assert command(*finetune[1:], "--set", "epochs=2")[0] == 0
    records, rule = read_results([runs]), RULES["last"]
    (tuned,) = [record for record in records if record.recipe.name == "finetune"]
    first = rule.merit(Evaluation(epoch=0, weights="raw", test={}, validation=winner.folds[0].validation["raw"]))
    for early, last, expected in ((1, -1, winner), (0, 1, tuned)):
        for evaluation in tuned.evaluations:
            evaluation.validation = {"known_mAP": first + (last if evaluation.epoch else early)}
        assert choose(records).record.id == expected.id


def test_the_export_is_calibrated_and_says_what_it_cannot_do(compared, command, tmp_path):
    table, runs, truth = compared
    status, _, message = command("export", runs, "--out", tmp_path / "model", *QUICK[-2:])
    assert status == 0 and "hardly ever be tagged: rare (" in message
    card = (tmp_path / "model" / "README.md").read_text()
    assert next(line for line in card.splitlines() if line.startswith("| rare")).count("–") == 3
    assert json.loads((tmp_path / "model" / "model.json").read_text())["architecture"]["calibrated"]
    assert command("predict", tmp_path / "model", table.parent / "photos", "--out", tmp_path / "tags.csv")[0] == 0
    rows = rows_in(tmp_path / "tags.csv")
    for name in ("red", "stripes"):
        share = np.mean([tags[name] for tags in truth.values()])
        assert np.mean([float(row[name]) for row in rows]) == pytest.approx(share, abs=0.08)
