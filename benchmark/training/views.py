"""Normalising images, and their strong view. Every draw comes from the image's own seed, never from its batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .hardware import to_device

_LUMA = (0.2989, 0.587, 0.114)
_BLUR_RADIUS = 6  # three times the largest sigma


class Normaliser:
    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        self._mean, self._std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (mean, std))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Pixels [B, 3, S, S] from 0 to 255, to the backbone's input."""
        return ((pixels - self._mean) / self._std).contiguous(memory_format=torch.channels_last)


def grid_mask_probability(epoch: int) -> float:
    return 0.5 + 0.3 * min(1, (epoch + 1) / 10)


def strong_view(images: Tensor, seeds: Sequence[int], mask_probability: float, normalise: Normaliser) -> Tensor:
    """SR-ST's view of uint8 images [B, 3, S, S]: colour jitter, blur, a flip, normalisation, then GridMask.

    It runs on the images' device, a batch at a time. The draws stay on the CPU, so nothing waits for the device.
    """
    draws = np.stack([np.random.default_rng(seed).random(17) for seed in seeds])
    jittered, blurred, flipped, masked = (draws[:, :4] < (0.8, 0.5, 0.5, mask_probability)).T
    order, amounts, sigmas, grids = draws[:, 4:8].argsort(axis=1), draws[:, 8:12], draws[:, 12], draws[:, 13:]
    views = images.contiguous() / 255

    def change(chosen: np.ndarray, operation: Any, values: np.ndarray) -> None:
        if chosen.any():
            rows = to_device(np.flatnonzero(chosen), views.device)
            arguments = to_device(torch.from_numpy(values[chosen]).float(), views.device)
            views.index_copy_(0, rows, operation(views.index_select(0, rows), arguments[..., None, None, None]))

    for turn in range(4):
        for place, (operation, low, high) in enumerate(_JITTER):
            change(jittered & (order[:, turn] == place), operation, low + (high - low) * amounts[:, place])
    change(blurred, blur, 0.1 + 1.9 * sigmas)
    change(flipped, lambda chosen, _: chosen.flip(3), sigmas)
    views = normalise(views * 255)
    change(masked, lambda chosen, values: chosen * grid_mask(chosen.shape[3], *values.unbind(1)), grids)
    return views


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor).clamp(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(images).mean(dim=(2, 3), keepdim=True), images, factor).clamp(0, 1)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(images), images, factor).clamp(0, 1)


def hue(images: Tensor, shift: Tensor) -> Tensor:
    """Turn the hue by `shift` of a circle."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    if_not_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sector = torch.where(value == red, green - blue, if_not_red) / chroma.clamp(min=1e-12) + 6 * shift
    phase = torch.cat([sector + 5, sector + 3, sector + 1], dim=1) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


_JITTER = ((brightness, 0.6, 1.4), (contrast, 0.6, 1.4), (saturation, 0.6, 1.4), (hue, -0.1, 0.1))


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigma) ** 2).softmax(dim=3).repeat_interleave(3, dim=0)
    planes = F.pad(images, [_BLUR_RADIUS] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(F.conv2d(planes, kernels, groups=len(kernels)), kernels.transpose(2, 3), groups=len(kernels))
    return planes.reshape(images.shape)


def grid_mask(size: int, period: Tensor, row_offset: Tensor, column_offset: Tensor, angle: Tensor) -> Tensor:
    """True on two sets of bands that cross at right angles. The arguments are uniform draws [B, 1, 1, 1] in [0, 1)."""
    shortest = max(2, round(128 * size / 448))
    period = (shortest + period * (size - shortest)).floor()
    angle = (360 * angle).floor() * (math.pi / 180)
    across = torch.arange(size, device=period.device) - (size - 1) / 2
    down = across[:, None]
    rows = down * angle.cos() - across * angle.sin() - (row_offset * period).floor()
    columns = down * angle.sin() + across * angle.cos() - (column_offset * period).floor()
    band = (3 * period / 5).ceil()
    return (rows % period < band) | (columns % period < band)
