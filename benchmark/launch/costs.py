"""Rough costs of cells, for dry runs and for dealing cohorts to devices."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..method.objective import build_head
from ..planning.cells import Cell, with_first_stages
from ..training.cache import FeatureFile
from ..training.hardware import choose_precision, using_threads
from ..training.streams import cached_views, teacher_view

# Costs are in floating-point operations. The Python around a step, an entry of a loss or of a class map, and a decoded
# image are priced at the operations that one core gets through in the same time.
_STEP, _LOSS_ENTRY, _MAP_ENTRY, _DECODING = 1.5e7, 1e3, 1e3, 1e8
_SMALL_IMAGE_SLOWDOWN = 2.5


def _images_seen(cell: Cell) -> tuple[int, int]:
    """In training, and in scoring."""
    recipe, dataset = cell.recipe, cell.data.dataset
    scored = len(dataset.test) + len(cell.mask.validation_rows)
    if not cell.method.trains:
        return 0, scored
    return recipe.epochs * len(cell.mask.training_rows), math.ceil(recipe.epochs / recipe.evaluate_every) * scored


class _HeadSize(NamedTuple):
    work: float
    """For one image."""
    parameters: int


_head_sizes: dict[str, _HeadSize] = {}


def _head_size(cell: Cell) -> _HeadSize:
    """Of the method's own head, or else of the classifier."""
    depth, height, width = cell.backbone.map_shape
    classes, head = len(cell.data.dataset.classes), cell.method.head
    if head is None:
        positions = height * width if cell.need.maps else 1
        return _HeadSize(classes * (2 * depth * positions + _MAP_ENTRY * (positions - 1)), depth * classes)
    key = repr((head.target, head.arguments(cell.options), cell.backbone.map_shape, classes))
    if key not in _head_sizes:
        try:
            _head_sizes[key] = _measure_head(cell)
        except Exception:  # its cell will meet the error, if it is one; a guess does here
            _head_sizes[key] = _HeadSize(2 * depth * classes * height * width, depth * classes)
    return _head_sizes[key]


def _measure_head(cell: Cell) -> _HeadSize:
    """Counted on tensors that hold no values."""
    from torch.utils.flop_counter import FlopCounterMode

    shape, batch = cell.backbone.map_shape, cell.recipe.batch_size
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        head: Any = build_head(cell.method, cell.options, cell.setup())
        features = torch.empty(batch, *(shape if cell.need.maps else shape[:1]), device="meta")
        with FlopCounterMode(display=False) as counter:
            head.to("meta")(features)
    return _HeadSize(counter.get_total_flops() / batch, sum(value.numel() for value in head.parameters()))


def own_work(cell: Cell) -> float:
    """The work that a cell shares with no other."""
    trained, scored = _images_seen(cell)
    head = _head_size(cell).work + len(cell.data.dataset.classes) * _LOSS_ENTRY
    stages = cell.backbone.trained_flops * (_SMALL_IMAGE_SLOWDOWN if cell.recipe.is_light else 1)
    training = trained * (1 + cell.need.strong_view) * (3 * stages + 2 * head)
    if cell.need.unmixed and not cell.recipe.cache_features:
        training += trained * (1 + cell.need.strong_view) * cell.backbone.frozen_flops
    return training + 2 * scored * (stages + head) + _STEP * trained / cell.recipe.batch_size


def shared_work(cells: Sequence[Cell]) -> float:
    """Decoding and the frozen stages, for a cohort that trains on images."""
    if cells[0].recipe.cache_features:
        return 0
    trained, scored = map(max, zip(*map(_images_seen, cells), strict=True))
    views = 1 + any(cell.need.strong_view for cell in cells)
    decoding = _DECODING * (cells[0].recipe.image_size / 224) ** 2
    return (trained * views + scored) * (cells[0].backbone.frozen_flops + decoding)


def cohort_work(cells: Sequence[Cell]) -> float:
    stages = with_first_stages(cells)
    return shared_work(cells) * max(len(cell.stages) for cell in cells) + sum(map(own_work, stages.values()))


def weights_bytes(cell: Cell) -> int:
    """Weights, their average and two moments: a checkpoint, roughly."""
    return 16 * (cell.backbone.trained_parameters + _head_size(cell).parameters)


def scores_bytes(cell: Cell) -> int:
    """Raw and averaged logits at the epochs that the rules pick, which are often the same, and the labels."""
    dataset = cell.data.dataset
    entries = dataset.test.labels.size + round(cell.recipe.validation * dataset.train.labels.size)
    return (25 if cell.recipe.validation else 15) * entries + 12_000


def memory_bytes(cell: Cell) -> int:
    """What a cell holds between steps. Activations are not counted: only one cell's exist at a time."""
    return weights_bytes(cell) * 5 // 4 + 2 * scores_bytes(cell) + 4 * cell.mask.labels.size


def missing_features(cells: Sequence[Cell], device: torch.device) -> tuple[list[FeatureFile], float]:
    """The cache files that these cells would write, and the work of filling them."""
    files, passes = {}, {}
    wanted = [
        (teacher_view(cell.stream_spec(), teacher), False)
        for cell in {cell.prepared: cell for cell in cells}.values()
        if (teacher := cell.prepared.teacher)
    ]
    for cell in {(cell.cohort, cell.need): cell for cell in cells if cell.recipe.cache_features}.values():
        precision = choose_precision(cell.recipe.precision, device)
        wanted += cached_views(cell.stream_spec(), [cell.need], precision).values()
    for view, maps in wanted:
        for file in view.missing(maps):
            files[file.path] = file
            passes[view.file(False).path] = len(view.images) * (view.backbone.frozen_flops + _DECODING)
    return list(files.values()), sum(passes.values())


@functools.cache
def work_per_second(device: torch.device, precision: torch.dtype, threads: int) -> float:
    """Measured on a convolution, and marked down because a network is not all convolutions."""
    batch = 64 if device.type == "cuda" else 4
    images = torch.ones(batch, 128, 28, 28, device=device, dtype=precision).to(memory_format=torch.channels_last)
    kernels = torch.ones(128, 128, 3, 3, device=device, dtype=precision)
    fastest = math.inf
    with using_threads(threads):
        for _ in range(4):
            began = time.perf_counter()
            torch.conv2d(images, kernels, padding=1)[0, 0, 0, 0].item()
            fastest = min(fastest, time.perf_counter() - began)
    return (0.3 if device.type == "cuda" else 0.7) * 2 * images.numel() * 128 * 9 / fastest
