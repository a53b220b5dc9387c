"""The search for a better method: candidates are compared on validation, and the best is confirmed on fresh seeds."""

from plbench.leaderboards.entries import Entry, average
from plbench.leaderboards.tables.model import ReportOptions, Row, Table
from plbench.leaderboards.tables.pivot import score

from .claims import Claim, beats
from .study import Study, where

PROPORTIONS = (None, 0.1)


def _on_validation(study: Study) -> dict[str, list[Entry]]:
    """For each method, its mAP on all validation labels under each of `PROPORTIONS`, and their mean."""
    view, scores = ReportOptions(), dict[str, list[Entry]]()
    for condition in filter(None, map(study.condition, PROPORTIONS)):
        for method in condition.trials:
            entry = score([condition], method, view.of(metric="clean_mAP"), lambda pick: pick.evaluation.validation)
            scores.setdefault(method, []).append(entry)
    scores = {method: [*entries, average(entries)] for method, entries in scores.items()}
    return dict(sorted(scores.items(), key=lambda item: -item[1][-1].mean))


def best_candidate(study: Study) -> str:
    """The candidates are the methods that came from a plugin."""
    candidates = {record.method.name for record in study.records if record.method.source}
    return next(method for method in _on_validation(study) if method in candidates)


def validation_table(study: Study) -> Table:
    rows = [Row(method, "raw", entries) for method, entries in _on_validation(study).items()]
    caption = [
        "mAP on all the labels of a held-out fifth of the COCO training images, with a frozen ResNet-18.",
        "Each method has the hyperparameters that its search chose.",
        f"Mean ± s.d. over {len({record.seed for record in study.records})} seeds, each with its own held-out images.",
    ]
    return Table("All methods on validation", [*map(where, PROPORTIONS), "mean"], rows, caption)


def confirmation_claims(winner: str, confirmation: Study) -> list[Claim]:
    """That the winner beats each other method that ran with it."""
    return [
        beats(f"{winner} beats {rival}", winner, rival, proportion)
        for proportion in PROPORTIONS
        if (condition := confirmation.condition(proportion))
        for rival in sorted(condition.trials)
        if rival != winner
    ]
