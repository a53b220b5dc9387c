"""Whole training runs and augmentations, against numbers from the authors' own programs. See docs/parity.md.

The files in golden/whole_runs name the repository and commit of each method's numbers under METHOD/source.
"""

from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ks_2samp

from plbench.method.about import WHOLE_RUNS
from tests.view_statistics import SIZE, STATISTICS, our_statistics
from tests.whole_runs import RUNS, train

GOLDEN = Path(__file__).parents[1] / "golden/whole_runs"
# The SR program counts one false positive for each class that it never predicts.
NOT_COMPARED = ("OP", "OF1")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "cole-linear" else pytest.mark.slow) for name in RUNS]
)
def test_a_whole_run_is_the_authors(tmp_path, empty_cache, name):
    golden, results = dict(np.load(GOLDEN / f"{name}.npz")), train(RUNS[name], tmp_path / "runs")
    assert {key.partition("/")[0] for key in golden} == results.keys() == set(RUNS[name].methods)
    for key, authors in golden.items():
        method, _, quantity = key.partition("/")
        if quantity == "losses":
            np.testing.assert_allclose(results[method][quantity], authors, rtol=1e-7, err_msg=key)
        elif quantity.endswith("logits"):  # they are stored in float32
            np.testing.assert_allclose(
                results[method][quantity][: len(authors)], authors, rtol=0, atol=5e-6, err_msg=key
            )
        elif quantity.split()[-1] not in ("source", *NOT_COMPARED):
            assert results[method][quantity] == pytest.approx(authors, abs=1e-6), key


def test_the_methods_that_claim_a_whole_run_are_those_that_have_one():
    # `ai` runs as the first stage of Selective, whose authors are not its own.
    assert {method for run in RUNS.values() for method in run.methods} == WHOLE_RUNS | {"ai"}


@pytest.mark.slow
def test_the_strong_view_and_cutout_are_distributed_as_the_authors():
    """Theirs are 200 quantiles of 4,000 draws. Chance alone puts 0.03 between two such samples once in twenty times."""
    golden, statistics = np.load(GOLDEN / "views.npz"), our_statistics(4000)
    for view, names in STATISTICS.items():
        for name, values, authors in zip(names, statistics[view].T, golden[view].T, strict=True):
            if name == "covered share":  # their rectangle is one pixel longer each way
                assert (values.max(), authors.max()) == (0.25, pytest.approx((0.5 + 1 / SIZE) ** 2))
                assert values.mean() == pytest.approx(authors.mean(), abs=1 / SIZE)
            else:
                assert ks_2samp(values, authors, method="asymp").statistic < 0.05, f"{view}: {name}"
