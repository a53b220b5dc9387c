"""Records: the truth about each cell, as JSON in `OUT/cells/NAME/`, with its scores beside it."""

import json
import math
import zipfile
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from ..base.console import warn
from ..base.errors import InputError, describe
from ..base.files import PathName, atomic_write, user_path, write_json
from .packs import SUFFIX, read_pack

FORMAT, VERSION = "plbench-record", 1
RECORD, SCORES, CHECKPOINT, LOG = "record.json", "scores.npz", "checkpoint.pt", "log.txt"
Record = dict[str, Any]

_PARTS = {
    *("id", "requested", "dataset", "setting", "mask", "seed", "tuned", "method", "recipe", "backbone"),
    *("training_revision", "status", "reason", "written", "epochs", "evaluations"),
}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def write_record(folder: Path, record: Record, scores: Mapping[str, Any] | None = None) -> None:
    """The scores go first, so that a record never stands for a result that is not all there."""
    if scores is not None:
        with atomic_write(folder / SCORES) as file:
            np.savez(file, **scores)
        record = {**record, "scores_bytes": (folder / SCORES).stat().st_size}
    write_json(folder / RECORD, _without_nan({"format": FORMAT, "version": VERSION, **record}))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _check(record: Any, path: Path) -> None:
    if record["format"] == FORMAT and record["version"] > VERSION:
        raise InputError(f"{path} was written by a newer plbench (format {record['version']}). Upgrade to read it.")
    if record["format"] != FORMAT or not record.keys() >= _PARTS:
        raise ValueError("parts are missing")


def read_record(folder: Path, quiet: bool = False) -> Record | None:
    """The cell's record. None if it has none, or a damaged one, which is named unless `quiet`."""
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes())
        _check(record, path)
        # Scores may be deleted to save space, but must not be cut short.
        path = folder / SCORES
        if record["status"] == "done" and path.exists() and path.stat().st_size != record["scores_bytes"]:
            raise ValueError("its size has changed")
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        if not quiet:
            warn(f"{path} is damaged ({describe(error)[:120]}) and is not used. Running its grid rebuilds it.")
        return None
    return {**record, "folder": str(folder)}


def read_records(folders: Iterable[PathName]) -> list[Record]:
    """The records of the cells that were asked for under `folders`; first stages alone are left out."""
    records: list[Record] = []
    for folder in map(user_path, folders):
        packs, cells = sorted(folder.glob(f"*{SUFFIX}")), folder / "cells"
        if not (packs or cells.is_dir()):
            raise InputError(f"{folder} holds no results. Give the folder that a grid's --out named.")
        own: list[Record | None] = [record for pack in packs for record in _unpack(pack)]
        own += [read_record(cell) for cell in sorted(cells.glob("*")) if cell.is_dir()]
        # A cell that is in a pack and has a folder too counts once, as the folder has it.
        records += {record["id"]: record for record in own if record}.values()
    return [record for record in records if record["requested"]]


def _unpack(pack: Path) -> list[Record]:
    records = read_pack(pack)
    try:
        for record in records:
            _check(record, pack)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{pack} is not a pack of records ({describe(error)[:120]}). Remove it.") from error
    return [{**record, "folder": str(pack.parent / "cells" / record["id"]), "pack": str(pack)} for record in records]


def stored_form(record: Record) -> Record:
    """Without what reading it added."""
    return {name: value for name, value in record.items() if name not in ("folder", "pack", "conflict")}


def read_scores(record: Record, *names: str) -> list[np.ndarray]:
    if "pack" in record:
        raise InputError(f"This needs scores, and {record['pack']} holds only metrics. Run its grid to get them.")
    path = Path(record["folder"]) / SCORES
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"The scores in {path} cannot be read ({describe(error)[:120]}). Delete its folder and run the grid again."
        ) from error
