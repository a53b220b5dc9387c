"""Writing files so that a reader sees the whole of one or none of it, and so that a user's edits are never lost.

Each output leaves two receipts in the cache: one for its content, and one for its place. A file with the first is as
plbench wrote it, and is replaced. A file with only the second was edited, and is refused. Nothing is known of a file
with neither, such as one from another machine, so it is kept under another name.
"""

import fcntl
import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs

from .console import warn
from .errors import InputError, NewerFormat, describe, refusing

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
    """`atomic_write` for a file that the user may edit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_drafts(path)
    with atomic_write(path) as file:
        yield file
        file.flush()
        refuse_edited(path)
        leave_receipts(Path(file.name), path)
        if not is_as_written(path):
            keep_aside(path)


def check_output(path: Path, endings: Sequence[str], flag: str = "--out") -> None:
    """Before the work: refuse a file with none of these `endings`, or in a folder that cannot be written to."""
    if path.suffix.lower() not in endings or path.is_dir():
        raise InputError(f"Bad {flag} '{path}'. Name a file that ends in {' or '.join(endings)}.")
    check_writable(path.parent, f"Name another place in {flag}.")


def check_replaceable(path: Path, kind: str, is_kind: Callable[[bytes], object], flag: str = "--out") -> None:
    """Before the work: refuse to replace a file of another `kind`, which a slip may have named, or an edited one."""
    if os.path.lexists(path) and not (path.is_file() and (not (data := path.read_bytes()) or is_kind(data))):
        problem = "is a folder" if path.is_dir() else f"holds something other than {kind}"
        raise InputError(f"{path} {problem}, and is kept. Name another place in {flag}.")
    refuse_edited(path, f"Name another place in {flag}")
    check_writable(path.parent, f"Name another place in {flag}.")


def refuse_edited(path: Path, fix: str = "Name another place") -> None:
    if not is_as_written(path) and os.path.lexists(_place_receipt(path)):
        raise InputError(f"{path} was changed after plbench wrote it, and is kept. {fix}, or move it away.")


def is_as_written(path: Path) -> bool:
    """Whether replacing it would lose nothing of the user's. So also if it is empty, or does not exist."""
    return not (path.is_file() and path.stat().st_size) or os.path.lexists(_content_receipt(path))


def leave_receipts(draft: Path, path: Path) -> None:
    """For a finished `draft` that is about to become `path`."""
    with suppress(OSError):  # an output needs no cache
        for receipt in (_content_receipt(draft), _place_receipt(path)):
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def _content_receipt(path: Path) -> Path:
    with path.open("rb") as file:
        return cache_path("written") / hashlib.file_digest(file, "sha256").hexdigest()


def _place_receipt(path: Path) -> Path:
    return cache_path("written") / f"at-{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()}"


def keep_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem[:50]}.kept-{number}{path.suffix}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    warn(f"plbench cannot tell whether the earlier {path} was edited, so it is kept as {kept.name}.")


def free_disk(folder: Path) -> int:
    """In bytes. The folder need not exist yet."""
    folder = folder.absolute()
    return shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free


def is_plot(data: bytes) -> bool:
    """By the name that the library writes into each of its files."""
    return b"Matplotlib v" in data


def write_whole(path: Path, data: bytes | memoryview) -> None:
    with atomic_write(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, allow_nan=False).encode())


@contextmanager
def unless_damaged(path: Path, consequence: str = "", quiet: bool = False) -> Iterator[None]:
    """Around reading a file that can be done without. The block ends if it is missing, or with a warning if damaged."""
    try:
        yield
    except NewerFormat:
        raise
    except Exception as error:  # json, zipfile, zlib and torch raise many kinds
        if not (quiet or isinstance(error, FileNotFoundError)):
            warn(f"{path} is damaged ({describe(error)[:120]}) and is not used. {consequence}")


def check_writable(folder: Path, fix: str) -> None:
    """Refuse a folder that could not be made or written to, without making it."""
    nearest = next(place for place in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a folder that you can write to. {fix}")


def writable_folder(path: Path, fix: str) -> Path:
    check_writable(path, fix)
    with refusing(f"Cannot use {path} as a folder", fix):
        path.mkdir(parents=True, exist_ok=True)
    return path


def user_path(text: PathName) -> Path:
    """A path with `~` expanded. A name that only looks like a home folder, such as `~$labels.xlsx`, stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own would raise)


def cache_folder(kind: str) -> Path:
    """Where to keep what can be rebuilt and is shared between grids."""
    return writable_folder(cache_path(kind), "Set PLBENCH_CACHE to a folder that you can write to.")


def cache_path(kind: str) -> Path:
    return user_path(os.environ.get("PLBENCH_CACHE") or platformdirs.user_cache_dir("plbench")).absolute() / kind
