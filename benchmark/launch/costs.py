"""Rough costs of cells, for dry runs and for dealing cohorts to devices."""

import functools
import math
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..planning.cells import Cell, with_first_stages
from ..training.cache import FeatureFile
from ..training.hardware import choose_precision, inference_batch, using_threads
from ..training.recompute import activation_bytes
from ..training.streams import Resources, cached_views, teacher_views
from .sizes import head_size, state_size

# Costs are in floating-point operations. The Python around a step, an entry of a loss and a decoded image are
# priced at the operations that one core gets through in the same time.
_STEP, _LOSS_ENTRY, _METRIC_ENTRY = 1.5e7, 1e3, 2e3
_DECODING, _IMAGE, _LAUNCH, _LOSS_LAYERS = 1e8, 2e6, 1e6, 20
_PROCESS_BYTES = 10**9
"""torch's own, or CUDA's context."""
_SMALL_IMAGE_SLOWDOWN = 2.5
_NUMBERS_A_PIXEL = 64
"""Those that exist at one time in a backbone that keeps no activations, as in ResNet-50's first stage."""
_SOLVING_EPOCHS = 25
"""Solving a head takes about the arithmetic of so many."""


def _solved_shape(cell: Cell) -> tuple[int, int]:
    """The images and the features that its head is solved on, or zeros."""
    is_solved = not cell.method.trains and cell.method.head and hasattr(cell.method.head.target, "solve")
    return (len(cell.mask.training_rows), cell.backbone.map_shape[0]) if is_solved else (0, 0)


def _images_seen(cell: Cell) -> tuple[int, int]:
    """In training, and in scoring."""
    recipe, dataset = cell.recipe, cell.data.dataset
    scored = (len(dataset.test) if cell.sees_test else 0) + len(cell.mask.validation_rows)
    if not cell.method.trains:
        return 0, scored
    return recipe.epochs * len(cell.mask.training_rows), math.ceil(recipe.epochs / recipe.evaluate_every) * scored


class Work(NamedTuple):
    """On a CPU these add up. A GPU speeds up only the first, and the three overlap."""

    arithmetic: float = 0.0
    python: float = 0.0
    decoding: float = 0.0
    launches: float = 0.0
    """Passes through a layer, each of which keeps a core busy while a GPU waits."""

    @property
    def total(self) -> float:
        return self.arithmetic + self.python + self.decoding

    @staticmethod
    def sum(parts: Iterable["Work"]) -> "Work":
        return Work(*map(sum, zip(*parts, strict=True)))


def cell_work(cell: Cell) -> Work:
    """The work that a cell shares with no other."""
    trained, scored = _images_seen(cell)
    classes, views, steps = len(cell.data.dataset.classes), cell.need.view_count, trained / cell.recipe.batch_size
    head = head_size(cell).work + classes * _LOSS_ENTRY
    stages = cell.backbone.trained_flops * (_SMALL_IMAGE_SLOWDOWN if cell.recipe.is_light else 1)
    training = trained * views * (3 * stages + 2 * head)
    training += _solved_shape(cell)[0] * (stages + 2 * _SOLVING_EPOCHS * head)
    if cell.need.unmixed and not cell.recipe.cache_features:
        training += trained * views * cell.backbone.frozen_flops
    layers = cell.backbone.layers if stages else 0
    return Work(
        arithmetic=training + 2 * scored * (stages + head),
        python=_STEP * steps + 2 * scored * classes * _METRIC_ENTRY,
        launches=steps * (3 * layers + _LOSS_LAYERS) + 2 * layers * scored / cell.recipe.batch_size,
    )


def _decoding(cell: Cell) -> float:
    """Of one image. One in memory is only stacked and flipped."""
    in_memory = isinstance(cell.data.train_images.images, np.ndarray)
    return _IMAGE if in_memory else _DECODING * (1 + (cell.recipe.image_size / 448) ** 2)


def shared_work(cells: Sequence[Cell]) -> Work:
    """The decomposition of the features for a cohort's solved heads, and on images, decoding and the frozen stages."""
    rows, depth = max(map(_solved_shape, cells))
    decomposition = 4 * rows * depth * min(rows, depth) + 10 * min(rows, depth) ** 3
    if cells[0].recipe.cache_features:
        return Work(decomposition)
    trained, scored = map(max, zip(*map(_images_seen, cells), strict=True))
    views = max(cell.need.view_count for cell in cells)
    frozen = (trained * views + rows + scored) * cells[0].backbone.frozen_flops
    return Work(arithmetic=frozen + decomposition, decoding=(trained + rows + scored) * _decoding(cells[0]))


def unshared_work(cells: Iterable[Cell]) -> float:
    """With that of their first stages."""
    return sum(cell_work(cell).total for cell in with_first_stages(cells).values())


def cohort_work(cells: Sequence[Cell]) -> Work:
    passes = [shared_work(cells)] * max(len(cell.stages) for cell in cells)
    return Work.sum([*passes, *map(cell_work, with_first_stages(cells).values())])


def seconds_for(work: Work, device: torch.device, precision: torch.dtype, resources: Resources) -> float:
    core = work_per_second(torch.device("cpu"), torch.float32, 1)
    arithmetic = work.arithmetic / work_per_second(device, precision, resources.threads)
    if device.type == "cpu":
        return arithmetic + (work.python + work.decoding) / core
    python = (work.python + work.launches * _LAUNCH) / core
    if not resources.workers:
        return max(arithmetic, python + work.decoding / core)
    return max(arithmetic, python, work.decoding / core / resources.workers)


def weights_bytes(cell: Cell) -> int:
    """Weights, their EMA and two moments, and the method's state: a checkpoint, roughly."""
    head, state = head_size(cell), state_size(cell)
    network = 16 * (cell.backbone.trained_parameters + head.parameters) + 2 * head.fixed_bytes
    return (1 + state.networks) * network + state.bytes


def scores_bytes(cell: Cell) -> int:
    """Its record, and its logits and linear head: raw and EMA, at the epochs that the rules pick, often the same."""
    dataset, kinds = cell.data.dataset, 1 if cell.recipe.ema_decay is None else 2
    validation = round(cell.recipe.validation * dataset.train.labels.size)
    if cell.sees_test:
        is_linear = not (cell.backbone.trained_parameters or cell.method.head)
        head = head_size(cell).parameters if is_linear else 0
        entries = (1 if cell.tuning else 3 if validation else 1.75) * (dataset.test.labels.size + validation + head)
    else:
        entries = validation if cell.keeps_scores else 0
    return round(4 * kinds * entries) + 16_000


def memory_bytes(cell: Cell) -> int:
    """What a cell holds between steps. Activations are not counted: only one cell's exist at a time."""
    return weights_bytes(cell) * 5 // 4 + 2 * scores_bytes(cell) + 4 * cell.data.dataset.train.labels.size


def peak_bytes(cells: Sequence[Cell], device: torch.device, ranks: int, recomputed: bool) -> int:
    """On one device, while a cohort trains."""
    recipe, precision = cells[0].recipe, choose_precision(cells[0].recipe.precision, device)
    share = math.ceil(recipe.batch_size / ranks)
    held = sum(weights_bytes(cell) * 5 // 4 if device.type == "cuda" else memory_bytes(cell) for cell in cells)

    def of_step(cell: Cell) -> int:
        images = share * cell.need.view_count
        of_head = head_size(cell, images).activations * precision.itemsize
        return (1 + state_size(cell).networks) * (
            of_head + activation_bytes(cell.backbone, images, precision, recomputed)
        )

    rows, depth = max(map(_solved_shape, cells))
    solving = 4 * rows * (5 * depth + 12 * len(cells[0].data.dataset.classes)) + 32 * min(rows, depth) ** 2
    passing = max(solving, *map(of_step, cells))
    if not recipe.cache_features:
        trained = share * max(cell.need.view_count for cell in cells)
        pixels = max(trained, inference_batch(device, recipe.batch_size, recipe.image_size)) * recipe.image_size**2
        held += 3 * 4 * 3 * pixels  # three batches of float32 colours
        passing = max(passing, _NUMBERS_A_PIXEL * pixels * precision.itemsize)
    return _PROCESS_BYTES + held + passing


def missing_features(cells: Sequence[Cell], device: torch.device) -> tuple[list[FeatureFile], Work]:
    """The cache files that these cells would write, and the work of filling them."""
    files, passes = {}, {}
    wanted = [
        (cell, view, False)
        for cell in {cell.prepared: cell for cell in cells}.values()
        if (teacher := cell.prepared.teacher)
        for view in teacher_views(cell.stream_spec(), teacher)
    ]
    for cell in {(cell.cohort, cell.need): cell for cell in cells if cell.recipe.cache_features}.values():
        precision = choose_precision(cell.recipe.precision, device)
        wanted += [(cell, *view) for view in cached_views(cell.stream_spec(), [cell.need], precision).values()]
    for cell, view, maps in wanted:
        for file in view.files(maps):
            if not file.is_there():
                files[file.path], images = file, file.shape[0]
                passes[view.file(False).path] = Work(images * view.backbone.frozen_flops, 0, images * _decoding(cell))
    return list(files.values()), Work.sum(passes.values())


@functools.cache
def work_per_second(device: torch.device, precision: torch.dtype, threads: int) -> float:
    """Measured on a convolution, and marked down because a network is not all convolutions."""
    batch = 256 if device.type == "cuda" else 4
    images = torch.ones(batch, 128, 28, 28, device=device, dtype=precision).to(memory_format=torch.channels_last)
    kernels = torch.ones(128, 128, 3, 3, device=device, dtype=precision)
    fastest = math.inf
    with using_threads(threads):
        for _ in range(4):
            began = time.perf_counter()
            torch.conv2d(images, kernels, padding=1)[0, 0, 0, 0].item()
            fastest = min(fastest, time.perf_counter() - began)
    return (0.3 if device.type == "cuda" else 0.7) * 2 * images.numel() * 128 * 9 / fastest
