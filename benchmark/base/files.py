"""Writing files so that a reader sees either the whole of one or none of it."""

import glob
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import InputError

PathName = str | os.PathLike[str]


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename. If writing fails, what was at `path` stays and the error names it."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Remove what killed writers left of `path`. The caller holds the lock that its writers take."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, allow_nan=False).encode())


def check_writable(folder: Path, fix: str) -> None:
    """Refuse a folder that could not be made or written to, without making it."""
    nearest = next(place for place in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a folder that you can write to. {fix}")


def writable_folder(path: Path, fix: str) -> Path:
    check_writable(path, fix)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {path} as a folder: {error.strerror}. {fix}") from error
    return path


def user_path(text: PathName) -> Path:
    """With `~` expanded. A name that only looks like a home folder, such as Excel's `~$labels.xlsx`, stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own would raise)


def cache_folder(kind: str) -> Path:
    """Where to keep what can be rebuilt and is shared between grids."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plbench"
    root = user_path(os.environ.get("PLBENCH_CACHE") or default).absolute()
    return writable_folder(root / kind, "Set PLBENCH_CACHE to a folder that you can write to.")
