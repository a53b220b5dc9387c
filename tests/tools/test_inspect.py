"""`plbench inspect`."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from tests import layouts
from tests.helpers import run_process
from tests.layouts import photo, write_lines, write_photos

ROWS = ["a.jpg,1,0,0,train", "b.jpg,1,1,0,train", "c.jpg,0,0,1,train", "d.jpg,1,,0,test", "e.jpg,0,,0,test"]


@pytest.fixture
def table(tmp_path):
    write_photos(tmp_path, [f"{name}.jpg" for name in "abcde"])
    write_lines(tmp_path / "blocks.csv", ["class,block", "cat,pets", "dog,pets", "$car_,things"])
    return write_lines(tmp_path / "labels.csv", ["image,cat,dog,$car_,split", *ROWS])


@pytest.fixture
def inspect(command):
    def run(*arguments):
        status, output, error = command("inspect", *arguments, "--json")
        assert status == 0, error
        return json.loads(output)

    return run


def test_a_table_with_no_empty_row_is_told_what_mends_it(tmp_path, table, command):
    assert "No row is empty of all classes" in command("inspect", table)[1]
    write_photos(tmp_path, [f"{name}.jpg" for name in "abcdef"])
    write_lines(table, ["image,cat,dog,$car_,split", *ROWS, "f.jpg,0,0,0,train"])
    status, output, _ = command("inspect", table)
    assert status == 0 and "4 training" in output and "No row is empty" not in output


def test_counts_shares_and_workload_worked_by_hand(tmp_path, table, inspect):
    costs = write_lines(tmp_path / "costs.csv", ["Class;Learning;Annotation", "cat;2;0,5", "$car_;10;4"])
    blocks = f"bdl.blocks_file={tmp_path / 'blocks.csv'}"
    report = inspect(table, "--settings", "bdl,full", "--set", blocks, "--costs", costs)
    assert (report["images"], report["classes"]) == (3, ["cat", "dog", "$car_"])
    assert (report["positives"], report["negatives"], report["unknown"]) == (4, 1, 4)
    assert (report["known_percent"], report["positive_percent"]) == pytest.approx((500 / 9, 400 / 9))
    assert (report["class_positives"], report["class_negatives"]) == ([2, 1, 1], [0, 1, 0])
    assert report["classes_without_negative"] == ["cat", "$car_"] and report["classes_without_positive"] == []
    assert report["test"]["classes_without_positive"] == ["dog", "$car_"]
    # Two annotators. One learns cat and dog and labels two images; the other learns car and labels one.
    both = {"annotators": 2, "learning_full": 2 * 13, "annotation_full": 3 * 5.5}
    assert [view["workload"] for view in report["settings"]] == [
        {**both, "learning": 3 + 10, "annotation": 2 * 1.5 + 4},
        {**both, "learning": 26, "annotation": 16.5},
    ]


def test_the_text_report_names_duplicates_and_gaps(tmp_path, table, command, inspect):
    (tmp_path / "e.jpg").write_bytes(photo(1))
    assert inspect(table)["duplicates"] == [{"train": f"{tmp_path}/b.jpg", "test": f"{tmp_path}/e.jpg"}]
    status, output, _ = command("inspect", table)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0 and "given 100.00 33.33 2 4 0 0" in lines and "cat 1 / 1 1 / 1" in lines
    assert "test split: no negative in 1 of the classes: dog" in lines and f"e.jpg = {tmp_path}/b.jpg" in output


def test_bad_images_fail_the_audit_after_its_report(tmp_path, table, command, inspect):
    (tmp_path / "a.jpg").unlink()
    (tmp_path / "b.jpg").write_text("not a photo")
    status, output, error = command("inspect", table, "--json")
    report = json.loads(output)
    assert (status, report["missing_images"], report["unreadable_images"]) == (2, 1, 1)
    assert "a.jpg" in error and "b.jpg" in error
    assert inspect(table, "--skip-bad-images")["images"] == 1
    assert inspect(table, "--no-images")["duplicates"] is None


@pytest.mark.parametrize("dataset", ["shapes", "openimages-boxable"])
def test_an_exported_mask_imports_as_the_same_mask(tmp_path, inspect, dataset):
    layouts.write_openimages(tmp_path, boxable=True)
    data = [dataset, "--data-root", tmp_path, *(["--set", "shapes.train_images=50"] * (dataset == "shapes"))]
    views = inspect(*data, "--settings", "bdl,partial", "--seeds", "3", "--export-masks", tmp_path / "masks")[
        "settings"
    ]
    files = sorted((tmp_path / "masks").iterdir())
    hashes = [inspect(*data, "--settings", "imported", "--set", f"imported.file={file}")["mask_hash"] for file in files]
    assert hashes == [view["mask_hash"] for view in views] and len(set(hashes)) == 4


def test_the_picture_shows_each_kind_of_label_in_its_share(tmp_path, table, inspect):
    blocks = f"bdl.blocks_file={tmp_path / 'blocks.csv'}"
    inspect(table, "--settings", "bdl", "--set", blocks, "--picture", tmp_path / "new" / "matrix.png")
    pixels = np.asarray(Image.open(tmp_path / "new" / "matrix.png").convert("RGB"))
    areas = np.array([(pixels == colour).all(axis=2).sum() for colour in [(214, 39, 40), (59, 111, 182), (220,) * 3]])
    assert 9 * areas / areas.sum() == pytest.approx([4, 1, 4], abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--picture", "matrix.doc"], "Bad --picture"),
        (["--seeds", "0,1"], "one seed"),
        (["--set", "epochs=3"], "no effect"),
        (["--set", "labels.test_share=20"], "should be less than 1"),
        (["--set", "labels.ignore=age"], "no column 'age'"),
        (["--settings", "imported"], "--set imported.file="),
        (["--costs", "nowhere.csv"], "Cannot read nowhere.csv"),
    ],
)
def test_bad_arguments(table, command, arguments, message):
    status, output, error = command("inspect", table, *arguments)
    assert (status, output) == (2, "") and message in error


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["class;learning", "cat;-1"], "row 2, column 'learning': '-1' is not a cost"),
        (["class;learning", "cat;nan"], "is not a cost"),
        (["class;learning", "cat;1,250"], "two readings"),
        (["class;learning", "cat;1.250"], "two readings"),
        (["class;learning"], "holds no cost"),
        (["class,learning", "cat,1,5"], "more cells"),
        (["class,learning", "cat,1", "Cat,2"], "conflicts with row 2"),
        (["class,learning,anotation", "cat,1,2"], "takes the columns"),
        (["class,learning", "cow,1"], "row 2: Unknown class 'cow'"),
    ],
)
def test_bad_costs(tmp_path, table, command, lines, message):
    status, _, error = command("inspect", table, "--costs", write_lines(tmp_path / "costs.csv", lines))
    assert status == 2 and message in error


def test_an_audit_of_dense_labels_waits_for_neither_torch_nor_scipy():
    script = (
        "import sys; from plbench.tools.cli import main\n"
        "main(['inspect', 'shapes', '--settings', 'bdl', '--set', 'shapes.train_images=9'])\n"
        "print({'torch', 'scipy'} & set(sys.modules))"
    )
    assert run_process(sys.executable, "-P", "-c", script).stdout.endswith("set()\n")
