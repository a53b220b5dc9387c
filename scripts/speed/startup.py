"""`plbench --help` against importing numpy."""

import sys

from .common import PLBENCH, in_turns, report, run


def main() -> None:
    ours, numpy = in_turns(
        [lambda: run([*PLBENCH, "run", "--help"]), lambda: run([sys.executable, "-c", "import numpy"])], 15
    )
    report("Start-up", ("--help", ours), ("import numpy", numpy))


if __name__ == "__main__":
    main()
