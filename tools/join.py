"""Join tables that were labelled for different classes, matching classes by name and photos by content."""

import argparse

from .arguments import add_reading, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "tables LABELS", "two or more tables or exports, which are not changed", nargs="+")
    flag(parser, "--out FILE", "the .csv file to write", required=True)
    tables = parser.add_argument_group("how the tables are read, as in `plbench run`")
    flag(tables, "--data-root DIR", "the folder that image paths are relative to, if it is not a table's own")
    add_reading(tables, "an option for reading a table, such as birds.blank=negative")


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_assignments
    from plbench.base.files import user_path
    from plbench.data.loading import open_tables
    from plbench.review.joining import join_tables

    given = read_assignments(options.set, "--set")
    join_tables(open_tables(options.tables, options.data_root, options.label_values, given), user_path(options.out))
    return 0
