"""The feature cache: a frozen backbone's output for a set of images, computed once and shared between grids."""

import errno
import functools
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ..base.console import count, format_bytes, progress_bar, say, warn
from ..base.files import atomic_write, cache_folder
from ..base.hashing import digest, seed_for
from ..base.labels import Rows
from ..data.images import CheckedImages
from ..models.backbone import WHOLE_IMAGE, Backbone, Crop
from ..models.stages import CutBackbone
from .hardware import autocast, inference_batch
from .pixels import PixelBatches
from .views import Normaliser, grid_mask_probability, strong_view

FORMAT_VERSION = 1
"""Part of every key. Raise it when decoding, resizing, the strong view or the files' layout changes."""
_BATCH, _QUIET_WAIT_SECONDS = 32, 10
_BYTES_FROM_A_GPU, _MOST_BATCHES_FROM_A_GPU = 2**28, 32
"""At one time. Reading features back waits for the device, and it then idles until the disk has them."""


@dataclass(frozen=True)
class FeatureFile:
    """A bare array, a row an image: pooled features [N, D] in float32, or maps [N, H, W, D] in float16."""

    path: Path
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<f4" if len(self.shape) == 2 else "<f2")

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def draft(self) -> Path:
        return self.path.with_suffix(".partial")

    @property
    def checksum_file(self) -> Path:
        return self.path.with_suffix(".crc32")

    def is_there(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.size and self.checksum_file.is_file()

    def is_whole(self) -> bool:
        """Reads all of it, once in each process."""
        return self.is_there() and self.checksum_file.read_bytes() == _checksum(self.path, _stamp(self.path))

    def rows_drafted(self) -> int:
        """The rows in whole batches that an interrupted run left."""
        written = self.draft.stat().st_size if self.draft.is_file() else 0
        return min(written, self.size) * self.shape[0] // self.size // _BATCH * _BATCH

    def read(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r", shape=self.shape))


@dataclass(frozen=True, eq=False)
class CachedView:
    """One view of a set of images: 0 is the plain image, and each later number a fixed strong view."""

    images: CheckedImages
    backbone: Backbone
    precision: torch.dtype
    view: int = 0
    crop: Crop = WHOLE_IMAGE

    @property
    def _making(self) -> tuple[Any, ...]:
        backbone = self.backbone
        preprocessing = (backbone.image_size, backbone.mean, backbone.std, str(self.precision), self.view)
        return backbone.name, backbone.weights_hash, preprocessing, *(() if self.crop == WHOLE_IMAGE else self.crop)

    @property
    def name(self) -> str:
        return digest(FORMAT_VERSION, self.images.hash, *self._making)

    @property
    def family(self) -> str:
        """Equal for the views that give an image the same features, whatever other images are with it."""
        return digest(FORMAT_VERSION, self.images.whites, *self._making)

    def file(self, maps: bool) -> FeatureFile:
        return self.file_of(self.name, len(self.images.images), maps)

    def file_of(self, name: str, rows: int, maps: bool) -> FeatureFile:
        depth, height, width = self.backbone.map_shape
        shape = (rows, height, width, depth) if maps else (rows, depth)
        return FeatureFile(cache_folder("features") / f"{name}-{'maps' if maps else 'pooled'}.bin", shape)

    def files(self, maps: bool) -> set[FeatureFile]:
        """Pooled features are always kept: beside the maps they cost next to nothing."""
        return {self.file(False), self.file(maps)}

    def missing(self, maps: bool) -> list[FeatureFile]:
        return [file for file in self.files(maps) if not file.is_whole()]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_ctime_ns


@functools.cache
def _checksum(path: Path, stamp: tuple[int, int]) -> bytes:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            checksum = zlib.crc32(piece, checksum)
    return b"%08x" % checksum


def fill_cache(wanted: Sequence[tuple[CachedView, bool]], device: torch.device, loaders: int) -> None:
    """Compute what is missing of each (view, with maps). Another process that wants the same waits for this one."""
    if not any(view.missing(maps) for view, maps in wanted):
        return
    backbone, folder = wanted[0][0].backbone, cache_folder("features")
    lock = FileLock(folder / f"{digest(backbone.name, backbone.weights_hash, backbone.image_size)}.lock")
    try:
        held = lock.acquire(timeout=_QUIET_WAIT_SECONDS)
    except Timeout:
        say(f"Waiting for another process, which is caching features of {backbone.name}.")
        held = lock.acquire()
    with held:
        files = [file for view, maps in wanted for file in view.missing(maps)]
        needed = sum(file.size - file.size * file.rows_drafted() // file.shape[0] for file in files)
        if needed > (free := shutil.disk_usage(folder).free):
            problem = f"The feature cache needs {format_bytes(needed)} and {format_bytes(free)} is free"
            raise OSError(errno.ENOSPC, f"{problem}. Make room, or set PLBENCH_CACHE to a larger disk", str(folder))
        if files:
            say(f"Caching {format_bytes(needed)} of features in {folder}")
        build = functools.cache(lambda: backbone.build(seed=0))  # once for all views, and only if an image is new
        for view, maps in wanted:
            if files := view.missing(maps):
                _extract(view, files, build, device, loaders)


def _extract(
    view: CachedView, files: list[FeatureFile], build: Callable[[], CutBackbone], device: torch.device, loaders: int
) -> None:
    for file in files:
        if file.path.exists():
            problem = "are damaged" if file.checksum_file.exists() else "have no checksum"
            warn(f"The cached features in {file.path} {problem}, and are being rebuilt.")
            file.path.unlink()
    start, total = min(file.rows_drafted() for file in files), len(view.images.images)
    batch, batches_a_write = _batching(view, files, device)
    writes = _in_pieces(np.arange(start, total), batch * batches_a_write)
    known = _known_features(view, files)
    wanted = [_in_pieces(np.array([row for row in rows.tolist() if row not in known]), batch) for rows in writes]
    computed = _computed_maps(view, [rows for batches in wanted for rows in batches], build, device, loaders)
    with ExitStack() as stack:
        drafts = [stack.enter_context(file.draft.open("ab")) for file in files]
        for file, draft in zip(files, drafts, strict=True):
            draft.truncate(file.size // total * start)
        for rows, batches in zip(writes, wanted, strict=True):
            if batches:
                on_device = [[_as_kept(maps, file) for file in files] for maps in islice(computed, len(batches))]
                by_file = [torch.cat(pieces).cpu().numpy() for pieces in zip(*on_device, strict=True)]
                known |= zip(np.concatenate(batches).tolist(), zip(*by_file, strict=True), strict=True)
            by_row = [known.pop(row) for row in rows.tolist()]
            for file, draft, values in zip(files, drafts, zip(*by_row, strict=True), strict=True):
                try:
                    draft.write(np.stack(values).tobytes())
                    draft.flush()
                    os.fsync(draft.fileno())  # so that the draft's length can be trusted after a power cut
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(file.draft)) from error
    next(computed, None)  # which ends its progress bar
    for file in files:
        with atomic_write(file.checksum_file) as checksum:
            checksum.write(_checksum(file.draft, _stamp(file.draft)))
        file.draft.replace(file.path)
    if view.images.digests is not None:  # the index by which other sets find these photos
        with atomic_write(cache_folder("features") / f"{view.name}.{view.family}") as index:
            index.write(view.images.digests.tobytes())


def _batching(view: CachedView, files: Sequence[FeatureFile], device: torch.device) -> tuple[int, int]:
    """The images in a batch, and the batches that are written together."""
    batch = inference_batch(device, _BATCH, view.backbone.image_size)
    fitting = _BYTES_FROM_A_GPU // (batch * sum(file.size // file.shape[0] for file in files))
    return batch, min(max(fitting, 1), _MOST_BATCHES_FROM_A_GPU) if device.type == "cuda" else 1


def _in_pieces(rows: Rows, length: int) -> list[Rows]:
    return [rows[first : first + length] for first in range(0, len(rows), length)]


def _as_kept(maps: Tensor, file: FeatureFile) -> Tensor:
    return maps.mean(dim=(1, 2)) if len(file.shape) == 2 else maps.clamp(-65504, 65504).half()


def _known_features(view: CachedView, files: Sequence[FeatureFile]) -> dict[int, tuple[np.ndarray, ...]]:
    """By row, what each of `files` is to hold for the photos that the cache has as part of another set."""
    digests, known = view.images.digests, dict[int, tuple[np.ndarray, ...]]()
    if digests is None or view.view:  # a strong view is drawn by the image's row
        return known
    for index in sorted(cache_folder("features").glob(f"*.{view.family}")):
        listed = np.fromfile(index, digests.dtype).tolist()
        places = {content: place for place, content in enumerate(listed)}
        found = {row: places[content] for row, content in enumerate(digests.tolist()) if content in places}
        sources = [view.file_of(index.stem, len(listed), maps=len(file.shape) > 2) for file in files]
        if found.keys() - known.keys() and all(source.is_whole() for source in sources):
            arrays = [source.read() for source in sources]
            known |= {row: tuple(array[place] for array in arrays) for row, place in found.items()}
    return known


def _computed_maps(
    view: CachedView, batches: Sequence[Rows], build: Callable[[], CutBackbone], device: torch.device, loaders: int
) -> Iterator[Tensor]:
    """[B, H, W, D] for each batch."""
    if not (total := sum(map(len, batches))):
        return
    backbone = build()
    assert backbone.frozen is not None
    network = backbone.frozen.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    normalise = Normaliser(view.backbone.mean, view.backbone.std, device)
    title = f"Features of {count(total, 'image')}" + (f", strong view {view.view}" if view.view else "")
    with progress_bar(title, total) as bar:
        pixels = PixelBatches(view.images, batches, view.backbone.image_size, crop=view.crop).on(device, loaders)
        for rows, (images,) in zip(batches, pixels, strict=True):
            if view.view:
                seeds = [seed_for("cached view", view.view, row) for row in rows.tolist()]
                inputs = strong_view(images, seeds, grid_mask_probability(epoch=10), normalise)
            else:
                inputs = normalise(images)
            with torch.no_grad(), autocast(device, view.precision):
                maps = backbone.layout.to_map(network(inputs)).float().permute(0, 2, 3, 1)
            bar.update(len(rows))
            yield maps
