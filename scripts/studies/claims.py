"""Claims, each as a difference in mAP that measured records can bear out or not. They were fixed before the studies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plbench.leaderboards.comparison import Comparison
from plbench.leaderboards.entries import Entry
from plbench.leaderboards.statistics.intervals import CONFIDENCE, EQUIVALENT
from plbench.leaderboards.tables.model import Row, Table

from .study import BDL, PARTIAL, SINGLE_POSITIVE, Score, Study

NOT_RUN = "not run"
_VERDICTS = {"better": "holds", "worse": "does not hold", "equivalent": "no difference", "undecided": "undecided"}


class Claim(NamedTuple):
    text: str
    higher: Score
    lower: Score

    def verdict(self, study: Study, interval: str) -> str:
        """`interval` is "seeds" or "both"."""
        sides = {"higher": study.entry(self.higher) or Entry(), "lower": study.entry(self.lower) or Entry()}
        gap = Comparison(sides, interval, baseline="lower").differences.get("higher")
        return f"{_VERDICTS[gap.verdict]}: {gap.mean:+z.2f} ({gap.interval(2)})" if gap else NOT_RUN


def _beats(better: str, rivals: Sequence[str], *settings: str) -> list[Claim]:
    return [
        Claim(f"{better} beats {rival} under {setting}", Score(better, setting), Score(rival, setting))
        for setting in settings
        for rival in rivals
    ]


CLAIMS = {
    "Shen et al. (2024)": [
        *(Claim(f"bdl beats {PARTIAL} for {name}", Score(name), Score(name, PARTIAL)) for name in ("apl", "an")),
        *_beats("hpl", ["pasl"], BDL, PARTIAL),
        *_beats("apl", ["hpl"], BDL, PARTIAL),
        *_beats("apl", ["ai", "an", "asl", "splc", "ll-ct", "selective", "pasl"], BDL),
    ],
    "Shen et al. (2024), Table 2": _beats("dualcoop+apl", ["dualcoop"], BDL),
    "The papers on single positives": [
        *(claim for name in ("hill", "splc", "ll-ct") for claim in _beats(name, ["an"], SINGLE_POSITIVE)),
        *_beats("gr-loss", ["an", "hill", "splc"], SINGLE_POSITIVE),
    ],
    "Our own claims": [
        *_beats("gr-loss", ["an", "apl"], BDL),
        *_beats("ridge", ["an", "apl", "gr-loss"], BDL),
        *_beats("annotation-likelihood", ["an", "gr-loss"], BDL, SINGLE_POSITIVE),
        *_beats("ridge-likelihood", ["ridge", "gr-loss"], BDL, SINGLE_POSITIVE, PARTIAL),
        *_beats("text-prior", ["gr-loss"], BDL, SINGLE_POSITIVE, PARTIAL),
        *_beats("text-prior", ["clip-zero-shot"], PARTIAL),
    ],
}
"""By who makes them."""
_OVER = {"seeds": "seeds and searches", "both": "seeds, searches and test images"}


def verdict_tables(studies: Mapping[str, Study]) -> list[Table]:
    """Two for each source, with a row for each claim, and a column for each study that tests any of them."""
    tables = []
    for interval, over in _OVER.items():
        for source, claims in CLAIMS.items():
            verdicts = {name: [claim.verdict(study, interval) for claim in claims] for name, study in studies.items()}
            verdicts = {name: column for name, column in verdicts.items() if set(column) != {NOT_RUN}}
            rows = [
                Row(claim.text, "raw", [Entry(text=column[place]) for column in verdicts.values()])
                for place, claim in enumerate(claims)
            ]
            caption = _caption({name: studies[name] for name in verdicts})
            tables.append(Table(f"{source}, over {over}", list(verdicts), rows, caption, corner="Claim"))
    return tables


def _caption(studies: Mapping[str, Study]) -> list[str]:
    untuned = [name for name, study in studies.items() if not any(record.tuning for record in study.records)]
    return [
        f"The claimed gain in test mAP at the last epoch, with a {CONFIDENCE:.0%} paired interval.",
        f"There is no difference if it includes 0 and lies within ±{EQUIVALENT}.",
        "The intervals are not corrected for the number of claims.",
        *(f"Those of {name} leave out tuning, since it had none." for name in untuned),
    ]
