"""Tables that go into a paper unedited: their order, names and captions, the reader's choices, quotes and LaTeX."""

import csv
import io
import random
import re

import pytest

import plbench
from plbench.leaderboards.comparison import shared_seeds
from plbench.leaderboards.merging import read_folders
from plbench.leaderboards.report import build_report, read_report_options
from plbench.method.registry import METHODS
from plbench.results.titles import BUILT_IN
from scripts.docs.method_sheets import titles
from tests.boards import cells_of, hostile_results, pretend
from tests.helpers import PROJECT, program, run_process, tiny_grid

STUDY = PROJECT / "tests/release/4323f4e/packs/coco.records.xz"
GRID = {"methods": "an,ll-ct,splc", "settings": "bdl,partial", "proportions": [0.1, 0.5]}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return pretend(tmp_path_factory.mktemp("results"), seeds=[0, 1, 2], **GRID)


@pytest.fixture
def table(command):
    def first(*arguments):
        status, output, message = command("leaderboard", *arguments)
        assert status == 0, message
        return next(iter(cells_of(output).values()))

    return first


def test_settings_stand_side_by_side_best_first_under_the_papers_names(results, table):
    lines, _ = table(results)
    assert lines[0] == ["Method", "Block-diagonal", "Partial: 10%", "50%", "Average"]
    assert [line[0] for line in lines[1:]] == ["LL-Ct", "SPLC", "AN"]
    assert lines[3][1:] == ["61.00 ± 1.00", "62.00 ± 1.00", "66.00 ± 1.00", "64.00 ± 1.00"]


def test_the_csv_keeps_its_tables_rows_and_slugs(results, command):
    lines = list(csv.DictReader(io.StringIO(command("leaderboard", results, "--format", "csv")[1])))
    places = list(dict.fromkeys((line["table"], line["weights"], line["row"]) for line in lines))
    titles = "shapes, bdl", "shapes, partial: mAP by share of labels known"
    assert places == [
        (title, kind, row) for title in titles for kind in ("raw", "ema") for row in ("an", "ll-ct", "splc")
    ]
    assert {line["column"] for line in lines} == {"shapes mAP", "shapes CF1", "shapes OF1", "10%", "50%", "Average"}


def test_the_caption_is_short_and_the_details_hold_all_the_rest(command):
    _, body, lead, warnings, *details = command("leaderboard", STUDY)[1].strip().split("\n\n")
    assert len(body.splitlines()) == 29 and len(lead.split()) <= 70 and not re.search(r"[0-9a-f]{8}", lead + warnings)
    assert "- This is not the official split of COCO 2014." in warnings
    said = " ".join([warnings, *details])
    for text in ("Under bdl, coco2014 (data 16a57857)", "Recipe probe", "Seeds 0, 1, 2", "Šidák", "chance level"):
        assert text in said
    whole = next(csv.DictReader(io.StringIO(command("leaderboard", STUDY, "--format", "csv")[1])))["caption"]
    assert all(text in whole for text in ("ResNet-18, frozen", "not the official split", "data 16a57857"))


def test_the_reader_chooses_methods_seeds_metrics_weights_and_digits(results, table):
    lines, caption = table(results, "--methods", "AN,splc", "--seeds", "1-2", "--metrics", "cf1", "--digits", 1)
    assert [line[:2] for line in lines[1:]] == [["SPLC", "**62.5** ± 0.7"], ["AN", "<u>60.5</u> ± 0.7"]]
    assert "over 2 seeds" in caption and "F1 at 0.5" in caption
    lines, caption = table(results, "--weights", "ema", "--seeds", 0)
    assert lines[3][:2] == ["AN", "60.50"] and "EMA weights" in caption
    lines, _ = table(results, "--weights", "both", "--seeds", 0)
    assert len(lines) == 4 and lines[0][1:3] == ["Block-diagonal: Raw", "EMA"] and lines[3][1:3] == ["60.00", "60.50"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--seeds 7", "Choose --seeds among 0, 1, 2"),
        ("--metrics mapp", "Unknown metric 'mapp'"),
        ("--weights model.pt", "kind of weights"),
        ("--digits many", "from 0 to 4"),
        ("--cite", "Add --fragment"),
        ("--fragment --format html", "writes LaTeX"),
    ],
)
def test_bad_choices_are_refused(results, command, flags, expected):
    status, _, message = command("leaderboard", results, *flags.split())
    assert status == 2 and expected in message


def test_a_colleagues_extra_seed_unranks_nobody(results, table, tmp_path):
    pretend(tmp_path, seeds=[3], **GRID | {"methods": "an"})
    lines, caption = table(results, tmp_path)
    assert lines == table(results)[0] and "- Left out: seed 3" in caption
    assert table(results, tmp_path, "--seeds", "0-3")[0][1][1].startswith("61.50")


def test_a_method_that_has_only_begun_costs_the_others_no_seed(results, table, tmp_path):
    lines, _ = table(results, pretend(tmp_path, seeds=[0], **GRID | {"methods": "apl"}))
    assert lines[:4] == table(results)[0] and lines[4][:2] == ["APL", "61.00 (1 of 3 seeds)"]


def test_extra_seeds_of_any_methods_leave_the_shared_ones():
    draws = random.Random(0)
    for _ in range(200):
        base = set(range(draws.randint(1, 10)))
        extras = [set(draws.sample(range(10, 30), draws.randint(0, len(base)))) for _ in range(draws.randint(1, 9))]
        assert shared_seeds([base, *(base | extra for extra in extras)]) == base


def test_a_plugin_gives_its_title_later_without_training_again(tmp_path, command):
    def run(**names):
        METHODS.forget_module(__name__)
        plbench.register_method("mine", **names)(lambda logits, labels: logits.square().sum())
        return tiny_grid(tmp_path, "mine,an", overrides={"epochs": 1})["id"].tolist()

    assert run() == run(title="AN", about=plbench.About(cite="me2025", url="javascript:alert(1)"))
    text = command("leaderboard", tmp_path, "--fragment", "--cite")[1]
    assert r"AN {[}mine{]}~\cite{me2025}" in text and r"AN {[}an{]}~\cite{cole2021single,shen2024block}" in text
    assert 'href="javascript' not in command("leaderboard", tmp_path, "--format", "html")[1]


def test_every_built_in_method_has_a_title_a_link_and_an_entry():
    assert BUILT_IN.read_text(encoding="utf-8") == titles(), "run scripts.docs.method_sheets"
    entries = (PROJECT / "methods/papers.bib").read_text(encoding="utf-8").split("\n\n")
    links = {re.split("[{,]", entry)[1]: re.search(r"url = \{(.*)\}", entry)[1] for entry in entries}
    for method in METHODS.all().values():
        assert method.title and links.get(method.about.cite.rpartition(",")[2], "") == method.about.url, method.name


QUOTING = """version = 2
datasets = "shapes"
settings = ["bdl", "partial"]
proportions = [0.1, 0.5]
rows = [{{ method = "an", source = "Mine", figures = {{ bdl = 50 }} }}, "apl", {{ label = "Theirs", {} }}]
"""


def test_a_users_suite_quotes_any_paper(tmp_path, table):
    suite = tmp_path / "suite.toml"
    suite.write_text(QUOTING.format('source = "Table 9", figures = { BDL = "99.10", "50% partial" = 1.5 }'))
    lines, caption = table(pretend(tmp_path, suite=suite))
    assert lines[1][:2] == ["AN", "<u>60.00</u> [50 (+10.00)]"] and lines[2][1] == "**61.00**"
    assert lines[3] == ["Theirs †", "99.10", "", "1.5"] and "- † Theirs: quoted from Table 9; not measured" in caption
    for flags in (["--metrics", "CF1"], ["--weights", "ema"]):  # those figures are of the raw weights' mAP
        assert not re.search(r"99\.10|\[50", str(table(tmp_path, *flags)[0]))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("figures = { bdl = 1 }", "no source"),
        ('source = "T"', "no `method`"),
        ('source = "T", figures = { bdl = "high" }', "figures bdl"),
        ('source = "T", figures = { "10%" = 1 }', "names no setting"),
        ('source = "T", figures = { partial = 1 }', "names no proportion"),
        ('source = "T", figures = { "partial 20%" = 1 }', "'20%'"),
        ('source = "T", figures = { bdl = 1, "shapes bdl" = 2 }', "one place"),
        ('source = "T", figures = { bdl = 1 }, cite = "a}b"', "cite"),
    ],
)
def test_a_bad_quote_is_refused(tmp_path, command, row, expected):
    (tmp_path / "suite.toml").write_text(QUOTING.format(row))
    status, _, message = command("run", "--suite", tmp_path / "suite.toml", "--out", tmp_path / "out")
    assert status == 2 and expected in message and not (tmp_path / "out").exists()


def test_a_users_bibliography_is_never_replaced(results, command, tmp_path):
    (tmp_path / "paper.bib").write_text("@article{mine,}")
    assert command("leaderboard", results, "--bibtex", tmp_path / "paper.bib")[0] == 2
    for _ in range(2):
        assert command("leaderboard", results, "--bibtex", tmp_path / "new.bib")[0] == 0
    keys = re.findall(r"@\w+\{(\w+),", (tmp_path / "new.bib").read_text())
    assert sorted(keys) == ["cole2021single", "kim2022large", "shen2024block", "zhang2021simple"]


@pytest.mark.slow
def test_a_fragment_compiles_in_a_two_column_article(tmp_path, command):
    pdflatex, bibtex, pdftotext = map(program, ("pdflatex", "bibtex", "pdftotext"))
    folder = hostile_results(pretend(pretend(tmp_path / "runs", suite="bdl-table1"), suite="sr-st-table5"))
    flags = ["--fragment", "--cite", "--out", tmp_path / "tables.tex", "--bibtex", tmp_path / "methods.bib"]
    assert command("leaderboard", STUDY, folder, *flags)[0] == 0
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\usepackage[margin=2cm]{geometry}"
        r"\begin{document}See Table \ref{tab:map-on-coco-2014-block-diagonal-and-partial-labels-recipe-probe}."
        r"\input{tables}"
        r"\clearpage\bibliographystyle{plain}\bibliography{methods}\end{document}"
    )
    latex = [pdflatex, "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    for step in (latex, [bibtex, "paper"], latex, latex):
        result = run_process(*step, cwd=tmp_path, errors="replace")
        assert result.returncode == 0, result.stdout[-2000:]
    assert not re.search("undefined|too large|Overfull|multiply", result.stdout), result.stdout[-2000:]
    text = run_process(pdftotext, "-layout", tmp_path / "paper.pdf", "-").stdout
    ll_ct = plbench.load_results(STUDY).query("method == 'll-ct' and setting == 'bdl'")["mAP"].mean()
    assert re.search(rf"LL-Ct \[\d+\] +{ll_ct:.2f}", text) and "a|b" in text and "16a57857" not in text


LABELLED = r"""version = 2
datasets = "shapes"
settings = "bdl"
seeds = [0, 1]
notes = ["Ask the second author."]
rows = [
    { label = "Baseline", method = "an" },
    { label = "No top", latex = 'APL, $\tau=1$', method = "apl", set = { apl.tau_top = 1.0 }, cite = "mine" },
]
"""


def test_a_suites_difference_table_keeps_its_labels_and_its_notes_are_details(tmp_path):
    (tmp_path / "suite.toml").write_text(LABELLED)
    records, runs = read_folders([pretend(tmp_path, suite=tmp_path / "suite.toml")])
    scores, differences = build_report(records, read_report_options(baseline="an"), runs)
    (row,) = differences.rows
    assert differences.name.endswith("mAP minus Baseline") and row.entries[0].mean == 1
    assert (row.shown.title, row.shown.cite) == ("No top", "mine")
    assert differences.latex_labels == scores.latex_labels == {"No top": r"APL, $\tau=1$"}
    assert "Ask the second author." in scores.details and "Ask the second author." not in scores.warnings
