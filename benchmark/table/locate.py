"""From the image names in a table to files."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from .sheet import fold, is_image_file


def portable(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def locate_images(names: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """The path of each name, within whichever of `folders` holds the most of them."""
    finder = _FileFinder()
    sample = names[:: max(1, len(names) // 200)]
    folder = str(max(folders, key=lambda folder: sum(bool(finder.find(str(folder), name)) for name in sample)))
    return [finder.find(folder, name) or posixpath.join(folder, name) for name in names]


class _FileFinder:
    """Finds a file whose name is written in another case, as Windows and macOS allow, or without its extension."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find(self, folder: str, name: str) -> str | None:
        path = posixpath.join(folder, name)
        if os.path.isfile(path):  # noqa: PTH113 (Path is slow on millions)
            return path
        path = "/" if name.startswith("/") else folder
        for part in filter(None, name.split("/")):
            matches = self._listing(path).get(fold(part), [])
            if part != ".." and part not in matches and len(matches) != 1:
                return None
            path = posixpath.join(path, part if part == ".." or part in matches else matches[0])
        return path

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            try:
                entries = os.listdir(folder)  # noqa: PTH208
            except (OSError, ValueError):
                entries = []
            for entry in entries:
                listing.setdefault(fold(entry), []).append(entry)
                if is_image_file(entry):
                    listing.setdefault(fold(entry.rpartition(".")[0]), []).append(entry)
        return self._listings[folder]
