"""The intervals over seeds and searches, against SciPy and against simulations whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from plbench.leaderboards.comparison import Comparison
from plbench.leaderboards.entries import Entry
from plbench.leaderboards.statistics.intervals import Difference, image_noise, seed_noises
from scripts.studies.false_verdicts import LUCKS, false_verdicts, main, simulated

DRAWS = 300
MOST_FALSE = 0.05 + 3 * np.sqrt(0.05 * 0.95 / DRAWS)
SIZES = [2, 9, pytest.param(25, marks=pytest.mark.slow)]


def differences(scores, baseline=None, searches=None):
    """Of scores [methods, seeds], with seed s dealt to search s % searches. Methods are named "0", "1" and so on."""
    deals = [{seed: seed % searches for seed in range(scores.shape[1])}] if searches else []
    entries = {str(method): Entry(dict(enumerate(row)), searches=deals) for method, row in enumerate(scores)}
    return Comparison(entries, baseline=baseline).differences


def test_two_methods_get_scipys_paired_t_test_either_way():
    scores = np.array([[49.0, 51.9, 50.5, 47.7], [50.1, 52.3, 51.0, 49.2]])
    expected = stats.ttest_rel(*scores)
    for gap in (differences(scores, "1")["0"], differences(scores)["0"]):
        assert (gap.low, gap.high, gap.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_sidaks_correction_is_for_the_rivals_of_a_baseline_and_for_all_pairs_against_the_best():
    scores = np.random.default_rng(0).normal(size=(9, 5)) + 2 * np.eye(9)[0, :, None]
    expected = stats.ttest_rel(scores[3], scores[0])
    for gap, size in ((differences(scores, "0")["3"], 8), (differences(scores)["3"], 36)):
        assert (gap.low, gap.high) == pytest.approx(tuple(expected.confidence_interval(0.95 ** (1 / size))))
        assert gap.p_value == pytest.approx(1 - (1 - expected.pvalue) ** size)


def test_seeds_that_share_a_search_count_as_one():
    scores = np.random.default_rng(0).normal(size=(2, 12))
    gap = differences(scores, "0", searches=4)["1"]
    expected = stats.ttest_rel(*scores[::-1].reshape(2, 3, 4).mean(axis=1))
    assert (gap.low, gap.high, gap.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_a_rival_whose_searches_agree_by_chance_gets_the_typical_spread_and_a_noisy_one_keeps_its_own():
    scores = np.array([[0, 0, 0], [1, 1, 1], [0, 1, 2], [-9, 0, 9]], float)
    gaps, level = differences(scores, "0", searches=3), 0.95 ** (1 / 3)
    margins = [stats.ttest_1samp(row - row.mean(), 0).confidence_interval(level).high for row in scores[[2, 2, 3]]]
    assert [gaps[label].margin for label in "123"] == pytest.approx(margins)
    assert differences(scores, "0")["1"].margin == 0  # with no search, there is no such luck


@pytest.mark.parametrize("methods", SIZES)
@pytest.mark.parametrize("luck", LUCKS)
@pytest.mark.parametrize(("seeds", "searches"), [(10, 10), (5, 5), (3, 3), (10, 5)])
def test_equally_good_methods_get_a_verdict_in_at_most_one_table_of_twenty(methods, luck, seeds, searches):
    assert max(false_verdicts(methods, luck, seeds, searches, DRAWS)[:2]) <= MOST_FALSE


@pytest.mark.parametrize("methods", [9, pytest.param(25, marks=pytest.mark.slow)])
def test_identical_untuned_methods_are_worse_than_the_best_in_at_most_one_table_of_twenty(methods):
    tables = (differences(scores) for scores in np.random.default_rng(0).normal(size=(DRAWS, methods, 10)))
    assert np.mean([any(gap.distinct for gap in gaps.values()) for gaps in tables]) <= MOST_FALSE


def test_the_simulation_shows_that_a_single_search_covers_no_luck():
    assert min(false_verdicts(9, "equal", 10, 1, tables=50)[:2]) > 0.8


def test_the_simulation_prints_a_row_for_each_design(capsys):
    main(["--tables", "1"])
    assert capsys.readouterr().out.count("±") == 6


@pytest.mark.parametrize("methods", SIZES)
@pytest.mark.parametrize("seeds", [3, 10])
def test_intervals_cover_the_true_differences_together(methods, seeds):
    rng, truth, missed = np.random.default_rng(0), -np.linspace(0, 1.5, methods), np.zeros(2)
    for _ in range(DRAWS):
        entries = simulated(rng, truth, "unequal", seeds, seeds)
        for place, comparison in enumerate([Comparison(entries, baseline="0"), Comparison(entries)]):
            gaps, true_gaps = comparison.differences, truth - truth[int(comparison.against)]
            assert all(gap.distinct == (gap.p_value < 0.05) for gap in gaps.values())
            missed[place] += any(not gap.low <= true_gaps[int(label)] <= gap.high for label, gap in gaps.items())
    assert missed.max() / DRAWS <= MOST_FALSE


def test_methods_whose_seeds_were_dealt_differently_are_not_told_apart():
    rng, seeds, false = np.random.default_rng(0), np.arange(12), 0
    for _ in range(DRAWS):
        by_seed = rng.normal(size=3)[seeds % 3] - rng.normal(size=4)[seeds % 4] + 0.1 * rng.normal(size=12)
        false += Difference(by_seed.mean(), seed_noises(by_seed, [list(seeds % 3), list(seeds % 4)]), 1).distinct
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
