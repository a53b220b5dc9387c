"""The intervals over seeds and searches, against SciPy and against simulations whose truth is known."""

import os

import numpy as np
import pytest
from scipy import stats

from plbench.leaderboards.comparison import Comparison
from plbench.leaderboards.statistics.intervals import Difference, image_noise, seed_noises
from plbench.leaderboards.tables.model import Entry

DRAWS = int(os.environ.get("PLBENCH_DRAWS", 300))
MOST_FALSE = 0.05 + 3 * np.sqrt(0.05 * 0.95 / DRAWS)
SIZES = [2, 9, pytest.param(25, marks=pytest.mark.slow)]
LUCKS = {
    "normal": lambda rng, shape: 0.3 * rng.normal(size=shape),
    # As on COCO, where a search moves most methods by 0.1 mAP and a few by 1.0.
    "unequal": lambda rng, shape: np.where(np.arange(shape[0]) % 4 == 1, 1.0, 0.1)[:, None] * rng.normal(size=shape),
    "skewed": lambda rng, shape: -0.5 * rng.exponential(size=shape),
    "two-valued": lambda rng, shape: -1.0 * (rng.random(shape) < 0.3),
}
"""What each search adds to each method's score: [methods, searches]."""


def comparison_of(scores, searches=None):
    """Of scores [methods, seeds], with seed s dealt to search s % searches. Methods are named "0", "1" and so on."""
    deals = [{seed: seed % searches for seed in range(scores.shape[1])}] if searches else []
    return Comparison({str(method): Entry(dict(enumerate(row)), searches=deals) for method, row in enumerate(scores)})


def simulated(rng, truth, luck, seeds, searches):
    by_search = LUCKS[luck](rng, (len(truth), searches))[:, np.arange(seeds) % searches]
    mask = 3 * rng.normal(size=seeds)  # it moves all methods alike
    return truth[:, None] + mask + by_search + 0.2 * rng.normal(size=by_search.shape)


def test_two_methods_get_scipys_paired_t_test_either_way():
    scores = np.array([[49.0, 51.9, 50.5, 47.7], [50.1, 52.3, 51.0, 49.2]])
    expected, comparison = stats.ttest_rel(*scores), comparison_of(scores)
    for gap in (comparison.against("1")["0"], comparison.against_best()["0"]):
        assert (gap.low, gap.high, gap.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_sidaks_correction_is_for_the_rivals_of_a_baseline_and_for_all_pairs_against_the_best():
    scores = np.random.default_rng(0).normal(size=(9, 5)) + 2 * np.eye(9)[0, :, None]
    expected, comparison = stats.ttest_rel(scores[3], scores[0]), comparison_of(scores)
    for gap, size in ((comparison.against("0")["3"], 8), (comparison.against_best()["3"], 36)):
        assert (gap.low, gap.high) == pytest.approx(tuple(expected.confidence_interval(0.95 ** (1 / size))))
        assert gap.p_value == pytest.approx(1 - (1 - expected.pvalue) ** size)


def test_seeds_that_share_a_search_count_as_one():
    scores = np.random.default_rng(0).normal(size=(2, 12))
    gap = comparison_of(scores, searches=4).against("0")["1"]
    expected = stats.ttest_rel(*scores[::-1].reshape(2, 3, 4).mean(axis=1))
    assert (gap.low, gap.high, gap.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def false_verdicts(methods, luck, seeds, searches):
    """The share of tables of equally good methods with any verdict: against a baseline, and against the best."""
    rng, tables, margins = np.random.default_rng(0), np.zeros(2), []
    for _ in range(DRAWS):
        comparison = comparison_of(simulated(rng, np.zeros(methods), luck, seeds, searches), searches)
        families = comparison.against("0"), comparison.against_best()
        tables += [any(gap.verdict in ("better", "worse") for gap in gaps.values()) for gaps in families]
        margins += [gap.margin for label, gap in families[0].items() if label != "0"]
    shares = tables / DRAWS
    print(f"{methods} methods, {luck}, {seeds} seeds, {searches} searches: {100 * shares}, ±{np.median(margins):.2f}")
    return shares


@pytest.mark.parametrize("methods", SIZES)
@pytest.mark.parametrize("luck", LUCKS)
@pytest.mark.parametrize(("seeds", "searches"), [(10, 10), (5, 5), (10, 3)])
def test_equally_good_methods_get_a_verdict_in_at_most_one_table_of_twenty(methods, luck, seeds, searches):
    assert false_verdicts(methods, luck, seeds, searches).max() <= MOST_FALSE


def test_the_simulation_catches_an_interval_that_ignores_the_searches():
    rng = np.random.default_rng(0)
    tables = (comparison_of(simulated(rng, np.zeros(9), "normal", 10, 2)).against("0") for _ in range(100))
    assert np.mean([any(gap.distinct for gap in gaps.values()) for gaps in tables]) > 0.3


@pytest.mark.parametrize("methods", SIZES)
@pytest.mark.parametrize("seeds", [3, 10])
def test_intervals_cover_the_true_differences_together(methods, seeds):
    rng, truth, missed = np.random.default_rng(0), -np.linspace(0, 1.5, methods), np.zeros(2)
    for _ in range(DRAWS):
        comparison = comparison_of(simulated(rng, truth, "unequal", seeds, seeds), seeds)
        for place, (base, gaps) in enumerate(
            [("0", comparison.against("0")), (comparison.ranked[0], comparison.against_best())]
        ):
            assert all(gap.distinct == (gap.p_value < 0.05) for gap in gaps.values())
            true_gaps = truth - truth[int(base)]
            missed[place] += any(not gap.low <= true_gaps[int(label)] <= gap.high for label, gap in gaps.items())
    assert missed.max() / DRAWS <= MOST_FALSE


def test_methods_whose_seeds_were_dealt_differently_are_not_told_apart():
    rng, seeds, false = np.random.default_rng(0), np.arange(12), 0
    for _ in range(DRAWS):
        differences = rng.normal(size=3)[seeds % 3] - rng.normal(size=4)[seeds % 4] + 0.1 * rng.normal(size=12)
        false += Difference(differences.mean(), seed_noises(differences, [seeds % 3, seeds % 4]), 1).distinct
    assert false / DRAWS <= MOST_FALSE


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_interval_over_seeds_and_images_covers_at_its_stated_rate(seeds):
    # The seeds bring nine tenths of the variance, which is where Welch's interval fails.
    rng, gaps = np.random.default_rng(0), []
    for _ in range(2000):
        by_seed = rng.normal() + 3 * np.sqrt(seeds) * rng.normal(size=seeds)
        noises = [*seed_noises(by_seed, []), image_noise(rng.normal(size=400), groups=1000)]
        gaps.append(Difference(by_seed.mean(), noises, comparisons=1))
    assert 0.03 < np.mean([gap.distinct for gap in gaps]) <= 0.055
    assert all(gap.distinct == (gap.p_value < 0.05) for gap in gaps[:200])
