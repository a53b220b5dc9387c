"""Keeping a user's text as text, in markdown and in spreadsheets."""

import re
from collections.abc import Sequence

from tabulate import tabulate

# An underscore inside a word is not emphasis, so names such as tau_top can stay as they are.
_MARKUP = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])")
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def escape(text: str) -> str:
    """For one line of markdown."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", text)


def guarded(text: str) -> str:
    """For a cell of a CSV file. An apostrophe keeps a spreadsheet from running it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], style: str = "simple") -> str:
    """Names on the left and figures on the right, all exactly as they are given."""
    return tabulate(rows, header, style, disable_numparse=True, colalign=["left", *["right"] * (len(header) - 1)])
