"""Arguments that say how a user's table is read."""

import argparse


def add_reading(group: argparse._ActionsContainer, options: str) -> None:
    """`options` says what `--set` takes."""
    group.add_argument(
        "--label-values",
        metavar="POSITIVE,NEGATIVE,UNKNOWN",
        help="the values that mean present, absent and unknown in your table, such as 1,0,-1",
    )
    group.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=f"{options}; may be repeated")
