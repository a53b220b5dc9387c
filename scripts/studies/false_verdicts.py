"""How often equally good methods get a verdict, in simulated tables of `--tune`. It prints the manual's figures."""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
from tabulate import tabulate

from plbench.leaderboards.comparison import Comparison
from plbench.leaderboards.entries import Entry

LUCKS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "equal": lambda rng, shape: 0.3 * rng.normal(size=shape),
    # As on COCO, where a search moves most methods by 0.1 mAP and a few by 1.0.
    "unequal": lambda rng, shape: np.where(np.arange(shape[0]) % 4 == 1, 1.0, 0.1)[:, None] * rng.normal(size=shape),
    "skewed": lambda rng, shape: -0.5 * rng.exponential(size=shape),
    "two-valued": lambda rng, shape: -1.0 * (rng.random(shape) < 0.5),
}
"""What each search adds to each method's score: [methods, searches]."""
_METHODS = (2, 3, 9, 25)
_DESIGNS = ((3, 3), (5, 5), (10, 1), (10, 3), (10, 5), (10, 10))
"""Seeds and searches."""


def simulated(rng: np.random.Generator, truth: np.ndarray, luck: str, seeds: int, searches: int) -> dict[str, Entry]:
    """Methods named "0", "1" and so on, whose expected scores are `truth`. Seeds are dealt as `--tune` deals them."""
    deal = {seed: seed % searches for seed in range(seeds)}
    by_search = LUCKS[luck](rng, (len(truth), searches))[:, list(deal.values())]
    mask = 3 * rng.normal(size=seeds)  # it moves all methods alike
    scores = truth[:, None] + mask + by_search + 0.2 * rng.normal(size=by_search.shape)
    return {str(method): Entry(dict(enumerate(row)), searches=[deal]) for method, row in enumerate(scores.tolist())}


def false_verdicts(methods: int, luck: str, seeds: int, searches: int, tables: int) -> tuple[float, float, float]:
    """The shares of tables with any verdict against a baseline and against the best, and the first's median margin."""
    rng, false, margins = np.random.default_rng([methods, seeds, searches]), np.zeros(2), []
    for _ in range(tables):
        entries = simulated(rng, np.zeros(methods), luck, seeds, searches)
        comparisons = Comparison(entries, baseline="0"), Comparison(entries)
        false += [any(gap.distinct for gap in comparison.differences.values()) for comparison in comparisons]
        margins += [comparisons[0].differences[label].margin for label in comparisons[0].rivals]
    return false[0] / tables, false[1] / tables, float(np.median(margins))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=4000, help="for each design, kind of luck and number of methods")
    tables, rows = parser.parse_args(arguments).tables, []
    for seeds, searches in _DESIGNS:
        found = {
            luck: {size: false_verdicts(size, luck, seeds, searches, tables) for size in _METHODS} for luck in LUCKS
        }
        worst = (100 * np.max(list(by_size.values()), axis=0) for by_size in found.values())
        rates = [f"{against_baseline:.1f} / {against_best:.1f}" for against_baseline, against_best, _ in worst]
        rows.append([seeds, searches, *rates, f"±{found['unequal'][9][2]:.2f}"])
    print(tabulate(rows, ["seeds", "searches", *LUCKS, "median interval"], "pipe"))


if __name__ == "__main__":
    main()
