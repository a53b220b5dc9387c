"""A cell's stored scores, and new metrics from them with no retraining."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.labels import Labels
from ..base.names import normalise
from .metrics import DEFAULT_THRESHOLD, best_f1_cut, by_class, can_fit_alone, evaluate, label_values, logit
from .records import read_scores
from .schema import Evaluation, Record
from .selection import Rule

FITTED = ("fitted", "fitted-per-class")
Threshold = float | str


def scores_name(split: str, evaluation: Evaluation) -> str:
    return f"{split}/{evaluation.weights}/{evaluation.epoch}"


def pack_labels(name: str, labels: Labels) -> dict[str, np.ndarray]:
    if isinstance(labels, np.ndarray):
        return {name: labels}
    return {name: labels.data, f"{name}/indices": labels.indices, f"{name}/indptr": labels.indptr}


def pack_classes(classes: Sequence[str], groups: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    return {"classes": np.frombuffer(json.dumps({"names": classes, "groups": groups}).encode(), np.uint8)}


def stored_classes(record: Record) -> tuple[list[str], dict[str, list[int]]]:
    """The class names, and the columns of each group of classes."""
    content = json.loads(read_scores(record, "classes")[0].tobytes())
    return content["names"], content["groups"]


def stored_split(
    record: Record, evaluation: Evaluation, split: str, labels: str = "labels"
) -> tuple[np.ndarray, Labels]:
    """The logits of one evaluation, and their labels."""
    name = f"{split}/{labels}"
    scores, values = read_scores(record, scores_name(split, evaluation), name)
    if values.ndim == 2:
        return scores, values
    from scipy.sparse import csr_array

    indices, indptr = read_scores(record, f"{name}/indices", f"{name}/indptr")
    return scores, csr_array((values, indices, indptr), shape=(len(indptr) - 1, record.dataset.classes))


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


def fitted_cut(record: Record, evaluation: Evaluation, rule: Rule, per_class: bool) -> float | np.ndarray | None:
    """The logit with the best F1 on the validation images. None if they lack known positives or negatives."""
    if not evaluation.validation:
        return None
    scores, labels = stored_split(record, evaluation, "validation", fitting_labels(rule))
    if not isinstance(labels, np.ndarray):  # sparse scores follow the clean labels
        scores = (
            scores if fitting_labels(rule) == "clean_labels" else scores[read_scores(record, "validation/visible")[0]]
        )
    overall = best_f1_cut(scores, label_values(labels))
    if overall is None or not per_class:
        return overall
    classes = by_class(labels, scores)
    return np.array([best_f1_cut(own_scores, own) if can_fit_alone(own) else overall for own, own_scores in classes])


def metrics_at(record: Record, evaluation: Evaluation, rule: Rule, threshold: Threshold) -> dict[str, float | None]:
    """The test metrics at a threshold. Those that need one are None where it cannot be fitted."""
    if threshold == DEFAULT_THRESHOLD:
        return dict(evaluation.test)
    ranking = {name: value for name, value in evaluation.test.items() if name.startswith("mAP")}
    if isinstance(threshold, str):
        cut = fitted_cut(record, evaluation, rule, per_class=threshold == "fitted-per-class")
    else:
        cut = logit(threshold)
    if cut is None:
        return {**dict.fromkeys(evaluation.test), **ranking}
    metrics = evaluate(*stored_split(record, evaluation, "test"), cut)
    return {**{name: None if np.isnan(value) else value for name, value in metrics.items()}, **ranking}
