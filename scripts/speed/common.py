"""What the speed benchmarks share."""

import argparse
import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from plbench.base.arguments import read_assignments
from plbench.launch.devices import read_devices
from plbench.launch.execution import build_learner_spec, build_stream
from plbench.launch.scorekeeper import Scorekeeper
from plbench.planning.building import CellBuilder
from plbench.planning.cells import Cell
from plbench.planning.plan import plan_grid
from plbench.suites.description import Grid
from plbench.training.cohort import Cohort
from plbench.training.hardware import borrowed
from plbench.training.ranks import Ranks


def plan_cells(grid: Grid) -> list[Cell]:
    return [request.cell for request in plan_grid(grid, CellBuilder(grid.out))]


def data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-root", type=Path, required=True, help="the folder that holds the dataset's folder")
    parser.add_argument("--weights", help="as in `plbench run`")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="as in `plbench run`")
    return parser


def grid_of(options: argparse.Namespace, overrides: Mapping[str, Any] | None = None, **fields: Any) -> Grid:
    """With the options of `data_parser`."""
    overrides = {**(overrides or {}), **read_assignments(options.set, "--set")}
    fields |= {"weights": options.weights} if options.weights else {}
    return Grid(data_root=options.data_root, overrides=overrides, **fields)


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def in_turns(works: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """The median time of each. They take turns, so that a busy moment of the machine slows all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [sorted(times)[repeats // 2] for times in zip(*rounds, strict=True)]


def run_plbench(*arguments: object, **variables: str) -> None:
    """A whole command, in a process of its own and with an `--out` of its own."""
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-P", "-m", "plbench.tools.cli", *map(str, arguments), "--out", f"{scratch}/out"]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def report(title: str, first: tuple[str, float], second: tuple[str, float], unit: str = "s") -> None:
    parts = ", ".join(f"{name} {value:.4g} {unit}" for name, value in (first, second))
    print(f"{title}: {parts}; ratio {first[1] / second[1]:.2f}", flush=True)


@contextmanager
def cohort_of(cells: Sequence[Cell], threads: int, recompute: bool = False) -> Iterator[Cohort]:
    """The cells as a job would set them up, in their second epoch, when every method is at work."""
    devices = read_devices(None, 1)
    ranks = Ranks(devices.first)
    with TemporaryDirectory() as scratch, borrowed(ranks.device, threads):
        out, prior = Path(scratch), torch.linspace(0, 1, len(cells[0].data.dataset.classes)).tolist()
        for cell in cells:
            cell.folder(out).mkdir(parents=True)
        specs = [build_learner_spec(cell, out, Scorekeeper(cell, out), prior) for cell in cells]
        specs = [dataclasses.replace(spec, recompute=recompute) for spec in specs]
        stream = build_stream(cells, ranks, devices.resources(cells[0].recipe, ranks.device))
        cohort = Cohort(stream, specs, lambda *_: None)
        for learner in cohort.learners:
            learner.epochs_done = 1
        cohort.begin_epoch(1)
        yield cohort
