"""Tables as other programs write them, the questions that they raise, and labels that are no table."""

import csv
import json
import shlex

import numpy as np
import pytest
from PIL import Image

from plbench import InputError, Split
from plbench.data.images import Survey, describe_bad_images
from plbench.data.loading import find_readers
from plbench.training.pixels import load_checked, load_pixels

TAGS = [["moss"], ["moss", "fern"], ["moss", "reed", "fern"], ["fern"], ["reed"], ["reed", "fern"]] * 2
PRESENT = {(f"{row}.png", tag) for row, tags in enumerate(TAGS) for tag in tags}
ABSENT = {(f"{row}.png", tag) for row in range(12) for tag in ("fern", "moss", "reed")} - PRESENT


def table(folder, header, cells):
    with (folder / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *([f"{row}.png", *cells(row, tags)] for row, tags in enumerate(TAGS))])
    return folder / "t.csv"


def read(path, **options):
    return find_readers([path])[0].read(None, options)


def marked(dataset, label=1):
    return {
        (split.images[row].rpartition("/")[2], dataset.classes[column])
        for split in (dataset.train, dataset.test)
        for row, column in np.argwhere(split.labels == label)
    }


def offered(command, *arguments):
    """The report of each command that a refusal offers."""
    status, _, message = command("inspect", *arguments, "--no-images", "--json")
    lines = [shlex.split(line)[1:] for line in message.splitlines() if line.startswith("  plbench ")]
    results = [command(*line) for line in lines]
    assert status == 2 and [result[0] for result in results] == [0] * len(lines)
    return [json.loads(result[1]) for result in results]


@pytest.mark.parametrize(
    "write",
    [
        lambda tags: json.dumps({"choices": tags}) if len(tags) > 1 else tags[0],
        lambda tags: str(np.array(tags)),
        lambda tags: str({"choices": tags}),
        lambda tags: str(tuple(tags)),
        lambda tags: f"[{' '.join(tags)}]",
        lambda tags: json.dumps(tags).replace("e", "\\u0065"),
    ],
)
def test_lists_of_tags(tmp_path, write):
    assert marked(read(table(tmp_path, ["image", "label"], lambda _, tags: [write(tags)]))) == PRESENT


def test_numbers_in_a_list_are_classes_unless_they_are_its_values(tmp_path):
    names = ["fern", "moss", "reed"]
    path = table(tmp_path, ["image", "labels"], lambda _, tags: [np.array([names.index(tag) for tag in tags])])
    assert {(image, names[int(tag)]) for image, tag in marked(read(path))} == PRESENT
    with pytest.raises(InputError, match="name no class"):
        read(table(tmp_path, ["image", "labels"], lambda _, tags: [np.isin(names, tags).astype(int)]))


def test_pieces_of_a_list_are_no_classes(tmp_path):
    with pytest.raises(InputError, match="looks like a piece of a list"):
        read(table(tmp_path, ["image", "labels"], lambda _, tags: [json.dumps({"id": 1, "names": tags})]))
    path = table(tmp_path, ["image", "labels"], lambda _, tags: [";".join(f"{tag} (wet, dry)" for tag in tags)])
    assert read(path, tag_separator=";").classes[0] == "fern (wet, dry)"


@pytest.mark.parametrize(
    ("title", "values"), [("is_valid", (True, False)), ("is_train", (0, 1)), ("Subset", ("test", "train"))]
)
def test_a_column_like_a_split_is_asked_about(tmp_path, command, title, values):
    path = table(tmp_path, ["image", "labels", title], lambda row, tags: [";".join(tags), values[row > 2]])
    as_split, without = offered(command, path)
    assert as_split["classes"] == without["classes"] == ["fern", "moss", "reed"]
    assert [image[-5:] for image in read(path, split=title).test.images] == ["0.png", "1.png", "2.png"]


def test_a_class_called_train_is_not_asked_about(tmp_path):
    assert read(table(tmp_path, ["image", "train"], lambda row, _: [row % 2])).classes == ["train"]


def test_tags_under_another_heading_are_offered(tmp_path, command):
    path = table(tmp_path, ["Scan", "Seen Things", "Age"], lambda row, tags: ["|".join(tags), 30 + row])
    (report,) = offered(command, path)
    assert report["positives"] + report["test"]["positives"] == len(PRESENT)
    with pytest.raises(InputError, match=r"has no column 'Seen' for t\.tags\. It has: Scan"):
        read(path, tags="Seen")


def test_named_columns_and_a_pattern_give_the_groups(tmp_path):
    path = table(
        tmp_path, ["thumb", "scan", "Who", "tags"], lambda row, tags: [f"p{row // 3}/{row}.png", row // 3, tags]
    )
    read(path, image="scan", tags="tags")  # an earlier split, which knew no groups
    for options in ({"group": "who"}, {"group_pattern": r"p(\d+)/"}):
        dataset = read(path, image="scan", tags="tags", **options)
        assert marked(dataset) == PRESENT and not {*dataset.train.groups} & {*dataset.test.groups}
        assert {*dataset.train.groups, *dataset.test.groups} == set("0123")
    for pattern, problem in (("(", "regular expression"), ("patient", "matches no image")):
        with pytest.raises(InputError, match=problem):
            read(path, image="scan", tags="tags", group_pattern=pattern)


def coco(**more):
    return {
        "images": [{"id": row + 5, "file_name": f"{row}.png", **more} for row in range(12)],
        "categories": [{"id": name[0], "name": name} for name in ("fern", "moss", "reed")],
        "annotations": [
            {"image_id": row + 5, "category_id": tag[0]} for row, tags in enumerate(TAGS) for tag in tags * 2
        ],
    }


@pytest.mark.parametrize(
    ("text", "absent"),
    [
        (json.dumps(coco(), indent=1), ABSENT),
        (json.dumps(coco(not_exhaustive_category_ids=["f"])), {pair for pair in ABSENT if pair[1] != "fern"}),
        (json.dumps(coco(neg_category_ids=["r"])), {pair for pair in ABSENT if pair[1] == "reed"}),
        ("\r\n".join(json.dumps({"file_name": f"{row}.png", "labels": tags}) for row, tags in enumerate(TAGS)), set()),
        (json.dumps([{"image": image, tag: (image, tag) in PRESENT} for image, tag in PRESENT | ABSENT]), ABSENT),
    ],
    ids=["coco", "not exhaustive", "lvis", "lines", "records"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json(tmp_path, text, absent, encoding):
    (tmp_path / "t.json").write_text(text, encoding=encoding)
    dataset = read(tmp_path / "t.json")
    assert (marked(dataset), marked(dataset, -1)) == (PRESENT, absent)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<?xml version="1.0"?>\n<annotations><image name="0.jpg"/></annotations>', "is XML"),
        ("2\nfern moss\n0.jpg -1  1\n1.jpg  1  1\n", "separated by spaces"),
        (json.dumps(coco())[:-9], "not whole JSON"),
        (json.dumps(coco() | {"categories": []}), "not in COCO's format"),
        ('{"a":' * 100_000, "not whole JSON"),
    ],
    ids=["xml", "spaces", "cut", "no categories", "deep"],
)
def test_what_is_not_read_is_named(tmp_path, text, cause):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "t.txt")


def test_a_folder_for_each_class_is_read_and_merged_into_a_table(tmp_path, command):
    for image, tag in PRESENT:
        (tmp_path / "tree" / tag).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), int(image[:-4])).save(tmp_path / "tree" / tag / image)
    dataset = read(tmp_path / "tree")
    assert marked(dataset) == PRESENT and len(dataset.train) + len(dataset.test) == 12
    (tmp_path / "review.csv").write_text(
        "image,class,current,suggested,accept\ntree/moss/0.png,reed,unknown,present,yes"
    )
    assert command("merge", tmp_path / "tree", tmp_path / "review.csv", "--out", tmp_path / "tree-2.csv")[0] == 0
    merged = read(tmp_path / "tree-2.csv")
    assert marked(merged) == PRESENT | {("0.png", "reed")} and merged.test.images == dataset.test.images


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_on_one_side_also_when_they_come_later(tmp_path, seed):
    for row in range(45):
        Image.new("L", (4, 4), row % 15).save(tmp_path / f"{row}.png")
    for rows in (30, 45):
        (tmp_path / "t.csv").write_text("image,fern\n" + "".join(f"{row}.png,{row % 2}\n" for row in range(rows)))
        dataset = read(tmp_path / "t.csv", split_seed=seed)
        train, test = (
            {Image.open(path).getpixel((0, 0)) for path in split.images} for split in (dataset.train, dataset.test)
        )
        assert test and not train & test


def both_readings(path, size=8):
    """As training reads it, which must be as prediction does."""
    survey = Survey([str(path)], "images")
    assert survey.good.all()
    pixels = load_checked(survey.checked(Split([str(path)], np.ones((1, 1)))), 0, size)
    assert pixels.equal(load_pixels([str(path)], 0, size))
    return pixels[0].numpy()


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_a_16_bit_image_keeps_its_contrast(tmp_path, bits):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    Image.fromarray((ramp * (2**bits - 1)).round().astype(np.uint16)).save(tmp_path / "a.png")
    np.testing.assert_allclose(both_readings(tmp_path / "a.png"), 255 * ramp, atol=1)


def test_odd_metadata_is_passed_over_and_a_fault_is_named(tmp_path):
    ramp = np.repeat(np.linspace(0, 255, 8, dtype=np.uint8)[None], 8, axis=0)
    image = Image.fromarray(ramp).convert("RGB")
    # Orientation 6, and a resolution written as text.
    mistyped = b"Exif\0\0II*\0\x08\0\0\0\x02\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\x1a\x01\x02\0\x03\0\0\x0072" + bytes(6)
    image.save(tmp_path / "a.jpg", exif=mistyped, quality=100)
    np.testing.assert_allclose(both_readings(tmp_path / "a.jpg"), ramp.T, atol=3)
    for name, more in (("b.png", {"exif": b"Exif\0\0no header"}), ("c.png", {"icc_profile": bytes(3 * 2**20)})):
        image.save(tmp_path / name, **more)
        assert np.array_equal(both_readings(tmp_path / name), ramp)
    (tmp_path / "d.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-20])
    assert "Truncated" in describe_bad_images([Survey([str(tmp_path / "d.jpg")], "images")])
