"""Reading image files, and checking them all before training."""

import hashlib
import io
import os
import stat
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from ..base.console import progress_bar
from ..base.errors import InputError, describe, some
from ..base.files import atomic_write, cache_folder
from ..base.hashing import digest
from .dataset import Images, Split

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
_WHITES = (255, 1023, 4095, 65535)
"""Sensors fill 8, 10 or 12 bits of a 16-bit file, and the file does not say so."""
_STRETCHED = b"stretched"
"""Hashed after the bytes of such an image, so that features and cells from its near-black reading are not reused."""
_DIGEST = np.dtype("V16")
_NO_DIGEST = np.zeros((), _DIGEST)
_WORTH_A_FULL_REPORT = 20_000
"""Beyond so many images, missing ones are reported without first reading the others."""


def open_image(data: bytes, at_least: int) -> Image.Image:
    """Any image that Pillow reads, upright and in RGB. A JPEG may come smaller, but with sides of `at_least`.

    Transparent parts become white, and 16-bit values are scaled to 8 bits from the bits that they use.
    """
    return upright_rgb(_opened(data, at_least))


def _opened(data: bytes, at_least: int) -> Image.Image:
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


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF itself
    if (turn := turn_of(image)) is not None:
        image = image.transpose(turn)
    if white := _white_of(image):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _white_of(image: Image.Image) -> int | None:
    """For an image of over 8 bits: the top of the smallest usual range that holds its values."""
    if not image.mode.startswith(("I", "F")):
        return None
    brightest = np.nan_to_num(np.asarray(image, np.float32)).max()
    return next(
        (white for white in ((1, *_WHITES) if image.mode == "F" else _WHITES) if brightest <= white), _WHITES[-1]
    )


@dataclass(frozen=True, eq=False)
class CheckedImages:
    """Images as they were when a grid was planned. Its cells may train days later, at the end of a queue."""

    images: Images
    hash: str
    digests: np.ndarray | None = None
    """Of each file. None for images in memory."""
    groups: Sequence[str] | None = None

    @cached_property
    def units(self) -> np.ndarray:
        """A number from 0 for each image, equal for those that a chain of groups and exact copies joins."""
        digests = Survey(self.images, "images").digests if self.digests is None else self.digests
        return joined_by(digests.tolist(), () if self.groups is None else list(map(str, self.groups)))

    def read(self, row: int) -> bytes:
        data = Path(self.images[row]).read_bytes()
        planned = None if self.digests is None else self.digests[row].tobytes()
        if planned and _hash(data) != planned and _hash(data + _STRETCHED) != planned:
            raise InputError(f"{self.images[row]} has changed since the grid was planned. Run the command again.")
        return data


class Survey:
    """Which of a split's images exist, which can be read, and what they hold."""

    def __init__(self, images: Images, title: str) -> None:
        self.images, self.title = images, title
        self.missing = np.zeros(len(images), bool)
        self._stamps = hashlib.sha256(_STRETCHED)
        for row, path in enumerate(() if isinstance(images, np.ndarray) else images):
            try:
                status = os.stat(path)  # noqa: PTH116 (Path is slow on millions)
                self._stamps.update(repr((row, path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
                self.missing[row] = not stat.S_ISREG(status.st_mode)
            except (OSError, ValueError):
                self.missing[row] = True

    @cached_property
    def digests(self) -> np.ndarray:
        """A hash of each image, or zeros for a bad one. Kept while the files' names, sizes and times stay the same."""
        if isinstance(self.images, np.ndarray):
            return np.array([_hash(image.tobytes()) for image in self.images], _DIGEST)
        memo = cache_folder("images") / f"{self._stamps.hexdigest()[:32]}.digests"
        try:
            digests = np.fromfile(memo, _DIGEST).reshape(len(self.images))
        except (OSError, ValueError):
            digests = np.zeros(len(self.images), _DIGEST)
        unread = np.flatnonzero((digests == _NO_DIGEST) & ~self.missing)
        if not len(unread):
            return digests
        with (
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
            progress_bar(f"Checking {self.title}", len(unread)) as bar,
        ):
            for start in range(0, len(unread), 256):
                rows = unread[start : start + 256]
                digests[rows] = np.array(list(pool.map(_hash_if_readable, self.paths(rows))), _DIGEST)
                bar.update(len(rows))
        with atomic_write(memo) as file:
            file.write(digests.tobytes())
        return digests

    @property
    def contents(self) -> list[bytes]:
        """Equal for byte-for-byte copies, and empty for a bad image."""
        return [own.tobytes() if is_good else b"" for own, is_good in zip(self.digests, self.good, strict=True)]

    @property
    def good(self) -> np.ndarray:
        return np.ones(len(self.images), bool) if isinstance(self.images, np.ndarray) else self.digests != _NO_DIGEST

    def checked(self, good: Split) -> CheckedImages:
        if isinstance(self.images, np.ndarray):
            return CheckedImages(good.images, digest(self.images), groups=good.groups)
        digests = self.digests[self.good]
        return CheckedImages(good.images, digest(digests.tobytes()), digests, good.groups)

    def paths(self, rows: np.ndarray) -> list[str]:
        return [f"image {row}" if isinstance(self.images, np.ndarray) else self.images[row] for row in rows.tolist()]


def describe_bad_images(surveys: Sequence[Survey], *, in_haste: bool = False) -> str:
    """How many images are missing or unreadable, and which; empty if none is."""
    in_haste &= sum(len(survey.images) for survey in surveys) > _WORTH_A_FULL_REPORT
    faults = {(survey, "are missing"): survey.missing for survey in surveys if survey.missing.any()}
    if not (faults and in_haste):
        faults |= {(survey, "cannot be read"): ~survey.good & ~survey.missing for survey in surveys}
    found = {key: np.flatnonzero(mask) for key, mask in faults.items() if mask.any()}
    sentences = [
        f"{len(rows):,} of the {len(survey.images):,} {survey.title} {problem}: "
        + some(survey.paths(rows[:5]))
        + (f" and {len(rows) - 5:,} more." if len(rows) > 5 else ".")
        for (survey, problem), rows in found.items()
    ]
    if unread := [survey.images[rows[0]] for (survey, _), rows in found.items() if not survey.missing[rows[0]]]:
        sentences.append(f"Of {unread[0]}: {_why_unreadable(str(unread[0]))}.")
    if any(len(rows) > 5 for rows in found.values()):
        sentences.append(f"All are listed in {_write_list(found)}.")
    return " ".join(sentences)


def refuse_bad_images(surveys: Sequence[Survey]) -> None:
    if faults := describe_bad_images(surveys, in_haste=True):
        raise InputError(f"{faults} Check --data-root, restore them, or leave them out with --skip-bad-images.")


def copies_across(train: Survey, test: Survey) -> list[tuple[str, str]]:
    """Each test image that is a byte-for-byte copy of a training image, after that training image."""
    distinct, first = np.unique(train.digests, return_index=True)
    places = distinct.searchsorted(test.digests).clip(max=len(distinct) - 1)
    rows = np.flatnonzero((distinct[places] == test.digests) & test.good)
    return list(zip(train.paths(first[places[rows]]), test.paths(rows), strict=True))


def joined_by(*keys: Sequence[object]) -> np.ndarray:
    """A number for each image, equal for those that a chain of equal keys joins. An empty key joins nothing."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first: dict[object, int] = {}
    links = [(row, first.setdefault(key, row) if key else row) for own in keys for row, key in enumerate(own)]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(keys[0]), len(keys[0])))
    return connected_components(graph, directed=False)[1]


def _write_list(found: Mapping[tuple[Survey, str], np.ndarray]) -> Path:
    path = cache_folder("images") / f"bad-{digest([survey.images[0] for survey, _ in found])}.txt"
    with atomic_write(path) as file:
        for (survey, _), rows in found.items():
            file.writelines(os.fsencode(f"{survey.images[row]}\n") for row in rows)
    return path


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _checked_hash(path: str) -> bytes:
    data = Path(path).read_bytes()
    image = _opened(data, at_least=1)  # a JPEG decoded at an eighth of its size still shows damage
    upright_rgb(image)
    is_stretched = _white_of(image) not in (None, _WHITES[-1], *((1, 255) if image.mode == "F" else ()))
    return _hash(data + _STRETCHED if is_stretched else data)


def _hash_if_readable(path: str) -> bytes:
    try:
        return _checked_hash(path)
    except Exception:  # Pillow's decoders raise many kinds
        return _NO_DIGEST.tobytes()


def _why_unreadable(path: str) -> str:
    try:
        _checked_hash(path)
    except Exception as error:
        return why_unreadable(error)
    return "it was being changed"


def why_unreadable(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, or not an image that Pillow reads"
    return error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
