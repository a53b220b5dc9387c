"""The settings, on dense and sparse labels, and masks in files."""

import gzip
import json

import numpy as np
import pytest
from scipy.sparse import csr_array

import plbench
from plbench import Dataset, InputError, Split
from plbench.base.labels import is_sparse, label_hash
from plbench.base.options import resolve
from plbench.data.mask_files import write_mask
from plbench.data.settings import SETTINGS
from tests.layouts import random_truth, read, write_lines

FULL = np.where(random_truth(600, 12), 1, -1)
HALF = FULL * (np.random.default_rng(1).random(FULL.shape) < 0.5)
BLOCKS = {f"b{start}": [f"c{column}" for column in range(start, start + 3)] for start in range(0, 12, 3)}
WITH_PROPORTION = ["partial", "partial-per-image", "positives-only", "semi-supervised"]
WITHOUT = ["given", "full", "bdl", "single-positive", "partial-per-class"]


def dataset_of(labels, sparse=False, names=None, blocks=BLOCKS):
    labels = np.asarray(labels)
    split = Split(names or [f"/data/{row}.jpg" for row in range(len(labels))], csr_array(labels) if sparse else labels)
    classes = [f"c{column}" for column in range(labels.shape[1])]
    return Dataset(classes, split, split, blocks if labels.shape[1] == 12 else None)


def hide(name, data, proportion=None, seed=0, **options):
    setting = SETTINGS.get(name)
    dataset = data if isinstance(data, Dataset) else dataset_of(data)
    visible = setting.hide(dataset, proportion, seed, resolve(name, setting.options, options))
    assert visible.dtype == np.int8 and is_sparse(visible) == is_sparse(dataset.train.labels)
    assert not is_sparse(visible) or (visible.has_canonical_format and visible.data.all())
    return visible.toarray() if is_sparse(visible) else visible


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", [*WITH_PROPORTION, *WITHOUT])
def test_a_setting_only_hides_and_depends_on_the_seed_alone(name, sparse):
    dataset = dataset_of(HALF, sparse)
    before = label_hash(dataset.train.labels)
    visible = hide(name, dataset, 0.4)
    assert ((visible == 0) | (visible == HALF)).all() and label_hash(dataset.train.labels) == before
    assert (visible == hide(name, dataset, 0.4)).all()
    assert (visible == hide(name, dataset, 0.4, seed=1)).all() == (name in ("given", "full"))
    assert name == "partial" or (visible == hide(name, HALF, 0.4)).all()
    assert not hide(name, dataset_of(0 * HALF, sparse), 0.4).any()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", WITH_PROPORTION)
def test_masks_are_nested_and_have_their_share(name, sparse):
    whole = np.maximum(FULL, 0) if name == "positives-only" else FULL
    low, high, everything = (hide(name, dataset_of(FULL, sparse), proportion) for proportion in (0.25, 0.75, 1.0))
    assert (high[low != 0] != 0).all() and (everything == whole).all()
    assert np.count_nonzero(low) / np.count_nonzero(whole) == pytest.approx(0.25, abs=0.03)


def test_the_masks_of_a_seed_never_change():
    dataset = read("shapes")
    hashes = [label_hash(hide(name, dataset, 0.3)) for name in ("partial", "bdl", "single-positive")]
    assert hashes == ["389681441c613f4d", "dd498f495deece96", "e7ac275cd644618e"]


@pytest.mark.parametrize(
    ("classes", "proportion", "kept"), [(80, 0.9, 72), (80, 0.7, 56), (100, 0.29, 29), (81, 0.1, 8), (50, 0.29, 15)]
)
def test_each_image_keeps_exactly_its_share(classes, proportion, kept):
    visible = hide("partial-per-image", np.full((400, classes), -1), proportion)
    assert set((visible != 0).sum(axis=1)) == {kept}
    assert (visible != 0).mean(axis=0) == pytest.approx(kept / classes, abs=0.1)


def test_each_class_keeps_so_many_or_all_that_it_has():
    visible = hide("partial-per-class", HALF, positives=65, negatives=7)
    assert (visible == 1).sum(axis=0).tolist() == np.minimum((HALF == 1).sum(axis=0), 65).tolist()
    assert set((visible == -1).sum(axis=0)) == {7} and (HALF == 1).sum(axis=0).min() < 65


def test_semi_supervised_labels_whole_images():
    known = (hide("semi-supervised", FULL, 0.07) != 0).sum(axis=1)
    assert sorted(known) == [0] * 558 + [12] * 42


@pytest.mark.parametrize("per_image", [1, 2, 9])
def test_bdl_keeps_whole_blocks_that_have_a_positive(per_image):
    known = (hide("bdl", FULL, per_image=per_image) != 0).reshape(600, 4, 3)
    eligible = (FULL == 1).reshape(600, 4, 3).any(axis=2)
    assert (known.all(axis=2) == known.any(axis=2)).all() and eligible[known.all(axis=2)].all()
    assert known.all(axis=2).sum(axis=1).tolist() == np.minimum(eligible.sum(axis=1), per_image).tolist()
    assert known.reshape(600, 12)[hide("bdl", FULL) != 0].all()


def test_bdl_draws_among_blocks_and_single_positive_among_positives():
    labels = np.tile([1, 1, 1, 1, *[-1] * 8], (4000, 1))
    assert (hide("bdl", labels)[:, 3] == 1).mean() == pytest.approx(1 / 2, abs=0.03)
    single = hide("single-positive", labels)
    assert set(abs(single).sum(axis=1)) == {1} and single[:, :4].mean(axis=0) == pytest.approx(1 / 4, abs=0.03)


@pytest.mark.parametrize("name", ["bdl", "single-positive"])
def test_an_image_with_no_positive_keeps_no_label(name):
    labels = np.array([[-1] * 12, [1] + [-1] * 11])
    assert hide(name, labels).any(axis=1).tolist() == [False, True]


def test_a_blocks_file_replaces_the_blocks_and_is_noted(tmp_path):
    labels = [[1, -1, -1, -1], [-1, -1, 1, -1], [-1, -1, -1, 1]]
    table = write_lines(tmp_path / "blocks.csv", ["Block;Class", "two;c2", "one;C0", "one;c1", "Two;c1"])
    mapping = write_lines(tmp_path / "blocks.json", [json.dumps({"one": ["c0", "c1"], "two": ["c1", "c2"]})])
    for file in (table, mapping):
        assert hide("bdl", labels, blocks_file=str(file)).tolist() == [[1, -1, 0, 0], [0, -1, 1, 0], [0, 0, 0, 0]]
        assert SETTINGS.get("bdl").notes(dataset_of(labels), {"blocks_file": str(file)}) == [
            f"2 blocks (the user's, from {file.name})",
            "no block holds 1 of the 4 classes",
        ]
    with pytest.raises(InputError, match=r"--set bdl\.blocks_file=FILE"):
        hide("bdl", labels)


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("b.csv", ["class,block", "c1,x", "cc2,x"], "row 3: Unknown class 'cc2'. Did you mean c2"),
        ("b.csv", ["class,block", "c1,"], "row 2, column 'block': no block is named"),
        ("b.csv", ["thing,block", "c1,x"], "no column `class`"),
        ("b.csv", ["class,block"], "holds no block"),
        ("b.json", ['{"x": "c1"}'], "list of classes"),
        ("b.json", ['{"x": ["c1"], "x": ["c2"]}'], "two blocks have one name"),
    ],
)
def test_a_bad_blocks_file_is_refused(tmp_path, name, lines, message):
    with pytest.raises(InputError, match=message):
        hide("bdl", FULL, blocks_file=str(write_lines(tmp_path / name, lines)))


def test_full_says_when_the_data_is_not():
    assert SETTINGS.get("full").notes(dataset_of([[1, 0]]), {}) == [
        "the dataset itself leaves 1 training label unknown"
    ]
    assert SETTINGS.get("full").notes(dataset_of(FULL), {}) == []


def test_a_users_setting_gets_dense_labels_or_a_refusal(monkeypatch):
    @plbench.register_setting("first-block")
    def first_block(labels, *, blocks):
        labels[:, np.concatenate(blocks[1:])] = 0
        return labels

    @plbench.register_setting("flip")
    def flip(labels):
        return -labels

    assert (hide("first-block", dataset_of(HALF, sparse=True)) == HALF * (np.arange(12) < 3)).all()
    with pytest.raises(InputError, match="no other change"):
        hide("flip", FULL)
    monkeypatch.setattr("plbench.data.settings.MOST_DENSE_ENTRIES", 100)
    with pytest.raises(InputError, match="takes a dense matrix"):
        hide("first-block", dataset_of(HALF, sparse=True))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_mask_follows_its_images_and_classes_to_another_copy(tmp_path, sparse):
    names = [f"{row % 2}/{row // 2}.jpg" for row in range(600)]
    visible = hide("bdl", FULL).astype(np.int8)
    write_mask(tmp_path / "m.npz", dataset_of(FULL, names=[f"/here/{name}" for name in names]), visible)
    rows = np.arange(598, 0, -4)
    moved = dataset_of(FULL[rows, ::-1], sparse, [f"/there/{names[row]}" for row in rows])
    moved = Dataset(moved.classes[::-1], moved.train, moved.test)
    assert (hide("imported", moved, file=str(tmp_path / "m.npz")) == visible[rows, ::-1]).all()
    assert SETTINGS.get("imported").notes(moved, {"file": "x/m.npz"}) == ["the mask is imported from m.npz"]


def test_a_list_of_positives_imports(tmp_path):
    labels = [[1, 1, -1], [1, -1, 1], [1, 1, 1]]
    path = write_lines(tmp_path / "list.txt", ["1.jpg, 0 2", "", "other.jpg,1", "0.jpg,1", "2.jpg,"], "\r\n")
    (tmp_path / "list.txt.gz").write_bytes(gzip.compress(path.read_bytes()))
    for file in (str(path), f"{path}.gz"):
        assert hide("imported", labels, file=file).tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"0.jpg,0\n1.jpg,1", "disagrees with the dataset on 1 label, such as c1 in /data/1.jpg"),
        (b"0.jpg,0", "lacks 1 of the 2 training images"),
        (b"", "lacks 2 of the 2"),
        (b"0.jpg,0\n0.jpg,0", "more than once"),
        (b"0.jpg,0\n1.jpg,2", "line 2: expected an image, a comma and class numbers from 0 to 1"),
        (b"0.jpg,0,1", "line 1: expected"),
        (b"\x1f\x8b\x08", "cannot be unpacked"),
        (b"PK\x03\x04", "not a whole mask"),
    ],
)
def test_a_mask_for_other_data_is_refused(tmp_path, content, message):
    (tmp_path / "mask").write_bytes(content)
    with pytest.raises(InputError, match=message):
        hide("imported", [[1, 1], [1, -1]], file=str(tmp_path / "mask"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"about": np.frombuffer(b'{"version": 99}', np.uint8)}, "newer plbench"),
        ({"values": np.array([1, 1], object)}, "not a whole mask"),  # pickled
        ({"values": np.array([1, 0])}, "not a whole mask"),
        ({"rows": np.array([0, 5])}, "not a whole mask"),
        ({"columns": np.array([0, 0])}, "not a whole mask"),
        ({"columns": np.array([0, -1])}, "not a whole mask"),
    ],
)
def test_an_altered_mask_is_refused(tmp_path, change, message):
    dataset, path = dataset_of([[1, 1]]), tmp_path / "m.npz"
    write_mask(path, dataset, dataset.train.labels)
    np.savez(path, **{**np.load(path), **change})
    with pytest.raises(InputError, match=message):
        hide("imported", dataset, file=str(path))


def test_a_setting_states_how_it_hides_labels_unless_the_dataset_has_blanks_of_its_own():
    def stated(name, labels=FULL, proportion=None, **options):
        setting = SETTINGS.get(name)
        return setting.annotation(dataset_of(labels), proportion, resolve(name, setting.options, options))

    blocks, rates = stated("bdl", per_image=2), stated("positives-only", proportion=0.3)
    assert (blocks.blocks, blocks.per_image) == (((0, 1, 2), (3, 4, 5), (6, 7, 8), (9, 10, 11)), 2)
    assert (rates.keep_present, rates.keep_absent, rates.random_sample) == (0.3, 0, False)
    assert len(stated("single-positive").blocks) == 12 and stated("partial", proportion=0.3).random_sample
    assert stated("partial", HALF, 0.3) is None and stated("partial-per-class") is None
