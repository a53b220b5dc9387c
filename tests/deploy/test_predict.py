"""Loading and using a model. Every release must open expected/model-v1, of the first format: never remake it."""

import csv
import hashlib
import io
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit

import plbench
from plbench.datasets.shapes import COLOURS, SPRITE, _sprites, shapes
from plbench.deploy.heatmaps import heat_of
from plbench.results.metrics import evaluate

MODEL = Path(__file__).parents[1] / "expected/model-v1"
DATA = shapes(train_images=1, test_images=12)


@pytest.fixture(scope="module")
def model():
    return plbench.load_model(MODEL, device="cpu")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/deep").mkdir(parents=True)
    names = [f"photos/{'deep/' * (row >= 8)}{row:02}.png" for row in range(12)]
    for name, pixels in zip(names, DATA.test.images, strict=True):
        Image.fromarray(pixels).save(name)
    return names


@pytest.fixture
def edited(tmp_path):
    def edit(change, encoding="utf-8"):
        folder = shutil.copytree(MODEL, tmp_path / "edited", dirs_exist_ok=True)
        content = json.loads((folder / "model.json").read_bytes())
        change(content)
        (folder / "model.json").write_text(json.dumps(content), encoding=encoding)
        return folder

    return edit


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_first_format_still_gives_its_runs_scores(model):
    stored = json.loads(MODEL.with_name("model-v1-logits.json").read_text())["logits"]
    state = torch.get_rng_state()
    frame = plbench.load_model(str(MODEL), device=torch.device("cpu")).predict(DATA.test.images[:4], batch_size=3)
    np.testing.assert_allclose(frame[DATA.classes], expit(stored), atol=1e-3)
    assert list(frame) == ["image", *DATA.classes, "tags"] and frame.image.tolist() == [0, 1, 2, 3]
    for _, row in frame.iterrows():
        assert row.tags == sorted(
            (name for name, cut in model.thresholds.items() if row[name] >= cut), key=lambda name: -row[name]
        )
    assert any(frame.tags) and torch.equal(state, torch.get_rng_state())


def test_files_pictures_and_arrays_score_alike(model, photos):
    pixels = DATA.test.images[0]
    turned, exif = Image.fromarray(pixels).transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    turned.save("turned.png", exif=exif)
    with Image.open("turned.png") as opened:
        given = [Path(photos[0]), "turned.png", opened, Image.fromarray(pixels).convert("RGBA"), pixels]
        scores = model.predict(given)[model.classes].to_numpy()
    np.testing.assert_allclose(scores, [scores[0]] * 5, atol=1e-4)
    with pytest.raises(plbench.InputError, match="uint8"):
        model.predict(pixels / 255)


def test_csv_and_json_lines_agree_and_score_reads_the_csv(command, model, photos, tmp_path):
    assert command("predict", MODEL, tmp_path / "photos", "--out", "new/tags.csv", "--batch-size", 5)[:2] == (0, "")
    header, *rows = read_csv("new/tags.csv")
    lines = [json.loads(line) for line in command("predict", MODEL, "photos", "--format", "JSONL")[1].splitlines()]
    assert header == ["image", *DATA.classes, "tags"] and [line["image"] for line in lines] == photos
    for row, line in zip(rows, lines, strict=True):
        assert list(map(float, row[1:-1])) == pytest.approx(list(line["scores"].values()), abs=1e-4)
        assert row[-1] == ";".join(line["tags"])

    labels = [[name, *(row == 1).astype(int)] for name, row in zip(photos, DATA.test.labels, strict=True)]
    Path("labels.csv").write_text("\n".join(",".join(map(str, row)) for row in [header[:-1], *labels]))
    status, output, errors = command("score", "--scores", "new/tags.csv", "--labels", "labels.csv", "--json")
    expected = evaluate(model.predict(photos)[model.classes].to_numpy(), DATA.test.labels)["mAP"]
    assert (status, errors) == (0, "") and json.loads(output)["mAP"] == pytest.approx(expected)


def test_bad_files_are_reported_and_the_rest_go_on(command, model, photos):
    Path("photos/00-empty.jpg").touch()
    Path("photos/00-cut.png").write_bytes(Path(photos[0]).read_bytes()[:200])
    Path("photos/00-link.jpg").symlink_to("nowhere")
    os.mkfifo("photos/00-pipe.jpg")
    Path("photos/deep/loop").symlink_to("..")
    for name in ("notes.txt", "._00.png"):
        Path("photos", name).write_text("no image")
    status, _, errors = command("predict", MODEL, "photos", photos[0], "--out", "tags.csv", "--batch-size", 2)
    assert status == 0 and [row[0] for row in read_csv("tags.csv")[1:]] == photos
    assert errors.count("is left out") == 4 and "notes.txt" in errors and "12 images; 4 could not" in errors
    assert len(model.predict("photos").attrs["unreadable"]) == 4

    before = Path("tags.csv").read_bytes()
    assert command("predict", MODEL, "photos/00-cut.png", "--out", "tags.csv")[0] == 2
    assert Path("tags.csv").read_bytes() == before


def test_odd_names_stay_text(command, photos, edited):
    def rename(content):
        content["classes"][:3] = ["=1+1", "tags", 'é,"x"']
        content["thresholds"] = dict.fromkeys(content["classes"], 1) | {"=1+1": 0}

    folder = edited(rename, "utf-8-sig")
    names = [
        "=cmd().png",
        "-a.png",
        'a, "b"; é 漢.PNG',
        "line\nbreak.png",
        "car\rriage.png",
        os.fsdecode(b"\xe9.png"),
        "bare",
    ]
    for name in names:
        shutil.copy(photos[0], name)
    for out in ("tags.csv", "tags.jsonl"):
        assert command("predict", "--out", out, "--", folder, *names)[0] == 0
    header, *rows = read_csv("tags.csv")
    assert header[:4] == ["image", "'=1+1", "tags", 'é,"x"'] and header[-1] == "predicted_tags"
    assert [row[0] for row in rows] == ["'=cmd().png", "'-a.png", *names[2:5], r"\udce9.png", "bare"]
    assert {row[-1] for row in rows} == {"'=1+1"}
    assert [json.loads(line)["image"] for line in Path("tags.jsonl").read_text().splitlines()] == names
    Path("labels.csv").write_text("image,=1+1,tags\n=cmd().png,1,0\n-a.png,0,1\n")
    assert list(json.loads(command("score", "--scores", "tags.csv", "--labels", "labels.csv", "--json")[1])["AP"]) == [
        "=1+1",
        "tags",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.png"], "no such file"),
        ([""], "no such file"),
        (["empty"], "no images in empty"),
        (["photos", "--out", "labels.csv"], "is kept"),
        (["photos", "--out", "photos/00.png", "--format", "csv"], "is kept"),
        (["photos", "--out", "tags.xlsx"], "--format"),
        (["photos", "--out", "labels.csv/tags.csv"], "Cannot write"),
        (["photos", "--batch-size", "0"], "--batch-size"),
        (["photos", "--threshold", "50"], "--threshold"),
        (["photos", "--precision", "half"], "float16"),
        (["photos", "--devices", "99"], "Bad device"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_lost(command, photos, arguments, message):
    Path("empty").mkdir()
    Path("labels.csv").write_text("image,tags\na.png,cat\n")
    status, output, errors = command("predict", MODEL, *arguments)
    assert (status, output) == (2, "") and message in errors
    assert Path("labels.csv").read_text() == "image,tags\na.png,cat\n"


@pytest.mark.parametrize(
    "table",
    [
        "image,split,tags\na.png,train,cat\n",
        "image,group,tags\na.png,1,cat\n",
        "image,cat,price_tags\na.png,1,0\n",
        "image,cat,tags\n",
    ],
)
def test_labels_with_a_header_like_that_of_predictions_are_kept(model, photos, table):
    Path("labels.csv").write_text(table)
    with pytest.raises(plbench.InputError, match="is kept"):
        model.predict_to("labels.csv", photos[0])
    assert Path("labels.csv").read_text() == table


@pytest.mark.parametrize(("name", "split"), [("car; auto", lambda cell: cell.split("|")), ("a;\nb|c", json.loads)])
def test_tags_can_be_told_apart_whatever_their_names_hold(photos, edited, name, split):
    def rename(content):
        content["classes"][0] = name
        content["thresholds"] = dict.fromkeys(content["classes"], 0)

    model = plbench.load_model(edited(rename))
    for _ in range(2):  # earlier predictions are replaced
        model.predict_to("tags.csv", photos[0])
    assert sorted(split(read_csv("tags.csv")[1][-1])) == sorted(model.classes)


def test_rows_are_written_as_their_batches_are_scored(model, photos, monkeypatch):
    output, written, run = io.StringIO(), [], model._scores
    monkeypatch.setattr("sys.stdout", output)
    monkeypatch.setattr(model, "_scores", lambda batch: written.append(output.getvalue().count("\n")) or run(batch))
    model.predict_to(None, "photos", format="jsonl", batch_size=5)
    assert written == [0, 5, 10]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(version=99), "newer plbench"),
        (lambda content: content.update(format="other"), "does not describe"),
        (lambda content: content.pop("preprocessing"), "preprocessing"),
        (lambda content: content["thresholds"].update({"red disc": 50}), "red disc"),
        (lambda content: content["thresholds"].pop("red disc"), "red disc"),
        (lambda content: content["preprocessing"].update(size=10**6), "size"),
        (lambda content: content["preprocessing"].update(mean=[0, 0, 0]), "test pattern"),
        (lambda content: content["architecture"].update(map_shape=[10**12, 4, 4]), "differ in"),
        (lambda content: content["architecture"].update(backbone="local-dir:."), "Unknown backbone"),
        (lambda content: content["architecture"]["own"].update(method="plugin.py"), "Upgrade"),
        (lambda content: content["architecture"]["own"]["options"].update(k="many"), "does not fit"),
    ],
)
def test_a_bad_manifest_is_refused(edited, change, message):
    with pytest.raises(plbench.InputError, match=message):
        plbench.load_model(edited(change))


def test_damaged_weights_and_pickles_are_refused(edited, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    data = pickle.dumps(Touch())
    folder = edited(lambda content: content.update(weights_sha256=hashlib.sha256(data).hexdigest()))
    with pytest.raises(plbench.InputError, match="checksum"):
        plbench.load_model(folder)
    (folder / "model.safetensors").write_bytes(data)
    with pytest.raises(plbench.InputError, match="not a safetensors file"):
        plbench.load_model(folder)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(plbench.InputError, match="not an exported model"):
        plbench.load_model(tmp_path)


@pytest.fixture
def scene(tmp_path):
    """A red frame at the top right, and cyan stripes at the bottom left."""
    pixels = np.full((32, 32, 3), 45, np.uint8)
    for shape, colour, top, left in (("frame", "red", 1, 21), ("stripes", "cyan", 21, 1)):
        pixels[top : top + SPRITE, left : left + SPRITE][_sprites()[shape]] = COLOURS[colour]
    Image.fromarray(pixels).save(tmp_path / "scene.png")
    return str(tmp_path / "scene.png")


def test_heat_lies_on_the_object(model, scene):
    heat = heat_of(model, scene, ["red frame", "cyan stripes"])
    assert [tuple(np.array(divmod(plane.argmax(), 4)) // 2) for plane in heat] == [(0, 1), (1, 0)]


def test_a_heads_heat_is_the_class_map_if_the_head_is_linear(scene):
    linear, headed = (plbench.load_model(MODEL) for _ in range(2))
    network = headed._scorer.network
    network.head = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), network.classifier)
    ours, theirs = (heat_of(model, scene, ["red frame"])[0] for model in (headed, linear))
    np.testing.assert_allclose(ours, theirs - theirs.mean(), atol=0.01)


def test_two_models_are_drawn_side_by_side(command, scene, edited, tmp_path):
    other, out = edited(lambda content: None), tmp_path / "maps.png"
    (tmp_path / "$bad$.png").touch()
    sizes = []
    for flags in ([], ["--compare", other]):
        status, _, errors = command(
            "heatmap", MODEL, scene, tmp_path / "$bad$.png", "--classes", "Red Frame", "--out", out, *flags
        )
        assert status == 0 and "is left out" in errors
        with Image.open(out) as sheet:
            sizes.append(sheet.size)
    assert sizes[1][0] == sizes[0][0] and sizes[1][1] > 1.7 * sizes[0][1]
    assert "Did you mean red frame" in command("heatmap", MODEL, scene, "--classes", "red fame", "--out", out)[2]
    assert "is kept" in command("heatmap", MODEL, scene, "--out", scene)[2]


@pytest.mark.parametrize("given", ["cup, mug", '["cup, mug"]'])
def test_a_class_with_a_comma_can_be_drawn(command, scene, edited, tmp_path, given):
    def rename(content):
        content["thresholds"]["cup, mug"] = content["thresholds"].pop(content["classes"][0])
        content["classes"][0] = "cup, mug"

    assert command("heatmap", edited(rename), scene, "--classes", given, "--out", tmp_path / "maps.png")[0] == 0


def test_corrected_tags_are_kept(command, photos):
    for _ in range(2):
        assert command("predict", MODEL, "photos", "--out", "tags.csv")[0] == 0
    Path("tags.csv").write_text(corrected := Path("tags.csv").read_text().rstrip() + ";red disc\n")
    status, _, message = command("predict", MODEL, "photos", "--out", "tags.csv")
    assert status == 2 and "was changed" in message and Path("tags.csv").read_text() == corrected
