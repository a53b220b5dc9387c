"""The feature vectors that a user gives to a model that trained on features."""

import os
from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.files import user_path
from ..data.dataset import as_features
from ..data.features import read_array, read_arrays


def find_vectors(given: Any, length: int) -> dict[str | int, np.ndarray]:
    """Each vector under its row, counted from 0; or, from several files, under FILE:ROW."""
    items = [given] if isinstance(given, str | os.PathLike) else given
    if isinstance(items, list | tuple) and items and all(isinstance(item, str | os.PathLike) for item in items):
        arrays = {os.fspath(item): _from_file(item, length) for item in items}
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


def _from_file(name: str | os.PathLike[str], length: int) -> np.ndarray:
    path = user_path(name)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"This model takes vectors of {length:,} features, not images, and {name} is not a .npy or .npz file. "
            "Give an array [N, D] in a .npy file, or under `features` in a .npz file."
        )
    values = read_array(path) if path.suffix.lower() == ".npy" else read_arrays(path, ("features",))["features"]
    return as_features(np.atleast_2d(values), path)
