"""A step of a `probe` cohort of 32 cells, against its matrix products alone."""

import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from plbench.method import registry
from plbench.planning.cells import Cell
from plbench.plugins.registry import load_plugins
from plbench.training.cohort import Cohort
from plbench.training.hardware import usable_cores
from plbench.training.streams import Batch

from .common import cohort_of, data_parser, grid_of, in_turns, plan_cells, report, seconds
from .plain_loop import Items, train_cell

METHODS = ["ai", "an", "asl", "splc", "ll-ct", "selective", "hpl", "apl"]


def copy_out(module: str, folder: Path) -> Path:
    """A built-in file of methods as a user would copy it, with `my-` before each name that it registers."""
    text = (resources.files("plbench.methods") / f"{module}.py").read_text(encoding="utf-8")
    path = folder / f"my_{module}.py"
    path.write_text(re.sub(r'(register_(?:method|group)\(\s*")', r"\1my-", text), encoding="utf-8")
    return path


def main() -> None:
    options = data_parser(__doc__).parse_args()
    with TemporaryDirectory() as scratch:
        modules = {registry.METHODS.get(name).source.module.rpartition(".")[2] for name in METHODS}
        load_plugins([copy_out(module, Path(scratch)) for module in modules])
        variants = {"built in": METHODS, "as plugins": [f"my-{name}" for name in METHODS]}
        grids = {name: grid_of(options, methods=methods, datasets=["coco2014"]) for name, methods in variants.items()}
        time_steps({name: plan_cells(grid) for name, grid in grids.items()})


def _products(cells: Sequence[Cell], device: torch.device) -> Callable[[], None]:
    """Of one step of these cells: the logits, and the weights' gradient."""
    rows, depth = cells[0].recipe.batch_size, cells[0].backbone.map_shape[0]
    columns = len(cells) * len(cells[0].data.dataset.classes)
    features, weights = torch.randn(rows, depth, device=device), torch.randn(columns, depth, device=device)
    logits, gradient = features.new_empty(rows, columns), torch.empty_like(weights)

    def multiply() -> None:
        torch.mm(features, weights.T, out=logits)
        torch.mm(logits.T, features, out=gradient)

    return multiply


def _step(cohort: Cohort, batches: Iterator[Batch]) -> None:
    cohort.train_step(next(batches))


def time_steps(variants: Mapping[str, Sequence[Cell]]) -> None:
    """A step includes slicing the batch, the losses, their reports, the optimiser and the EMA."""
    with ExitStack() as stack:
        cohorts = [stack.enter_context(cohort_of(cells, threads=1)) for cells in variants.values()]
        steps = [partial(_step, cohort, cohort.batches()) for cohort in cohorts]
        in_turns(steps, 4)  # which builds the stacks
        cells = next(iter(variants.values()))
        times = in_turns([*steps, _products(cells, cohorts[0].stream.device)], 31)
    *step_times, products = (1000 * time / len(cells) for time in times)
    for name, time in zip(variants, step_times, strict=True):
        report(f"A step of {len(cells)} cells, {name}", ("step", time), ("matrix products", products), "ms a cell")


def time_plain_loop(cells: Sequence[Cell]) -> float:
    """Its features are in memory before the clock starts. Loader processes would only slow it."""
    with cohort_of(cells[:1], usable_cores()) as cohort:
        need, stream, scores = cells[0].need, cohort.stream, []
        train, test = (
            torch.cat([batch.inputs[need] for batch in stream.scoring_batches(split, [need])]).cpu()
            for split in ("train", "test")
        )

        def train_all() -> None:
            for cell in cells:
                head = nn.Linear(train.shape[1], cell.mask.labels.shape[1])
                nn.init.zeros_(head.weight)
                nn.init.constant_(head.bias, cell.recipe.initial_bias)
                train_items = Items(train.__getitem__, cell.mask.labels)
                test_items = Items(test.__getitem__, cell.data.dataset.test.labels)
                scores.append(train_cell(cell, nn.Identity(), head, train_items, test_items, 0, stream.device))

        time = seconds(train_all)
    print(f"The plain loop's mean mAP is {statistics.fmean(scores):.1f}.", file=sys.stderr)
    return time


if __name__ == "__main__":
    main()
