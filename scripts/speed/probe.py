"""96 `probe` cells of mixed methods on a warm cache: the whole command against a baseline that shares nothing."""

import functools
import statistics
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import torch
from torch import nn

import plbench
from plbench.launch.devices import read_devices
from plbench.launch.execution import build_stream
from plbench.planning.cells import Cell
from plbench.planning.plan import plan_cells
from plbench.suites.description import Grid
from plbench.training.hardware import usable_cores, using_threads
from plbench.training.ranks import Ranks
from plbench.training.streams import Need, Resources

from .common import MIXED_METHODS, PLBENCH, data_parser, report, run, seconds
from .peer import Items, train_cell

_POOLED = Need(maps=False, strong_view=False)


def main() -> None:
    options = data_parser(__doc__).parse_args()
    cells = plan_cells(Grid(methods=MIXED_METHODS, datasets=["coco2014"], seeds=[0, 1, 2], data_root=options.data_root))
    build_stream(cells[:1], Ranks(read_devices(None, 1).first), Resources(threads=1))  # which fills the cache
    command = [*PLBENCH, "run", "--methods", ",".join(MIXED_METHODS), "--seeds", "0,1,2", "--datasets", "coco2014"]
    ours, baseline, scores = [], 0.0, list[float]()
    for seed in range(3):  # in turns, since a shared machine's speed drifts over minutes
        with TemporaryDirectory() as out:
            ours.append(seconds(functools.partial(run, [*command, "--data-root", options.data_root, "--out", out])))
            our_score = plbench.load_results(out)["mAP"].mean()
        baseline += time_baseline([cell for cell in cells if cell.seed == seed], scores)
    title = f"{len(cells)} cells (plbench took {', '.join(f'{time:.0f}' for time in ours)} s)"
    report(title, ("baseline", baseline), ("plbench's median", statistics.median(ours)))
    print(f"Mean mAP: baseline {statistics.fmean(scores):.1f}, plbench {our_score:.1f}")


def time_baseline(cells: Sequence[Cell], scores: list[float]) -> float:
    """Its features are in memory before the clock starts. Loader processes would only slow it."""
    device = read_devices(None, 1).first
    stream = build_stream(cells[:1], Ranks(device), Resources(threads=1))
    train, test = (
        torch.cat([batch.inputs[_POOLED] for batch in stream.scoring_batches(part, [_POOLED])]).cpu()
        for part in ("train", "test")
    )

    def train_all() -> None:
        for cell in cells:
            head = nn.Linear(train.shape[1], cell.mask.labels.shape[1])
            nn.init.zeros_(head.weight)
            nn.init.constant_(head.bias, cell.recipe.initial_bias)
            items = Items(train.__getitem__, cell.mask.labels), Items(test.__getitem__, cell.data.dataset.test.labels)
            scores.append(train_cell(cell, nn.Identity(), head, *items, loaders=0, device=device))

    with using_threads(usable_cores()):
        return seconds(train_all)


if __name__ == "__main__":
    main()
