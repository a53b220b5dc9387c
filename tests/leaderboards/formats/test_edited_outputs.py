"""What a user changes by hand in a leaderboard's files survives the next command."""

import re

import pytest

from tests.boards import pretend


def test_the_bibtex_keeps_added_and_corrected_entries_and_gains_the_missing(tmp_path, command):
    runs, bibliography = pretend(tmp_path / "runs", methods="an,splc", settings="bdl"), tmp_path / "methods.bib"
    assert command("leaderboard", runs, "--methods", "an", "--bibtex", bibliography)[0] == 0
    edited = "@article{mine,\n  author = {Müller},\n}\n" + bibliography.read_text().replace("2024}", "2025}")
    assert "2025" in edited
    bibliography.write_bytes(edited.encode("latin-1"))
    for methods in ("splc", "an,splc"):
        assert command("leaderboard", runs, "--methods", methods, "--bibtex", bibliography)[0] == 0
    text = bibliography.read_text(encoding="latin-1")
    assert text.startswith(edited)
    assert re.findall(r"@\w+\{(\w+),", text) == ["mine", "shen2024block", "cole2021single", "zhang2021simple"]


@pytest.mark.parametrize("name", ["board.md", "board.csv", "board.tex", "board.html", "plots/plots.md"])
def test_an_edited_table_page_or_caption_is_kept(tmp_path, command, name):
    runs, path = pretend(tmp_path / "runs", methods="an", settings="bdl"), tmp_path / name
    flags = ["--plots", path.parent] if name.startswith("plots") else ["--out", path]
    assert [command("leaderboard", runs, *flags)[0] for _ in range(2)] == [0, 0]
    path.write_bytes(edited := path.read_bytes() + b"A remark of my own.\n")
    status, _, message = command("leaderboard", runs, *flags)
    assert status == 2 and "was changed" in message and path.read_bytes() == edited
