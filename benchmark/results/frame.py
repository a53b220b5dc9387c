"""Records as results: one row a cell."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..base.errors import InputError, unknown_name
from ..base.files import PathName
from .metrics import DEFAULT_THRESHOLD, METRICS
from .records import Record, read_records
from .rescoring import Threshold, metrics_at, read_threshold
from .selection import WEIGHTS, Evaluation, Rule, find_rule

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = (
    *("dataset", "setting", "proportion", "method", "seed", "status", *METRICS, "epoch", "select", "chosen"),
    *("recipe", "backbone", "options", "known_share", "data_hash", "mask_hash", "weights_hash"),
    *("id", "reason", "seconds", "folder"),
)


def load_results(
    folder: PathName,
    select: str = "last",
    weights: str = "raw",
    *,
    threshold: Threshold = DEFAULT_THRESHOLD,
) -> "pd.DataFrame":
    """One row for each cell in `folder`, with its test metrics in per cent.

    `select` picks the epoch: "last", "partial-validation", "clean-validation" or "oracle". Among the trials of a sweep,
    `chosen` marks the one that it picks. `weights` is "raw" or "ema". `threshold` is a probability, "fitted" or
    "fitted-per-class". Cells of a method's older versions are left out wherever a newer one has run.
    """
    return results_frame(newest_versions(read_records([folder])), select, weights, threshold)


def results_frame(
    records: Sequence[Record], select: str = "last", weights: str = "raw", threshold: Threshold = DEFAULT_THRESHOLD
) -> "pd.DataFrame":
    import pandas as pd

    rule, threshold = find_rule(select), read_threshold(threshold)
    if weights not in WEIGHTS:
        raise unknown_name("kind of weights", weights, WEIGHTS)
    require_validation(records, rule, threshold)
    rows = []
    for trials in grouped(records, _search):
        chosen = choose_trial(trials, rule, weights)
        for record in trials:
            evaluation = rule.epoch(record["evaluations"], weights)
            metrics = metrics_at(record, evaluation, rule, threshold) if evaluation else {}
            choice = {"select": rule.name, "chosen": bool(chosen and chosen[0] is record)}
            rows.append({**_row(record), **metrics, **choice, "epoch": evaluation["epoch"] if evaluation else math.nan})
    groups = sorted({name for row in rows for name in row} - set(_COLUMNS))
    frame = pd.DataFrame(rows, columns=[*_COLUMNS, *groups]).astype(dict.fromkeys(("proportion", *METRICS), float))
    return frame.sort_values(["dataset", "setting", "proportion", "method", "seed"], ignore_index=True)


def grouped(records: Iterable[Record], key: Callable[[Record], Any]) -> list[list[Record]]:
    """In the order of their first members. Keys are compared as text, so they may hold lists and dicts."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(repr(key(record)), []).append(record)
    return list(groups.values())


def contender(record: Record) -> Any:
    """Equal for cells of one method with the same values fixed and the same names tuned."""
    return record["method"]["name"], fixed_options(record), sorted(record["tuned"])


def _search(record: Record) -> Any:
    """Equal for the trials that a rule chooses among."""
    return contender(record), record["setting"], record["seed"], record["mask"]["hash"], conditions(record)


def require_validation(records: Sequence[Record], rule: Rule, threshold: Threshold) -> None:
    needs = f"The rule {rule.name}" if rule.chooses_epoch and rule.split == "validation" else None
    needs = needs or ("A fitted threshold" if isinstance(threshold, str) else None)
    if needs and records and not any(record["recipe"]["values"]["validation"] for record in records):
        raise InputError(
            f"{needs} needs validation images, and these cells held none out. Run with --set validation=0.2."
        )


def choose_trial(trials: Sequence[Record], rule: Rule, weights: str) -> tuple[Record, Evaluation] | None:
    """The trial of one method and seed that the rule picks, and its evaluation. None if it has nothing to judge by."""
    candidates = [
        (record, evaluation)
        for record in sorted(trials, key=lambda record: repr(tuned_values(record)))  # so that ties fall one way
        if (evaluation := rule.epoch(record["evaluations"], weights))
    ]
    if len(trials) == 1:
        return next(iter(candidates), None)
    best = rule.best(evaluation for _, evaluation in candidates)
    return next((candidate for candidate in candidates if candidate[1] is best), None)


def tuned_values(record: Record) -> dict[str, Any]:
    """This trial's value of each name that was tuned."""
    return {
        name: record["method"]["options"][name.rpartition(".")[2]] if "." in name else record["recipe"]["values"][name]
        for name in sorted(record["tuned"])
    }


def fixed_options(record: Record) -> dict[str, Any]:
    """The method's values that the user changed, and did not tune."""
    method = record["method"]
    changed = sorted(method["changed"].items())
    return {name: value for name, value in changed if f"{method['name']}.{name}" not in record["tuned"]}


def given_options(record: Record, kind: str) -> dict[str, Any]:
    """The options of the "dataset" or the "setting" that the user gave."""
    given = record.get("origin", {}).get("given", {}).get(kind, record[kind]["options"])
    return {name: value for name, value in record[kind]["options"].items() if name in given}


def conditions(record: Record) -> str:
    """Equal for cells with the same data, backbone weights and recipe, and the same recipe values tuned."""
    values = sorted(record["recipe"]["values"].items())
    recipe = [(name, "tuned" if name in record["tuned"] else value) for name, value in values]
    data = record["dataset"]["name"], record["dataset"]["hash"]
    return repr(
        (data, record["recipe"]["name"], recipe, record["backbone"]["name"], record["backbone"]["weights_hash"])
    )


def known_share(record: Record) -> float:
    known = record["mask"]["positives"] + record["mask"]["negatives"]
    return known / (known + record["mask"]["unknown"])


def _row(record: Record) -> dict[str, Any]:
    return {
        "dataset": record["dataset"]["name"],
        "setting": record["setting"]["name"],
        "proportion": record["setting"]["proportion"],
        "method": record["method"]["name"],
        "seed": record["seed"],
        "status": record["status"],
        "recipe": record["recipe"]["name"],
        "backbone": record["backbone"]["name"],
        "options": {
            **record["recipe"]["changed"],
            **{f"{record['method']['name']}.{name}": value for name, value in record["method"]["changed"].items()},
            **{
                f"{record[kind]['name']}.{name}": value
                for kind in ("dataset", "setting")
                for name, value in given_options(record, kind).items()
            },
            **tuned_values(record),
        },
        "known_share": known_share(record),
        "data_hash": record["dataset"]["hash"],
        "mask_hash": record["mask"]["hash"],
        "weights_hash": record["backbone"]["weights_hash"],
        "id": record["id"],
        "reason": record["reason"],
        "seconds": record.get("cost", {}).get("seconds", math.nan),
        "folder": record.get("folder"),
    }


def newest_versions(records: Iterable[Record]) -> list[Record]:
    """Within one dataset, setting and recipe, keep only the version of each method that ran last."""
    kept = []
    for members in grouped(records, lambda own: (own["method"]["name"], own["setting"]["name"], conditions(own))):
        newest = newest_version(members)
        kept += _with_latest_files([record for record in members if version_of(record) == newest])
    return kept


def _with_latest_files(records: Sequence[Record]) -> list[Record]:
    """An edit of a file that a method reads, such as its word vectors, makes a new version under the same options."""

    def options(record: Record) -> str:
        return repr(sorted(record["method"]["options"].items()))

    in_order = sorted(records, key=lambda record: record["written"])
    latest = {options(record): record["method"]["prepared"] for record in in_order}
    return [record for record in records if record["method"]["prepared"] == latest[options(record)]]


def newest_version(records: Iterable[Record]) -> tuple[Any, ...]:
    """Of one method: the highest revision, and then the source that ran last."""
    return version_of(max(records, key=lambda record: (version_of(record)[:2], record["written"])))


def version_of(record: Record) -> tuple[int, int, str | None, Any]:
    method = record["method"]
    return record["training_revision"], method["revision"], method["source"], method["first_stage_version"]
