"""Word vectors in text form, as GloVe, word2vec and fastText publish them: a word and its numbers on each line.

The files reach several gigabytes, so they are streamed, and only the lines of wanted words are parsed.
"""

import bz2
import gzip
import io
import itertools
import lzma
import re
import statistics
import unicodedata
import zipfile
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plbench import InputError
from plbench.toolkit import UNICODE, find_encoding, refusing, some

_FIRST_FIELD = re.compile(r'[ \t"]*([^ \t\n"]*)')
_HEADER = re.compile(r"\s*\d+[ \t]+(\d+)\s*")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_SAMPLED_LINES = 100
_CHECK = "Check it, or download it again."
_FORMAT = "Give a text file with a word and its numbers on each line, separated by spaces, such as glove.6B.300d.txt."


class Entry(NamedTuple):
    line: int
    """Counted from 1. The published files list the commonest words first."""
    word: str
    is_lower: bool
    vector: np.ndarray


def folded(word: str) -> str:
    """The form in which words are compared."""
    return unicodedata.normalize("NFC", word).lower()


def locate(path: Path) -> tuple[Path, str | None]:
    """The file on disk, and its member if it is a zip archive. `ARCHIVE.zip/MEMBER` names one."""
    file = next((place for place in (path, *path.parents) if place.is_file()), None)
    is_archive = file is not None and zipfile.is_zipfile(file)
    if file is None or (file != path and not is_archive):
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"The word-vector file {path} {problem}. {_FORMAT}")
    if not is_archive:
        return file, None
    with refusing(f"The word-vector file {file} cannot be read", _CHECK), zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.", name)]
    if file != path:
        chosen = [name for name in members if name == path.relative_to(file).as_posix()]
    else:  # glove.6B.zip holds four sizes, and the papers use 300
        chosen = members if len(members) == 1 else [name for name in members if ".300d." in name]
    if len(chosen) != 1:
        raise InputError(f"Name one of the files in {file}, as in glove={file}/NAME. It holds: {some(members, 10)}.")
    return file, chosen[0]


def read_entries(file: Path, member: str | None, wanted: Collection[str]) -> Generator[Entry, None, None]:
    """The entries whose folded word is wanted, in the order of the file."""
    name = f"{file}/{member}" if member else str(file)
    first_fields = {word.partition(" ")[0] for word in wanted}
    with refusing(f"The word-vector file {name} cannot be read", _CHECK), _open_text(file, member) as text:
        lines = ((number, line) for number, line in enumerate(text, start=1) if not line.isspace())
        sample = list(itertools.islice(lines, _SAMPLED_LINES))
        size, has_header = _layout(name, [line for _, line in sample])
        for number, line in itertools.chain(sample[has_header:], lines):
            if folded(_FIRST_FIELD.match(line)[1]) not in first_fields:  # type: ignore[index]
                continue
            fields = _fields(line)
            word = " ".join(fields[: max(len(fields) - size, 1)]).strip('"')  # glove.840B has words with spaces
            if folded(word) in wanted:
                vector = _numbers(fields[1:][-size:])
                if vector is None or len(vector) != size:
                    raise InputError(
                        f"Line {number:,} of {name} should give '{word}' {size} finite numbers, as the other lines do. "
                        "Correct it, or download the file again."
                    )
                yield Entry(number, word, word == word.lower(), vector)


@contextmanager
def _open_text(file: Path, member: str | None) -> Iterator[io.TextIOWrapper]:
    with ExitStack() as opened:
        stream: Any = opened.enter_context(file.open("rb"))
        if member:
            stream = opened.enter_context(opened.enter_context(zipfile.ZipFile(stream)).open(member))
        elif stream.peek(4).startswith(b"PK\x03\x04"):
            raise zipfile.BadZipFile("the archive is incomplete")
        for signature, decompress in _DECOMPRESSORS.items():
            if stream.peek(8).startswith(signature):
                stream = opened.enter_context(decompress(stream))
        start = stream.peek(4096)[:4096]
        is_wide = find_encoding(start, UNICODE) == "utf_16"
        if b"\0" in start and not is_wide:
            raise InputError(f"The word-vector file {file} is binary. {_FORMAT}")
        # word2vec cuts long words in the middle of a character.
        yield io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors="replace")


def _layout(name: str, sample: list[str]) -> tuple[int, bool]:
    """How many numbers a word has, and whether the first line is word2vec's count of words and numbers."""
    counts = [_trailing_numbers(_fields(line)[1:]) for line in sample]
    header = _HEADER.fullmatch(sample[0]) if sample else None
    if header and int(header[1]) and any(count >= int(header[1]) for count in counts[1:]):
        return int(header[1]), True
    size = statistics.mode(counts) if counts else 0
    if not size:
        raise InputError(f"The file {name} holds no word vectors. {_FORMAT}")
    return size, False


def _fields(line: str) -> list[str]:
    """Not `str.split()`, since words may hold no-break spaces."""
    return list(filter(None, line.rstrip("\n").replace("\t", " ").split(" ")))


def _trailing_numbers(fields: list[str]) -> int:
    for count, field in enumerate(reversed(fields)):
        try:
            float(field)
        except ValueError:
            return count
    return len(fields)


def _numbers(fields: list[str]) -> np.ndarray | None:
    try:
        values = np.array(fields, np.float64)
    except ValueError:
        return None
    return values.astype(np.float32) if (abs(values) <= np.finfo(np.float32).max).all() else None
