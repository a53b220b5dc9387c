"""The published results: packs of records, the tables that are rebuilt from them, and the claims."""

import lzma

import pandas as pd
import pytest
from scipy import stats

import plbench
from plbench.leaderboards.claims import claims_table
from plbench.leaderboards.combinations import confirmation_table, search_table
from plbench.leaderboards.correlations import correlation_tables
from plbench.leaderboards.studies import Study
from plbench.results.records import read_records
from plbench.tools.maintenance import results

from .boards import pretend, stand_ins
from .helpers import PROBE, PROJECT, tiny_grid

RESULTS = PROJECT / "leaderboards" / "results"


def study_of(folder):
    return Study(folder.name, read_records([folder]))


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
    table = claims_table({"made-up": study_of(tmp_path / "runs/made-up")})
    verdicts = {row.label: row.entries[0].text for row in table.rows}
    low, high = stats.ttest_rel(gains["hpl"], gains["pasl"]).confidence_interval()
    assert verdicts["HPL beats PASL under bdl"] == f"holds: +1.10 ± {(high - low) / 2:.2f}"
    assert verdicts["APL beats HPL under bdl"].startswith("undecided: -0.10")
    assert verdicts["APL beats SPLC under bdl"].startswith("does not hold: -3.10")
    assert verdicts["Saliency pooling helps more at 10% than at 90%"].startswith("holds: +2.10")
    assert verdicts["APL beats LL under bdl"] == "not run"


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seeds": [0, 1], "trials": 2, "overrides": {"epochs": 3}}, "mixes datasets, recipes or masks"),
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
    (table,) = correlation_tables({"ours": study_of(tmp_path)})
    rho = {row.label: row.entries[0].text for row in table.rows}
    # With ResNet-101, LL and SPLC each rise by one place, PASL falls by two, and APL and Selective swap.
    assert rho["paper: coco2014, TResNet-L"] == "1.00"
    assert rho["paper: coco2014, ResNet-101"] == f"{1 - 6 * (1 + 1 + 4 + 1 + 1) / (8 * 63):.2f}"


def test_a_narrowed_head_stands_for_its_method_in_a_correlation(tmp_path):
    as_in_table_5 = ["ssgrl", "ml-gcn", "splc", "selective", "sst", "plcl", "hst", "sarb", "dsrb", "sr-st"]
    grid = {"settings": ["partial"], "proportions": [0.1], "overrides": {"validation": 0.2, "sst.width": 8}}
    pretend(tmp_path, lambda cell: 50 - as_in_table_5.index(cell.method.name), methods=as_in_table_5, **grid)
    study = study_of(tmp_path)
    (table,) = correlation_tables({"ours": study})
    assert "sst (width=8)" in study.rows(0.1)
    assert [row.entries[0].text for row in table.rows] == ["-1.00", "1.00"]


def test_the_search_chooses_on_validation_and_is_judged_on_fresh_seeds(tmp_path):
    def study(name, scores, seeds):
        grid = {"settings": ["bdl", "partial"], "proportions": [0.1], "overrides": {"validation": 0.2}}
        pretend(
            tmp_path / name,
            lambda cell: scores[cell.method.name][cell.seed % 2],
            methods=list(scores),
            seeds=seeds,
            **grid,
        )
        return study_of(tmp_path / name)

    # Validation reverses the order of these test scores.
    candidates = study("search", {"sr+apl": (40, 40), "sr+an": (60, 60)}, [0, 1])
    published = study("published", {"an": (55, 55), "apl": (45, 45)}, [0, 1])
    fresh = study("fresh", {"sr+apl": (52, 53.1), "sr+an": (90, 90), "apl": (50, 51), "an": (0, 0)}, [2, 3])
    searched = {row.label: row.entries[0].mean for row in search_table(candidates, published).rows}
    assert searched == {"sr+an": -60, "sr+apl": -40, "apl": -45}
    row = confirmation_table(candidates, published, {"fresh": fresh}).rows[0]
    assert row.label == "sr+apl beats apl under bdl"
    assert row.entries[0].text == f"holds: +2.05 ± {stats.t.ppf(0.975, 1) * 0.05:.2f} (52.55 and 50.50)"


def test_the_published_tables_match_their_records():
    pages = results.pages(results.read_studies(RESULTS))
    assert len(pages) > 1
    for path, text in pages.items():
        assert (RESULTS / path).read_text(encoding="utf-8") == text, "run `make results`"


def test_the_readme_quotes_the_published_records():
    lines = (PROJECT / "README.md").read_text(encoding="utf-8").partition("## ")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    frame = plbench.load_results(RESULTS / "tuned-coco-resnet18")
    scores = frame.groupby(["setting", "method"])["mAP"]
    assert rows
    for title, *entries in rows:
        places = [(title.partition("`")[0], method) for method in header[1:]]
        assert entries == [f"{scores.mean()[place]:.1f} ± {scores.std()[place]:.1f}" for place in places]
