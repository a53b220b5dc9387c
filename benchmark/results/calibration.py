"""From out-of-fold logits to probabilities: a rising line for each class, in log odds.

A small table has a handful of positives a class, too few to fit a line alone. So each class's logits are standardised,
and its values are drawn towards those that all classes share.

Blanks are seldom like the known labels: people mark what they see more readily than what they do not. So the fit also
has the chances that a present and an absent class get labelled, and the blanks take part. With positives only, this is
the model of Elkan and Noto (KDD 2008).
"""

from typing import NamedTuple

import numpy as np

from ..base.labels import never_labelled

# For the log slope, the offset, and the log odds that a present and an absent class are labelled:
_PRIOR = np.array([[0.5, -3.0, 0.0, 0.0], [1.0, 0.01, 4.0, 1.0]])
_ON_ONE_SCALE = np.array([[0.0, 0.3, 0.0, 0.0], [20.0, 2.0, 4.0, 1.0]])
"""The means and the precisions of the shared values."""
_CLASS_PRECISION = np.array([[100.0], [1.0], [50.0], [1.0]])
"""How closely each class keeps to the shared values."""
_NEVER = -10.0
"""The log odds of a label in a class that nobody has looked for. Its blanks then say nothing."""


class Calibration(NamedTuple):
    """Each is [C]."""

    slopes: np.ndarray
    offsets: np.ndarray
    blank_shifts: np.ndarray
    """What it adds to the log odds to know that a label was left blank."""

    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        return self.slopes * logits + self.offsets


def calibrate(logits: np.ndarray, labels: np.ndarray, on_one_scale: bool = False) -> Calibration:
    """Both are [N, C]. Each image's logits must come from a model that did not train on it.

    Logits are `on_one_scale` if they can be compared between classes even where labels are few or none, as those of a
    model that reads the class names can. Each line then starts from the logits as they are.
    """
    from scipy.optimize import minimize
    from scipy.special import expit, log_expit

    positive, blank = labels == 1, labels == 0
    positives, negatives = positive.sum(axis=0), (labels == -1).sum(axis=0)
    # Where each class starts from. One whose absence is marked more often than others' has its presence marked so too.
    if on_one_scale:
        centres, spreads, frequencies = np.zeros(len(positives)), np.ones(len(positives)), np.zeros(len(positives))
    else:
        centres, spreads = logits.mean(axis=0, dtype=float), logits.std(axis=0, dtype=float)
        spreads[spreads < 1e-6] = 1
        frequencies = np.log((positives + 0.5) / (positives.mean() + 0.5))
    scores, (prior_mean, prior_precision) = (logits - centres) / spreads, _ON_ONE_SCALE if on_one_scale else _PRIOR
    marked, has_negatives = np.log((negatives + 0.5) / (blank.sum(axis=0) + 0.5)), 10 * negatives > positives
    attention = (marked - marked[has_negatives].sum() / max(has_negatives.sum(), 1)) * has_negatives
    attention[never_labelled(labels)] = _NEVER

    def lines(values: np.ndarray) -> tuple[np.ndarray, ...]:
        """Slopes, offsets, and the log odds that a present and an absent class are labelled."""
        log_slopes, offsets, if_present, if_absent = values[:4, None] + values[4:].reshape(4, -1)
        return np.exp(log_slopes), offsets + frequencies, if_present + attention, if_absent + marked

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, offsets, if_present, if_absent = lines(values)
        odds = slopes * scores + offsets
        blank_odds = odds + log_expit(-if_present) - log_expit(-if_absent)
        likelihood = log_expit(-odds).sum() + odds[positive].sum() - log_expit(-blank_odds[blank]).sum()
        likelihood += positives @ log_expit(if_present) + negatives @ log_expit(if_absent)
        likelihood += blank.sum(axis=0) @ log_expit(-if_absent)
        # The gradient is that of complete labels, with each blank at its chance of being present.
        present = np.where(blank, expit(blank_odds), positive)
        errors, expected = expit(odds) - present, present.sum(axis=0)
        by_present = expected * expit(if_present) - positives
        by_absent = (len(labels) - expected) * expit(if_absent) - negatives
        gradient = np.stack([slopes * (errors * scores).sum(axis=0), errors.sum(axis=0), by_present, by_absent])
        shared, per_class = values[:4] - prior_mean, values[4:].reshape(4, -1)
        prior = (prior_precision @ shared**2 + (_CLASS_PRECISION * per_class**2).sum()) / 2
        by_shared, by_per_class = (
            gradient.sum(axis=1) + prior_precision * shared,
            gradient + _CLASS_PRECISION * per_class,
        )
        return prior - likelihood, np.concatenate([by_shared, by_per_class.ravel()])

    start = np.concatenate([prior_mean, np.zeros(4 * labels.shape[1])])
    fitted = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-20, 20)] * len(start))
    slopes, offsets, if_present, if_absent = lines(fitted.x)
    shifts = log_expit(-if_present) - log_expit(-if_absent)
    return Calibration(slopes / spreads, offsets - slopes * centres / spreads, shifts)


def best_expected_f1_cut(log_odds: np.ndarray) -> float:
    """The one cut for all classes with the best overall F1, if these probabilities are right."""
    from scipy.special import expit

    ranked = np.sort(log_odds, axis=None)[::-1]
    hits = expit(ranked).cumsum()
    return float(ranked[np.argmax(hits / (np.arange(1, len(hits) + 1) + hits[-1]))])
