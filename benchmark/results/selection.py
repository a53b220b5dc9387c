"""Selection rules: which epoch and which trial stand for a method. They read stored records, so one run serves all."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from ..base.errors import unknown_name
from ..base.labels import Labels
from ..base.names import normalise
from .metrics import mean_average_precision, mean_per_cent
from .schema import Evaluation, Weights

PARTIAL_CRITERION = "known_mAP+assumed_negative_mAP"
"""Each half makes up for the other: the first misleads under `bdl`, and the second is noisy under `partial`."""
_NEAR = 0.97


def partial_criteria(scores: np.ndarray, visible: Labels) -> dict[str, float]:
    """Ways of judging a model by validation labels that a setting has thinned. Higher is better in each."""
    known = mean_average_precision(scores, visible)
    if not isinstance(visible, np.ndarray):  # only the known entries were scored
        return {"known_mAP": known}
    positive = visible == 1
    rows, columns = np.nonzero(positive)
    found = scores[rows, columns]
    ordered, images_below = np.sort(scores.T), np.empty(len(found))
    for column in np.unique(columns):
        in_class = columns == column
        images_below[in_class] = ordered[column].searchsorted(found[in_class])
    counts = np.bincount(columns, minlength=visible.shape[1])
    with np.errstate(invalid="ignore"):
        # A positive counts 1 at the top of its class's ranking, and a half once `depths` images are ahead of it.
        depths = np.maximum(len(scores) / 50, counts)[columns]
        recalls = np.bincount(columns, 1 / (1 + (len(scores) - images_below) / depths), minlength=len(counts)) / counts
    return {
        "known_mAP": known,
        "soft_recall": mean_per_cent(recalls),
        "assumed_negative_mAP": mean_average_precision(scores, np.where(positive, 1, -1).astype(np.int8)),
    }


@dataclass(frozen=True)
class Rule:
    name: str
    caption: str
    split: str
    criterion: str
    """A recorded value, or several joined by "+" for the mean of those that are defined."""
    chooses_epoch: bool = True

    def merit(self, evaluation: Evaluation) -> float:
        """NaN where the evaluation has nothing for this rule to judge by."""
        metrics = evaluation.test if self.split == "test" else evaluation.validation
        values = (metrics.get(name) for name in self.criterion.split("+"))
        defined = [value for value in values if value is not None and not math.isnan(value)]
        return sum(defined) / len(defined) if defined else math.nan

    def best(self, evaluations: Iterable[Evaluation]) -> Evaluation | None:
        """The first of equals."""
        return max((item for item in evaluations if not math.isnan(self.merit(item))), key=self.merit, default=None)

    def epoch(self, evaluations: Sequence[Evaluation], weights: str) -> Evaluation | None:
        """The evaluation that stands for one cell."""
        by_epoch = [evaluation for evaluation in evaluations if evaluation.weights == weights]
        return self.best(by_epoch) if self.chooses_epoch else next(reversed(by_epoch), None)


RULES = {
    rule.name: rule
    for rule in (
        # It has no say in the epoch, but a sweep still needs its trial chosen.
        Rule("last", "Last epoch", "validation", PARTIAL_CRITERION, chooses_epoch=False),
        Rule("partial-validation", "Epoch chosen on partial validation labels", "validation", PARTIAL_CRITERION),
        Rule("clean-validation", "Epoch chosen on clean validation labels", "validation", "clean_mAP"),
        Rule("oracle", "ORACLE: epoch chosen on the test split, so these scores are optimistic", "test", "mAP"),
    )
}
DEFAULT_RULE = "partial-validation"
"""By which a model is chosen for use."""
WEIGHTS: tuple[Weights, ...] = ("raw", "ema")


def tuning_merit(evaluation: Evaluation) -> float:
    """What `--tune` maximises. It sees only the validation labels that the setting left."""
    scores = evaluation.validation
    value = scores.get("soft_recall", scores.get("known_mAP"))  # sparse labels have only the second
    return math.nan if value is None else value


def is_flattered(candidates: Sequence[Sequence[Evaluation]]) -> np.ndarray:
    """Which candidates, each with its folds or seeds, lead only while the blanks are ignored. They may not win.

    In small blocks, the known labels overrate a model that ignores blanks by so much that the mean of both mAPs does
    too. So one that leads a rival on them must keep within `_NEAR` of it with the blanks as absent.
    """

    def means(name: str) -> np.ndarray:
        values = ([item.validation.get(name) for item in draws] for draws in candidates)
        return np.array([fmean([value for value in row if value is not None] or [math.nan]) for row in values])

    known, absent = map(means, PARTIAL_CRITERION.split("+"))
    best = np.nan_to_num(absent).argmax()
    return (known > known[best]) & (absent < _NEAR * absent[best])


def best_challenger(merits: Sequence[Sequence[float]], incumbent: int) -> int:
    """Among candidates with a merit for each fold: the incumbent, unless some lead it by over a standard error.

    On a small table, the best of many means is mostly the luckiest. Of those that do lead, the best mean wins.
    """
    table = np.array(merits)
    table = table[:, ~np.isnan(table).any(axis=0)]
    if table.shape[1] < 2:
        return incumbent
    gaps = table - table[incumbent]
    leads = gaps.mean(axis=1) > gaps.std(axis=1, ddof=1) / math.sqrt(table.shape[1])
    return int(np.where(leads, table.mean(axis=1), -np.inf).argmax()) if leads.any() else incumbent


def find_rule(name: str) -> Rule:
    name = normalise(name)
    if name not in RULES:
        raise unknown_name("selection rule", name, RULES)
    return RULES[name]
