"""Write a copy of your table of labels, with the suggestions that you accepted."""

import argparse

from .arguments import add_reading, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "table LABELS", "your table of labels, which is not changed")
    flag(parser, "review REVIEW", "what `plbench suggest` wrote, with yes or no under `accept`")
    flag(parser, "--out FILE", "the new table to write", required=True)
    flag(parser, "--accept-all", "treat suggestions with no answer as accepted")
    flag(parser, "--rejected-as-absent", "mark an unknown label as absent where you answered no")
    table = parser.add_argument_group("how the table is read, as in `plbench run`")
    flag(table, "--data-root DIR", "the folder that the table's image paths are relative to")
    add_reading(table, "an option for reading the table, such as labels.ignore=Age")


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_assignments
    from plbench.base.files import user_path
    from plbench.data.loading import open_table
    from plbench.review.merging import merge_review

    table = open_table(options.table, options.data_root, options.label_values, read_assignments(options.set, "--set"))
    review, out = user_path(options.review), user_path(options.out)
    merge_review(table, review, out, accept_all=options.accept_all, rejected_as_absent=options.rejected_as_absent)
    return 0
