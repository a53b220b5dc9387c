"""Verdicts on partly labelled test rows, against those that the same models get on the rows' full labels."""

import argparse
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

from plbench.base.console import silenced
from plbench.grid import run_grid
from plbench.leaderboards.comparison import Comparison
from plbench.leaderboards.entries import Entry
from plbench.leaderboards.report import boards_of
from plbench.leaderboards.tables.model import ReportOptions
from plbench.leaderboards.tables.pivot import score
from plbench.results.metrics import mean_average_precision
from plbench.results.reading import read_results
from plbench.results.readings import FEWEST_ROWS
from plbench.results.schema import Result
from plbench.results.score_files import pack_labels, read_scores, stored_split, write_labels
from scripts.studies.label_kinds import KINDS, collected, generated, hide

METHODS = "ai,an,asl,hill,pasl,em,ridge,logistic"
_QUICK = {"validation": 0, "batch_size": 256, "epochs": 10, "lr": 1e-2, "evaluate_every": 10}
"""With no images held out, seeds differ little, so that even small differences get a verdict on full labels."""
_SAMPLE_STEP = 2


def train(folder: Path, features: np.ndarray, labels: np.ndarray, is_test: np.ndarray, methods: str) -> list[Result]:
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "table.npz", features=features, labels=labels, split=np.where(is_test, "test", "train"))
    with silenced():
        table, out = folder / "table.npz", folder / "runs"
        run_grid(methods, datasets=table, label_values="1,-1,0", seeds="0-4", overrides=_QUICK, devices="cpu", out=out)
    return read_results([out])


def entries_on(results: Sequence[Result], labels: np.ndarray, known_only: bool = False) -> dict[str, Entry]:
    """The scores that these models would have been given with other test labels, which training never sees."""
    file = write_labels(results[0].folder.parents[1], pack_labels("test/labels", labels))
    relabelled = [result.model_copy(update={"label_files": [file, *result.label_files]}) for result in results]
    for result in relabelled:
        last = next(item for item in reversed(result.evaluations) if item.weights == "raw")
        test = {"mAP": mean_average_precision(*stored_split(result, last, "test"))}
        result.evaluations = [last.model_copy(update={"test": test})]
    view = ReportOptions(known_only=known_only)
    (condition,) = boards_of(relabelled, view)[0].conditions
    return {label: score([condition], label, view) for label in condition.trials}


def pairs(entries: dict[str, Entry]) -> Iterator[tuple[tuple[str, str], Comparison]]:
    """Each pair alone, so that no correction for a family widens its interval."""
    for base, rival in itertools.combinations(sorted(entries), 2):
        yield (base, rival), Comparison({label: entries[label] for label in (base, rival)}, baseline=base)


def tally(results: Sequence[Result], labels: np.ndarray, truth: np.ndarray) -> Counter[str]:
    """Of the pairs of methods: how many get a verdict, and how many the opposite of that on full labels."""
    full = {pair: found.differences[pair[1]] for pair, found in pairs(entries_on(results, truth, known_only=True))}
    counts = Counter({"pairs": len(full), "on full labels": sum(gap.distinct for gap in full.values())})

    def judge(name: str, pair: tuple[str, str], comparison: Comparison) -> None:
        gap = comparison.differences[pair[1]]
        counts[name] += gap.distinct
        counts[f"{name}, opposite"] += gap.distinct and full[pair].distinct and gap.mean * full[pair].mean < 0

    for pair, comparison in pairs(entries_on(results, labels, known_only=True)):
        judge("known labels only", pair, comparison)
    asked: dict[int, list[tuple[str, str]]] = {}
    for pair, comparison in pairs(entries_on(results, labels)):
        judge("both readings", pair, comparison)
        if (rows := comparison.rows_needed(pair[1])) and rows <= len(labels) / 3:
            # Sizes are rounded, so that pairs share the bootstrap of a sample.
            size = FEWEST_ROWS * _SAMPLE_STEP ** round(math.log(rows / FEWEST_ROWS, _SAMPLE_STEP))
            asked.setdefault(size, []).append(pair)
    (order,) = read_scores(results[0], "test/order")
    for size, undecided in asked.items():
        is_sampled = np.isin(np.arange(len(labels)), order[:size])
        counts["asked for a small sample"] += len(undecided)
        for pair, comparison in pairs(entries_on(results, np.where(is_sampled[:, None], truth, labels))):
            judge("after it" if pair in undecided else "beside it", pair, comparison)
    return counts


def study(
    folder: Path,
    kind: str,
    data: tuple[np.ndarray, np.ndarray],
    rng: np.random.Generator,
    blocks: list[np.ndarray] | None = None,
    methods: str = METHODS,
    draws: int = 1,
) -> Counter[str]:
    """One table of this kind, whose test rows are blanked several times."""
    features, truth = (array[collected(kind, data[1])] for array in data)
    is_test = rng.random(len(truth)) < 0.2

    def blanked(rows: np.ndarray) -> np.ndarray:
        labels = hide(kind, truth[rows], rng, blocks)
        if kind == "positives-only":  # with no negative at all, a run is refused
            labels[::20] = truth[rows][::20]
        return labels

    labels = hide(kind, truth, rng, blocks)
    labels[is_test] = blanked(is_test)
    results = train(folder, features, labels, is_test, methods)
    return sum((tally(results, blanked(is_test), truth[is_test]) for _ in range(draws)), Counter())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = "generated, or a .npz file with `features`, full `labels` of 1 and -1, and each class's `block`"
    parser.add_argument("data", nargs="+", help=about)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--draws", type=int, default=2, metavar="N")
    options, rows = parser.parse_args(arguments), []
    for name, kind in itertools.product(options.data, KINDS):
        rng, blocks = np.random.default_rng(0), None
        if name == "generated":
            data = generated(rng, 2000)
        else:
            arrays = np.load(name)
            data = arrays["features"], arrays["labels"]
            blocks = [np.flatnonzero(arrays["block"] == block) for block in np.unique(arrays["block"])]
        counts = study(options.out / f"{Path(name).stem}-{kind}", kind, data, rng, blocks, draws=options.draws)
        rows.append({"data": Path(name).stem, "kind": kind, **counts})
    print(tabulate(rows, "keys", "pipe", missingval="0"))


if __name__ == "__main__":
    main()
