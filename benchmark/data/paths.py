"""Millions of image paths, at eight bytes each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


class NumberedPaths(Sequence[str]):
    """A compact sequence of the paths `folder/ID.jpg`, for 64-bit ids written as 16 hexadecimal digits.

    Make one with `NumberedPaths(folder, ids, sharded=False)`. If `sharded`, an image is in `folder_D/`, where D is the
    first digit of its id.
    """

    def __init__(self, folder: str, ids: np.ndarray, sharded: bool = False) -> None:
        self.folder, self.ids, self.sharded = folder, ids, sharded

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> Any:
        chosen = self.ids[rows]
        return NumberedPaths(self.folder, chosen, self.sharded) if chosen.ndim else self._path(int(chosen))

    def __iter__(self) -> Iterator[str]:
        return map(self._path, map(int, self.ids))

    def _path(self, number: int) -> str:
        name = f"{number:016x}"
        return f"{self.folder}_{name[0]}/{name}.jpg" if self.sharded else f"{self.folder}/{name}.jpg"
