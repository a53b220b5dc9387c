"""Thresholds, from what is expected at each."""

import numpy as np
import pytest

from plbench.base.errors import InputError
from plbench.deploy.expectation import Estimates, Expectation
from plbench.deploy.thresholds import Goal, choose_threshold, read_goal, seldom_tagged


def expectation(precision, margin):
    precision, recall = np.array(precision), np.linspace(0.9, 0.1, len(precision))
    estimates = [Estimates(value, value - margin, value + margin) for value in (precision, recall)]
    return Expectation(np.arange(1, len(recall) + 1) / 10, *estimates, 2 * precision * recall / (precision + recall))


@pytest.mark.parametrize(("margin", "expected"), [(0.02, 91), (0.09, 95)])
def test_a_target_precision_gets_the_most_recall_that_its_range_allows(margin, expected):
    chosen = choose_threshold(Goal(precision=0.9), expectation([0.5, 0.88, 0.91, 0.95, 0.97], margin))
    assert chosen.expected["precision"] == expected and chosen.ranges["precision"][0] >= 85


def test_a_precision_that_cannot_be_promised_is_refused_with_one_that_can():
    uncertain = expectation([0.5, 0.885, 0.975], 0.2)
    with pytest.raises(InputError, match=r"90 % cannot be promised.*--target-precision 0.82\."):
        choose_threshold(Goal(precision=0.9), uncertain)
    assert choose_threshold(Goal(precision=0.82), uncertain).probability == 0.3


def test_the_default_is_the_best_f1():
    assert choose_threshold(Goal(), expectation([0.2, 0.8, 0.9], 0.1)).expected == {"precision": 80, "recall": 50}


@pytest.mark.parametrize("given", [("90", None), (None, "1"), (None, "nan"), ("high", None), ("0.5", "0.9")])
def test_bad_goals_are_refused(given):
    with pytest.raises(InputError, match=r"--t"):
        read_goal(*given)


def test_classes_that_are_seldom_tagged_are_named():
    labels, odds = -np.ones((100, 3), np.int8), np.full((100, 3), -1.0)
    labels[:20, :2], odds[:10, 0], odds[:2, 1] = 1, 1, 1
    assert seldom_tagged(["a", "b", "c"], odds, 0, labels) == {"b": 20, "c": 0}


def test_a_class_that_no_image_shows_is_not_called_untaggable_if_its_name_moves_its_scores():
    odds = np.array([[-9.0, -4.0], [-5.0, -4.1], [-7.0, -3.9]])
    arguments = ["named", "code"], odds, 0, -np.ones((3, 2), np.int8)
    assert list(seldom_tagged(*arguments)) == ["named", "code"]
    assert list(seldom_tagged(*arguments, by_names=True)) == ["code"]
