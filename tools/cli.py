"""The `plbench` command. It imports nothing heavy until a command runs."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from plbench import __version__
from plbench.base.errors import InputError, Question
from plbench.training.allocator import reuse_freed_memory

_NAMES = (
    *(
        "run",
        "leaderboard",
        "compare",
        "masks",
        "import",
        "pack",
        "verify",
        "list",
        "check",
        "score",
        "inspect",
        "download",
    ),
    *("export", "predict", "heatmap", "suggest", "merge", "join", "sheet", "doctor"),
)
_FILES = {
    "run": "run_grid",
    "list": "list_plugins",
    "check": "check_method",
    "inspect": "inspect_dataset",
    "import": "import_scores",
}
COMMANDS = {name: _FILES.get(name, name) for name in _NAMES}
"""The file of each command. One called inspect.py would hide Python's own from run_grid.py."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 a cell or a check failed, 2 bad input, 130 interrupted, 141 output closed."""
    arguments = sys.argv[1:] if arguments is None else arguments
    description = "Benchmarks for multi-label learning with missing labels."
    parser = argparse.ArgumentParser(prog="plbench", description=description)
    parser.add_argument("--version", action="version", version=f"plbench {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, file in COMMANDS.items():
        module = importlib.import_module(f"{__package__}.{file}")
        # Abbreviated flags would stop working whenever a new flag shared their start.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        if name in arguments:  # some flags are read from a model, which is slow
            module.add_arguments(command)
        command.set_defaults(command=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.command(options)
    except InputError as error:
        message = str(error)
        if isinstance(error, Question) and (hasattr(options, "set") or hasattr(options, "overrides")):
            message = error.with_command(["plbench", *arguments])
        print(f"Error: {message}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # its reader went away in the middle of the work
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except SystemExit as error:
        print(f"Error: a plugin called sys.exit({error.code!r}), so the work is not done.", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. Run the same command again to go on from where it was.", file=sys.stderr)
        return 130


def run_and_exit(arguments: Sequence[str] | None = None) -> NoReturn:
    # Collecting garbage among torch's objects, as they are imported and again at exit, takes over a second.
    # A leaderboard reads millions of small objects with no cycles.
    gc.set_threshold(500_000 if "leaderboard" in (arguments or sys.argv[1:])[:1] else 50_000)
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal has no ± or ≈
    status = main(arguments)
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run_and_exit()
