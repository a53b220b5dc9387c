"""The papers' claims, each as a difference in mAP that measured records can bear out or not."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plbench.leaderboards.comparison import INTERVALS, Comparison
from plbench.leaderboards.entries import Entry, combine
from plbench.leaderboards.statistics.intervals import CONFIDENCE, EQUIVALENT, Difference
from plbench.leaderboards.tables.model import Row, Table

from .study import Score, Study, where

NOT_RUN = "not run"
Searches = Sequence[Study]
"""One study, once for each `--tune-seed`."""


class Claim(NamedTuple):
    """It holds if the scores in `higher` add up to more than those in `lower`."""

    text: str
    higher: Sequence[Score]
    lower: Sequence[Score]

    def difference(self, study: Study, interval: str) -> Difference | None:
        """`interval` is "seeds" or "both". None if the study lacks what it needs."""
        sides = {"higher": self.higher, "lower": self.lower}
        sums = {side: combine([study.entry(score) or Entry() for score in sides[side]], sum) for side in sides}
        return Comparison(sums, interval, baseline="lower").differences.get("higher")

    def verdict(self, searches: Searches, interval: str) -> str:
        """On the span of the searches' intervals, so that it stands only if each of them supports it."""
        gaps = [gap for study in searches if (gap := self.difference(study, interval))]
        if len(gaps) < len(searches):
            return NOT_RUN
        low, high = min(gap.low for gap in gaps), max(gap.high for gap in gaps)
        return f"{_judge(low, high)}: {statistics.fmean(gap.mean for gap in gaps):+z.2f} ({low:+z.2f} to {high:+z.2f})"


def _judge(low: float, high: float) -> str:
    if low >= -EQUIVALENT and high <= EQUIVALENT:
        return "no difference"
    if low > 0:
        return "holds"
    return "does not hold" if high < 0 else "undecided"


def beats(text: str, better: str, worse: str, proportion: float | None = None) -> Claim:
    return Claim(f"{text} {where(proportion)}", [Score(better, proportion)], [Score(worse, proportion)])


def _helps(name: str, method: str, without: str) -> list[Claim]:
    """The last claim is that the gain at 10 % exceeds that at 90 %, with the terms moved so that all are added."""
    higher, lower = [Score(method, 0.1), Score(without, 0.9)], [Score(method, 0.9), Score(without, 0.1)]
    return [
        *(beats(f"{name} helps", method, without, share) for share in (0.1, 0.9)),
        Claim(f"{name} helps more at 10% than at 90%", higher, lower),
    ]


CLAIMS = [
    *(
        Claim(f"bdl beats partial at 10%, for {name.upper()}", [Score(name)], [Score(name, 0.1)])
        for name in ("apl", "an")
    ),
    *(beats("HPL beats PASL", "hpl", "pasl", share) for share in (None, 0.1)),
    *(beats("APL beats HPL", "apl", "hpl", share) for share in (None, 0.1)),
    *(beats(f"APL beats {rival}", "apl", rival.lower()) for rival in ("AN", "PASL", "SPLC", "LL-Ct", "Selective")),
    Claim("EMA helps APL under bdl", [Score("apl", weights="ema")], [Score("apl")]),
    *_helps("Saliency pooling", "sr", without="bn-bce"),
    *_helps("Consistency", "sr-st", without="sr"),
]


def verdict_tables(title: str, claims: Sequence[Claim], studies: Mapping[str, Searches]) -> list[Table]:
    """A table over seeds, and one over seeds and images. Each has a row for each claim and a column for each study."""
    caption = [
        f"The claimed gain in test mAP at the last epoch, with a {CONFIDENCE:.0%} paired interval.",
        "The intervals are not corrected for the number of claims.",
        f"The verdict is no difference if the interval lies within ±{EQUIVALENT}.",
        "Otherwise a claim holds if the interval lies above 0, does not hold if it lies below, and is else undecided.",
    ]
    if twice := [name for name, searches in studies.items() if len(searches) > 1]:
        caption.append(f"The interval spans those of two tune seeds in {', '.join(twice)}.")
    tunings = [record.tuning for searches in studies.values() for record in searches[0].records if record.tuning]
    if any(tuning.searches == 1 for tuning in tunings):
        caption.append("After --searches 1, a verdict holds only for the hyperparameters that were chosen.")
    tables = []
    for interval in ("seeds", "both"):
        rows = [
            Row(claim.text, "raw", [Entry(text=claim.verdict(searches, interval)) for searches in studies.values()])
            for claim in claims
        ]
        tables.append(Table(f"{title}, over {INTERVALS[interval]}", list(studies), rows, [*caption], corner="Claim"))
    return tables


def tuning_luck_table(studies: Mapping[str, Searches]) -> Table:
    """How far a second tune seed moves the rows that both searches have."""
    rows = []
    for name, (first, *others) in studies.items():
        for second in others:
            scores = [
                Score(method, condition.first.setting.proportion)
                for condition in second.conditions
                if condition.first.setting.name in ("bdl", "partial")
                for method in condition.trials
            ]
            pairs = [(first.entry(score), second.entry(score)) for score in scores]
            moves = [abs(one.mean - other.mean) for one, other in pairs if one and other]
            figures = str(len(moves)), f"{statistics.median(moves):.2f}", f"{max(moves):.2f}"
            rows.append(Row(name, "raw", [Entry(text=figure) for figure in figures]))
    caption = ["The change in mean test mAP from tune seed 0 to 1, over pairs of a method and a condition."]
    return Table("The luck of tuning", ["Pairs", "Median change", "Largest change"], rows, caption, corner="Study")
