"""Downloading a publisher's files: resumed, checked, and unpacked without touching anything else."""

import base64
import filecmp
import gzip
import hashlib
import json
import os
import re
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import requests
from filelock import FileLock, Timeout

from ..base.console import format_bytes, progress_bar, say
from ..base.errors import InputError, describe, some
from ..base.files import writable_folder, write_json

WAITS = (1, 4, 15)
"""Seconds before each new try. A try that gets further than any before it starts the count again."""
_ARCHIVES = (".zip", ".tar", ".tar.gz")


class Remote(NamedTuple):
    """A file that `plbench download` fetches."""

    url: str
    """The file's address."""
    md5: str | None = None
    """The MD5 checksum that the download must have, if it is known."""

    @property
    def name(self) -> str:
        """The file's name: the last part of its address."""
        return self.url.rpartition("/")[2]


def fetch(remote: Remote, folder: Path) -> None:
    """Put the file, or what it holds, into `folder`. Work in progress lies in `folder/.downloads`."""
    work = writable_folder(folder / ".downloads", "Name another folder in --data-root.")
    try:
        with FileLock(work / f"{remote.name}.lock", timeout=0):
            _fetch(remote, folder, work)
    except Timeout:
        raise InputError(f"Another process is downloading {remote.name} into {folder}. Wait for it.") from None


def _fetch(remote: Remote, folder: Path, work: Path) -> None:
    part, stage, state = (work / f"{remote.name}.{suffix}" for suffix in ("part", "files", "json"))
    placed = _read_state(state).get("placed")
    if placed and all((folder / name).exists() for name in placed):
        say(f"{remote.name} is already in place.")
        return
    by_hand = folder / remote.name
    if by_hand.is_file() and not _matches(by_hand, remote.md5):
        raise InputError(f"{by_hand} does not have the published checksum, MD5 {remote.md5}. Move it away.")
    source = by_hand if by_hand.is_file() else _download(remote, part, state)
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        if remote.name.endswith(_ARCHIVES):
            _unpack(source, stage, remote.name)
        else:
            shutil.copyfile(source, stage / remote.name)
        write_json(state, {"placed": _move_in(stage, folder)})
    finally:
        shutil.rmtree(stage, ignore_errors=True)
    part.unlink(missing_ok=True)


def _read_state(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _matches(path: Path, md5: str | None) -> bool:
    with path.open("rb") as file:
        return not md5 or hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5


def _download(remote: Remote, part: Path, state: Path) -> Path:
    part.touch()
    furthest, failures = part.stat().st_size, 0
    while True:
        try:
            _receive(remote, part, state)
            break
        except requests.RequestException as error:
            failures = 0 if part.stat().st_size > furthest else failures
            furthest = max(furthest, part.stat().st_size)
            status = 500 if error.response is None else error.response.status_code
            if failures == len(WAITS) or (status < 500 and status != 429):
                raise InputError(
                    f"Cannot download {remote.url} ({describe(error)}). Run this again to go on from "
                    f"{format_bytes(part.stat().st_size)}, or fetch the file yourself into {part.parents[1]}."
                ) from error
            time.sleep(WAITS[failures])
            failures += 1
    md5 = remote.md5 or _read_state(state).get("md5")
    if not _matches(part, md5):
        part.unlink()
        raise InputError(f"{remote.url} did not have the published checksum, MD5 {md5}, and was deleted. Try again.")
    return part


def _receive(remote: Remote, part: Path, state: Path) -> None:
    known, have = _read_state(state), part.stat().st_size
    if have and have == known.get("size"):
        return
    headers = {"Accept-Encoding": "identity"}
    # Two versions of a file must never be joined: the server rules that out, or else the checksum shows it.
    if 0 < have < (known.get("size") or 0) and (known.get("version") or remote.md5):
        headers |= {"Range": f"bytes={have}-", **({"If-Range": known["version"]} if known.get("version") else {})}
    with requests.get(remote.url, headers=headers, stream=True, timeout=60) as response:
        sent_range = response.headers.get("Content-Range", "")
        if response.status_code == 416 or (
            response.status_code == 206 and not re.fullmatch(rf"bytes {have}-\d+/{known.get('size')}", sent_range)
        ):
            part.write_bytes(b"")
            raise requests.ConnectionError("the server sent another part of the file than was asked for")
        response.raise_for_status()
        if response.status_code != 206:
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise requests.HTTPError("the server sent a web page, not the file", response=response)
            part.write_bytes(b"")
            known, have = _about(response), 0
            write_json(state, known)
        size = known["size"] or 0
        _need_space(part.parent, size - have, remote.name)
        say(f"Downloading {remote.url}" + (f" ({format_bytes(size - have)} to go)" if size else ""))
        with part.open("ab") as file, progress_bar(remote.name, max(size - have, 1)) as bar:
            for piece in response.iter_content(1 << 16):
                file.write(piece)
                bar.update(len(piece) if size else 0)
    if size and part.stat().st_size != size:
        raise requests.ConnectionError("the connection ended early")


def _about(response: requests.Response) -> dict[str, Any]:
    """The file's size, version and checksum, as far as the server tells them."""
    headers = response.headers
    encodings = {headers.get(name, "identity") for name in ("Content-Encoding", "x-goog-stored-content-encoding")}
    if encodings != {"identity"}:  # they would be those of other bytes
        return {"size": None}
    length, tag = headers.get("Content-Length", ""), headers.get("ETag", "W/")
    md5 = re.search(r"md5=([A-Za-z0-9+/]{22}==)", headers.get("x-goog-hash", ""))
    return {
        "size": int(length) if length.isdecimal() else None,
        "version": headers.get("Last-Modified") if tag.startswith("W/") else tag,
        "md5": base64.b64decode(md5[1]).hex() if md5 else None,
    }


def _need_space(folder: Path, size: int, name: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{name} needs {format_bytes(size)}, and the disk has {format_bytes(free)} free. Make room, or name "
            "another --data-root."
        )


def _unpack(archive: Path, stage: Path, title: str) -> None:
    say(f"Unpacking {title}")
    try:
        if title.endswith(".zip"):
            with zipfile.ZipFile(archive) as zipped:
                items = [(item, not stat.S_ISLNK(item.external_attr >> 16)) for item in zipped.infolist()]
                _check(archive, [(item.filename, is_plain, item.file_size) for item, is_plain in items])
                zipped.extractall(stage)
        else:
            with tarfile.open(archive) as tar:
                _check(archive, [(member.name, member.isfile() or member.isdir(), member.size) for member in tar])
                while tar.fileobj and tar.fileobj.read(1 << 20):  # gzip's own checksum comes last
                    pass
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
                tar.extractall(stage)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, gzip.BadGzipFile) as error:
        raise InputError(f"{archive} is damaged ({describe(error)}). Delete it and try again.") from error


def _check(archive: Path, entries: list[tuple[str, bool, int]]) -> None:
    """Each entry is a name, whether it is a plain file or folder, and a size."""
    if unsafe := [name for name, is_plain, _ in entries if not is_plain or re.search(r"^/|\\|:|(^|/)\.\.(/|$)", name)]:
        raise InputError(
            f"{archive} holds links or paths that leave its folder ({some(unsafe)}), so nothing was unpacked. "
            "Delete it, and get the file from its publisher."
        )
    _need_space(archive.parent, sum(size for _, _, size in entries), archive.name)


def _move_in(stage: Path, folder: Path) -> list[str]:
    """Move the staged files into `folder`, unless one would replace a different file. Gives their paths."""
    names = [os.fspath(path.relative_to(stage)) for path in sorted(stage.rglob("*")) if path.is_file()]
    existing = [name for name in names if (folder / name).exists()]
    if differing := [name for name in existing if not filecmp.cmp(stage / name, folder / name, shallow=False)]:
        raise InputError(
            f"{folder} already holds other files by these names, and nothing was replaced: {some(differing)}. Move "
            "them away, or name another --data-root."
        )
    for name in sorted(set(names) - set(existing)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(stage / name, folder / name)
    return names
