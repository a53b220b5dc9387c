"""The solved baselines, against scikit-learn."""

import time

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize

from plbench.base.annotation import Annotation, find_annotation
from plbench.method.registry import METHODS
from plbench.methods import linear
from plbench.methods.linear import LogisticHead, RidgeHead
from plbench.results.metrics import mean_average_precision
from plbench.results.reading import read_results
from scripts.studies.label_kinds import generated, hide
from tests.helpers import PROBE, assert_same_scores, tiny_grid

RANDOM = Annotation(random_sample=True)


def solved(head, features, labels, annotation=RANDOM, **options):
    defaults = METHODS.get("ridge" if head is RidgeHead else "logistic").default_options("")
    module = head(features.shape[1], labels.shape[1], annotation, **defaults | options)
    with torch.no_grad():
        module.solve(torch.tensor(features).float(), torch.tensor(labels).float())
        return module(torch.tensor(features).float()).numpy()


@pytest.mark.parametrize(("images", "depth"), [(40, 60), (300, 20)])
@pytest.mark.parametrize("blank_weight", [0.0, 0.5])
def test_both_agree_with_scikit_learn(images, depth, blank_weight):
    rng = np.random.default_rng(images)
    features = rng.normal(size=(images, depth)) * rng.uniform(0.1, 3, depth) + 5
    features[1] = features[0]  # which leaves the wide ones an axis of no length
    inputs = normalize(features - features.mean(axis=0))
    labels = np.where(inputs @ rng.normal(size=(depth, 4)) + rng.normal(size=(images, 4)) > 0.5, 1, -1)
    labels *= rng.random(labels.shape) < 0.6
    labels[labels[:, 3] == -1, 3] = 0  # positives only
    ridge = solved(RidgeHead, features, labels, penalty=0.7, blank_weight=blank_weight)
    logistic = solved(LogisticHead, features, labels, penalty=0.05, blank_weight=blank_weight)
    for column, of_class in enumerate(labels.T):
        weights = np.where(of_class == 0, max(blank_weight, 0.3 * (column == 3)), 1)
        expected = Ridge(alpha=0.7).fit(inputs, np.where(of_class == 1, 2, -2), weights).predict(inputs)
        np.testing.assert_allclose(ridge[:, column], expected, atol=2e-3)
        model = LogisticRegression(C=20, class_weight="balanced", tol=1e-9, max_iter=1000).fit(
            inputs, of_class == 1, weights
        )
        np.testing.assert_allclose(logistic[:, column], model.decision_function(inputs), atol=1e-2)


@pytest.mark.parametrize("head", [RidgeHead, LogisticHead])
def test_a_class_with_one_kind_of_label_gets_that_side(head):
    features = np.random.default_rng(0).normal(size=(30, 8))
    logits = solved(head, features, np.tile([1, -1, 0], (30, 1)))
    assert np.isfinite(logits).all() and (logits[:, 0] > 1).all() and (logits[:, 1:] < -1).all()


@pytest.mark.parametrize("head", [RidgeHead, LogisticHead])
@pytest.mark.parametrize("kind", ["bdl", "ten-to-one", "joined"])
def test_the_defaults_suit_labels_that_were_chosen_for_being_positive(head, kind):
    rng = np.random.default_rng(0)
    features, truth = generated(rng, 800)
    labels = hide(kind, truth, rng, np.array_split(np.arange(12), 6))
    suited, ignoring = (solved(head, features, labels, told) for told in (find_annotation(labels), RANDOM))
    assert mean_average_precision(suited, truth) > mean_average_precision(ignoring, truth) + 1


def test_the_recipes_training_has_no_effect(tmp_path):
    quick = tiny_grid(tmp_path / "quick", ["ridge"], "full", {"epochs": 1, "lr": 1.0}, **PROBE)
    slow = tiny_grid(tmp_path / "slow", ["ridge", "an"], "full", {"lr": 1e-9}, **PROBE).set_index("method")
    assert quick["mAP"][0] == slow["mAP"]["ridge"] > 20


def test_a_cohort_makes_one_decomposition_and_its_records_count_the_time(tmp_path, monkeypatch):
    made, axes = [], linear.PrincipalAxes
    with monkeypatch.context() as patch:
        patch.setattr(linear, "PrincipalAxes", lambda features: made.append(time.sleep(0.3)) or axes(features))
        tiny_grid(tmp_path / "together", ["ridge", "logistic"], trials=3, **PROBE)
    seconds = [record.cost.seconds for record in read_results([tmp_path / "together"])]
    assert len(made) == 1 and len(seconds) == 6 and min(seconds) >= 0.05
    tiny_grid(tmp_path / "apart", ["logistic"], trials=3, **PROBE)
    assert_same_scores(tmp_path / "apart", tmp_path / "together")
