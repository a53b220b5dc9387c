"""A suite of one's own as LaTeX: declared labels, and what is printed for a paper's readers."""

import pytest

from tests.boards import pretend
from tests.helpers import program, run_process

SUITE = r"""version = 2
datasets = "shapes"
settings = "bdl"
seeds = [0, 1]
notes = ["Ask Ann about this."]
rows = [
    { label = "Plain $5", method = "an" },
    { label = "No penalty", latex = 'Ours ($\lambda=0$)', method = "splc" },
    { label = "Swept", latex = '\textsc{Apl}', method = "apl", each = { apl.tau_top = [0.8, 0.9] } },
    { label = "Theirs", latex = '$\beta$-net', source = "Table 9", figures = { bdl = 50 } },
]
"""


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    return pretend(tmp_path / "runs", suite=tmp_path / "suite.toml", overrides={"epochs": 2})


@pytest.mark.parametrize("flags", [["--fragment"], ["--format", "latex"]])
def test_labels_stay_in_both_tables_and_notes_are_comments(runs, command, flags):
    status, text, message = command("leaderboard", runs, "--baseline", "an", *flags)
    comments = " ".join(line for line in text.splitlines() if line.startswith("%"))
    printed = "\n".join(line for line in text.splitlines() if not line.startswith("%"))
    scores, differences, _ = printed.split(r"\end{tabular}")
    for table in (scores, differences):
        assert all(label in table for label in (r"{Ours ($\lambda=0$)} &", r"{\textsc{Apl} (tau\_top=0.9)} &"))
    assert r"Plain \$5 &" in scores and r"{$\beta$-net} $\dagger$ &" in scores and "Table 9; not measured" in scores
    for note in ("Ask Ann about this.", "Departs from its suite"):
        assert note in comments and note not in printed
    assert status == 0 and "Departs from its suite" in message


def test_other_formats_print_the_plain_label(runs, command):
    for kind in ("markdown", "csv"):
        text = command("leaderboard", runs, "--format", kind)[1]
        assert "No penalty" in text and "lambda" not in text


def test_readers_are_told_that_quoted_scores_are_of_another_experiment(tmp_path, command):
    text = command("leaderboard", pretend(tmp_path, suite="bdl-table5", overrides={"epochs": 2}), "--fragment")[1]
    (caption,) = (line for line in text.splitlines() if line.startswith(r"\caption"))
    assert "Marked paper: its figure" in caption and "NOT the paper's experiment." in caption
    assert "epochs=2" not in caption


def test_the_notes_of_a_suite_that_only_counts_labels_are_comments_too(tmp_path, command):
    (tmp_path / "suite.toml").write_text(SUITE.partition("rows")[0] + 'metrics = ["known %"]')
    text = command("leaderboard", pretend(tmp_path / "runs", suite=tmp_path / "suite.toml"), "--fragment")[1]
    assert [line[0] for line in text.splitlines() if "Ask Ann" in line] == ["%"]


@pytest.mark.slow
def test_a_declared_label_is_typeset(runs, command, tmp_path):
    pdflatex, pdftotext = program("pdflatex"), program("pdftotext")
    assert command("leaderboard", runs, "--baseline", "an", "--out", tmp_path / "all.tex")[0] == 0
    result = run_process(pdflatex, "-interaction=nonstopmode", "-no-shell-escape", "all.tex", cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-2000:]
    text = run_process(pdftotext, "-layout", tmp_path / "all.pdf", "-").stdout
    assert text.count("Ours (λ = 0)") == 2 and "Ann" not in text
