import numpy as np
import pytest

from plbench.base.annotation import Annotation, find_annotation
from plbench.base.labels import as_sparse
from plbench.data.settings import block_diagonal, partial, partial_per_image, positives_only, single_positive

BLOCKS = ((0,), (1, 2, 3, 4, 5, 6), (7, 8, 9, 10, 11, 12, 13), (14, 15, 16, 17, 18, 19))
OVERLAPPING = ((0, 1, 2, 3, 4, 5, 6, 7), (0, 6, 7, 8, 9, 10, 11, 12, 13), (0, 13, 14, 15, 16, 17, 18, 19))
seeds = pytest.mark.parametrize(("seed", "images"), [(0, 150), (1, 600), (2, 5000)])


def truth(rng, images, classes=20):
    present = rng.random((images, classes)) < np.r_[0.35, np.full(classes - 1, 0.04)]
    present[np.arange(images), rng.integers(classes, size=images)] = True
    return np.where(present, 1, -1).astype(np.int8)


def in_blocks(labels, rng, blocks=BLOCKS, per_image=1):
    return block_diagonal(labels, rng=rng, blocks=list(map(np.array, blocks)), per_image=per_image)


def regardless(labels, rng, blocks=BLOCKS):
    members = Annotation(blocks).members(labels.shape[1]).toarray()
    return (labels * members[rng.integers(len(blocks), size=len(labels))]).astype(np.int8)


def untidy(visible, labels, rng):
    """A tenth of the rows gain a label, a few lose one, and a tenth each are complete and empty."""
    visible, rows = visible.copy(), np.arange(len(labels))
    for share, source in ((0.1, labels), (0.1, 0 * labels)):
        chosen = rows[rng.random(len(rows)) < share]
        columns = rng.integers(labels.shape[1], size=len(chosen))
        visible[chosen, columns] = source[chosen, columns]
    visible[::10], visible[1::10] = labels[::10], 0
    return visible


@seeds
@pytest.mark.parametrize("blocks", [BLOCKS, OVERLAPPING])
@pytest.mark.parametrize(("hide", "by_positive"), [(in_blocks, 1), (regardless, 0)])
def test_blocks_are_found_with_how_they_were_drawn(seed, images, blocks, hide, by_positive):
    rng = np.random.default_rng(seed)
    labels = truth(rng, images)
    visible = hide(labels, rng, blocks)
    for matrix in (visible, untidy(visible, labels, rng)):
        found = find_annotation(matrix)
        assert (found.blocks, found.per_image, found.by_positive) == (blocks, 1, by_positive)
        assert found.skipped == (matrix == 0).all(axis=1).mean()
        assert not found.random_sample
        assert find_annotation(as_sparse(matrix)) == found


@seeds
def test_two_blocks_an_image_are_told_from_larger_blocks(seed, images):
    rng = np.random.default_rng(seed)
    found = find_annotation(in_blocks(truth(rng, 2 * images), rng, per_image=2))
    assert (found.blocks, found.per_image, found.by_positive) == (BLOCKS, 2, 1)


def test_a_mixture_of_the_two_ways_to_draw_is_measured():
    rng = np.random.default_rng(0)
    labels = truth(rng, 4000)
    mixed = np.concatenate([in_blocks(labels[:2400], rng), regardless(labels[2400:], rng)])
    assert find_annotation(mixed).by_positive == pytest.approx(0.6, abs=0.1)


def test_a_block_within_the_drawn_one_was_not_drawn():
    labels = np.array([[1, -1, 0, 0], [1, -1, -1, -1], [0, 0, 0, 1]], np.int8)
    assert Annotation(((0, 1), (0, 1, 2, 3))).drawn(labels).toarray().tolist() == [[1, 0], [0, 1], [0, 0]]


@seeds
def test_one_positive_a_row_makes_a_block_of_each_class(seed, images):
    rng = np.random.default_rng(seed)
    labels = truth(rng, 2 * images)
    visible = single_positive(labels, rng=rng)
    for matrix in (visible, untidy(visible, labels, rng)):
        found = find_annotation(matrix)
        assert (found.blocks, found.by_positive) == (tuple((column,) for column in range(20)), 1)


@seeds
@pytest.mark.parametrize("classes", [3, 6, 20])
@pytest.mark.parametrize("proportion", [0.1, 0.5, 0.9])
def test_scattered_blanks_make_no_blocks_and_are_not_taken_for_a_random_sample(seed, images, classes, proportion):
    rng = np.random.default_rng(seed)
    labels = truth(rng, images, classes)
    favouring_positives = labels * (rng.random(labels.shape) < np.where(labels == 1, proportion, proportion / 10))
    tables = [partial(labels, rng=rng, proportion=proportion)]
    tables += [favouring_positives, partial_per_image(labels, rng=rng, proportion=proportion)] if classes == 20 else []
    for visible in tables:
        found = find_annotation(visible)
        assert (found.blocks, found.keep_present, found.keep_absent, found.random_sample) == ((), None, None, False)
        assert found.skipped < 0.1


@seeds
def test_common_classes_are_told_from_favoured_positives(seed, images):
    rng = np.random.default_rng(seed)
    common, rare = np.where(rng.random((images, 20)) < np.linspace(0.3, 0.6, 20), 1, -1), truth(rng, images)
    assert find_annotation(partial(common, rng=rng, proportion=0.2)).favours_positives == 0
    assert find_annotation(rare * (rng.random(rare.shape) < np.where(rare == 1, 0.7, 0.07))).favours_positives > 0.8


@pytest.mark.parametrize("proportion", [0.6, 0.8])
def test_tags_kept_by_chance_are_not_single_positives_where_few_images_have_two(proportion):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random((1500, 6)).argsort(axis=1) <= (rng.random((1500, 1)) < 0.1), 1, -1).astype(np.int8)
    assert find_annotation(positives_only(labels, rng=rng, proportion=proportion)).blocks == ()


def test_classes_that_occur_together_are_no_block():
    rng = np.random.default_rng(0)
    labels = np.repeat(truth(rng, 2000, 4), 3, axis=1)
    assert find_annotation(positives_only(labels, rng=rng, proportion=0.95)) == Annotation(
        keep_absent=0, favours_positives=1
    )


def test_rows_that_nobody_looked_at_are_counted():
    rng = np.random.default_rng(0)
    labels = truth(rng, 1000)
    scattered = partial(labels, rng=rng, proportion=0.2)
    labels[:300] = scattered[:300] = 0
    assert find_annotation(labels) == Annotation(keep_present=1, keep_absent=1, skipped=0.3, random_sample=True)
    assert find_annotation(scattered).skipped == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("rows", [[[0, 0]], [[1], [0]], [[1, 1]], [[-1, 0], [0, -1]]])
def test_the_smallest_tables_have_no_blocks(rows):
    assert find_annotation(np.array(rows, np.int8)).blocks == ()
