"""A few steps of one recipe: its throughput and peak memory against the estimates, and against a bare loop."""

import dataclasses
import itertools
import math
import resource
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plbench.launch.costs import cohort_work, peak_bytes, seconds_for
from plbench.launch.devices import read_devices
from plbench.launch.jobs import Job, within_memory
from plbench.planning.cells import Cell
from plbench.training.cache import CachedView, fill_cache
from plbench.training.cohort import Cohort
from plbench.training.hardware import autocast, borrowed, choose_precision, usable_cores
from plbench.training.recompute import recompute_activations
from scripts.speed.common import cohort_of, seconds

from .parts import tell

_WARM_UP_STEPS = 3


def measure_recipe(cell: Cell, recompute: bool, window: float) -> None:
    """Each timing ends after about `window` seconds, and that from files after four times as long."""
    devices, recipe = read_devices(None, 1), cell.recipe
    device, resources = devices.first, devices.resources(recipe, devices.first)
    recompute = recompute or within_memory(Job([cell], Path()), devices).recompute
    tell(method=cell.method.name, backbone=cell.backbone.name, batch=recipe.batch_size, recomputed=recompute)
    with cohort_of([cell], resources.threads, recompute) as cohort:
        precision, step_seconds = cohort.stream.precision, _measure_cohort(cohort, window)
        tell(peak_GB=round(_peak_bytes(device) / 1e9, 1))
    del cohort
    tell(estimated_GB=round(peak_bytes([cell], device, 1, recompute) / 1e9, 1))
    with borrowed(device, resources.threads):
        work = cohort_work([dataclasses.replace(cell, sees_test=False)])
        estimate = seconds_for(work, device, precision, resources) * (4 / 3 if recompute else 1)
        tell(estimated_images_a_second=round(recipe.epochs * len(cell.mask.training_rows) / estimate))
        bare_seconds = _seconds_a_step(_bare_step(cell, device, precision, recompute), window)
    tell(bare_step_ms=round(1000 * bare_seconds, 2), step_over_bare=round(step_seconds / bare_seconds, 2))


def _measure_cohort(cohort: Cohort, window: float) -> float:
    """The seconds of a step on a batch that is on the device, with its frozen stages."""
    (learner,), stream, recipe = cohort.learners, cohort.stream, cohort.stream.spec.recipe
    cohort._saving_seconds = math.inf  # so that no checkpoint falls into a timing
    batch = next(cohort.batches())
    pixels = _noise(learner.need.view_count * recipe.batch_size, recipe.image_size, stream.device)

    def from_the_start() -> None:
        learner.steps_done = 0
        cohort.begin_epoch(cohort.epoch)

    def step() -> None:
        if learner.steps_done == stream.steps_per_epoch - 1:
            from_the_start()
        stream.run_frozen(pixels)
        cohort.train_step(batch)

    def score() -> Iterable[Any]:
        learner.network.eval()
        for scored in stream.scoring_batches("test", [learner.need.in_scoring]):
            for weights in learner.networks():
                learner.predict(weights, scored)["logits"].cpu()
            yield scored

    step_seconds = _seconds_a_step(step, window)
    tell(step_ms=round(1000 * step_seconds, 2), images_a_second=round(recipe.batch_size / step_seconds))
    next(iter(score()))
    learner.network.train()
    if stream.device.type == "cuda":  # cuDNN has tried its algorithms by now, in whatever memory was free
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    from_the_start()
    tell(from_files=_images_a_second(cohort.batches(), cohort.train_step, 4 * window))
    tell(scored=_images_a_second(score(), lambda _: None, 2 * window))
    if learner.failure:
        raise RuntimeError(learner.failure.log or learner.failure.reason)
    return step_seconds


def _seconds_a_step(step: Callable[[], object], window: float) -> float:
    for _ in range(_WARM_UP_STEPS):
        step()
    repeats = max(1, min(round(window / seconds(step)), 200))
    return seconds(lambda: [step() for _ in range(repeats)]) / repeats


def _images_a_second(batches: Iterable[Any], use: Callable[[Any], Any], window: float) -> int:
    """From before the loaders start, since they run ahead."""
    sizes, end = [], time.monotonic() + window

    def run() -> None:
        for batch in batches:
            use(batch)
            sizes.append(len(batch.positions))
            if time.monotonic() > end:
                break

    elapsed = seconds(run)
    return round(sum(sizes) / elapsed)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    free, total = torch.cuda.mem_get_info(device)
    beside_torch = total - free - torch.cuda.memory_reserved(device)
    return torch.cuda.max_memory_reserved(device) + beside_torch


def _noise(images: int, size: int, device: torch.device) -> torch.Tensor:
    return torch.randn(images, size, size, 3, device=device).permute(0, 3, 1, 2)


def _bare_step(cell: Cell, device: torch.device, precision: torch.dtype, recompute: bool) -> Callable[[], None]:
    """The backbone and a linear classifier under BCE, on as many views, with the same precision and optimiser."""
    recipe, parts = cell.recipe, cell.backbone.build(cell.seed)
    images, depth = cell.need.view_count * recipe.batch_size, cell.backbone.map_shape[0]
    frozen, trained = parts.frozen or nn.Identity(), (parts.trained or nn.Identity()).train()
    inputs = _noise(images, recipe.image_size, device)
    if recipe.cache_features:
        frozen, inputs = nn.Identity(), torch.randn(images, depth, 1, 1, device=device)
    if recompute:
        recompute_activations(trained)
    classifier = nn.Linear(depth, len(cell.data.dataset.classes))
    nn.ModuleList([frozen, trained, classifier]).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    kind = torch.optim.SGD if recipe.optimizer == "sgd" else torch.optim.Adam
    optimizer = kind(itertools.chain(trained.parameters(), classifier.parameters()), lr=1e-5, fused=True)
    targets = torch.zeros(images, classifier.out_features, device=device)

    def step() -> None:
        with autocast(device, precision):
            logits = classifier(parts.layout.to_map(trained(frozen(inputs))).mean(dim=(2, 3)))
        nn.functional.binary_cross_entropy_with_logits(logits.float(), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure_cache(cell: Cell) -> None:
    devices = read_devices(None, 1)
    device, loaders = devices.first, devices.resources(cell.recipe, devices.first).workers
    precision = choose_precision(cell.recipe.precision, device)
    warm_up, timed = (
        CachedView(images, cell.backbone, precision) for images in (cell.data.test_images, cell.data.train_images)
    )
    with borrowed(device, usable_cores()):
        fill_cache([(warm_up, True)], device, loaders)
        elapsed = seconds(lambda: fill_cache([(timed, True)], device, loaders))
    speed = len(timed.images.images) / elapsed
    print(f"Caching maps of {cell.backbone.name} with {loaders} loaders: {speed:,.0f} images a second")
