"""Packs: many records in one file of JSON lines. The runs of suites follow them, and then any arrays."""

import base64
import functools
import itertools
import json
import lzma
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..base.console import format_bytes
from ..base.errors import InputError, refusing
from ..base.files import output_file
from ..base.hashing import digest
from .info import Origin

SUFFIX = ".records.xz"
_RUN, _ARRAY = "plbench-run", "plbench-array"
_XZ_START = b"\xfd7zXZ"
_DECIMALS = 4
_MOST_RECORD_BYTES = 10_000_000
_MOST_GROWTH = 1000
"""Of a pack's size, as it is unpacked. Real packs grow 30 to 300 times."""
_MOST_BYTES = 2_000_000_000
_ARRAY_BYTES_A_LINE = 3_000_000
_PLACEHOLDERS = {"data_root": "DATA_ROOT", "table": "TABLE", "weights": "WEIGHTS"}


def write_pack(
    path: Path,
    records: Iterable[dict[str, Any]],
    runs: Iterable[dict[str, Any]] = (),
    arrays: Iterable[tuple[str, np.ndarray]] = (),
) -> None:
    """From the records' stored forms. Like records lie together, so that they compress well."""
    lines = sorted(
        (record["method"]["name"], record["setting"]["name"], _line(record | {"checksum": checksum(record)}))
        for record in map(_compact, records)
    )
    text = b"".join([*(line for *_, line in lines), *(_line({"format": _RUN} | run) for run in runs)])
    with output_file(path) as file:
        file.write(lzma.compress(text))
        size = len(text)
        for line in itertools.chain.from_iterable(itertools.starmap(_array_lines, arrays)):
            file.write(lzma.compress(line, preset=0))  # a search for repeats would take long, and find none
            if (size := size + len(line)) > _MOST_BYTES:
                raise InputError(f"These scores pass a pack's limit of {format_bytes(_MOST_BYTES)}. Pack fewer cells.")


def _line(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, separators=(',', ':'))}\n".encode()


def checksum(record: Mapping[str, Any]) -> str:
    """It shows an edit of a packed record, but cannot stop anyone from computing another."""
    return digest({name: value for name, value in record.items() if name != "checksum"})


def _array_lines(name: str, array: np.ndarray) -> Iterator[bytes]:
    """All the values' lowest bytes come first, and then their next ones, since like bytes compress better together."""
    values = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    data = values.reshape(-1, 1).view(np.uint8).T.tobytes()
    about = {"format": _ARRAY, "name": name, "dtype": values.dtype.str, "shape": values.shape}
    for start in range(0, len(data) or 1, _ARRAY_BYTES_A_LINE):
        yield _line(about | {"data": base64.b64encode(data[start : start + _ARRAY_BYTES_A_LINE]).decode()})


def _compact(record: dict[str, Any]) -> dict[str, Any]:
    """Without its curves, its timing and the paths of the machine that it ran on."""
    return {
        **{name: value for name, value in record.items() if name != "scores_bytes"},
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
    with _refusing_damage(path):
        for line in _lines(path):
            content = json.loads(line)
            if isinstance(content, dict) and content.get("format") in (_RUN, _ARRAY):
                return
            yield content


def read_packed_runs(path: Path) -> list[Any]:
    with _refusing_damage(path):
        before_arrays = itertools.takewhile(lambda line: not _is_of(_ARRAY, line), _lines(path))
        return [json.loads(line) for line in before_arrays if _is_of(_RUN, line)]


def read_packed_arrays(path: Path) -> Mapping[str, np.ndarray]:
    """By name. They are read once, and must not be changed."""
    return _arrays(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size)


@functools.lru_cache(maxsize=8)
def _arrays(path: Path, *_: int) -> dict[str, np.ndarray]:
    arrays = {}
    with _refusing_damage(path):
        parts = (json.loads(line) for line in _lines(path) if _is_of(_ARRAY, line))
        for (name, kind, shape), lines in itertools.groupby(parts, lambda p: (p["name"], p["dtype"], p["shape"])):
            if (dtype := np.dtype(kind)).kind not in "biuf":
                raise ValueError("an array holds something other than numbers")
            data = np.frombuffer(b"".join(base64.b64decode(line["data"]) for line in lines), np.uint8)
            arrays[name] = np.ascontiguousarray(data.reshape(dtype.itemsize, -1).T).view(dtype).reshape(shape)
    return arrays


def _is_of(kind: str, line: bytes) -> bool:
    """By its first field, so that other lines need not be parsed."""
    return f'"{kind}"'.encode() in line[:40]


def _refusing_damage(path: Path) -> Any:
    return refusing(f"{path} is damaged", "Fetch it again, or remove it.")


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        is_pack = path.name.endswith(SUFFIX) or file.read(len(_XZ_START)) == _XZ_START
    if not is_pack:
        raise InputError(
            f"{path} is neither a results folder nor a pack, which ends in {SUFFIX}. To write a table into it, "
            "put --out before it. To rank another program's predictions, use `plbench import`, and to score them "
            "alone, `plbench score`."
        )
    limit = min(_MOST_BYTES, _MOST_RECORD_BYTES + _MOST_GROWTH * path.stat().st_size)
    with lzma.open(path) as lines:
        while line := lines.readline(_MOST_RECORD_BYTES):
            if len(line) == _MOST_RECORD_BYTES or lines.tell() > limit:
                most = f"{format_bytes(_MOST_RECORD_BYTES)} a record and {format_bytes(limit)} in all"
                raise ValueError(f"it unpacks to more than the limit of {most}")
            yield line
