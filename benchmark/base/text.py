"""From a user's bytes to text."""

from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from .console import warn
from .errors import InputError, refusing

UNICODE = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
"""The names of the Unicode encodings that `find_encoding` recognises."""


def find_encoding(data: bytes, among: Sequence[str] = (*UNICODE, "cp1252")) -> str | None:
    """The likeliest text encoding of `data` among those given, or None if none fits."""
    # Valid UTF-8 needs no guess. The library takes some of it for cp1252, such as tables with ✓ for a label.
    if b"\0" not in data and data.decode(errors="replace").encode() == data:
        return "utf_8"
    match = from_bytes(data, cp_isolation=list(among)).best()
    return match.encoding if match else None


def encoding_of(path: Path, data: bytes, given: str | None = None, option: str | None = None) -> str:
    """An encoding in which all of `data` is text. `option` is the `--set` name under which the user can give one."""
    encoding = given or find_encoding(data)
    fix = "save it as UTF-8" + (f", or name its encoding with --set {option}=NAME, such as cp1251" if option else "")
    with refusing(f"{path} cannot be read as {encoding}", f"To mend that, {fix}."):
        if encoding is None or "\0" in data.decode(encoding):
            raise InputError(f"{path} is neither an xlsx workbook nor text in a known encoding. If it is text, {fix}.")
    if not given and encoding not in ("utf_8", "utf_16", "utf_32"):  # the others have no mark that shows them
        warn(f"{path} is not in UTF-8, and was read as {encoding}. If names look wrong, {fix}.")
    return encoding


def decode(path: Path, data: bytes, given: str | None = None, option: str | None = None) -> str:
    return data.decode(encoding_of(path, data, given, option)).removeprefix("\ufeff")
