"""Lets a command's file run by its path, and says what to do outside the environment."""

import importlib.util
import shlex
import sys
from pathlib import Path
from typing import NoReturn


def run_command(name: str) -> NoReturn:
    if importlib.util.find_spec("plbench") is None:
        project = Path(__file__).resolve().parents[1]
        activate = project / ".venv" / "bin" / "activate"
        steps = [] if activate.exists() else [f"make -C {shlex.quote(str(project))} install"]
        steps.append(f"source {shlex.quote(str(activate))}")
        fix = " && ".join(steps)
        print(f"plbench is not installed in this Python. Enter its environment first:\n  {fix}", file=sys.stderr)
        sys.exit(2)
    from plbench.tools.cli import run_and_exit

    run_and_exit([name, *sys.argv[1:]])
