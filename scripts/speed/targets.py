"""Whole commands against an earlier release and a plain loop, as the tables of docs/performance.md.

The timed parts need an idle machine, and the caches that the part `warm` fills.
"""

import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tabulate import tabulate

from .common import data_parser, grid_of, plan_cells
from .growth import growth_rows, write_features
from .probe import METHODS, time_plain_loop

_PARTS = ("warm", "grid", "tuned", "wide", "operations", "growth")
_SAME_FEATURES = "--set=standardise=true"
"""The default until 4323f4e."""
_SECONDS_IN = {"s": 1, "min": 60, "h": 3600}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    """With those of its workers."""
    cells: int
    output: str


def run(python: Path, arguments: Sequence[str], start: Sequence[str] = ("-m", "plbench.tools.cli", "run")) -> Run:
    """A whole command, in a process of its own and with an `--out` of its own."""

    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with TemporaryDirectory() as scratch:
        began, cpu_before = time.perf_counter(), cpu_seconds()
        result = subprocess.run([python, "-P", *start, *arguments], cwd=scratch, capture_output=True, text=True)
        seconds, cells = time.perf_counter() - began, len(list(Path(scratch).rglob("record.json")))
    if result.returncode:
        sys.exit(result.stderr)
    return Run(seconds, cpu_seconds() - cpu_before, cells, result.stdout)


def row(work: str, reference: float, ours: float, unit: str = " s") -> None:
    print(f"| {work} | {reference:,.0f}{unit} | {ours:,.0f}{unit} | {reference / ours:.2f}× |", flush=True)


def compared(work: str, earlier: Run, ours: Run) -> None:
    row(work, earlier.seconds, ours.seconds)
    times = f"{earlier.cpu_seconds:.0f} and {ours.cpu_seconds:.0f} CPU seconds"
    print(f"  ({earlier.cells} and {ours.cells} cells, in {times})", file=sys.stderr, flush=True)


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--release", type=Path, required=True, metavar="DIR", help="a clone, installed in DIR/.venv")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    options = parser.parse_args()
    earlier, ours = options.release.absolute() / ".venv/bin/python", Path(sys.executable)
    given = [_SAME_FEATURES, *(f"--set={value}" for value in options.set)]
    coco = ["--datasets=coco2014", f"--data-root={options.data_root.absolute()}", *given]
    coco += [f"--weights={options.weights}"] if options.weights else []
    grid = [*coco, f"--methods={','.join(METHODS)}", "--seeds=0-2"]

    if "warm" in options.parts:  # the features, and the losses that the release compiles for a grid of this size
        run(earlier, grid)
        run(ours, [*coco, "--methods=ridge"])
    print("| work | reference | plbench | gain |\n|---|---:|---:|---:|")
    if "grid" in options.parts:
        compared("The 96-cell grid", run(earlier, grid), untuned := run(ours, grid))
        # The plain loop trains one cell at a time, so a fifth of one setting and one seed stands for all.
        cells = plan_cells(grid_of(options, methods=METHODS, settings=["bdl"], datasets=["coco2014"]))
        sample = [replace(cell, recipe=replace(cell.recipe, epochs=max(1, cell.recipe.epochs // 5))) for cell in cells]
        scale = untuned.cells * cells[0].recipe.epochs / (len(sample) * sample[0].recipe.epochs)
        row("The same, against a plain loop", time_plain_loop(sample) * scale, untuned.seconds)
    if "tuned" in options.parts:
        tuned = [*grid, "--settings=bdl", "--tune=16"]
        compared("Eight tuned methods", run(earlier, tuned), run(ours, [*tuned, "--searches=1"]))
    if "wide" in options.parts:
        with TemporaryDirectory() as scratch:
            wide = [f"--datasets={write_features(Path(scratch) / 'wide.npz', 3000, 4096, 20)}", *given]
            compared("The default run on 3,000 × 4,096 features", run(earlier, wide), default := run(ours, wide))
            ((number, unit),) = re.findall(r"time: about ([\d.]+) (\w+)", run(ours, [*wide, "--dry-run"]).output)
        row("The same, against its estimate", float(number) * _SECONDS_IN[unit], default.seconds)
    if "operations" in options.parts:
        counting = [str(Path(__file__).with_name("operations.py")), ",".join(METHODS)]
        trials = [*coco, "--settings=bdl", "--trials=16"]
        before, now = (json.loads(run(python, trials, counting).output) for python in (earlier, ours))
        row("Tensor operations in a step of 16 trials", fmean(before.values()), fmean(now.values()), unit="")
        print(f"  ({', '.join(f'{name} {before[name]} and {now[name]}' for name in now)})", file=sys.stderr)
    if "growth" in options.parts:
        headers = ["command", *(f"{cost}, 10× {size}" for size in ("rows", "classes") for cost in ("time", "memory"))]
        print(f"\n{tabulate(list(growth_rows()), headers, 'github')}")


if __name__ == "__main__":
    main()
