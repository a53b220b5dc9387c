"""The tags in a cell, however a program or a person wrote their list."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from .sheet import fold, tidy

USUAL, SPACES, _NOT_COMMAS = r"[,;|\n]", r"[,;|\s]", r"[;|\n]"
_NO_TAGS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "?")
_ONE_VALUE = re.compile(r"""\{\s*['"]\w+['"]\s*:\s*(\[.*\])\s*\}""", re.DOTALL)
_CONTROLS = r"choices|taxonomy|[a-z]*labels"
_QUOTED_TAG = re.compile(r"""'([^']*)'|"([^"]*)\"""")


def tags_in(cell: str, pattern: str) -> list[str]:
    return [] if tidy(cell) in _NO_TAGS else split_tags(cell, pattern)


def split_tags(cell: str, pattern: str = ",") -> list[str]:
    """The tags in text such as `cat, dog`, or in a list as Python, NumPy or JSON writes it."""
    tags = _quoted_tags(tidy(cell))
    return [tag for tag in map(tidy, re.split(pattern, _bare(cell)) if tags is None else tags) if tag]


def _bare(cell: str) -> str:
    cell = tidy(cell)
    return cell[1:-1].strip() if cell.startswith("[") and cell.endswith("]") else cell


def labels_of(results: Iterable[Mapping[str, Any]]) -> list[str]:
    """Those in the values of Label Studio's controls: choices, the labels of regions, and the paths of a taxonomy."""
    lists = (tags for result in results for kind, tags in result.items() if re.fullmatch(_CONTROLS, kind))
    return [name for tags in lists for tag in tags for name in (tag if isinstance(tag, list) else [tag])]


def _quoted_tags(cell: str) -> list[str] | None:
    """Those of a list of quoted names, also if it is the only value of an object, as in {"choices": ["cat"]}."""
    if wrapped := _ONE_VALUE.fullmatch(cell):
        cell = wrapped[1]
    if cell.startswith(('["', '[{"')) or (wrapped and cell == "[]"):
        with contextlib.suppress(ValueError, RecursionError, TypeError, AttributeError):
            tags = json.loads(cell)
            tags = (cell.startswith("[{") and labels_of(tags)) or tags
            if all(isinstance(tag, str) for tag in tags):
                return tags
    inside = cell[1:-1].strip()
    is_list = cell[:1] + cell[-1:] in ("[]", "()", "{}") and inside.startswith(("'", '"'))
    if is_list and not _QUOTED_TAG.sub("", inside).strip(", \n"):
        return [single or double for single, double in _QUOTED_TAG.findall(inside)]
    return None


def find_pattern(cells: Collection[str]) -> tuple[str | None, str]:
    """What separates the tags of these cells. If they leave that in doubt, None and a cell that shows it."""
    plain = [_bare(cell) for cell in cells if _quoted_tags(tidy(cell)) is None]
    if any("," in cell for cell in plain):
        return _pattern_with_commas(cells, has_lists=len(plain) < len(cells))
    lists = {tuple(fold(cell).split()) for cell in plain}
    several = [words for words in lists if len(words) > 1]
    if several and any(tidy(cell).startswith("[") for cell in cells) and re.fullmatch(r"[-\d.\s]*", "".join(plain)):
        return SPACES, ""
    if not several or len(plain) < len(cells) or any(re.search(r"[;|\n\[]", cell) for cell in plain):
        return USUAL, ""
    # "cat dog" is two tags and "traffic light" is one. Tags also stand alone, and mix freely.
    uses = Counter(word for words in lists for word in set(words))
    mixed = np.mean([uses[word] > 1 for word in {word for words in several for word in words}])
    stand_alone = any(all((word,) in lists for word in words) for words in several)
    if stand_alone and mixed > 0.75:
        return SPACES, ""
    return (USUAL, "") if mixed < 0.4 and not stand_alone else (None, min(map(" ".join, several)))


def _pattern_with_commas(cells: Collection[str], has_lists: bool) -> tuple[str | None, str]:
    """The pieces of "cat, dog" also stand alone or mix freely, and those of "Reeds, rushes" occur nowhere else."""
    lists = [split_tags(cell, _NOT_COMMAS) for cell in cells]
    names = {tuple(fold(piece) for piece in tag.split(",") if tidy(piece)): tag for tags in lists for tag in tags}
    uses = Counter(piece for pieces in names for piece in set(pieces))
    several = {pieces: tag for pieces, tag in names.items() if len(pieces) > 1}
    recur = any(uses[piece] > 1 for pieces in several for piece in pieces)
    if not (has_lists or any(len(tags) > 1 for tags in lists)):  # nothing else separates tags
        is_doubtful = not recur and any(", " in tag and tag in cells for tag in several.values())
    elif not recur and any("," in tag for tags in lists if len(tags) > 1 for tag in tags):
        return _NOT_COMMAS, ""
    else:
        is_doubtful = not all(any((piece,) in names for piece in pieces) for pieces in several)
    return (None, min(several.values())) if is_doubtful else (USUAL, "")


def is_fragment(name: str) -> bool:
    """Whether a class's name looks like a piece of a list that was split in the wrong places."""
    is_unpaired = any(name.count(opening) != name.count(closing) for opening, closing in ("[]", "{}", "()"))
    return is_unpaired or bool(re.search(r"""^[{"]|^'.*'$|['"]\s*:""", name))


def are_vectors(lists: Collection[list[str]]) -> bool:
    """Whether these hold a 0 or a 1 for each class, and so name none."""
    values = {tag.removesuffix(".0").rstrip(".") for tags in lists for tag in tags}
    lengths = {len(tags) for tags in lists if tags}
    return values <= {"0", "1", "-1"} and len(lengths) == 1 and any(len(set(tags)) < len(tags) for tags in lists)
