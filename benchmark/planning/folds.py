"""Folds of the training images, which part neither a group nor the copies of an image."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..base.errors import InputError
from ..base.hashing import generator_for
from ..base.labels import Rows
from ..data.dataset import Dataset
from ..data.images import Survey, joined_by
from .cells import Cell
from .inputs import MaskedLabels, hold_out, labelled_rows

FOLDS = 5


def assign_folds(dataset: Dataset, folds: int, seed: int) -> tuple[Rows, Rows]:
    """The fold of each training and each test image. No label has a say."""
    units = split_units(dataset)
    sizes = np.bincount(units[: len(dataset.train)], minlength=units.max() + 1)
    if np.count_nonzero(sizes) < 2:
        raise InputError("The training images are all of one group, so none can be held out. Add other groups.")
    fold_of = _deal(sizes, folds, seed)
    return fold_of[units[: len(dataset.train)]], fold_of[units[len(dataset.train) :]]


def validation_folds(dataset: Dataset, seed: int) -> Rows:
    """The fold of each training image. The first is what a run with this seed holds out, so the two can be compared."""
    units = split_units(dataset)[: len(dataset.train)]
    is_first = np.isin(units, units[hold_out(dataset, 1 / FOLDS, seed)[1]])
    if is_first.all():
        return assign_folds(dataset, FOLDS, seed)[0]
    sizes = np.bincount(units[~is_first], minlength=units.max() + 1)
    return np.where(is_first, 0, 1 + _deal(sizes, FOLDS - 1, seed)[units])


def _deal(sizes: np.ndarray, folds: int, seed: int) -> Rows:
    """The largest units go first, each to the emptiest fold. Those with no training image are dealt round."""
    order = generator_for(seed, "folds").permutation(len(sizes))
    loads, fold_of = [0] * min(folds, int(np.count_nonzero(sizes))), np.empty(len(sizes), np.int64)
    for turn, unit in enumerate(order[np.argsort(-sizes[order], kind="stable")].tolist()):
        fold_of[unit] = fold = loads.index(min(loads)) if sizes[unit] else turn % len(loads)
        loads[fold] += sizes[unit]
    return fold_of


def split_units(dataset: Dataset) -> Rows:
    """For the training and then the test images, a number that is equal for those joined by groups and copies."""
    splits = dataset.train, dataset.test
    contents = [content for split in splits for content in Survey(split.images, "images").contents]
    groups = [group for split in splits for group in ([""] * len(split) if split.groups is None else split.groups)]
    return joined_by(contents, groups)


def fold_masks(cell: Cell, fold_of: Rows) -> list[MaskedLabels]:
    """For each fold, the cell's labels with that fold as the validation images."""
    setting, visible, notes, masks = cell.mask.setting, cell.mask.visible, cell.mask.description.notes, []
    for fold in np.unique(fold_of):
        training, scored = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        training = labelled_rows(visible, training) if cell.recipe.labelled_only else training
        if len(training) < 2:
            raise InputError("There are too few training images to hold any out. Add images.")
        rows = training, scored
        masks.append(
            MaskedLabels(setting, cell.data.dataset, visible, rows, notes, is_fold=True, stated=cell.mask.stated)
        )
    return masks


def on_masks(cell: Cell, masks: Sequence[MaskedLabels]) -> list[Cell]:
    """`cell` with its first stages, once for each fold."""
    stages = on_masks(cell.first_stage, masks) if cell.first_stage else [None] * len(masks)
    # A cohort is told apart by its seed, and each fold has batches of its own.
    return [
        dataclasses.replace(cell, mask=mask, seed=cell.seed + fold, first_stage=stages[fold], tuning=None)
        for fold, mask in enumerate(masks)
    ]
