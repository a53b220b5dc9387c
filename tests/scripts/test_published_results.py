"""The published results: packs of records, the tables that are rebuilt from them, and the claims."""

import lzma
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

import plbench
from plbench.results.reading import read_results
from scripts.studies import results
from scripts.studies.claims import CLAIMS, tuning_luck_table, verdict_tables
from scripts.studies.correlations import correlation_table
from scripts.studies.new_method import best_candidate
from scripts.studies.study import Study
from tests.boards import pretend, stand_ins
from tests.helpers import PROBE, PROJECT, tiny_grid
from tests.pages import block, words

RESULTS = PROJECT / "leaderboards" / "results"


def study_of(folder):
    return Study(folder.name, read_results([folder]))


def verdicts(*searches, interval=0):
    table = verdict_tables("Claims", CLAIMS, {"study": searches})[interval]
    return {row.label: row.entries[0].text for row in table.rows}


def made_up_study(folder, gains):
    pretend(
        folder,
        lambda cell: 50 + cell.seed + gains[cell.method.name][cell.seed],
        methods=list(gains),
        settings=["bdl"],
        seeds=[0, 1, 2],
    )
    return study_of(folder)


def test_a_pack_gives_the_results_of_its_grid_and_no_local_path(tmp_path, command):
    tiny_grid(tmp_path / "runs/study", ["an", "apl"], seeds=[0, 1], trials=2, data_root=tmp_path, **PROBE)
    (tmp_path / "results").mkdir()
    for _ in range(2):  # adding the same cells again changes nothing
        results.main([str(tmp_path / "results"), "--add", str(tmp_path / "runs")])
    packed, original = (
        plbench.load_results(tmp_path / folder / "study").drop(columns=["folder", "seconds"]).sort_values("id")
        for folder in ("results", "runs")
    )
    pd.testing.assert_frame_equal(packed.reset_index(drop=True), original.reset_index(drop=True), atol=1e-4)
    pack = tmp_path / "results/study/all.records.xz"
    assert str(tmp_path).encode() not in lzma.decompress(pack.read_bytes())
    assert command("leaderboard", pack.parent, "--format", "html", "--show", "diagnostics")[0] == 0
    status, _, errors = command("leaderboard", pack.parent, "--threshold", "0.3")
    assert status == 2 and "holds only metrics" in errors
    for content in (pack.read_bytes()[:-20], lzma.compress(b"[1]\n")):
        pack.write_bytes(content)
        status, _, errors = command("leaderboard", pack.parent)
        assert status == 2 and str(pack) in errors


def test_claims_are_judged_by_their_intervals(tmp_path):
    gains = {"pasl": [0, 0, 0], "hpl": [1.0, 1.1, 1.2], "apl": [2, 0, 1], "splc": [5, 3.1, 4.2], "bn-bce": [0, 0, 0]}

    def score(cell):
        share = cell.mask.setting.proportion
        if cell.method.name == "sr":
            return 50 + cell.seed + {0.1: 3 + cell.seed / 10, 0.9: 1, None: 0}[share]
        return 50 + cell.seed + gains[cell.method.name][cell.seed]

    with stand_ins():
        grid = {"settings": ["bdl", "partial"], "proportions": [0.1, 0.9], "seeds": [0, 1, 2]}
        pretend(tmp_path / "runs/made-up", score, methods=[*gains, "sr"], **grid)
    found = verdicts(study_of(tmp_path / "runs/made-up"))
    low, high = stats.ttest_rel(gains["hpl"], gains["pasl"]).confidence_interval()
    assert found["HPL beats PASL under bdl"] == f"holds: +1.10 ({low:+.2f} to {high:+.2f})"
    assert found["APL beats HPL under bdl"].startswith("undecided: -0.10")
    assert found["APL beats SPLC under bdl"].startswith("does not hold: -3.10")
    assert found["Saliency pooling helps more at 10% than at 90%"].startswith("holds: +2.10")
    assert found["APL beats LL-Ct under bdl"] == "not run"


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (1.0, 2.0, "holds"),
        (1.0, -1.0, "undecided"),
        (-1.0, -0.3, "does not hold"),
        (0.2, -0.2, "no difference"),
        (0.2, 0.2, "no difference"),
        (0.0, 1.0, "undecided"),
    ],
)
def test_a_verdict_must_survive_a_second_tune_seed(tmp_path, first, second, verdict):
    noise = [-0.02, 0, 0.02]
    searches = [
        made_up_study(tmp_path / str(number), {"pasl": noise, "hpl": [gain] * 3})
        for number, gain in enumerate((first, second))
    ]
    margin = stats.ttest_1samp(noise, 0).confidence_interval().high
    span = f"{min(first, second) - margin:+.2f} to {max(first, second) + margin:+.2f}"
    assert verdicts(*searches)["HPL beats PASL under bdl"] == f"{verdict}: {(first + second) / 2:+.2f} ({span})"
    (row,) = tuning_luck_table({"study": searches}).rows
    assert [float(entry.text) for entry in row.entries] == pytest.approx(
        [2, abs(first - second) / 2, abs(first - second)]
    )


def test_the_interval_over_seeds_and_images_is_rebuilt_without_the_predictions(tmp_path):
    tiny_grid(tmp_path / "runs/study", ["an", "apl"], seeds=[0, 1, 2], **PROBE)
    row = plbench.compare(tmp_path / "runs/study", baseline="an", interval="both").set_index("method").loc["apl"]
    (tmp_path / "results").mkdir()
    results.main([str(tmp_path / "results"), "--add", str(tmp_path / "runs")])
    shutil.rmtree(tmp_path / "runs")
    found = verdicts(results.read_studies(tmp_path / "results")["study"], interval=1)["APL beats AN under bdl"]
    assert found.endswith(f": {row.difference:+z.2f} ({row.low:+z.2f} to {row.high:+z.2f})")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seeds": [0, 1], "trials": 2, "overrides": {"epochs": 3}}, "mixes recipes, masks or versions"),
        ({"seeds": [0, 1], "trials": 1}, "lacks some methods' trials or seeds"),
        ({"seeds": [0], "trials": 2}, "lacks some methods' trials or seeds"),
    ],
)
def test_an_unlike_or_unfinished_grid_is_not_published(tmp_path, capsys, other, message):
    pretend(tmp_path / "runs/study", methods=["an"], settings=["bdl"], seeds=[0, 1], trials=2)
    pretend(tmp_path / "runs/study", methods=["apl"], settings=["bdl"], **other)
    (tmp_path / "results").mkdir()
    with pytest.raises(SystemExit):
        results.main([str(tmp_path / "results"), "--add", str(tmp_path / "runs")])
    assert message in capsys.readouterr().err and not any((tmp_path / "results").iterdir())


def test_at_a_pinned_rate_only_a_method_with_nothing_to_search_may_have_one_trial(tmp_path):
    grid = {"settings": ["bdl"], "seeds": [0, 1], "overrides": {"lr": 0.01, "validation": 0.2}}
    pretend(tmp_path, methods=["an", "apl"], trials=3, **grid)
    assert len(study_of(tmp_path).records) == 2 * (1 + 3)
    pretend(tmp_path, methods=["splc"], **grid)
    with pytest.raises(plbench.InputError, match="lacks some methods' trials"):
        study_of(tmp_path)


def test_a_study_that_ranks_as_the_paper_does_correlates_fully(tmp_path):
    on_coco_with_tresnet = ["ai", "an", "asl", "ll", "splc", "pasl", "apl", "selective"]

    def score(cell):
        return on_coco_with_tresnet.index(cell.method.name.partition("-")[0]) ** 2

    pretend(tmp_path, score, methods=on_coco_with_tresnet, settings=["bdl"], overrides={"validation": 0.2})
    table = correlation_table({"ours": study_of(tmp_path)})
    rho = {row.label: row.entries[0].text for row in table.rows}
    # With ResNet-101, LL and SPLC each rise by one place, PASL falls by two, and APL and Selective swap.
    assert rho["paper: coco2014, TResNet-L"] == "1.00"
    assert rho["paper: coco2014, ResNet-101"] == f"{1 - 6 * (1 + 1 + 4 + 1 + 1) / (8 * 63):.2f}"


def test_the_best_candidate_is_chosen_on_validation(tmp_path):
    for name in ("first", "second"):
        plbench.register_method(name)(lambda logits, labels: logits.sum())
    on_validation = {"an": 60.0, "first": 40.0, "second": 50.0}
    grid = {"settings": ["bdl", "partial"], "proportions": [0.1], "overrides": {"validation": 0.2}}
    pretend(tmp_path, lambda cell: 100 - on_validation[cell.method.name], methods=list(on_validation), **grid)
    study = study_of(tmp_path)
    for record in study.records:
        for evaluation in record.evaluations:
            evaluation.validation["clean_mAP"] = on_validation[record.method.name]
    assert best_candidate(study) == "second"


@pytest.fixture(scope="module")
def published():
    return results.read_studies(RESULTS)


def test_the_candidate_that_was_confirmed_is_the_best_on_validation(published):
    winner = best_candidate(published["new-method/validation"])
    confirmations = [study for name, study in published.items() if name.startswith("new-method/fresh-")]
    assert len(confirmations) == 3
    for study in confirmations:
        assert {winner, "ridge", "logistic"} < {record.method.name for record in study.records}
        assert min(record.seed for record in study.records) >= 10


def test_the_published_tables_match_their_records(published):
    pages = results.pages(published)
    assert len(pages) > 1
    for path, text in pages.items():
        assert (RESULTS / path).read_text(encoding="utf-8") == text, "run `make results`"


def test_the_readme_quotes_the_published_records(command, monkeypatch):
    def first_table(text):
        lines = re.search(r"^(\|.*\n)+", text, re.M)[0].splitlines()
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "---" not in line]

    monkeypatch.chdir(PROJECT)
    _, *arguments = words(block("README.md", "plbench compare leaderboards"))
    without_p_values = [[*row[:-2], row[-1]] for row in first_table(command(*arguments)[1])]
    assert first_table(Path("README.md").read_text(encoding="utf-8")) == without_p_values
