"""The intervals over test images."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from plbench.base.hashing import generator_for
from plbench.leaderboards.statistics.bootstrap import resampled_decisions, resampled_map
from plbench.leaderboards.statistics.intervals import Difference, image_noise
from plbench.results.metrics import evaluate, mean_average_precision


def simulated(rng, images, skills=(0.8, 0.6)):
    labels = np.where(rng.random((images, 4)) < [0.1, 0.2, 0.3, 0.5], 1, -1).astype(np.int8)
    common = rng.normal(size=labels.shape)
    return labels, *(skill * labels + common + 0.7 * rng.normal(size=labels.shape) for skill in skills)


def difference(labels, first, second, groups):
    observed = mean_average_precision(first, labels) - mean_average_precision(second, labels)
    samples = resampled_map(first, labels, groups) - resampled_map(second, labels, groups)
    return Difference(observed, [image_noise(samples, groups.max() + 1)], comparisons=1)


def test_the_bootstrap_covers_at_about_its_stated_rate():
    rng = np.random.default_rng(0)
    labels, better, worse = simulated(rng, 200_000)
    truth = mean_average_precision(better, labels) - mean_average_precision(worse, labels)
    gaps = [difference(*simulated(rng, 300), np.arange(300)) for _ in range(200)]
    assert np.mean([gap.low <= truth <= gap.high for gap in gaps]) == pytest.approx(0.95, abs=0.04)


@pytest.mark.slow
def test_near_copies_make_no_false_verdicts():
    rng, groups, false = np.random.default_rng(0), np.arange(600) // 10, np.zeros(2)
    for _ in range(400):
        labels, *scores = (array[groups] for array in simulated(rng, 60, skills=(0.7, 0.7)))
        copies = [array + 0.05 * rng.normal(size=array.shape) for array in scores]
        false += [difference(labels, *copies, drawn).distinct for drawn in (groups, np.arange(600))]
    by_group, by_image = false / 400
    print(f"false verdicts: {by_group:.1%} by group, {by_image:.1%} by image")
    assert by_group <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 400) and by_image > 0.4


@pytest.mark.parametrize("groups", [np.arange(25), np.arange(25) % 7], ids=["alone", "in groups"])
def test_a_resampled_metric_is_the_metric_of_the_resampled_rows(groups):
    rng = np.random.default_rng(1)
    labels, scores, _ = simulated(rng, 25)
    labels, scores = labels * (rng.random(labels.shape) < 0.8), scores.round(1)
    size = int(groups.max()) + 1
    draws = generator_for("bootstrap", size)
    samples = [
        np.concatenate([np.flatnonzero(groups == group) for group in draws.integers(size, size=size)])
        for _ in range(30)
    ]
    expected = [mean_average_precision(scores[rows], labels[rows]) for rows in samples]
    for arrays in ((scores, labels), (scores[labels != 0], csr_array(labels))):
        np.testing.assert_allclose(resampled_map(*arrays, groups)[:30], expected, rtol=1e-5)
    expected = [evaluate(scores[rows], labels[rows])["CF1"] for rows in samples]
    np.testing.assert_allclose(resampled_decisions(scores, labels, groups, 0.0, "CF1")[:30], expected, rtol=1e-5)
