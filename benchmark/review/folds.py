"""Out-of-fold scores: each image is scored by a model that saw neither it, nor a copy of it, nor its group."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..base.console import count, say
from ..base.errors import InputError
from ..base.labels import is_sparse
from ..data.dataset import Dataset
from ..launch.launcher import Launch
from ..planning.cells import Cell
from ..planning.folds import FOLDS, assign_folds, fold_masks, on_masks
from ..results.schema import Evaluation
from ..results.score_files import read_scores, scores_name

FOLDER = "folds"
"""Within a grid's folder. The cells there are no part of its results."""


class Scores(NamedTuple):
    """Logits [N, C]."""

    train: np.ndarray
    test: np.ndarray


class FoldFailed(RuntimeError):
    pass


def out_of_fold(cell: Cell, chosen: Evaluation, launch: Launch, folds: int = FOLDS) -> Scores:
    """Train `cell` once for each fold, on the other folds of the training images. No test label is trained on.

    Each model's schedule ends at the `chosen` epoch, so that no held-out label picks anything.
    """
    dataset = cell.data.dataset
    refuse_sparse(dataset)
    in_train, in_test = assign_folds(dataset, folds, cell.seed)
    epochs = chosen.epoch + 1
    shortened = dataclasses.replace(cell, recipe=dataclasses.replace(cell.recipe, epochs=epochs, evaluate_every=epochs))
    cells = on_masks(shortened, fold_masks(cell, in_train))
    length = f", for {count(epochs, 'epoch')} each" if cell.method.trains else ""
    say(f"Training {cell.method.name} on {count(len(cells), 'fold')}{length}.")
    scores = Scores(*(np.empty(split.labels.shape, np.float32) for split in (dataset.train, dataset.test)))
    results = launch.train(cells)
    last = Evaluation(epoch=chosen.epoch, weights=chosen.weights, test={})
    for fold, result in enumerate(results[cell.id] for cell in cells):
        if result.status != "done":
            raise FoldFailed(f"{cells[fold].title} {result.status}: {result.reason}")
        held_out, tested = read_scores(result, scores_name("validation", last), scores_name("test", last))
        scores.train[in_train == fold], scores.test[in_test == fold] = held_out, tested[in_test == fold]
    return scores


def refuse_sparse(dataset: Dataset) -> None:
    if is_sparse(dataset.train.labels) or is_sparse(dataset.test.labels):
        raise InputError("These labels are stored sparsely, and their blanks are never scored. Use fewer classes.")
