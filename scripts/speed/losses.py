"""The 96-cell `probe` grid against its matrix products: compiled, as outside plugins, and with no compiler."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from plbench.method.registry import METHODS
from plbench.planning.cells import Cell
from plbench.planning.plan import plan_cells
from plbench.plugins.registry import load_plugins
from plbench.suites.description import Grid
from plbench.training.cohort import Cohort
from plbench.training.hardware import usable_cores, using_threads
from plbench.training.streams import Batch

from .common import MIXED_METHODS, PLBENCH, cohort_of, data_parser, in_turns, report, wait_for_device

_NO_COMPILER = {"CXX": "no-compiler"}


def copy_out(module: str, folder: Path) -> Path:
    """A built-in file of methods as a user would copy it, with `my-` before each name that it registers."""
    text = (resources.files("plbench.methods") / f"{module}.py").read_text(encoding="utf-8")
    path = folder / f"my_{module}.py"
    path.write_text(re.sub(r'(register_(?:method|group)\(\s*")', r"\1my-", text), encoding="utf-8")
    return path


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--step-only", action="store_true", help="skip the whole commands")
    parser.add_argument("--release", type=Path, metavar="DIR", help="also time the plbench that is installed there")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        modules = {METHODS.get(name).source.module.rpartition(".")[2] for name in MIXED_METHODS}
        plugins = load_plugins([copy_out(module, Path(scratch)) for module in modules])
        copies = [f"my-{name}" for name in MIXED_METHODS]
        ours, theirs = (
            plan_cells(Grid(methods=methods, datasets=["coco2014"], data_root=options.data_root))
            for methods in (MIXED_METHODS, copies)
        )
        time_steps({"compiled": _compiling(ours), "as plugins": _compiling(theirs), "no compiler": ours})
        if options.step_only:
            return
        grid = ["run", "--seeds", "0,1,2", "--datasets", "coco2014", "--data-root", str(options.data_root)]
        built_in = [*grid, "--methods", ",".join(MIXED_METHODS)]
        commands = {
            "built in": (built_in, {}),
            "as plugins": ([*grid, "--methods", ",".join(copies), *(f"--plugin={own}" for own in plugins)], {}),
            "no compiler": (built_in, _NO_COMPILER),
            **({"the release": (built_in, {"PYTHONPATH": str(options.release)})} if options.release else {}),
        }
        _run(*commands["built in"])  # which warms the caches
        works = [functools.partial(_run, *own) for own in commands.values()]
        *times, products = in_turns([*works, functools.partial(_all_products, ours)], options.repeats)
    for name, seconds in zip(commands, times, strict=True):
        report(f"96 cells, {name}", ("command", seconds), ("matrix products on all cores", products))


def _compiling(cells: Sequence[Cell]) -> list[Cell]:
    return [dataclasses.replace(cell, compiles=True) for cell in cells]


def _run(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    with TemporaryDirectory() as out:
        result = subprocess.run([*PLBENCH, *arguments, "--out", out], env=os.environ | variables, capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())


def _products(cells: Sequence[Cell], device: torch.device) -> functools.partial[None]:
    """Of one step of these cells: the logits, and the weights' gradient."""
    rows, depth = cells[0].recipe.batch_size, cells[0].backbone.map_shape[0]
    columns = len(cells) * len(cells[0].data.dataset.classes)
    features, weights = torch.randn(rows, depth, device=device), torch.randn(columns, depth, device=device)

    def multiply(logits: torch.Tensor, gradient: torch.Tensor) -> None:
        torch.mm(features, weights.T, out=logits)
        torch.mm(logits.T, features, out=gradient)
        wait_for_device()

    return functools.partial(multiply, features.new_empty(rows, columns), torch.empty_like(weights))


def _all_products(cells: Sequence[Cell]) -> None:
    """Those of three seeds of these cells."""
    multiply, cell = _products(cells, torch.device("cpu")), cells[0]
    with using_threads(usable_cores()):
        for _ in range(round(3 * cell.recipe.epochs * len(cell.mask.training_rows) / cell.recipe.batch_size)):
            multiply()


def _step(cohort: Cohort, batches: Iterator[Batch]) -> None:
    cohort.train_step(next(batches))
    wait_for_device()


def time_steps(variants: Mapping[str, Sequence[Cell]]) -> None:
    """A step includes slicing the batch, the losses, their reports, the optimiser and the EMA."""
    with ExitStack() as stack:
        steps = []
        for cells in variants.values():
            cohort = stack.enter_context(cohort_of(cells, threads=1))
            batches = cohort.batches()
            steps.append(functools.partial(_step, cohort, batches))
            for _ in range(4):
                steps[-1]()
        *times, products = (
            1000 * own / len(cells) for own in in_turns([*steps, _products(cells, cohort.stream.device)], 31)
        )
    for name, seconds in zip(variants, times, strict=True):
        report(f"A step of {len(cells)} cells, {name}", ("step", seconds), ("matrix products", products), "ms a cell")


if __name__ == "__main__":
    main()
