"""Records: the truth about each cell, as JSON in `OUT/cells/NAME/`, with its scores beside it."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from ..base.console import warn
from ..base.errors import InputError, describe
from ..base.files import atomic_write, write_json
from .schema import Record
from .score_files import SCORES

FORMAT, VERSION = "plbench-record", 2
RECORD, CHECKPOINT, LOG = "record.json", "checkpoint.pt", "log.txt"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def write_record(folder: Path, record: Record, scores: Mapping[str, Any] | None = None) -> None:
    """The scores go first, so that a record never stands for a result that is not all there."""
    if scores is not None:
        with atomic_write(folder / SCORES) as file:
            np.savez(file, **scores)
        record = record.model_copy(update={"scores_bytes": (folder / SCORES).stat().st_size})
    write_json(folder / RECORD, stored_form(record))


def stored_form(record: Record) -> dict[str, Any]:
    return _without_nan({"format": FORMAT, "version": record.version, **record.model_dump(exclude_unset=True)})


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _NewerFormat(InputError):
    pass


def parse_record(content: Any, path: Path) -> Record:
    """Raises ValueError, with the first thing that is wrong, for anything but a record."""
    if not isinstance(content, dict) or content.get("format") != FORMAT or type(content.get("version")) is not int:
        raise ValueError("it is not a record")
    if content["version"] > VERSION:
        raise _NewerFormat(f"{path} was written by a newer plbench (format {content['version']}). Upgrade to read it.")
    try:
        return Record.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def read_record(folder: Path, quiet: bool = False) -> Record | None:
    """The cell's record as it is stored. None if it has none, or a damaged one, which is named unless `quiet`."""
    path = folder / RECORD
    try:
        record = parse_record(json.loads(path.read_bytes()), path)
        # Scores may be deleted to save space, but must not be cut short.
        path = folder / SCORES
        if record.status == "done" and path.exists() and path.stat().st_size != record.scores_bytes:
            raise ValueError("its size has changed")
    except FileNotFoundError:
        return None
    except _NewerFormat:
        raise
    except (OSError, ValueError, RecursionError) as error:
        if not quiet:
            warn(f"{path} is damaged ({describe(error)[:120]}) and is not used. Running its grid rebuilds it.")
        return None
    record.folder = folder
    return record
