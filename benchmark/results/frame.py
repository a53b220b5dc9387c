"""Records as results: one row a cell."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..base.errors import InputError, unknown_name
from ..base.files import PathName
from .comparability import grouped, newest_versions, trials_key
from .metrics import DEFAULT_THRESHOLD, METRICS
from .reading import read_results
from .rescoring import Threshold, metrics_at, read_threshold
from .schema import Evaluation, Result
from .score_files import SCORES
from .selection import RULES, WEIGHTS, Rule, find_rule
from .user_metrics import USER_METRICS, compute, find_metric

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    "dataset": "The dataset's name.",
    "setting": "The setting's name.",
    "proportion": "The share of labels kept, or NaN for a setting that takes no proportion.",
    "method": "The method's name.",
    "seed": "The seed.",
    "status": 'How the cell ended: "done", "failed" or "declined".',
    **dict.fromkeys(METRICS, "The test metrics at the selected epoch, in per cent."),
    "epoch": "The selected epoch, counted from 0.",
    "select": "The rule that selected it.",
    "chosen": "Whether the rule picks this cell among the trials of its method, condition and seed.",
    "variant": "For a cell of `--ablate` or `--sensitivity`, its row's name. Such a cell is never `chosen`.",
    "recipe": "The recipe's name, or `imported` for the scores of another program.",
    "backbone": "The backbone's name.",
    "options": "A dict of the values that were set or tuned, named as `--set` takes them.",
    "known_share": "The share of the training labels that the setting left known, from 0 to 1.",
    "test_known_share": "The same for the test labels. Below 1, the metrics are on the known labels alone.",
    "data_hash": "The record's `dataset.hash`.",
    "mask_hash": "The record's `mask.hash`.",
    "weights_hash": "The record's `backbone.weights_hash`.",
    "id": "The cell's id.",
    "reason": "Why the cell is not done, if it is not.",
    "seconds": "The time that the cell took.",
    "folder": "The cell's folder.",
}


def load_results(
    folder: PathName,
    select: str = "last",
    weights: str = "raw",
    *,
    threshold: Threshold = DEFAULT_THRESHOLD,
    metrics: str | Iterable[str] | None = None,
    variants: bool = False,
) -> "pd.DataFrame":
    """Read a results folder or a pack as a DataFrame, with a row for each cell and its test metrics in per cent.

    Cells of a method's older versions are left out wherever a newer version has run. docs/records.md lists the columns.

    Args:
        select: the rule that picks the epoch: "last", "partial-validation", "clean-validation" or "oracle". Among the
            trials of a sweep, the column `chosen` marks the one that the rule picks.
        weights: "raw", or "ema" for the exponential moving average of the weights.
        threshold: the threshold for precision, recall and F1: a probability, "fitted" or "fitted-per-class".
        metrics: further metrics to compute from the stored scores, such as "CF1-top3". The default is those that you
            have registered, if the scores were kept.
        variants: whether to include the cells of ablations and sensitivity curves.
    """
    records = newest_versions(read_results([folder], with_variants=variants))
    if metrics is None:
        has_scores = all((record.folder / SCORES).exists() for record in records if record.status == "done")
        metrics = list(USER_METRICS.all()) if has_scores else []
    names = [find_metric(name, records) for name in (metrics.split(",") if isinstance(metrics, str) else metrics)]
    return results_frame(records, select, weights, threshold, names)


def results_frame(
    records: Sequence[Result],
    select: str = "last",
    weights: str = "raw",
    threshold: Threshold = DEFAULT_THRESHOLD,
    computed: Sequence[str] = (),
) -> "pd.DataFrame":
    import pandas as pd

    rule, threshold = find_rule(select), read_threshold(threshold)
    if weights not in WEIGHTS:
        raise unknown_name("kind of weights", weights, WEIGHTS)
    require_validation(records, rule, threshold)
    rows = []
    for trials in grouped(records, trials_key):
        chosen = choose_trial(trials, rule, weights)
        for record in trials:
            evaluation = _evaluation(record, rule, weights)
            metrics = metrics_at(record, evaluation, rule, threshold) if evaluation else {}
            metrics |= compute(computed, record, evaluation) if evaluation else {}
            choice = {"select": rule.name, "chosen": bool(chosen and chosen[0] is record and not record.variant)}
            rows.append({**_row(record), **metrics, **choice, "epoch": evaluation.epoch if evaluation else math.nan})
    groups = sorted({name for row in rows for name in row} - set(COLUMNS))
    frame = pd.DataFrame(rows, columns=[*COLUMNS, *groups]).astype(dict.fromkeys(("proportion", *METRICS), float))
    return frame.sort_values(["dataset", "setting", "proportion", "method", "seed"], ignore_index=True)


def require_validation(records: Sequence[Result], rule: Rule, threshold: Threshold) -> None:
    if not records or any(record.holds_out for record in records):
        return
    lack = "needs validation images, and these cells held none out."
    if rule.chooses_epoch and rule.split == "validation" and not any(rule.best(cell.evaluations) for cell in records):
        raise InputError(f"The rule {rule.name} {lack} Use --select last, or run with --set validation=0.2.")
    if isinstance(threshold, str) and not any(record.has_validation for record in records):
        raise InputError(f"A fitted threshold {lack} Run with --tune 16, or --set validation=0.2.")


def choose_trial(trials: Sequence[Result], rule: Rule, weights: str) -> tuple[Result, Evaluation] | None:
    """The trial of one method and seed that the rule picks, and its evaluation. None if it has nothing to judge by."""
    candidates = [
        (record, evaluation)
        for record in sorted(trials, key=lambda record: repr(record.tuned_values))  # so that ties fall one way
        if (evaluation := _evaluation(record, rule, weights))
    ]
    if len(trials) == 1:
        return next(iter(candidates), None)
    best = rule.best(evaluation for _, evaluation in candidates)
    return next((candidate for candidate in candidates if candidate[1] is best), None)


def _evaluation(record: Result, rule: Rule, weights: str) -> Evaluation | None:
    """Another program has chosen its own epoch."""
    return (RULES["last"] if record.method.imported else rule).epoch(record.evaluations, weights)


def _row(record: Result) -> dict[str, Any]:
    return {
        "dataset": record.dataset.name,
        "setting": record.setting.name,
        "proportion": record.setting.proportion,
        "method": record.method.name,
        "seed": record.seed,
        "status": record.status,
        "variant": record.variant.label if record.variant else None,
        "recipe": record.recipe.name,
        "backbone": record.backbone.name,
        "options": {
            **record.recipe.changed,
            **{f"{record.method.name}.{name}": value for name, value in record.method.changed.items()},
            **{f"{record.dataset.name}.{name}": value for name, value in record.given_options("dataset").items()},
            **{f"{record.setting.name}.{name}": value for name, value in record.given_options("setting").items()},
            **record.tuned_values,
        },
        "known_share": record.mask.known_share,
        "test_known_share": record.dataset.test_labels.known_share,
        "data_hash": record.dataset.hash,
        "mask_hash": record.mask.hash,
        "weights_hash": record.backbone.weights_hash,
        "id": record.id,
        "reason": record.reason,
        "seconds": record.cost.seconds if record.cost and not record.pack else math.nan,
        "folder": str(record.folder),
    }
