"""How often one method, tuned again and again on real data, gets a verdict against itself."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

import plbench
from plbench.leaderboards.comparison import Comparison
from plbench.leaderboards.entries import Entry

_SEEDS, _METHODS = range(10), (2, 9, 25)


def tuned_scores(dataset: Path, out: Path) -> np.ndarray:
    """[tune seeds, seeds]. Each score comes from a search of its own."""
    grid = {"datasets": dataset, "proportions": [0.3], "seeds": _SEEDS, "tune": 8, "devices": "cpu"}
    runs = (
        plbench.run_grid("asl", "partial", tune_seed=number, out=out / f"{dataset.stem}-{number}", **grid)
        for number in range(max(_METHODS))
    )
    return np.array([results.sort_values("seed")["mAP"] for results in runs])


def false_verdicts(scores: np.ndarray, methods: int, tables: int) -> np.ndarray:
    """The shares of tables with any verdict, against a baseline and against the best.

    A seed's searches are independent draws, so dealing them among the rows anew gives another table.
    """
    rng, false, deal = np.random.default_rng(methods), np.zeros(2), {seed: seed for seed in _SEEDS}
    for _ in range(tables):
        rows = rng.permuted(scores, axis=0)[:methods].tolist()
        entries = {str(method): Entry(dict(enumerate(row)), searches=[deal]) for method, row in enumerate(rows)}
        comparisons = Comparison(entries, baseline="0"), Comparison(entries)
        false += [any(gap.distinct for gap in comparison.differences.values()) for comparison in comparisons]
    return false / tables


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+", help="files of feature vectors")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tables", type=int, default=2000)
    options, rows = parser.parse_args(arguments), []
    for dataset in options.datasets:
        scores = tuned_scores(dataset, options.out)
        rates = ("{:.1f} / {:.1f}".format(*100 * false_verdicts(scores, size, options.tables)) for size in _METHODS)
        rows.append([dataset.stem, f"{scores.std(axis=0, ddof=1).mean():.2f}", *rates])
    print(tabulate(rows, ["dataset", "s.d. over searches", *(f"{size} methods" for size in _METHODS)], "pipe"))


if __name__ == "__main__":
    main()
