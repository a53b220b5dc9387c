"""`--ablate` and `--sensitivity`: one thing changes around each seed's winner, and the main table never sees it."""

import csv
import io
import shutil

import numpy as np
import pytest
from scipy import stats

import plbench
from plbench.planning.building import CellBuilder
from plbench.planning.plan import plan_grid
from plbench.results.reading import read_results
from plbench.results.reproduce import command_for
from plbench.results.schema import Tuning
from plbench.suites.description import Grid
from tests import layouts
from tests.helpers import PROBE, TINY, plan, tiny_grid, write_plugin
from tests.pages import words

TUNED = {"tune": 4, "seeds": "0-2", "proportions": 0.5, "overrides": {"epochs": 2, "batch_size": 16}, "devices": "cpu"}
CHANGES = {"ablate": "50% & <b>: asl.gamma_neg=0", "sensitivity": {"asl.lr": [0.3, 0.001]}}


def run(folder, **arguments):
    arguments = {"datasets": folder / "vectors.npz", "out": folder / "runs", **TUNED, **arguments}
    return plbench.run_grid("an,asl", "partial", **arguments)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """In `before` is the main run alone, and in `runs` its variants too."""
    folder = tmp_path_factory.mktemp("study")
    features, present = layouts.vectors(200)
    noise = np.random.default_rng(1).normal(0, 3 * features.std(), features.shape)  # so that searches disagree
    np.savez(folder / "vectors.npz", features=features + noise, labels=present)
    run(folder)
    shutil.copytree(folder / "runs", folder / "before")
    run(folder, **CHANGES)
    return folder


def values_of(result):
    return {**result.recipe.values, **result.method.options}


def test_each_seed_keeps_its_own_winner_and_no_search_runs_again(study):
    results = read_results([study / "runs"], with_variants=True)
    wholes = {result.seed: result for result in results if result.method.name == "asl" and not result.variant}
    variants = [result for result in results if result.variant]
    assert len(variants) == 9 and len({repr(whole.tuned_values) for whole in wholes.values()}) > 1
    for variant in variants:
        whole, ((name, value),) = wholes[variant.seed], variant.variant.values.items()
        assert values_of(variant) == values_of(whole) | {name.rpartition(".")[2]: value}
        assert (variant.variant.whole, variant.mask, variant.tuning) == (whole.id, whole.mask, whole.tuning)
    trials = [{path.name for path in (study / name).glob("tuning/cells/*")} for name in ("before", "runs")]
    assert trials[0] == trials[1]


def test_nothing_else_changes_in_a_folder_or_in_its_pack(study, command, tmp_path):
    earlier_pack, pack = tmp_path / "before.records.xz", tmp_path / "all.records.xz"
    assert command("pack", study / "before", "--out", earlier_pack)[0] == 0
    assert command("pack", study / "runs", "--out", pack)[0] == 0
    for earlier, results in ((study / "before", study / "runs"), (earlier_pack, pack)):
        printed = command("leaderboard", earlier)[1], command("compare", earlier)[1]
        assert (command("leaderboard", results, "--tables", "main")[1], command("compare", results)[1]) == printed
        assert len(plbench.load_results(results)) == 6
        assert plbench.load_results(results, variants=True).groupby("variant")["chosen"].agg(list).sum() == [False] * 9
    assert command("leaderboard", pack, "--digits", 0)[1] == command("leaderboard", study / "runs", "--digits", 0)[1]
    assert {result.id for result in read_results([study / "runs"])} == set(plbench.load_results(study / "before")["id"])


def test_the_difference_has_the_interval_of_a_paired_t_test(study, command):
    frame = plbench.load_results(study / "runs", variants=True).query("method == 'asl'")
    whole, ablated = frame[frame["variant"].isna()]["mAP"], frame[frame["variant"] == "50% & <b>"]["mAP"]
    expected = stats.ttest_rel(ablated.to_numpy(), whole.to_numpy()).confidence_interval()
    text = command("leaderboard", study / "runs", "--tables", "ablation", "--format", "csv", "--weights", "raw")[1]
    (line,) = [line for line in csv.DictReader(io.StringIO(text)) if line["interval_low"]]
    assert (float(line["interval_low"]), float(line["interval_high"])) == pytest.approx(expected, abs=1e-5)


def test_a_curve_is_in_the_order_of_its_values_and_fits_no_threshold_on_another_model(study, command):
    flags = "--tables", "sensitivity", "--metrics", "CF1", "--threshold", "fitted"
    rows = [line.split("|")[1:3] for line in command("leaderboard", study / "runs", *flags)[1].splitlines()[4:7]]
    assert [name.strip() for name, _ in rows] == ["ASL", "lr = 0.001", "lr = 0.3"]
    assert ["n/a" in score for _, score in rows] == [False, True, True]


@pytest.mark.slow
def test_the_page_and_latex_keep_a_label_as_text(study, command):
    page = command("leaderboard", study / "runs", "--format", "html")[1]
    assert "50% &amp; &lt;b&gt;" in page and page.count('<img alt="Sensitivity of ASL to lr') == 1
    assert r"50\% \& " in command("leaderboard", study / "runs", "--fragment")[1]


def test_a_variants_command_makes_that_cell(study, command, tmp_path):
    variant = next(result for result in read_results([study / "runs"], with_variants=True) if result.variant)
    assert command(*words(command_for(variant))[1:], "--out", tmp_path, "--devices", "cpu")[0] == 0
    assert list(plbench.load_results(tmp_path)["id"]) == [variant.id]


def test_a_file_of_winners_gives_the_same_variants(study, tmp_path):
    again = plbench.run_grid(suite=study / "runs/winners.toml", out=tmp_path, devices="cpu", **CHANGES)
    assert set(again["id"]) == set(plbench.load_results(study / "runs", variants=True)["id"])


def test_variants_go_with_the_search_that_they_came_from(study, command, tmp_path):
    out = shutil.copytree(study / "runs", tmp_path / "runs")
    run(study, out=out, tune_seed=1)
    results = plbench.load_results(out, variants=True)
    still_winners = set(results["id"]) & set(plbench.load_results(study / "before").query("method == 'asl'")["id"])
    assert results["variant"].count() == 3 * len(still_winners) < 9


def test_variants_go_with_the_version_of_their_method(tmp_path, command):
    def register(factor):
        body = f"""
        @plbench.register_method("edited")
        def edited(logits, labels, *, weight=1.0):
            return {factor} * weight * F.softplus(-labels * logits).sum()
        """
        return write_plugin(tmp_path, body)

    tiny_grid(tmp_path / "runs", "edited", plugins=register(1), ablate="edited.weight=2", **PROBE)
    assert "Ablation of edited" in command("leaderboard", tmp_path / "runs")[1]
    tiny_grid(tmp_path / "runs", "edited", plugins=register(30), **PROBE)
    assert "Ablation" not in command("leaderboard", tmp_path / "runs")[1]


def requests_of_a_combination(**flags):
    grid = Grid.read({"methods": "sr+em", "settings": "bdl", "overrides": TINY, **flags})
    return plan_grid(grid, CellBuilder(grid.out))


def test_a_part_is_dropped_or_replaced_and_the_others_keep_their_values():
    given = TINY | {"sr.alpha": 0.25, "em.alpha": 0.5}
    whole, *variants = requests_of_a_combination(overrides=given, ablate=["sr", "em=an", "sr,em.alpha=0.75"])
    assert (whole.cell.options["sr_alpha"], whole.cell.options["em_alpha"]) == (0.25, 0.5)
    found = [(item.listing().variant.label, item.cell.method.name, item.cell.options["alpha"]) for item in variants]
    assert found == [("without SR", "em", 0.5), ("AN for EM", "sr+an", 0.25), ("without SR, alpha = 0.75", "em", 0.75)]


def test_a_part_that_stays_keeps_what_the_search_chose_for_it():
    whole, variant = requests_of_a_combination(ablate="sr", tune=4)
    values = {"lr": 0.125, "sr+em.sr_alpha": 0.25, "sr+em.em_alpha": 0.5}
    chosen = variant.with_winner(values, Tuning())
    assert (chosen.cell.method.name, chosen.cell.recipe.lr, chosen.cell.options["alpha"]) == ("em", 0.125, 0.5)
    assert chosen.listing().variant.whole == whole.with_winner(values, Tuning()).cell.id != whole.cell.id
    assert chosen.listing().place == variant.listing().place  # by which a job on a cluster enters its choice


def test_a_recipe_value_changes_what_is_built():
    whole, changed = plan("an", TINY, ablate="augmentation=none,image_size=16")
    assert changed.backbone.image_size == 16 != whole.backbone.image_size
    assert (whole.recipe_code.augmentation.name, changed.recipe_code.augmentation.name) == ("flip", "none")


def test_a_suites_table_has_no_variant(tmp_path, command):
    suite = tmp_path / "suite.toml"
    suite.write_text('version = 2\ndatasets = ["shapes"]\nsettings = ["bdl"]\nrows = ["an", "asl"]')
    tiny_grid(tmp_path / "runs", None, suite=suite, **PROBE)
    before = command("leaderboard", tmp_path / "runs")[1]
    tiny_grid(tmp_path / "runs", None, suite=suite, ablate=["asl.gamma_neg=0", "asl.clip=0"], **PROBE)
    after = command("leaderboard", tmp_path / "runs", "--suite", "suite")[1]
    assert after.startswith(before) and after.count("### Ablation of") == 1
    narrowed = command("leaderboard", tmp_path / "runs", "--methods", "asl,clip = 0")[1]
    assert "clip = 0" in narrowed and "neg = 0" in after and "neg = 0" not in narrowed


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        ("apl", {"ablate": "sr"}, "no combination in this grid has sr"),
        ("apl", {"ablate": "apl.tau=1"}, "tau_top"),
        ("apl", {"ablate": "asl.gamma_neg=1"}, "asl is not in this grid"),
        ("apl", {"ablate": "validation=0.5"}, "no part of a method"),
        ("apl", {"ablate": "apl.tau_top=high"}, "Bad value 'high'"),
        ("apl", {"sensitivity": {"lr": "0.1,0.2"}, "trials": 3}, "Search with --tune"),
        ("apl", {"sweep": {"augmentation": "flip,none"}, "tune": 2}, "cannot vary augmentation"),
        ("sr+apl", {"ablate": "sr,apl"}, "drops every part"),
        ("sr+apl", {"ablate": "apl,apl.tau_top=0.9"}, "drops the part that has it"),
    ],
)
def test_a_bad_change_is_refused_before_any_training(methods, flags, message):
    with pytest.raises(plbench.InputError, match=message):
        plan(methods, TINY, **flags)
