"""`assert_same_scores` fails whenever two runs differ, and when there is nothing to compare."""

import shutil

import numpy as np
import pytest

from tests import helpers
from tests.helpers import PROJECT, assert_same_scores

ONES = np.ones((2, 3))
CELL = {"test/raw/2": ONES, "test/raw/10": ONES, "test/ema/10": ONES}


@pytest.fixture
def compare(monkeypatch):
    """Takes the arrays of each cell in place of the folders that hold them."""
    monkeypatch.setattr(helpers, "scores", lambda cells: cells)
    return assert_same_scores


@pytest.mark.parametrize("atol", [0, 0.01])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param({}, {}, id="no cell"),
        pytest.param({"a": CELL}, {"b": CELL}, id="another cell"),
        pytest.param({"a": {}}, {"a": {}}, id="no array"),
        pytest.param({"a": {"test/raw/1": ONES}}, {"a": {"test/raw/2": ONES}}, id="no array in common"),
        pytest.param({"a": CELL}, {"a": {"test/raw/2": ONES, "test/ema/10": ONES}}, id="ends early"),
        pytest.param({"a": CELL}, {"a": {**CELL, "validation/raw/10": ONES}}, id="another split"),
        pytest.param({"a": CELL}, {"a": {**CELL, "test/raw/2": ONES + 0.1}}, id="other scores"),
        pytest.param({"a": {"test/raw/1": ONES * np.nan}}, {"a": {"test/raw/1": ONES * np.nan}}, id="NaN"),
    ],
)
def test_it_fails(compare, first, second, atol):
    with pytest.raises(AssertionError):
        compare(first, second, atol)


def test_only_a_tolerance_allows_rounding_and_another_best_epoch(compare):
    rounded = {name: array + 0.001 for name, array in CELL.items()}
    other_best = {name.replace("/2", "/3"): array for name, array in CELL.items()}
    for cell in (rounded, other_best):
        compare({"a": CELL}, {"a": cell, "b": CELL}, atol=0.01)
        with pytest.raises(AssertionError):
            compare({"a": CELL}, {"a": cell})


def test_it_reads_the_scores_in_the_folders(tmp_path):
    original = PROJECT / "tests/release/4323f4e/project/method-lr"
    copy = shutil.copytree(original, tmp_path / "copy")
    assert_same_scores(original, copy)
    shutil.rmtree(min(copy.glob("cells/*")))
    with pytest.raises(AssertionError, match="is not finished"):
        assert_same_scores(original, copy)
