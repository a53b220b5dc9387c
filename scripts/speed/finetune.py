"""Fine-tuning ResNet-18: eight cells that train its last stage, and one that trains all of it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

from plbench.data.dataset import DATASETS, Dataset, register_dataset
from plbench.launch.devices import read_devices
from plbench.launch.jobs import make_jobs
from plbench.launch.local import run_locally
from plbench.planning.cells import Cell
from plbench.training.hardware import autocast, usable_cores, using_threads

from .common import cohort_of, data_parser, grid_of, in_turns, plan_cells, report, seconds
from .plain_loop import Items, photo_loader, train_cell

_METHODS = ["ai", "an", "asl", "splc", "ll-ct", "pasl", "hpl", "apl"]


@register_dataset("coco-start", family="coco")
def _coco_start(root: Path, *, images: int = 0) -> Dataset:
    """The first images of COCO, and a quarter as many to test on."""
    whole = DATASETS.get("coco2014").read(root, {})
    return dataclasses.replace(
        whole, train=whole.train._take(np.arange(images)), test=whole.test._take(np.arange(images // 4))
    )


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--images", type=int, default=256, help="training images, seen for one epoch")
    options = parser.parse_args()

    def cells(methods: Sequence[str], **values: Any) -> list[Cell]:
        overrides = {"backbone": "resnet18.a1_in1k", "coco-start.images": options.images, **values}
        data = {"datasets": ["coco-start"], "settings": ["bdl"]}
        return plan_cells(grid_of(options, overrides, methods=list(methods), recipe="finetune", **data))

    time_whole_network(cells(["apl"], freeze="none"))
    time_last_stage(cells(_METHODS, freeze="stage3", epochs=1))


def time_last_stage(cells: Sequence[Cell]) -> None:
    """Both sides are timed from building the model to the last score."""
    devices = read_devices(None, 1)
    device, dataset = devices.first, cells[0].data.dataset

    def one_by_one() -> None:
        for cell in cells:
            parts = cell.backbone.build(cell.seed)
            assert parts.frozen and parts.trained
            head = nn.Linear(cell.backbone.map_shape[0], len(dataset.classes))
            trained = nn.Sequential(parts.trained, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
            train = Items(photo_loader(cell, list(dataset.train.images), flip=True), cell.mask.labels)
            test = Items(photo_loader(cell, list(dataset.test.images), flip=False), dataset.test.labels)
            train_cell(cell, parts.frozen, trained, train, test, loaders=min(usable_cores(), 8), device=device)

    with TemporaryDirectory() as out:
        time = seconds(lambda: run_locally(make_jobs(cells, Path(out), False, devices.memory_for_cells()), devices))
    with using_threads(usable_cores()):
        report(f"Last stage, {len(cells)} cells", ("plain loop", seconds(one_by_one)), ("plbench", time))


def time_whole_network(cells: Sequence[Cell]) -> None:
    """The bare step has the same layout, precision and fused optimiser, and no decoding, EMA or method."""
    import timm

    with cohort_of(cells, usable_cores()) as cohort:
        device, recipe, classes = cohort.stream.device, cells[0].recipe, len(cells[0].data.dataset.classes)
        model = timm.create_model("resnet18", num_classes=classes).to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        images = torch.randn(recipe.batch_size, 3, recipe.image_size, recipe.image_size, device=device)
        images, targets = images.to(memory_format=torch.channels_last), torch.zeros(len(images), classes, device=device)
        batches = cohort.batches()

        def bare() -> None:
            with autocast(device, cohort.stream.precision):
                logits = model(images)
            nn.functional.binary_cross_entropy_with_logits(logits.float(), targets).backward()
            optimizer.step()
            optimizer.zero_grad()

        def from_files() -> None:
            cohort.train_step(next(batches))

        bare_seconds, step_seconds = in_turns([bare, from_files], min(9, cohort.stream.steps_per_epoch - 1))
    report("Whole network, one step", ("bare", bare_seconds), ("plbench from files", step_seconds))


if __name__ == "__main__":
    main()
