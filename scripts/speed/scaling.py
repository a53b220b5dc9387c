"""`probe` with ten times the images, and with ten times the cells: time and peak memory.

The cache holds COCO's real features, repeated, so that no backbone has to run on ten times the photos.
"""

import dataclasses
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from plbench.data.images import CheckedImages
from plbench.launch.devices import read_devices
from plbench.launch.execution import build_stream
from plbench.launch.jobs import make_jobs
from plbench.launch.local import run_locally
from plbench.planning.cells import Cell
from plbench.planning.inputs import MaskedLabels, hold_out
from plbench.planning.plan import plan_cells
from plbench.suites.description import Grid
from plbench.training.cache import FeatureFile, write_checksum
from plbench.training.hardware import choose_precision
from plbench.training.ranks import Ranks
from plbench.training.streams import Resources, cached_views

from .common import MIXED_METHODS, data_parser, report, seconds


def main() -> None:
    options = data_parser(__doc__).parse_args()
    device = read_devices(None, 1).first

    def cells(proportions: Sequence[float]) -> list[Cell]:
        grid = Grid(
            methods=MIXED_METHODS,
            settings=["partial"],
            datasets=["coco2014"],
            proportions=list(proportions),
            data_root=options.data_root,
        )
        return plan_cells(grid.replace(overrides={"epochs": 9}))

    def cached(cell: Cell, part: str) -> FeatureFile:
        views = cached_views(cell.stream_spec(), [cell.need], choose_precision("auto", device))
        return views[part, 0][0].file(maps=False)

    few, many = cells([0.5]), cells([share / 10 for share in range(1, 11)])
    build_stream(few, Ranks(device), Resources(threads=1))
    sources = {part: cached(few[0], part) for part in ("train", "test")}
    with TemporaryDirectory() as cache:
        os.environ["PLBENCH_CACHE"] = cache
        large = repeated(few, 10)
        for own, times in ((few, 1), (large, 10)):
            for part, source in sources.items():
                copy = cached(own[0], part)
                copy.path.write_bytes(source.path.read_bytes() * (times if part == "train" else 1))
                write_checksum(copy, copy.path)
        measure(few[:1])  # imports and first-use costs
        base = measure(few)
        for title, own in (("images", large), ("cells", many)):
            time, memory = measure(own)
            report(f"Ten times the {title}, time", ("10×", time), ("1×", base[0]))
            report(f"Ten times the {title}, peak private memory", ("10×", memory), ("1×", base[1]), "MB")


def repeated(cells: Sequence[Cell], times: int) -> list[Cell]:
    """The cells, which share one mask, with every training image there `times` times."""
    data, mask = cells[0].data, cells[0].mask
    rows = np.tile(np.arange(len(data.dataset.train)), times)
    dataset = dataclasses.replace(data.dataset, train=data.dataset.train._take(rows))
    data = dataclasses.replace(
        data, dataset=dataset, train_images=CheckedImages(dataset.train.images, f"{times} × {data.train_images.hash}")
    )
    mask = MaskedLabels(mask.setting, dataset, mask.visible[rows], hold_out(dataset, 0, 0))

    def moved(cell: Cell) -> Cell:
        return dataclasses.replace(cell, data=data, mask=mask, first_stage=cell.first_stage and moved(cell.first_stage))

    return list(map(moved, cells))


def measure(cells: Sequence[Cell]) -> tuple[float, float]:
    """In this process, on one device. The cache's pages are not counted: the system drops them when it needs to."""
    process, peak, finished = psutil.Process(), [0], threading.Event()

    def watch() -> None:
        while not finished.wait(0.05):
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - getattr(memory, "shared", 0))

    devices = read_devices(str(read_devices(None, 1).first), 1)
    threading.Thread(target=watch, daemon=True).start()
    with TemporaryDirectory() as out:
        time = seconds(lambda: run_locally(make_jobs(cells, Path(out), False, devices.memory_for_cells()), devices))
    finished.set()
    return time, peak[0] / 1e6


if __name__ == "__main__":
    main()
