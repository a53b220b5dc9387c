"""mAP on scores of the size of COCO's test set, against scikit-learn and the mlcpl package.

mlcpl pins old libraries: pip install --no-deps --target DIR mlcpl torchmetrics lightning-utilities
"""

import argparse
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import average_precision_score

from plbench.results.metrics import mean_average_precision

from .common import in_turns, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlcpl", type=Path, metavar="DIR", help="where mlcpl is installed")
    folder = parser.parse_args().mlcpl
    rng = np.random.default_rng(0)
    frequencies = np.r_[0.54, np.geomspace(0.11, 0.003, 79)]  # about 2.9 positives an image, and one common class
    truth = rng.random((40_137, 80)) < frequencies
    labels = np.where(truth, 1, -1).astype(np.int8)
    scores = (rng.normal(size=labels.shape) + labels).astype(np.float32)
    compare("scikit-learn", lambda: average_precision_score(truth, scores), scores, labels)
    if folder:
        sys.path.append(str(folder))
        # Its own __init__ imports its dataset readers, and with them the libraries that it pins.
        sys.modules["mlcpl"] = types.ModuleType("mlcpl")
        sys.modules["mlcpl"].__path__ = [str(folder / "mlcpl")]
        metric = importlib.import_module("mlcpl.metrics").partial_multilabel_average_precision
        labels = labels * (rng.random(labels.shape) < 0.5)
        probabilities, targets = torch.tensor(scores).sigmoid(), torch.tensor(np.where(labels, truth, np.nan)).float()
        compare("mlcpl, half of the labels known", lambda: float(metric(probabilities, targets)), scores, labels)


def compare(name: str, reference: Callable[[], float], scores: np.ndarray, labels: np.ndarray) -> None:
    works = [reference, lambda: mean_average_precision(scores, labels) / 100]
    reference_time, time = in_turns(works, 7)
    report(f"mAP (they differ by {abs(works[0]() - works[1]()):.1e})", (name, reference_time), ("plbench", time))


if __name__ == "__main__":
    main()
