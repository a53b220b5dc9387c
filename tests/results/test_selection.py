"""Validation, selection, sweeps, thresholds and diagnostics."""

import json

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

import plbench
from plbench.datasets.shapes import shapes
from plbench.leaderboards.tables.budgets import edge
from plbench.planning.inputs import hold_out
from plbench.planning.search import Search
from plbench.planning.sweeps import even_draws
from plbench.results.metrics import best_f1_cut
from plbench.results.reading import read_results
from plbench.results.rescoring import fitted_cut
from plbench.results.score_files import stored_split
from plbench.results.selection import RULES, partial_criteria
from tests.helpers import PROBE, TINY, flags, linear_methods, plan, stored_arrays, tiny_grid

SOURCE = shapes(train_images=120, test_images=50)
SHORT = {"epochs": 4, "evaluate_every": 1, "batch_size": 16}


def register(name, train=SOURCE.train.labels, test=SOURCE.test.labels, **more):
    splits = plbench.Split(SOURCE.train.images, train), plbench.Split(SOURCE.test.images, test)
    plbench.register_dataset(name)(lambda: plbench.Dataset(SOURCE.classes, *splits, SOURCE.blocks, **more))


def test_validation_is_a_seeded_share_with_only_the_labels_that_the_setting_left():
    cells = plan(["an"], {"validation": 0.25}, settings=["bdl", "partial"], proportions=[0.5], seeds=[0, 1])
    bdl, partial, other_seed, _ = (cell.mask for cell in cells)
    assert len(bdl.validation_rows) == 500 and sorted([*bdl.validation_rows, *bdl.training_rows]) == list(range(2000))
    assert list(bdl.validation_rows) == list(partial.validation_rows) != list(other_seed.validation_rows)
    (plain,) = plan(["an"], {})
    assert len(plain.mask.validation_rows) == 0 and np.array_equal(bdl.labels, plain.mask.labels[bdl.training_rows])
    assert (
        plan(["an"], {}, trials=2)[0].recipe.validation
        == plan(["an"], {}, sweep={"lr": "1,2"})[0].recipe.validation
        == 0.2
    )


def test_held_out_images_are_not_trained_on(tmp_path):
    held_out = plan(["an"], {**TINY, "shapes.train_images": 120, "validation": 0.3})[0].mask.validation_rows
    twisted = SOURCE.train.labels.copy()
    twisted[held_out] *= -1
    register("straight")
    register("twisted", twisted)
    options = {"recipe": "demo", "overrides": {**SHORT, "validation": 0.3}, "out": tmp_path}
    first, second = plbench.run_grid("an", "full", datasets="straight,twisted", **options)["mAP"]
    assert first == second


def test_shuffled_test_labels_change_no_choice(tmp_path):
    register("straight")
    register("shuffled", test=np.random.default_rng(0).permutation(SOURCE.test.labels))
    choices = {}
    for name in ("straight", "shuffled"):
        options = {"recipe": "demo", "overrides": SHORT, "trials": 3, "proportions": [0.5], "out": tmp_path / name}
        plbench.run_grid("apl", "partial", datasets=name, **options)
        records = {record.id: record for record in read_results([tmp_path / name])}
        for rule in RULES.values():
            (row,) = plbench.load_results(tmp_path / name, rule.name).query("chosen").itertuples()
            cuts = fitted_cut(records[row.id], rule.epoch(records[row.id].evaluations, "raw"), rule, per_class=True)
            choices[name, rule.name] = row.epoch, row.options, cuts.tolist()
    for rule in RULES:
        assert (choices["straight", rule] == choices["shuffled", rule]) == (rule != "oracle")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("swept")
    overrides = {**SHORT, "shapes.train_images": 200, "shapes.test_images": 80}
    options = {"sweep": {"lr": [1e-4, 0.03]}, "proportions": [0.5], "seeds": [0, 1], "overrides": overrides}
    tiny_grid(out, ["an", "splc"], ["partial", "single-positive"], **options)
    return out


def merit(scores, labels):
    """The mean of mAP with unknowns as negatives and, if any negative is known, mAP over the known labels."""
    classes = [(truth, column) for truth, column in zip(labels.T, scores.T, strict=True) if 1 in truth]
    assumed = np.mean([average_precision_score(truth == 1, column) for truth, column in classes])
    known = np.mean([average_precision_score(truth[truth != 0] == 1, column[truth != 0]) for truth, column in classes])
    return (assumed + known) / 2 if -1 in labels else assumed


@pytest.mark.parametrize("rule", ["partial-validation", "clean-validation", "oracle"])
def test_each_rule_picks_the_best_by_its_own_labels(swept, rule):
    results = plbench.load_results(swept, select=rule)
    assert results["chosen"].sum() == 8
    split, labels = {
        "partial-validation": ("validation", "labels"),
        "clean-validation": ("validation", "clean_labels"),
    }.get(rule, ("test", "labels"))
    best = {}
    for row in results.itertuples():
        arrays = stored_arrays(row.folder)
        names = [name for name in arrays if name.startswith(f"{split}/raw/")]
        merits = {int(name.rpartition("/")[2]): merit(arrays[name], arrays[f"{split}/{labels}"]) for name in names}
        assert max(merits, key=merits.get) == row.epoch
        best.setdefault((row.setting, row.method, row.seed), []).append((merits[row.epoch], row.chosen))
    assert all(max(trials)[1] for trials in best.values())


def test_tables_state_the_budget_and_mark_an_oracle(swept, command):
    output = command("leaderboard", swept, "--show", "values,ranks")[1]
    assert "tuned with 2 trials" in output and "Each seed's trial was chosen on partial validation labels" in output
    assert "Declared nothing of their own to tune: an." in output
    assert "edge of its range" in output and "an lr (high)" in output
    assert (
        "epoch=3, lr=0.03" in output and "Average rank over 2 conditions" in output and "oracle" not in output.lower()
    )
    oracle = command("leaderboard", swept, "--select", "oracle", "--baseline", "an", "--show", "groups")[1]
    assert all(line.endswith("(oracle)") for line in oracle.splitlines() if line.startswith("###"))
    assert "| AN (lr=0.0001) " in command("leaderboard", swept, "--show", "trials")[1]


def test_trials_in_rows_of_their_own_are_not_called_unequal(swept, command):
    output = command("leaderboard", swept, "--show", "trials,metrics,groups,classes,values")[1]
    assert "All metrics" in output and "UNEQUAL" not in output


def test_new_thresholds_classes_and_groups_come_from_the_stored_scores(swept, command):
    for threshold in (0.2, "fitted"):
        row = plbench.load_results(swept, threshold=threshold).query("setting == 'partial' and chosen").iloc[0]
        arrays = stored_arrays(row["folder"])
        cut = (
            np.log(0.2 / 0.8)
            if threshold == 0.2
            else best_f1_cut(arrays["validation/raw/3"], arrays["validation/labels"])
        )
        assert row["OF1"] == pytest.approx(
            100 * f1_score(arrays["test/labels"] == 1, arrays["test/raw/3"] >= cut, average="micro")
        )
    unfitted = plbench.load_results(swept, threshold="fitted-per-class").query("setting == 'single-positive'")
    assert unfitted["OF1"].isna().all() and unfitted["mAP"].notna().all()

    rows = plbench.load_results(swept).query("setting == 'partial' and chosen and method == 'an'")
    stored = [stored_arrays(folder) for folder in rows["folder"]]
    first_class = np.mean(
        [average_precision_score(own["test/labels"][:, 0] == 1, own["test/raw/3"][:, 0]) for own in stored]
    )
    output = command("leaderboard", swept, "--show", "classes,groups,metrics")[1]
    assert f"{100 * first_class:.2f}" in next(line for line in output.splitlines() if line.startswith("| red disc"))
    assert "rare |" in output and "OP |" in output


def test_rules_that_need_validation_say_so(tmp_path, command):
    tiny_grid(tmp_path, "an")
    for arguments in (["--select", "partial-validation"], ["--threshold", "fitted"]):
        status, _, message = command("leaderboard", tmp_path, *arguments)
        assert status == 2 and "--set validation" in message


@pytest.mark.parametrize("seed", range(10))
def test_the_fitted_cut_has_the_best_f1_on_the_known_labels(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([1, -1, 0], 80)
    scores = (rng.normal(size=80) + labels).round(1)
    truth, known = labels[labels != 0] == 1, scores[labels != 0]
    precision, recall, _ = precision_recall_curve(truth, known)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    assert f1_score(truth, known >= best_f1_cut(scores, labels)) == pytest.approx(best)


def test_the_partial_criteria_on_a_worked_example():
    scores = np.array([[0.9, 0.1], [0.8, 0.7], [0.2, 0.3]])
    criteria = partial_criteria(scores, np.array([[0, 0], [1, 0], [-1, 1]], np.int8))
    expected = {
        "known_mAP": 100,
        "soft_recall": 100 / 3,  # two images are not below each positive, which is its class's only one
        "assumed_negative_mAP": 50,
    }
    assert criteria == pytest.approx(expected)


def test_every_method_gets_the_same_trials_and_more_extend_fewer():
    few, many = (plan(linear_methods(), {}, trials=count) for count in (3, 8))
    assert {cell.id for cell in few} < {cell.id for cell in many} and len(many) == 8 * len(linear_methods())
    assert len({cell.cohort for cell in many}) == 1
    rates = {tuple(cell.recipe.lr for cell in many if cell.method.name == name) for name in linear_methods()}
    assert len(rates) == 1 and all(1e-3 <= rate <= 0.1 for rate in next(iter(rates)))
    apl = [cell for cell in many if cell.method.name == "apl"]
    assert apl[0].description().tuned_values == {"apl.tau_bottom": 0.6, "apl.tau_top": 0.9, "lr": 0.01}
    assert len({cell.options["tau_top"] for cell in apl}) == 8
    assert {cell.first_stage.id for cell in many if cell.method.name == "selective"} == {
        cell.id for cell in many if cell.method.name == "ai"
    }
    assert {cell.options["tau_top"] for cell in plan(["apl"], {"apl.tau_top": 0.8}, trials=4)} == {0.8}


def test_trials_spread_over_their_ranges():
    space = {"rate": (1e-4, 1.0, "log"), "size": (1, 9), "kind": ["a", "b"]}

    def draw(seed):
        search = Search(space, {"rate": 0.5, "size": 3, "kind": "c"}, even_draws, budget=9, seed=seed)
        return [trial.values for trial in search.next_trials([])]

    points = draw(seed=0)
    assert points[0] == {"rate": 0.5, "size": 3, "kind": "a"}
    assert sorted(int(np.floor(np.log10(point["rate"]))) for point in points[1:]) == [-4, -4, -3, -3, -2, -2, -1, -1]
    assert (
        all(isinstance(point["size"], int) for point in points) and sum(point["kind"] == "b" for point in points) == 4
    )
    assert points != draw(seed=1)


def test_edges():
    assert [edge(value, [1, 2, 3], None) for value in (1, 2, 3)] == ["low", None, "high"]
    assert [edge(value, [1, 2], (1e-4, 1e6, "log")) for value in (5e-4, 2e-3, 2e5)] == ["low", None, "high"]
    assert edge("sgd", ["sgd", "adamw"], None) is None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--sweep", "lr=0.1,fast"], "'fast'"),
        (["--sweep", "apl.tau_top=0.8,2"], "apl.tau_top"),
        (["--sweep", "lr=1,2", "--set", "lr=1"], "both --set and --sweep"),
        (["--sweep", "validation=0.1,0.2"], "cannot be swept"),
        (["--trials", "0"], "--trials"),
        (["--set", "validation=0.00001"], "empty"),
    ],
)
def test_bad_sweeps_are_refused(tmp_path, command, arguments, expected):
    status, _, message = command("run", "--methods", "apl", "--out", tmp_path, *arguments)
    assert status == 2 and expected in message


def test_a_sweep_of_one_methods_value_is_marked_as_unequal(tmp_path, command):
    arguments = ["--methods", "an,apl", "--settings", "bdl", "--sweep", "apl.tau_top=0.7,0.8,0.9", *flags(TINY)]
    assert "UNEQUAL (an: not tuned; apl: 3 trials)" in command("run", *arguments, "--out", tmp_path)[1]


def test_sweeps_over_other_values_are_marked_as_unequal(tmp_path, command):
    tiny_grid(tmp_path, "ai", sweep={"lr": [0.1, 0.2]})
    tiny_grid(tmp_path, "an", sweep={"lr": [0.3, 0.4]})
    assert "UNEQUAL (seed 0: ai lr=0.1, lr=0.2; an lr=0.3, lr=0.4)" in command("leaderboard", tmp_path)[1]


@pytest.mark.parametrize("seed", range(5))
def test_a_group_stays_on_one_side_of_the_validation_split(seed):
    groups = np.array([f"patient {row // 6}" if row < 90 else "" for row in range(120)])
    train = plbench.Split(SOURCE.train.images, SOURCE.train.labels, list(groups))
    training, validation = hold_out(plbench.Dataset(SOURCE.classes, train, SOURCE.test), 0.25, seed)
    assert set(groups[training]) & set(groups[validation]) <= {""}
    assert abs(len(validation) - 30) <= 3 and sorted([*training, *validation]) == list(range(120))


def test_diagnostics_count_the_true_positives_among_the_reported_labels(tmp_path, command):
    @plbench.register_method("marker")
    def marker(logits, labels, indices, epoch, report):
        report(
            flipped=(indices[:, None] < 10 * epoch).expand_as(labels), ignored=(labels == 0) & (torch.arange(24) < 3)
        )
        return logits.sum()

    tiny_grid(tmp_path, "marker")
    (cell,), (record,) = plan(["an"], TINY), read_results([tmp_path])
    hidden = np.where(cell.mask.labels == 0, cell.data.dataset.train.labels, 0)
    for epoch in record.epochs:
        flipped, ignored = hidden[: 10 * epoch["epoch"]], hidden[:, :3]
        expected = [
            (flipped != 0).sum(),
            (flipped == 1).sum(),
            (ignored != 0).sum(),
            (ignored == 1).sum(),
            (hidden == 1).sum(),
        ]
        names = "flipped", "flipped_positives", "ignored", "ignored_positives", "hidden_positives"
        assert [epoch[name] for name in names] == expected
    assert f"{expected[1]} of {expected[0]}" in command("leaderboard", tmp_path, "--show", "diagnostics")[1]


@pytest.mark.parametrize("arguments", [{"recipe": "demo"}, PROBE], ids=["images", "features"])
@pytest.mark.slow
def test_sparse_labels_give_the_results_of_dense_ones(tmp_path, command, arguments):
    rng = np.random.default_rng(0)
    train, test = (split.labels * (rng.random(split.labels.shape) < 0.6) for split in (SOURCE.train, SOURCE.test))
    groups = {"first": SOURCE.classes[:5], "rest": SOURCE.classes[5:]}
    register("dense", train, test, class_groups=groups)
    register("sparse", csr_array(train), csr_array(test), class_groups=groups)
    overrides = {**SHORT, "validation": 0.3, "image_size": 32}
    plbench.run_grid(
        ["apl", "selective"], "bdl", datasets="dense,sparse", overrides=overrides, out=tmp_path, **arguments
    )
    for select, threshold in (("last", 0.5), ("last", "fitted-per-class"), ("clean-validation", "fitted")):
        values = plbench.load_results(tmp_path, select, threshold=threshold)[
            ["mAP", "CF1", "OF1", "mAP first"]
        ].to_numpy()
        assert np.isfinite(values).all()
        np.testing.assert_allclose(values[:2], values[2:])
    dense, sparse = (record for record in read_results([tmp_path]) if record.method.name == "apl")
    assert json.dumps(dense.epochs) == json.dumps(sparse.epochs)
    scores, labels = stored_split(dense, dense.evaluations[-1], "test")
    expected = [
        average_precision_score(truth[truth != 0] == 1, column[truth != 0])
        for truth, column in zip(labels.T[:5], scores.T, strict=False)
        if 1 in truth
    ]
    assert dense.evaluations[-1].test["mAP first"] == pytest.approx(100 * np.mean(expected))
    assert "sparse mAP first" in command("leaderboard", tmp_path, "--format", "csv")[1]
