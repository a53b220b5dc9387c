"""Other tools' exports, and tables that invite a misreading."""

import csv
import json
import sys
from pathlib import Path

import pytest

from plbench import InputError
from plbench.base.errors import Question
from plbench.data.images import Survey, describe_bad_images
from tests import layouts
from tests.layouts import load_checked, read, write_lines, write_photos

from .test_layouts import ABSENT, PRESENT, TAGS, coco, marked, offered, table

NAMES = ["fern", "moss", "reed"]
PHOTOS = [f"{row}.png" for row in range(12)]


def saved(path, content):
    return write_lines(path, [json.dumps(content)])


def all_found(dataset):
    return all(Path(image).is_file() for split in (dataset.train, dataset.test) for image in split.images)


def held_out(dataset):
    return {Path(image).name for image in dataset.test.images}


def test_a_half_finished_coco_export_is_asked_about(tmp_path, command):
    content = coco()
    content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] < 5 + 6]
    path = saved(tmp_path / "t.json", content)
    unfinished, empty = offered(command, path)
    assert [report["unknown"] + report["test"]["unknown"] for report in (unfinished, empty)] == [6 * 3, 0]
    assert marked(read(path, blank="unknown"), -1) == {pair for pair in ABSENT if pair[0] in PHOTOS[:6]}
    with pytest.raises(InputError, match=r"has no annotations\. Tools leave tags"):
        read(saved(path, content | {"annotations": []}))


def test_camera_traps_keep_bursts_together_and_have_no_class_for_empty(tmp_path):
    content = coco()
    content["images"].append({"id": 99, "file_name": "none.png"})
    content["categories"].append({"id": 0, "name": "empty"})
    content["annotations"].append({"image_id": 99, "category_id": 0})
    for row, image in enumerate(content["images"]):
        image |= {"seq_id": f"s{row // 2}", "location": f"site{row // 4}"}
    path = saved(tmp_path / "t.json", content)
    for options, groups in (({}, 7), ({"group": "location"}, 4)):
        dataset = read(path, **options)
        assert len({*dataset.train.groups}) + len({*dataset.test.groups}) == groups
        assert marked(dataset) == PRESENT and marked(dataset, -1) == ABSENT | {("none.png", name) for name in NAMES}
    with pytest.raises(InputError, match="Did you mean location"):
        read(path, group="locaton")


@pytest.mark.parametrize("separator", [";", " | "])
def test_commas_within_names(tmp_path, separator):
    names = {"fern": "Ferns, horsetails", "moss": "Moss", "reed": "Reeds, rushes, sedge"}
    path = table(tmp_path, ["image", "labels"], lambda _, tags: [separator.join(map(names.get, tags))])
    assert marked(read(path)) == {(image, names[tag]) for image, tag in PRESENT}


@pytest.mark.parametrize("cells", [["Oak, red;Pine", "Oak, white"], ["Reeds, rushes", "Pine"], ["a, b", "c;d"]])
def test_commas_that_leave_a_doubt_are_asked_about(tmp_path, command, cells):
    several, one = offered(command, table(tmp_path, ["image", "labels"], lambda row, _: [cells[row % 2]]))
    assert one["classes"] == sorted(";".join(cells).split(";"))
    assert set(several["classes"]) == set(";".join(cells).replace(", ", ";").split(";"))


STUDIO_CELLS = {
    "choices": lambda tags: json.dumps({"choices": tags}) if len(tags) > 1 else tags[0],
    "boxes": lambda tags: json.dumps([{"x": 1.5, "rectanglelabels": [tag]} for tag in tags]),
    "taxonomy": lambda tags: json.dumps([{"taxonomy": [[tag] for tag in tags]}]),
}


@pytest.mark.parametrize("kind", [*STUDIO_CELLS, "yes or no"])
@pytest.mark.parametrize("address", ["/data/upload/1/0a1b2c3d-{}.png", "/data/local-files/?d=my%20root/images/{}.png"])
def test_label_studios_csv(tmp_path, kind, address):
    write_photos(tmp_path / "images", PHOTOS)
    rows = [["annotation_id", "annotator", "created_at", "id", "image", "lead_time"]]
    rows[0] += ["seen"] if kind in STUDIO_CELLS else NAMES
    for row, tags in enumerate(TAGS):
        cells = [STUDIO_CELLS[kind](tags)] if kind in STUDIO_CELLS else [["No", "Yes"][name in tags] for name in NAMES]
        rows.append([row, 1, "2026-01-05T10:00:00Z", row, address.format(row), 3.5, *cells])
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    dataset = read(tmp_path / "t.csv")
    assert dataset.classes == NAMES and marked(dataset) == PRESENT and all_found(dataset)


@pytest.mark.parametrize("has_a_control_each", [False, True])
def test_label_studios_json(tmp_path, has_a_control_each):
    def task(row, tags, **more):
        choices = {name: ["Yes" if name in tags else "No"] for name in NAMES} if has_a_control_each else {"seen": tags}
        results = [{"from_name": name, "value": {"choices": chosen}} for name, chosen in choices.items()]
        image = f"/data/upload/7/0a1b2c3d-{row}.png"
        return {"data": {"photo": image}, "annotations": [{"result": results, **more}], "predictions": []}

    write_photos(tmp_path, PHOTOS)
    tasks = [*map(task, range(12), TAGS), task(12, ["moss"], was_cancelled=True), task(13, []) | {"annotations": []}]
    dataset = read(saved(tmp_path / "t.json", tasks))
    assert (marked(dataset), marked(dataset, -1)) == (PRESENT, ABSENT if has_a_control_each else set())
    assert all_found(dataset) and "left out for having no annotation: 2 tasks" in dataset.notes


def test_two_uploads_of_one_name_are_not_taken_for_one_photo(tmp_path):
    write_photos(tmp_path, ["a.jpg", "my photo (1).jpg"])
    uploads = ["00000000-a.jpg,1", "11111111-a.jpg,0", "22222222-my_photo_1.jpg,1"]
    dataset = read(write_lines(tmp_path / "t.csv", ["image,cat", *(f"/data/upload/1/{row}" for row in uploads)]))
    found = [Path(image) for image in [*dataset.train.images, *dataset.test.images] if Path(image).exists()]
    assert found == [tmp_path / "my photo (1).jpg"]


@pytest.mark.parametrize(
    ("place", "config", "lines"),
    [
        ("{side}/{kind}", "data.yaml", ["train: ../a/images", "val: ../b/images", "names: [fern, moss, reed]"]),
        ("{kind}/{side}", "my.yaml", ["train: images/a", "val: images/b", "names: {0: fern, 1: moss, 2: reed}"]),
        ("{kind}", "classes.txt", NAMES),
    ],
)
def test_yolo(tmp_path, place, config, lines):
    folder = tmp_path / "zip" / "set"
    for row, tags in enumerate(TAGS):
        images, labels = (folder / place.format(side="ab"[row > 8], kind=kind) for kind in ("images", "labels"))
        write_photos(images, [f"{row}.png"], first=row)
        write_lines(labels / f"{row}.txt", [f"{NAMES.index(tag)} 0.5 0.5 0.1 0.1" for tag in tags], "\r\n")
    write_lines(folder / config, lines)
    for path in (folder, folder.parent, *([folder / config] if "yaml" in config else [])):
        dataset = read(path)
        assert (marked(dataset), marked(dataset, -1)) == (PRESENT, ABSENT) and all_found(dataset)
        assert "side" not in place or held_out(dataset) == set(PHOTOS[9:])
    (labels / "11.txt").write_text("")
    assert {("11.png", name) for name in NAMES} <= marked(read(folder), -1)
    (labels / "11.txt").write_text("3 0.5 0.5 0.1 0.1")
    with pytest.raises(InputError, match=r"11\.txt has a class that .* does not name"):
        read(folder)
    (labels / "11.txt").unlink()
    with pytest.raises(Question, match="1 of the 12 images have no annotation"):
        read(folder)


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
@pytest.mark.parametrize("training_rows", [9, 12])
def test_hugging_faces_imagefolder(tmp_path, name, training_rows):
    for side, rows in (("train", range(training_rows)), ("test", range(training_rows, 12))):
        write_photos(tmp_path / "set" / side, [PHOTOS[row] for row in rows], first=rows.start)
        lines = [json.dumps({"file_name": PHOTOS[row], "labels": TAGS[row]}) for row in rows]
        if name.endswith("csv"):
            lines = ["file_name,labels", *(f'{PHOTOS[row]},"{TAGS[row]}"' for row in rows)]
        if rows:
            write_lines(tmp_path / "set" / side / name, lines)
    dataset = read(tmp_path / "set")
    assert marked(dataset) == PRESENT and all_found(dataset)
    assert training_rows == 12 or held_out(dataset) == set(PHOTOS[9:])


@pytest.mark.parametrize("target", [NAMES.index, str, lambda tag: {"label": NAMES.index(tag), "confidence": 1}])
def test_fiftyone(tmp_path, target):
    write_photos(tmp_path / "set" / "data", PHOTOS)
    labels = {str(row): list(map(target, tags)) if len(tags) > 1 else target(tags[0]) for row, tags in enumerate(TAGS)}
    path = saved(tmp_path / "set" / "labels.json", {"classes": [*NAMES, "rush"], "labels": labels | {"12": None}})
    for dataset in (read(path), read(path.parent)):
        assert dataset.classes == [*NAMES, "rush"] and marked(dataset) == PRESENT and all_found(dataset)


@pytest.mark.parametrize("mark", [" ", "+", "_", ", "])
def test_folders_named_for_several_classes_are_asked_about(tmp_path, command, mark):
    write_photos(tmp_path / "set", [f"{mark.join(tags)}/{row}.png" for row, tags in enumerate(TAGS)])
    several, one = offered(command, tmp_path / "set")
    assert several["classes"] == NAMES and several["positives"] + several["test"]["positives"] == len(PRESENT)
    assert len(one["classes"]) == 6


def test_names_of_two_words_are_classes_and_names_of_splits_are_not(tmp_path):
    write_photos(tmp_path / "set", ["dog/a.jpg", "hot dog/b.jpg", "red fox/c.jpg", "grey fox/d.jpg"])
    assert read(tmp_path / "set").classes == ["dog", "grey fox", "hot dog", "red fox"]
    write_photos(tmp_path / "bare", ["train/a.jpg", "test/b.jpg"])
    with pytest.raises(InputError, match="not a folder for each class"):
        read(tmp_path / "bare")


def test_totals_are_no_class_and_no_image(tmp_path, command):
    def cells(_, tags):
        return [*(int(name in tags) for name in NAMES), len(tags)]

    path = table(tmp_path, ["image", *NAMES, "Total"], cells)
    path.write_text(path.read_text() + "Total,8,6,6,20\n")
    assert (marked(read(path)), marked(read(path), -1)) == (PRESENT, ABSENT)
    (report,) = offered(command, table(tmp_path, ["image", *NAMES, "Kinds"], cells))
    assert report["classes"] == NAMES


def test_a_heic_photo_names_the_plugin_that_reads_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x1cftypheic" + bytes(100))
    assert "pip install pillow-heif" in describe_bad_images([Survey([str(tmp_path / "a.HEIC")], "images")])


def test_a_column_with_no_label_is_a_class(tmp_path):
    write_photos(tmp_path, PHOTOS)
    dataset, *_ = load_checked(table(tmp_path, ["image", "fern", "red fox"], lambda row, _: [row % 2, ""]))
    assert dataset.classes == ["fern", "red fox"] and not dataset.train.labels[:, 1].any()


def test_a_folder_that_holds_a_table_is_not_read_as_classes(tmp_path, command):
    layouts.write_photos(tmp_path / "set", ["a/0.jpg", "b/1.jpg"])
    (tmp_path / "set/labels.csv").write_text("image,cat\na/0.jpg,1\nb/1.jpg,0\n")
    status, _, message = command("inspect", tmp_path / "set")
    assert status == 2 and f"Give {tmp_path / 'set/labels.csv'}" in message
