"""Merging a review into a table: the copy differs from the original in the accepted labels alone."""

import codecs
import csv
import json

import numpy as np
import openpyxl
import pytest

from plbench.review.review_table import Line, read_review, write_review
from tests.layouts import read
from tests.table.test_reader import held_out, rows_of

HEADER = "image,class,current,suggested,score,split,accept\n"
REVIEW = HEADER + (
    "b.jpg,cat,unknown,present,0.9,train,yes\n"
    "c.jpg,dog,present,absent,0.1,train,yes\n"
    "a.jpg,dog,unknown,present,0.8,train,no\n"
    "c.jpg,cat,unknown,present,0.7,train,\n"
)
WIDE = "image,cat,dog\na.jpg,1,\nb.jpg,,1\nc.jpg,,1\nd.jpg,0,1\n"
MERGED = "image,cat,dog\na.jpg,1,\nb.jpg,1,1\nc.jpg,,0\nd.jpg,0,1\n"


@pytest.fixture
def merge(tmp_path, command):
    def run(table, review=REVIEW, *flags, status=0):
        """The copy's bytes, and the messages."""
        for name, content in (("labels.csv", table), ("review.csv", review)):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        before, out = (tmp_path / "labels.csv").read_bytes(), tmp_path / "new.csv"
        out.unlink(missing_ok=True)
        found, _, message = command("merge", tmp_path / "labels.csv", tmp_path / "review.csv", "--out", out, *flags)
        assert found == status and out.exists() == (status == 0), message
        assert (tmp_path / "labels.csv").read_bytes() == before
        return out.read_bytes() if status == 0 else None, message

    return run


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (WIDE, MERGED),
        (
            'sep=;\r\nMine\r\n\r\nid;Image;Cat;Dog;notes\r\n1;a.jpg;WAHR;;"x;\r\n""y"""\r\n2;b.jpg;?;WAHR;"=1+1"\r\n'
            '3; c.jpg;;WAHR;5" wide\r\n# end',
            'sep=;\r\nMine\r\n\r\nid;Image;Cat;Dog;notes\r\n1;a.jpg;WAHR;;"x;\r\n""y"""\r\n2;b.jpg;WAHR;WAHR;=1+1\r\n'
            '3;c.jpg;;FALSCH;"5"" wide"\r\n# end',
        ),
        (
            "image\tdog\tcat\na.jpg\t\t1.0\nb.jpg\t1.0\nc.jpg\t1.0\t\n./c.jpg\t1.0\nd.jpg\t-1.0\n",
            "image\tdog\tcat\na.jpg\t\t1.0\nb.jpg\t1.0\t1.0\nc.jpg\t-1.0\t\n./c.jpg\t-1.0\nd.jpg\t-1.0\n",
        ),
        (
            '"image","cat","dog"\n"a.jpg","Yes",""\n"b.jpg","","Yes"\n"c.jpg","","Yes"\n',
            '"image","cat","dog"\n"a.jpg","Yes",""\n"b.jpg","Yes","Yes"\n"c.jpg","","No"\n',
        ),
        (
            "image,class,value,by,group\na.jpg,Cat,yes,Al,x\nb.jpg,dog,yes,Bo,y\nc.jpg,dog,yes,Cy,z",
            "image,class,value,by,group\na.jpg,Cat,yes,Al,x\nb.jpg,dog,yes,Bo,y\nc.jpg,dog,no,Cy,z\nb.jpg,Cat,yes,,y",
        ),
        (
            "image,class,value\na.jpg,cat,1\nb.jpg,cat,\nc.jpg,dog,1\n",
            "image,class,value\na.jpg,cat,1\nb.jpg,cat,1\nc.jpg,dog,0\n",
        ),
        (
            'image,tags,absent\na.jpg,"cat, owl",\nb.jpg,dog,\nc.jpg,"Dog, owl",emu\n',
            'image,tags,absent\na.jpg,"cat, owl",\nb.jpg,"dog, cat",\nc.jpg,owl,"emu, Dog"\n',
        ),
        (
            "image,tags\na.jpg,cat|owl\nb.jpg,NA\nc.jpg,dog\n",
            "image,tags\na.jpg,cat|owl\nb.jpg,cat\nc.jpg,\n",
        ),
        (
            "image,tags\na.jpg,cat,owl\nb.jpg,dog\nc.jpg,dog,owl\n",
            "image,tags\na.jpg,cat,owl\nb.jpg,dog,cat\nc.jpg,owl,\n",
        ),
        (
            'image,tags\na.jpg,[\'cat\']\nb.jpg,"[""lamb\'s""]"\nc.jpg,[\'dog\']\n',
            'image,tags\na.jpg,[\'cat\']\nb.jpg,"[""lamb\'s"", \'cat\']"\nc.jpg,[]\n',
        ),
        (
            "image,tags\na.jpg,cat\nb.jpg,dog\nc.jpg,dog\nd.jpg,cat dog\ne.jpg,dog\n",
            "image,tags\na.jpg,cat\nb.jpg,dog cat\nc.jpg,\nd.jpg,cat dog\ne.jpg,dog\n",
        ),
        (
            "image,label\na.jpg,cat\nb.jpg,dog\nc.jpg,dog\n",
            "image,label\na.jpg,cat\nb.jpg,dog\nc.jpg,\nb.jpg,cat\n",
        ),
    ],
)
def test_only_the_accepted_cells_change(merge, before, after):
    assert merge(before)[0].decode() == after


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "cp1252"),
    ],
)
def test_the_encoding_stays(merge, mark, encoding):
    before, after = (mark + text.replace("d.jpg", "é.jpg").encode(encoding) for text in (WIDE, MERGED))
    assert merge(before)[0] == after


def test_the_tables_own_values_and_options_hold(merge):
    table = "image,Age,cat,dog\na.jpg,3,x,-\nb.jpg,4,-,x\nc.jpg,5,-,x\n"
    copy, _ = merge(table, REVIEW, "--label-values", "x,o,-", "--set", "labels.ignore=Age")
    assert copy.decode() == "image,Age,cat,dog\na.jpg,3,x,-\nb.jpg,4,x,x\nc.jpg,5,-,o\n"


def test_unanswered_and_rejected_rows_count_only_when_asked(merge):
    assert merge(WIDE, REVIEW, "--accept-all")[0].decode() == MERGED.replace("c.jpg,,", "c.jpg,1,")
    assert merge(WIDE, REVIEW, "--rejected-as-absent")[0].decode() == MERGED.replace("a.jpg,1,", "a.jpg,1,0")
    assert merge(WIDE, HEADER + "c.jpg,dog,present,absent,0,train,no", "--rejected-as-absent")[0].decode() == WIDE


def test_a_review_as_a_spreadsheet_saved_it(merge):
    review = (
        "\ufeffChecked on Monday;;;;;\r\nAccept;Image;Class;Current;Suggested;Score;my notes\r\n"
        "WAHR;C.JPG;Dog;present;absent;0,1;sure\r\n;;;;;\r\n ok ;b.jpg;cat;unknown;present;0,9;\r\n"
    )
    assert merge(WIDE, review)[0].decode() == MERGED
    numbered = "image,cat\n007,\n008,1\n"
    assert merge(numbered, HEADER + "7,cat,unknown,present,1,train,1")[0] == b"image,cat\n007,1\n008,1\n"


def test_a_later_label_of_the_users_stands(merge):
    table = WIDE.replace("b.jpg,,", "b.jpg,0,")
    copy, message = merge(table)
    assert copy.decode() == MERGED.replace("b.jpg,1,", "b.jpg,0,") and "Rows left out: 2" in message


def test_changing_test_rows_is_warned_of(merge):
    assert "flatter" not in merge(WIDE)[1] and "2 changes" in merge(WIDE, REVIEW.replace("train", "test"))[1]


@pytest.mark.parametrize(
    ("table", "review", "flags", "expected"),
    [
        (WIDE, REVIEW.replace("yes", "").replace("no\n", "\n"), [], "--accept-all"),
        (WIDE, REVIEW.replace("no\n", "maybe\n"), [], "row 4, column 'accept': 'maybe'"),
        (WIDE, REVIEW.replace("b.jpg", "z.jpg"), [], "row 2, column 'image'"),
        (WIDE, REVIEW.replace("b.jpg,cat", "b.jpg,cow"), [], "no class 'cow'"),
        (WIDE, REVIEW + "b.jpg,cat,unknown,present,0.9,train,no\n", [], "row 2 gives another answer"),
        (WIDE, REVIEW.replace("0.9", "0,9").replace("train,yes", ",yes"), [], "more cells than the header"),
        (WIDE, WIDE, [], "no column `class`"),
        ("image,tags\na.jpg,cat\nb.jpg,dog\nc.jpg,dog\n", REVIEW, ["--rejected-as-absent"], "column `absent`"),
        (WIDE, REVIEW, ["--set", "epochs=3"], "Unknown option of labels 'epochs'"),
        # Without its only comma, the table would be read as two tags a cell.
        (
            'image,tags\na.jpg,hot dog\nb.jpg,hot\nc.jpg,"dog,hot"\nd.jpg,dog\n',
            HEADER + "c.jpg,dog,present,absent,0,train,yes",
            [],
            "tag_separator",
        ),
    ],
)
def test_bad_input_writes_nothing(merge, table, review, flags, expected):
    assert expected in merge(table, review, *flags, status=2)[1]


def test_no_file_is_replaced_and_the_split_stays(tmp_path, merge, command):
    merge(WIDE)
    table, review = tmp_path / "labels.csv", tmp_path / "review.csv"
    for out in (table, review, tmp_path / "new.csv", tmp_path / "other.xlsx"):
        assert command("merge", table, review, "--out", out)[0] == 2
    assert table.read_text() == WIDE and review.read_text() == REVIEW
    split = {"version": 1, "test": ["a.jpg", "b.jpg", "d.jpg"], "train": ["c.jpg"]}
    (tmp_path / "labels.split.json").write_text(json.dumps(split))
    merge(WIDE)
    assert held_out(read(tmp_path / "new.csv")) == set(split["test"])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
def test_names_stay_text_from_the_review_to_a_workbook(tmp_path, command, suffix):
    book = openpyxl.Workbook()
    book.active.title, book.active["A1"] = "About", "Read me"
    page = book.create_sheet("Labels")
    for row in (["image", "class", "value", "notes"], ["@a.jpg", "=SUM(1)", True, "=1+1"], ["-é, b.jpg", "dog", False]):
        page.append(row)
    page["B2"].data_type, page["A1"].font = "s", openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "labels.xlsx")
    review = tmp_path / f"review.{suffix}"
    lines = [
        Line("-é, b.jpg", "=SUM(1)", 0, 1, 0.9, "train", "/b.jpg"),
        Line("@a.jpg", "dog", 0, 1, 0.8, "train", None),
    ]
    write_review(review, lines)
    if suffix == "xlsx":
        written = openpyxl.load_workbook(review).active
        assert written["B2"].data_type == "s" and written["A2"].hyperlink.target == "file:///b.jpg"
    else:
        assert read_review(review)[1][0][1:3] == ("'-é, b.jpg", "'=SUM(1)")
    assert command("merge", tmp_path / "labels.xlsx", review, "--accept-all", "--out", tmp_path / "new.xlsx")[0] == 0
    copy = openpyxl.load_workbook(tmp_path / "new.xlsx")
    assert list(copy["Labels"].values)[3:] == [("-é, b.jpg", "=SUM(1)", True, None), ("@a.jpg", "dog", True, None)]
    page = copy["Labels"]
    assert [page[place].data_type for place in ("B2", "B4", "C4", "D2")] == ["s", "s", "b", "f"]
    assert page["A1"].font.bold and copy["About"]["A1"].value == "Read me"


def test_a_row_added_to_a_workbook_spares_a_comment_below_the_table(tmp_path, command):
    book, rows = openpyxl.Workbook(), [("image", "class", "value"), ("a.jpg", "cat", 1), ("b.jpg", "dog", 0)]
    for row in (*rows, ["# checked on Monday"]):
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    write_review(tmp_path / "review.csv", [Line("b.jpg", "cat", 0, 1, 0.9, "train", None)])
    flags = "--accept-all", "--out", tmp_path / "new.xlsx"
    assert command("merge", tmp_path / "labels.xlsx", tmp_path / "review.csv", *flags)[0] == 0
    copy = list(openpyxl.load_workbook(tmp_path / "new.xlsx").active.values)
    assert copy == [*rows, ("# checked on Monday", None, None), ("b.jpg", "cat", 1)]


@pytest.mark.parametrize("seed", range(12))
def test_any_changes_to_any_layout_are_read_back(tmp_path, command, seed):
    rng = np.random.default_rng(seed)
    classes, (before, after) = ["cat", "hot dog", 'the "owl"'], rng.integers(-1, 2, (2, 12, 3))
    before[:2], after[:2] = [[1], [-1]], 0
    before[:, 0] |= 1  # so that a long table names every image
    names, words = [f"{row}; x.jpg" for row in range(12)], {1: "present", -1: "absent", 0: ""}
    places = [(row, column) for row in range(12) for column in range(3)]

    def tags(row, label):
        return ";".join(name for name, value in zip(classes, row, strict=True) if value == label)

    rows = [
        [["image", *classes], *([name, *map(words.get, row)] for name, row in zip(names, before, strict=True))],
        [["image", "class", "value"], *([names[r], classes[c], before[r, c]] for r, c in places if before[r, c])],
        [["image", "tags", "absent"], *([n, tags(o, 1), tags(o, -1)] for n, o in zip(names, before, strict=True))],
    ][seed % 3]
    table = tmp_path / f"labels.{'xlsx' if seed % 4 == 3 else 'csv'}"
    if table.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(table)
    else:
        with table.open("w", newline="") as file:
            csv.writer(file, delimiter=",;\t"[seed % 4]).writerows(rows)
    lines = [
        Line(names[r], classes[c], before[r, c], after[r, c], 0.5, "train", None) for r, c in places if after[r, c]
    ]
    write_review(tmp_path / "review.csv", lines)
    out = table.with_stem("new")
    assert command("merge", table, tmp_path / "review.csv", "--accept-all", "--out", out)[0] == 0
    assert rows_of(read(out)) == dict(zip(names, np.where(after, after, before).tolist(), strict=True))
