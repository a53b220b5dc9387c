"""What the speed benchmarks share."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plbench.planning.cells import Cell
    from plbench.training.cohort import Cohort

PLBENCH = [sys.executable, "-P", "-m", "plbench.tools.cli"]
MIXED_METHODS = ["ai", "an", "asl", "splc", "ll-ct", "selective", "hpl", "apl"]


def data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-root", type=Path, required=True, help="the folder that holds coco2014/")
    return parser


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(works: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """The median time of each. They take turns, so that a busy moment of the machine slows all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [sorted(times)[repeats // 2] for times in zip(*rounds, strict=True)]


def run(command: Sequence[Any]) -> None:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def report(title: str, first: tuple[str, float], second: tuple[str, float], unit: str = "s") -> None:
    parts = ", ".join(f"{name} {value:.4g} {unit}" for name, value in (first, second))
    print(f"{title}: {parts}; ratio {first[1] / second[1]:.2f}", flush=True)


@contextmanager
def cohort_of(cells: Sequence["Cell"], threads: int) -> Iterator["Cohort"]:
    """The cells as a job would set them up, in their second epoch, when every method is at work."""
    import torch

    from plbench.launch.devices import read_devices
    from plbench.launch.execution import build_learner_spec, build_stream
    from plbench.launch.scorekeeper import Scorekeeper
    from plbench.training.cohort import Cohort
    from plbench.training.hardware import borrowed
    from plbench.training.ranks import Ranks

    devices = read_devices(None, 1)
    ranks = Ranks(devices.first)
    with TemporaryDirectory() as out, borrowed(ranks.device, threads):
        prior = torch.linspace(0, 1, len(cells[0].data.dataset.classes)).tolist()
        for cell in cells:
            cell.folder(Path(out)).mkdir(parents=True)
        keepers = [Scorekeeper(cell, Path(out), lambda *_: None) for cell in cells]
        specs = [
            build_learner_spec(cell, Path(out), keeper, prior) for cell, keeper in zip(cells, keepers, strict=True)
        ]
        cohort = Cohort(
            build_stream(cells, ranks, devices.resources(cells[0].recipe, ranks.device)), specs, lambda *_: None
        )
        for learner in cohort.learners:
            learner.epochs_done = 1
        cohort.begin_epoch(1)
        yield cohort


def wait_for_device() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
