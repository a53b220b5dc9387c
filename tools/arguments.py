"""Arguments that several commands share."""

import argparse


def add_folders(parser: argparse.ArgumentParser, packs: bool = True) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        default=["runs"],
        metavar="FOLDER",
        help=f"results folders, as named by a run's --out{', or packs' if packs else ''} (default: runs)",
    )


def add_plugins(
    group: argparse._ActionsContainer, what: str = "a Python file or module that registers your own plugins"
) -> None:
    group.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help=f"{what}; may be repeated",
    )
