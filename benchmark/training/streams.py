"""The batches that a cohort shares, from images or from the feature cache. They hold no labels."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.console import count, warn
from ..base.hashing import generator_for, seed_for
from ..base.labels import Rows
from ..data.images import CheckedImages
from ..method.interface import Method
from ..models.backbone import GIVEN_FEATURES, Backbone
from ..models.scaling import Scaling, fit_scaling
from ..models.stages import CutBackbone, Layout
from ..recipes import Recipe
from .cache import CachedView, fill_cache
from .hardware import autocast, choose_precision, inference_batch, to_device, usable_cores, using_threads
from .pixels import PixelBatches
from .ranks import Ranks
from .views import Normaliser, grid_mask_probability, strong_view

_NOTICED_WAIT_SECONDS = 5
_SUMMARISED_AT_ONCE = 32
_FEATURES_AT_ONCE, _VECTORS_AT_ONCE_ON_A_GPU = 256, 2048


@dataclass(frozen=True)
class Summary:
    """A head's `summarise`, which turns maps into a vector. Those with one `key` give the same."""

    key: tuple[type, int]
    of: Callable[[Tensor], Tensor] = field(compare=False)


class Need(NamedTuple):
    """What a cell's network is fed."""

    maps: bool
    strong_view: bool
    raw: bool = False
    """Cached features as the backbone gave them, not centred and scaled."""
    unmixed: bool = False
    """What comes before the frozen stages, for the cell to mix and then pass through them."""
    views: tuple[tuple[str, Callable[..., Any]], ...] = ()
    """The names and augmentations of its own."""
    geometry: bool = False
    """Whether it is told where its views lie."""
    summary: Summary | None = None
    """With cached features, it is computed once for each image, and given in place of the maps."""
    scored_only: bool = False
    """Whether it takes nothing from the training images, not even their mean."""

    @staticmethod
    def of(method: Method) -> "Need":
        return Need(
            method.needs_maps,
            method.needs_strong_view,
            method.raw_features,
            method.mixing is not None,
            tuple(method.views.items()),
            "views" in method.reserved,
        )

    @property
    def view_count(self) -> int:
        """They come in this order: the weak view, the strong one, and its own."""
        return 1 + self.strong_view + len(self.views)

    @property
    def in_scoring(self) -> "Need":
        return Need(self.maps, False, self.raw, summary=self.summary)


Needs = Collection[Need]
Inputs = dict[Any, Tensor]
"""A rank's share of a batch. By `Need`, with the views one after another along the first dimension.

Under (need, "geometry") are the boxes and flips [views, B, 5] of the weak view and of the method's own.
"""


@dataclass(frozen=True, eq=False)
class Part:
    """Some rows of a set of images."""

    images: CheckedImages
    rows: Rows
    entries: tuple[np.ndarray, np.ndarray] | None = None
    """A CSR matrix's indptr and indices. With them only those scores are kept, since all would not fit in memory."""

    def kept(self, positions: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The scores to keep of a batch of consecutive positions."""
        if self.entries is None:
            return logits
        edges = self.entries[0][positions[0] : positions[-1] + 2]
        return logits[np.repeat(np.arange(len(logits)), np.diff(edges)), self.entries[1][edges[0] : edges[-1]]]


@dataclass(frozen=True, eq=False)
class StreamSpec:
    parts: Mapping[str, Part]
    """The training images under "train"; the others are only scored."""
    recipe: Recipe
    backbone: Backbone
    seed: int
    augmentation: Callable[..., Any]


@dataclass(frozen=True)
class Batch:
    positions: np.ndarray
    """The whole batch's places among the part's rows."""
    inputs: Inputs


def batch_edges(images: int, batch_size: int) -> list[int]:
    """Where an epoch is cut. A last batch of one image joins the one before, since BatchNorm cannot train on it."""
    return list(range(batch_size, images - (batch_size > 1), batch_size))


class Resources(NamedTuple):
    """What one device's process may use of its machine."""

    threads: int
    """For the network."""
    workers: int = 0
    """Processes that decode images ahead of it."""
    neighbours: int = 1
    """How many such processes the machine has."""


class Stream(ABC):
    backbone: CutBackbone

    def __init__(self, spec: StreamSpec, ranks: Ranks, resources: Resources) -> None:
        self.spec, self.ranks, self.device = spec, ranks, ranks.device
        self.precision = choose_precision(spec.recipe.precision, self.device)
        self.resources = resources
        self._edges = batch_edges(len(spec.parts["train"].rows), spec.recipe.batch_size)
        self.steps_per_epoch = len(self._edges) + 1

    def order(self, epoch: int) -> np.ndarray:
        return generator_for(self.spec.seed, "order", epoch).permutation(len(self.spec.parts["train"].rows))

    def training_batches(self, epoch: int, needs: Needs, first: int = 0) -> Iterator[Batch]:
        batches = np.split(self.order(epoch), self._edges)[first:]
        shares = [self.spec.parts["train"].rows[self.ranks.share_of(positions)] for positions in batches]
        return map(Batch, batches, self._inputs("train", shares, needs, epoch))

    def scoring_batches(self, part: str, needs: Needs, only: Rows | None = None) -> Iterator[Batch]:
        """Plain images in order. Ranks take batches in turn, so none is padded, unless each wants `only` some."""
        rows, recipe = self.spec.parts[part].rows, self.spec.recipe
        if not recipe.cache_features:
            size = inference_batch(self.device, recipe.batch_size, recipe.image_size)
        elif self.device.type == "cuda" and not any(need.maps and not need.summary for need in needs):
            size = _VECTORS_AT_ONCE_ON_A_GPU
        else:
            size = _FEATURES_AT_ONCE
        wanted = np.arange(len(rows)) if only is None else only
        batches = [wanted[start : start + size] for start in range(0, len(wanted), size)]
        batches = batches[self.ranks.rank :: self.ranks.size] if only is None else batches
        return map(Batch, batches, self._inputs(part, [rows[positions] for positions in batches], needs, None))

    def teacher_features(self, teacher: Backbone, crop: int = 0) -> Tensor:
        """Another backbone's mean features [N, D] of the training images, for one of its crops, from the cache."""
        views = teacher_views(self.spec, teacher)
        fill_cache([(view, False) for view in views], self.device, self.resources.workers)
        return torch.from_numpy(views[crop].file(False).read().take(self.spec.parts["train"].rows, axis=0))

    def run_frozen(self, inputs: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self.device, self.precision):
            return self.backbone.frozen(inputs) if self.backbone.frozen else inputs

    @abstractmethod
    def _inputs(self, part: str, batches: Sequence[Rows], needs: Needs, epoch: int | None) -> Iterator[Inputs]:
        """With no `epoch`, nothing is augmented."""


class ImageStream(Stream):
    """Decodes, augments and runs the frozen stages once for the whole cohort."""

    def __init__(self, spec: StreamSpec, ranks: Ranks, resources: Resources) -> None:
        super().__init__(spec, ranks, resources)
        self.backbone = spec.backbone.build(spec.seed)
        if self.backbone.frozen:
            self.backbone.frozen.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._normalise = Normaliser(spec.backbone.mean, spec.backbone.std, self.device)
        self._has_noticed = False

    def _inputs(self, part: str, batches: Sequence[Rows], needs: Needs, epoch: int | None) -> Iterator[Inputs]:
        recipe, seed = self.spec.recipe, self.spec.seed
        pixels = PixelBatches(self.spec.parts[part].images, batches, recipe.image_size)
        if epoch is not None:
            pixels.augmentation, pixels.seed = self.spec.augmentation, seed_for(seed, "weak view", epoch)
            pixels.keep_plain = any(need.strong_view for need in needs)
            pixels.further = sorted({view for need in needs for view in need.views}, key=lambda view: view[0])
            pixels.with_geometry = any(need.geometry for need in needs)
        loaded, began = pixels.on(self.device, self.resources.workers, self.resources.neighbours), time.monotonic()
        for rows, views in zip(batches, loaded, strict=True):
            self._notice_waiting(pixels.waited, time.monotonic() - began)
            images = [self._normalise(views[0])]
            if pixels.keep_plain and epoch is not None:
                seeds = [seed_for(seed, "strong view", epoch, row) for row in rows.tolist()]
                images.append(strong_view(views[1], seeds, grid_mask_probability(epoch), self._normalise))
            images += map(self._normalise, views[len(images) : len(images) + len(pixels.further)])
            yield self._dealt(needs, images, pixels.further, views[-1])

    def _dealt(self, needs: Needs, images: Sequence[Tensor], further: Sequence[Any], geometry: Tensor) -> Inputs:
        """Each view passes through the frozen stages once, if any need takes it past them."""
        features = functools.cache(lambda place: self.run_frozen(images[place]))
        inputs: Inputs = {}
        for need in needs:
            further_places = [further.index(view) for view in need.views]
            places = [*range(1 + need.strong_view), *(len(images) - len(further) + place for place in further_places)]
            views = [images[place] if need.unmixed else features(place) for place in places]
            inputs[need] = torch.cat(views) if len(views) > 1 else views[0]
            if need.geometry:
                inputs[need, "geometry"] = torch.stack([geometry[0], *(geometry[1 + at] for at in further_places)])
        return inputs

    def _notice_waiting(self, waited: float, elapsed: float) -> None:
        """With no loader on a CPU, decoding is the work itself."""
        is_idle = self.device.type != "cpu" or self.resources.workers
        if is_idle and waited > max(_NOTICED_WAIT_SECONDS, elapsed / 3) and not self._has_noticed:
            self._has_noticed = True
            warn(
                f"{self.device} spends {waited / elapsed:.0%} of its time waiting for images from "
                f"{count(self.resources.workers, 'loader')}. Raise --workers if cores are free, or use a faster disk."
            )


def teacher_views(spec: StreamSpec, teacher: Backbone) -> list[CachedView]:
    """In float32 on any hardware, since rounding would move labels that are drawn by a threshold."""
    return [CachedView(spec.parts["train"].images, teacher, torch.float32, crop=crop) for crop in teacher.crops]


def cached_views(
    spec: StreamSpec, needs: Needs, precision: torch.dtype
) -> dict[tuple[str, int], tuple[CachedView, bool]]:
    """For each (part, view) that `needs` call for: its place in the cache, and whether its maps are needed."""
    if spec.backbone.name == GIVEN_FEATURES:
        return {}
    wanted = {(part, 0): any(need.maps for need in needs) for part in spec.parts}
    if all(need.scored_only for need in needs):
        del wanted["train", 0]
    if strong := [need for need in needs if need.strong_view]:
        views = range(1, spec.recipe.cached_strong_views + 1)
        wanted |= {("train", view): any(need.maps for need in strong) for view in views}
    return {
        (part, view): (CachedView(spec.parts[part].images, spec.backbone, precision, view), maps)
        for (part, view), maps in wanted.items()
    }


class FeatureStream(Stream):
    """Slices batches from the memory-mapped cache, or from a dataset's own feature vectors.

    They are centred and scaled by the training images' pooled features, unless the recipe says not to.
    """

    backbone = CutBackbone(None, None, (), Layout())

    def __init__(self, spec: StreamSpec, ranks: Ranks, resources: Resources, needs: Needs) -> None:
        super().__init__(spec, ranks, resources)
        wanted = cached_views(spec, needs, self.precision)
        distinct = {view.file(maps): (view, maps) for view, maps in wanted.values()}
        with using_threads(usable_cores()):  # the other processes wait while one fills the cache
            fill_cache(list(distinct.values()), self.device, resources.workers * resources.neighbours)
        self._arrays = {
            (*key, kind): view.file(kind).read() for key, (view, maps) in wanted.items() for kind in {False, maps}
        }
        if spec.backbone.name == GIVEN_FEATURES:
            self._arrays = {(name, 0, False): np.asarray(part.images.images) for name, part in spec.parts.items()}
        if ("train", 0, False) in self._arrays:
            pooled, rows = self._arrays["train", 0, False], spec.parts["train"].rows
            self.scaling = fit_scaling(pooled, rows, spec.recipe.standardise, self.device)
        else:
            self.scaling = Scaling(torch.zeros(spec.backbone.map_shape[0]), torch.ones(()))
        self._summaries: dict[tuple[str, int, Summary | None], np.ndarray] = {}

    def _inputs(self, part: str, batches: Sequence[Rows], needs: Needs, epoch: int | None) -> Iterator[Inputs]:
        for rows in batches:
            yield {need: self._slice(part, rows, need, epoch) for need in needs}

    def _slice(self, part: str, rows: Rows, need: Need, epoch: int | None) -> Tensor:
        values = self._array(part, 0, need).take(rows, axis=0)
        if need.strong_view and epoch is not None:
            # Each image goes through its strong views in turn.
            turns = (rows + epoch + self.spec.seed) % self.spec.recipe.cached_strong_views
            strong = [self._array(part, 1 + turn, need)[row] for turn, row in zip(turns, rows, strict=True)]
            values = np.concatenate([values, strong])
        return to_device(values, self.device) if need.summary else self._features(values, need)

    def _features(self, values: np.ndarray, need: Need) -> Tensor:
        features = to_device(values, self.device).float()
        features = features if need.raw else self.scaling.apply(features)
        return features.permute(0, 3, 1, 2) if need.maps else features

    def _array(self, part: str, view: int, need: Need) -> np.ndarray:
        cached, key = self._arrays[part, view, need.maps], (part, view, need.summary)
        if need.summary and key not in self._summaries:
            pieces = map(np.array, np.split(cached, range(_SUMMARISED_AT_ONCE, len(cached), _SUMMARISED_AT_ONCE)))
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                summaries = [need.summary.of(self._features(piece, need)).float().cpu() for piece in pieces]
            self._summaries[key] = torch.cat(summaries).numpy()
        return self._summaries.get(key, cached)
