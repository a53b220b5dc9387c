"""Sheets of true, known and recovered labels."""

import numpy as np
import pytest
import torch
from PIL import Image

import plbench
from plbench.planning.rebuilding import cell_of
from plbench.results.best_model import choose
from plbench.results.reading import read_results
from plbench.results.score_files import stored_split
from plbench.review.label_sheet import Tag, columns_of, sample_rows, training_logits
from tests.helpers import PROBE, tiny_grid
from tests.tables import shapes_table


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    tiny_grid(out, "ai,an", "bdl,full", {"validation": 0.2, "epochs": 4, "evaluate_every": 1}, **PROBE)
    return out


def test_only_unknown_labels_are_recovered_and_each_is_judged():
    truth, visible = np.array([[1, 1, -1, 0, 1, -1]]), np.array([[1, 0, 0, 0, 0, -1]])
    logits = {"mine": np.array([[5, 1, 3, 0, -1, 5]])}
    assert columns_of("abcdef", truth, visible, logits, 0) == {
        "true": [[Tag("a"), Tag("b"), Tag("e")]],
        "known": [[Tag("a")]],
        "recovered by mine": [[Tag("c", "✗"), Tag("b", "✓"), Tag("d", "?")]],
    }
    assert list(columns_of("abcdef", visible, visible, logits, 0)) == ["known", "recovered by mine"]


def test_the_scores_are_the_chosen_models_for_the_rows_shown(runs):
    choice = choose([record for record in read_results([runs]) if record.setting.name == "bdl"], method="an")
    cell = cell_of(choice.record)
    rows = sample_rows(cell, 5)
    hidden = (cell.data.dataset.train.labels == 1) & (cell.mask.visible == 0)
    assert len(set(rows) & set(cell.mask.training_rows)) == 5 and hidden[rows].any(axis=1).all()
    found = training_logits(cell, choice, np.append(rows, cell.mask.validation_rows[::-1]), torch.device("cpu"))
    np.testing.assert_allclose(
        found[5:], stored_split(choice.record, choice.evaluation, "validation")[0][::-1], atol=1e-5
    )


def test_a_sheet_is_drawn_for_a_table_with_odd_class_names(tmp_path, command):
    table, _ = shapes_table(tmp_path, 30)
    table.write_text(table.read_text().replace("red", r"$\bad{$ 猫", 1))
    values = {"backbone": "small-cnn", "image_size": 32, "epochs": 1}
    plbench.run_grid("ai", datasets=table, overrides=values, devices="cpu", out=tmp_path / "runs")
    heights = []
    for images in (1, 3):  # an earlier sheet may be replaced
        flags = ["--out", tmp_path / "sheet.png", "--images", images, "--threshold", 0.01, "--devices", "cpu"]
        assert command("sheet", tmp_path / "runs", *flags)[0] == 0
        heights.append(Image.open(tmp_path / "sheet.png").height)
    assert heights[1] > 2 * heights[0]
    assert "is kept" in command("sheet", tmp_path / "runs", "--out", tmp_path / "photos" / "0000.png")[2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "--settings with one of: bdl, full"),
        (["--settings", "full"], "none to recover"),
        (["--settings", "bdl", "--methods", "an,apl"], "Valid choices: ai, an"),
        (["--settings", "bdl", "--seeds", "3"], "all these methods ran: 0"),
        (["--settings", "bdl", "--images", "99"], "--images"),
    ],
)
def test_a_sheet_that_cannot_be_drawn_is_refused(runs, command, tmp_path, flags, expected):
    status, _, message = command("sheet", runs, "--out", tmp_path / "sheet.pdf", *flags)
    assert status == 2 and expected in message and not (tmp_path / "sheet.pdf").exists()
