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
from scripts.studies.claims import verdict_tables
from scripts.studies.correlations import correlation_table
from scripts.studies.overview import overview_tables
from scripts.studies.study import Study
from tests.boards import pretend, stand_ins
from tests.helpers import PROBE, PROJECT, tiny_grid
from tests.pages import block, words

RESULTS = PROJECT / "leaderboards" / "results"


def study_of(folder):
    return Study(folder.name, read_results([folder]))


def verdicts(study, over="seeds and searches"):
    tables = [table for table in verdict_tables({"study": study}) if table.title.endswith(f"over {over}")]
    return {row.label: entry.text for table in tables for row in table.rows for entry in row.entries}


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
    gains = {"pasl": [0, 0, 0], "hpl": [1.0, 1.1, 1.2], "apl": [2, 0, 1], "splc": [5, 3.1, 4.2], "an": [2, -0.1, 1]}
    found = verdicts(made_up_study(tmp_path, gains))
    low, high = stats.ttest_rel(gains["hpl"], gains["pasl"]).confidence_interval()
    assert found["hpl beats pasl under bdl"] == f"holds: +1.10 ({low:+.2f} to {high:+.2f})"
    assert found["apl beats hpl under bdl"].startswith("undecided: -0.10")
    assert found["apl beats splc under bdl"].startswith("does not hold: -3.10")
    assert found["apl beats an under bdl"].startswith("no difference: +0.03")
    assert found["apl beats ll-ct under bdl"] == "not run"


def test_the_overview_puts_each_setting_between_no_labels_and_all_labels(tmp_path):
    scores = {"bdl": 60, "partial": 50, "full": 70}

    def score(cell):
        return 40 if cell.method.name == "clip-zero-shot" else scores[cell.mask.setting.name] + cell.seed

    with stand_ins():
        grid = {"settings": list(scores), "proportions": [0.1], "seeds": [0, 1], "backbone": "clip-vit-tiny"}
        pretend(tmp_path, score, methods=["clip-zero-shot", "text-prior+an"], **grid)
    tables = overview_tables({"coco-text-prior": study_of(tmp_path)})
    found = {table.title: [row.entries[0].text for row in table.rows] for table in tables}
    assert found["bdl"] == ["40.0", "60.5", "70.5"] and found["partial 0.1"] == ["40.0", "50.5", "70.5"]
    assert found["full"] == ["40.0", "70.5"]


def test_the_interval_over_seeds_and_images_is_rebuilt_without_the_predictions(tmp_path):
    tiny_grid(tmp_path / "runs/study", ["an", "apl"], seeds=[0, 1, 2], **PROBE)
    row = plbench.compare(tmp_path / "runs/study", baseline="an", interval="both").set_index("method").loc["apl"]
    (tmp_path / "results").mkdir()
    results.main([str(tmp_path / "results"), "--add", str(tmp_path / "runs")])
    shutil.rmtree(tmp_path / "runs")
    found = verdicts(results.read_studies(tmp_path / "results")["study"], "seeds, searches and test images")
    found = found["apl beats an under bdl"]
    assert found.endswith(f": {row.difference:+z.2f} ({row.low:+z.2f} to {row.high:+z.2f})")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seeds": [0, 1], "trials": 1}, "the tuning budgets differ"),
        ({"seeds": [0], "trials": 2}, "not all rows have seed 1"),
    ],
)
def test_an_unfair_or_unfinished_grid_is_not_published(tmp_path, capsys, other, message):
    pretend(tmp_path / "runs/study", methods=["an"], settings=["bdl"], seeds=[0, 1], trials=2)
    pretend(tmp_path / "runs/study", methods=["apl"], settings=["bdl"], **other)
    (tmp_path / "results").mkdir()
    with pytest.raises(SystemExit):
        results.main([str(tmp_path / "results"), "--add", str(tmp_path / "runs")])
    assert message in capsys.readouterr().err and not any((tmp_path / "results").iterdir())


def test_a_grid_with_no_finished_cell_is_not_published():
    with pytest.raises(plbench.InputError, match="unfinished"):
        Study("early", [])


def test_at_a_pinned_rate_only_a_method_with_nothing_to_search_may_have_one_trial(tmp_path):
    grid = {"settings": ["bdl"], "seeds": [0, 1], "overrides": {"lr": 0.01, "validation": 0.2}}
    pretend(tmp_path, methods=["an", "apl"], trials=3, **grid)
    assert len(study_of(tmp_path).records) == 2 * (1 + 3)
    pretend(tmp_path, methods=["splc"], **grid)
    with pytest.raises(plbench.InputError, match="the tuning budgets differ"):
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


def test_the_published_tables_match_their_records():
    pages = results.pages(results.read_studies(RESULTS))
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
