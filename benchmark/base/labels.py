"""Label matrices: a row an image, a column a class; 1 present, -1 absent, 0 unknown.

They are dense int8 arrays, or canonical int8 `scipy.sparse.csr_array`s that store exactly the known entries.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import numpy as np
import numpy.typing as npt

from .hashing import digest

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Labels: TypeAlias = Union[npt.NDArray[np.int8], "csr_array"]
"""A label matrix [N, C] of 1 (present), -1 (absent) and 0 (unknown): a dense int8 array, or a SciPy CSR array."""
Rows = npt.NDArray[np.int64]

MOST_DENSE_ENTRIES = 200_000_000
"""The largest label matrix, in images × classes, that is built as a dense array when there is a choice."""


class Entries(NamedTuple):
    """The known entries of a label matrix, as three arrays of one length."""

    rows: np.ndarray
    """Each entry's image."""
    columns: np.ndarray
    """Each entry's class."""
    values: np.ndarray
    """Each entry's label: 1 or -1."""


def is_sparse(labels: Any) -> bool:
    return hasattr(labels, "tocsr")


def as_sparse(labels: Any) -> "csr_array":
    """Any matrix as a CSR array with no duplicate or zero entries. One that is already so is not copied."""
    from scipy.sparse import csr_array

    matrix = csr_array(labels)
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


def dense_rows(labels: Labels, rows: np.ndarray | slice) -> np.ndarray:
    """The given rows of a dense or sparse label matrix, as a dense array."""
    chosen: Any = labels[rows]
    return chosen.toarray() if is_sparse(chosen) else chosen


def known_entries(labels: Labels) -> Entries:
    if isinstance(labels, np.ndarray):
        rows, columns = np.nonzero(labels)
        return Entries(rows, columns, labels[rows, columns])
    rows = np.repeat(np.arange(labels.shape[0], dtype=np.int32), np.diff(labels.indptr))
    return Entries(rows, labels.indices, labels.data)


def from_entries(entries: Entries, shape: tuple[int, ...], *, sparse: bool) -> Labels:
    """The label matrix with these entries, which may come in any order but must not repeat a position."""
    if sparse:
        from scipy.sparse import coo_array

        places = entries.rows.astype(np.int32, copy=False), entries.columns.astype(np.int32, copy=False)
        return as_sparse(coo_array((entries.values, places), shape=shape, dtype=np.int8))
    labels = np.zeros(shape, np.int8)
    labels[entries.rows, entries.columns] = entries.values
    return labels


def keep_entries(labels: Labels, keep: np.ndarray) -> Labels:
    """`labels` with only some of its known entries. `keep` follows the order of `known_entries`."""
    kept = labels.copy()
    if isinstance(kept, np.ndarray):
        kept[labels != 0] *= keep
    else:
        kept.data *= keep
        kept.eliminate_zeros()
    return kept


def never_labelled(labels: Labels) -> np.ndarray:
    """Which classes have no label, where the others have so many that nobody can have looked for these."""
    known = known_by_class(labels)
    return (known == 0) & (known.mean() >= 3)


def count_by_class(labels: Labels, value: int) -> np.ndarray:
    """How many labels of each class equal `value`, which is 1 or -1."""
    return (labels == value).sum(axis=0)


def known_by_class(labels: Labels) -> np.ndarray:
    return (labels != 0).sum(axis=0)


def label_counts(labels: Labels) -> dict[str, int]:
    positives, negatives = int((labels == 1).sum()), int((labels == -1).sum())
    images, classes = map(int, labels.shape)
    return {
        "positives": positives,
        "negatives": negatives,
        "unknown": images * classes - positives - negatives,
        "images_without_positive": int((~has_positive(labels)).sum()),
    }


def has_positive(labels: Labels) -> npt.NDArray[np.bool_]:
    return (labels == 1).sum(axis=1) > 0


def never_empty_note(labels: Labels) -> str | None:
    """A sentence for a user's table in which every image has a positive, as in sets that were collected by class."""
    if not has_positive(labels).all():
        return None
    return (
        "No row is empty of all classes, so a model learns that every image shows one, and will tag images that show "
        "none. If you will meet such images, add some to the table with every class marked absent, or let a backbone "
        "read the class names: --backbone clip-vit-b-32.openai."
    )


def label_hash(labels: Labels) -> str:
    if isinstance(labels, np.ndarray):
        return digest(labels)
    # SciPy chooses the index types, so they are fixed here.
    indptr, indices = labels.indptr.astype(np.int64, copy=False), labels.indices.astype(np.int32, copy=False)
    return digest(list(map(int, labels.shape)), indptr, indices, labels.data)
