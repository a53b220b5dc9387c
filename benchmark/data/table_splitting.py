"""A seeded split for a table that has none.

A hash of its name puts each image, with its group and its copies, on one side. A few are then moved so that rare
classes have a positive on both. Those moves depend on the labels, so the split is kept in a file: later, only new
images are placed.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..base.console import count, say, warn
from ..base.errors import check_version, refusing
from ..base.files import atomic_write
from ..base.hashing import seed_for
from ..base.labels import Entries, Labels, known_entries
from .images import joined_by

SPLIT_VERSION = 1


def seeded_split(
    names: Sequence[str],
    paths: Sequence[str],
    groups: Sequence[str],
    labels: Labels,
    share: float,
    seed: int,
    file: Path,
) -> np.ndarray:
    """Which images are for testing. An image whose group is empty stands alone."""
    stored = _read(file)
    earlier = np.array([stored.get(name, -1) for name in names])
    keys = [("group", group) if group else ("image", name) for name, group in zip(names, groups, strict=True)]
    units = joined_by(keys, _copies(paths, earlier >= 0))
    firsts = np.unique(units, return_index=True)[1]
    draws = np.array([seed_for(seed, "split", *keys[row]) for row in firsts.tolist()]) / 2**56

    in_train, in_test = (np.bincount(units[earlier == side], minlength=len(draws)) for side in (0, 1))
    is_new = in_train + in_test == 0
    is_test = np.where(is_new, draws < share, in_test > in_train)
    _share_out(is_test, is_new, draws, _needs(units, known_entries(labels), labels.shape[1]))

    chosen = is_test[units]
    if moved := int((chosen != earlier)[earlier >= 0].sum()):
        warn(f"The groups have changed, so {count(moved, 'image')} changed sides in {file}.")
    if (chosen != earlier).any():
        _write(file, {**stored, **dict(zip(names, chosen.tolist(), strict=True))})
    return chosen


def _copies(paths: Sequence[str], is_placed: np.ndarray) -> list[bytes]:
    """Equal for a new image and its byte-for-byte copies. Images that are placed already never move each other."""
    contents = [b""] * len(paths)
    by_size: dict[int, list[int]] = {}
    for row, path in enumerate(() if is_placed.all() else paths):
        if os.path.isfile(path):  # noqa: PTH113 (Path is slow on millions)
            by_size.setdefault(os.path.getsize(path), []).append(row)  # noqa: PTH202
    placed: set[bytes] = set()
    for row in (row for rows in by_size.values() if len(rows) > 1 and not is_placed[rows].all() for row in rows):
        with contextlib.suppress(OSError), Path(paths[row]).open("rb") as file:  # the check of the images names it
            content = hashlib.file_digest(file, "sha256").digest()
            if not (is_placed[row] and content in placed):
                contents[row] = content
            if is_placed[row]:
                placed.add(content)
    return contents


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


def _read(file: Path) -> dict[str, int]:
    if not file.exists():
        return {}
    with refusing(f"The split in {file} cannot be read", "Restore it, or delete it to split anew."):
        content = json.loads(file.read_bytes())
        check_version(file, content["version"], SPLIT_VERSION)
        return {name: side for side, part in enumerate(("train", "test")) for name in content[part]}


def _write(file: Path, sides: dict[str, int]) -> None:
    train, test = (sorted(name for name in sides if sides[name] == side) for side in (0, 1))
    try:
        with atomic_write(file) as stream:
            stream.write(json.dumps({"version": SPLIT_VERSION, "test": test, "train": train}, indent=1).encode())
    except OSError as error:
        warn(
            f"The split cannot be kept in {file} ({error.strerror}), so a few images may change sides when labels are "
            "added. Move the table to a folder that you can write to, or give it a split column."
        )
    else:
        say(f"The split is kept in {file.name}, beside the table, so that adding labels does not move it.")
