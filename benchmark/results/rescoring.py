"""New metrics from a cell's stored scores, with no retraining."""

from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.labels import Labels
from ..base.names import normalise
from .metrics import (
    DEFAULT_THRESHOLD,
    best_f1_cut,
    by_class,
    can_fit_alone,
    defined,
    evaluate,
    label_values,
    logit,
    needs_threshold,
)
from .records import read_record
from .schema import Evaluation, Result
from .score_files import TUNING, stored_split
from .selection import Rule

FITTED = ("fitted", "fitted-per-class")
Threshold = float | str


def read_threshold(value: Any) -> Threshold:
    if (name := normalise(str(value))) in FITTED:
        return name
    try:
        if 0 < float(value) < 1:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"Bad threshold '{value}'. Valid choices: a probability between 0 and 1, {', '.join(FITTED)}.")


def fitting_labels(rule: Rule) -> str:
    """Thresholds see clean validation labels only under the rules that see more than the setting left."""
    return "clean_labels" if rule.name in ("clean-validation", "oracle") else "labels"


def validation_split(record: Result, evaluation: Evaluation, rule: Rule) -> tuple[np.ndarray, Labels]:
    """The logits and labels that thresholds are fitted on. A search's winner has those of its last trials."""
    if not (record.tuning and record.tuning.trial) or record.pack:
        return stored_split(record, evaluation, "validation", fitting_labels(rule))
    found = []
    for name in [fold.trial for fold in record.folds] or [record.tuning.trial]:
        folder = record.folder.parents[1] / TUNING / "cells" / Path(name).name
        if (trial := read_record(folder)) is None:
            raise InputError(f"Thresholds are fitted on the trial in {folder}, which has gone. Run the grid again.")
        found.append(stored_split(trial, evaluation, "validation", fitting_labels(rule)))
    scores, labels = zip(*found, strict=True)
    return (np.concatenate(scores), np.concatenate(labels)) if record.folds else found[0]


def fitted_cut(record: Result, evaluation: Evaluation, rule: Rule, per_class: bool) -> float | np.ndarray | None:
    """The logit with the best F1 on the validation images. None if they lack known positives or negatives."""
    if not evaluation.validation or (record.variant and record.tuning):  # no trial trained with a variant's change
        return None
    scores, labels = validation_split(record, evaluation, rule)
    overall = best_f1_cut(scores, label_values(labels))
    if overall is None or not per_class:
        return overall
    classes = by_class(labels, scores)
    return np.array([best_f1_cut(logits, column) if can_fit_alone(column) else overall for column, logits in classes])


def cut_at(record: Result, evaluation: Evaluation, rule: Rule, threshold: Threshold) -> float | np.ndarray | None:
    if isinstance(threshold, str):
        return fitted_cut(record, evaluation, rule, per_class=threshold == "fitted-per-class")
    return logit(threshold)


def metrics_at(record: Result, evaluation: Evaluation, rule: Rule, threshold: Threshold) -> dict[str, float | None]:
    """The test metrics at a threshold. Those that need one are None where it cannot be fitted."""
    if threshold == DEFAULT_THRESHOLD:
        return dict(evaluation.test)
    ranking = {name: value for name, value in evaluation.test.items() if not needs_threshold(name)}
    cut = cut_at(record, evaluation, rule, threshold)
    if cut is None:
        return {**dict.fromkeys(evaluation.test), **ranking}
    metrics = evaluate(*stored_split(record, evaluation, "test"), cut)
    return defined(metrics) | ranking
