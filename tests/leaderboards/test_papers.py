"""The transcription of the papers' tables."""

import re
import statistics

import pytest

from plbench.leaderboards.papers import published_tables
from plbench.suites.suite_files import built_in_suites, open_suite

TABLES = published_tables()


def rows(name):
    table, found = TABLES[name], {}
    for place, figure in table.figures.items():
        found.setdefault(place[: len(table.down)], []).append(float(figure))
    return found


def test_every_suite_has_its_source_and_every_figure_has_a_place():
    assert TABLES.keys() == built_in_suites().keys() and len(TABLES) == 19
    for name, table in TABLES.items():
        suite = open_suite(name).table
        declared = {
            "row": [*(row.label for row in suite.all_rows), *["Gain"] * bool(suite.gain)],
            "backbone": suite.backbones,
            "dataset": suite.datasets,
            "setting": suite.settings,
            "proportion": [*suite.proportions, "average"],
            "metric": suite.metrics,
        }
        assert bool(table.figures) == ("table" in name or name == "cole-finetune") and table.citation and table.protocol
        for place in table.figures:
            assert all(value in declared[axis] for axis, value in zip([*table.down, *table.across], place, strict=True))


@pytest.mark.parametrize(
    ("name", "off"), [("sr-st-table4", {("Curriculum",), ("SR-ST*",)}), ("sr-st-table5", {("vg200", "SR-ST")})]
)
def test_rows_average_to_their_printed_average(name, off):
    gaps = {key: abs(statistics.fmean(row[:-1]) - row[-1]) for key, row in rows(name).items()}
    assert max(gaps.values()) < 0.1  # both sides are rounded
    assert {key for key, gap in gaps.items() if gap > 0.05} == off
    assert all(key[-1] in " ".join(TABLES[name].remarks) for key in off)


def test_f1_averages_stay_below_the_harmonic_mean_of_the_averages_but_for_the_row_that_is_noted():
    above = {
        key
        for key, row in rows("sr-st-table6").items()
        for precision, recall, f1 in ((row[1:4], row[4:]) if len(row) == 7 else ())
        if f1 > statistics.harmonic_mean([precision, recall]) + 0.1
    }
    assert above == {("voc2007", "SARB")} and "SARB" in TABLES["sr-st-table6"].remarks[0]


def test_tables_that_repeat_one_another_agree():
    detailed = rows("sr-st-table5")
    assert {key: row[0] for key, row in rows("sr-st-table6").items()} == {key: row[-1] for key, row in detailed.items()}
    assert rows("sr-st-table1")["resnet101.tv_in1k",] == detailed["coco2014", "SR-ST"][:9:2]
    main, gains = rows("bdl-table1"), rows("bdl-table2")
    for method in ("PASL", "APL"):
        assert rows("bdl-table5")["bdl", method] == main["tresnet_l.miil_in1k", method][::3]
    assert [a - b for a, b in zip(gains["DualCoOp+APL",], gains["DualCoOp",], strict=True)] == pytest.approx(
        gains["Gain",]
    )
    score, positives, annotated = rows("bdl-table4")["bdl", "APL"]
    labels = rows("bdl-table4")["full", "PASL"][2]
    assert labels == 82_081 * 80 and score == round(main["tresnet_l.miil_in1k", "APL-EMA"][3], 1)
    assert [round(100 * part / labels, 2) for part in (annotated, positives)] == rows("bdl-table6")["coco2014",][2:]


def test_the_margins_that_the_text_claims():
    main = {key[1]: row for key, row in rows("bdl-table1").items() if key[0].startswith("tresnet")}
    others = [row for name, row in main.items() if not name.startswith("APL")]
    assert [main["APL"][at] - max(row[at] for row in others) for at in (0, 6)] == pytest.approx([1.09, 0.82])
    assert rows("bdl-table3")["APL",][0] - rows("bdl-table3")["SPLC",][0] == pytest.approx(1.15)


def test_each_row_is_a_line_of_the_paper_under_its_own_name(shared):
    spellings = {"SR-ST": "Ours", "APL": "(Our )?APL", "Gain": "", "coco2014": "COCO2014", "bdl": "", "partial": ""}
    for name, table in TABLES.items():
        if not name.startswith(("bdl", "sr-st")):
            continue
        file = "block-diagonal-labels.txt" if name.startswith("bdl") else "sr-st-appendix.txt"
        text = re.sub(r"</?u>|\([\d.]+%\)|%", "", (shared / "papers" / file).read_text(encoding="utf-8"))
        text = re.sub(r"\t-(?=\t)", "", text)
        printed, after = {}, 0
        for place, figure in table.figures.items():
            printed.setdefault(place[: len(table.down)], []).append(figure)
        for key, figures in printed.items():
            if key[0] == "single-positive":  # the counts are printed once
                figures = figures[:1]
            label = key[-1] if table.down[-1] != "backbone" else ""
            start = spellings.get(label.rstrip("*"), re.escape(label.rstrip("*")))
            line = re.compile(rf"\t?{start}[^\t\n]*\t" + "\t".join(map(re.escape, figures)) + r"(\t|\n)", re.IGNORECASE)
            found = line.search(text, after)
            assert found, (name, key)
            after = found.end() - 1
