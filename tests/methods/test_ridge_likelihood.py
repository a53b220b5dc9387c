import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from plbench.base.annotation import find_annotation
from plbench.methods.linear import PrincipalAxes
from plbench.methods.ridge_likelihood import StackedRidge, left_out_ridge
from plbench.results.metrics import mean_average_precision
from scripts.studies.label_kinds import KINDS, generated, hide


@torch.no_grad()
def solved(features, labels, new_features):
    head = StackedRidge(features.shape[1], labels.shape[1], find_annotation(labels), 1.5, scaled_per_image=False)
    head.solve(torch.tensor(features).float(), torch.tensor(labels).float())
    return head(torch.tensor(new_features).float()).numpy()


@pytest.mark.parametrize("depth", [5, 40])
def test_left_out_scores_are_those_of_scikit_learn_without_the_image(depth):
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(20, depth)), rng.random((20, 3))
    features -= features.mean(axis=0)
    weight, left_out = left_out_ridge(PrincipalAxes(torch.tensor(features).float()), torch.tensor(targets).float(), 3)
    np.testing.assert_allclose(weight, Ridge(3).fit(features, targets).coef_, atol=1e-5)
    for row in range(20):
        others = np.arange(20) != row
        expected = Ridge(3).fit(features[others], targets[others]).predict(features[[row]]) - targets[others].mean(0)
        np.testing.assert_allclose(left_out[[row]], expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_its_scores_rank_and_count_the_tags_of_new_images(kind):
    rng = np.random.default_rng(0)
    features, truth = generated(rng, 3000)
    features, labels = normalize(features), hide(kind, truth[:1000], rng)
    logits = solved(features[:1000], labels, features[1000:])
    assert expit(logits).sum() == pytest.approx((truth[1000:] == 1).sum(), rel=0.2)
    assuming_negatives = Ridge().fit(features[:1000], labels == 1).predict(features[1000:])
    gain = mean_average_precision(logits, truth[1000:]) - mean_average_precision(assuming_negatives, truth[1000:])
    # Where positives are kept at random, taking blanks as negatives already ranks rightly.
    assert gain > (0 if kind in ("bdl", "joined") else -1)


@pytest.mark.parametrize("labels", [[[1], [0]], [[0, 0], [0, 0]], [[1, 1], [1, 1]], [[-1, 0], [-1, 1]]])
@pytest.mark.parametrize("features", [np.eye(2), np.ones((2, 3))])
def test_the_smallest_tables_give_finite_scores(labels, features):
    assert np.isfinite(solved(features, np.array(labels, np.int8), features)).all()
