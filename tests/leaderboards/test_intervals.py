import os

import numpy as np
import pytest
from scipy import stats
from scipy.sparse import csr_array

import plbench
from plbench.base.hashing import generator_for
from plbench.leaderboards.statistics.bootstrap import resampled_decisions, resampled_map
from plbench.leaderboards.statistics.intervals import Sample, against_baseline, against_best, average_ranks
from plbench.results.metrics import evaluate, mean_average_precision
from tests.boards import pretend
from tests.helpers import PROBE, tiny_grid

DRAWS = int(os.environ.get("PLBENCH_DRAWS", 300))
"""10,000 is the long form."""


def test_two_methods_get_scipys_paired_t_test_either_way():
    scores = np.array([[49.0, 51.9, 50.5, 47.7], [50.1, 52.3, 51.0, 49.2]])
    expected = stats.ttest_rel(*scores)
    for found in (against_baseline(Sample(scores), 1)[0], against_best(Sample(scores))[1][0]):
        assert (found.low, found.high, found.p_value) == pytest.approx(
            (*expected.confidence_interval(), expected.pvalue)
        )


def test_a_baseline_gets_sidaks_intervals():
    scores = np.random.default_rng(0).normal(size=(9, 5))
    found, expected = against_baseline(Sample(scores), 0)[3], stats.ttest_rel(scores[3], scores[0])
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval(0.95 ** (1 / 8))))
    assert found.p_value == pytest.approx(1 - (1 - expected.pvalue) ** 8)


TRUTHS = {
    "tied": lambda size: np.zeros(size),
    "one ahead": lambda size: np.r_[0, np.full(size - 1, -30.0)],
    "close": lambda size: -np.linspace(0, 1.5, size),
    "two ahead": lambda size: np.r_[0, 0, np.full(size - 2, -3.0)],
}


@pytest.mark.parametrize("unequal", [False, True], ids=["equal variances", "unequal variances"])
@pytest.mark.parametrize(
    "methods", [3, pytest.param(8, marks=pytest.mark.slow), pytest.param(25, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_a_best_method_is_seldom_found_worse_and_intervals_cover_together(seeds, methods, unequal):
    rng, error = np.random.default_rng(0), 3.5 * np.sqrt(0.05 * 0.95 / DRAWS)
    noise = rng.permutation(np.geomspace(0.1, 1.5, methods)) if unequal else np.full(methods, 0.4)
    for name, truth in ((name, means(methods)) for name, means in TRUTHS.items()):
        worse, covered = np.zeros(methods), np.zeros(2)
        for _ in range(DRAWS):
            # Each seed's mask moves all methods alike.
            sample = Sample(
                truth[:, None] + 3 * rng.normal(size=seeds) + noise[:, None] * rng.normal(size=(methods, seeds))
            )
            (best, from_best), from_baseline = against_best(sample), against_baseline(sample, 0)
            assert all(gap.distinct == (gap.p_value < 0.05) for gap in (*from_best, *from_baseline))
            worse += [gap.verdict == "worse" for gap in from_best]
            # An interval that is open at 0 has 0 as its end.
            holds = [
                [gap.low <= real <= gap.high + 1e-300 for gap, real in zip(own, truth, strict=True)]
                for own in (from_best, from_baseline)
            ]
            covered += all(np.delete(holds[0], best)), all(holds[1])
        print(
            f"{seeds} {methods} {unequal} {name}: worse {worse[truth == 0].max() / DRAWS:.4f}, cover {covered / DRAWS}"
        )
        assert worse[truth == 0].max() / DRAWS <= 0.05 + error and covered.min() / DRAWS >= 0.95 - error, name


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_interval_over_seeds_and_images_covers_at_its_stated_rate(seeds):
    # The seeds bring nine tenths of the variance, which is where Welch's interval fails.
    rng, cases = np.random.default_rng(0), 2000
    by_seed = rng.normal(size=(cases, 1)) + 3 * np.sqrt(seeds) * rng.normal(size=(cases, seeds))
    found = Sample(by_seed, resampled=rng.normal(size=(cases, 400))).estimate(np.eye(cases))
    excludes_zero, below = abs(found.mean) > found.margin(0.025), found.chance_below()
    assert 0.03 < excludes_zero.mean() <= 0.055
    assert (excludes_zero == (np.minimum(below, 1 - below) < 0.025)).all()


def test_a_worse_method_is_found_more_often_than_by_bonferroni():
    rng, found = np.random.default_rng(0), np.zeros(2)
    for _ in range(100):
        scores = np.r_[0, np.full(24, -0.7)][:, None] + 0.4 * rng.normal(size=(25, 10))
        bonferroni = stats.ttest_rel(scores[1:], scores[:1], axis=1).pvalue < 0.05 / 24
        found += sum(gap.verdict == "worse" for gap in against_best(Sample(scores))[1]), bonferroni.sum()
    assert found[0] > 1.15 * found[1]


def made_up(out, gains, seeds):
    def score(cell):
        gain, noise = gains[cell.method.name]
        return 50 + 3 * cell.seed + gain + noise * (-1) ** cell.seed

    return pretend(out, score, methods=list(gains), settings="bdl", seeds=seeds)


def test_each_verdict_and_the_seeds_that_an_undecided_one_needs(tmp_path, command):
    made_up(tmp_path, {"an": (0, 0), "apl": (2, 0.1), "ai": (-9, 0.1), "asl": (0.05, 0.1), "em": (0.2, 1)}, range(6))
    frame = plbench.compare(tmp_path, baseline="an").set_index("method")
    assert list(frame.columns[:9]) == [
        *("dataset", "setting", "proportion", "against", "difference", "low", "high", "p_value", "distinct")
    ]
    assert frame["verdict"].to_dict() == {
        "apl": "better",
        "em": "undecided",
        "asl": "equivalent",
        "an": "equivalent",
        "ai": "worse",
    }
    needed, deviation = frame["seeds_needed"]["em"], np.std([1, -1] * 3, ddof=1)
    margins = [stats.t.ppf((1 + 0.95**0.25) / 2, size - 1) * deviation / size**0.5 for size in (needed - 1, needed)]
    assert margins[0] > 0.5 >= margins[1]

    output = command("compare", tmp_path, "--baseline", "an")[1]
    assert "APL is better; AI is worse; ASL is equivalent to it" in output and f"About {needed:.0f} seeds" in output
    assert "luck of tuning" in output and "tied" not in output
    assert "APL has the best mean mAP (59.50); " in command("compare", tmp_path)[1]


def test_a_named_family_does_not_depend_on_the_rest_of_the_folder(tmp_path, command):
    gains = {"an": (0, 0), "apl": (1, 0.4)}
    alone = plbench.compare(made_up(tmp_path, gains, range(5)))
    table = command("leaderboard", tmp_path)[1]
    made_up(tmp_path, {"ai": (5, 1), "em": (0, 2)}, range(9))
    assert plbench.compare(tmp_path, methods="an,apl").equals(alone)
    assert command("leaderboard", tmp_path, "--methods", "an,apl")[1] == table


def test_intervals_over_images_and_over_both_and_the_floor(tmp_path, command):
    tiny_grid(tmp_path, "an,ai", seeds="0-2", overrides={"lr": 0.05}, **PROBE)
    for metric in ("mAP", "OF1"):
        rows = [
            plbench.compare(tmp_path, "an", "ai", metric, kind).query("method == 'ai'")
            for kind in ("seeds", "images", "both")
        ]
        widths = [(row["high"] - row["low"]).item() for row in rows]
        assert len({row["difference"].item() for row in rows}) == 1 and min(widths) > 0
        assert widths[2] == pytest.approx(np.hypot(widths[0], widths[1]))
    output = command("leaderboard", tmp_path, "--interval", "both")[1]
    labels = plbench.datasets.shapes.shapes(train_images=43, test_images=21).test.labels
    floor = mean_average_precision(np.zeros(labels.shape), labels)
    assert "other seeds and other test images" in output and f"class frequencies alone score {floor:.2f} mAP" in output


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
        samples = np.array([resampled_map(scores, labels, 100) for scores in (better, worse)])
        found = against_baseline(Sample(np.array([[observed], [0]]), False, samples), 1)[0]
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
    draws = generator_for("bootstrap", 25)
    expected = [
        evaluate(scores[rows], labels[rows])["CF1"] for rows in (draws.integers(25, size=25) for _ in range(30))
    ]
    np.testing.assert_allclose(resampled_decisions(scores, labels, 0.0, "CF1", 30), expected, rtol=1e-5)


def test_average_ranks():
    assert average_ranks([[3, 2, 1], [1, 5, 5]]) == [2, 1.75, 2.25]


@pytest.mark.parametrize(("seeds", "named"), [([0], "paired bootstrap"), ([0, 1, 2], "other seeds")])
def test_two_copies_of_one_method_are_not_told_apart(tmp_path, command, seeds, named):
    from plbench.methods.bce import all_negative

    plbench.register_method("copy")(lambda logits, labels: all_negative(logits, labels))
    tiny_grid(tmp_path, ["an", "copy"], "partial", proportions=[0.5, 0.9], seeds=seeds)
    _, main, differences = command("leaderboard", tmp_path, "--baseline", "AN", "--weights", "both")[1].split("###")
    assert differences.count("| +0.00 (+0.00 to +0.00) equivalent") == 6 and named in differences
    assert main.count(" ≈ |") == (6 if len(seeds) > 1 else 0)
