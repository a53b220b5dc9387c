#!/usr/bin/env python3
"""Write a copy of your table of labels, with the suggestions that you accepted."""

import argparse

from plbench.base.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from .table_arguments import add_reading

    parser.add_argument("table", metavar="LABELS", help="your table of labels, which is not changed")
    parser.add_argument("review", metavar="REVIEW", help="what `plbench suggest` wrote, with yes or no under `accept`")
    parser.add_argument("--out", required=True, metavar="FILE", help="the new table to write")
    parser.add_argument("--accept-all", action="store_true", help="treat suggestions with no answer as accepted")
    parser.add_argument(
        "--rejected-as-absent", action="store_true", help="mark an unknown label as absent where you answered no"
    )
    table = parser.add_argument_group("how the table is read, as in `plbench run`")
    table.add_argument("--data-root", metavar="DIR", help="the folder that the table's image paths are relative to")
    add_reading(table, "an option for reading the table, such as labels.ignore=Age")


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_assignments
    from plbench.base.errors import InputError
    from plbench.base.options import resolve
    from plbench.data.dataset import FileReader
    from plbench.data.loading import find_readers
    from plbench.data.table_reader import read_table
    from plbench.planning.assignments import Assignments
    from plbench.review.merging import merge_review

    (table,) = find_readers([options.table], options.label_values)
    if not (isinstance(table, FileReader) and table.target is read_table):
        raise InputError(f"{options.table} is no table of labels. Give the path of a table of your own.")
    given = Assignments(read_assignments(options.set, "--set"), [table])
    if given.recipe:
        raise InputError(f"--set {', '.join(given.recipe)} would have no effect, since nothing is trained. Drop it.")
    merge_review(
        table,
        user_path(options.data_root) if options.data_root else None,
        resolve(table.name, table.options, given.of(table)),
        user_path(options.review),
        user_path(options.out),
        accept_all=options.accept_all,
        rejected_as_absent=options.rejected_as_absent,
    )
    return 0


if __name__ == "__main__":
    __import__("as_script").run_command("merge")
