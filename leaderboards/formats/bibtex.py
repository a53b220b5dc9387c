"""The papers behind a leaderboard's rows, as a BibTeX file that only ever grows, so that a user may edit it."""

import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from plbench.base.files import atomic_write

from ..tables.model import Row, Table

_HEADER = b"% Written by plbench: the papers of the built-in methods in a leaderboard."
_KEY = re.compile(rb"@\w+\s*[{(]\s*([^\s,]+)\s*,")
_PAPERS = resources.files("plbench.methods") / "papers.bib"


def keys_of(row: Row) -> list[str]:
    return [key for key in row.shown.cite.split(",") if re.fullmatch(r"[\w:./-]+", key, re.ASCII)]


def add_entries(path: Path, tables: Iterable[Table]) -> None:
    """Append those that the file lacks. It is handled as bytes, since an editor may have saved it in any encoding."""
    content = (path.read_bytes() if path.exists() else b"") or _HEADER + b"\n"
    wanted = {key.encode() for table in tables for row in table.rows for key in keys_of(row)}
    wanted -= set(_KEY.findall(content.lower()))  # BibTeX ignores a key's case
    entries = [entry for entry in _PAPERS.read_bytes().strip().split(b"\n\n") if _KEY.findall(entry)[0] in wanted]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content + b"".join(b"\n" + entry + b"\n" for entry in entries))
