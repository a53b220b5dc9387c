"""From a user's bytes to text."""

from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from .console import warn
from .errors import InputError

UNICODE = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
"""The names of the Unicode encodings that `find_encoding` recognises."""
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "cp949", "cp950", "cp1253", "cp1255", "cp1256")
_RARE_CODE_PAGES = ("cp1250", "mac_roman")


def find_encoding(data: bytes, among: Sequence[str] = (*UNICODE, *_CODE_PAGES, *_RARE_CODE_PAGES)) -> str | None:
    """The likeliest text encoding of `data` among those given, or None if none fits."""
    # A few names are too little for statistics, which would take one short UTF-8 file in ten for something else.
    if b"\0" not in data and data.decode(errors="replace").encode() == data:
        return "utf_8"
    matches = from_bytes(data, steps=1, chunk_size=128, cp_isolation=list(among))
    # They come best first, and each stands for all the encodings that give its text.
    names = [min(match.could_be_from_charset, key=among.index) for match in matches]
    return min(names, key=lambda name: (name in _RARE_CODE_PAGES, name != "cp1252"), default=None)


def encoding_of(path: Path, data: bytes, given: str | None = None, fix: str = "save it as UTF-8") -> str:
    """An encoding in which all of `data` is text. A guess is announced, with the `fix` for a wrong one."""
    encoding = given or find_encoding(data)
    try:
        is_text = encoding is not None and "\0" not in data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} cannot be read as {given} ({error}). Name its encoding, such as cp1250.") from error
    if encoding is None or not is_text:
        raise InputError(f"{path} is damaged, or neither text nor an xlsx workbook. Save it again, as UTF-8.")
    if not given and encoding not in UNICODE:
        warn(f"{path} is not in UTF-8, and was read as {encoding}. If names look wrong, {fix}.")
    return encoding


def decode(path: Path, data: bytes) -> str:
    return data.decode(encoding_of(path, data)).removeprefix("\ufeff")
