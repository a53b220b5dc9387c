"""The papers' claims, each as a difference in mAP that measured records can bear out or not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .intervals import CONFIDENCE, EQUIVALENT, over_seeds
from .model import Entry, Row, Table
from .studies import LARGE_LOSS, Score, Study, where

NOT_RUN = "not run"
_WORDS = {"better": "holds", "worse": "does not hold"}


@dataclass(frozen=True)
class Claim:
    """It holds if the scores in `higher` add up to more than those in `lower`."""

    text: str
    higher: Sequence[Score]
    lower: Sequence[Score]

    def verdict(self, study: Study) -> str:
        sides = [[study.test(score) for score in side] for side in (self.higher, self.lower)]
        seeds = set.intersection(*(set(values) for side in sides for values in side))
        higher, lower = ({seed: sum(values[seed] for values in side) for seed in sorted(seeds)} for side in sides)
        if (difference := over_seeds(higher, lower, comparisons=1)) is None:
            return NOT_RUN
        verdict = _WORDS.get(difference.verdict, difference.verdict)
        return f"{verdict}: {difference.mean:+z.2f} ± {difference.margin:.2f}"


def _beats(text: str, better: str, worse: str | tuple[str, ...], proportion: float | None = None) -> Claim:
    return Claim(f"{text} {where(proportion)}", [Score(better, proportion)], [Score(worse, proportion)])


def _helps(name: str, row: str, without: str) -> list[Claim]:
    few, many = ([Score(row, share), Score(without, 1 - share)] for share in (0.1, 0.9))
    return [
        *(_beats(f"{name} helps", row, without, share) for share in (0.1, 0.9)),
        Claim(f"{name} helps more at 10% than at 90%", few, many),
    ]


CLAIMS = [
    *(Claim(f"bdl beats partial at 10%, for {row.upper()}", [Score(row)], [Score(row, 0.1)]) for row in ("apl", "an")),
    *(_beats("HPL beats PASL", "hpl", "pasl", share) for share in (None, 0.1)),
    *(_beats("APL beats HPL", "apl", "hpl", share) for share in (None, 0.1)),
    _beats("APL beats SPLC", "apl", "splc"),
    _beats("APL beats LL", "apl", LARGE_LOSS),
    _beats("APL beats Selective", "apl", "selective"),
    Claim("EMA helps APL under bdl", [Score("apl", None, "ema")], [Score("apl")]),
    *_helps("Saliency pooling", "sr", without="bn-bce"),
    *_helps("Consistency", "sr-st", without="sr"),
]


def claims_table(studies: Mapping[str, Study]) -> Table:
    """A row for each claim and a column for each study."""
    rows = [Row(claim.text, "raw", [Entry(text=claim.verdict(own)) for own in studies.values()]) for claim in CLAIMS]
    caption = [
        f"The claimed gain in mAP, with a {CONFIDENCE:.0%} paired t interval over seeds, not corrected for the others.",
        "A claim holds if its interval lies above 0, and does not hold if it lies below.",
        f"Otherwise its two sides are equivalent, if the interval lies within ±{EQUIVALENT}, or it is undecided.",
        "Last epoch; trials, and LL's variant, are chosen for each seed on partial validation labels.",
        "Saliency pooling is SR against BN-BCE.",
        "Consistency is SR-ST against SR, and so includes the strong view's loss on the known labels.",
    ]
    return Table("The papers' claims", list(studies), rows, caption, corner="Claim")
