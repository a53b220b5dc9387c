"""Joining tables, and copies of a photo within one table."""

import json
from pathlib import Path

import pytest

from tests.layouts import load_checked, photo, read, write_lines, write_photos
from tests.table.test_reader import held_out, rows_of
from tests.tables import rows_in


@pytest.fixture
def tables(tmp_path):
    """Photos 0 to 3 in one folder, and 2 to 5 under the names 0 to 3 in another."""

    def write(birds, mammals):
        write_photos(tmp_path / "a", [f"{row}.jpg" for row in range(4)])
        write_photos(tmp_path / "b", [f"{row}.jpg" for row in range(4)], first=2)
        return [
            write_lines(path, text.split())
            for path, text in ((tmp_path / "a/birds.csv", birds), (tmp_path / "b/mammals.csv", mammals))
        ]

    return write


def test_classes_match_by_name_and_photos_by_content(tmp_path, tables, command):
    inputs = tables(
        "image,owl,red_fox 0.jpg,1,0 1.jpg,0, 2.jpg,1,1 3.jpg,0,0",
        "image,tags 0.jpg,Red_Fox 1.jpg,Red_Fox;owls 2.jpg,owls 3.jpg,",
    )
    out = tmp_path / "new" / "all.csv"
    status, _, message = command("join", *inputs, "--out", out, "--set", "mammals.blank=negative")
    assert status == 0 and "'owl' and 'owls' stay two classes" in message and "disagree on 1 label" in message
    assert out.read_text().split() == [
        "image,owl,red_fox,owls",
        *("../a/0.jpg,1,0,", "../a/1.jpg,0,,", "../a/2.jpg,1,1,0", "../a/3.jpg,0,?,1"),
        *("../b/2.jpg,,0,1", "../b/3.jpg,,0,0"),
    ]
    conflicts = [list(row.values())[:4] for row in rows_in(out.with_name("all.conflicts.csv"))]
    assert conflicts == [
        ["../a/3.jpg", "red_fox", label, str(path)] for label, path in zip(("absent", "present"), inputs, strict=True)
    ]
    dataset, *_ = load_checked(out)
    assert len(dataset.train) + len(dataset.test) == 6

    inputs[0].write_text(inputs[0].read_text().replace("3.jpg,0,0", "3.jpg,0,1"))
    assert command("join", *inputs, "--out", out)[0] == 0 and not out.with_name("all.conflicts.csv").exists()


def test_test_rows_stay_and_groups_that_share_a_photo_become_one(tmp_path, tables, command):
    inputs = tables(
        "image,owl,split,group 0.jpg,1,train,p 1.jpg,0,train,q 2.jpg,1,train,q 3.jpg,0,test,r",
        "image,fox,split,group 0.jpg,1,val,x 1.jpg,0,train,y 2.jpg,1,train,x 3.jpg,0,train,z",
    )
    assert command("join", *inputs, "--out", tmp_path / "all.csv")[0] == 0
    assert [row["group"] for row in rows_in(tmp_path / "all.csv")] == [*"pqqrqz"]
    dataset, *_ = load_checked(tmp_path / "all.csv")
    assert list(dataset.test.images) == [f"{tmp_path}/a/{row}.jpg" for row in (2, 3)]
    assert list(dataset.train.images) == [f"{tmp_path}/a/0.jpg", f"{tmp_path}/b/3.jpg"]


def test_a_saved_split_is_kept_and_a_table_with_none_gets_test_rows(tmp_path, tables, command):
    inputs = tables("image,owl 0.jpg,1 1.jpg,0 2.jpg,1", "image,fox 1.jpg,0 2.jpg,1 3.jpg,1")
    saved = {"version": 1, "test": ["1.jpg"], "train": ["0.jpg", "2.jpg"]}
    (tmp_path / "a/birds.split.json").write_text(json.dumps(saved))
    assert command("join", *inputs, "--out", tmp_path / "all.csv")[0] == 0
    sides = [row["split"] for row in rows_in(tmp_path / "all.csv")]
    assert sides[:3] == ["train", "test", "train"] and set(sides[4:]) == {"train", "test"}


def test_no_input_or_edited_file_is_replaced(tmp_path, tables, command):
    inputs = tables("image,owl 0.jpg,1 2.jpg,0", "image,owl 0.jpg,1 3.jpg,0")
    out, mine = tmp_path / "all.csv", write_lines(tmp_path / "mine.csv", ["image,cat", "a.jpg,1"])
    (tmp_path / "link.csv").symlink_to(inputs[0])
    assert command("join", *inputs, "--out", out)[0] == command("join", *inputs, "--out", out)[0] == 0
    assert "one of the tables" in command("join", out, inputs[0], "--out", out)[2]
    (tmp_path / "all.conflicts.csv").write_text("image,decided\n")
    assert "is kept" in command("join", *inputs, "--out", out)[2]
    (tmp_path / "all.conflicts.csv").unlink()
    out.write_text(out.read_text().replace("?", "1"))
    for path in (out, mine, inputs[1], tmp_path / "link.csv"):
        before = path.read_bytes()
        assert command("join", *inputs, "--out", path)[0] == 2 and path.read_bytes() == before


@pytest.mark.parametrize(
    ("mammals", "cause"), [("image,fox 9.jpg,1", "missing"), ("image,tags 0.jpg,split 1.jpg,fox", "Rename")]
)
def test_what_cannot_be_joined_writes_nothing(tmp_path, tables, command, mammals, cause):
    status, _, message = command("join", *tables("image,owl 0.jpg,1", mammals), "--out", tmp_path / "all.csv")
    assert status == 2 and cause in message and not (tmp_path / "all.csv").exists()


def test_copies_in_one_table_join_their_labels(tmp_path, command):
    write_photos(tmp_path, [f"{name}.jpg" for name in "abcd"])
    for number, name in enumerate("wxyz"):
        (tmp_path / f"{name}.jpg").write_bytes(photo(number))
    rows = ["a.jpg,1,,train", "w.jpg,,1,train", "b.jpg,0,,train", "x.jpg,,1,test", "c.jpg,1,,train", "y.jpg,0,1,train"]
    path = write_lines(tmp_path / "t.csv", ["image,cat,dog,split", *rows, "d.jpg,1,,train", "z.jpg,1,,train"])
    dataset = read(path)
    apart = {"c.jpg": [1, 0], "y.jpg": [-1, 1], "d.jpg": [1, 0], "z.jpg": [1, 0]}  # in conflict, or with nothing to add
    assert rows_of(dataset) == {"a.jpg": [1, 1], "x.jpg": [-1, 1], **apart} and held_out(dataset) == {"x.jpg"}
    assert rows_of(read(path, blank="negative"))["a.jpg"] == [1, 1]
    review = write_lines(tmp_path / "r.csv", ["image,class,current,suggested,accept", "a.jpg,dog,present,absent,yes"])
    assert command("merge", path, review, "--out", tmp_path / "u.csv")[0] == 0
    merged = read(tmp_path / "u.csv")
    assert rows_of(merged)["a.jpg"] == [1, -1] and "w.jpg" not in {Path(image).name for image in merged.train.images}
