"""A user's table: its layouts, its refusals, and its split."""

import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import plbench
from plbench import InputError
from plbench.base.labels import dense_rows, is_sparse
from plbench.data.loading import find_readers
from plbench.table.sheet import LIMITS
from tests.layouts import load_checked, photo, read, write_lines, write_photos

WIDE = "image,cat,traffic light,split\na.jpg,1,0,train\nb.jpg,,1,train\nc.jpg,0,1,test"
EXPECTED = {"a.jpg": [1, -1], "b.jpg": [0, 1], "c.jpg": [-1, 1]}


@pytest.fixture
def table(tmp_path):
    return lambda text, name="labels.csv": write_lines(tmp_path / name, text.split("\n"))


def rows_of(dataset):
    return {
        Path(image).name: row.tolist()
        for split in (dataset.train, dataset.test)
        for image, row in zip(split.images, dense_rows(split.labels, slice(None)), strict=True)
    }


def held_out(dataset):
    return {Path(image).name for image in dataset.test.images}


@pytest.mark.parametrize(
    "text",
    [
        WIDE,
        "sep=;\nMy labels, 2024;;\n;;\n IMAGE ; cat ;traffic  light;Split;\nc.jpg;FALSCH;WAHR;TEST;\n\n"
        "a.jpg;1,0;no;Train\nb.jpg;?;'1;training",
        ",id,Bild,cat,traffic light,notes\n0,7,a.jpg,1.0,0.0,\n1,8,b.jpg,NaN,1.0,blurred\n2,9,c.jpg,0.0,1.0,",
        "image\tcat\ttraffic light\na.jpg\t1\n./a.jpg\t1\t-1\nb.jpg\t\t1\nimage\tcat\ttraffic light\n"
        "c.jpg\t-1\t1\n# end\n```",
        "image,class,value,annotator\na.jpg,cat,1,x\na.jpg,Traffic Light,0,x\nb.jpg,traffic light,yes,y\nb.jpg,cat,,y\n"
        "c.jpg,cat,0,x\nc.jpg,traffic light,1,x\nc.jpg,traffic light,TRUE,y",
        "image,tags,absent\na.jpg,cat,traffic light\nb.jpg,\"['traffic light']\",\nc.jpg,traffic light;,cat",
    ],
)
def test_forms_of_one_table_read_alike(table, text):
    dataset = read(table(text))
    assert dataset.classes == ["cat", "traffic light"] and rows_of(dataset) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "options", "classes"),
    [
        (['"cat, dog"', "dog|owl", ""], {}, ["cat", "dog", "owl"]),
        (["cat,dog", "dog;owl", "[]"], {}, ["cat", "dog", "owl"]),
        (['"[""Lemon, lime"", ""Lamb\'s""]"', "[]", "[]"], {}, ["Lamb's", "Lemon, lime"]),
        (["cat dog", "cat", "dog"], {}, ["cat", "dog"]),
        (["hot dog", "dog", "traffic light"], {}, ["dog", "hot dog", "traffic light"]),
        (["red disc", "red cross", "blue disc"], {"tag_separator": ","}, ["blue disc", "red cross", "red disc"]),
        (["red disc", "red cross", "blue disc"], {"tag_separator": "space"}, ["blue", "cross", "disc", "red"]),
        (["cat;dog", "cat.;ｄｏｇ", "NA"], {}, ["cat", "dog"]),
        (["0", "1;2", "1"], {}, ["0", "1", "2"]),
    ],
)
def test_tags_are_told_apart(table, cells, options, classes):
    dataset = read(table("image,tags\n" + "\n".join(f"{row}.jpg,{cell}" for row, cell in enumerate(cells))), **options)
    assert dataset.classes == classes and len(rows_of(dataset)) == 3
    assert min(map(min, rows_of(dataset).values())) == 0  # what is not listed is unknown


def test_a_class_may_be_called_like_a_column_of_another_layout(table):
    dataset = read(table("image,label,present,tag\na.jpg,1,0,\nb.jpg,0,1,1"))
    assert rows_of(dataset) == {"a.jpg": [1, -1, 0], "b.jpg": [-1, 1, 1]}
    assert rows_of(read(table("image,label\na.jpg,1\nb.jpg,0"))) == {"a.jpg": [1], "b.jpg": [-1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,cat,dog\na.jpg,1,0\nb.jpg,0,maybe\nc.jpg,1,1", r"row 3, column 'dog': 'maybe' is not a label\."),
        ("Title\n\nimage,cat\n\na.jpg,0.5\nb.jpg,2", r"row 5, column 'cat': '0.5' is not a label \(nor"),
        ("image,label\na.jpg,1\nb.jpg,0\nc.jpg,1\nd.jpg,l", r"row 5, column 'label': 'l' is not a label"),
        ("image,class,value\na.jpg,cat,1\nb.jpg,cat,often", "row 3, column 'value': 'often' is not a label"),
        ("image,cat,dog\na.jpg,1,0\nb.jpg,-1,1", r"row 3, column 'cat'.*row 2, column 'dog'.*--label-values"),
        ("image,cat\na.jpg,1\nb.jpg,0\n.\\a.jpg,0", "row 4, column 'cat': this conflicts with row 2"),
        ("image,class,value\na.jpg,cat,1\na.jpg,CAT,0", "row 3, column 'value': this conflicts with row 2"),
        ("image,cat,split\na.jpg,1,train\na.jpg,1,test", "row 3, column 'split': this conflicts with row 2"),
        ("image,cat,group\na.jpg,1,x\na.jpg,1,y", "row 3, column 'group': this conflicts with row 2"),
        ("image,cat,group\na.jpg,1,0\nb.jpg,0,1", "column 'group': this column holds label values"),
        ("image,cat,split\na.jpg,1,trian", "row 2, column 'split': 'trian' is not a split"),
        ("image,cat,split\na.jpg,1,train\nb.jpg,0,train", "needs both training and test rows"),
        ("image,cat\na.jpg,1\n,0", "row 3, column 'image': no image is named"),
        ("image,class,value\na.jpg,,1", "row 2, column 'class': no class is named"),
        ("image,cat,Cat\na.jpg,1,1", "row 1, column 'Cat': columns 2 and 3 have this name"),
        ("image,cat,\na.jpg,1,1", "row 2, column 3: this column has values but no name"),
        ("image,cat\na.jpg,1,0", "row 2, column 3: the row has more cells"),
        ('image,cat,notes\na.jpg,1,"6 inch\nb.jpg,0,', "row 2: a quotation mark is not closed"),
        ('image,cat,notes\na.jpg,1,"6\nb.jpg,0,\nc.jpg,0,7"\nd.jpg,1,', "row 2: a quotation mark is not closed"),
        ("image,class,Wert\na.jpg,cat,0", "column 'Wert': .* name it `value`"),
        ("image,tags\na.jpg,red disc\nb.jpg,red cross\nc.jpg,blue disc", "is 'blue disc' one tag or several"),
        ("a.jpg,1,0\nb.jpg,0,1", "has no header row"),
        ("image,cat", "no rows below its header"),
        ("image,split\na.jpg,train", "names no class"),
        ("image,cat\na.jpg,1", "two images or more"),
        ("", "is empty"),
        ("\0\0\1image", "nor text in a known encoding.*--set labels.encoding=NAME"),
        ("PK\3\4 and no more", "not a whole xlsx workbook"),
    ],
)
def test_a_fault_is_named_by_row_and_column(table, text, message):
    with pytest.raises(InputError, match=message):
        read(table(text))


@pytest.mark.parametrize(("values", "row"), [("1,0,-1", [1, -1, 0, 0]), ("1,-1,0", [1, 0, -1, 0])])
def test_label_values_say_which_of_zero_and_minus_one_is_unknown(table, values, row):
    assert rows_of(read(table("image,a,b,c,d\nx.jpg,1.0,0,-1,\ny.jpg,1,1,1,1"), label_values=values))["x.jpg"] == row


def test_label_values_take_any_words_and_are_checked(table):
    path = table("image,a,b,c\nx.jpg,X,o,-\ny.jpg,x,x,x")
    assert rows_of(read(path, label_values=("x", "O", "-")))["x.jpg"] == [1, -1, 0]
    for values in ("1", "1,1.0,0", "1,,0", "1,0,-1,2"):
        with pytest.raises(InputError, match="Bad --label-values"):
            read(path, label_values=values)
    with pytest.raises(InputError, match="would have no effect"):
        find_readers(["shapes"], "1,0,-1")


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        *((name, ["Vögel", "Größe"]) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        ("utf-8", ["№"]),
        *(("utf-8", names) for names in (["猫"], ["żółć", "łódź"], ["✓", "חתול"], ["café", "niño"])),
    ],
)
def test_encodings(tmp_path, encoding, names):
    path = tmp_path / "labels.csv"
    path.write_bytes(f"image;{';'.join(names)}\ra.jpg;1\rb.jpg;0\r".encode(encoding))
    assert read(path).classes == names


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "Vögel"), ("cp1250", "kočka"), ("cp1251", "кошка"), ("cp932", "ねこ"), ("mac_roman", "Käse")],
)
@pytest.mark.parametrize("file", ["labels.csv", "labels.json"])
def test_a_code_page_is_named_by_the_option_that_the_message_gives(tmp_path, command, encoding, name, file):
    rows = [{"image": "a.jpg", name: 1}, {"image": "b.jpg", name: 0}]
    text = f"image,{name}\na.jpg,1\nb.jpg,0\n" if file.endswith("csv") else json.dumps(rows, ensure_ascii=False)
    (tmp_path / file).write_bytes(text.encode(encoding))
    assert "--set labels.encoding=NAME" in command("inspect", tmp_path / file, "--no-images")[2]
    assert read(tmp_path / file, encoding=encoding).classes == [name]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["кошка", "собака", "лошадь"]),
        ("cp932", ["ねこ", "自動車", "テーブル"]),
        ("gb18030", ["汽车", "自行车"]),
    ],
)
def test_other_scripts_in_a_code_page_are_refused_and_not_garbled(tmp_path, command, encoding, names):
    (tmp_path / "labels.csv").write_bytes(f"image;{';'.join(names)}\na.jpg;1\nb.jpg;0\n".encode(encoding))
    status, _, message = command("inspect", tmp_path / "labels.csv", "--no-images")
    assert status == 2 and "--set labels.encoding=NAME" in message
    assert read(tmp_path / "labels.csv", encoding=encoding).classes == names


def test_a_workbook_is_read_whole_whatever_size_it_declares(tmp_path):
    book = openpyxl.Workbook()
    for row in (["image", "cat", "traffic light"], ["a.jpg", 1, 0], [], ["b.jpg", None, 1], ["c.jpg", 0, 1]):
        book.active.append(row)
    book.save(tmp_path / "saved.xlsx")
    with zipfile.ZipFile(tmp_path / "saved.xlsx") as saved, zipfile.ZipFile(tmp_path / "labels.xlsx", "w") as wrong:
        assert b'ref="A1:C5"' in saved.read("xl/worksheets/sheet1.xml")
        for name in saved.namelist():
            wrong.writestr(name, saved.read(name).replace(b'ref="A1:C5"', b'ref="A1:B2"'))
    assert rows_of(read(tmp_path / "labels.xlsx")) == EXPECTED


def test_a_workbook_gives_its_first_table_and_no_uncomputed_formula(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "labels.xlsx"
    book.active.append(["Read me"])
    sheet = book.create_sheet("labels")
    header = ["image", "cat", "traffic light"]
    for row in (["Title"], [], header, ["a.jpg", True, 0], ["b.jpg", None, 1.0], ["c.jpg", False, "=1+0"]):
        sheet.append(row)
    book.save(path)
    with pytest.raises(InputError, match=r"row 6, column 'traffic light': '=1\+0' is not a label"):
        read(path)
    with zipfile.ZipFile(path) as saved, zipfile.ZipFile(tmp_path / "computed.xlsx", "w") as computed:
        for name in saved.namelist():
            computed.writestr(name, saved.read(name).replace(b"<v />", b"<v>1</v>").replace(b"<v></v>", b"<v>1</v>"))
    assert rows_of(read(tmp_path / "computed.xlsx")) == EXPECTED


@pytest.mark.parametrize(
    ("limit", "value", "text"),
    [
        ("bytes", 20, WIDE),
        ("rows", 3, WIDE),
        ("classes", 3, WIDE),
        ("cells", 5, WIDE),
        ("classes", 2, "image,tags\na.jpg,x;y;z"),
    ],
)
def test_a_table_past_a_limit_is_refused(table, monkeypatch, limit, value, text):
    monkeypatch.setitem(LIMITS, limit, value)
    with pytest.raises(InputError, match="limit"):
        read(table(text))


def test_a_large_table_stays_sparse(table, monkeypatch):
    monkeypatch.setattr("plbench.data.label_table.MOST_DENSE_ENTRIES", 5)
    dataset = read(table(WIDE.replace("train", "").replace("test", "")))
    assert is_sparse(dataset.train.labels) and rows_of(dataset) == EXPECTED


def test_images_are_found_beside_the_table_or_under_the_root(tmp_path, table):
    path = table("image,cat,split\nPhotos\\A.JPG,1,train\nphotos/b,1,test\nphotos/c.jpg,0,test", "tables/labels.csv")
    for folder, root in ((tmp_path / "root", tmp_path / "root"), (path.parent, tmp_path), (path.parent, None)):
        write_photos(folder, ["photos/a.jpg", "photos/b.jpg", "photos/c.jpg"])
        dataset, *_ = load_checked(path, root)
        assert [*dataset.train.images, *dataset.test.images] == [f"{folder}/photos/{name}.jpg" for name in "abc"]


def test_tables_get_names_that_set_can_use(tmp_path, table):
    paths = [table(WIDE, name) for name in ("My Labels.v2.csv", "a/x.csv", "b/x.csv", "b/x.tsv", "full.csv")]
    readers = find_readers([*paths, paths[0], "SHAPES"])
    names = [reader.name for reader in readers]
    assert names[:2] == ["my-labels-v2", "a-x"] and names[3:] == ["x-tsv", "full-table", "shapes"]
    assert len(set(names)) == 6 and readers[0].is_table and readers[0].default_settings == ("given",)
    with pytest.raises(InputError, match=r"The table lables\.csv does not exist"):
        find_readers(["lables.csv"])
    with pytest.raises(InputError, match="Did you mean coco2014"):
        find_readers(["coco214"])


def test_positives_only_features_take_the_answers_that_are_offered(tmp_path):
    path = tmp_path / "mine.npz"
    np.savez(path, features=np.eye(2), labels=[[1, np.nan], [np.nan, 1]], split=["train", "test"])
    with pytest.raises(InputError, match=r"mine\.blank=negative-in-test"):
        load_checked(path)
    for blank, in_training in (("negative", -1), ("negative-in-test", 0)):
        dataset, *_ = load_checked(path, blank=blank)
        assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([[1, in_training]], [[-1, 1]])


def test_positives_only_asks_for_labelled_test_rows(tmp_path, table):
    path = table("image,tags,split\na.jpg,cat,train\nb.jpg,,train\nc.jpg,cat,test\nd.jpg,dog,test")
    write_photos(tmp_path, [f"{name}.jpg" for name in "abcd"])
    with pytest.raises(InputError, match=r"(?s)no known negative.*Label some rows.*labels\.blank=negative-in-test"):
        load_checked(path)
    dataset, *_ = load_checked(path, blank="negative-in-test")
    assert rows_of(dataset) == {"a.jpg": [1, 0], "b.jpg": [0, 0], "c.jpg": [1, -1], "d.jpg": [-1, 1]}
    assert dataset.notes == ["blank labels of the test rows are taken as negatives"]
    marked = read(table("image,cat,dog\na.jpg,1,\nb.jpg,?,1", "other.csv"), blank="negative")
    assert rows_of(marked) == {"a.jpg": [1, -1], "b.jpg": [0, 1]}


def test_notes_tell_of_everything_that_bears_on_a_score(tmp_path, table):
    rows = "a.jpg,1,0,train,p\nb.jpg,1,1,val,\nc.jpg,0,1,,\nd.jpg,1,,test,p\ne.jpg,0,1,test,q"
    write_photos(tmp_path, [f"{name}.jpg" for name in "abcd"])
    (tmp_path / "e.jpg").write_bytes(photo(0))
    assert load_checked(table(f"image,cat,dog,split,group\n{rows}"))[0].notes == [
        "the training images include 1 marked as validation",
        "the training images include 1 with no split",
        "left out for being a copy of a test image, or in its group: 1 training image",
        "the test rows are partly labelled, and only their known labels (3 of 4) are scored",
        "unscored, for want of a known test positive or negative: dog",
    ]
    assert held_out(read(table(WIDE.replace("test", "Validation")))) == {"c.jpg"}


@pytest.mark.parametrize("is_saved", [False, True])
def test_training_copies_of_a_test_image_are_left_out(tmp_path, table, is_saved):
    write_photos(tmp_path, [f"{name}.jpg" for name in "abcd"])
    (tmp_path / "e.jpg").write_bytes(photo(3))
    rows = ["image,cat,split", "a.jpg,1,train", "b.jpg,0,train", "c.jpg,1,test", "d.jpg,0,test", "e.jpg,0,train"]
    _, clean, _ = load_checked(table("\n".join(rows[:-1]), "clean.csv"))
    if is_saved:
        rows = [row.rpartition(",")[0] for row in rows]
        saved = {"version": 1, "train": ["a.jpg", "b.jpg", "e.jpg"], "test": ["c.jpg", "d.jpg"]}
        (tmp_path / "labels.split.json").write_text(json.dumps(saved))
    dataset, train, _ = load_checked(table("\n".join(rows)))
    assert held_out(dataset) == {"c.jpg", "d.jpg"} and "e.jpg" not in rows_of(dataset)
    assert (train.hash, len(train.digests)) == (clean.hash, 2)


def test_training_rows_in_a_test_rows_group_are_left_out(tmp_path, table):
    write_photos(tmp_path, [f"{name}.jpg" for name in "abcd"])
    rows = "image,cat,split,group\na.jpg,1,train,p\nb.jpg,0,train,q\nc.jpg,1,test,p\nd.jpg,0,test,"
    assert set(rows_of(load_checked(table(rows))[0])) == {"b.jpg", "c.jpg", "d.jpg"}
    with pytest.raises(InputError, match="none is left to train on"):
        load_checked(table(f"{rows}q"))
    features, labels = np.eye(6)[[0, 1, 2, 3, 4, 0]], [[1], [0], [1], [0], [1], [1]]
    np.savez(
        tmp_path / "f.npz", features=features, labels=labels, split=["test"] * 2 + ["train"] * 4, group=[*"abbcde"]
    )
    dataset, train, _ = load_checked(tmp_path / "f.npz")
    assert dataset.train._names == ["3", "4"] and np.array_equal(train.images, features[3:5])


def write_matrix(path, labels, groups=None):
    header = ["image", "group", *(f"c{column}" for column in range(labels.shape[1]))]
    groups = groups or [""] * len(labels)
    rows = [[f"{row}.jpg", groups[row], *(["", "1", "0"][x] for x in labels[row])] for row in range(len(labels))]
    return write_lines(path, map(",".join, [header, *rows]))


def test_a_table_trains_with_no_code(tmp_path, command):
    path = write_matrix(tmp_path / "labels.csv", np.random.default_rng(0).choice([1, -1, 0], (16, 3)))
    write_photos(tmp_path, [f"{row}.jpg" for row in range(15)])
    arguments = ["run", "--methods", "an", "--datasets", path, "--recipe", "demo", "--set", "epochs=1"]
    arguments += ["--set", "labels.test_share=0.4", "--out", tmp_path / "runs"]
    status, _, error = command(*arguments)
    assert status == 2 and "15.jpg" in error
    status, output, _ = command(*arguments, "--skip-bad-images")
    assert status == 0 and "were skipped" in output and "partly labelled" in output
    assert plbench.load_results(tmp_path / "runs")[["dataset", "setting"]].values.tolist() == [["labels", "given"]]
