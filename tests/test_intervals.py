import numpy as np
import pytest
from scipy import stats
from scipy.sparse import csr_array

import plbench
from plbench.base.hashing import generator_for
from plbench.leaderboards.intervals import average_ranks, over_images, over_seeds, resampled_map
from plbench.leaderboards.model import Entry
from plbench.leaderboards.tables import rank
from plbench.results.metrics import mean_average_precision

from .helpers import tiny_grid


def by_seed(values):
    return dict(enumerate(values))


def test_the_interval_over_seeds_is_scipys_paired_t():
    ours, theirs = [50.1, 52.3, 51.0, 49.2], [49.0, 51.9, 50.5, 47.7]
    for comparisons in (1, 8):
        found = over_seeds(by_seed(ours), by_seed(theirs), comparisons)
        expected = stats.ttest_rel(ours, theirs).confidence_interval(1 - 0.05 / comparisons)
        assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(expected))
    assert over_seeds({0: 1.0}, {0: 2.0}, 1) is None


@pytest.mark.parametrize(("seeds", "comparisons"), [(3, 1), (3, 8), (10, 4)])
def test_intervals_over_seeds_cover_together_at_their_stated_rate(seeds, comparisons):
    rng, covered = np.random.default_rng(0), []
    truth = np.arange(comparisons + 1.0)
    for _ in range(1500):
        # Each seed's mask moves all methods alike, and methods differ in their own noise.
        scores = (
            truth[:, None]
            + 3 * rng.normal(size=seeds)
            + rng.normal(size=(len(truth), seeds)) * (0.3 + truth[:, None] / 4)
        )
        found = [over_seeds(by_seed(own), by_seed(scores[0]), comparisons) for own in scores[1:]]
        covered.append(all(abs(item.mean - real) <= item.margin for item, real in zip(found, truth[1:], strict=True)))
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


def test_equal_methods_are_seldom_told_apart_and_a_worse_one_is():
    rng, split, caught = np.random.default_rng(0), [], []
    for _ in range(600):
        column = [Entry(by_seed(level + rng.normal(size=5))) for level in (50, 50, 40)]
        rank(column)
        split.append(not (column[0].ties_with_best or column[1].ties_with_best))
        caught.append(not column[2].ties_with_best)
    assert np.mean(split) <= 0.05 and np.mean(caught) > 0.99


def simulated(rng, images):
    labels = np.where(rng.random((images, 4)) < [0.1, 0.2, 0.3, 0.5], 1, -1).astype(np.int8)
    common = rng.normal(size=labels.shape)
    return labels, *(skill * labels + common + 0.7 * rng.normal(size=labels.shape) for skill in (0.8, 0.6))


def test_the_bootstrap_covers_at_about_its_stated_rate():
    rng, covered = np.random.default_rng(0), []
    labels, better, worse = simulated(rng, 200_000)
    truth = mean_average_precision(better, labels) - mean_average_precision(worse, labels)
    for _ in range(200):
        labels, better, worse = simulated(rng, 300)
        observed = mean_average_precision(better, labels) - mean_average_precision(worse, labels)
        found = over_images(observed, resampled_map(better, labels, 100), resampled_map(worse, labels, 100), 1)
        covered.append(abs(found.mean - truth) <= found.margin)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.04)


def test_resampled_map_is_the_map_of_resampled_rows():
    rng = np.random.default_rng(1)
    labels, scores, _ = simulated(rng, 25)
    labels, scores = labels * (rng.random(labels.shape) < 0.8), scores.round(1)
    draws = generator_for("bootstrap", 25)
    expected = [
        mean_average_precision(scores[rows], labels[rows]) for rows in (draws.integers(25, size=25) for _ in range(30))
    ]
    np.testing.assert_allclose(resampled_map(scores, labels, 30), expected, rtol=1e-5)
    np.testing.assert_allclose(resampled_map(scores[labels != 0], csr_array(labels), 30), expected, rtol=1e-5)


def test_average_ranks():
    assert average_ranks([[3, 2, 1], [1, 5, 5]]) == [2, 1.75, 2.25]


@pytest.mark.parametrize(("seeds", "named"), [([0], "paired bootstrap over test images"), ([0, 1, 2], "Paired t")])
def test_two_copies_of_one_method_are_not_told_apart(tmp_path, command, seeds, named):
    from plbench.methods.bce import all_negative

    plbench.register_method("copy")(lambda logits, labels: all_negative(logits, labels))
    tiny_grid(tmp_path, ["an", "copy"], "partial", proportions=[0.5, 0.9], seeds=seeds)
    _, main, differences = command("leaderboard", tmp_path, "--baseline", "AN")[1].split("###")
    assert differences.count("| +0.00 (+0.00 to +0.00) ") == 6 and named in differences
    assert main.count(" † |") == (6 if len(seeds) > 1 else 0)
