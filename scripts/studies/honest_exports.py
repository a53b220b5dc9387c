"""What export says of a model trained on a partly labelled table, against the truth on new rows."""

import argparse
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from plbench.base.console import silenced
from plbench.base.errors import InputError
from plbench.data.loading import find_readers
from plbench.deploy.expectation import THRESHOLDS
from plbench.deploy.exporting import calibrate
from plbench.deploy.thresholds import Goal, choose_threshold
from plbench.deploy.trained import trained_network
from plbench.grid import run_grid
from plbench.planning.rebuilding import cell_of
from plbench.results.best_model import choose_in
from scripts.studies.label_kinds import KINDS, collected, generated, hide

_ROWS = {"generated": (800, 4000), "voc2012": (320, 436), "coco2014": (1600, 2000)}
"""How many train, and how many stand for new images."""
_FIRST_SEED = 20
"""The earlier ones set the allowances in the ranges."""


def write_table(
    folder: Path, source: str, kind: str, seed: int, data_root: Path | None, training: int = 0, codes: bool = False
) -> Path:
    """Its test rows are fully labelled. They are the truth, and export reads none of their labels."""
    rng, blocks = np.random.default_rng([seed, KINDS.index(kind)]), None
    training, new = training or _ROWS[source][0], _ROWS[source][1]
    if source == "generated":
        inputs, truth = generated(rng, training + new)
    else:
        dataset = find_readers([source], None)[0].read(data_root, {})
        splits = dataset.train, dataset.test
        inputs = np.concatenate([list(map(str, split.images)) for split in splits])
        truth = np.where(np.concatenate([split.labels for split in splits]) == 1, 1, -1).astype(np.int8)
        blocks = [np.flatnonzero(np.isin(dataset.classes, block)) for block in (dataset.blocks or {}).values()]
    if kind == "joined":
        blocks = np.array_split(rng.permutation(truth.shape[1]), 3)
    rows = rng.permutation(np.flatnonzero(collected(kind, truth)))[: training + new]
    labels = np.concatenate([hide(kind, truth[rows[:training]], rng, blocks), truth[rows[training:]]])
    values, split = np.where(labels, labels == 1, np.nan), np.where(np.arange(len(rows)) < training, "train", "test")
    folder.mkdir(parents=True, exist_ok=True)
    if source == "generated":
        np.savez(folder / "table.npz", features=inputs[rows], labels=values, split=split)
        return folder / "table.npz"
    names = [f"k{column:02}" if codes else name for column, name in enumerate(dataset.classes)]
    frame = pd.DataFrame(values, pd.Index(inputs[rows], name="image"), names).astype("Int8")
    frame.assign(split=split).to_csv(folder / "table.csv")
    return folder / "table.csv"


def measure(runs: Path) -> dict[str, Any]:
    """Errors in points and per cent, for the model that `plbench export` would write."""
    choice = choose_in([runs])
    cell = cell_of(choice.record)
    trained = trained_network(cell, choice, torch.device("cpu"))
    _, calibration, expectation = calibrate(cell, choice, trained, THRESHOLDS)
    scores, present = expit(calibration.log_odds(trained.evaluated("test"))), cell.data.dataset.test.labels == 1
    assert expectation
    default = choose_threshold(Goal(), expectation)
    tagged = scores >= default.probability
    truths = {"precision": 100 * present[tagged].mean(), "recall": 100 * tagged[present].mean()}
    found: dict[str, Any] = {"method": cell.method.name, "sum": 100 * (scores.sum() / present.sum() - 1)}
    found |= {"mAP": choice.evaluation.test["mAP"], "F1": 200 * present[tagged].sum() / (tagged.sum() + present.sum())}
    for name, truth in truths.items():
        low, high = default.ranges[name]
        found |= {name: default.expected[name] - truth, f"{name} covered": low <= truth <= high}
        found[f"{name} ±"] = (high - low) / 2
    try:
        strict = choose_threshold(Goal(precision=0.9), expectation)
        return found | {"at 90": 100 * present[scores >= strict.probability].mean()}
    except InputError:
        return found | {"at 90": math.nan}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=_ROWS)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--data-root", type=Path, metavar="DIR")
    parser.add_argument("--draws", type=int, default=4, metavar="N")
    parser.add_argument("--methods", help="default: the shortlist, at its default values")
    parser.add_argument("--backbone")
    parser.add_argument("--rows", type=int, default=0, metavar="N", help="how many train")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--codes", action="store_true", help="in place of the class names")
    options, rows = parser.parse_args(arguments), []
    for seed, kind in itertools.product(range(_FIRST_SEED, _FIRST_SEED + options.draws), options.kinds):
        folder = options.out / f"{kind}-{seed}"
        table = write_table(folder, options.source, kind, seed, options.data_root, options.rows, options.codes)
        runs = folder / "runs"
        with silenced():
            run_grid(options.methods, datasets=table, backbone=options.backbone, trials=1, devices="cpu", out=runs)
            rows.append({"kind": kind, **measure(runs)})
        pd.DataFrame(rows).to_csv(options.out / "draws.csv", index=False)
    draws = pd.DataFrame(rows).set_index("kind").drop(columns="method").astype(float).abs().groupby("kind", sort=False)
    summary = draws.mean().assign(**{"worst sum": draws["sum"].max(), "worst at 90": draws["at 90"].min()})
    print(summary.assign(promised=draws["at 90"].count()).to_markdown(floatfmt=".2f"))


if __name__ == "__main__":
    main()
