"""The time and memory of `run` and `suggest` with ten times the rows, and with ten times the classes."""

import contextlib
import io
import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from plbench.base.console import silenced
from plbench.tools import cli

_ROWS, _COLUMNS, _CLASSES = 3000, 256, 30
_IMPORTS = ["plbench.grid", "plbench.training.runner", "plbench.review.suggestions", "torch._dynamo", "pandas"]


def write_features(path: Path, rows: int, columns: int, classes: int) -> Path:
    """Like an embedding's: a few strong directions among much noise. Half of the training labels are blank."""
    rng = np.random.default_rng(0)
    causes = rng.standard_normal((rows, 64), np.float32) / np.sqrt(np.arange(1, 65, dtype=np.float32))
    features = causes @ rng.standard_normal((64, columns), np.float32) + rng.standard_normal(
        (rows, columns), np.float32
    )
    scores = causes @ rng.standard_normal((64, classes)) + rng.standard_normal((rows, classes))
    is_test = np.arange(rows) % 5 == 0
    is_known = is_test[:, None] | (rng.random(scores.shape) < 0.5)
    labels = np.where(is_known, scores > np.quantile(scores, 0.9, axis=0), np.nan).astype(np.float32)
    np.savez(path, features=features, labels=labels, split=np.where(is_test, "test", "train"))
    return path


def _cost(arguments: list[str]) -> np.ndarray:
    """The CPU seconds of a command, and the bytes that it adds to a process that has imported everything."""
    began, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with silenced(), contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main([*arguments, "--devices=cpu"]):
            sys.exit(status)
    return np.array([time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before])


def growth_rows() -> Iterator[list[str]]:
    """For each command: its name, and then how its time and its memory grow with the rows, and with the classes."""
    context, costs = multiprocessing.get_context("forkserver"), dict[str, list[np.ndarray]](run=[], suggest=[])
    context.set_forkserver_preload(_IMPORTS)
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for rows, classes in ((_ROWS, _CLASSES), (10 * _ROWS, _CLASSES), (_ROWS, 10 * _CLASSES)):
            out = f"{scratch}/{rows}x{classes}"
            data = write_features(Path(f"{out}.npz"), rows, _COLUMNS, classes)
            run = ["run", f"--datasets={data}", "--methods=ridge,logistic,an,apl", "--set=epochs=10", f"--out={out}"]
            costs["run"].append(processes.submit(_cost, run).result())
            costs["suggest"].append(
                processes.submit(_cost, ["suggest", out, "--method=logistic", f"--out={out}.csv"]).result()
            )
    for command, (base, *larger) in costs.items():
        yield [f"`{command}`", *(f"{ratio:.1f}×" for cost in larger for ratio in cost / base)]
