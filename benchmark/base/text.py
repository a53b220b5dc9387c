"""From a user's bytes to text."""

import re
from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from .errors import InputError

UNICODE = ("utf_8", "utf_16", "utf_32")
"""The names of the Unicode encodings that `find_encoding` recognises."""
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "mac_roman")


def find_encoding(data: bytes, among: Sequence[str] = UNICODE) -> str | None:
    """The likeliest text encoding of `data` among those given, or None if none fits.

    By default no code page is tried: a few names are too little text to tell them apart, or from UTF-8.
    """
    match = from_bytes(data, cp_isolation=list(among)).best()
    return match.encoding if match else None


def encoding_of(path: Path, data: bytes, given: str | None = None, option: str | None = None) -> str:
    """An encoding in which all of `data` is text. `option` is the `--set` name under which the user can give one."""
    encoding = given or find_encoding(data)
    try:
        if encoding and "\0" not in data.decode(encoding):
            return encoding
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} cannot be read as {encoding} ({error}). Name its encoding.") from error
    message = f"{path} is not text in UTF-8, nor in UTF-16 with a byte order mark. Save it as UTF-8"
    message += f", or name its encoding with --set {option}=NAME." if option else "."
    if option and b"\0" not in data and (word := re.search(rb"\w{0,10}[\x80-\xff][\w\x80-\xff]{0,15}", data)):
        readings = ", ".join(f"{word[0].decode(name, 'replace')!r} in {name}" for name in _CODE_PAGES)
        message += f" One of its words is {readings}."
    raise InputError(message)


def decode(path: Path, data: bytes, given: str | None = None, option: str | None = None) -> str:
    return data.decode(encoding_of(path, data, given, option)).removeprefix("\ufeff")
