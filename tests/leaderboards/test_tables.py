import copy
import re

import pytest

from plbench.leaderboards.formats.markdown import render_markdown
from plbench.leaderboards.report import build_report, read_report_options
from plbench.results.info import Shown
from plbench.results.reading import read_results
from plbench.results.schema import Evaluation
from tests.helpers import tiny_grid


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """A real record, altered to stand for any cell and score."""
    out = tmp_path_factory.mktemp("template")
    tiny_grid(out, "an", overrides={"ema_decay": None})
    (template,) = read_results([out])

    def make(method, score, seed=0, proportion=None, status="done", dataset="shapes", mask="mask"):
        record = copy.deepcopy(template)
        record.id, record.seed, record.status = repr((method, seed, proportion, dataset, mask)), seed, status
        record.method.name, record.dataset.name, record.mask.hash = method, dataset, mask
        record.method.shown, record.dataset.title = Shown(title=method), None
        record.setting.name, record.setting.proportion = "partial" if proportion else "bdl", proportion
        metrics = {"mAP": score, "CF1": score and score - 1, "OF1": score and 100 - score}
        record.evaluations = [Evaluation(epoch=2, weights="raw", test=metrics)] if status == "done" else []
        return record

    return make


def tables(records):
    text = render_markdown(build_report(records, read_report_options()))
    lines = [[line for line in table.splitlines() if line.startswith("| ")] for table in text.split("### ")[1:]]
    return [[[part.strip() for part in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table] for table in lines]


def test_bdl_is_methods_against_datasets_and_metrics(made_up):
    scores = {"coco": {"a": 60, "b": 70, "c": 65}, "voc": {"a": 90, "b": 80}}
    assert tables([made_up(name, score, dataset=data) for data in scores for name, score in scores[data].items()]) == [
        [
            ["Method", "coco: mAP", "CF1", "OF1", "voc: mAP", "CF1", "OF1"],
            ["a", "60.00", "59.00", "**40.00**", "**90.00**", "**89.00**", "<u>10.00</u>"],
            ["b", "**70.00**", "**69.00**", "30.00", "<u>80.00</u>", "<u>79.00</u>", "**20.00**"],
            ["c", "<u>65.00</u>", "<u>64.00</u>", "<u>35.00</u>", "missing", "missing", "missing"],
        ]
    ]


def test_partial_is_methods_against_proportions_and_no_average_hides_a_gap(made_up):
    scores = {"a": [(40, 42), (60, 66)], "b": [(30, 32.1), (61, 63)], "c": [(99, None), (None, None)]}
    records = [
        made_up(name, score, seed, proportion, "done" if score else "failed")
        for name, rows in scores.items()
        for proportion, by_seed in zip((0.1, 0.9), rows, strict=True)
        for seed, score in enumerate(by_seed)
    ]
    assert tables(records) == [
        [
            ["Method", "10%", "90%", "Average"],
            ["a", "**41.00** ± 1.41", "**63.00** ± 4.24", "**52.00** ± 2.83"],
            ["b", "<u>31.05</u> ± 1.48", "<u>62.00</u> ± 1.41 ?", "<u>46.52</u> ± 1.45 ?"],
            ["c", "99.00 (1 of 2 seeds)", "failed", "incomplete"],
        ]
    ]


def test_other_masks_are_another_table(made_up):
    assert [len(table) - 1 for table in tables([made_up("a", 1), made_up("b", 2), made_up("c", 3, mask="other")])] == [
        2,
        1,
    ]


def test_labels_with_no_known_negative_rank_nothing(made_up):
    records = [made_up(name, None) for name in "ab"]
    for record in records:
        record.dataset.test_labels.negatives = 0
    assert tables(records)[0][1] == ["a", "n/a", "n/a", "n/a"]
    assert "nothing is ranked" in render_markdown(build_report(records, read_report_options()))


def test_names_stay_text(made_up):
    assert tables([made_up("<b>_a|*b*", 1)])[0][1][0] == r"&lt;b&gt;\_a\|\*b\*"


def test_a_folder_without_results_is_bad_input(tmp_path, command):
    status, _, message = command("leaderboard", tmp_path)
    assert status == 2 and "holds no results" in message
