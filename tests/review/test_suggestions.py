"""Out-of-fold scores, and the suggestions that come of them."""

import shlex
import shutil

import numpy as np
import pytest
from scipy.special import expit

import plbench
from plbench.launch.launcher import Launch
from plbench.planning.folds import assign_folds
from plbench.planning.rebuilding import cell_of
from plbench.results.best_model import choose
from plbench.results.reading import read_results
from plbench.review.suggestions import Scores, calibrated, out_of_fold, rank
from scripts.studies.suggestion_precision import damage, precisions
from tests.deploy.test_calibration import calibrator_of
from tests.tables import QUICK, rows_in, shapes_table


def test_the_ranking_by_hand():
    labels = np.array([[1, 1, 1, 0, 0, 0, -1, -1], [1, 0, 0, -1, -1, -1, -1, -1], [0, 0, 0, 0, -1, -1, -1, -1]]).T
    scores = np.array([[2, 1, -5, 3, 1.5, 0, 4, -1], [-2, 2, -3, -4, -4, -4, -4, -4], [9, 9, 9, 9, 0, 0, 0, 0]]).T

    def places(top):
        return [list(zip(kind.rows, kind.columns, strict=True)) for kind in rank(scores, labels, top)]

    # The last class has no known positive, so its high scores mean nothing.
    assert places(9) == [[(3, 0), (1, 1), (4, 0)], [(6, 0)], [(2, 0)]]
    assert [len(kind.rows) for kind in rank(scores - 2.5, labels, 9)] == [1, 1, 2]  # only the likely ones
    assert [len(kind.rows) for kind in rank(scores, labels, 9, [(3, 0, 1), (6, 0, 1), (2, 0, -1)])] == [2, 0, 0]
    assert places(1) == [[(3, 0)], [(6, 0)], [(2, 0)]]
    truth = np.where(labels == 0, -1, labels)
    truth[3, 0] = 1
    assert precisions(scores, labels, truth, 2)[0][1:] == pytest.approx([2, 50, 100 / 9, 100 / 6])


def test_a_class_that_nobody_looked_for_gets_suggestions():
    labels = np.array([[1, 1, -1, -1, -1, -1, -1, -1], [0] * 8]).T
    blanks = rank(np.array([[0] * 8, [3, -1, -1, 1, -1, -1, -1, -1]], float).T, labels, 9)[0]
    assert (list(blanks.rows), list(blanks.columns)) == ([0, 3], [1, 1])


def test_calibration_recovers_the_true_odds_from_any_scale():
    rng = np.random.default_rng(0)
    odds = rng.normal(-1, 2, (20_000, 4))
    labels = np.where(rng.logistic(size=odds.shape) < odds, 1, -1) * (rng.random(odds.shape) < 0.5)
    labels[labels[:, 2] == -1, 2] = 0  # positives only
    scores = odds * [0.2, 3, 1, 1] + [4, -9, 0, 0]
    found = calibrated(Scores(scores, scores[:5]), labels, labels[:5], calibrator_of(labels))
    np.testing.assert_allclose(expit(found.train[:, :2]), expit(odds[:, :2]), atol=0.04)
    # Where half of the positives and no negative are labelled, a blank halves the odds.
    blank = labels[:, 2] == 0
    np.testing.assert_allclose(expit(found.train[blank, 2]), expit(odds[blank, 2] - np.log(2)), atol=0.05)
    np.testing.assert_allclose(found.test, found.train[:5], atol=1e-5)
    backwards = Scores(-scores[:500], -scores[:500])
    backwards = calibrated(backwards, labels[:500], np.ones((500, 4)), calibrator_of(labels)).test
    assert np.array_equal(backwards.argsort(axis=0), (-scores[:500]).argsort(axis=0))  # the model's order stays


def test_known_labels_are_doubted_as_far_as_labellers_err():
    rng = np.random.default_rng(0)
    odds = rng.normal(-4, 4, (4000, 10))
    truth = np.where(rng.logistic(size=odds.shape) < odds, 1, -1)
    careful, careless = (precisions(odds, damage(truth, 0.5, flipped, 0), truth, 5000) for flipped in (0, 0.1))
    assert sum(listed for _, listed, *_ in careful[1:]) < 15
    assert all(listed > 100 and right > 50 for _, listed, right, *_ in careless[1:])  # likelier than not


def test_the_measured_table_is_damaged_as_described():
    truth = np.where(np.random.default_rng(0).random((500, 20)) < 0.2, 1, -1)
    labels = damage(truth, 0.7, 0.1, seed=0)
    missed, invented = (((labels == label) & (truth == -label)).sum() for label in (-1, 1))
    assert (labels == 0).mean() == pytest.approx(0.7, abs=0.02)
    assert missed == invented == round(0.1 * ((truth == 1) & (labels != 0)).sum())


@pytest.mark.parametrize("seed", range(5))
def test_groups_and_copies_share_a_fold(seed):
    rng = np.random.default_rng(seed)
    contents, groups = rng.integers(200, size=80), [f"g{n}" if n < 30 else "" for n in rng.integers(60, size=80)]
    images, labels = np.tile(contents.astype(np.uint8)[:, None, None, None], (1, 2, 2, 3)), np.ones((80, 1))
    splits = [plbench.Split(images[part], labels[part], groups[part]) for part in (slice(60), slice(60, 80))]
    in_train, in_test = assign_folds(plbench.Dataset(["a"], *splits), 5, seed)
    fold = [*in_train, *in_test]
    for keys in (contents.tolist(), groups):
        assert all(fold[row] == fold[keys.index(key)] for row, key in enumerate(keys) if key != "")
    assert np.bincount(in_train).min() >= 8 and in_train.max() == 4


def test_one_group_cannot_be_folded():
    split = plbench.Split(np.zeros((3, 2, 2, 3), np.uint8), np.ones((3, 1)), ["x"] * 3)
    with pytest.raises(plbench.InputError, match="one group"):
        assign_folds(plbench.Dataset(["a"], split, split), 5, 0)


@pytest.mark.parametrize("method", ["an", "selective"])
def test_no_label_moves_a_score_of_its_own_fold_and_no_test_label_moves_any(tmp_path, method):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(256, size=(40, 32, 32, 3), dtype=np.uint8), rng.integers(-1, 2, (40, 3))

    def scores(name, labels):
        dataset = plbench.Dataset(
            "abc", plbench.Split(images[:30], labels[:30]), plbench.Split(images[30:], labels[30:])
        )
        plbench.register_dataset(name)(lambda: dataset)
        values = {"backbone": "small-cnn", "image_size": 32, "epochs": 2}
        plbench.run_grid(method, "given", datasets=name, overrides=values, devices="cpu", out=tmp_path / name)
        choice = choose(read_results([tmp_path / name]))
        found = out_of_fold(cell_of(choice.record), choice.evaluation, Launch.local(tmp_path, "cpu"), 3)
        return np.concatenate(found), np.concatenate(assign_folds(dataset, 3, 0))

    before, fold = scores("before", labels)
    after, _ = scores("after", np.where(((fold == 1) | (np.arange(40) >= 30))[:, None], -labels, labels))
    assert (before != after).any(axis=1).tolist() == (fold != 1).tolist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my table's")
    table, truth = shapes_table(folder, 300, group_size=3)
    values = {"backbone": "small-cnn", "image_size": 32, "lr": 1e-2, "epochs": 15, "batch_size": 32}
    plbench.run_grid("ai,an", datasets=table, overrides=values, devices="cpu", out=folder / "runs")
    return table, truth, folder / "runs"


def test_suggestions_beat_chance_and_merge_by_the_printed_command(trained, command, tmp_path):
    table, truth, runs = trained
    results, review = plbench.load_results(runs), tmp_path / "to review.csv"
    status, printed, message = command("suggest", runs, "--out", review, "--top", 30, "--devices", "cpu")
    assert status == 0 and choose(read_results([runs])).record.id in message
    assert plbench.load_results(runs).equals(results)
    lines, before = rows_in(review), {row["image"]: row for row in rows_in(table)}
    words = {"": "unknown", "1": "present", "0": "absent"}
    assert all(line["current"] == words[before[line["image"]][line["class"]]] for line in lines)
    blanks = [line for line in lines if line["current"] == "unknown"]
    chance = np.mean([present for tags in truth.values() for present in tags.values()])
    assert len(blanks) == 30 and np.mean([truth[line["image"]][line["class"]] for line in blanks]) > chance + 0.25
    assert blanks == sorted(blanks, key=lambda line: -float(line["score"]))
    assert {line["split"] for line in lines} == {"train"}

    review.write_text(review.read_text().replace("train,\n", "train,yes\n", 2))
    assert command(*shlex.split(printed)[1:])[0] == 0
    for line in lines[:2]:
        before[line["image"]][line["class"]] = "1"
    assert rows_in(table.with_stem("labels-2")) == list(before.values())
    answered = review.read_text()
    assert command("suggest", runs, "--out", review)[0] == 2 and review.read_text() == answered


def test_a_no_is_never_asked_again_and_the_list_ends_at_even_odds(command, tmp_path):
    table, _ = shapes_table(tmp_path, 120)

    def asked(table, name):
        runs, review = tmp_path / f"runs-{table.stem}", tmp_path / name
        assert command("run", "--methods", "ridge", "--datasets", table, *QUICK, "--out", runs)[0] == 0
        assert command("suggest", runs, "--out", review, *QUICK[-2:])[0] == 0
        lines = rows_in(review)
        assert all((float(line["score"]) >= 0.5) == (line["suggested"] == "present") for line in lines)
        return [(line["image"], line["class"]) for line in lines]

    def refuse(table, name, rows, copy):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace("train,\n", "train,no\n", rows))
        assert command("merge", table, tmp_path / name, "--out", copy)[0] == 0

    first = asked(table, "first.csv")
    refuse(table, "first.csv", 3, table.with_stem("second"))
    assert len(first) > 5 and asked(table, "again.csv") == first[3:]
    refuse(table.with_stem("second"), "again.csv", 2, table.with_stem("third"))
    assert asked(table.with_stem("third"), "last.csv") == first[5:]


def test_test_rows_are_listed_on_request(trained, command, tmp_path):
    for flags in ([], ["--test-rows"]):  # a review with no answers may be replaced
        status, _, message = command("suggest", trained[2], "--out", tmp_path / "review.csv", *flags, *QUICK[-2:])
    assert status == 0 and "0 to run" in message
    assert {line["split"] for line in rows_in(tmp_path / "review.csv")} == {"train", "test"}


def test_bad_input_trains_nothing(trained, command, tmp_path):
    table, runs = trained[0], shutil.copytree(trained[2] / "cells", tmp_path / "runs" / "cells").parent
    review = ["--out", tmp_path / "review.csv"]
    for flags, expected in (
        (["--out", table], "exists"),
        (["--out", tmp_path / "review.pdf"], ".xlsx"),
        ([*review, "--top", "0"], "--top"),
        ([*review, "--folds", "1"], "--folds"),
        ([*review, "--folds", "100000"], "less than or equal to 100.\n"),
        ([*review, "--method", "apl"], "Valid choices: ai, an"),
    ):
        status, _, message = command("suggest", runs, *flags)
        assert status == 2 and expected in message and not (runs / "folds").exists()


def test_a_read_only_folder_is_not_blamed_on_the_review(trained, command, tmp_path, monkeypatch):
    runs = shutil.copytree(trained[2] / "cells", tmp_path / "runs" / "cells").parent
    monkeypatch.setattr("os.access", lambda path, mode: path != runs)  # permissions do not stop root
    status, _, message = command("suggest", runs, "--out", tmp_path / "review.csv")
    assert status == 2 and f"copy {runs} and name the copy" in message and "--out" not in message


def test_a_review_that_was_answered_by_deleting_rows_is_kept(trained, command, tmp_path):
    review = tmp_path / "review.csv"
    assert command("suggest", trained[2], "--out", review, *QUICK[-2:])[0] == 0
    review.write_text(kept := "".join(review.read_text().splitlines(keepends=True)[:-1]))
    assert command("suggest", trained[2], "--out", review, *QUICK[-2:])[0] == 2 and review.read_text() == kept
