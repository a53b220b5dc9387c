"""Markdown, CSV and LaTeX; merged folders; tables that are kept apart."""

import csv
import io
import os
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.boards import HOSTILE, cells_of, hostile_results, made_up_score, pretend
from tests.helpers import program, run_process

EXPECTED = Path(__file__).parents[1] / "expected"
BDL = "mAP, CF1 and OF1 on Shapes, block-diagonal labels"


def mixed_results(out):
    def score(cell):
        fates = {("ai", 0.9, 0): "failed", ("ai", 0.9, 1): "failed", ("an", 0.9, 1): "declined"}
        bonus = cell.seed * len(cell.method.name) / 4
        return fates.get((cell.method.name, cell.mask.setting.proportion, cell.seed), made_up_score(cell) + bonus)

    pretend(out, score, suite="bdl-table5", seeds=[0, 1])
    pretend(out, score, suite="sr-st-table1", backbone="resnet101.tv_in1k")
    return pretend(out, score, methods="ai,an,splc", proportions=[0.1, 0.9], seeds=[0, 1])


@pytest.mark.parametrize("name", ["tables.md", "tables.csv", "tables.tex"])
def test_tables_match_those_checked_in(tmp_path, command, name):
    """After a deliberate change, rewrite them with PLBENCH_UPDATE_EXPECTED=1 and read the difference."""
    assert command("leaderboard", mixed_results(tmp_path), "--out", tmp_path / name)[0] == 0
    text = re.sub(r"\b[0-9a-f]{16}\b|(?<=data )[0-9a-f]{8}", "HASH", (tmp_path / name).read_text(encoding="utf-8"))
    if os.environ.get("PLBENCH_UPDATE_EXPECTED"):
        (EXPECTED / name).write_text(text, encoding="utf-8")
    assert text == (EXPECTED / name).read_text(encoding="utf-8")


def test_names_stay_text_in_markdown(tmp_path, command):
    tokens = MarkdownIt("commonmark").enable("table").parse(command("leaderboard", hostile_results(tmp_path))[1])
    inline = [token.children for token in tokens if token.type == "inline"]
    texts = ["".join(part.content for part in parts) for parts in inline if all(part.type == "text" for part in parts)]
    assert {"=<b>_suite|", *HOSTILE} <= set(texts)
    assert {part.content for parts in inline for part in parts if part.type == "html_inline"} == {"<u>", "</u>"}


def test_names_stay_text_in_csv(tmp_path, command):
    lines = list(csv.DictReader(io.StringIO(command("leaderboard", hostile_results(tmp_path), "--format", "csv")[1])))
    assert [line["row"] for line in lines] == [f"'{name}" if name[0] == "=" else name for name in HOSTILE]
    assert {line["table"] for line in lines} == {"'=<b>_suite|"}
    assert (float(lines[0]["value"]), float(lines[0]["std"])) == pytest.approx((61.5, 0.5**0.5), abs=1e-6)


@pytest.mark.slow
def test_latex_compiles_and_names_stay_text(tmp_path, command):
    pdflatex, pdftotext = program("pdflatex"), program("pdftotext")
    hostile_results(mixed_results(tmp_path))
    pretend(tmp_path, suite="sr-st-table5")
    pretend(tmp_path, methods="apl", settings="full", sweep={"apl.bank_length": range(1, 71)})
    assert (
        command("leaderboard", tmp_path, "--baseline", "a|b", "--show", "trials", "--out", tmp_path / "all.tex")[0] == 0
    )
    result = run_process(pdflatex, "-interaction=nonstopmode", "-no-shell-escape", "all.tex", cwd=tmp_path)
    assert result.returncode == 0 and "too large" not in result.stdout, result.stdout[-2000:]
    text = run_process(pdftotext, "-layout", tmp_path / "all.pdf", "-").stdout
    assert all(name.replace("漢", "[U+6F22]") in text for name in HOSTILE)
    assert "bank_length=70)" in text and "78.25 (−16.38)" in text


def test_folders_merge_and_conflicts_are_reported(tmp_path, command):
    grid = {"settings": "bdl", "methods": "an,apl"}
    pretend(tmp_path / "old", lambda cell: 90, **grid)
    pretend(tmp_path / "new", lambda cell: 50 if cell.method.name == "an" else "failed", written="2025", **grid)
    pretend(tmp_path / "more", methods="asl", settings="bdl")
    status, output, message = command("leaderboard", *(tmp_path / name for name in ("new", "old", "more", "more")))
    ((lines, caption),) = cells_of(output).values()
    assert status == 0 and [line[:2] for line in lines[1:4]] == [
        ["APL", "**90.00**"],
        ["ASL", "<u>61.00</u>"],
        ["AN", "50.00"],
    ]
    assert message.count("Conflict") == 2 and "Conflict: an on shapes" in caption
    assert f"mAP 50.00 in {tmp_path / 'new'}, and not the copy that ends at mAP 90.00 in {tmp_path / 'old'}" in message


def test_two_versions_of_a_method_are_reported(tmp_path, command):
    for folder, written in (("a", "2024"), ("b", "2025")):
        plugin = tmp_path / "plugin.py"
        plugin.write_text(f"import plbench\nplbench.register_method('mine')(lambda z, y: z.sum() * {written})")
        pretend(
            tmp_path / folder,
            lambda _, at=written: int(at[2:]),
            written,
            methods="mine",
            settings="bdl",
            plugins=plugin,
        )
    _, output, message = command("leaderboard", tmp_path / "a", tmp_path / "b")
    assert "1 cell of older versions or searches of mine" in message
    assert [line[:2] for line in cells_of(output)[BDL][0][1:]] == [["mine", "25.00"]]


@pytest.mark.parametrize(
    ("change", "first", "second"),
    [
        ({"overrides": {"epochs": 3}}, "epochs=10", "epochs=3"),
        ({"recipe": "finetune"}, "recipe demo", "recipe finetune"),
        ({"overrides": {"bdl.per_image": 2}}, "bdl.per_image=1", "bdl.per_image=2"),
        ({"sweep": {"lr": [0.1, 0.2]}, "overrides": {"validation": 0}}, "lr=0.01", "lr tuned"),
    ],
)
def test_unlike_runs_are_separate_tables_that_name_the_difference(tmp_path, command, change, first, second):
    pretend(tmp_path, methods="an", settings="bdl")
    pretend(tmp_path, written="2025", methods="apl", settings="bdl", **change)
    tables = cells_of(command("leaderboard", tmp_path)[1])
    assert list(tables) == [rf"{BDL} \[{first}\]", rf"{BDL} \[{second}\]"]
    assert all("Not ranked with the other tables" in caption for _, caption in tables.values())


def test_a_folder_as_out_is_bad_input(tmp_path, command):
    status, _, message = command("leaderboard", tmp_path, "--out", tmp_path)
    assert status == 2 and "is a folder" in message
