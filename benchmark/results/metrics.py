"""mAP, precision, recall, F1 and calibration, in per cent. Unknown labels take no part in any of them.

Scores are a matrix like the labels. Where the labels are sparse, they are one value for each stored label.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.errors import some
from ..base.labels import Labels, count_by_class

METRICS = ("mAP", "CP", "CR", "CF1", "OP", "OR", "OF1", "mean_class_F1")
CALIBRATION = ("Brier_skill", "calibration")
DEFAULT_THRESHOLD = 0.5
FEWEST_POSITIVES, FEWEST_NEGATIVES = 10, 3


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous transpose, copied in pieces that fit the processor's cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 512):
        result[:, start : start + 512] = matrix[start : start + 512].T
    return result


def label_values(labels: Labels) -> np.ndarray:
    """The labels in the layout of their scores."""
    return labels if isinstance(labels, np.ndarray) else labels.data


def by_class(labels: Labels, *arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """For each class, its labels and a copy of its part of each array."""
    if isinstance(labels, np.ndarray):
        return zip(*map(_transposed, (labels, *arrays)), strict=True)
    order = np.argsort(labels.indices, kind="stable")
    edges = np.bincount(labels.indices, minlength=labels.shape[1]).cumsum()[:-1]
    return zip(*(np.split(values[order], edges) for values in (labels.data, *arrays)), strict=True)


def average_precision(scores: np.ndarray, labels: Labels) -> np.ndarray:
    """AP of each class as a fraction, or NaN for a class that cannot be scored.

    It is not interpolated. Tied scores share the precision at the end of their tie, so row order cannot matter.
    """
    if isinstance(labels, np.ndarray):
        return _dense_average_precision(scores, labels)
    result = np.full(labels.shape[1], np.nan)
    for column, (class_labels, class_scores) in enumerate(by_class(labels, scores)):
        positives = class_scores[class_labels == 1]
        if 0 < len(positives) < len(class_scores):
            result[column] = _precision_at(np.sort(positives), np.sort(class_scores))
    return result


def _dense_average_precision(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """All classes are sorted at once: with few images, a pass for each class is mostly overhead."""
    rows, columns = np.divmod(np.flatnonzero(labels == 1), labels.shape[1])
    order = np.argsort(columns.astype(np.min_scalar_type(labels.shape[1])), kind="stable")
    positives, ends = scores[rows, columns][order], np.bincount(columns, minlength=labels.shape[1]).cumsum().tolist()
    ranked = _transposed(scores if labels.all() else np.where(labels != 0, scores, -np.inf))
    ranked.sort()
    result, has_negative = np.full(labels.shape[1], np.nan), labels.min(axis=0, initial=0) == -1
    for column, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if end > start and has_negative[column]:
            positives[start:end].sort()
            result[column] = _precision_at(positives[start:end], ranked[column])
    return result


def _precision_at(positives: np.ndarray, ranked: np.ndarray) -> float:
    """The mean precision at each positive. Both sets of scores rise."""
    hits, retrieved = len(positives) - positives.searchsorted(positives), len(ranked) - ranked.searchsorted(positives)
    return (hits / retrieved).sum() / len(positives)


def can_rank(labels: Labels) -> bool:
    """With no known negative, any ranking would score 100."""
    values = label_values(labels)
    return bool(values.size and values.min() == -1 and values.max() == 1)


def scorable(labels: Labels) -> np.ndarray:
    """Which classes have a known positive and a known negative. The others are left out of every mean."""
    return (count_by_class(labels, 1) > 0) & (count_by_class(labels, -1) > 0)


def unscored_note(classes: Sequence[str], labels: Labels, split: str) -> str | None:
    unscored = [name for name, is_scored in zip(classes, scorable(labels), strict=True) if not is_scored]
    if not 0 < len(unscored) < len(classes):
        return None
    return f"unscored, for want of a known {split} positive or negative: {some(unscored, 10)}"


def frequency_floor(labels: Labels) -> float | None:
    """The mAP of scores that are the same for every image: each class's AP is then its share of positives."""
    scored = scorable(labels)
    positives, negatives = count_by_class(labels, 1)[scored], count_by_class(labels, -1)[scored]
    return mean_per_cent(positives / (positives + negatives)) if scored.any() else None


def defined(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in metrics.items()}


def mean_per_cent(fractions: np.ndarray) -> float:
    """The mean of those that are not NaN."""
    scored = fractions[~np.isnan(fractions)]
    return 100 * float(scored.mean()) if len(scored) else math.nan


def mean_average_precision(scores: np.ndarray, labels: Labels) -> float:
    return mean_per_cent(average_precision(scores, labels))


def decision_metrics(predicted: np.ndarray, labels: Labels) -> dict[str, float]:
    """Precision, recall and F1 of yes-or-no predictions, per class (C) and overall (O).

    CF1 is the harmonic mean of CP and CR, as the papers define it; `mean_class_F1` averages each class's own F1.
    Per-class means leave out the classes that cannot be scored. A class that is never predicted has precision 0.
    """

    def per_class(marked: np.ndarray) -> np.ndarray:
        if isinstance(labels, np.ndarray):
            return np.bincount(np.flatnonzero(marked) % labels.shape[1], minlength=labels.shape[1])
        return np.bincount(labels.indices[marked], minlength=labels.shape[1])

    values = label_values(labels)
    positive = values == 1
    correct, claimed, present = map(per_class, (predicted & positive, predicted & (values != 0), positive))
    return metrics_of_counts(correct, claimed, present, count_by_class(labels, -1))


def metrics_of_counts(correct: Any, claimed: Any, present: Any, absent: Any) -> dict[str, float]:
    """From each class's true positives, predicted positives, known positives and known negatives."""
    scored = (present > 0) & (absent > 0)
    if not scored.any():
        return dict.fromkeys(METRICS[1:], math.nan)
    precision, recall = correct[scored] / np.maximum(claimed[scored], 1), correct[scored] / present[scored]
    overall_precision, overall_recall = correct.sum() / max(claimed.sum(), 1), correct.sum() / present.sum()
    fractions = {
        "CP": precision.mean(),
        "CR": recall.mean(),
        "CF1": _harmonic_mean(precision.mean(), recall.mean()),
        "OP": overall_precision,
        "OR": overall_recall,
        "OF1": _harmonic_mean(overall_precision, overall_recall),
        "mean_class_F1": _harmonic_mean(precision, recall).mean(),
    }
    return {name: 100 * float(value) for name, value in fractions.items()}


def _harmonic_mean(first: Any, second: Any) -> np.ndarray:
    return np.asarray(2 * first * second / np.maximum(first + second, 1e-300))


def calibration_metrics(logits: np.ndarray, labels: Labels) -> dict[str, float]:
    """How far the logits' sigmoids can be taken for probabilities. For both, 100 is best.

    `Brier_skill` is the share of the squared error of the class frequencies that they remove. `calibration` is 1 minus
    the expected calibration error over ten bins, which is divided by the share of positives because that is so small.
    """
    present, absent = count_by_class(labels, 1).astype(float), count_by_class(labels, -1)
    if not (present * absent).any():
        return dict.fromkeys(CALIBRATION, math.nan)
    values, logits = label_values(labels).ravel(), logits.ravel()
    if not values.all():
        values, logits = values[values != 0], logits[values != 0]
    # This runs at every epoch. Sigmoids by tanh, and bins by comparisons, are quicker than the usual calls.
    errors = (np.tanh(logits / 2, dtype=np.float64) - values) / 2
    bins = sum((logits >= logit(tenths / 10)).view(np.int8) for tenths in range(1, 10))
    of_frequencies = (present * absent / np.maximum(present + absent, 1)).sum()
    losses = np.square(errors).sum() / of_frequencies, abs(np.bincount(bins, errors)).sum() / present.sum()
    return {name: 100 * float(1 - loss) for name, loss in zip(CALIBRATION, losses, strict=True)}


def needs_threshold(metric: str) -> bool:
    return not (metric.startswith("mAP") or metric in CALIBRATION)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


_DEFAULT_CUT = logit(DEFAULT_THRESHOLD)


def evaluate(
    scores: np.ndarray,
    labels: Labels,
    cut: float | np.ndarray = _DEFAULT_CUT,
    groups: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, float]:
    """Every metric. A class is predicted where its score is at least `cut`: one value, or one for each class.

    Each of `groups`, a name and its columns, adds "mAP NAME".
    """
    if isinstance(cut, np.ndarray) and not isinstance(labels, np.ndarray):
        cut = cut[labels.indices]
    precisions = average_precision(scores, labels)
    by_group = {f"mAP {name}": mean_per_cent(precisions[list(columns)]) for name, columns in (groups or {}).items()}
    return {"mAP": mean_per_cent(precisions), **decision_metrics(scores >= cut, labels), **by_group}


def can_fit_alone(labels: np.ndarray) -> bool:
    """Whether one class has enough known labels for a threshold of its own.

    F1 rests on the positives. To ask for as many negatives would hand the commonest class the rare ones' threshold.
    """
    return bool((labels == 1).sum() >= FEWEST_POSITIVES and (labels == -1).sum() >= FEWEST_NEGATIVES)


def best_f1_cut(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """The cut with the highest F1 on the known labels. None unless both kinds are known.

    A cut lies midway between two scores, and never inside a tie. The lowest is the lowest score.
    """
    if not can_rank(labels):
        return None
    scores, labels = scores[labels != 0].astype(np.float64), labels[labels != 0]
    order = np.argsort(-scores)
    scores, hits = scores[order], (labels[order] == 1).cumsum()
    ends = np.flatnonzero(np.diff(scores, append=-np.inf))
    best = ends[np.argmax(hits[ends] / (ends + 1 + hits[-1]))]
    return float((scores[best] + scores.take(best + 1, mode="clip")) / 2)
