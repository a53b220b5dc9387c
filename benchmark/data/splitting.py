"""The test split of a user's file: as its rows are marked, or else seeded.

In a seeded split, a hash of its name puts each image, with its group and its copies, on one side. A few are then moved
so that rare classes have a positive on both. Those moves depend on the labels, so the split is kept in a file: later,
only new images are placed.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..base.console import count, say, warn
from ..base.errors import InputError, check_version, refusing
from ..base.files import cache_folder, cache_path, write_whole
from ..base.hashing import digest, generator_for, seed_for
from ..base.labels import Entries, Labels, known_entries
from ..table.columns import TEST_SHARE
from .images import joined_by

SPLIT_VERSION = 1
Sides = dict[str, int]
"""1 for the name of each test image, and 0 for the others."""


def marked_split(source: Path, sides: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Which images are for testing, and notes. Each of `sides` is train, val, test or empty."""
    tested = "test" if (sides == "test").any() else "val"
    is_test, notes = sides == tested, []
    if is_test.all() or not is_test.any():
        raise InputError(f"{source} needs both training and test rows. Mark some of each in its `split`.")
    if tested == "val":
        notes.append("the rows marked as validation are the test rows")
    elif joined := int((sides == "val").sum()):
        notes.append(f"the training images include {joined:,} marked as validation")
    if unmarked := int((sides == "").sum()):
        notes.append(f"the training images include {unmarked:,} with no split")
    return is_test, notes


@dataclass(frozen=True)
class SeededSplit:
    source: Path
    """The user's file."""
    share: float
    seed: int
    grouping: str = ""
    """A hash of the options that say where the groups are, if any do."""

    @property
    def file(self) -> Path:
        variant = "" if (self.share, self.seed) == (TEST_SHARE, 0) else f"-{self.share:g}-seed{self.seed}"
        variant += f"-groups-{self.grouping}" if self.grouping else ""
        return self.source.with_name(f"{self.source.stem}.split{variant}.json")

    def of_images(
        self, names: Sequence[str], copies: Sequence[bytes], groups: Sequence[str], labels: Labels
    ) -> np.ndarray:
        """Which images are for testing. An image whose group is empty stands alone."""
        stored = read_split(self.file)
        # Images that are placed already never move each other. A new copy follows the first of them.
        firsts = {copy: name for copy, name in zip(copies[::-1], names[::-1], strict=True) if name in stored}
        pairs = zip(copies, names, strict=True)
        links = [copy if name not in stored or firsts[copy] == name else b"" for copy, name in pairs]
        return self._keep(stored, names, self.place(stored, names, groups, links, labels))

    def of_vectors(self, features: np.ndarray, groups: Sequence[str], labels: Labels) -> np.ndarray:
        """As `of_images`. A row is named by its content, so rows may be added anywhere, and reordered."""
        names, stored = [digest(row + 0) for row in features], read_split(self.file)  # adding 0 turns -0.0 into 0.0
        if stored.keys().isdisjoint(names):
            # By position, so that other features of the same items get the same split.
            is_test = generator_for(self.seed, "feature split").permutation(len(names)) < round(self.share * len(names))
            units = joined_by(names, groups)
            if not np.isin(units[is_test], units[~is_test]).any():
                return self._keep(stored, names, is_test)
        return self._keep(stored, names, self.place(stored, names, groups, names, labels))

    def place(
        self, stored: Sides, names: Sequence[str], groups: Sequence[str], copies: Sequence[object], labels: Labels
    ) -> np.ndarray:
        earlier = np.array([stored.get(name, -1) for name in names])
        keys = [("group", group) if group else ("image", name) for name, group in zip(names, groups, strict=True)]
        units = joined_by(keys, copies)
        if not units.any():
            raise InputError(f"{self.source} needs two images or more, in different groups, to be split. Add rows.")
        firsts = np.unique(units, return_index=True)[1]
        draws = np.array([seed_for(self.seed, "split", *keys[row]) for row in firsts.tolist()]) / 2**56
        in_train, in_test = (np.bincount(units[earlier == side], minlength=len(draws)) for side in (0, 1))
        is_new = in_train + in_test == 0
        # A new group of placed images is drawn too: by majority, nearly all would go to training.
        is_test = draws < np.where(is_new, self.share, in_test / np.maximum(in_train + in_test, 1))
        _share_out(is_test, is_new, draws, _needs(units, known_entries(labels), labels.shape[1]))
        return is_test[units]

    def _keep(self, stored: Sides, names: Sequence[str], is_test: np.ndarray) -> np.ndarray:
        if is_test.all() or not is_test.any():
            raise InputError(f"{self.source} needs both training and test rows. Add rows, or mark them in a `split`.")
        sides = dict(zip(names, is_test.tolist(), strict=True))
        if moved := sum(stored.get(name, side) != side for name, side in sides.items()):
            warn(f"The groups have changed, so {count(moved, 'image')} changed sides in {self.file}.")
        if (updated := stored | sides) != stored:
            _write(self.file, updated)
        return is_test


def _needs(units: np.ndarray, entries: Entries, classes: int) -> np.ndarray:
    """Sorted pairs of a thing that both sides should have, and a unit that has it.

    The things are a positive of each class, any negative, and any image.
    """
    things = np.where(entries.values == 1, entries.columns, classes).astype(np.int64)
    total = int(units.max()) + 1
    pairs = np.sort(np.concatenate([things * total + units[entries.rows], (classes + 1) * total + np.arange(total)]))
    return np.stack(np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], total))


def _share_out(is_test: np.ndarray, is_new: np.ndarray, draws: np.ndarray, needs: np.ndarray) -> None:
    """Move new units until each thing, the rarest first, is on both sides, without undoing that for another."""
    things, units = needs
    starts = np.searchsorted(things, np.arange(things[-1] + 2))
    by_unit = np.argsort(units, kind="stable")
    unit_starts = np.searchsorted(units[by_unit], np.arange(len(is_test) + 1))
    totals = np.diff(starts)
    held = np.stack([np.bincount(things[is_test[units] == side], minlength=len(totals)) for side in (False, True)])
    progress = True
    while progress:  # a move that one thing needs can free a unit for another
        progress = False
        for thing in np.argsort(totals, kind="stable"):
            if totals[thing] < 2 or held[:, thing].all():
                continue
            source = int(held[1, thing] > 0)
            holders = units[starts[thing] : starts[thing + 1]]
            holders = holders[is_new[holders]]
            for unit in holders[np.argsort(-draws[holders] if source else draws[holders])]:
                carried = things[by_unit[unit_starts[unit] : unit_starts[unit + 1]]]
                if not ((held[source, carried] == 1) & (totals[carried] > 1)).any():
                    is_test[unit], progress = not source, True
                    held[source, carried] -= 1
                    held[1 - source, carried] += 1
                    break


def _stand_in(file: Path) -> Path:
    """Where the split is kept if its own folder cannot be written to."""
    return cache_path("splits") / f"{digest(str(file.resolve()))}.json"


def read_split(file: Path) -> Sides:
    sides: Sides = {}
    for place in filter(os.path.exists, (_stand_in(file), file)):
        with refusing(f"The split in {place} cannot be read", "Restore it, or delete it to split anew."):
            content = json.loads(place.read_bytes())
            check_version(place, content["version"], SPLIT_VERSION)
            sides |= {name: side for side, part in enumerate(("train", "test")) for name in content[part]}
    return sides


def _write(file: Path, sides: Sides) -> None:
    train, test = (sorted(name for name in sides if sides[name] == side) for side in (0, 1))
    data = json.dumps({"version": SPLIT_VERSION, "test": test, "train": train}, indent=1).encode()
    try:
        write_whole(file, data)
    except OSError:
        cache_folder("splits")
        write_whole(file := _stand_in(file), data)
    say(f"The split is kept in {file}, so that adding labels or rows does not move it.")
