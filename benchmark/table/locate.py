"""From the names in a table to what they stand for: image files, and images and classes that are known already."""

import contextlib
import functools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from ..base.errors import InputError, unknown_name
from ..base.markup import unguarded
from .sheet import fold, is_image_file, quoted, tidy, typed_name
from .values import plain

_UPLOAD = re.compile(r".*/data/(upload/\d+/((?:[0-9a-f]{8}-)?(.+)))")
"""Label Studio's address for a file that was uploaded. It puts a random prefix before the name."""


class NameFinder:
    """Finds a name as another file holds it. A spreadsheet may have changed its case, or made a number of 007."""

    def __init__(self, places: Iterable[tuple[str, int]], exact: Callable[[str], str], loose: Callable[[str], str]):
        self._spellings = exact, loose, lambda name: plain(loose(name))
        self._places: list[dict[str, set[int]]] = [{} for _ in self._spellings]
        for name, place in set(places):
            for spell, known in zip(self._spellings, self._places, strict=True):
                known.setdefault(spell(name), set()).add(place)

    def find(self, name: str) -> int | None:
        for spell, known in zip(self._spellings, self._places, strict=True):
            # An apostrophe before a formula's sign is one that plbench wrote.
            for text in (unguarded(name), name) if unguarded(name) != name else (name, name.removeprefix("'")):
                if len(places := known.get(spell(text), ())) == 1:
                    return min(places)
        return None


class ClassFinder(NameFinder):
    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(((name, column) for column, name in enumerate(classes)), tidy, typed_name)
        self._classes = classes

    def column(self, name: str, place: str) -> int:
        if (column := self.find(name)) is None:
            raise InputError(f"{place}: {unknown_name('class', quoted(tidy(name))[1:-1], self._classes)}")
        return column


def portable(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def locate_images(names: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """The path of each name, within whichever of `folders` holds the most of them.

    A name may be in another case, as Windows and macOS allow, or lack its extension, or be Label Studio's address.
    """
    listing = functools.cache(_listing)
    originals = Counter(fold(match[3]) for match in map(_UPLOAD.fullmatch, names) if match)

    def find(folder: str, name: str) -> str | None:
        spellings = [name]
        if match := _UPLOAD.fullmatch(name):
            # Two uploads of one name are different photos, and the original could be either.
            spellings += [match[1], match[2], *([f"upload:{match[3]}"] if originals[fold(match[3])] == 1 else [])]
        elif "/data/local-files/?d=" in name:
            parts = unquote(name.partition("?d=")[2]).split("/")  # from a root that may lie above the folder
            spellings += ["/".join(parts[start:]) for start in range(max(1, len(parts) - 1))]
        return next(filter(None, (find_one(folder, spelling) for spelling in spellings)), None)

    def find_one(folder: str, name: str) -> str | None:
        if os.path.isfile(path := posixpath.join(folder, name)):  # noqa: PTH113 (Path is slow on millions)
            return path
        path = "/" if name.startswith("/") else folder
        for part in filter(None, name.split("/")):
            matches = listing(path).get(fold(part), [])
            if part != ".." and part not in matches and len(matches) != 1:
                return None
            path = posixpath.join(path, part if part == ".." or part in matches else matches[0])
        return path

    sample = names[:: max(1, len(names) // 200)]
    folder = max(map(str, folders), key=lambda folder: sum(bool(find(folder, name)) for name in sample))
    return [find(folder, name) or posixpath.join(folder, name) for name in names]


def _listing(folder: str) -> dict[str, list[str]]:
    """The entries that each loosely written name may stand for."""
    listing: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, ValueError):
        for entry in os.listdir(folder):  # noqa: PTH208
            uploaded = "upload:" + re.sub(r"[^-\w.]", "", tidy(entry).replace(" ", "_"))
            for name in {entry, uploaded, entry.rpartition(".")[0] if is_image_file(entry) else entry}:
                listing.setdefault(fold(name), []).append(entry)
    return listing
