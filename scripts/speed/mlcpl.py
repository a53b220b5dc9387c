"""The losses and mAP of the `mlcpl` package against ours, where they compute the same thing.

Install it apart, since it pins old libraries: pip install --no-deps --target DIR mlcpl torchmetrics lightning-utilities
"""

import argparse
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plbench.method.objective import Objective, Setup
from plbench.method.registry import METHODS
from plbench.results.metrics import mean_average_precision

from .common import in_turns, report
from .metrics import coco_sized_scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="where mlcpl is installed")
    folder = parser.parse_args().folder
    sys.path.append(str(folder))
    # Its own __init__ imports its dataset readers, and with them the libraries that it pins.
    package = sys.modules["mlcpl"] = types.ModuleType("mlcpl")
    package.__path__ = [str(folder / "mlcpl")]
    losses, metrics = (importlib.import_module(f"mlcpl.{name}") for name in ("losses", "metrics"))

    scores, labels = coco_sized_scores()
    labels = labels * (np.random.default_rng(1).random(labels.shape) < 0.5)
    targets = torch.from_numpy(np.where(labels == 0, np.nan, labels == 1)).float()
    theirs = {
        "ai": losses.PartialBCEWithLogitLoss(reduction="sum"),
        "an": losses.PartialNegativeBCEWithLogitLoss(reduction="sum"),
        "asl": losses.PartialNegativeAsymmetricWithLogitLoss(clip=0.05, gamma_pos=0, gamma_neg=4, reduction="sum"),
    }
    for name, loss in theirs.items():
        compare_loss(name, loss, torch.from_numpy(scores[:128]), labels[:128], targets[:128])
    probabilities = torch.from_numpy(scores).sigmoid()
    compare(
        "mAP of 40,137 × 80, half known",
        lambda: 100 * float(metrics.partial_multilabel_average_precision(probabilities, targets)),
        lambda: mean_average_precision(scores, labels),
        repeats=5,
    )


def compare_loss(name: str, theirs: Callable[..., Tensor], logits: Tensor, labels: np.ndarray, targets: Tensor) -> None:
    method, indices = METHODS.get(name), torch.arange(len(logits))
    ours = Objective(method, method.resolve_options("coco", {}), Setup(labels))

    def value_after_backward(loss: Callable[[Tensor], Tensor]) -> float:
        value = loss(logits.clone().requires_grad_())
        value.backward()
        return value.item()

    compare(
        f"{name} on 128 × 80, forward and backward",
        lambda: value_after_backward(lambda leaf: theirs(leaf, targets)),
        lambda: value_after_backward(lambda leaf: ours(leaf, torch.from_numpy(labels), epoch=0, indices=indices)),
        repeats=501,
    )


def compare(title: str, theirs: Callable[[], Any], ours: Callable[[], Any], repeats: int) -> None:
    their_seconds, our_seconds = in_turns([theirs, ours], repeats)
    title = f"{title} (values {theirs():.4f} and {ours():.4f})"
    report(title, ("mlcpl", 1000 * their_seconds), ("plbench", 1000 * our_seconds), "ms")


if __name__ == "__main__":
    main()
