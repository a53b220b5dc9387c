"""The search for a method that beats the published ones: chosen on validation, then confirmed once on fresh seeds."""

import math
import statistics
from collections.abc import Mapping

from plbench.results.selection import WEIGHTS

from .claims import NOT_RUN, Claim
from .intervals import CONFIDENCE
from .model import Entry, Row, Table
from .studies import Score, Study, where

PROPORTIONS = (None, 0.1)


def best_on_validation(study: Study, proportion: float | None) -> Score:
    scores = [Score(row, proportion, weights) for row in study.rows(proportion) for weights in WEIGHTS]
    return max((score for score in scores if not math.isnan(study.validation(score))), key=study.validation)


def search_table(candidates: Study, published: Study) -> Table:
    """Test scores are left out, since they have no say."""

    def row(study: Study, label: str, section: str) -> Row:
        merits = [study.validation(Score(label, share, weights)) for share in PROPORTIONS for weights in WEIGHTS]
        entries = [Entry(text=NOT_RUN) if math.isnan(merit) else Entry({0: merit}) for merit in merits]
        return Row(label, "raw", entries, section)

    labels = sorted({label for share in PROPORTIONS for label in candidates.rows(share)})
    baselines = dict.fromkeys(str(best_on_validation(published, share).rows) for share in PROPORTIONS)
    rows = [row(candidates, label, "candidate") for label in labels]
    rows += [row(published, label, "best published") for label in baselines]
    columns = [_with_weights(where(share), weights) for share in PROPORTIONS for weights in WEIGHTS]
    caption = ["Partial validation scores of the chosen trials, as means over the seeds."]
    return Table("The search", columns, rows, caption, section_corner="Kind")


def confirmation_table(candidates: Study, published: Study, fresh: Mapping[str, Study]) -> Table:
    rows = []
    for share in PROPORTIONS:
        winner, baseline = (best_on_validation(study, share) for study in (candidates, published))
        names = [_with_weights(str(score.rows), score.weights) for score in (winner, baseline)]
        claim = Claim(f"{names[0]} beats {names[1]} {where(share)}", [winner], [baseline])
        rows.append(Row(claim.text, "raw", [Entry(text=_outcome(claim, study)) for study in fresh.values()]))
    caption = [
        "For each setting, the best candidate against the best published method, both picked in the search.",
        f"The gain in test mAP with a {CONFIDENCE:.0%} paired t interval over fresh seeds, and then the two means.",
    ]
    return Table("The confirmation", list(fresh), rows, caption, corner="Claim")


def _outcome(claim: Claim, study: Study) -> str:
    if (verdict := claim.verdict(study)) == NOT_RUN:
        return verdict
    means = (statistics.fmean(study.test(score).values()) for score in (*claim.higher, *claim.lower))
    return "{} ({:.2f} and {:.2f})".format(verdict, *means)


def _with_weights(text: str, weights: str) -> str:
    return text + " (EMA)" * (weights == "ema")
