"""`plbench run` with no methods: the shortlist, the schedule, and the recommendation."""

import copy
import shlex
import shutil

import numpy as np
import pytest
from scipy import stats

import plbench
from plbench.base.annotation import Annotation, find_annotation
from plbench.leaderboards.tables.recommendation import recommend
from plbench.method.registry import METHODS
from plbench.planning.shortlist import CANDIDATES, shortlist
from plbench.recipes import RECIPES, fitted_to
from plbench.results.best_model import choose, ranked_candidates
from plbench.results.reading import read_results
from plbench.results.reproduce import command_for
from scripts.studies.label_kinds import generated, hide
from tests.helpers import plan
from tests.tables import QUICK, printed_commands, shapes_table


def labels_with(positives, negatives):
    labels = np.zeros((100, 4), np.int8)
    labels[:positives], labels[100 - negatives :] = 1, -1
    return labels


@pytest.mark.parametrize(
    ("positives", "negatives", "wanted", "unwanted", "reason"),
    [
        (20, 0, "hill", {"ai", "partial-bce"}, "no known negatives"),
        (20, 1, "hill", {"ai", "partial-bce"}, "too few known negatives"),
        (5, 25, "partial-bce", set(), "30.0% of the training labels are known (20 present, 100 absent)"),
        (20, 60, "ai", {"em"}, "80.0%"),
        (20, 80, "asl", {"ai", "apl", "splc"}, "no blanks"),
    ],
)
def test_the_shortlist_suits_the_labels(positives, negatives, wanted, unwanted, reason):
    methods, why = shortlist(labels_with(positives, negatives), Annotation())
    assert {"an", wanted} <= set(methods) and not unwanted & set(methods) and reason in why


def test_negatives_of_one_class_do_not_bring_ai_back():
    labels = labels_with(20, 0)
    labels[20:, 0] = -1
    assert "ai" not in shortlist(labels, Annotation()).methods


@pytest.mark.parametrize(("kind", "ignores_blanks"), [("bdl", False), ("joined", False), ("random", True)])
def test_blanks_are_not_ignored_where_blocks_follow_the_positives(kind, ignores_blanks):
    rng = np.random.default_rng(0)
    labels = hide(kind, generated(rng, 300)[1], rng)
    methods = shortlist(labels, find_annotation(labels)).methods
    assert ("ai" in methods) == ignores_blanks != ("annotation-likelihood" in methods)


def test_candidates_need_nothing_but_cached_pooled_features():
    for method in map(METHODS.get, CANDIDATES):
        assert not (method.needs_maps or method.needs_strong_view or method.first_stage)


@pytest.mark.parametrize(
    ("recipe", "images", "batch", "epochs"),
    [
        ("probe", 128, 32, 30),
        ("probe", 5_120, 128, 30),
        ("probe", 128_000, 128, 6),
        ("probe", 10**7, 128, 5),
        ("finetune", 4, 16, 40),
        ("finetune", 128, 16, 38),
        ("finetune", 5_120, 32, 10),
        ("finetune", 128_000, 32, 5),
        ("bdl-paper", 128, 128, 30),
    ],
)
def test_the_schedule_and_the_average_fit_the_table(recipe, images, batch, epochs):
    fitted = fitted_to(RECIPES[recipe], images, ())
    assert (fitted.batch_size, fitted.epochs) == (batch, epochs)
    if recipe != "bdl-paper":
        steps = epochs * -(-images // batch)
        assert fitted.ema_decay_for(steps) ** steps < 0.01 and 5 <= epochs // fitted.evaluate_every < 20


def test_only_a_table_is_fitted_and_never_against_the_user(tmp_path):
    table, _ = shapes_table(tmp_path, 40)

    def schedules(dataset, sweep=None, **values):
        request = {"datasets": [str(dataset)], "recipe": "probe", "sweep": sweep or {}}
        cells = plan(["an"], {"image_size": 32, **values}, ["given"], "small-cnn", **request)
        return [(cell.recipe.batch_size, cell.recipe.epochs) for cell in cells]

    assert schedules("shapes", **{"shapes.train_images": 40}) == [(128, 30)]
    assert schedules(table) == [(32, 120)]
    assert schedules(table, epochs=30) == [(128, 30)]
    assert schedules(table, batch_size=4) == [(4, 30)]
    assert schedules(table, {"batch_size": [4, 64]}) == [(4, 30), (64, 30)]


@pytest.mark.parametrize("values", [[], ["--set", "epochs=30"]])
def test_a_fitted_cell_is_reproduced(tmp_path, command, values):
    table, _ = shapes_table(tmp_path, 40)
    assert command("run", "--methods", "an", "--datasets", table, *QUICK, *values, "--out", tmp_path / "runs")[0] == 0
    again = shlex.split(command_for(read_results([tmp_path / "runs"])[0]))[1:]
    assert "1 already finished" in command(*again, "--out", tmp_path / "runs")[2]


def test_every_method_gets_the_same_budget(tmp_path, command):
    table, _ = shapes_table(tmp_path, 60, negatives=False)
    flags = ["--set", "labels.blank=negative-in-test", "--add-methods", "asl", "--dry-run", "--out", tmp_path / "runs"]
    status, listing, message = command("run", "--datasets", table, *QUICK, *flags)
    methods = [line.split("|")[4].strip() for line in listing.splitlines() if line.startswith("| labels")]
    assert status == 0 and "Recommendation" not in listing and "no known negatives" in message
    assert {methods.count(name) for name in methods} == {1} and {"asl", "ridge", "logistic"} <= set(methods)
    assert "ai" not in methods and f"up to {len(methods) * 4 * 5} trials" in listing


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--datasets", "shapes"], "one of --settings"),
        (["--datasets", "shapes", "--settings", "bdl", "--set", "validation=0"], "needs validation"),
        (["--datasets", "shapes", "--settings", "full", "--set", "apl.tau_top=0.8"], "apl is not in this grid"),
        (["--datasets", "shapes", "--settings", "full", "--add-methods", "mien"], "Unknown method"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(tmp_path, command, flags, expected):
    status, _, message = command("run", *flags, "--out", tmp_path / "runs")
    assert status == 2 and expected in message and not (tmp_path / "runs").exists()


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's $HOME, `here`")
    table, _ = shapes_table(folder, 80, "My labels.csv", blank=0.6)
    values = {"image_size": 32, "epochs": 3, "my-labels.test_share": 0.3, "validation": 0.2}
    arguments = {"backbone": "small-cnn", "overrides": values, "seeds": "0,1,2", "trials": 2, "devices": "cpu"}
    plbench.run_grid(datasets=table, out=folder / "runs", **arguments)
    return table, folder / "runs"


@pytest.mark.slow
def test_the_printed_command_fine_tunes_what_export_would_take(compared, command, tmp_path):
    table, runs = compared[0], shutil.copytree(compared[1], tmp_path / "my runs")
    flags = ["--set", "epochs=3", "--set", "my-labels.test_share=0.3", "--seeds", "0,1,2", "--trials", "2"]
    flags += ["--set", "validation=0.2"]
    status, report, message = command("run", "--datasets", table, *QUICK, *flags, "--out", runs)
    winner, field = choose(read_results([runs])).record, ranked_candidates(read_results([runs]))
    assert status == 0 and "0 to run" in message and f"Recommendation: {winner.method.name}." in report
    finetune, export = map(shlex.split, printed_commands(report))
    assert export == ["plbench", "export", str(runs), "--out", "model"] and report.rstrip().endswith("```")
    assert command(*finetune[1:], "--set", "epochs=1")[0] == 0
    (tuned,) = [record for record in read_results([runs]) if record.recipe.name == "finetune"]
    best = next(rival.best.record for rival in field if not rival.best.record.is_solved)
    assert (tuned.method.name, tuned.method.options) == (best.method.name, best.method.options)
    assert all(getattr(tuned, part) == getattr(best, part) for part in ("dataset", "mask", "seed"))
    assert tuned.recipe.values["lr"] == RECIPES["finetune"].lr


def with_merits(runs, merits):
    """The records, with a validation score for each method and seed, and test scores in the opposite order."""
    records = [copy.deepcopy(record) for record in read_results([runs]) if record.method.name in merits]
    for record in records:
        merit = merits[record.method.name][record.seed]
        for evaluation in record.evaluations:
            evaluation.validation = {"known_mAP": merit, "assumed_negative_mAP": merit}
            evaluation.test["mAP"] = None if merit is None else 100 - merit
    return records


def test_validation_decides_and_the_interval_allows_for_images_that_splits_share(compared):
    merits = {"ai": [40, 50.2, 59.9], "an": [50, 60, 70], "apl": [51, 58, 69]}
    text = recommend(with_merits(compared[1], merits), compared[1])
    gaps = np.subtract(merits["apl"], merits["an"])
    low, high = stats.t.interval(0.95 ** (1 / 3), 2, gaps.mean(), gaps.std(ddof=1) * np.sqrt(1 / 3 + 0.2 / 0.8))
    assert (
        "Recommendation: an." in text and f"({low:+.2f} to {high:+.2f})" in text and f"up to {high:.1f} points" in text
    )
    assert "first on 2 of 3 seeds. It is clearly ahead of ai, but cannot be told from apl" in text
    del merits["apl"]
    assert "How sure: clear" in recommend(with_merits(compared[1], merits), compared[1])


def test_it_says_when_it_cannot_tell(compared):
    runs = compared[1]
    records = with_merits(runs, {"ai": [40, 50, 60], "an": [50, 60, 70]})
    assert "one seed gives no interval" in recommend([record for record in records if record.seed == 0], runs)
    records[0].status, records[0].evaluations = "failed", []
    assert "1 cell of ai failed" in recommend(records, runs)
    assert recommend(with_merits(runs, {"an": [None] * 3}), runs).startswith("No recommendation")


def test_export_is_told_the_cell_when_the_folder_holds_other_runs(compared, tmp_path):
    runs = shutil.copytree(compared[1], tmp_path / "runs")
    records = read_results([runs])
    other, _ = shapes_table(tmp_path, 30, "other.csv")
    values = {"image_size": 32, "epochs": 1}
    plbench.run_grid("an", datasets=other, backbone="small-cnn", overrides=values, devices="cpu", out=runs)
    assert f"--cell {choose(records).record.id}" in printed_commands(recommend(records, runs))[-1]
