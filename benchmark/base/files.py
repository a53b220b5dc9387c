"""Writing files so that a reader sees either the whole of one or none of it."""

import fcntl
import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from .errors import InputError

PathName = str | os.PathLike[str]


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename. If writing fails, what was at `path` stays and the error names it."""
    draft = draft_of(path)
    try:
        with draft.open("wb") as file, held(draft):
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def draft_of(path: Path, ending: str = "tmp") -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.{ending}")


@contextmanager
def held(draft: Path) -> Iterator[bool]:
    """Lock a file or a folder, until this process ends at the latest. False if another process holds it."""
    descriptor, is_free = os.open(draft, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
    finally:
        os.close(descriptor)


def remove_drafts(path: Path) -> None:
    """Remove what killed writers left of `path`."""
    for draft in path.parent.glob(f".{glob.escape(path.name[:50])}*"):
        if re.search(r"\.[0-9a-f]{8}\.(tmp|old)$", draft.name):
            with suppress(OSError), held(draft) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextmanager
def output_file(path: Path) -> Iterator[IO[bytes]]:
    """`atomic_write` for a file that the user named, among the user's own."""
    remove_drafts(path)
    with atomic_write(path) as file:
        yield file


def check_replaceable(path: Path, kind: str, is_ours: Callable[[bytes], bool], flag: str = "--out") -> None:
    """A slip in a file's name must not cost the user a file. Only an empty one, or one of this `kind`, is replaced."""
    if os.path.lexists(path) and not (path.is_file() and (not (data := path.read_bytes()) or is_ours(data))):
        raise InputError(f"{path} holds something other than {kind}, and is kept. Name another place in {flag}.")


def free_disk(folder: Path) -> int:
    """In bytes. The folder need not exist yet."""
    folder = folder.absolute()
    return shutil.disk_usage(next(own for own in (folder, *folder.parents) if own.exists())).free


def is_plot(data: bytes) -> bool:
    """By the name that the library writes into each of its files."""
    return b"Matplotlib v" in data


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
    """A path with `~` expanded. A name that only looks like a home folder, such as `~$labels.xlsx`, stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own would raise)


def cache_folder(kind: str) -> Path:
    """Where to keep what can be rebuilt and is shared between grids."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plbench"
    root = user_path(os.environ.get("PLBENCH_CACHE") or default).absolute()
    return writable_folder(root / kind, "Set PLBENCH_CACHE to a folder that you can write to.")
