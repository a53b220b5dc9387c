"""Millions of image paths, at eight bytes each."""

from collections.abc import Iterator, Sequence
from typing import overload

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

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice | np.ndarray) -> "NumberedPaths": ...
    def __getitem__(self, rows: int | slice | np.ndarray) -> "str | NumberedPaths":
        chosen = self.ids[rows]
        return NumberedPaths(self.folder, chosen, self.sharded) if chosen.ndim else self._path(int(chosen))

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), 65536):
            yield from map(self._path, self.ids[start : start + 65536].tolist())

    def _path(self, number: int) -> str:
        name = f"{number:016x}"
        return f"{self.folder}_{name[0]}/{name}.jpg" if self.sharded else f"{self.folder}/{name}.jpg"
