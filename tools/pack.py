"""Write the records of result folders as one small file, to hand to a colleague."""

import argparse
import os
import shlex

from .arguments import add_folders, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    flag(parser, "--out FILE", "the pack to write, such as runs.records.xz", required=True)


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import count, format_bytes, say
    from plbench.base.errors import InputError
    from plbench.base.files import user_path, writable_folder
    from plbench.leaderboards.merging import read_folders
    from plbench.results.packs import write_pack
    from plbench.results.reading import unfinished_notes, unpack
    from plbench.results.records import stored_form

    out = user_path(options.out)
    if os.path.lexists(out):
        try:
            unpack(out)
        except InputError:
            raise InputError(f"{out} holds something other than a pack, and is kept. Name another --out.") from None
    records, _ = read_folders(options.folders, with_variants=True)
    if not records:
        raise InputError(f"No cell has finished in {', '.join(options.folders)} yet. Run a grid first.")
    writable_folder(out.parent, "Name another place in --out.")
    write_pack(out, (stored_form(record) | {"cautions": unfinished_notes(record)} for record in records))
    say(
        f"Wrote {count(len(records), 'record')} to {out} ({format_bytes(out.stat().st_size)}), without scores, curves "
        f"or paths. To read it: {shlex.join(['plbench', 'leaderboard', str(out)])}"
    )
    return 0
