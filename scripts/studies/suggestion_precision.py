"""How often `plbench suggest` is right, on a table made by blanking and flipping a fully labelled dataset's labels."""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

from plbench.base.hashing import generator_for
from plbench.data.dataset import Dataset
from plbench.data.loading import find_readers
from plbench.deploy.calibration import Calibrator
from plbench.grid import run_grid
from plbench.launch.launcher import Launch
from plbench.planning.rebuilding import cell_of
from plbench.results.best_model import choose
from plbench.results.metrics import mean_average_precision
from plbench.results.reading import read_results
from plbench.review.suggestions import FOLDER, calibrated, out_of_fold, rank

_KINDS = {0: "blank, looks present", -1: "absent, looks present", 1: "present, looks absent"}


def damage(truth: np.ndarray, blank: float, flipped: float, seed: int) -> np.ndarray:
    """Blank a share of the cells. Then mark a share of the known positives absent, and as many negatives present."""
    rng = generator_for(seed, "damage")
    labels = truth * (rng.random(truth.shape) >= blank)
    positives, negatives = np.flatnonzero(labels == 1), np.flatnonzero(labels == -1)
    for places in (positives, negatives):
        labels.flat[rng.choice(places, round(flipped * len(positives)), replace=False)] *= -1
    return labels


def write_table(path: Path, dataset: Dataset, labels: np.ndarray) -> None:
    images = [*dataset.train.images, *dataset.test.images]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "split", *dataset.classes])
        for row, (image, image_labels) in enumerate(zip(images, labels.tolist(), strict=True)):
            split = "train" if row < len(dataset.train) else "test"
            writer.writerow([image, split, *({1: "1", -1: "0", 0: ""}[label] for label in image_labels)])


def precisions(scores: np.ndarray, labels: np.ndarray, truth: np.ndarray, top: int) -> list[list[object]]:
    """For each kind of suggestion: how many were made, the per cent that are right, and that of two blind guesses."""
    rows: list[list[object]] = []
    for current, suggested, *places in rank(scores, labels, top):
        right, candidates = truth == suggested, labels == current
        by_class = (right & candidates).sum(axis=0) / np.maximum(candidates.sum(axis=0), 1)
        shares = [right[tuple(places)], right[candidates], by_class[places[1]]]
        rows.append([_KINDS[current], len(places[0]), *(100 * hits.mean() if hits.size else None for hits in shares)])
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="a fully labelled one with image files, such as coco2014")
    parser.add_argument("--data-root", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for labels.csv and runs/")
    parser.add_argument("--blank", type=float, default=0.7, help="the share of cells to blank")
    parser.add_argument("--flipped", type=float, default=0.0, help="the share of known positives to flip")
    parser.add_argument("--table-seed", type=int, default=0, metavar="SEED", help="draws the blanks and the flips")
    parser.add_argument("--top", type=int, default=100)
    for name in ("methods", "seeds", "trials", "devices"):
        parser.add_argument(f"--{name}", help="as in `plbench run`")
    options = parser.parse_args(arguments)

    (reader,) = find_readers([options.dataset])
    source = reader.read(options.data_root, {})
    whole = np.concatenate([source.train.labels, source.test.labels])
    table, runs = options.out / "labels.csv", options.out / "runs"
    options.out.mkdir(parents=True, exist_ok=True)
    write_table(table, source, damage(whole, options.blank, options.flipped, options.table_seed))
    tuning = {"seeds": options.seeds, "trials": options.trials, "devices": options.devices}
    run_grid(options.methods, datasets=table, out=runs, **tuning)

    choice = choose(read_results([runs]))
    cell = cell_of(choice.record)
    scores = out_of_fold(cell, choice.evaluation, Launch.local(runs / FOLDER, options.devices))
    scores = calibrated(
        scores, np.asarray(cell.mask.visible), np.asarray(cell.data.dataset.test.labels), Calibrator.of(cell)
    )
    row_of = {image: row for row, image in enumerate([*source.train.images, *source.test.images])}
    train, test = splits = cell.data.dataset.train, cell.data.dataset.test
    train_truth, test_truth = (whole[[row_of[image] for image in split.images]] for split in splits)
    header = ["suggestion", "listed", "right (%)", "chance (%)", "chance in the same classes (%)"]
    print(choice, end="\n\n")
    print(tabulate(precisions(scores.train, np.asarray(train.labels), train_truth, options.top), header, "pipe", ".1f"))

    # What reviewing test rows does to the score of the very model that picked them.
    reviewed = np.array(test.labels)
    _, _, rows, columns = rank(scores.test, reviewed, 5 * options.top)[0]
    reviewed[rows, columns] = np.maximum(test_truth[rows, columns], 0)
    before, after, true = (
        mean_average_precision(scores.test, labels) for labels in (test.labels, reviewed, test_truth)
    )
    print(
        f"\nTest mAP on the known labels: {before:.1f}; with the true positives among {len(rows)} suggested blanks "
        f"filled in: {after:.1f}; on all true labels: {true:.1f}."
    )


if __name__ == "__main__":
    main()
