"""The seeded draws that papers share: the masks and validation split of Cole et al., and the masks of HCP-MLR-PL.

Each program draws from NumPy's legacy generator, whose stream is frozen, and meets the images in an order of its own.
"""

import re

import numpy as np

from ..base.errors import InputError
from ..base.labels import Rows, known_entries
from .dataset import Split

_COLE_SEED, _HCP_SEED = 1200, 0
_COCO_FILE = re.compile(r"COCO_train2014_0*(\d+)\.jpg$")
_DRAWS_AT_ONCE = 2**22


def cole_order(train: Split) -> Rows:
    """The rows as Cole et al. list them: COCO by its ids sorted as text, and other datasets as they come."""
    if isinstance(train.images, np.ndarray) or not all(map(_COCO_FILE.search, train.images)):
        return np.arange(len(train))
    return np.argsort([_COCO_FILE.findall(image)[0] for image in train.images], kind="stable")


def cole_positives(train: Split) -> np.ndarray:
    """For each known entry, whether it is the one positive that its image keeps."""
    rows, _, values = known_entries(train.labels)
    edges, rng = rows.searchsorted(np.arange(len(train) + 1)), np.random.RandomState(_COLE_SEED)
    keep = np.zeros(len(rows), bool)
    for row in cole_order(train).tolist():
        entries = np.arange(edges[row], edges[row + 1])
        keep[rng.permutation(entries[values[entries] == 1])[:1]] = True
        # Their program shuffles the negatives too, and keeps none.
        rng.permutation(np.count_nonzero(values[entries] == -1))
    return keep


def cole_validation_order(train: Split) -> Rows:
    """The rows, starting with those that Cole et al. hold out."""
    if train.groups is not None:
        raise InputError("Cole et al.'s validation split would break up groups. Add --set validation_split=seeded.")
    return cole_order(train)[np.random.RandomState(_COLE_SEED).permutation(len(train))[::-1]]


def hcp_draws(train: Split) -> np.ndarray:
    """For each known entry, the number in [0, 1) that decides whether it stays known.

    HCP-MLR-PL draws one for every class of every listed image, also of those that our readers drop.
    """
    rows, columns, _ = known_entries(train.labels)
    places = (rows if train.listed_at is None else train.listed_at[rows]).astype(np.int64)
    places = places * train.labels.shape[1] + columns
    order, draws, rng = np.argsort(places), np.empty(len(places)), np.random.RandomState(_HCP_SEED)
    ordered = places[order]
    for start in range(0, int(places.max(initial=-1)) + 1, _DRAWS_AT_ONCE):
        within = slice(*ordered.searchsorted([start, start + _DRAWS_AT_ONCE]))
        draws[order[within]] = rng.random_sample(_DRAWS_AT_ONCE)[ordered[within] - start]
    return draws
