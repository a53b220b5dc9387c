"""Packs: many records in one small file, for results that are published without their scores."""

import json
import lzma
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..base.console import format_bytes
from ..base.errors import InputError, refusing
from ..base.files import output_file
from .schema import Origin

SUFFIX = ".records.xz"
_XZ_START = b"\xfd7zXZ"
_DECIMALS = 4
_MOST_RECORD_BYTES = 10_000_000
_MOST_GROWTH = 1000
"""Of a pack's size, as it is unpacked. Real packs grow 30 to 300 times."""
_MOST_BYTES = 2_000_000_000
_PLACEHOLDERS = {"data_root": "DATA_ROOT", "table": "TABLE", "weights": "WEIGHTS"}


def write_pack(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """A line of JSON for each record's stored form. Like records lie together, so that they compress well."""
    lines = sorted(
        (record["method"]["name"], record["setting"]["name"], json.dumps(_compact(record), separators=(",", ":")))
        for record in records
    )
    with output_file(path) as file:
        file.write(lzma.compress("".join(f"{line}\n" for *_, line in lines).encode()))


def _compact(record: dict[str, Any]) -> dict[str, Any]:
    """Without its curves, its timing and the paths of the machine that it ran on."""
    return {
        **{name: value for name, value in record.items() if name not in ("scores_bytes", "label_files")},
        "epochs": [],
        "prior": None,
        "cost": record["cost"] and {"steps": record["cost"]["steps"]},
        "evaluations": json.loads(json.dumps(record["evaluations"]), parse_float=lambda x: round(float(x), _DECIMALS)),
        "backbone": {**record["backbone"], "weights_file": None},
        "origin": without_paths(Origin(**record["origin"])).model_dump(),
    }


def without_paths(origin: Origin) -> Origin:
    places = {name: placeholder for name, placeholder in _PLACEHOLDERS.items() if getattr(origin, name)}
    plugins = [Path(plugin).name for plugin in origin.plugins]
    return origin.model_copy(update={**places, "plugins": plugins, "out": None, "directory": None})


def read_pack(path: Path) -> Iterator[Any]:
    """The JSON of each record, one at a time, so that a file of something else is refused at its first line."""
    with refusing(f"{path} is damaged", "Fetch it again, or remove it."):
        with path.open("rb") as file:
            is_pack = path.name.endswith(SUFFIX) or file.read(len(_XZ_START)) == _XZ_START
        if not is_pack:
            raise InputError(
                f"{path} is neither a results folder nor a pack, which ends in {SUFFIX}. To write a table into it, "
                "put --out before it. To score another program's predictions, use `plbench score`."
            )
        limit = min(_MOST_BYTES, _MOST_RECORD_BYTES + _MOST_GROWTH * path.stat().st_size)
        with lzma.open(path) as lines:
            while line := lines.readline(_MOST_RECORD_BYTES):
                if len(line) == _MOST_RECORD_BYTES or lines.tell() > limit:
                    most = f"{format_bytes(_MOST_RECORD_BYTES)} a record and {format_bytes(limit)} in all"
                    raise ValueError(f"it unpacks to more than the limit of {most}")
                yield json.loads(line)
