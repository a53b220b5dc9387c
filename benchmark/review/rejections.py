"""The suggestions that were answered with no. They are kept in a file beside the table, and are never made again."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..base.errors import check_version, refusing
from ..base.files import write_json

VERSION = 1


class Rejection(NamedTuple):
    image: str
    """As the table's split file names it."""
    name: str
    """The class, as `typed_name` spells it."""
    suggested: int


def rejections_file(table: Path) -> Path:
    return table.with_name(f"{table.stem}.rejected.json")


def read_rejections(table: Path) -> set[Rejection]:
    file = rejections_file(table)
    if not file.exists():
        return set()
    with refusing(f"The answers in {file} cannot be read", "Restore it, or delete it to be asked again."):
        content = json.loads(file.read_bytes())
        check_version(file, content["version"], VERSION)
        return {Rejection(*entry) for entry in content["rejected"]}


def write_rejections(table: Path, rejections: Collection[Rejection]) -> None:
    write_json(rejections_file(table), {"version": VERSION, "rejected": sorted(rejections)})
