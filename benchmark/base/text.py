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
    # A table's few names are too little text: the library's own best is wrong for 7 % of UTF-8 and 60 % of cp1252.
    if b"\0" not in data and data.decode(errors="replace").encode() == data:
        return "utf_8"
    matches = from_bytes(data, steps=1, chunk_size=128, cp_isolation=list(among))
    names = [min(match.could_be_from_charset, key=among.index) for match in matches]
    return min(names, key=lambda name: (name in _RARE_CODE_PAGES, name != "cp1252"), default=None)


def encoding_of(path: Path, data: bytes, given: str | None = None, option: str | None = None) -> str:
    """An encoding in which all of `data` is text. `option` is the `--set` name under which the user can give one."""
    encoding = given or find_encoding(data)
    fix = "save it as UTF-8" + (f", or name its encoding with --set {option}=NAME, such as cp1250" if option else "")
    try:
        is_text = encoding is not None and "\0" not in data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} cannot be read as {encoding} ({error}). To mend that, {fix}.") from error
    if encoding is None or not is_text:
        raise InputError(f"{path} is neither an xlsx workbook nor text in a known encoding. If it is text, {fix}.")
    if not given and encoding not in UNICODE:
        warn(f"{path} is not in UTF-8, and was read as {encoding}. If names look wrong, {fix}.")
    return encoding


def decode(path: Path, data: bytes, given: str | None = None, option: str | None = None) -> str:
    return data.decode(encoding_of(path, data, given, option)).removeprefix("\ufeff")
