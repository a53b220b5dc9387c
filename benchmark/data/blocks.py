"""Reading the class blocks of block-diagonal labels from a user's file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..base.errors import InputError, refusing
from ..base.text import decode
from ..table.columns import CLASS_NAMES
from ..table.locate import ClassFinder
from ..table.sheet import open_sheet, read_bytes, tidy, typed_name

Blocks = Mapping[str, Sequence[str]]
"""For each block's name, the names of its classes."""


def read_blocks(path: Path, classes: Sequence[str]) -> Blocks:
    """The blocks in a JSON file, or in a table with the columns `class` and `block`.

    They are sorted, so that the order of the file's lines does not change the masks.
    """
    finder, blocks = ClassFinder(classes), dict[str, set[int]]()
    for place, block, name in _json_members(path) if path.suffix.lower() == ".json" else _table_members(path):
        blocks.setdefault(typed_name(block), set()).add(finder.column(name, place))
    if not blocks:
        raise InputError(f"{path} holds no block. List each class with its block.")
    ordered = sorted(blocks, key=lambda block: sorted(blocks[block]))
    return {block: [classes[column] for column in sorted(blocks[block])] for block in ordered}


def _table_members(path: Path) -> Iterator[tuple[str, str, str]]:
    sheet = open_sheet(path, ("block",), "`class` and `block`")
    named, block = sheet.require(*CLASS_NAMES), sheet.require("block")
    for number, cells in sheet.rows:
        if not tidy(cells[block]):
            raise sheet.error(number, block, "no block is named. Name one, or delete the row.")
        yield f"{path}, row {number}", cells[block], cells[named]


def _json_members(path: Path) -> Iterator[tuple[str, str, str]]:
    def unrepeated(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("two blocks have one name")
        return dict(pairs)

    fix = 'Write {"animals": ["cat", "dog"], ...}.'
    with refusing(f"{path} is not valid JSON", fix):
        content = json.loads(decode(path, read_bytes(path)), object_pairs_hook=unrepeated)
    if not isinstance(content, dict) or not all(isinstance(names, list) for names in content.values()):
        raise InputError(f"{path} does not map each block to a list of classes. {fix}")
    yield from ((f"{path}, block {block!r}", block, str(name)) for block, names in content.items() for name in names)
