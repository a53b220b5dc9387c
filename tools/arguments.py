"""How a flag is declared, and the flags that several commands share."""

import argparse
from typing import Any

Group = argparse._ActionsContainer


def flag(group: Group, spelling: str, meaning: str, **details: Any) -> None:
    """`spelling` is a name and what its value is called, as in `--out FILE`. A flag with no value is a switch."""
    name, _, value = spelling.partition(" ")
    if details.get("default") and "default" not in meaning:
        meaning += f" (default: {details['default']})"
    details = {"metavar": value, **details} if value else {"action": "store_true", **details}
    group.add_argument(name, help=meaning, **details)


def add_folders(group: Group, packs: bool = True) -> None:
    meaning = f"results folders, as named by a run's --out{', or packs' if packs else ''} (default: runs)"
    flag(group, "folders FOLDER", meaning, nargs="*", default=["runs"])


def add_plugins(group: Group, what: str = "a Python file or module that registers your own plugins") -> None:
    flag(group, "--plugin FILE_OR_MODULE", f"{what}; may be repeated", dest="plugins", action="append", default=[])


def add_device(group: Group, purpose: str) -> None:
    meaning = f"the device to {purpose} on: a GPU's number or cpu (default: the first GPU, if any)"
    flag(group, "--devices DEVICES", meaning)


def add_reading(group: Group, options: str) -> None:
    """How a user's table is read. `options` says what `--set` takes."""
    meaning = "the values that mean present, absent and unknown in your table, such as 1,0,-1"
    flag(group, "--label-values POSITIVE,NEGATIVE,UNKNOWN", meaning)
    flag(group, "--set NAME=VALUE", f"{options}; may be repeated", action="append", default=[])


def add_moved(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("if files have moved since the run")
    flag(group, "--datasets FILE", "the present path of your table", dest="table")
    flag(group, "--data-root DIR", "the present folder of the images")
    add_plugins(group, "the present path of a plugin")
    flag(group, "--weights FILE", "the present path of the backbone's weights")


def moved(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("table", "data_root", "plugins", "weights")}
