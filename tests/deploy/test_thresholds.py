"""Thresholds, against scikit-learn's precision-recall curve."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import f1_score, precision_recall_curve, precision_score, recall_score

from plbench.base.errors import InputError
from plbench.deploy.thresholds import Goal, fit_thresholds, precision_cut, read_goal, seldom_tagged
from plbench.results.rescoring import fitted_cut
from plbench.results.schema import Evaluation, Result
from plbench.results.score_files import SCORES
from plbench.results.selection import RULES


def draw(seed, images=200, classes=3):
    rng = np.random.default_rng(seed)
    truth = np.where(rng.random((images, classes)) < 0.3, 1, -1).astype(np.int8)
    scores = (truth * rng.random() + rng.normal(np.arange(classes), 1, truth.shape)).round(1)  # with ties
    return scores, truth * (rng.random(truth.shape) < 0.6)


@pytest.mark.parametrize("target", [0.5, 0.8, 0.95])
def test_a_target_precision_gets_the_most_recall(target):
    for seed in range(15):
        scores, labels = (values[:, 0] for values in draw(seed))
        truth, known = labels[labels != 0] == 1, scores[labels != 0]
        precision, recall, _ = precision_recall_curve(truth, known)
        best, cut = recall[precision >= target].max(), precision_cut(scores, labels, target)
        assert (cut is None) == (best == 0)
        if cut is not None:
            assert precision_score(truth, known >= cut) >= target and recall_score(truth, known >= cut) == best


def test_each_class_gets_its_best_f1_and_a_rare_one_the_shared_threshold():
    scores, labels = draw(1)
    labels[np.flatnonzero(labels[:, 2] == 1)[9:], 2] = 0
    fitted = fit_thresholds(Goal(), 3, scores, labels)
    assert fitted.sources == ["own", "own", "shared"] and "1 of 3 classes" in fitted.summary
    for columns, cut in zip(([0], [1], [0, 1, 2]), fitted.cuts, strict=True):
        known = labels[:, columns] != 0
        truth, logits = labels[:, columns][known] == 1, scores[:, columns][known]
        precision, recall, _ = precision_recall_curve(truth, logits)
        assert f1_score(truth, logits >= cut) == pytest.approx(
            (2 * precision * recall / (precision + recall + 1e-12)).max()
        )
    sparse = fit_thresholds(Goal(), 3, scores[labels != 0], scipy.sparse.csr_array(labels))
    assert sparse.cuts.tolist() == fitted.cuts.tolist()


def test_a_class_that_is_nearly_always_present_keeps_its_own_threshold():
    # The common class ranks perfectly, at scores where the other has only negatives.
    labels = np.zeros((100, 2), np.int8)
    labels[:12, 0], labels[12:16, 0], labels[:5, 1], labels[5:, 1] = 1, -1, 1, -1
    scores = labels - np.array([3.0, 0.0])
    fitted = fit_thresholds(Goal(), 2, scores, labels)
    assert fitted.sources == ["own", "shared"] and ((scores >= fitted.cuts) == (labels == 1))[labels != 0].all()
    assert fit_thresholds(Goal(precision=0.7), 2, scores, labels).sources == ["shared", "shared"]


def test_a_comparison_shows_f1_at_the_thresholds_that_export_fits(tmp_path):
    scores, labels = draw(1)
    labels[np.flatnonzero(labels[:, 2] == 1)[2:], 2] = 0
    np.savez(tmp_path / SCORES, **{"validation/raw/0": scores, "validation/labels": labels})
    evaluation = Evaluation(weights="raw", epoch=0, test={}, validation={"known_mAP": 50})
    shown = fitted_cut(Result.model_construct(folder=tmp_path), evaluation, RULES["partial-validation"], per_class=True)
    assert shown.tolist() == fit_thresholds(Goal(), 3, scores, labels).cuts.tolist()


@pytest.mark.parametrize("negatives", [0, 1])
def test_positives_only_tag_neither_nothing_nor_everything(negatives):
    truth = np.arange(200)[:, None] < 40
    scores, labels = np.where(truth, -2.0, -4.0), (truth & (np.arange(200)[:, None] % 2 == 0)).astype(np.int8)
    labels[199 : 199 + negatives], labels[100] = -1, 1  # one positive scores as low as the absent images
    fitted = fit_thresholds(Goal(), 1, scores, labels)
    assert ((scores >= fitted.cuts) == truth).all() and fitted.is_fallback and "counted as absent" in fitted.summary


def test_a_class_that_cannot_reach_the_precision_is_not_tagged():
    labels = np.tile([[1, 1], [-1, -1]], (10, 1)).astype(np.int8)
    scores = labels * [1.0, -1.0]
    fitted = fit_thresholds(Goal(precision=0.9), 2, scores, labels)
    assert fitted.sources == ["own", "out of reach"]
    assert (scores >= fitted.cuts).sum(axis=0).tolist() == [10, 0]


@pytest.mark.parametrize("given", [("90", None), (None, "1"), (None, "nan"), ("high", None), ("0.5", "0.9")])
def test_bad_goals_are_refused(given):
    with pytest.raises(InputError, match=r"--t"):
        read_goal(*given)


def test_a_class_that_no_image_shows_is_not_called_untaggable_if_its_name_moves_its_scores():
    scores = np.array([[-9.0, -4.0], [-5.0, -4.1], [-7.0, -3.9]])
    arguments = ["named", "code"], fit_thresholds(Goal(fixed=0.5), 2, None, None), scores, -np.ones((3, 2), np.int8)
    assert list(seldom_tagged(*arguments)) == ["named", "code"]
    assert list(seldom_tagged(*arguments, by_names=True)) == ["code"]
