import math

import numpy as np
import pytest
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, brier_score_loss, f1_score, precision_score, recall_score

from plbench.base.labels import as_sparse
from plbench.results.metrics import average_precision, calibration_metrics, decision_metrics, evaluate


def random_case(seed, unknown_share):
    rng = np.random.default_rng(seed)
    shape = int(rng.integers(20, 700)), int(rng.integers(2, 9))
    scores = rng.normal(size=shape).round(int(rng.integers(0, 4))).astype(np.float32)  # rounding makes ties
    labels = np.where(rng.random(shape) < rng.uniform(0.05, 0.6), 1, -1).astype(np.int8)
    labels[rng.random(shape) < unknown_share] = 0
    labels[0, 0], labels[1, 0] = 1, -1
    labels[:, -1] = np.minimum(labels[:, -1], 0 if seed % 2 else 1)  # a class with no positive
    return scores, labels


def test_ap_is_not_interpolated():
    found = average_precision(np.array([[4.0], [3], [2], [1]]), np.array([[-1], [1], [1], [-1]]))
    assert found == pytest.approx([0.583], abs=5e-4)


def test_cf1_is_the_harmonic_mean_of_cp_and_cr():
    labels = np.array([[1, 1], [1, -1], [1, -1], [1, -1], [1, -1], [-1, 0]])
    predicted = np.array([[True, True], *[[False, True]] * 5])
    metrics = decision_metrics(predicted, labels)
    assert (metrics["CF1"], metrics["mean_class_F1"]) == pytest.approx((60, 100 / 3))


@pytest.mark.parametrize("unknown_share", [0, 0.5])
@pytest.mark.parametrize("seed", range(15))
def test_metrics_agree_with_scikit_learn(seed, unknown_share):
    scores, labels = random_case(seed, unknown_share)
    classes = [
        (column[column != 0] == 1, values[column != 0])
        for column, values in zip(labels.T, scores.T, strict=True)
        if 1 in column
    ]
    overall = labels[labels != 0] == 1, scores[labels != 0] >= 0
    expected = {"mAP": np.mean([average_precision_score(*pair) for pair in classes])}
    for per_class, pooled, metric in (
        ("CP", "OP", precision_score),
        ("CR", "OR", recall_score),
        ("mean_class_F1", "OF1", f1_score),
    ):
        expected[per_class] = np.mean([metric(truth, values >= 0, zero_division=0) for truth, values in classes])
        expected[pooled] = metric(*overall, zero_division=0)
    expected["CF1"] = 2 / (1 / expected["CP"] + 1 / expected["CR"])
    assert evaluate(scores, labels) == pytest.approx({name: 100 * value for name, value in expected.items()}, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_row_order_does_not_matter_and_the_scores_are_left_alone(seed):
    scores, labels = random_case(seed, 0)
    order, before = np.random.default_rng(seed).permutation(len(scores)), scores.copy()
    assert evaluate(scores, labels) == evaluate(scores[order], labels[order])
    assert np.array_equal(scores, before)


def test_labels_with_no_known_negative_rank_nothing():
    assert all(map(math.isnan, evaluate(np.eye(3), np.eye(3, dtype=np.int8)).values()))


def test_calibration_agrees_with_scikit_learn_and_ignores_blanks():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, (500, 4))
    labels = np.where(rng.random(logits.shape) < expit(logits + 1), 1, -1) * (rng.random(logits.shape) < 0.7)
    known, probabilities = labels != 0, expit(logits[labels != 0])
    frequencies = np.broadcast_to((labels == 1).sum(axis=0) / known.sum(axis=0), labels.shape)[known]
    brier, of_frequencies = (brier_score_loss(labels[known], guess) for guess in (probabilities, frequencies))
    observed, predicted = calibration_curve(labels[known], probabilities, n_bins=10)
    error = np.histogram(probabilities, 10, (0, 1))[0] @ abs(observed - predicted) / (labels == 1).sum()
    expected = {"Brier_skill": 100 * (1 - brier / of_frequencies), "calibration": 100 * (1 - error)}
    assert calibration_metrics(logits, labels) == pytest.approx(expected)
    assert calibration_metrics(logits[known], as_sparse(labels)) == pytest.approx(expected)
