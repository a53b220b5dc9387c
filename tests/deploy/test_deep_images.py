"""Images of over 8 bits, from training to `predict` and the manual's ONNX example."""

import hashlib
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import plbench
from plbench.base.hashing import digest
from plbench.data.decoding import open_image
from plbench.training import pixels
from tests.helpers import PROJECT
from tests.layouts import load_checked

PICTURE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
GREY = PICTURE[..., 0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, values):
    assert cv2.imwrite(name, values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]])
    return name


def twelve_bits(picture):
    return (picture * (4095 / 255)).round().astype(np.uint16)


def table(images, ending="png"):
    """The last third is for testing. Every second image is `bright`."""
    rows = [
        f"{save(f'{row}.{ending}', values)},{row % 2},{'train' if 3 * row < 2 * len(images) else 'test'}"
        for row, values in enumerate(images)
    ]
    Path("labels.csv").write_text("\n".join(["image,bright,split", *rows]))
    return "labels.csv"


def exported(command, images, *flags):
    quick = ["--backbone", "small-cnn", "--set", "image_size=32", "--set", "precision=float32", "--devices", "cpu"]
    assert command("run", "--methods", "ridge", "--datasets", table(images), *quick)[0] == 0
    assert command("export", "runs", "--out", "model", "--devices", "cpu", *flags)[0] == 0
    return plbench.load_model("model", device="cpu")


def scores(model, *images):
    return model.predict(images)[model.classes].to_numpy()


def dim_and_bright():
    return [np.roll(GREY, row) // (1 if row % 2 else 5) for row in range(30)]


@pytest.mark.parametrize("kind", ["grey", "colour", "floating"])
def test_a_dataset_has_one_scale(kind):
    pictures = [np.roll(PICTURE if kind == "colour" else GREY, row) // (1 if row % 2 else 5) for row in range(6)]
    if kind == "floating":  # the bright images end just above 1
        path = table([(picture * (1.01 / 255)).astype(np.float32) for picture in pictures], "tiff")
    else:
        path = table([twelve_bits(picture) for picture in pictures])
    _, train, test = load_checked(path)
    loaded = [pixels.load_checked(part, row, 32) for part in (train, test) for row in range(len(part.images))]
    for tensor, picture in zip(loaded, pictures, strict=True):
        assert (tensor.permute(1, 2, 0).numpy() == np.atleast_3d(picture)).all()


@pytest.mark.parametrize("second", [1, 5])
def test_the_hash_changes_only_where_the_pixels_do(second):
    """The last release scaled each image by its own depth, and hashed a word after one of 12 bits or fewer."""
    _, train, _ = load_checked(table([twelve_bits(np.roll(GREY, row) // (second if row else 1)) for row in range(6)]))
    hashes = (hashlib.sha256(Path(path).read_bytes() + b"stretched").digest()[:16] for path in train.images)
    assert (train.hash == digest(b"".join(hashes))) == (second == 1)


def test_a_model_keeps_the_scale_of_its_dataset(command):
    model = exported(command, [twelve_bits(picture) for picture in dim_and_bright()])
    dim = GREY // 5
    deep, plain = scores(model, save("dim.png", twelve_bits(dim)), save("plain.png", dim))
    assert deep == pytest.approx(plain, abs=1e-5) and deep < scores(model, save("bright.png", GREY))[0]
    frame = model.predict(["dim.png", save("full.png", GREY.astype(np.uint16) * 257)])
    assert "4095 was white in training" in frame.attrs["unreadable"]["full.png"]


@pytest.mark.parametrize("ending", ["png", "tiff"])
def test_twelve_bits_of_colour_are_the_eight_bit_picture(ending):
    data = Path(save(f"deep.{ending}", twelve_bits(PICTURE))).read_bytes()
    np.testing.assert_array_equal(open_image(data, 32), PICTURE)


def test_a_model_of_the_first_release_scales_from_the_full_range():
    model = plbench.load_model(PROJECT / "tests/expected/model-v1", device="cpu")
    grey, colour = twelve_bits(GREY), twelve_bits(PICTURE)
    expected = scores(model, Image.fromarray((grey / 257).round().astype(np.uint8)), (colour >> 8).astype(np.uint8))
    np.testing.assert_allclose(scores(model, save("grey.png", grey), save("colour.png", colour)), expected, atol=1e-5)


def test_a_model_of_the_second_release_scales_each_image_by_its_depth():
    model = plbench.load_model(PROJECT / "tests/release/4323f4e/project/calibrated-model", device="cpu")
    deep, plain = scores(model, save("deep.png", twelve_bits(GREY)), save("plain.png", GREY))
    np.testing.assert_allclose(deep, plain, atol=1e-5)


@pytest.mark.slow
def test_predict_and_the_onnx_example_score_every_kind_as_its_eight_bit_picture(command):
    pytest.importorskip("onnxruntime", reason="needs the extra `onnx`")
    model = exported(command, dim_and_bright(), "--onnx")
    (example,) = re.findall(r"```python\n(import json.*?)```", (PROJECT / "docs/export.md").read_text(), re.DOTALL)
    dark, is_clear = PICTURE // 2, np.arange(32)[:, None] < np.arange(32)
    alpha, on_white = np.where(is_clear, 0, 255).astype(np.uint8), np.where(is_clear[..., None], np.uint8(255), dark)
    cases = [
        ("grey.png", twelve_bits(GREY // 2), GREY // 2),
        ("colour.png", twelve_bits(dark), dark),
        ("float.tiff", (GREY // 2 / 255).astype(np.float32), GREY // 2),
        ("cutout.png", np.dstack([dark, alpha]), on_white),
        ("deep-cutout.png", np.dstack([twelve_bits(dark), alpha.astype(np.uint16) * 257]), on_white),
    ]
    for name, values, picture in cases:
        expected, variables = scores(model, Image.fromarray(picture)), {}
        exec(example.replace("photos/cat.jpg", save(name, values)), variables)
        with Image.open(name) as opened:
            for found in (variables["scores"], scores(model, name), scores(model, opened), scores(model, opened)):
                np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=name)
