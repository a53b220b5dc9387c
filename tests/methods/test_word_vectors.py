import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pytest

import plbench
from plbench.methods import word_vectors
from plbench.methods.word_vectors import class_vectors
from plbench.results.reading import read_results
from tests.helpers import TINY, checkpoints, plan, small, tiny_grid

TEXT = """\
the 0.1 0.2
Apple 9.0 9.0
. . . 7.0 7.0
cat name@domain.com 8.0 8.0
cat 1.0 -2.5e-1
dining 2.0 0.0
table 0.0 4.0
tv 1.0 1.0
monitor 3.0 5.0
apple 0.5 0.5
Paris 6.0 1.0
café 4.0 4.0
creme 2.0 2.0
hot_dog 5.0 5.0
t-shirt 3.0 3.0
cat 9.0 9.0
tvmo 9.0 9.0
nitor 9.0 9.0
sea lion 1.5 2.5
7 0.0 2.0
"""
NAMES = ["cat", "dining table", "café", "sea lion"]
VECTORS = [[1, -0.25], [1, 2], [4, 4], [1.5, 2.5]]


def read(path, names=NAMES, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return class_vectors(class_names=names, glove=str(path))


@pytest.mark.parametrize(
    ("name", "vector"),
    [
        *[(name, [1, 2]) for name in ("dining_table", "Dining-Table", "DiningTable", "diningtable", "table (dining)")],
        *[(name, [2, 3]) for name in ("tvmonitor", "TV/monitor", " tv's  monitor")],
        *[(name, [0.5, 0.5]) for name in ("apple", "Apple", "APPLE")],
        ("paris", [6, 1]),
        ("Cafe\u0301", [4, 4]),
        ("crème", [2, 2]),
        ("hot dog", [5, 5]),
        ("T-shirt", [3, 3]),
        ("table 7", [0, 3]),
    ],
)
def test_class_names_find_their_words(tmp_path, name, vector):
    assert read(tmp_path / "v.txt", [name], TEXT)["vectors"].tolist() == [vector]


FORMS = {
    "plain": TEXT,
    "word2vec": "20 2\n" + TEXT.replace("\n", " \n"),
    "bom and header": "\ufeff20 2\n" + TEXT,
    "bom before a class": "\ufeffcat 1 -0.25\n" + TEXT.replace("cat ", "dog "),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "tabs": TEXT.replace(" ", "\t"),
    "blank lines": "\n" + TEXT.replace("\n", "\n \n").rstrip(),
    "title": "Vectors for my classes\n" + TEXT,
    "no-break space": "cat\xa0 9.0 9.0\n\x85 9.0 9.0\n" + TEXT,
    "broken character": b"caf\xc3 9.0 9.0\n" + TEXT.encode(),
    "utf-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_have_them(tmp_path, form):
    assert read(tmp_path / "vectors", content=FORMS[form])["vectors"].tolist() == VECTORS


@pytest.mark.parametrize("size", [1, 2, 50, 300])
@pytest.mark.parametrize("header", [False, True])
def test_any_dimension(tmp_path, size, header):
    vectors = np.random.default_rng(size).normal(size=(150, size)).astype(np.float32)
    lines = [f"w{row} {' '.join(map(str, vector))}\n" for row, vector in enumerate(vectors)]
    prepared = read(tmp_path / "v.vec", ["w149", "w0"], f"150 {size}\n" * header + "".join(lines))
    np.testing.assert_array_equal(prepared["vectors"], vectors[[149, 0]])


def archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, text in members.items():
            file.writestr(name, text)
    return path


def test_zip_archives(tmp_path):
    single = archive(tmp_path / "one.zip", {"v/": "", "v/words.txt": TEXT, "__MACOSX/v/._words.txt": "\0"})
    assert read(single)["vectors"].tolist() == VECTORS
    sizes = archive(tmp_path / "glove.6B.zip", {"glove.6B.50d.txt": "cat 5.0\n", "glove.6B.300d.txt": TEXT})
    assert read(sizes)["vectors"].tolist() == VECTORS
    assert read(sizes / "glove.6B.50d.txt", ["cat"])["vectors"].tolist() == [[5]]
    for path in (sizes / "other.txt", archive(tmp_path / "two.zip", {"a.txt": TEXT, "b.txt": TEXT})):
        with pytest.raises(plbench.InputError, match=r"Name one of the files.*It holds: .*\.txt, "):
            read(path)
    with pytest.raises(plbench.InputError, match="incomplete"):
        read(tmp_path / "cut.zip", content=single.read_bytes()[:200])


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        (None, NAMES, "does not exist"),
        ("", NAMES, "holds no word vectors"),
        (TEXT.replace(" ", ","), NAMES, "holds no word vectors"),
        (b"1 2\ncat " + np.ones(2, np.float32).tobytes(), NAMES, "is binary"),
        (gzip.compress(TEXT.encode())[:-30], NAMES, "cannot be read"),
        (TEXT.replace("table 0.0 4.0", "table 0.0"), NAMES, "Line 7 .* 'table' 2 finite numbers"),
        (TEXT.replace("table 0.0", "table nan"), NAMES, "Line 7 "),
        (TEXT.replace("table 0.0", "table 0,0"), NAMES, "Line 7 "),
        (TEXT, ["cat", "giraffe", "dining room", "?"], "no vector for 3 of the classes: 'giraffe', 'dining room'"),
        (TEXT + "class 1.0 1.0\n8 1.0 1.0\n", ["class 7", "class 8"], "numbered, not named.*'class_7 '"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_refusals_name_the_cause(tmp_path, content, names, message):
    with pytest.raises(plbench.InputError, match=message):
        read(tmp_path / "v.txt", names, content)


def test_numbered_classes_can_have_lines_of_their_own(tmp_path):
    prepared = read(tmp_path / "v.txt", ["class 0", "class 1"], "class_1 3 4\nclass_0 1 2\n")
    assert prepared["vectors"].tolist() == [[1, 2], [3, 4]]


def test_a_word_is_cut_only_into_common_words(tmp_path, monkeypatch):
    monkeypatch.setattr(word_vectors, "_COMMON_WORDS", 7)
    assert read(tmp_path / "v.txt", ["diningtable"], TEXT)["vectors"].tolist() == [[1, 2]]
    with pytest.raises(plbench.InputError, match="'tvmonitor'"):
        read(tmp_path / "v.txt", ["tvmonitor"])


def test_the_note_owns_up_to_guesses(tmp_path):
    note = read(tmp_path / "v.txt", ["tvmonitor", "Apple", "apple"], TEXT)["note"]
    assert "tvmonitor as tv monitor" in note and "2 classes share" in note


def shape_words(path, seed):
    words = ["red", "green", "cyan", "violet", "disc", "frame", "plus", "cross", "triangle", "stripes"]
    vectors = np.random.default_rng(seed).integers(-9, 9, (len(words), 5)) / 4
    path.write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, vectors, strict=True)))
    return vectors


def test_one_setting_reaches_every_graph_model_and_the_vectors_identify_a_cell(tmp_path):
    path, methods = tmp_path / "words.txt", ["graph", "ssgrl+apl", "an"]
    shape_words(path, 0)
    before = plan(methods, {**TINY, "graph.glove": str(path)})
    assert sum("vectors" in cell.prepared.values for cell in before) == 7
    shape_words(path, 1)
    after = plan(methods, {**TINY, "graph.glove": str(path)})
    assert [old.method.name for old, new in zip(before, after, strict=True) if old.id == new.id] == ["an"]


def test_given_vectors_stay_frozen_and_records_say_where_embeddings_came_from(tmp_path):
    vectors = shape_words(tmp_path / "words.txt", 0)
    overrides = {**small(["ml-gcn", "ssgrl"]), "ssgrl.glove": str(tmp_path / "words.txt"), "epochs": 1}
    tiny_grid(tmp_path / "runs", ["ml-gcn", "ssgrl"], overrides=overrides, keep_checkpoints=True)
    notes = {record.method.name: record.method.notes for record in read_results([tmp_path / "runs"])}
    assert notes == {"ml-gcn": ["learned class embeddings, not GloVe"], "ssgrl": ["word vectors of 5 dimensions"]}
    state = next(state for cell, state in checkpoints(tmp_path / "runs").items() if cell.startswith("ssgrl"))
    assert state["weights"]["head.classes.vectors"][0].tolist() == ((vectors[0] + vectors[4]) / 2).tolist()  # red disc
