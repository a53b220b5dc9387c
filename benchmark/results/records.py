"""Records: the truth about each cell, as JSON in `OUT/cells/NAME/`, with its scores beside it."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..base.errors import check_version
from ..base.files import unless_damaged, write_json
from .migrations import upgrade_record
from .schema import VERSION, Record, Result
from .score_files import SCORES, write_arrays

FORMAT = "plbench-record"
RECORD, CHECKPOINT, LOG = "record.json", "checkpoint.pt", "log.txt"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def cell_folder(out: Path, title: str, cell_id: str) -> Path:
    return out / "cells" / f"{re.sub(r'[^a-z0-9.]+', '-', title.lower()).strip('.-')[:100]}-{cell_id}"


def write_record(folder: Path, record: Record, scores: Mapping[str, Any] | None = None) -> None:
    """The scores go first, so that a record never stands for a result that is not all there."""
    if scores is not None:
        write_arrays(folder / SCORES, scores)
        record = record.model_copy(update={"scores_bytes": (folder / SCORES).stat().st_size})
    write_json(folder / RECORD, stored_form(record))


def stored_form(record: Record) -> dict[str, Any]:
    """JSON values, with null for a number that is not finite. That of a result also holds its role, as packs do."""
    version = record.version if isinstance(record, Result) else VERSION
    text = json.dumps({"format": FORMAT, "version": version, **record.model_dump()})
    return json.loads(text, parse_constant=lambda _: None)


def parse_record(content: Any, path: Path) -> Result:
    """Raises ValueError, with the first thing that is wrong, for anything but a record."""
    if not isinstance(content, dict) or content.get("format") != FORMAT or type(content.get("version")) is not int:
        raise ValueError("it is not a record")
    check_version(path, content["version"], VERSION)
    try:
        return Result.model_validate(upgrade_record(content))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a field is missing or of the wrong type: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def read_record(folder: Path, quiet: bool = False) -> Result | None:
    """The cell's record, with no run's say. None if it has none, or a damaged one, which is named unless `quiet`."""
    path, scores, fix = folder / RECORD, folder / SCORES, "Running its grid rebuilds it."
    with unless_damaged(path, fix, quiet):
        record = parse_record(json.loads(path.read_bytes()), path).model_copy(update={"folder": folder})
        with unless_damaged(scores, fix, quiet):  # they may be deleted to save space, but must not be cut short
            if record.status == "done" and scores.exists() and scores.stat().st_size != record.scores_bytes:
                raise ValueError("its size has changed")
            return record
    return None
