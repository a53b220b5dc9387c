"""From files to batches of uint8 pixels on the device."""

import io
import math
import os
import shutil
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from ..base.hashing import seed_for
from ..data.dataset import Images
from ..data.decoding import USUAL_WHITES, Whites, open_image, turn_of
from ..data.images import CheckedImages
from ..method.augmentation import Augmented
from ..models.backbone import WHOLE_IMAGE, Crop
from .augmentations import augmented, unchanged
from .hardware import to_device

_SHARED_MEMORY = Path("/dev/shm")
_BATCHES_IN_FLIGHT = 3
"""For each loader: the two that it prepares ahead, and one on its way to the device."""
_PATIENCE_SECONDS = 1800
_KNOWS_SENDER = hasattr(signal, "sigwaitinfo")


def load_pixels(images: Images, row: int, size: int, whites: Whites = USUAL_WHITES) -> Tensor:
    """One image as uint8 [3, size, size], squashed to a square as in the papers."""
    if isinstance(images, np.ndarray):
        return _resized(images[row].copy(), size)
    # Most of Pillow's cost is its resize, so it only decodes: a large JPEG, at a fraction of its size.
    return _resized(np.array(open_image(Path(images[row]).read_bytes(), 2 * size, whites)), size)


def load_checked(images: CheckedImages, row: int, size: int) -> Tensor:
    """The pixels of `load_pixels`. The file is known to be whole, so a plain JPEG can take a quicker decoder."""
    if isinstance(images.images, np.ndarray):
        return load_pixels(images.images, row, size)
    import cv2

    cv2.setNumThreads(0)  # its pool of threads does not survive a fork
    data = images.read(row)
    header = Image.open(io.BytesIO(data))
    is_plain = (header.format, header.mode) == ("JPEG", "RGB") and min(header.size) < 4 * size
    if is_plain and turn_of(header) is None:
        decoded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        if decoded is not None:
            return _resized(decoded, size)
    return _resized(np.array(open_image(data, 2 * size, images.whites)), size)


def load_crop(images: CheckedImages, row: int, size: int, crop: Crop) -> Tensor:
    """A part of an image as uint8 [3, size, size]. It is cut before resizing, to keep the file's detail."""
    if crop == WHOLE_IMAGE:
        return load_checked(images, row, size)
    (left, right), (top, bottom) = sorted(crop[::2]), crop[1::2]
    if isinstance(images.images, np.ndarray):
        pixels = images.images[row]
    else:
        least_side = math.ceil(2 * size / min(right - left, bottom - top))
        pixels = np.asarray(open_image(images.read(row), least_side, images.whites))
    height, width = pixels.shape[:2]
    part = pixels[int(top * height) : math.ceil(bottom * height), int(left * width) : math.ceil(right * width)]
    return _resized((part[:, ::-1] if crop[0] > crop[2] else part).copy(), size)


def _resized(pixels: np.ndarray, size: int) -> Tensor:
    """The channels stay last in memory, which is how decoders write them and convolutions read them."""
    batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    if batch.shape[2:] != (size, size):
        batch = F.interpolate(batch, (size, size), mode="bilinear", antialias=True)
    return batch[0]


@dataclass
class PixelBatches:
    """A torch Dataset whose items are whole batches.

    Each holds the weak view, the plain images if a strong view is to be made of them, and the further views.
    """

    images: CheckedImages
    batches: Sequence[np.ndarray]
    size: int
    augmentation: Callable[..., Any] = unchanged
    seed: int = 0
    crop: Crop = WHOLE_IMAGE
    keep_plain: bool = False
    further: Sequence[tuple[str, Callable[..., Any]]] = ()
    """The names and augmentations of methods' own views."""
    with_geometry: bool = False
    """Whether a batch ends with the box and the flip [views, B, 5] of the weak view and of each further one."""
    through_pipes: bool = False
    """Whether batches leave a loader as arrays, which is slower than tensors but needs no shared memory."""
    waited: float = 0.0
    """Seconds that its reader has waited for batches, after the first."""

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> list[Any]:
        rows = self.batches[number].tolist()
        plain = [load_crop(self.images, row, self.size, self.crop) for row in rows]
        drawn = [self._view(plain, rows, self.augmentation)]
        drawn += [self._view(plain, rows, function, name) for name, function in self.further]
        weak, *further = ([one.image for one in view] for view in drawn)
        views = [weak, plain, *further] if self.keep_plain else [weak, *further]
        stacked = [torch.stack([image.permute(1, 2, 0) for image in view]) for view in views]
        if self.with_geometry:
            stacked.append(torch.tensor([[[*one.box, one.flipped] for one in view] for view in drawn]).float())
        return [view.numpy() for view in stacked] if self.through_pipes else stacked

    def _view(self, plain: Sequence[Tensor], rows: Sequence[int], function: Any, *name: str) -> list[Augmented]:
        # An augmentation may work in place, which only another view would notice.
        images = [image.clone() for image in plain] if self.keep_plain or self.further else plain
        seeds = (seed_for(self.seed, row, *name) for row in rows)
        return [augmented(image, function, seed) for image, seed in zip(images, seeds, strict=True)]

    def on(self, device: torch.device, workers: int, neighbours: int = 1) -> Iterator[list[Tensor]]:
        """The batches as uint8 [B, 3, S, S] on `device`. `workers` processes decode ahead of it.

        `neighbours` is how many such loaders share this machine.
        """
        if workers := min(workers, len(self) // 2):
            batch_bytes = max(map(len, self.batches)) * 3 * self.size**2 * (1 + self.keep_plain + len(self.further))
            self.through_pipes = _BATCHES_IN_FLIGHT * workers * batch_bytes * neighbours > free_shared_memory()
        loader: DataLoader[list[Any]] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=list,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
            worker_init_fn=_obey_parent_alone,
            # Any other start method imports the user's script again, which would run its grid again.
            multiprocessing_context="fork" if workers else None,
        )
        loader.timeout = _PATIENCE_SECONDS if loader.num_workers else 0
        # The loaders inherit this mask. Where the sender of a signal cannot be told, they end at any SIGTERM.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM} if _KNOWS_SENDER else ())
        try:
            with warnings.catch_warnings(action="ignore"):  # of forking beside threads, which the loaders never use
                batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        asked = None
        for views in batches:
            self.waited += time.monotonic() - (asked or time.monotonic())
            tensors = (to_device(view, device) for view in views)
            yield [tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for tensor in tensors]
            asked = time.monotonic()


def _obey_parent_alone(loader: int) -> None:
    """Slurm sends SIGTERM to all of a job's processes, and the loaders must last until the cells are saved."""

    def exit_when_told() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if _KNOWS_SENDER:
        threading.Thread(target=exit_when_told, daemon=True).start()


def free_shared_memory() -> float:
    """Docker gives 64 MB unless told otherwise. Other systems than Linux have no such limit."""
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else float("inf")
