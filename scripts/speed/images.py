"""One augmented 448 px image from a JPEG of COCO's size, on one core, against Pillow and torchvision."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from plbench.base.hashing import seed_for
from plbench.data.dataset import DATASETS
from plbench.data.images import CheckedImages
from plbench.training.augmentations import auto_augment
from plbench.training.hardware import using_threads
from plbench.training.pixels import PixelBatches, load_pixels

from .common import data_parser, in_turns, report

_SIZE, _BATCH, _BATCHES = 448, 16, 24


def main() -> None:
    photos = DATASETS.get("coco2014").read(data_parser(__doc__).parse_args().data_root, {}).train.images
    repeats = min(_BATCHES, len(photos) // _BATCH)
    with TemporaryDirectory() as folder, using_threads(1):
        files = [_full_size_copy(Path(photos[row]), Path(folder)) for row in range(_BATCH * repeats)]
        batches = np.split(np.arange(len(files)), repeats)
        loaded, policy = PixelBatches(CheckedImages(files, ""), batches, _SIZE, auto_augment), v2.AutoAugment()
        rows, numbers = iter(batches), iter(range(repeats))

        def baseline() -> None:
            torch.stack([_augmented(load_pixels(files, row, _SIZE), row, policy) for row in next(rows).tolist()])

        times = in_turns([baseline, lambda: loaded[next(numbers)]], repeats)
    baseline_time, time = (1000 * time / _BATCH for time in times)
    report("One augmented image", ("Pillow and torchvision", baseline_time), ("plbench", time), "ms")


def _full_size_copy(photo: Path, folder: Path) -> str:
    path = str(folder / photo.name)
    Image.open(photo).convert("RGB").resize((640, 480), Image.Resampling.BICUBIC).save(path, "JPEG", quality=95)
    return path


def _augmented(image: torch.Tensor, row: int, policy: Any) -> torch.Tensor:
    """With the draws of plbench's own view, so that both sides do the same operations."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_for(0, row))
        top, left = (torch.randint(_SIZE, (2,)) - _SIZE // 4).tolist()
        image = image.clone()
        image[:, max(top, 0) : top + _SIZE // 2, max(left, 0) : left + _SIZE // 2] = torch.randint(256, (3, 1, 1))
        return policy(image).permute(1, 2, 0)


if __name__ == "__main__":
    main()
