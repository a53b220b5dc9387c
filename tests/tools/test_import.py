"""`plbench masks` and `plbench import`: another program's scores as a row among ours."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score

import plbench
from plbench.base.labels import label_hash
from plbench.data.dataset import Dataset, Split
from plbench.datasets.shapes import shapes
from plbench.results.reading import read_results
from plbench.results.score_files import read_scores
from plbench.review.importing import as_logits, finder_of_test_images
from tests.boards import cells_of
from tests.helpers import PROBE, tiny_grid
from tests.tables import shapes_table

SIZES = ("--set", "shapes.train_images=43", "--set", "shapes.test_images=21")
DATA = shapes(train_images=43, test_images=21)


def write_scores(path, seed, transform=lambda logits: logits, **columns):
    logits = DATA.test.labels + np.random.default_rng(seed).normal(size=DATA.test.labels.shape)
    frame = pd.DataFrame(transform(logits), columns=DATA.classes).rename_axis("image").assign(**columns)
    frame.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0).to_csv(path)
    return logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    tiny_grid(out, ["an", "apl"], settings=["bdl"], seeds=[0, 1, 2], trials=2, **PROBE)
    return out


@pytest.fixture
def importing(command, tmp_path, monkeypatch, trained):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "runs")
    for seed in range(3):
        write_scores(f"s{seed}.csv", seed)

    def run(*flags, scores="s{seed}.csv"):
        return command("import", scores, "--method", "Mine", "--settings", "bdl", "--seeds", "0-2", *SIZES, *flags)

    return run


def mine(**options):
    return plbench.load_results("runs", **options).query("method == 'mine'").set_index("seed")


def test_the_written_masks_are_those_that_our_cells_train_on(importing, command):
    status, printed, _ = command("masks", "--settings", "bdl", "--seeds", "0-2", *SIZES)
    hashes = plbench.load_results("runs").groupby("seed")["mask_hash"].first()
    assert status == 0 and printed.split() == [f"masks/bdl-seed{seed}-{hashes[seed]}.csv" for seed in range(3)]
    for seed, path in enumerate(printed.split()):
        labels = pd.read_csv(path, index_col="image")
        assert list(labels) == DATA.classes and label_hash(labels.to_numpy(np.int8)) == hashes[seed]
    assert list(pd.read_csv("masks/test.csv")) == ["image"]
    assert np.array_equal(np.load("masks/test.npy"), DATA.test.images)
    assert "other data" in command("masks", "--settings", "bdl")[2]
    Path("train.csv").write_text("image,cat\n")
    assert command("masks", "--settings", "bdl", "--out", ".")[0] == 2
    assert Path("train.csv").read_text() == "image,cat\n"


@pytest.mark.parametrize("transform", [lambda logits: logits, expit, lambda logits: 100 * expit(logits)])
def test_its_metrics_are_scikit_learns_on_any_scale_and_in_any_order(importing, transform):
    logits = [write_scores(f"s{seed}.csv", seed, transform, notes="x") for seed in range(3)]
    assert importing()[0] == 0
    truth = DATA.test.labels == 1
    scored = truth.any(axis=0)
    for seed, row in mine(select="partial-validation").iterrows():
        assert row.mAP == pytest.approx(100 * average_precision_score(truth[:, scored], logits[seed][:, scored]))
        assert row["OF1"] == pytest.approx(100 * f1_score(truth, logits[seed] >= 0, average="micro"))
        error, chance = (np.square(truth - guess).sum() for guess in (expit(logits[seed]), truth.mean(axis=0)))
        assert row["Brier_skill"] == pytest.approx(100 * (1 - error / chance), abs=1e-3)


def test_probabilities_keep_their_order_and_their_side_of_the_threshold():
    rng = np.random.default_rng(0)
    for threshold in (0.5, *rng.random(20)):
        scores = np.sort([0, 5e-324, 1e-30, threshold, *rng.random(50), 1 - 1e-16, 1])
        logits = as_logits(scores, threshold)[0]
        assert np.isfinite(logits).all() and (np.diff(logits) > 0).all()
        assert np.array_equal(logits >= 0, scores >= threshold)


def test_it_is_ranked_and_marked_in_every_format(importing, command):
    assert importing("--backbone", "ViT <b>L</b>", "--tuning", "50 trials")[0] == 0
    flags = "--baseline", "apl", "--interval", "both", "--select", "partial-validation"
    shown = "--show", "metrics,groups,classes,values,ranks,diagnostics", "--threshold", "fitted"
    tables = cells_of(command("leaderboard", "runs", *flags, *shown)[1])
    lines, caption = next(iter(tables.values()))
    assert lines[1][0] == "Mine (imported)" and len(lines) == 4 and "**" in lines[1][1]
    assert "where the trained rows have Small CNN; tuning: 50 trials; its mask was not checked" in caption
    assert "held out validation images, which an imported row may have trained on" in caption
    assert "UNEQUAL" not in caption and "Small CNN, untrained and frozen" in caption
    rows = csv.DictReader(io.StringIO(command("leaderboard", "runs", "--format", "csv")[1]))
    assert {row["marks"] for row in rows if row["row"] == "mine"} == {"(imported)"}
    assert "Mine (imported)" in command("leaderboard", "runs", "--format", "latex")[1]
    assert "Mine (imported) (+" in command("compare", "runs", *flags)[1]
    verdicts = plbench.compare("runs", "apl", interval="both").set_index("method")
    assert verdicts.verdict["mine"] == "better" and verdicts.seeds["mine"] == 3


@pytest.mark.slow
def test_it_is_in_the_page_and_the_plots_with_or_without_trained_rows(importing, command):
    assert importing("--backbone", "<b>L</b>")[0] == importing("--out", "alone")[0] == 0
    for folder in ("alone", "runs"):
        status, page, _ = command("leaderboard", folder, "--format", "html", "--plots", f"{folder}-plots")
        assert status == 0 and "Mine (imported)" in page and "<b>L</b>" not in page
        assert "--methods mine" not in page
    assert "Classes against" in Path("runs-plots/plots.md").read_text()


def test_it_joins_no_table_of_other_masks(importing):
    assert importing("--set", "bdl.per_image=2")[0] == 0
    assert set(plbench.compare("runs").method) == {"an", "apl"}


def test_the_masks_hash_is_checked(importing, command):
    hashes = plbench.load_results("runs").groupby("seed")["mask_hash"].first()
    write_scores("s1.csv", 1, mask_hash=hashes[0])
    status, _, errors = importing()
    assert status == 2 and "which is that of seed 0" in errors and mine().empty
    write_scores("s1.csv", 1, mask_hash=hashes[1])
    assert importing("--mask-hash", ",".join(hashes[::-1]))[0] == 2
    assert importing("--mask-hash", ",".join(hashes))[0] == 0
    assert "not checked" not in command("leaderboard", "runs")[1]


def test_one_file_does_not_count_as_three_seeds_unless_that_is_meant(importing):
    assert "--deterministic" in importing(scores="s0.csv")[2]
    assert importing("--seeds", "0")[0] == 0
    assert importing("--seeds", "1", "--tuning", "other", scores="s0.csv")[0] == 2
    assert importing("--deterministic", scores="s0.csv")[0] == 0 and mine().mAP.nunique() == 1


def test_importing_again_replaces_only_those_seeds(importing):
    assert importing()[0] == 0
    before = mine().mAP
    write_scores("new.csv", 7)
    assert "earlier import of seed 1" in importing("--seeds", "1", scores="new.csv")[2]
    assert list(mine().mAP == before) == [True, False, True]
    assert importing()[0] == 0 and mine().mAP.equals(before)
    assert "has the backbone" in importing("--seeds", "1", "--backbone", "other")[2]


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (lambda frame: frame.iloc[1:], (), "no row for 1 image"),
        (lambda frame: frame.drop(columns="red disc"), (), "no column for these labelled classes: red disc"),
        (lambda frame: frame.assign(**{"red disc": np.nan}), (), "is not a score"),
        (lambda frame: frame, ("--method", "APL"), "one of plbench's methods"),
        (lambda frame: frame, ("--settings", "partial"), "Add --proportions"),
        (lambda frame: frame, ("--settings", "bdl,full"), "one setting"),
    ],
)
def test_bad_input_stores_no_seed(importing, edit, flags, message):
    edit(pd.read_csv("s2.csv")).to_csv("s2.csv", index=False)
    status, _, errors = importing(*flags)
    assert status == 2 and message in errors and set(plbench.load_results("runs").method) == {"an", "apl"}


@pytest.mark.slow
def test_a_model_is_exported_from_the_trained_rows_alone(importing, command):
    assert importing()[0] == 0
    status, _, errors = command("export", "runs", "--method", "mine", "--out", "model")
    assert status == 2 and "scores but no model" in errors
    assert command("export", "runs", "--out", "model")[0] == 0
    assert '"mine"' not in json.dumps(json.loads(Path("model/model.json").read_text()))


def test_a_method_that_is_trained_later_under_its_name_is_another_row(importing):
    assert importing()[0] == 0
    plbench.register_method("mine")(lambda logits, labels: -(logits * labels).mean())
    tiny_grid(Path("runs"), ["mine"], settings=["bdl"], seeds=[0, 1, 2], trials=2, **PROBE)
    assert set(plbench.compare("runs").method) == {"an", "apl", "mine", "mine (program=other)"}


def test_a_test_image_is_found_by_the_end_of_its_path_but_never_by_a_training_images():
    labels = np.ones((2, 1), np.int8)
    train, test = (Split([f"/data/{side}/001.jpg", f"/data/{side}/{side}.jpg"], labels) for side in ("train", "test"))
    find = finder_of_test_images(Dataset(["cat"], train, test))
    assert [find(name) for name in ("001.jpg", r"D:\mine\test\001.JPG", "001", "1", "test")] == [0, 0, 0, 0, 1]
    assert find("/data/train/001.jpg") is find("train.jpg") is None


def test_on_a_partly_labelled_table_its_pack_holds_all_that_verdicts_need(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes_table(tmp_path)
    data = "--datasets", "labels.csv", "--settings", "given"
    classes = list(pd.read_csv(command("masks", *data)[1].strip(), index_col="image"))
    images = pd.read_csv("masks/test.csv")["image"]
    for seed, name in enumerate(("first", "second")):
        scores = np.random.default_rng(seed).random((len(images), len(classes)))
        pd.DataFrame(scores, images, classes).to_csv("scores.csv")
        assert command("import", "scores.csv", "--method", name, *data)[0] == 0
    assert (
        command("pack", "runs", "--scores", "--out", "all.records.xz")[0] == command("verify", "all.records.xz")[0] == 0
    )
    assert read_scores(read_results(["all.records.xz"])[0], "test/order")[0].shape == images.shape
    packed, original = (plbench.compare(place, interval="images") for place in ("all.records.xz", "runs"))
    pd.testing.assert_frame_equal(packed, original, atol=2e-3)


def test_a_file_whose_column_of_images_has_no_name_is_told_so(importing):
    pd.DataFrame(DATA.test.labels, columns=DATA.classes).to_csv("s0.csv")
    status, _, errors = importing()
    assert status == 2 and "or one that lacks a name" in errors
