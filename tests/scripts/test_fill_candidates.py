"""The candidates of the search for a better method, against scikit-learn. The published verdict rests on them."""

import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize

from tests.helpers import PROJECT

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(30, 5)).astype(np.float32)
LABELS = RNG.choice([1, -1, 0], size=(30, 3)).astype(np.float32)
INPUTS = normalize(FEATURES - FEATURES.mean(axis=0))


@pytest.fixture(scope="module")
def candidates():
    with mock.patch("plbench.register_method"):
        return runpy.run_path(str(PROJECT / "scripts/studies/fill_candidates.py"))


def estimates(head):
    with torch.no_grad():
        head.solve(torch.tensor(FEATURES), torch.tensor(LABELS))
        return (head(torch.tensor(FEATURES)).numpy() + 2) / 4


def filled_by_refitting(predict, blank_weight):
    """`predict(rows, targets)` scores all images after a fit to those rows."""
    rows = np.arange(len(LABELS))
    # The fit is linear in its targets, so one fit to unit targets for each left-out image serves every round.
    held_out = np.array([predict(rows != row, np.eye(len(rows)))[row] for row in rows])
    targets = positive = (LABELS == 1).astype(float)
    for _ in range(100):
        targets = positive + (LABELS == 0) * (1 - blank_weight) * (held_out @ targets).clip(0, 1)
    return predict(rows, targets)


def kernel_ridge(rows, targets, weights=None):
    kernel = rbf_kernel(INPUTS, gamma=1.5 / 2) + 1
    return (
        KernelRidge(alpha=2, kernel="precomputed")
        .fit(kernel[rows][:, rows], targets[rows], weights)
        .predict(kernel[:, rows])
    )


def test_the_linear_fill_equals_refitting_without_each_image(candidates):
    expected = filled_by_refitting(lambda rows, own: Ridge(alpha=2).fit(INPUTS[rows], own[rows]).predict(INPUTS), 0.3)
    np.testing.assert_allclose(estimates(candidates["LinearFill"](5, 3, blank_weight=0.3)), expected, atol=1e-4)


def test_the_kernel_fill_equals_refitting_without_each_image(candidates):
    expected = filled_by_refitting(kernel_ridge, 0.3)
    np.testing.assert_allclose(estimates(candidates["KernelFill"](30, 5, 3, blank_weight=0.3)), expected, atol=1e-4)


def test_the_plain_kernel_head_weighs_unknown_labels_as_negatives(candidates):
    expected = [kernel_ridge(np.arange(30), (own == 1) * 1.0, np.where(own == 0, 0.3, 1)) for own in LABELS.T]
    found = estimates(candidates["KernelRidge"](30, 5, 3, blank_weight=0.3))
    np.testing.assert_allclose(found, np.transpose(expected), atol=1e-4)
