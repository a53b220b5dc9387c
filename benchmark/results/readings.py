"""Ways to read partly labelled test rows.

Known labels are seldom a random sample, and a table does not say whether its own are. Scores that ignore the blanks
favour a model that ignored them in training, and scores that take them as absent favour one that did that. Only a
random sample of fully labelled rows favours neither.

That sample is the first test rows in an order that hashes of the images set. So no label and no model has a say in it,
and the labels themselves show how far it has been filled in.
"""

from typing import NamedTuple

import numpy as np

from ..base.errors import InputError
from ..base.labels import Rows
from .schema import Result
from .score_files import read_scores

KNOWN, ABSENT = "known labels", "blanks as absent"
FEWEST_ROWS = 30
"""Of a sample. The bootstrap of fewer is not to be trusted."""
_UNFINISHED = 0.05
"""The share of a sample's rows that may still have blanks, so that one hard image does not void it."""


class Reading(NamedTuple):
    name: str
    sample: int = 0
    """The size of the random sample that is read, or 0 for all rows."""

    @property
    def title(self) -> str:
        return f"{self.sample:,} fully labelled rows" if self.sample else self.name


def labelled_sample(labels: np.ndarray, order: Rows) -> Rows:
    """The longest start of `order` that is fully labelled. Empty if that is too short to be of use, or is all rows."""
    has_blanks = (labels == 0).any(axis=1)[order]
    sizes = np.arange(1, len(order) + 1)
    size = sizes[has_blanks.cumsum() <= _UNFINISHED * sizes].max(initial=0)
    size = sizes[:size][~has_blanks[:size]].max(initial=0) if size < len(order) else 0
    return order[: size if size >= FEWEST_ROWS else 0]


def stored_sample(record: Result, labels: np.ndarray) -> Rows:
    try:
        return labelled_sample(labels, *read_scores(record, "test/order"))
    except InputError:  # an earlier release stored no order
        return np.arange(0)


def read_blanks(labels: np.ndarray, blanks: str) -> np.ndarray:
    return np.where(labels == 1, labels, np.int8(-1)) if blanks == ABSENT else labels
