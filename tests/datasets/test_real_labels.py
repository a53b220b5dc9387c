"""The readers on real label files, laid out as their publishers do."""

import csv
import gzip
import json
import shutil
import tarfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest

import plbench
from plbench.base.labels import label_counts
from plbench.data.settings import SETTINGS
from tests import layouts
from tests.layouts import read, write_lines


@pytest.fixture
def formats(shared):
    return shared / "data" / "formats"


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")


def full_coco(formats, root):
    train, test = (dict(np.load(formats / f"coco2014/{split}2014_labels.npz")) for split in ("train", "val"))
    ids = [split["image_ids"].tolist() for split in (train, test)]
    names, categories = train["classes"].tolist(), train["category_ids"].tolist()
    layouts.write_coco(root, "2014", names, train["labels"], test["labels"], categories, ids, photos=False)


def full_voc2012(formats, root):
    unpack(formats / "voc/voc2012-imagesets.tar.gz", root)


def full_nuswide(formats, root):
    folder = root / "nuswide"
    unpack(formats / "nuswide/TrainTestLabels.tar.gz", folder)
    shutil.copy(formats / "nuswide/Concepts81.txt", folder)
    write_lines(folder / "ImageList/TrainImagelist.txt", (f"made-up\\{row}.jpg" for row in range(161_789)))
    names = gzip.decompress((formats / "nuswide/TestImagelist.txt.gz").read_bytes())
    (folder / "ImageList/TestImagelist.txt").write_bytes(names)


@pytest.mark.parametrize(
    ("name", "lay_out"),
    [
        ("voc2012", full_voc2012),
        pytest.param("coco2014", full_coco, marks=pytest.mark.slow),
        pytest.param("nuswide", full_nuswide, marks=pytest.mark.slow),
    ],
)
def test_bdl_on_the_full_labels_gives_the_expected_shares(tmp_path, command, shared, formats, name, lay_out):
    lay_out(formats, tmp_path)
    expected = json.loads((shared / "data/blocks.json").read_text())[name]
    status, output, _ = command("inspect", name, "--data-root", tmp_path, "--settings", "bdl", "--no-images", "--json")
    report, measured = json.loads(output), expected["measured"]
    assert status == 0 and report["official"] is True and report["images"] == measured["images"]
    for share in ("known_percent", "positive_percent"):
        assert report[share] == pytest.approx(measured[share], abs=3 * measured[f"{share}_sd"] + 0.001)
    assert report["positives"] + report["negatives"] == pytest.approx(measured["known"], rel=0.01)
    assert report["positives"] == pytest.approx(measured["positive"], rel=0.005)
    assert report["setting_notes"] == [f"{expected['paper']['blocks']} blocks ({expected['status']})"]
    assert read(name, tmp_path).blocks == expected["blocks"]


@pytest.mark.slow
def test_the_hill_and_splc_splits_import(tmp_path, formats):
    full_coco(formats, tmp_path)
    dataset = read("coco2014", tmp_path)
    assert [label_counts(split.labels)["positives"] for split in (dataset.train, dataset.test)] == [241_035, 116_592]
    for name, positives in {"0.75left": 181_422, "0.4left": 96_251, "singlelabel": 82_081}.items():
        file = formats / f"coco2014/coco_train_{name}.txt.gz"
        counts = label_counts(SETTINGS.get("imported").hide(dataset, None, 0, {"file": str(file)}))
        assert (counts["positives"], counts["negatives"], counts["images_without_positive"]) == (positives, 0, 0)


def test_voc2007_has_its_official_counts(tmp_path, formats):
    unpack(formats / "voc/voc2007-imagesets.tar.gz", tmp_path)
    dataset = read("voc2007", tmp_path)
    assert (len(dataset.train), len(dataset.test), dataset.official, list(dataset.notes)) == (5011, 4952, True, [])
    flags = (tmp_path / "VOCdevkit/VOC2007/ImageSets/Main/person_test.txt").read_text().split()[1::2]
    assert (dataset.test.labels[:, dataset.classes.index("person")] == 1).sum() == flags.count("1")


@pytest.mark.slow
def test_the_voc_lists_agree_with_the_annotations(tmp_path, shared):
    unpack(shared / "data/voc-subset.tar", tmp_path)
    for name in ("voc2007", "voc2012"):
        dataset, *_ = layouts.load_checked(name, tmp_path)
        for image, row in zip(dataset.test.images, dataset.test.labels, strict=True):
            tree = ElementTree.parse(image.replace("JPEGImages", "Annotations").replace(".jpg", ".xml"))
            easy = {item.findtext("name") for item in tree.findall("object") if item.findtext("difficult") != "1"}
            assert {dataset.classes[column] for column in np.flatnonzero(row == 1)} == easy


@pytest.mark.slow
def test_nuswide_gives_the_real_labels_and_counts_what_it_drops(tmp_path, formats):
    full_nuswide(formats, tmp_path)
    dataset, truth = read("nuswide", tmp_path), np.load(formats / "nuswide/labels.npz")
    for split, rows in ((dataset.train, truth["train"]), (dataset.test, truth["test"])):
        np.testing.assert_array_equal(split.labels == 1, rows[rows.any(axis=1)])
    assert dataset.notes == ["36,340 training and 23,961 test images with no positive were dropped"]
    assert dataset.test.images[0].startswith(f"{tmp_path}/nuswide/Flickr/actor/")


@pytest.mark.slow
def test_the_nuswide_csv_holds_hills_validation_split_and_is_not_official(tmp_path, formats):
    lines = gzip.decompress((formats / "nuswide/nus_val.txt.gz").read_bytes()).decode().splitlines()
    truth = np.zeros((len(lines), 81), bool)
    for row, line in enumerate(lines):
        truth[row, list(map(int, line.split(",")[1].split()))] = True
    layouts.write_nuswide_csv(tmp_path, truth[:5], truth, [line.split(",")[0] for line in lines])
    dataset = read("nuswide", tmp_path)
    assert dataset.classes == (formats / "nuswide/Concepts81.txt").read_text().split()
    np.testing.assert_array_equal(dataset.test.labels == 1, truth)
    assert len(dataset.test) == 50_720 and dataset.official is False


def test_vg200_takes_the_public_lists(tmp_path, formats):
    folder = Path(shutil.copytree(formats / "vg200", tmp_path / "vg200", copy_function=shutil.copyfile))
    folder.chmod(0o755)
    names = [name for path in folder.iterdir() for name in path.read_text().split()]
    present = {name: [int(name[:-4]) % 200] for name in names} | {"2360596.jpg": []}
    write_lines(folder / "vg_category_200_labels_index.json", [json.dumps(present)])
    dataset = read("vg200", tmp_path)
    assert (len(dataset.train), len(dataset.test), dataset.official) == (82_903, 10_000, True)
    assert dataset.test.images[0].endswith("VG_100K/2328403.jpg") and dataset.test.labels[0].argmax() == 3
    assert "98,249" in dataset.notes[0]


def test_openimages_reads_the_v3_files(tmp_path, formats):
    source, release = formats / "openimages/v3", tmp_path / "openimages/2017_11"
    for split in ("train", "test"):
        (release / split).mkdir(parents=True)
        shutil.copy(source / "annotations-human.head.csv", release / split / "annotations-human.csv")
    for name in ("class-descriptions.csv", "classes-trainable.txt"):
        shutil.copy(source / name, release)
    dataset, trainable = read("openimages", tmp_path), (source / "classes-trainable.txt").read_text().split()
    rows = csv.DictReader((source / "annotations-human.head.csv").read_text().splitlines())
    expected = {row["LabelName"]: 2 * int(row["Confidence"]) - 1 for row in rows if row["LabelName"] in trainable}
    (labels,) = dataset.train.labels.toarray()
    assert {trainable[column]: labels[column] for column in np.flatnonzero(labels)} == expected
    assert dataset.classes[trainable.index("/m/07j7r")] == "Tree" and len(set(dataset.classes)) == 5000
    assert sum(name.startswith("Jaguar (/m/") for name in dataset.classes) == 2
    assert [len(names) for names in dataset.class_groups.values()] == [1000] * 5


def test_the_boxable_hierarchy_gives_76_blocks_over_538_classes(tmp_path, formats):
    source = formats / "openimages"
    for name in ("class-descriptions-boxable.csv", "bbox_labels_600_hierarchy.json"):
        shutil.copy(source / name, tmp_path)
    for split in ("train", "test"):
        table = tmp_path / f"{split}-annotations-human-imagelabels-boxable.csv"
        shutil.copy(source / "v3/annotations-human.head.csv", table)
    dataset = read("openimages-boxable", tmp_path)
    assert (len(dataset.blocks), len(dataset.classes), dataset.blocks_status) == (76, 538, "reconstructed")
    assert sorted(name for block in dataset.blocks.values() for name in block) == sorted(dataset.classes)
    assert set(dataset.blocks["Toy"]) == {"Toy", "Doll", "Balloon", "Dice", "Flying disc", "Kite", "Teddy bear"}
    assert dataset.train.labels[0, dataset.classes.index("Tree")] == 1
    assert "68 over 520" in dataset.notes[0] and dataset.official is False


def test_a_chexpert_table_needs_its_values_and_other_columns_named(tmp_path, formats):
    header = (formats / "chexpert/header.csv").read_text().strip()
    rows = [f"p{row}/view1.jpg,Female,68,Frontal,AP,1.0,0.0,-1.0{',' * 11}" for row in range(5)]
    table, others = write_lines(tmp_path / "chexpert.csv", [header, *rows]), "Sex,Age,Frontal/Lateral,AP/PA"
    with pytest.raises(plbench.InputError, match=r"(?s)row 2, column 'Sex'.*--set chexpert\.ignore"):
        read(table)
    with pytest.raises(plbench.InputError, match="--label-values 1,0,-1"):
        read(table, ignore=others)
    assert read(table, label_values="1,0,-1", ignore=others).train.labels[0].tolist() == [1, -1, *[0] * 12]


@pytest.mark.slow
def test_a_european_spreadsheet_of_coco_gives_the_leaderboard_of_its_clean_form(tmp_path, command, shared):
    unpack(shared / "data/coco2014-subset.tar", tmp_path)
    coco = read("coco2014", tmp_path)
    assert (len(coco.train), len(coco.test), label_counts(coco.train.labels)["positives"]) == (4948, 1220, 14_486)
    labels = coco.train.labels[:400] * (np.random.default_rng(0).random((400, 80)) < 0.5)
    images = [Path(image).relative_to(tmp_path).as_posix() for image in coco.train.images[:400]]
    forms = {
        "clean": (",", "/", ["", "1", "0"], "", "\n", "utf-8"),
        "european": (";", "\\", ["", "1,0", "0,0"], "Übersicht der Bilder;;\r\n;;\r\n", "\r\n", "cp1252"),
    }
    results = []
    for form, (separator, slash, words, title, end, encoding) in forms.items():
        lines = [["image", *coco.classes]]
        lines += [
            [name.replace("/", slash), *(words[x] for x in row)] for name, row in zip(images, labels, strict=True)
        ]
        table, out = tmp_path / form / "labels.csv", tmp_path / form / "runs"
        table.parent.mkdir()
        table.write_bytes((title + end.join(map(separator.join, lines))).encode(encoding))
        report = json.loads(command("inspect", table, "--data-root", tmp_path, "--json")[1])
        assert report["positives"] + report["test"]["positives"] == (labels == 1).sum()
        data = ["--datasets", table, "--data-root", tmp_path, "--out", out]
        assert command("run", "--methods", "an,ai", *data, "--recipe", "demo", "--set", "epochs=1")[0] == 0
        results.append((report, command("leaderboard", out)[1], plbench.load_results(out)["mAP"].tolist()))
    assert results[0] == results[1] and "partly labelled" in results[0][1] and "given" in results[0][1]
