"""From the bytes of an image file to upright 8-bit RGB."""

import importlib.util
import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from ..base.errors import InputError, describe

MOST_PIXELS = 250_000_000
# Pillow's own limit is below what phone cameras write.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, 2 * MOST_PIXELS)
# So is its limit on a PNG's colour profile below what scanners write.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 64 * 2**20)

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
FULL_RANGE = 65535


class Whites(NamedTuple):
    """The value that is white in an image of over 8 bits: the first of its kind that holds all of the image.

    Sensors fill 8, 10 or 12 bits of a 16-bit file, and the file does not say so. A dataset has one value for each kind
    that it holds, so that brightness is comparable among its images.
    """

    grey: tuple[float, ...] = (255, 1023, 4095, FULL_RANGE)
    colour: tuple[float, ...] = (255, 1023, 4095, FULL_RANGE)
    floating: tuple[float, ...] = (1, 255, 1023, 4095, FULL_RANGE)

    def of(self, kind: str, brightest: float) -> float:
        choices = getattr(self, kind)
        return next((white for white in choices if brightest <= white), choices[-1])


USUAL_WHITES = Whites()


def open_image(data: bytes, at_least: int, whites: Whites = USUAL_WHITES) -> Image.Image:
    """Any image that Pillow reads, upright and in RGB. A JPEG may come smaller, but with sides of `at_least`."""
    return upright_rgb(opened(data, at_least), whites)


def thumbnail(image: str | np.ndarray) -> Image.Image:
    """Of a file or of pixels, to be shown."""
    picture = Image.fromarray(image) if isinstance(image, np.ndarray) else open_image(Path(image).read_bytes(), 256)
    picture.thumbnail((256, 256))
    return picture


def opened(data: bytes, at_least: int) -> Image.Image:
    if data[4:12] in (b"ftypheic", b"ftypheix"):
        if not importlib.util.find_spec("pillow_heif"):
            raise InputError("it is a HEIC photo, and reading those takes a plugin: pip install pillow-heif")
        importlib.import_module("pillow_heif").register_heif_opener()
    image = Image.open(io.BytesIO(data))
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError(
            f"it has {image.width:,} × {image.height:,} pixels, and the limit is {MOST_PIXELS:,} in all"
        )
    image.draft(None, (at_least, at_least))
    return image


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What sets it upright. An EXIF block that cannot be read says nothing."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises many kinds
        return None


def upright_rgb(image: Image.Image, whites: Whites) -> Image.Image:
    """Transparent parts become white."""
    kind, values = deep_values(image) or ("", None)
    if kind == "colour":  # loading the caller's image would lose its lower bits for the next call
        image = Image.open(io.BytesIO(_file_of(image)))
    image.load()  # which turns a TIFF itself
    turn = turn_of(image)
    if values is not None:
        image = _in_eight_bits(image, values, whites.of(kind, values.max()))
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def deep_values(image: Image.Image) -> tuple[str, np.ndarray] | None:
    """For an image of over 8 bits: its field of `Whites`, and its values. Pillow clips grey, and cuts colour."""
    if image.mode.startswith(("I", "F")):
        return "floating" if image.mode == "F" else "grey", np.nan_to_num(np.asarray(image, np.float32))
    if not _has_deep_colour(image):
        return None
    import cv2

    values = cv2.imdecode(np.frombuffer(_file_of(image), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.ndim != 3:
        raise ValueError("its 16-bit colours cannot be decoded")
    return "colour", values[..., 2::-1]


def _has_deep_colour(image: Any) -> bool:
    """Of a file that is not loaded yet."""
    if image.mode not in ("RGB", "RGBA") or not getattr(image, "tile", None):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return image.format == "PNG" and ";16" in image.tile[0][3]


def _file_of(image: Any) -> bytes:
    image.fp.seek(0)
    return image.fp.read()


def _in_eight_bits(image: Image.Image, values: np.ndarray, white: float) -> Image.Image:
    if values.ndim == 3 and white == FULL_RANGE:
        return image
    if white < FULL_RANGE and (values > 2 * white).mean() > 0.1:
        raise ValueError(f"it reaches {values.max():g}, and {white:g} was white in training: scale it to that")
    scaled = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def why_unreadable(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, or not an image that Pillow reads"
    return error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
