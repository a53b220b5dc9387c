"""From files to batches of uint8 pixels on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from ..base.hashing import seed_for
from ..data.dataset import Images
from ..data.images import open_image
from .views import weak_view


def load_pixels(images: Images, row: int, size: int) -> Tensor:
    """One image as uint8 [3, size, size], squashed to a square as in the papers."""
    if isinstance(images, np.ndarray):
        pixels = torch.tensor(images[row]).permute(2, 0, 1)
    else:
        # Most of Pillow's cost is its resize, so it only decodes: a large JPEG, at a fraction of its size.
        pixels = torch.from_numpy(np.array(open_image(Path(images[row]).read_bytes(), 2 * size))).permute(2, 0, 1)
    if pixels.shape[1:] == (size, size):
        return pixels
    return F.interpolate(pixels[None], (size, size), mode="bilinear", antialias=True)[0]


@dataclass
class PixelBatches:
    """A torch Dataset whose items are whole batches: the weak view, and the plain images for a strong one."""

    images: Images
    batches: Sequence[np.ndarray]
    size: int
    augmentation: str = "none"
    seed: int = 0
    keep_plain: bool = False

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> list[Tensor]:
        rows = self.batches[number].tolist()
        plain = [load_pixels(self.images, row, self.size) for row in rows]
        weak = [
            weak_view(image, self.augmentation, seed_for(self.seed, row))
            for image, row in zip(plain, rows, strict=True)
        ]
        # Stacked with the channels last, which is how decoders write them and convolutions read them.
        return [
            torch.stack([image.permute(1, 2, 0) for image in view]) for view in [weak, plain][: 1 + self.keep_plain]
        ]

    def on(self, device: torch.device, workers: int) -> Iterator[list[Tensor]]:
        """The batches as uint8 [B, 3, S, S] on `device`. `workers` processes decode ahead of it."""
        loader: DataLoader[list[Tensor]] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            num_workers=min(workers, len(self) // 2),
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        for views in loader:
            yield [view.to(device, non_blocking=True).permute(0, 3, 1, 2) for view in views]
