"""Decoding images of every kind, and checking them before training."""

import hashlib
import io
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import plbench
from plbench import Dataset, InputError, Split
from plbench.base.hashing import digest
from plbench.data.decoding import open_image
from plbench.data.images import Survey, describe_bad_images
from tests.layouts import load_checked, photo, write_photos


def check_images(images, title):
    survey = Survey(images, title)
    if faults := describe_bad_images([survey]):
        raise InputError(faults)
    return survey.checked(Split(images, np.ones((len(images), 1)))).hash


def encode(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, 200, 30, 60])
    return image


KINDS = {
    "grey": (encode(flat("L", 90), "JPEG"), (90, 90, 90)),
    "one bit": (encode(flat("1", 1), "PNG"), (255, 255, 255)),
    "CMYK JPEG": (encode(flat("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    "CMYK TIFF": (encode(flat("CMYK", (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
    "opaque": (encode(flat("RGBA", (10, 20, 30, 255)), "PNG"), (10, 20, 30)),
    "half clear": (encode(flat("RGBA", (255, 0, 0, 128)), "PNG"), (255, 127, 127)),
    "clear grey": (encode(flat("LA", (0, 0)), "PNG"), (255, 255, 255)),
    "palette": (encode(palette(), "PNG"), (200, 30, 60)),
    "clear palette": (encode(palette(), "PNG", transparency=1), (255, 255, 255)),
    "16-bit PNG": (encode(flat("I;16", 100 * 257), "PNG"), (100, 100, 100)),
    "16-bit TIFF": (encode(Image.fromarray(np.full((16, 16), 40 * 257, ">u2")), "TIFF"), (40, 40, 40)),
    "float": (encode(flat("F", 0.2), "TIFF"), (51, 51, 51)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_image_reaches_training_in_its_colour(tmp_path, kind):
    from plbench.training.pixels import load_pixels

    data, colour = KINDS[kind]
    (tmp_path / "image").write_bytes(data)
    assert check_images([str(tmp_path / "image")], "images")
    assert load_pixels([str(tmp_path / "image")], 0, 16)[:, 8, 8].tolist() == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_rotated_photo_is_turned_upright(kind):
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # its left edge is the top
    upright = np.asarray(open_image(encode(Image.fromarray(stored), kind, exif=exif), 64))
    assert upright.shape == (32, 16, 3) and upright[:12].min() > 240 and upright[20:].max() < 15


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    data = bytearray(encode(flat("L", 0), "PNG"))
    data[16:24] = struct.pack(">II", 16_000, 16_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(Image.DecompressionBombError):
        open_image(bytes(data), 1)
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(InputError, match=r"huge\.png: .*16,000 × 16,000 pixels, and the limit is 250,000,000"):
        check_images([str(tmp_path / "huge.png")], "images")


def test_the_hash_is_of_the_content_and_each_file_is_read_once(tmp_path, monkeypatch, empty_cache):
    write_photos(tmp_path, ["a.jpg", "b.jpg"])
    paths = [str(tmp_path / name) for name in ("a.jpg", "b.jpg")]
    expected = digest(b"".join(hashlib.sha256(photo(number)).digest()[:16] for number in (0, 1)))
    assert check_images(paths, "images") == expected
    with monkeypatch.context() as patch:
        patch.setattr("plbench.data.images.opened", None)
        assert check_images(paths, "images") == expected
    (tmp_path / "b.jpg").write_bytes(photo(2))
    assert check_images(paths, "images") != expected


def test_bad_images_are_counted_and_named_and_skipped_on_request(tmp_path):
    names = [f"{row}.jpg" for row in range(12)]
    write_photos(tmp_path, names[7:])
    (tmp_path / "0.jpg").mkdir()
    (tmp_path / "11.jpg").write_bytes(photo(0)[:-150])

    @plbench.register_dataset("holes")
    def holes():
        paths, labels = [tmp_path / name for name in names], np.where(np.eye(12), 1, -1)
        return Dataset(names, Split(paths[:9], labels[:9]), Split(paths[9:], labels[9:]), official=True)

    with pytest.raises(InputError) as refusal:
        load_checked("holes")
    message = str(refusal.value)
    assert "7 of the 9 training images of holes are missing" in message and "--skip-bad-images" in message
    assert "1 of the 3 test images of holes cannot be read" in message and "11.jpg" in message
    listed = Path(re.search(r"listed in (\S+)\. ", message)[1]).read_text().split()
    assert [Path(path).name for path in listed] == [*names[:7], "11.jpg"]

    dataset, checked, _ = load_checked("holes", skip_bad_images=True)
    assert dataset.train.labels.argmax(axis=1).tolist() == [7, 8] and len(dataset.test) == 2
    assert checked.hash == check_images(dataset.train.images, "images") and dataset.official is False
    assert dataset.notes[-2] == "7 training and 1 test images that are missing or unreadable were skipped"
    for name in ("7.jpg", "8.jpg"):
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match="leaves a split empty"):
        load_checked("holes", skip_bad_images=True)
