import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, f1_score

RNG = np.random.default_rng(0)
IMAGES, CLASSES = [f"photos/{number}.jpg" for number in range(40)], ["cat", "hot dog", "Éclair"]
LABELS = pd.DataFrame(RNG.integers(0, 2, (40, 3)), pd.Index(IMAGES, name="image"), CLASSES)
SCORES = (0.3 * LABELS + 0.7 * RNG.random((40, 3))).round(3)


@pytest.fixture
def score(tmp_path, command):
    def run(scores=SCORES, labels=LABELS, *arguments, **saving):
        scores.to_csv(tmp_path / "scores.csv", **saving)
        labels.to_csv(tmp_path / "labels.csv")
        status, output, message = command(
            "score", "--scores", tmp_path / "scores.csv", "--labels", tmp_path / "labels.csv", "--json", *arguments
        )
        return json.loads(output) if status == 0 else (status, message)

    return run


def test_scores_agree_with_scikit_learn_in_any_order_and_spelling(score):
    found = score()
    assert found["mAP"] == pytest.approx(100 * average_precision_score(LABELS, SCORES))
    assert found["OF1"] == pytest.approx(100 * f1_score(LABELS, SCORES >= 0.5, average="micro"))
    shuffled = SCORES.sample(frac=1, random_state=0)[CLASSES[::-1]].rename(columns=str.upper).assign(other=0.5)
    shuffled.loc["photos/unlabelled.jpg"] = 0.9
    shuffled.index = shuffled.index.str.replace("/", "\\")
    assert score(shuffled, sep=";", decimal=",", encoding="utf-16") == found


def test_logits_are_cut_at_zero_unless_told_otherwise(score):
    logits = np.log(SCORES / (1 - SCORES))
    assert score(logits) == {**score(), "threshold": 0}
    assert score(SCORES, LABELS, "--threshold", "0.7")["OF1"] == pytest.approx(
        100 * f1_score(LABELS, SCORES >= 0.7, average="micro")
    )


def test_unknown_labels_are_left_out(score):
    found = score(labels=LABELS.assign(cat=LABELS["cat"].where(np.arange(40) >= 15)))
    assert found["unknown"] == 15
    assert found["AP"]["cat"] == pytest.approx(100 * average_precision_score(LABELS["cat"][15:], SCORES["cat"][15:]))


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        (SCORES[1:], LABELS, "no row for 1 image"),
        (SCORES[CLASSES[:2]], LABELS, "Éclair"),
        (SCORES.astype(object).replace({"cat": {SCORES["cat"].iloc[0]: "high"}}), LABELS, "row 2, column 'cat'"),
        (SCORES.replace({"cat": {SCORES["cat"].iloc[0]: np.nan}}), LABELS, "row 2, column 'cat'"),
        (pd.concat([SCORES, SCORES[:1] / 2]), LABELS, "row 2 gives this image other scores"),
        (SCORES, LABELS.replace(0, np.nan), "known negatives"),
    ],
)
def test_what_cannot_be_scored_is_refused(score, scores, labels, expected):
    status, message = score(scores, labels)
    assert status == 2 and expected in message


@pytest.mark.parametrize("factor", [100, 1.0000001])
def test_per_cent_and_rounded_probabilities_are_not_taken_for_logits(score, factor):
    scores = SCORES / SCORES.max().max()
    assert score(scores * factor)["OF1"] == pytest.approx(100 * f1_score(LABELS, scores >= 0.5, average="micro"))


@pytest.mark.parametrize("scores", [10 * SCORES, 255 * SCORES, np.log(SCORES)])
def test_scores_on_another_scale_get_a_question(score, scores):
    status, message = score(scores)
    assert status == 2 and "--threshold" in message
    assert score(scores, LABELS, "--threshold=-0.693")["mAP"] == pytest.approx(score()["mAP"])


def test_f1_is_that_of_the_predicted_tags(score):
    faint = SCORES / 10
    tagged = faint >= [0.04, 0.05, 0.06]
    tags = [";".join(name for name in CLASSES if row[name]) for _, row in tagged.iterrows()]
    assert score(faint.assign(tags=tags))["OF1"] == pytest.approx(100 * f1_score(LABELS, tagged, average="micro"))
    assert score(faint.assign(tags=tags), LABELS, "--threshold", "0.5")["OF1"] == 0
    truth = [";".join(name for name in CLASSES if row[name]) for _, row in LABELS.iterrows()]
    assert score(SCORES.assign(tags=truth)) == score()


def test_the_test_rows_are_scored_apart_from_those_that_were_trained_on(score, command, tmp_path):
    assert score()["test_rows"] is None
    command("inspect", tmp_path / "labels.csv", "--no-images")
    drawn = json.loads((tmp_path / "labels.split.json").read_text())["test"]
    marked = LABELS.assign(split=["train"] * 25 + ["test"] * 15)
    for labels, rows in ((LABELS, drawn), (marked, IMAGES[25:])):
        expected = 100 * average_precision_score(LABELS.loc[rows], SCORES.loc[rows])
        assert score(labels=labels)["test_rows"]["mAP"] == pytest.approx(expected)
    printed = command("score", "--scores", tmp_path / "scores.csv", "--labels", tmp_path / "labels.csv")[1]
    assert [cell.strip() for cell in printed.splitlines()[2].split("|")[1:3]] == ["test rows", f"{expected:.2f}"]


def test_blanks_are_read_as_the_option_says(score):
    assert score(SCORES, LABELS.replace(0, np.nan), "--set", "labels.blank=negative") == score()
