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
    from plbench.data.loading import open_table
    from plbench.review.merging import merge_review

    root = user_path(options.data_root) if options.data_root else None
    table = open_table(options.table, root, options.label_values, read_assignments(options.set, "--set"))
    review, out = user_path(options.review), user_path(options.out)
    merge_review(table, review, out, accept_all=options.accept_all, rejected_as_absent=options.rejected_as_absent)
    return 0
