"""Datasets of feature vectors: reading them, training on them, and models that take them."""

import json
import shlex
import zipfile

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

import plbench
from plbench import Dataset, InputError, Split
from plbench.data.features import COLE_FEATURES, COLE_LABELS
from plbench.data.loading import find_readers
from plbench.data.mask_files import read_mask
from plbench.planning.inputs import hold_out
from plbench.planning.rebuilding import cell_of
from plbench.results.reading import read_results
from plbench.results.reproduce import command_for
from tests.boards import cells_of
from tests.deploy.test_exporting import calibrated
from tests.helpers import assert_same_scores, built_in_methods, plan, stored_arrays
from tests.layouts import load_checked, vectors, write_cole_folder
from tests.tables import rows_in

FEATURES, PRESENT = vectors(240)
SPLIT = np.array(["train"] * 160 + ["test"] * 80)
QUICK = {"overrides": {"epochs": 3, "lr": 0.01}, "devices": "cpu"}


def save(folder, **changes):
    arrays = {"features": FEATURES, "labels": PRESENT.astype(int), "split": SPLIT, **changes}
    np.savez(folder / "mine.npz", **{name: value for name, value in arrays.items() if value is not None})
    return folder / "mine.npz"


def read(path, label_values=None, **options):
    return find_readers([path], label_values)[0].read(None, options)


def all_labels(dataset):
    return np.concatenate([dataset.train.labels, dataset.test.labels])


@pytest.mark.parametrize(
    ("present", "absent", "unknown", "label_values"),
    [
        (1.0, 0.0, np.nan, None),
        (1, -1, np.nan, None),
        ("Yes", "no", "", None),
        (b"1", b"0", b"?", None),
        (1, -1, 0, "1,-1,0"),
        (1, 0, -1, "1,0,-1"),
        (True, False, False, None),
    ],
)
def test_labels_mean_what_they_would_in_a_table(tmp_path, present, absent, unknown, label_values):
    truth = np.random.default_rng(0).integers(-1, 2, PRESENT.shape)
    dataset = read(save(tmp_path, labels=np.array([unknown, present, absent])[truth]), label_values)
    np.testing.assert_array_equal(all_labels(dataset), np.where(truth, truth, -1) if unknown is False else truth)


def test_names_types_and_splits_as_people_save_them(tmp_path):
    split = np.array([b"Train "] * 100 + [b"val"] * 60 + [b"TEST"] * 80)
    dataset = read(save(tmp_path, features=np.asfortranarray(FEATURES, ">f8"), classes=list("abcdé"), split=split))
    assert (dataset.classes, len(dataset.train), "60 marked" in dataset.notes[0]) == (list("abcdé"), 160, True)
    np.testing.assert_array_equal(dataset.test.images, FEATURES[160:])
    drawn = [read(save(tmp_path, split=None), split_seed=seed, test_share=0.25) for seed in (0, 0, 1)]
    assert [len(dataset.test) for dataset in drawn] == [60] * 3
    assert [np.array_equal(dataset.test.images, drawn[0].test.images) for dataset in drawn] == [True, True, False]
    assert len(np.unique(np.concatenate([drawn[0].train.images, drawn[0].test.images]), axis=0)) == 240


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"features": None, "X": FEATURES}, "no array `features`; it holds .*X"),
        ({"features": np.where(np.arange(240)[:, None] == 7, np.nan, FEATURES)}, r"1 row \(counted from 0: 7\)"),
        ({"features": FEATURES.astype(float) * 1e200}, "NaN or infinite"),
        ({"features": FEATURES[..., None]}, r"numbers of shape \[N, D\]"),
        ({"features": FEATURES[1:]}, "`features` needs 240"),
        ({"labels": PRESENT[:, 0]}, "a column for each class"),
        ({"labels": PRESENT * 0.5}, "has the labels 0.5"),
        ({"labels": np.arange(1200).reshape(240, 5) % 3 - 1}, "--label-values"),
        ({"classes": np.array(list("abcde"), object)}, r"np.asarray\(names, str\)"),
        ({"classes": list("abc")}, "`classes` needs 5"),
        ({"split": np.arange(240) % 2}, "Write train or test"),
        ({"split": ["train"] * 240}, "both training and test rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, changes, problem):
    with pytest.raises(InputError, match=problem):
        read(save(tmp_path, **changes))


def test_a_cut_file_and_splits_that_do_not_fit_are_refused(tmp_path):
    path = save(tmp_path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"not a whole \.npz"):
        read(path)
    with pytest.raises(InputError, match="12 features and the test split 3"):
        Dataset(list("abcde"), Split(FEATURES, 1 * PRESENT), Split(FEATURES[:, :3], 1 * PRESENT))
    folder = write_cole_folder(tmp_path / "coco")
    np.save(folder / COLE_FEATURES.format("val"), FEATURES[:9])
    with pytest.raises(InputError, match="has 9 rows"):
        read(folder)
    (folder / COLE_LABELS.format("val")).unlink()
    with pytest.raises(InputError, match="preproc/format_"):
        read(folder)


def test_a_file_a_folder_and_registered_datasets_give_the_same_scores(tmp_path):
    @plbench.register_dataset("registered")
    def registered():
        labels = np.where(PRESENT, 1, -1)
        return Dataset(list("abcde"), Split(FEATURES[:160], labels[:160]), Split(FEATURES[160:], labels[160:]))

    datasets = [save(tmp_path), write_cole_folder(tmp_path / "coco"), "cole-coco", "registered"]
    arguments = {**QUICK, "overrides": QUICK["overrides"] | {"validation": 0}}
    results = plbench.run_grid("wan", "cole", datasets=datasets, data_root=tmp_path, out=tmp_path / "out", **arguments)
    assert len(results) == 4 and results["mAP"].nunique() == 1 and results["mAP"][0] > 60
    for record in read_results([tmp_path / "out"]):
        assert cell_of(record).id == record.id


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"recipe": "finetune"}, "trains on pixels"),
        ({"backbone": "resnet50"}, "Drop --backbone"),
        ({"weights": "none"}, "no backbone"),
    ],
)
def test_a_recipe_or_backbone_that_needs_pixels_is_refused(tmp_path, arguments, problem):
    with pytest.raises(InputError, match=problem):
        plbench.run_grid("an", datasets=save(tmp_path), out=tmp_path / "out", **arguments)


@pytest.mark.slow
def test_every_method_trains_or_declines_with_a_reason(tmp_path):
    methods, folder = built_in_methods(), write_cole_folder(tmp_path / "coco")
    results = plbench.run_grid(methods, "partial", proportions=0.5, datasets=folder, out=tmp_path / "out", **QUICK)
    declined = results[results["status"] != "done"]
    assert set(declined["status"]) <= {"declined"} and all("not images" in reason for reason in declined["reason"])
    assert {"sr", "sr-st", "boostlu", "vlpl", "sst"} & set(methods) <= set(declined["method"])
    assert not {"an", "selective", "role", "imcl", "logicmix"} & set(declined["method"])


def test_a_model_of_features_is_exported_and_predicts_its_test_scores(tmp_path, command):
    path, out, model = save(tmp_path), tmp_path / "out", tmp_path / "model"
    results = plbench.run_grid("an,sr", datasets=path, out=out, **QUICK)
    assert list(results["reason"])[1] == "it needs feature maps, and mine holds feature vectors, not images"
    assert command("export", out, "--out", model, "--select", "last")[0] == 0
    assert "a vector of 12 features" in (model / "README.md").read_text()
    weights = json.loads((model / "model.json").read_text())["provenance"]["weights"]
    record = next(record for record in read_results([out]) if record.status == "done")
    expected = 1 / (1 + np.exp(-calibrated(tmp_path, stored_arrays(record.folder)[f"test/{weights}/2"])))
    loaded = plbench.load_model(model, device="cpu")
    np.testing.assert_allclose(loaded.predict(FEATURES[160:])[loaded.classes], expected, atol=1e-5)
    assert list(loaded.predict(FEATURES[0].tolist())["image"]) == [0]

    np.save(tmp_path / "new.npy", FEATURES[160:162])
    status, output, _ = command("predict", model, tmp_path / "new.npy", path, "--format", "jsonl")
    lines = [json.loads(line) for line in output.splitlines()]
    assert (status, len(lines), lines[1]["image"]) == (0, 242, f"{tmp_path}/new.npy:1")
    assert list(lines[1]["scores"].values()) == pytest.approx(expected[1], abs=1e-4)
    for given, problem in ((FEATURES[:, :3], "vectors of 12"), (tmp_path / "cat.jpg", "not images")):
        with pytest.raises(InputError, match=problem):
            loaded.predict(given)
    for arguments in (["heatmap", model, path], ["sheet", out]):
        status, _, message = command(*arguments, "--out", tmp_path / "picture.png")
        assert status == 2 and "feature vectors" in message

    assert command(*shlex.split(command_for(record))[1:], "--devices", "cpu", "--out", tmp_path / "again")[0] == 0
    assert_same_scores(tmp_path / "again", out)


@pytest.mark.slow
def test_the_shortlist_onnx_suggestions_and_an_audit_work_on_features(tmp_path, command):
    pytest.importorskip("onnxruntime", reason="needs the extra `onnx`")
    hidden = np.random.default_rng(0).random(PRESENT.shape) < 0.4
    path, out = save(tmp_path, labels=np.where(hidden, np.nan, PRESENT)), tmp_path / "out"
    status, output, _ = command("run", "--datasets", path, "--seeds", "0,1", "--devices", "cpu", "--out", out)
    assert status == 0 and "plbench export" in output and "finetune" not in output
    assert command("export", out, "--onnx", "--out", tmp_path / "model")[0] == 0
    status, output, _ = command("suggest", out, "--devices", "cpu", "--out", tmp_path / "review.csv")
    assert status == 0 and "merge" not in output and "image " in (tmp_path / "review.csv").read_text()
    assert json.loads(command("inspect", path, "--json")[1])["unknown"] == hidden[:160].sum()


def test_the_suite_of_cole_et_al_tries_their_grid_and_chooses_as_they_do(tmp_path, command):
    write_cole_folder(tmp_path / "pascal")
    arguments = ["--datasets", "cole-voc", "--data-root", tmp_path, "--methods", "AN", "--set", "epochs=2"]
    status, output, _ = command(
        "run", "--suite", "cole-linear", *arguments, "--devices", "cpu", "--out", tmp_path / "out"
    )
    ((_, caption),) = cells_of(output).values()
    assert status == 0 and "Epoch chosen on clean validation labels" in caption
    assert "a sweep of" not in caption and "the selection rule" not in caption
    tried = {(cell.recipe.values["batch_size"], cell.recipe.values["lr"]) for cell in read_results([tmp_path / "out"])}
    assert tried == {(size, lr) for size in (8, 16) for lr in (1e-2, 1e-3, 1e-4, 1e-5)}


def test_a_later_recipe_value_that_is_set_back_to_its_default_is_recorded(tmp_path):
    values = {"standardise": True, "validation_split": "seeded"}
    (cell,) = plan(["an"], values, ["full"], datasets=[str(save(tmp_path))], recipe="cole-linear")
    assert cell.description().recipe.changed == values | {"backbone": "features"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scene", "yeast"])
def test_a_tuned_an_scores_about_as_logistic_regression(shared, tmp_path, name):
    path = shared / f"data/features/{name}.npz"
    features, labels, split = (np.load(path)[key] for key in ("features", "labels", "split"))
    train, test = split == "train", split == "test"
    scores = [
        LogisticRegression().fit(features[train], column).decision_function(features[test])
        for column in labels[train].T
    ]
    theirs = 100 * average_precision_score(labels[test], np.transpose(scores))

    def ours(**overrides):
        return plbench.run_grid("an", datasets=path, tune=8, overrides=overrides, out=tmp_path, devices="cpu")["mAP"]

    assert ours(standardise=True).item() == pytest.approx(theirs, abs=2)
    assert ours().item() > theirs - 2  # scaling each row is worth several points on Scene


def held_out_rows(dataset):
    return {row.tobytes() for row in dataset.test.images}


@pytest.mark.parametrize("related", ["group", "groups", "copies"])
def test_related_rows_stay_on_one_side_of_every_split(tmp_path, related):
    """Else a model scores well on pure noise, by recalling a relative's labels."""
    family = np.arange(240) % 48
    features = FEATURES[family] + (0 if related == "copies" else 0.01 * FEATURES)
    arrays = {} if related == "copies" else {related: family}
    dataset, *_ = load_checked(save(tmp_path, features=features, labels=1 * PRESENT[family], split=None, **arrays))
    training, validation = (dataset.train.file_rows[rows] for rows in hold_out(dataset, 0.2, seed=0))
    sides = [set(family[rows]) for rows in (training, validation, dataset.test.file_rows)]
    assert all(sides) and sum(map(len, sides)) == 48


def test_groups_that_are_added_later_leave_the_test_split_its_share(tmp_path):
    features, labels = vectors(3000)
    read(save(tmp_path, features=features, labels=1 * labels, split=None))
    dataset = read(save(tmp_path, features=features, labels=1 * labels, split=None, group=np.arange(3000) // 10))
    assert set(dataset.train.groups).isdisjoint(dataset.test.groups) and 400 < len(dataset.test) < 800


def test_an_unknown_array_is_named(tmp_path, capsys):
    read(save(tmp_path, patient=np.arange(240)))
    assert "are not read: `patient`" in capsys.readouterr().err


def test_the_split_stays_when_rows_are_added_and_reordered(tmp_path):
    before = read(save(tmp_path, features=FEATURES[:230], labels=1 * PRESENT[:230], split=None))
    after = read(save(tmp_path, features=FEATURES[::-1], labels=1 * PRESENT[::-1], split=None))
    assert held_out_rows(after) - {row.tobytes() for row in FEATURES[230:]} == held_out_rows(before)


def test_suggestions_copies_and_masks_name_the_files_own_rows(tmp_path, command):
    split = np.where(np.arange(240) % 3, "train", "test")
    blank = np.random.default_rng(0).random(PRESENT.shape) < 0.4
    features = np.concatenate([FEATURES[:239], FEATURES[3:4]])
    path = save(tmp_path, features=features, labels=np.where(blank, np.nan, PRESENT), split=split)
    plbench.run_grid("ridge", datasets=path, out=tmp_path / "out", devices="cpu")
    flags = ["--test-rows", "--folds", 2, "--devices", "cpu", "--out", tmp_path / "review.csv"]
    assert command("suggest", tmp_path / "out", *flags)[0] == 0
    lines = rows_in(tmp_path / "review.csv")
    assert len(lines) > 20
    for line in lines:
        place = int(line["image"].removeprefix("image ")), int(line["class"].removeprefix("class "))
        assert line["current"] == ("unknown" if blank[place] else "present" if PRESENT[place] else "absent")
        assert line["split"] == split[place[0]]

    report = json.loads(command("inspect", path, "--json", "--export-masks", tmp_path / "masks")[1])
    assert report["duplicates"] == [{"train": "image 239", "test": "image 3"}]
    (mask,) = (tmp_path / "masks").iterdir()
    arrays, dataset = dict(np.load(mask)), load_checked(path)[0]
    about = json.loads(arrays["about"].tobytes())
    assert about["images"] == [str(row) for row in range(239) if row % 3]  # the copy is left out
    earlier = json.dumps(about | {"version": 1, "images": [str(row) for row in range(159)]}).encode()
    np.savez(tmp_path / "earlier.npz", **arrays | {"about": np.frombuffer(earlier, np.uint8)})
    for file in (mask, tmp_path / "earlier.npz"):
        np.testing.assert_array_equal(read_mask(file, dataset), dataset.train.labels)


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [("labels", (30_000, 40_000), "over 200,000,000 cells"), ("features", (240, 10**12), "than the memory")],
)
def test_a_vast_array_is_refused_from_its_header(tmp_path, name, shape, problem):
    path = save(tmp_path, **{name: None})
    with zipfile.ZipFile(path, "a") as archive, archive.open(f"{name}.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|i1", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=problem):
        read(path)
