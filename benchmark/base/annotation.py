"""How labels went missing, and how to tell that from the pattern of blanks.

There are two processes. With blocks, an image gets a few blocks of classes and is labelled for all of their classes.
Without, each label is kept by itself, at one rate if it is present and another if it is absent.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from .hashing import generator_for
from .labels import Labels, as_sparse, never_labelled

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_ENTRIES, _MOST_PATTERNS = 5_000_000, 1000
_POSITIVE_SHARES = 0.15, 0.45
"""Of the known labels: the most that a random sample usually has, and what one hardly ever has."""


@dataclass(frozen=True)
class Annotation:
    """How the training labels went missing. It holds no label. The defaults say that nothing is known."""

    HELD: ClassVar[float] = 0.8
    """An image was given a block if this share of the block's classes is labelled."""

    blocks: tuple[tuple[int, ...], ...] = ()
    """Each block's columns. They may overlap. With single positives, each class is a block."""
    per_image: int = 1
    """How many blocks an image gets, if it has that many to draw from."""
    by_positive: float = 0.0
    """The share of images whose blocks were drawn among those in which they have a positive, and not regardless."""
    keep_present: float | None = None
    """The chance that a present class is labelled, or None if that is unknown. With blocks it is 1, inside them."""
    keep_absent: float | None = None
    """The same for an absent class."""
    skipped: float = 0.0
    """The share of images that were left without any label, whatever they show."""
    random_sample: bool = False
    """Whether the known labels are sure to be a random sample. Blanks alone show that only if they fill whole rows."""
    favours_positives: float = 0.0
    """From 0 to 1, how far labels seem to be known for being positive. Without blocks or rates, this is a guess."""

    def members(self, classes: int) -> "csr_array":
        """[blocks, classes]: 1 where a block holds a class."""
        from scipy.sparse import csr_array

        columns = np.array([column for block in self.blocks for column in block], np.int32)
        starts = np.cumsum([0, *map(len, self.blocks)])
        return csr_array((np.ones_like(columns), columns, starts), shape=(len(self.blocks), classes))

    def drawn(self, labels: Labels) -> "csr_array":
        """[images, blocks]: 1 where an image was given a block. One that lies within a larger one does not count."""
        members = self.members(labels.shape[1])
        sizes = members.sum(axis=1)
        held, within = _holds(as_sparse(labels != 0), members), _holds(members, members).tocoo()
        within.data *= sizes[within.row] > sizes[within.col]
        return as_sparse(held > held @ within).astype(np.int32)


def find_annotation(labels: Labels) -> Annotation:
    """What a dense or sparse label matrix shows of how it was made. Fully labelled rows fit either process."""
    if (share := _MOST_ENTRIES / max((labels != 0).sum(), 1)) < 1:
        labels = labels[np.flatnonzero(generator_for("annotation").random(labels.shape[0]) < share)]
    matrix, asked = as_sparse(labels), np.flatnonzero(~never_labelled(labels))
    sizes = np.diff(matrix.indptr)
    empty = float((sizes == 0).mean())
    partial = matrix[np.flatnonzero((sizes > 0) & (sizes < len(asked)))]
    if not partial.shape[0] and (matrix.data == -1).any():
        return Annotation(keep_present=1.0, keep_absent=1.0, skipped=empty, random_sample=True)

    in_blocks = Annotation(keep_present=1.0, keep_absent=1.0, skipped=empty)
    is_single = (np.diff(partial.indptr) == 1) & (partial.sum(axis=1) == 1)
    # Tags that were each kept by chance leave some rows with two, and more with none.
    with_several = int(((partial == 1).sum(axis=1) > 1).sum())
    is_thinned = max(10, 0.02 * partial.shape[0]) <= with_several < empty * len(sizes)
    # Where most rows are empty, they are more likely to show nothing than to have been skipped.
    if is_single.any() and is_single.mean() >= 0.85 and empty < 0.5 and not is_thinned:
        singles = tuple((column,) for column in asked.tolist())
        return replace(in_blocks, blocks=singles, by_positive=1.0, favours_positives=1.0)
    found = replace(in_blocks, blocks=_recurring_blocks(partial, int((sizes >= len(asked)).sum())))
    if found.blocks and _explains(found, partial):
        drawn = found.drawn(partial)
        per_image, share = max(1, int(np.quantile(drawn.sum(axis=1), 0.75))), _share_by_positive(found, drawn, partial)
        return replace(found, per_image=per_image, by_positive=share, favours_positives=share)
    return Annotation(
        keep_absent=None if (partial.data == -1).any() else 0.0,
        skipped=_share_skipped(partial, empty, len(sizes)),
        favours_positives=_favour(matrix[:, asked][np.flatnonzero(sizes)])
        if 2 * matrix.nnz < len(sizes) * len(asked)
        else 0.0,
    )


def _holds(patterns: "csr_array", members: "csr_array") -> "csr_array":
    """[patterns, blocks]: 1 where a pattern of known labels holds a block."""
    shared = as_sparse(patterns.astype(np.int32) @ members.T)
    shared.data = (shared.data >= Annotation.HELD * members.sum(axis=1)[shared.indices]).astype(np.int32)
    return as_sparse(shared)


def _recurring_blocks(partial: "csr_array", complete_rows: int) -> tuple[tuple[int, ...], ...]:
    """The patterns of known labels that recur beyond chance, and are neither stray forms nor unions of others."""
    known = (partial != 0).astype(np.int32)
    keys = known @ generator_for("patterns").integers(2**40, size=known.shape[1])
    _, rows, counts = np.unique(keys, return_index=True, return_counts=True)

    def log_count_by_chance(complete: int) -> np.ndarray:
        images = known.shape[0] + complete + 1
        rates = (known.sum(axis=0) + complete + 0.5) / images
        return np.log(images) + np.log1p(-rates).sum() + known[rows] @ np.log(rates / (1 - rates))

    # The complete rows may be so by the same chance, or may have been added.
    log_expected = np.maximum(log_count_by_chance(0), log_count_by_chance(complete_rows))
    surprise = counts * (np.log(counts) - log_expected - 1) + np.exp(log_expected)  # Poisson's log-likelihood ratio
    recurring = np.flatnonzero((counts > np.maximum(np.exp(log_expected), 1)) & (surprise > 5))
    recurring = recurring[np.argsort(-counts[recurring], kind="stable")[:_MOST_PATTERNS]]
    frequency = {frozenset(known[[rows[at]]].indices.tolist()): int(counts[at]) for at in recurring}

    def is_stray_form(pattern: frozenset[int], of: frozenset[int]) -> bool:
        is_rarer = 4 * frequency[pattern] <= frequency[of]
        return is_rarer and len(pattern ^ of) <= len(pattern & of) and of - pattern not in frequency

    common: list[frozenset[int]] = []
    for pattern in frequency:
        if not any(is_stray_form(pattern, other) for other in common):
            common.append(pattern)
    blocks: list[frozenset[int]] = []
    for pattern in sorted(common, key=len):
        if pattern.difference(*(block for block in blocks if block <= pattern)):
            blocks.append(pattern)
    return tuple(sorted(tuple(sorted(block)) for block in blocks))


def _explains(annotation: Annotation, labels: "csr_array") -> bool:
    """Whether most rows are exactly their blocks. Classes that merely occur together have next to no negatives."""
    members, drawn = annotation.members(labels.shape[1]), annotation.drawn(labels)
    is_exact = ((drawn @ members > 0) != (labels != 0)).sum(axis=1) == 0
    wide = np.flatnonzero(members.sum(axis=1) > 1)
    inside = as_sparse(labels * (drawn[:, wide] @ members[wide] > 0)).data
    is_most = is_exact.mean() >= 0.4 and len(inside) >= 0.6 * labels.nnz
    return bool(is_most and len(annotation.blocks) <= labels.shape[1] and (inside == -1).mean() >= 0.2)


def _share_by_positive(annotation: Annotation, drawn: "csr_array", labels: "csr_array") -> float:
    """From how often a drawn block shows nothing, against a rough estimate of that if all were drawn regardless."""
    members, positive = annotation.members(labels.shape[1]), (labels == 1).astype(np.int32)
    counts = as_sparse(drawn * (positive @ members.T)).data
    if not len(counts):
        return 0.0
    rates = positive.sum(axis=0) / np.maximum((labels != 0).sum(axis=0), 1)
    # Each tag of an image falls in a block with this chance. An image has somewhat more tags than its block shows.
    in_block, tags = (members @ rates).mean() / rates.sum(), counts.mean() ** 1.5
    regardless = float((1 - len(counts) / drawn.nnz) / max((1 - in_block) ** tags, 1e-6))
    return 1.0 if regardless < 0.05 else 0.0 if regardless > 0.7 else round(1 - regardless, 2)


def _favour(labels: "csr_array") -> float:
    """By the share of positives among the known labels, unless a random sample of common classes explains it.

    In a random sample, that share does not depend on how many labels a class or an image has.
    """
    share = (labels.data == 1).sum() / max(labels.nnz, 1)
    if _POSITIVE_SHARES[0] < share < 0.9:
        known, positive = labels != 0, labels == 1
        by_class, by_image = known.sum(axis=0), known.sum(axis=1)
        of_classes = positive.sum(axis=0) / np.maximum(by_class, 1)
        of_classes -= of_classes.mean()
        terms = (by_image - by_image.mean()) * (positive.sum(axis=1) - share * by_image)
        # Each sum against three standard errors.
        if by_class @ of_classes <= 3 * np.sqrt(by_class.mean() * (of_classes @ of_classes)):
            share *= abs(terms.sum()) > 3 * np.linalg.norm(terms)
    return round(float(np.interp(share, _POSITIVE_SHARES, (0, 1))), 2)


def _share_skipped(partial: "csr_array", empty: float, images: int) -> float:
    """The empty rows beyond those that independent labels would leave empty by chance."""
    if not partial.shape[0]:
        return 0.0
    rates, looked_at = (partial != 0).sum(axis=0) / partial.shape[0], 1.0
    for _ in range(100):  # the share of rows with a label, among those that were looked at
        looked_at = 1 - np.prod(1 - rates * looked_at)
    by_chance = partial.shape[0] / images * (1 - looked_at) / max(looked_at, 1e-6)
    return round(float(empty - by_chance), 3) if empty > 2 * by_chance else 0.0
