"""Calibration and what export expects, on labels whose truth is known."""

import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score, precision_score, recall_score

import plbench
from plbench.base.annotation import find_annotation
from plbench.deploy.calibration import Calibrator
from plbench.deploy.expectation import expect
from scripts.studies.honest_exports import write_table
from scripts.studies.label_kinds import KINDS, collected, hide


def calibrator_of(labels, on_one_scale=False):
    return Calibrator(find_annotation(labels), (labels == 1).sum(axis=0), on_one_scale)


def world(rng, rows, classes=6):
    """True log odds, the labels drawn from them, and logits on a different scale in each class."""
    odds = rng.normal(np.linspace(-5, -1, classes), 3.5, (rows, classes))
    truth = np.where(rng.logistic(size=odds.shape) < odds, 1, -1).astype(np.int8)
    return odds, truth, odds * rng.uniform(0.05, 3, classes) + rng.normal(size=classes)


@pytest.mark.parametrize("kind", [*KINDS, "full", "single positives", "rates by class", "bdl with skipped rows"])
def test_the_probabilities_are_found_however_labels_go_missing(kind):
    rng = np.random.default_rng(0)
    odds, truth, logits = world(rng, 4000)
    odds, truth, logits = (array[collected(kind, truth)] for array in (odds, truth, logits))
    others = {
        "full": truth,
        "single positives": hide("bdl", truth, rng, np.arange(6)[:, None]),
        "rates by class": truth * (rng.random(truth.shape) < np.linspace(0.2, 1, 6)),
        "bdl with skipped rows": hide("bdl", truth, rng) * (rng.random((len(truth), 1)) < 0.7),
    }
    labels = hide(kind, truth, rng) if kind in KINDS else others[kind]
    calibration = calibrator_of(labels).fit(logits, labels)
    found = expit(calibration.log_odds(logits))
    assert found.sum() == pytest.approx((truth == 1).sum(), rel=0.06)
    if kind != "joined":  # whose rows were picked by their labels, so that these are not their odds
        assert abs(found - expit(odds)).mean() < 0.025
    chances = calibration.chances(logits, labels)
    assert np.array_equal(chances[labels != 0], labels[labels != 0] == 1)
    assert chances[labels == 0].sum() == pytest.approx((truth[labels == 0] == 1).sum(), rel=0.15)


def test_with_full_labels_the_expectation_is_what_the_rows_measure():
    _, truth, logits = world(np.random.default_rng(1), 300)
    calibrator = calibrator_of(truth)
    calibration = calibrator.fit(logits, truth)
    found, scores = expect(calibrator, calibration, logits, truth, np.arange(300)), expit(calibration.log_odds(logits))
    for place in (99, 499, 899):
        pair = truth.ravel() == 1, scores.ravel() >= found.thresholds[place]
        assert found.precision.value[place] == pytest.approx(precision_score(*pair))
        assert found.recall.value[place] == pytest.approx(recall_score(*pair))
    f1 = [f1_score(truth.ravel() == 1, scores.ravel() >= threshold) for threshold in found.thresholds[::25]]
    assert f1[found.smooth_f1.argmax() // 25] > max(f1) - 0.02


@pytest.mark.slow
def test_copies_of_rows_do_not_narrow_the_ranges():
    _, truth, logits = world(np.random.default_rng(2), 40)
    truth, logits, calibrator = truth.repeat(20, axis=0), logits.repeat(20, axis=0), calibrator_of(truth)
    arguments = calibrator, calibrator.fit(logits, truth), logits, truth
    as_rows, as_groups = (expect(*arguments, np.arange(800) // size, np.array([0.5])).recall for size in (1, 20))
    assert as_groups.high - as_groups.low > 1.8 * (as_rows.high - as_rows.low)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_export_tells_the_truth_about_new_rows(tmp_path, command, kind):
    table, model = write_table(tmp_path, "generated", kind, 100, None), tmp_path / "model"
    plbench.run_grid("an,ridge", datasets=table, out=tmp_path / "runs", devices="cpu")
    arrays = np.load(table)
    features, present = (arrays[name][arrays["split"] == "test"] for name in ("features", "labels"))

    def exported(*flags):
        status, _, message = command("export", tmp_path / "runs", "--out", model, "--devices", "cpu", *flags)
        assert status == 0, message
        loaded = plbench.load_model(model)
        scores = loaded.predict(features)[loaded.classes].to_numpy()
        return message, scores, (scores >= list(loaded.thresholds.values())).ravel()

    message, scores, tags = exported()
    about = json.loads((model / "model.json").read_text())
    assert scores.sum() == pytest.approx(present.sum(), rel=0.15)
    for name, metric in (("precision", precision_score), ("recall", recall_score)):
        low, high = about["provenance"]["expected_ranges"][name]
        assert low < 100 * metric(present.ravel(), tags) < high and high - low < 30
        assert f"{about['expected'][name]:.0f} % {name}" in message
    assert precision_score(present.ravel(), exported("--target-precision", "0.9")[2]) >= 0.85


@pytest.mark.slow
def test_a_few_second_tags_do_not_pass_for_a_sample_of_many():
    rng = np.random.default_rng(3)
    logits = rng.normal(0, 2, (2000, 6))
    places = (logits + rng.gumbel(size=logits.shape)).argsort(axis=1).argsort(axis=1)
    present = places >= 5 - (rng.random((2000, 1)) < 0.08)
    labels = present.astype(np.int8)
    calibrator = calibrator_of(labels)
    calibration = calibrator.fit(logits, labels)
    assert expit(calibration.log_odds(logits)).sum() == pytest.approx(present.sum(), rel=0.15)
    precision = expect(calibrator, calibration, logits, labels, np.arange(2000), np.array([0.5])).precision
    assert precision.low < precision.value - 0.2


def test_merged_suggestions_do_not_move_the_calibration():
    _, truth, logits = world(rng := np.random.default_rng(4), 1000)
    labels = hide("bdl", truth, rng, np.arange(6).reshape(2, 3))
    merged = np.where((truth == 1) & (rng.random((1000, 1)) < 0.3), 1, labels).astype(np.int8)
    merged[merged.all(axis=1)] = labels[merged.all(axis=1)]
    before, after = (expit(calibrator_of(each).fit(logits, each).log_odds(logits)).sum() for each in (labels, merged))
    assert after == pytest.approx(before, rel=0.01)


@pytest.mark.slow
def test_the_range_holds_if_the_classes_of_a_block_come_together():
    rng = np.random.default_rng(5)
    _, truth, logits = world(rng, 1000)
    truth, logits = truth.repeat(2, axis=1), (logits + rng.normal(size=logits.shape) * logits.std(axis=0)).repeat(2, 1)
    labels = hide("bdl", truth, rng)
    calibrator = calibrator_of(labels)
    calibration = calibrator.fit(logits, labels)
    found = expect(calibrator, calibration, logits, labels, np.arange(1000), np.array([0.5])).precision
    assert found.low < (truth[calibration.log_odds(logits) > 0] == 1).mean() < found.high
