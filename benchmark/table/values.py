"""What the text of a label cell means."""

import re
from collections.abc import Iterable
from typing import Any

from ..base.errors import InputError
from .sheet import fold

BLANK, PRESENT, ABSENT, MINUS_ONE, UNKNOWN, BAD = range(6)
"""`MINUS_ONE` means absent, unless the table also holds `ABSENT`: libraries disagree on which is then unknown."""

# With the words that spreadsheets write for booleans in other languages.
_WORDS = {
    PRESENT: "1 yes y true t present positive pos ja oui si sí sim wahr vrai verdadero vero verdadeiro waar ✓ ✔",
    ABSENT: "0 no n false f absent negative neg nein non nee não falsch faux falso onwaar",
    MINUS_ONE: "-1",
    UNKNOWN: "? na n/a #n/a <na> nan null none unknown",
}
_PAIRS = (("yes", "no"), ("y", "n"), ("true", "false"), ("present", "absent"), ("wahr", "falsch"), ("vrai", "faux"))
_WHOLE_NUMBER = re.compile(r"\+?(-?\d{1,15})(?:[.,]0*)?(?:e[+-]?0+)?")

SIDES = {"train": "train", "training": "train", "trainval": "train", "test": "test", "testing": "test", "": ""}
SIDES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
"""What the words of a split column mean."""

LabelValues = tuple[str, str, str]


def plain(text: str) -> str:
    """One spelling for `1`, ` +1.0`, `1,00` and `'1`, and for a word in any case."""
    text = fold(text).replace("−", "-").replace("–", "-").removeprefix("'")
    number = _WHOLE_NUMBER.fullmatch(text)
    return str(int(number[1])) if number else text


def read_label_values(given: str | Iterable[object] | None) -> LabelValues | None:
    if given is None:
        return None
    parts = [plain(str(part)) for part in (given.split(",") if isinstance(given, str) else given)]
    match ["" if part == "blank" else part for part in parts]:
        case [present, absent, unknown] if present and absent and len({present, absent, unknown}) == 3:
            return present, absent, unknown
        case [present, absent] if present and absent and present != absent:
            return present, absent, ""
    raise InputError(
        f"Bad --label-values '{given}'. Give three different values, POSITIVE,NEGATIVE,UNKNOWN, such as 1,0,-1 or "
        "1,-1,0. Only the last may be empty: to read blanks as absent, use --set TABLE.blank=negative."
    )


class Meanings(dict[str, int]):
    """The code of any cell's text, worked out once for each spelling."""

    def __init__(self, values: LabelValues | None) -> None:
        self._codes = {word: code for code, words in _WORDS.items() for word in words.split()}
        self.choices = "1, yes or true; 0, no or false; or nothing, if it is unknown"
        if values:
            self._codes = {word: code for word, code in self._codes.items() if code == UNKNOWN}
            self._codes |= dict(zip(values, (PRESENT, ABSENT, UNKNOWN), strict=True))
            self.choices = f"{', '.join(filter(None, values))} or nothing, as --label-values says"
        self._codes[""] = BLANK

    def __missing__(self, text: str) -> int:
        code = self._codes.get(plain(text), BAD)
        if len(self) < 10_000:  # a column of ids never repeats itself
            self[text] = code
        return code


def opposite_of(stored: Any, present: bool) -> Any:
    """How a table that stores one label as `stored` would store the other, which is `present` or absent."""
    if not isinstance(stored, str):  # a workbook's number or boolean
        return type(stored)(present)
    word = next((pair[not present] for pair in _PAIRS if plain(stored) == pair[present]), str(int(present)))
    return word.upper() if stored.isupper() else word.title() if stored.istitle() else word
