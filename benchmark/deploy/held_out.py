"""Logits of training images from models that did not train on them, which is what calibration needs."""

import math
from typing import NamedTuple

import numpy as np

from ..base.console import count, say
from ..base.hashing import generator_for
from ..base.labels import Rows
from ..planning.cells import Cell
from ..planning.folds import FOLDS, assign_folds, fold_masks, on_masks
from ..results.schema import Evaluation
from .trained import Trained, trained_to

ENOUGH_ROWS = 5000
"""More would not narrow the ranges, which are then mostly those of the assumptions."""
_ROWS_FOR_SCALE = 500
_MOST_ENTRIES = 4_000_000


class HeldOut(NamedTuple):
    rows: Rows
    logits: np.ndarray
    """[rows, C], on the scale of the exported model."""
    source: str


def held_out(cell: Cell, evaluation: Evaluation, trained: Trained) -> HeldOut:
    """Folds are cheap on cached features. Otherwise each is a whole training, so one is used, or none if possible."""
    most_rows = math.ceil(_MOST_ENTRIES / len(cell.data.dataset.classes))
    wanted = min(ENOUGH_ROWS, most_rows) if trained.stream.spec.recipe.cache_features else 1
    rng = generator_for(cell.seed, "calibration")

    def at_most(size: int, rows: Rows) -> Rows:
        return np.sort(rng.permutation(rows)[:size])

    if len(cell.mask.validation_rows) >= wanted:
        rows = at_most(most_rows, cell.mask.validation_rows)
        return HeldOut(rows, trained.logits_of("validation", rows), count(len(rows), "validation image"))
    if cell.need.scored_only:  # it has learnt from no image
        rows = at_most(min(ENOUGH_ROWS, most_rows), cell.mask.training_rows)
        return HeldOut(rows, trained.logits_of("train", rows), count(len(rows), "training image"))
    masks = fold_masks(cell, assign_folds(cell.data.dataset, FOLDS, cell.seed)[0])
    folds = on_masks(cell, masks)[: math.ceil(wanted / len(masks[0].validation_rows))]
    say(f"Calibrating: training again for {count(len(folds), 'fold')}, to score images that a model has not seen.")
    seen, pieces = at_most(_ROWS_FOR_SCALE, cell.mask.training_rows), []
    exported = trained.logits_of("train", seen)
    for fold in folds:
        model = trained_to(fold, evaluation, trained.conditions)
        rows = at_most(math.ceil(most_rows / len(folds)), fold.mask.validation_rows)
        logits, in_both = model.logits_of("validation", rows), np.isin(seen, fold.mask.training_rows)
        if in_both.sum() > 1:
            logits = _rescaled(logits, model.logits_of("train", seen[in_both]), exported[in_both])
        pieces.append((rows, logits))
    rows, logits = map(np.concatenate, zip(*pieces, strict=True))
    return HeldOut(rows, logits, f"{count(len(rows), 'training image')} held out in {count(len(folds), 'fold')}")


def _rescaled(logits: np.ndarray, of_fold: np.ndarray, of_export: np.ndarray) -> np.ndarray:
    """A model that has seen more images is bolder. The images that both models trained on show by how much."""
    ratios = (of_export.std(axis=0) + 1e-4) / (of_fold.std(axis=0) + 1e-4)
    # A fold may hold all of a rare class's positives. Its model's logits are then flat, and stretching adds noise.
    return (logits - of_fold.mean(axis=0)) * ratios.clip(0.5, 2) + of_export.mean(axis=0)
