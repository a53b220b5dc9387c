"""Checking all of a dataset's images before training."""

import contextlib
import dataclasses
import hashlib
import os
import stat
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..base.console import count, progress_bar, warn
from ..base.errors import InputError, some
from ..base.files import cache_folder, write_whole
from ..base.hashing import digest
from .dataset import FREQUENCY_GROUPS, Dataset, DatasetReader, Images, Split, keep_images, with_frequency_groups
from .decoding import FULL_RANGE, USUAL_WHITES, Whites, deep_values, opened, upright_rgb, why_unreadable

_STRETCHED = b"stretched"
"""Hashed after the bytes of a grey image that fills few of its bits. Stored cells have it in their ids."""
_DIGEST = np.dtype("V16")
_NO_DIGEST = np.zeros((), _DIGEST)
_FINDING = np.dtype([("digest", _DIGEST), ("kind", "S8"), ("brightest", "<f4")])
"""The kind is a field of `Whites`, or empty for an image of 8 bits."""
_WORTH_A_FULL_REPORT = 20_000
"""Beyond so many images, missing ones are reported without first reading the others."""


@dataclasses.dataclass(frozen=True, eq=False)
class CheckedImages:
    """Images as they were when a grid was planned. Its cells may train days later, at the end of a queue."""

    images: Images
    hash: str
    digests: np.ndarray | None = None
    """Of each file. None for images in memory."""
    groups: Sequence[str] | None = None
    whites: Whites = USUAL_WHITES

    @cached_property
    def units(self) -> np.ndarray:
        """A number from 0 for each image, equal for those that a chain of groups and exact copies joins."""
        return joined_by(self._contents, () if self.groups is None else list(map(str, self.groups)))

    @cached_property
    def shuffled(self) -> np.ndarray:
        """The rows in a random order, which new labels, names or rows do not upset."""
        return np.array(sorted(range(len(self._contents)), key=self._contents.__getitem__))

    @cached_property
    def _contents(self) -> list[bytes]:
        return (Survey(self.images, "images").digests if self.digests is None else self.digests).tolist()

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
        self.leaks = np.zeros(len(images), bool)
        """The training images that are left out, because they would give a test image away."""
        self._stamps = hashlib.sha256()
        for row, path in enumerate(() if isinstance(images, np.ndarray) else images):
            try:
                status = os.stat(path)  # noqa: PTH116 (Path is slow on millions)
                self._stamps.update(repr((row, path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
                self.missing[row] = not stat.S_ISREG(status.st_mode)
            except (OSError, ValueError):
                self.missing[row] = True

    @cached_property
    def digests(self) -> np.ndarray:
        """A hash of each image, or zeros for a bad one."""
        if isinstance(self.images, np.ndarray):
            return np.array([_hash(image.tobytes()) for image in self.images], _DIGEST)
        return np.ascontiguousarray(self._findings["digest"])

    @cached_property
    def _findings(self) -> np.ndarray:
        """Kept while the files' names, sizes and times stay the same."""
        memo = cache_folder("images") / f"{self._stamps.hexdigest()[:32]}.findings"
        try:
            findings = np.fromfile(memo, _FINDING).reshape(len(self.images))
        except (OSError, ValueError):
            findings = np.zeros(len(self.images), _FINDING)
        unread = np.flatnonzero((findings["digest"] == _NO_DIGEST) & ~self.missing)
        if not len(unread):
            return findings
        threads = min(16, os.cpu_count() or 1)
        with ThreadPoolExecutor(threads) as pool, progress_bar(f"Checking {self.title}", len(unread)) as bar:
            for rows in np.split(unread, range(256, len(unread), 256)):
                for row, finding in zip(rows, pool.map(_examine, [self.images[row] for row in rows]), strict=True):
                    if not isinstance(finding, Exception):
                        findings[row] = finding
                bar.update(len(rows))
        write_whole(memo, findings.tobytes())
        return findings

    def brightest(self, kind: str) -> list[float]:
        """The largest value of each image of this kind."""
        if isinstance(self.images, np.ndarray):
            return []
        return self._findings["brightest"][self._findings["kind"] == kind.encode()].tolist()

    @property
    def contents(self) -> list[bytes]:
        """Equal for byte-for-byte copies, and empty for a bad image."""
        return [content if any(content) else b"" for content in self.digests.tolist()]

    @property
    def good(self) -> np.ndarray:
        return np.ones(len(self.images), bool) if isinstance(self.images, np.ndarray) else self.digests != _NO_DIGEST

    def checked(self, good: Split, whites: Whites = USUAL_WHITES) -> CheckedImages:
        if isinstance(self.images, np.ndarray):
            return CheckedImages(good.images, digest(good.images), groups=good.groups)
        digests, implied = self.digests[self.good & ~self.leaks], Whites(colour=(FULL_RANGE,))
        # The whites are hashed only where the digests do not imply them.
        pairs = ((kind, value) for kind in Whites._fields for value in self.brightest(kind))
        extra = [whites] if any(whites.of(*pair) != implied.of(*pair) for pair in pairs) else []
        return CheckedImages(good.images, digest(digests.tobytes(), *extra), digests, good.groups, whites)


def survey_images(reader: DatasetReader, dataset: Dataset) -> tuple[Survey, Survey]:
    train = Survey(dataset.train.images, f"training images of {reader.name}")
    return train, Survey(dataset.test.images, f"test images of {reader.name}")


def accept_images(
    reader: DatasetReader, dataset: Dataset, surveys: tuple[Survey, Survey], skip_bad_images: bool
) -> Dataset:
    """`dataset` with good images only, and notes on what the surveys found."""
    train, test = surveys
    if faults := describe_bad_images(surveys, in_haste=not skip_bad_images):
        if not skip_bad_images:
            raise InputError(f"{faults} Check --data-root, restore them, or leave them out with --skip-bad-images.")
        warn(faults)
        dataset = keep_images(dataset, train.good, test.good, "that are missing or unreadable were skipped")
        if dataset.official:
            dataset = dataclasses.replace(dataset, official=False, notes=["not the official split", *dataset.notes])
        if reader.built_in and tuple(dataset.class_groups or ()) == FREQUENCY_GROUPS:
            dataset = with_frequency_groups(dataset)
    if not reader.is_table:
        return dataset
    if reader.default_settings != ("cole",):  # a published split is kept as it is
        contents = [content for survey in surveys for content in survey.digests[survey.good].tolist()]
        dataset, train.leaks[train.good] = without_leaks(dataset, contents)
    elif copies := copies_across(train, test):
        note = f"the test rows include {count(len(copies), 'image')} also found among the training rows"
        return dataclasses.replace(dataset, notes=[*dataset.notes, note])
    # No test image has a copy in training, so no validation image should. A stray few cannot move a score.
    contents = train.digests[train.good & ~train.leaks].tolist()
    if len(set(contents)) < 0.99 * len(contents):
        groups = [f"copies {unit}" for unit in joined_by(contents, dataset.train.groups or ())]
        dataset = dataclasses.replace(dataset, train=dataclasses.replace(dataset.train, groups=groups))
    return dataset


def without_leaks(dataset: Dataset, contents: Sequence[bytes] = ()) -> tuple[Dataset, np.ndarray]:
    """`dataset` without the training rows that groups or equal `contents` join to a test row, and which those were."""
    groups = [group for split in (dataset.train, dataset.test) for group in split.groups or [""] * len(split)]
    train_units, test_units = np.split(joined_by(groups, contents), [len(dataset.train)])
    leaks = np.isin(train_units, test_units)
    if leaks.all():
        raise InputError(
            "Every training image is a copy of a test image, or in a group with one, so none is left to train on. "
            "Mark whole groups as `test`, or remove the split, and plbench will draw one."
        )
    if leaks.any():
        note = f"left out for being a copy of a test image, or in its group: {count(leaks.sum(), 'training image')}"
        train = dataset.train._take(np.flatnonzero(~leaks))
        dataset = dataclasses.replace(dataset, train=train, notes=[*dataset.notes, note])
    return dataset, leaks


def common_whites(surveys: Sequence[Survey]) -> Whites:
    """One scale for all the whole numbers in a dataset's images, and one for all the floats."""
    whites = USUAL_WHITES
    if values := [value for survey in surveys for kind in ("grey", "colour") for value in survey.brightest(kind)]:
        white = whites.of("grey", max(values))
        whites = whites._replace(grey=(white,), colour=(white,))
    if values := [value for survey in surveys for value in survey.brightest("floating")]:
        # One value of 1.01 must not turn the images that end at 1 black.
        white = whites.of("floating", max(values))
        is_usual = white == whites.of("floating", min(values)) and max(values) <= white
        whites = whites._replace(floating=(white if is_usual else max(values),))
    return whites


def describe_bad_images(surveys: Sequence[Survey], *, in_haste: bool = False) -> str:
    """How many images are missing or unreadable, and which; empty if none is."""
    in_haste &= sum(len(survey.images) for survey in surveys) > _WORTH_A_FULL_REPORT
    faults = [(survey, "are missing", survey.missing) for survey in surveys if survey.missing.any()]
    if not (faults and in_haste):
        faults += [(survey, "cannot be read", ~survey.good & ~survey.missing) for survey in surveys]
    sentences, listed, is_cut = [], list[str](), False
    for survey, problem, is_bad in faults:
        if paths := [str(survey.images[row]) for row in np.flatnonzero(is_bad).tolist()]:
            sentences.append(f"{len(paths):,} of the {len(survey.images):,} {survey.title} {problem}: {some(paths)}.")
            listed, is_cut = listed + paths, is_cut or len(paths) > 5
            if problem == "cannot be read" and isinstance(error := _examine(paths[0]), Exception):
                sentences.append(f"Of {paths[0]}: {why_unreadable(error)}.")
    if is_cut:
        file = cache_folder("images") / f"bad-{digest(listed[0])}.txt"
        write_whole(file, os.fsencode("\n".join([*listed, ""])))
        sentences.append(f"All are listed in {file}.")
    return " ".join(sentences)


def copies_across(train: Survey, test: Survey) -> list[tuple[int, int]]:
    """The row of each test image that is a byte-for-byte copy of a training image, after that image's row."""
    distinct, first = np.unique(train.digests, return_index=True)
    places = distinct.searchsorted(test.digests).clip(max=len(distinct) - 1)
    rows = np.flatnonzero((distinct[places] == test.digests) & test.good)
    return list(zip(first[places[rows]].tolist(), rows.tolist(), strict=True))


def joined_by(*keys: Sequence[object]) -> np.ndarray:
    """A number for each image, equal for those that a chain of equal keys joins. An empty key joins nothing."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first: dict[object, int] = {}
    links = [(row, first.setdefault(key, row) if key else row) for column in keys for row, key in enumerate(column)]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(keys[0]), len(keys[0])))
    return connected_components(graph, directed=False)[1]


def joined_groups(groups: Sequence[str], photos: Sequence[object]) -> list[str]:
    """One name for the groups that have a photo in common, which all copies of it get."""
    units = joined_by(groups, [f"photo {photo}" for photo in photos]).tolist()
    names = {unit: group for unit, group in zip(units[::-1], groups[::-1], strict=True) if group}
    return [names.get(unit, "") for unit in units]


def find_copies(paths: Sequence[str]) -> list[bytes]:
    """Equal for byte-for-byte copies, and empty for a file that has none. Few files are read whole."""

    def middle(path: str) -> bytes:
        with Path(path).open("rb") as file:
            file.seek(file.seek(0, os.SEEK_END) // 2)
            return _hash(file.read(4096))

    seen: dict[int, Any] = dict.fromkeys(range(len(paths)))
    for look in (os.path.getsize, middle, lambda path: _hash(Path(path).read_bytes())):
        rows, seen = list(seen), {}
        for row in rows:
            with contextlib.suppress(OSError, ValueError):  # the check of the images names it
                seen[row] = look(paths[row])
        counts = Counter(seen.values())
        seen = {row: key for row, key in seen.items() if key and counts[key] > 1}
    return [seen.get(row, b"") for row in range(len(paths))]


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _examine(path: str) -> tuple[bytes, str, float] | Exception:
    """A `_FINDING`, or why the image cannot be read."""
    try:
        data = Path(path).read_bytes()
        image = opened(data, at_least=1)  # a JPEG decoded at an eighth of its size still shows damage
        deep = deep_values(image)
        upright_rgb(image, USUAL_WHITES)
    except Exception as error:  # Pillow's decoders raise many kinds
        return error
    if deep is None:
        return _hash(data), "", 0
    kind, brightest = deep[0], deep[1].max()
    stretched = {"grey": (255, 1023, 4095), "colour": (), "floating": (1023, 4095)}[kind]
    suffix = _STRETCHED if USUAL_WHITES.of(kind, brightest) in stretched else b""
    return _hash(data + suffix), kind, brightest
