"""Verdicts, ranks and captions where the test rows are partly labelled."""

import shlex
import shutil

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import plbench
from plbench.leaderboards.tables.recommendation import _wins
from plbench.results.reading import read_results
from plbench.results.readings import labelled_sample
from scripts.studies.label_kinds import KINDS, generated, hide
from scripts.studies.partial_verdicts import study
from tests.boards import cells_of
from tests.tables import QUICK, rows_in, shapes_table

IS_TEST = np.arange(2400) >= 1200


def run(folder, features, labels):
    np.savez(folder / "table.npz", features=features, labels=labels, split=np.where(IS_TEST, "test", "train"))
    values = {"validation": 0, "batch_size": 256, "epochs": 8, "lr": 3e-2}
    arguments = {"label_values": "1,-1,0", "seeds": "0-4", "overrides": values, "devices": "cpu"}
    plbench.run_grid("ai,an", datasets=folder / "table.npz", out=folder / "runs", **arguments)
    return folder / "runs"


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """In blocks of two classes, AI ranks the known labels best, and all labels far worse than AN."""
    rng = np.random.default_rng(0)
    features, truth = generated(rng, len(IS_TEST))
    labels = hide("bdl", truth, rng, np.array_split(np.arange(12), 6))
    return run(tmp_path_factory.mktemp("blocks"), features, labels), features, labels, truth


def mean_map(runs, method, labels, rows=...):
    """By scikit-learn, over the labels that are not 0."""
    precisions = []
    for result in (result for result in read_results([runs]) if result.method.name == method):
        with np.load(result.folder / "scores.npz") as arrays:
            pairs = zip(labels[rows].T, arrays["test/raw/7"][rows].T, strict=True)
        precisions += [
            average_precision_score(column[column != 0] > 0, scores[column != 0]) for column, scores in pairs
        ]
    return 100 * np.mean(precisions)


def of_ai(runs, **arguments):
    return plbench.compare(runs, baseline="an", **arguments).set_index("method").loc["ai"]


@pytest.mark.parametrize("interval", ["seeds", "images"])
def test_no_verdict_is_given_that_the_blanks_reverse(blocks, interval):
    runs, _, labels, truth = blocks
    known, absent, full = (
        mean_map(runs, "ai", read[IS_TEST]) - mean_map(runs, "an", read[IS_TEST])
        for read in (labels, np.where(labels == 1, 1, -1), truth)
    )
    assert known > 2 and full < -2
    found = of_ai(runs, interval=interval)
    assert (found.verdict, found.p_value, found.partly_labelled) == ("undecided", 1, True)
    assert found.difference == pytest.approx(known) and found.low < absent < known < found.high
    assert of_ai(runs, interval=interval, known_only=True).verdict == "better"


def test_every_format_names_the_scores_and_marks_no_best(blocks, command):
    flags = [blocks[0], "--metrics", "mAP"]
    ((lines, caption),) = cells_of(command("leaderboard", *flags)[1]).values()
    assert [line[1][-1] for line in lines[1:]] == ["?", "?"] and "*" not in lines[1][1] and "--full-rows" in caption
    latex, page = (command("leaderboard", *flags, "--format", kind)[1] for kind in ("latex", "html"))
    assert all("Test rows are partly labelled" in text for text in (caption, latex, page))
    assert latex.count(r"\textbf{") == 1 and "Which is best depends on the blank test labels" in page
    assert "only for the test labels that are known" in command("leaderboard", *flags, "--known-only")[1]


def test_without_scores_the_known_labels_keep_their_number_and_give_no_verdict(blocks, command, tmp_path):
    command("pack", blocks[0], "--out", pack := tmp_path / "runs.records.xz")
    without = shutil.copytree(blocks[0], tmp_path / "runs", ignore=shutil.ignore_patterns("scores.npz"))
    for runs in (pack, without):
        found = of_ai(runs)
        assert found.verdict == "undecided" and found.low > 0 and not found.distinct
        assert found.score == pytest.approx(of_ai(blocks[0]).score, abs=1e-3)
        assert "**" not in command("leaderboard", runs)[1] and "--known-only" in command("compare", runs)[1]


@pytest.mark.slow
def test_the_rows_that_were_asked_for_settle_it(blocks, command, tmp_path):
    runs, features, labels, truth = blocks
    size = int(of_ai(runs).rows_needed)
    assert size < 600 and f"--full-rows {size} " in command("compare", runs, "--baseline", "an")[1]
    assert command("suggest", runs, "--full-rows", size, "--out", tmp_path / "rows.csv")[0] == 0
    labels, lines = labels.copy(), rows_in(tmp_path / "rows.csv")
    rows, columns = ([int(line[name].split()[1]) for line in lines] for name in ("image", "class"))
    assert len(set(rows)) == size and IS_TEST[rows].all() and not labels[rows, columns].any()
    labels[rows, columns] = truth[rows, columns]
    runs, sample = run(tmp_path, features, labels), np.unique(rows) - 1200
    found = of_ai(runs)
    assert (found.verdict, found.full_rows) == ("worse", size)
    ai, an = (mean_map(runs, method, truth[IS_TEST], sample) for method in ("ai", "an"))
    assert found.difference == pytest.approx(ai - an)
    (scores, _), (differences, _) = cells_of(command("leaderboard", runs, "--baseline", "an")[1]).values()
    assert [line[0] for line in scores if "**" in line[1]] == ["AN"] and f"{ai - an:+.2f}" in differences[1][1]


def test_answers_to_the_questions_become_labels(command, tmp_path):
    table, truth = shapes_table(tmp_path, 200)
    runs, review = tmp_path / "runs", tmp_path / "rows.csv"
    assert command("run", "--methods", "ridge", "--datasets", table, *QUICK, "--out", runs)[0] == 0
    merge = shlex.split(command("suggest", runs, "--full-rows", 30, "--out", review)[1])[1:]
    assert command(*merge, "--accept-all")[0] == 2
    header, *texts = review.read_text().splitlines()
    answers = ["yes" if truth[line["image"]][line["class"]] else "no" for line in rows_in(review)]
    review.write_text("\n".join([header, *map(str.__add__, texts, answers)]))
    status, _, message = command(*merge)
    assert status == 0 and "flatter" not in message and not list(tmp_path.glob("*.rejected.json"))
    merged = {row.pop("image"): row for row in rows_in(table.with_stem("labels-2"))}
    for line in rows_in(review):
        assert merged[line["image"]] == {name: str(int(present)) for name, present in truth[line["image"]].items()}
    assert (
        command("run", "--methods", "ridge", "--datasets", table.with_stem("labels-2"), *QUICK, "--out", runs)[0] == 0
    )
    status, _, message = command("suggest", runs, "--full-rows", 30, "--out", tmp_path / "again.csv")
    assert status == 2 and "labels-2 are fully labelled already" in message


def test_rows_that_happen_to_be_full_are_no_sample():
    order, labels = np.random.default_rng(0).permutation(400), np.zeros((400, 2), np.int8)
    labels[:200] = 1
    assert not len(labelled_sample(labels, order))
    labels[:], labels[order[:100]], labels[order[3], 0] = 0, -1, 0  # one question was skipped
    assert labelled_sample(labels, order).tolist() == order[:100].tolist()


def test_a_tie_is_a_win_for_nobody():
    assert _wins({0: 5.0, 1: 7.0, 2: 1.0}, [{0: 5.0, 1: 6.0, 2: 2.0}]) == 1


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "bdl" else pytest.mark.slow) for kind in KINDS]
)
def test_no_verdict_is_the_opposite_of_that_on_full_labels(tmp_path, kind):
    rng = np.random.default_rng(0)
    counts = study(tmp_path, kind, generated(rng, 2000), rng, methods="ai,an,ridge")
    assert counts["on full labels"]
    assert [name for name in counts if "opposite" in name] in ([], ["known labels only, opposite"])
    assert counts["known labels only, opposite"] or kind != "bdl"
