"""What a user gives a model to tag: files, everything in folders, pictures in memory, or feature vectors."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..base.console import count, say, warn
from ..base.errors import InputError, some
from ..base.files import user_path
from ..data.dataset import as_features
from ..data.decoding import USUAL_WHITES, Whites, upright_rgb
from ..data.features import read_array, read_arrays
from ..table.sheet import is_image_file

Picture = str | os.PathLike[str] | Image.Image | np.ndarray
Source = str | np.ndarray
"""A file's path, or uint8 pixels [H, W, 3]."""


def find_images(images: Picture | Iterable[Picture], whites: Whites = USUAL_WHITES) -> dict[str | int, Source]:
    """Each image once: a file under its path as it was given, and one in memory under its place in the list."""
    is_one = isinstance(images, str | os.PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
    given: list[Picture] = [images] if is_one else list(images)  # type: ignore[list-item, arg-type]
    paths = [os.fspath(item) for item in given if isinstance(item, str | os.PathLike)]
    if missing := [shown(path) for path in paths if not os.path.lexists(_expanded(path))]:
        raise InputError(f"There is no such file or folder as {some(missing)}. Check the path.")
    sources: dict[str | int, Source] = {}
    others: list[str] = []
    for place, item in enumerate(given):
        if not isinstance(item, str | os.PathLike):
            sources[place] = _pixels(item, whites)
        elif Path(path := _expanded(os.fspath(item))).is_dir():
            files = list(_walk(path))
            sources |= {file: file for file in files if is_image_file(file)}
            others += [file for file in files if not is_image_file(file)]
        else:
            sources[path] = path
    if not sources:
        where = f"in {some([shown(path) for path in paths])}" if paths else "to tag"
        raise InputError(f"There are no images {where}. Give files, or folders that hold .jpg, .png and the like.")
    if others:
        say(f"Passed over {count(len(others), 'file')} not named like an image: {some(list(map(shown, others)), 3)}.")
    return sources


def _expanded(path: str) -> str:
    return path if os.path.lexists(path) else os.path.expanduser(path)  # noqa: PTH111 (Path would read "" as ".")


def _walk(top: str) -> Iterator[str]:
    """In the order of their names. Hidden files, such as macOS's `._` copies and thumbnails, are left out."""

    def report(error: OSError) -> None:
        warn(f"{shown(error.filename)} is left out: {error.strerror}.")

    seen = set()
    for folder, folders, files in os.walk(top, onerror=report, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link may lead in a circle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (str(Path(folder, name)) for name in sorted(files) if not name.startswith("."))


def _pixels(image: object, whites: Whites) -> np.ndarray:
    if isinstance(image, Image.Image):
        return np.array(upright_rgb(image, whites))
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size:
        return np.ascontiguousarray(image)
    given = f"{image.dtype} {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
    raise InputError(f"An image is a path, a PIL image or a uint8 array [H, W, 3], not {given}.")


def shown(path: str) -> str:
    """A name that is safe to print on one line of a terminal."""
    return path if path and path.isprintable() else ascii(path)


def find_vectors(given: Any, length: int) -> dict[str | int, np.ndarray]:
    """Each vector under its row, counted from 0; or, from several files, under FILE:ROW."""
    items = [given] if isinstance(given, str | os.PathLike) else given
    if isinstance(items, list | tuple) and items and all(isinstance(item, str | os.PathLike) for item in items):
        arrays = {os.fspath(item): _vectors_in(item, length) for item in items}
    else:
        arrays = {"The array": as_features(np.atleast_2d(np.asarray(given)))}
    for name, vectors in arrays.items():
        if vectors.shape[1] != length or not len(vectors):
            raise InputError(f"{name} has the shape {vectors.shape}. Give one or more vectors of {length:,} features.")
    return {
        f"{name}:{row}" if len(arrays) > 1 else row: vector
        for name, vectors in arrays.items()
        for row, vector in enumerate(vectors)
    }


def _vectors_in(name: str | os.PathLike[str], length: int) -> np.ndarray:
    path = user_path(name)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"This model takes vectors of {length:,} features, not images, and {name} is not a .npy or .npz file. "
            "Give an array [N, D] in a .npy file, or under `features` in a .npz file."
        )
    values = read_array(path) if path.suffix.lower() == ".npy" else read_arrays(path, ("features",))["features"]
    return as_features(np.atleast_2d(values), path)
