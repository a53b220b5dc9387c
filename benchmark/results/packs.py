"""Packs: many records in one small file, for results that are published without their scores."""

import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..base.errors import InputError, describe
from ..base.files import atomic_write

SUFFIX = ".records.xz"
_DECIMALS = 4


def write_pack(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """A line of JSON for each record. Like records lie together, so that they compress well."""
    lines = sorted(
        (record["method"]["name"], record["setting"]["name"], json.dumps(_compact(record), separators=(",", ":")))
        for record in records
    )
    with atomic_write(path) as file:
        file.write(lzma.compress("".join(f"{line}\n" for *_, line in lines).encode()))


def _compact(record: dict[str, Any]) -> dict[str, Any]:
    """Without its curves, its timing and the paths of the machine that it ran on."""
    places = {"data_root": "DATA_ROOT", "table": "TABLE", "weights": "WEIGHTS"}
    return {
        **{name: value for name, value in record.items() if name not in ("cost", "scores_bytes")},
        "epochs": [],
        "prior": None,
        "evaluations": _rounded(record["evaluations"]),
        "backbone": {**record["backbone"], "weights_file": None},
        "origin": {name: places.get(name, value) for name, value in record["origin"].items()},
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, _DECIMALS) if isinstance(value, float) else value


def read_pack(path: Path) -> list[Any]:
    try:
        with lzma.open(path) as lines:
            return [json.loads(line) for line in lines]
    except (OSError, EOFError, ValueError, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged ({describe(error)[:120]}). Fetch it again, or remove it.") from error
