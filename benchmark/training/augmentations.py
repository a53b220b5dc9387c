"""The built-in augmentations, and applying any. Every draw comes from the image's own seed, never from its batch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.errors import InputError, refusing
from ..base.options import parameters_of
from ..method.augmentation import Augmented, register_augmentation
from .hardware import keeping_random_state, reseed

_LEAST_AREA, _MOST_STRETCH = 0.25, 4 / 3


def augmented(image: Tensor, function: Callable[..., Any], seed: int) -> Augmented:
    """uint8 [3, S, S] in and out."""
    name = getattr(function, "__name__", type(function).__name__)
    with refusing(f"The augmentation {name} failed"):
        if _takes_seed(function):
            result = function(image, seed=seed)
        else:
            with keeping_random_state():
                reseed(seed, image.device)
                result = function(image)
    view = result if isinstance(result, Augmented) else Augmented(result)
    if not (isinstance(view.image, Tensor) and view.image.dtype == torch.uint8 and view.image.shape[:-2] == (3,)):
        raise InputError(
            f"The augmentation {name} must return a uint8 tensor [3, H, W], or a plbench.Augmented of one."
        )
    if view.image.shape != image.shape:
        return view._replace(image=F.interpolate(view.image[None], image.shape[1:], mode="bilinear", antialias=True)[0])
    return view


@functools.cache
def _takes_seed(function: Callable[..., Any]) -> bool:
    return any(parameter.name == "seed" for parameter in parameters_of(function))


def unchanged(image: Tensor, seed: int) -> Tensor:
    """The image as it is."""
    return image


register_augmentation("none")(unchanged)  # as a decorator, it would hide the type from mypy


@register_augmentation("flip")
def flip(image: Tensor, seed: int) -> Augmented:
    """From left to right, half of the time."""
    return Augmented(image.flip(2), flipped=True) if seed & 1 else Augmented(image)


@register_augmentation("random-crop")
def random_crop(image: Tensor, seed: int) -> Augmented:
    """A quarter to all of the image, stretched by up to a third, and a flip."""
    area, stretch, across, down, mirror = np.random.default_rng(seed).random(5)
    area, stretch, size = _LEAST_AREA + (1 - _LEAST_AREA) * area, _MOST_STRETCH ** (2 * stretch - 1), image.shape[1]
    width, height = (min(size, round(size * math.sqrt(area * factor))) for factor in (stretch, 1 / stretch))
    left, top = int(across * (size - width + 1)), int(down * (size - height + 1))
    crop, is_flipped = image[:, top : top + height, left : left + width], bool(mirror < 0.5)
    box = left / size, top / size, (left + width) / size, (top + height) / size
    return Augmented(crop.flip(2) if is_flipped else crop, box, is_flipped)


@register_augmentation("autoaugment")
def auto_augment(image: Tensor) -> Tensor:
    """Cutout, then AutoAugment's policy for ImageNet."""
    return _policy("AutoAugment")(_cutout(image))


@register_augmentation("randaugment")
def rand_augment(image: Tensor) -> Tensor:
    """Cutout, then RandAugment."""
    return _policy("RandAugment")(_cutout(image))


@functools.cache
def _policy(name: str) -> Any:
    from . import policies  # torchvision is slow to import

    return getattr(policies, name)()


def _cutout(image: Tensor) -> Tensor:
    """Fill a rectangle of half of each side, centred anywhere, with one colour."""
    size = image.shape[1]
    top, left = (torch.randint(size, (2,)) - size // 4).tolist()
    pixels = image.permute(1, 2, 0).numpy().copy()
    patch = pixels[max(top, 0) : top + size // 2, max(left, 0) : left + size // 2]
    patch[:] = np.tile(torch.randint(256, (3,)).numpy().astype(np.uint8), (patch.shape[1], 1))
    return torch.from_numpy(pixels).permute(2, 0, 1)
