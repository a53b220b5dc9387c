"""Write the records of result folders as one file, to hand to a colleague or to submit."""

import argparse
import os
import shlex

from .arguments import add_folders, flag

_LARGE_BYTES = 50 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    flag(parser, "--out FILE", "the pack to write, such as runs.records.xz", required=True)
    flag(parser, "--scores", "add the test labels and the test scores behind its tables, for `plbench verify`")
    flag(parser, "--methods METHODS", "pack only these methods")
    flag(parser, "--seeds SEEDS", "pack only these seeds, such as 0-2")


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import count, format_bytes, say, warn
    from plbench.base.errors import InputError
    from plbench.base.files import user_path, writable_folder
    from plbench.leaderboards.merging import narrow, read_folders
    from plbench.leaderboards.packing import pack_results
    from plbench.leaderboards.tables.model import ReportOptions
    from plbench.results.comparability import newest_versions
    from plbench.results.reading import unpack

    out = user_path(options.out)
    if os.path.lexists(out):
        try:
            unpack(out)
        except InputError:
            raise InputError(f"{out} holds something other than a pack, and is kept. Name another --out.") from None
    records, runs = read_folders(options.folders, with_variants=True)
    records, runs, _ = narrow(records, runs, ReportOptions(), options.methods, options.seeds)
    records = newest_versions(records)  # without the variants of the methods that were left out
    if not records:
        raise InputError(f"No cell has finished in {', '.join(options.folders)} yet. Run a grid first.")
    writable_folder(out.parent, "Name another place in --out.")
    pack_results(out, records, runs, options.scores)
    size, held = out.stat().st_size, "with test labels and scores" if options.scores else "without scores"
    say(
        f"Wrote {count(len(records), 'record')} to {out} ({format_bytes(size)}), {held}. "
        f"To read it: {shlex.join(['plbench', 'leaderboard', str(out)])}"
    )
    if size > _LARGE_BYTES:
        warn("GitHub warns of files over 50 MiB, and refuses those over 100. To submit it, split it with --methods.")
    return 0
