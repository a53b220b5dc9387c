"""The field's seeded masks and validation split, against fingerprints of what the authors' generators wrote."""

import json
from pathlib import Path

import numpy as np
import pytest

from plbench import Dataset, InputError, Split
from plbench.base.labels import as_sparse, dense_rows
from plbench.data.dataset import DATASETS, keep_images
from plbench.data.settings import SETTINGS
from plbench.datasets.shapes import shapes
from plbench.planning.inputs import hold_out
from tests.full_labels import WRITERS, cub_lists, fingerprint, write_cub
from tests.helpers import plan

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/published_masks.json").read_text())["fingerprints"]
IDS = [row * row * 37 + 9 for row in range(103)]


def small(kind=np.asarray, groups=None):
    scenes = shapes(train_images=len(IDS), test_images=1)
    train = Split([f"COCO_train2014_{number:012d}.jpg" for number in IDS], kind(scenes.train.labels), groups)
    return Dataset(scenes.classes, train, Split(["test.jpg"], scenes.test.labels))


def hidden(dataset, setting, proportion=None, seed=0, **options):
    return dense_rows(SETTINGS.get(setting).hide(dataset, proportion, seed, options), slice(None))


def ours(dataset, case, seed=0):
    setting, _, detail = case.partition(" ")
    if detail == "validation":
        _, rows = hold_out(dataset, 0.2, seed, "cole")
        return fingerprint([dataset.train.images[row] for row in rows], np.zeros((len(rows), 1)))
    return fingerprint(dataset.train.images, hidden(dataset, setting, float(detail or 1), seed))


@pytest.mark.parametrize("kind", [np.asarray, as_sparse])
@pytest.mark.parametrize("seed", [0, 7])
def test_masks_and_split_are_the_authors_for_every_seed(kind, seed):
    assert {case: ours(small(kind), case, seed) for case in GOLDEN["small"]} == GOLDEN["small"]


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_masks_and_split_are_the_authors_at_full_size(shared, tmp_path, name):
    WRITERS[name](shared, tmp_path)
    dataset = DATASETS.get(name).read(tmp_path, {})
    assert dataset.official
    assert {case: ours(dataset, case) for case in GOLDEN[name]} == GOLDEN[name]
    if name == "cub":
        test = cub_lists(shared)[1]
        assert [np.flatnonzero(row == 1).tolist() for row in dataset.test.labels] == [test[key] for key in sorted(test)]


@pytest.mark.parametrize("seed", range(3))
def test_dropping_images_leaves_the_others_their_hcp_masks(seed):
    dataset, rng = small(), np.random.default_rng(seed)
    expected = hidden(dataset, "hcp", 0.4)
    for _ in range(2):
        kept = rng.random(len(expected)) < 0.7
        dataset, expected = keep_images(dataset, kept, np.ones(1, bool), "were dropped"), expected[kept]
        np.testing.assert_array_equal(hidden(dataset, "hcp", 0.4), expected)


def test_the_recipes_hold_out_the_same_images_for_every_seed_and_setting():
    values = {"shapes.train_images": 103, "shapes.test_images": 5, "image_size": 32}
    arguments = {"settings": ["full", "cole"], "seeds": [0, 1], "recipe": "cole-linear", "backbone": "small-cnn"}
    cells = plan(["an"], values, **arguments)
    expected = sorted(np.random.RandomState(1200).permutation(103)[-21:])
    assert [cell.mask.validation_rows.tolist() for cell in cells] == [expected] * 4
    with pytest.raises(InputError, match="validation_split=seeded"):
        hold_out(small(groups=["a"] * 50 + ["b"] * 53), 0.2, 0, "cole")


def test_a_matrix_of_cole_et_al_is_imported_in_their_order(tmp_path):
    dataset, file = small(), tmp_path / "formatted_train_labels_obs.npy"
    mask = hidden(dataset, "single-positive")
    np.save(file, mask[sorted(range(len(IDS)), key=lambda row: str(IDS[row]))].astype(float))
    np.testing.assert_array_equal(hidden(dataset, "imported", file=str(file)), mask)
    for matrix, problem in ((mask, "disagrees"), (mask[1:], "shape"), (2 * mask, "other values")):
        np.save(file, matrix)
        with pytest.raises(InputError, match=problem):
            hidden(dataset, "imported", file=str(file))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole"):
        hidden(dataset, "imported", file=str(file))


def test_cub_is_read_and_a_damaged_file_is_named(tmp_path):
    write_cub(tmp_path, ["red", "long bill"], [("a/1.jpg", False, {1}), ("a/2.jpg", True, {0}), ("b/3.jpg", True, ())])
    dataset, file = (
        DATASETS.get("cub").read(tmp_path, {}),
        tmp_path / "CUB_200_2011/attributes/image_attribute_labels.txt",
    )
    assert (dataset.classes, dataset.official) == (["red", "long bill"], False)
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([[1, -1], [-1, -1]], [[-1, 1]])
    assert dataset.test.images == [f"{tmp_path}/CUB_200_2011/images/a/1.jpg"]
    lines = file.read_text().splitlines()
    for text, problem in ((lines[:-1], "lacks 1 label"), ([*lines, "9 1 1 3 2.0"], "line 7")):
        file.write_text("\n".join(text))
        with pytest.raises(InputError, match=problem):
            DATASETS.get("cub").read(tmp_path, {})
