"""How alike the studies and Table 1 of Shen et al. (2024) rank the methods under `bdl`."""

import math
from collections.abc import Mapping

from plbench.leaderboards.entries import Entry
from plbench.leaderboards.papers import published_tables
from plbench.leaderboards.tables.model import Row, Table

from .study import Score, Study

_METHODS = {name: name.lower() for name in ("AI", "AN", "ASL", "SPLC", "PASL", "Selective", "APL")} | {"LL": "ll-ct"}
"""Ours, by the paper's name."""
_BACKBONES = {"TResNet-L": "tresnet_l.miil_in1k", "ResNet-101": "resnet101.tv_in1k"}
_CRITICAL_RHO = 0.74
"""For eight methods, two-sided at 95 %."""


def correlation_table(studies: Mapping[str, Study]) -> Table:
    """A study takes part if it has all the methods."""
    from scipy.stats import spearmanr

    paper, quoted, measured = published_tables()["bdl-table1"], {}, {}
    for dataset in ("coco2014", "voc2012"):
        for title, backbone in _BACKBONES.items():
            place = {"backbone": backbone, "dataset": dataset, "metric": "mAP"}
            figures = [paper.figure({**place, "row": row}) for row in _METHODS]
            quoted[f"paper: {dataset}, {title}"] = [float(figure or math.nan) for figure in figures]
    for name, study in studies.items():
        means = [entry.mean for method in _METHODS.values() if (entry := study.entry(Score(method)))]
        if len(means) == len(_METHODS):
            measured[name] = means
    rows = [
        Row(title, "raw", [Entry(text=f"{spearmanr(means, other).statistic:z.2f}") for other in measured.values()])
        for title, means in (quoted | measured).items()
    ]
    caption = [
        f"Spearman's ρ of mean mAP under bdl, over {', '.join(_METHODS)}.",
        "Our LL is LL-Ct, and the paper's figures are quoted.",
        f"With {len(_METHODS)} methods, a rank correlation below {_CRITICAL_RHO} could be chance.",
    ]
    return Table(f"Rank correlation with {paper.source}", list(measured), rows, caption, corner="Ranking")
