"""The readers of the standard datasets, on generated copies of their layouts."""

import pickle
import shutil
import sys

import numpy as np
import pytest
from scipy.sparse import coo_array

import plbench
from plbench import Dataset, InputError, Split
from plbench.base.labels import dense_rows, has_positive, is_sparse, label_counts, label_hash
from plbench.data.loading import find_readers
from plbench.datasets.standard import standard_classes
from tests import layouts
from tests.helpers import run_process
from tests.layouts import load_checked, random_truth, read, write_lines

COCO = standard_classes("coco")
HEADER = "ImageID,Source,LabelName,Confidence"
DENSE = {
    "coco2014": ("coco2014", 80, lambda root, *truths: layouts.write_coco(root, "2014", COCO, *truths)),
    "coco2017": ("coco2017", 80, lambda root, *truths: layouts.write_coco(root, "2017", COCO, *truths)),
    "voc2007": ("voc2007", 20, lambda root, *truths: layouts.write_voc(root, "VOC2007", *map(signs, truths))),
    "voc2012": ("voc2012", 20, lambda root, *truths: layouts.write_voc(root, "VOC2012", *map(signs, truths))),
    "nuswide": ("nuswide", 81, layouts.write_nuswide),
    "nuswide csv": ("nuswide", 81, layouts.write_nuswide_csv),
    "vg200": ("vg200", 200, layouts.write_vg200),
}


def signs(truth):
    return np.where(truth, 1, -1)


def write_dense(layout, root):
    name, classes, write = DENSE[layout]
    train, test = random_truth(13, classes), random_truth(8, classes, seed=1)
    train[4] = False
    return name, write(root, train, test), np.delete(train, 4, axis=0), test


@pytest.mark.parametrize("layout", DENSE)
def test_a_layout_gives_its_labels_and_says_that_it_is_a_subset(tmp_path, layout):
    name, folder, train, test = write_dense(layout, tmp_path)
    for root in (tmp_path, folder):
        dataset, *_ = load_checked(name, root)
        np.testing.assert_array_equal(dataset.train.labels, signs(train))
        np.testing.assert_array_equal(dataset.test.labels, signs(test))
    assert dataset.official is False and dataset.notes[0].startswith("not the official split")
    assert "1 training and 0 test images with no positive were dropped" in dataset.notes
    assert dataset.blocks_status == {"nuswide": "reconstructed", "vg200": None}.get(name, "recovered")
    assert find_readers([name])[0].default_settings == (("partial",) if name == "vg200" else ("bdl", "partial"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*DENSE, "openimages", "openimages-boxable"])
def test_every_layout_trains(tmp_path, command, layout):
    if layout in DENSE:
        name = write_dense(layout, tmp_path)[0]
    else:
        layouts.write_openimages(tmp_path, boxable=(name := layout).endswith("boxable"))
    data = ["--datasets", name, "--data-root", tmp_path, "--settings", "given", "--out", tmp_path / "runs"]
    status, output, _ = command("run", "--methods", "an", *data, "--recipe", "demo", "--set", "epochs=1")
    assert status == 0 and "not the" in output
    assert 0 < plbench.load_results(tmp_path / "runs")["mAP"].item() <= 100


@pytest.mark.parametrize("name", ["coco2014", "coco2017", "voc2007", "nuswide", "vg200", "openimages-boxable"])
def test_an_empty_root_is_answered_with_the_layout(tmp_path, name):
    with pytest.raises(InputError, match=r"was found under .* Point --data-root at the folder that holds"):
        read(name, tmp_path)


@pytest.mark.parametrize("layout", DENSE)
def test_a_label_file_that_was_cut_short_is_named(tmp_path, layout):
    name, folder, *_ = write_dense(layout, tmp_path)
    path = next(path for pattern in ("*.json", "*.csv", "*cat_*.txt") for path in sorted(folder.rglob(pattern)))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=path.name):
        read(name, tmp_path)


@pytest.mark.parametrize(("difficult", "label", "images"), [("negative", -1, 1), ("positive", 1, 2), ("unknown", 0, 1)])
def test_a_zero_in_voc_means_difficult(tmp_path, difficult, label, images):
    flags = np.full((2, 20), -1)
    flags[0, :2], flags[1, 0] = (0, 1), 0
    layouts.write_voc(tmp_path, "VOC2007", flags, flags)
    train = read("voc2007", tmp_path, difficult=difficult).train
    assert len(train) == images and train.labels[0, :3].tolist() == [label, 1, -1]


def test_one_edition_of_voc_is_not_read_as_the_other(tmp_path):
    with pytest.raises(InputError, match="VOC2012"):
        read("voc2012", write_dense("voc2007", tmp_path)[1])


def test_nuswide_prefers_the_official_files_and_survives_their_stray_value(tmp_path):
    _, folder, train, _ = write_dense("nuswide", tmp_path)
    layouts.write_nuswide_csv(tmp_path, random_truth(3, 81), random_truth(2, 81))
    lake = folder / "Groundtruth/TrainTestLabels/Labels_lake_Train.txt"
    flags = lake.read_text().split()
    flags[flags.index("0")] = "-1130179"
    write_lines(lake, flags)
    dataset = read("nuswide", tmp_path)
    np.testing.assert_array_equal(dataset.train.labels, signs(train))
    assert any("stray value" in note for note in dataset.notes)
    assert len(read("nuswide", tmp_path, source="csv").train) == 3
    write_lines(lake, [*flags[:-1], "2"])
    with pytest.raises(InputError, match="line 13: expected 0 or 1"):
        read("nuswide", tmp_path)


def write_verified(root, lines):
    layouts.write_openimages(root, photos=False)
    return write_lines(root / "openimages/2017_11/train/annotations-human.csv", [HEADER, *lines])


def test_openimages_keeps_what_was_verified_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr("plbench.datasets.openimages._ROWS_AT_ONCE", 2)
    rows = [
        ("ffffffffffffffff", 2, "1"),
        ("0000000000000e10", 9, "1.0"),  # an id that reads as a number
        ("0000000000000e10", 0, "0"),
        ("0000000000000e10", 77, "1"),  # not trainable
        ("00000000000000aa", 77, "1"),
        ("00000000000000bb", 3, "0"),  # no positive
        ("ffffffffffffffff", 2, "1"),  # twice
        ("ffffffffffffffff", 5, "1"),
        ("ffffffffffffffff", 5, "0"),  # in conflict
    ]
    write_verified(tmp_path, [f"{image},verification,/m/0{column:05x},{value}" for image, column, value in rows])
    dataset = read("openimages", tmp_path)
    assert is_sparse(dataset.train.labels) and dataset.train.labels.nnz == 3
    assert dataset.train.labels.toarray().tolist() == [[-1, *[0] * 8, 1], [0, 0, 1, *[0] * 7]]
    assert list(dataset.train.images) == [f"{tmp_path}/openimages/train/{rows[row][0]}.jpg" for row in (1, 0)]
    assert dataset.notes == [
        "not the official split: 9 training and 40 test verified labels, where the official one has 20,868,755 and "
        "1,667,399",
        "labels verified as both present and absent (1) are read as unknown",
        "1 training and 0 test images with no positive were dropped",
    ]
    groups = {name: [int(thing.split()[1]) for thing in things] for name, things in dataset.class_groups.items()}
    assert groups == {"G1": [1, 3], "G2": [4, 5], "G3": [6, 7], "G4": [0, 8], "G5": [2, 9]}
    assert find_readers(["openimages"])[0].default_settings == ("given",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0000000000000001,machine,/m/000001,0.7", "row 2: Confidence is 0.7"),
        ("0000000000000001,verification,/m/00", "not a whole table"),
        ("1,verification,/m/000001,1", "not 16 hexadecimal digits"),
        ("000000000000000x,verification,/m/000001,1", "not a whole table"),
        ("0000000000000001,verification,/m/other,1", "no images"),
        ("", "no images"),
    ],
)
def test_a_bad_openimages_table_is_refused(tmp_path, line, message):
    write_verified(tmp_path, [line])
    with pytest.raises(InputError, match=message):
        read("openimages", tmp_path)


def test_openimages_photos_may_be_sharded_or_partly_absent(tmp_path):
    layouts.write_openimages(tmp_path, train_images=40)
    folder = tmp_path / "openimages"
    whole, *hashes = load_checked("openimages", tmp_path)
    assert any("only their known labels (40 of 80) are scored" in note for note in whole.notes)
    for path in sorted((folder / "train").iterdir()):
        (folder / f"train_{path.name[0]}").mkdir(exist_ok=True)
        path.rename(folder / f"train_{path.name[0]}" / path.name)
    (folder / "train").rmdir()
    assert load_checked("openimages", tmp_path)[1].hash == hashes[0].hash
    for digit in "89abcdef":
        shutil.rmtree(folder / f"train_{digit}")
    part = load_checked("openimages", tmp_path, skip_bad_images=True)[0]
    np.testing.assert_array_equal(part.train.labels.toarray(), whole.train.labels.toarray()[:21])
    known = dict(zip(part.classes, (part.train.labels.toarray() != 0).sum(axis=0), strict=True))
    ascending = [count for names in part.class_groups.values() for count in sorted(known[name] for name in names)]
    assert ascending == sorted(ascending)
    assert list(pickle.loads(pickle.dumps(part.train.images))[1:3]) == [part.train.images[row] for row in (1, 2)]


@pytest.mark.slow
def test_openimages_loads_at_full_size_in_little_memory(tmp_path):
    positives, negatives = layouts.write_openimages(tmp_path, 3_400_000, 125_436, 5000, photos=False)
    script = (
        "import pathlib, re, sys; from plbench.data.loading import *\n"
        "from plbench.base.labels import label_counts\n"
        "dataset = with_test_note(find_readers(['openimages'])[0].read(pathlib.Path(sys.argv[1]), {}))\n"
        "peak = re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]\n"
        "print(*dataset.train.labels.shape, *list(label_counts(dataset.train.labels).values())[:2], peak)"
    )
    if sys.platform != "linux":
        pytest.skip("reads its peak memory from /proc")
    *counts, kilobytes = map(int, run_process(sys.executable, "-P", "-c", script, tmp_path).stdout.split())
    shutil.rmtree(tmp_path / "openimages")
    assert counts == [3_400_000, 5000, positives, negatives] and kilobytes < 1_200_000


def test_shapes_is_the_same_everywhere():
    dataset = read("shapes")
    assert (len(dataset.train), len(dataset.test), len(dataset.classes), len(dataset.blocks)) == (2000, 600, 24, 6)
    assert label_hash(dataset.train.labels) == "febb5dfa30f5026c" and dataset.official is None


def test_sparse_labels_are_made_canonical_and_read_like_dense_ones():
    dense = np.array([[1, 0, -1], [0, 0, 0], [0, -1, 0]])
    messy = coo_array(([-1, 0, -1, 1], ([2, 1, 0, 0], [1, 1, 2, 0])), shape=(3, 3))
    first, second = (Split(list("abc"), labels).labels for labels in (messy, coo_array(dense.astype(float))))
    assert first.dtype == np.int8 and first.nnz == 3 and label_hash(first) == label_hash(second) != label_hash(-first)
    expected = {"positives": 1, "negatives": 2, "unknown": 6, "images_without_positive": 2}
    assert label_counts(first) == label_counts(dense) == expected
    assert has_positive(first).tolist() == [True, False, False]
    assert dense_rows(first, np.array([2, 0])).tolist() == dense[[2, 0]].tolist()
    with pytest.raises(InputError, match="these hold 2"):
        Split(["a"], coo_array([[2]]))


def test_a_dataset_checks_its_blocks_and_groups():
    split = Split(["a"], [[1, -1]])
    assert Dataset(["x", "y"], split, split, {"all": ["x", "y"]}).blocks_status == "the user's"
    with pytest.raises(InputError, match="class groups name classes that the dataset lacks: z"):
        Dataset(["x", "y"], split, split, class_groups={"rare": ["z"]})
