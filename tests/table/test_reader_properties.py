"""Seeded properties of the table reader: any way of saving reads alike, and no damage ends in a traceback."""

import csv
import io
import random

import openpyxl
import pytest

from plbench import InputError
from plbench.data.loading import find_readers, read_table
from tests.layouts import read

NAMES = ["cat", "traffic light", "Vögel", "crème brûlée", "-ish", "50%", 'the "big" one', "o'clock", "no", "007"]
WORDS = {1: ["1", "1.0", "1,0", "yes", "TRUE", "+1"], -1: ["0", "0.0", "0,00", "No", "false"], 0: ["", "", "?", "NA"]}


def make_truth(rng):
    classes = rng.sample(NAMES, rng.randint(2, 6))
    images = [f"{rng.choice(['', 'sub/', 'my photos/é, '])}{row}.jpg" for row in range(rng.randint(3, 12))]
    truth = {(image, name): rng.choice([1, -1, 0]) for image in images for name in classes}
    truth |= {(images[0], name): 1 for name in classes}  # a tag list names only the classes that it uses
    return images, classes, truth


def make_rows(rng, images, classes, truth):
    def path(image):
        return image.replace("/", rng.choice(["/", "\\"]))

    def tags(image, value):
        return rng.choice(["|", "; ", ","]).join(name for name in classes if truth[image, name] == value)

    case = rng.choice([str.lower, str.upper, str.title])
    match rng.choice(["wide", "long", "tags"]):
        case "wide":
            header = [case("image"), *classes]
            rows = [[path(image), *(rng.choice(WORDS[truth[image, name]]) for name in classes)] for image in images]
        case "long":
            header = [case(name) for name in ("file name", "class", "value")]
            rows = [[path(image), name, rng.choice(WORDS[value])] for (image, name), value in truth.items()]
        case _:
            header = [case(name) for name in ("path", "tags", "absent")]
            rows = [[path(image), tags(image, 1), tags(image, -1)] for image in images]
    rows += [*rng.sample(rows, 2), [""] * len(header)]
    rng.shuffle(rows)
    order = rng.sample(range(len(header)), len(header))
    pad = rng.choice(["{}", " {} ", "{}\xa0"])
    title = rng.choice([[], [["Labels, as of May; draft"], []]])
    return [*title, *([pad.format(row[column]) for column in order] for row in [header, *rows])]


def save(rng, rows):
    if rng.random() < 0.15:
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in rows:
            book.active.append(row)
        book.save(file)
        return file.getvalue()
    text = io.StringIO()
    quoting, end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n", "\r"])
    csv.writer(text, delimiter=rng.choice(",;\t|"), lineterminator=end, quoting=quoting).writerows(rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]))


@pytest.mark.parametrize("batch", range(2))
def test_any_way_of_saving_gives_the_same_labels_and_split(tmp_path, batch):
    for seed in range(40 * batch, 40 * batch + 40):
        rng = random.Random(seed)
        images, classes, truth = make_truth(rng)
        for form in range(2):
            path = tmp_path / f"{seed}-{form}.csv"
            path.write_bytes(save(rng, make_rows(rng, images, classes, truth)))
            dataset = read(path)
            found = {
                (image.removeprefix(f"{tmp_path}/"), name): value
                for split in (dataset.train, dataset.test)
                for image, row in zip(split.images, split.labels.tolist(), strict=True)
                for name, value in zip(dataset.classes, row, strict=True)
            }
            assert found == truth, path
        assert dataset.test.images == read(tmp_path / f"{seed}-0.csv").test.images, path


def damage(rng, data):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([0, 1, 2, 20, len(data)])
    debris = [b"", b'"', b"\0", b"\n", b",", b";", b"[", b"\xff", b"-1", b"split", b"group", b"/", b"../", b"9" * 5000]
    return data[:start] + rng.choice([*debris, rng.randbytes(4), data[:start]]) + data[end:]


@pytest.mark.parametrize("batch", range(2))
def test_a_damaged_table_is_read_or_refused_by_name(tmp_path, batch):
    outcomes = []
    for seed in range(150 * batch, 150 * batch + 150):
        rng = random.Random(seed)
        data = save(rng, make_rows(rng, *make_truth(rng)))
        for _ in range(rng.randint(1, 3)):
            data = damage(rng, data)
        path = tmp_path / f"{seed}.csv"
        path.write_bytes(data)
        try:
            read_table(*find_readers([path]), None)  # a reader would turn any other error into an InputError
            outcomes.append("read")
        except InputError as error:
            assert path.name in str(error) and len(str(error)) < 1000
            outcomes.append("refused")
    assert set(outcomes) == {"read", "refused"}
