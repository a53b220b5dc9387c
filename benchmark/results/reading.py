"""Reading result folders and packs."""

from collections.abc import Iterable
from pathlib import Path

from ..base.errors import InputError, describe
from ..base.files import PathName, user_path
from .migrations import correct
from .packs import SUFFIX, read_pack
from .records import parse_record, read_record
from .schema import Record


def read_results(folders: Iterable[PathName], quiet: bool = False) -> list[Record]:
    """The records of the cells that were asked for, in folders and packs. First stages alone are left out."""
    records: list[Record] = []
    for folder in map(user_path, folders):
        packs, cells = [folder] if folder.is_file() else sorted(folder.glob(f"*{SUFFIX}")), folder / "cells"
        if not (packs or cells.is_dir()):
            raise InputError(f"{folder} holds no results. Give the folder that a grid's --out named, or a pack.")
        own: list[Record | None] = [record for pack in packs for record in unpack(pack)]
        own += [read_record(cell, quiet) for cell in sorted(cells.glob("*")) if cell.is_dir()]
        # A cell that is in a pack and has a folder too counts once, as the folder has it.
        records += {record.id: record for record in own if record}.values()
    records = [record for record in records if record.requested]
    correct(records)
    return records


def unpack(pack: Path) -> list[Record]:
    records: dict[str, Record] = {}
    try:
        for content in read_pack(pack):
            record = parse_record(content, pack)
            record.folder, record.pack = pack.parent / "cells" / record.id, pack
            records[record.id] = record
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{pack} is not a pack of records ({describe(error)[:120]}). Remove it.") from error
    return list(records.values())
