"""Out-of-fold scores: each image is scored by a model that saw neither it, nor a copy of it, nor its group."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base.console import count, say
from ..base.errors import InputError
from ..base.hashing import generator_for
from ..base.labels import Rows, is_sparse
from ..data.dataset import Dataset
from ..data.images import Survey
from ..launch.launcher import Launch
from ..planning.cells import Cell
from ..planning.inputs import MaskedLabels, labelled_rows
from ..planning.plan import distinct_cells
from ..results.schema import Evaluation, Weights
from ..results.score_files import read_scores, scores_name

FOLDS = 5
FOLDER = "folds"
"""Within a grid's folder. The cells there are no part of its results."""


class Scores(NamedTuple):
    """Logits [N, C]."""

    train: np.ndarray
    test: np.ndarray


class FoldFailed(RuntimeError):
    pass


def assign_folds(dataset: Dataset, folds: int, seed: int) -> tuple[Rows, Rows]:
    """The fold of each training and each test image. No label has a say."""
    units = _units(dataset)
    sizes = np.bincount(units[: len(dataset.train)], minlength=units.max() + 1)
    if (available := int(np.count_nonzero(sizes))) < 2:
        raise InputError("The training images are all of one group, so none can be held out. Add other groups.")
    order = generator_for(seed, "folds").permutation(len(sizes))
    loads, fold_of = [0] * min(folds, available), np.empty(len(sizes), np.int64)
    # The largest go first, each to the emptiest fold. Those with test images only are dealt round.
    for turn, unit in enumerate(order[np.argsort(-sizes[order], kind="stable")].tolist()):
        fold_of[unit] = fold = loads.index(min(loads)) if sizes[unit] else turn % len(loads)
        loads[fold] += sizes[unit]
    return fold_of[units[: len(dataset.train)]], fold_of[units[len(dataset.train) :]]


def _units(dataset: Dataset) -> Rows:
    """For the training and then the test images, a number that is equal for those joined by groups and copies."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    splits = dataset.train, dataset.test
    contents = [content.tobytes() for split in splits for content in Survey(split.images, "images").digests]
    groups = [group for split in splits for group in ([""] * len(split) if split.groups is None else split.groups)]
    first: dict[object, int] = {}
    links = [(row, first.setdefault(key, row)) for keys in (contents, groups) for row, key in enumerate(keys) if key]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(groups), len(groups)))
    return connected_components(graph, directed=False)[1]


def out_of_fold(cell: Cell, chosen: Evaluation, launch: Launch, folds: int = FOLDS) -> Scores:
    """Train `cell` once for each fold, on the other folds of the training images. No test label is trained on.

    Each model's schedule ends at the `chosen` epoch, so that no held-out label picks anything.
    """
    dataset = cell.data.dataset
    refuse_sparse(dataset)
    in_train, in_test = assign_folds(dataset, folds, cell.seed)
    epochs = chosen.epoch + 1
    shortened = dataclasses.replace(cell, recipe=dataclasses.replace(cell.recipe, epochs=epochs, evaluate_every=epochs))
    cells = [
        # A cohort is told apart by its seed, and each fold has batches of its own.
        on_rows(shortened, np.flatnonzero(in_train != fold), np.flatnonzero(in_train == fold), cell.seed + fold)
        for fold in range(in_train.max() + 1)
    ]
    say(f"Training {cell.method.name} on {count(len(cells), 'fold')}, for {count(epochs, 'epoch')} each.")
    scores = Scores(*(np.empty(split.labels.shape, np.float32) for split in (dataset.train, dataset.test)))
    for fold, found in enumerate(final_scores(cells, [chosen.weights] * len(cells), launch)):
        scores.train[in_train == fold] = found.train
        scores.test[in_test == fold] = found.test[in_test == fold]
    return scores


def refuse_sparse(dataset: Dataset) -> None:
    if is_sparse(dataset.train.labels) or is_sparse(dataset.test.labels):
        raise InputError("These labels are stored sparsely, and their blanks are never scored. Use fewer classes.")


def on_rows(cell: Cell, training: Rows, scored: Rows, seed: int) -> Cell:
    """`cell` with its first stages, trained on some rows of the training images, and storing the scores of some."""
    visible = cell.mask.visible
    training = labelled_rows(visible, training) if cell.recipe.labelled_only else training
    if len(training) < 2:
        raise InputError("There are too few training images to hold any out. Add images.")
    notes = cell.mask.description.notes
    mask = MaskedLabels(cell.mask.setting, cell.data.dataset, visible, (training, scored), notes, is_fold=True)
    moved = None
    for stage in cell.stages:
        moved = dataclasses.replace(stage, mask=mask, seed=seed, first_stage=moved, tuning=None)
    assert moved is not None
    return moved


def final_scores(cells: Sequence[Cell], weights: Sequence[Weights], launch: Launch) -> list[Scores]:
    """Run cells from `on_rows`, unless they have run. Each gives the last logits of its scored rows and test images."""
    records = {record.id: record for record in launch.run(distinct_cells(cells))}
    found = []
    for cell, kind in zip(cells, weights, strict=True):
        record = records[cell.id]
        if record.status != "done":
            raise FoldFailed(f"{cell.title} {record.status}: {record.reason}")
        last = Evaluation(epoch=cell.recipe.epochs - 1, weights=kind, test={})
        found.append(Scores(*read_scores(record, scores_name("validation", last), scores_name("test", last))))
    return found
