"""torchvision's AutoAugment and RandAugment, with their draws and their operations, at a fraction of the cost."""

from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

_LEVELS = torch.arange(256, dtype=torch.uint8).view(1, 1, 256)
_QUICK_ALREADY, _BY_LEVEL = ("Identity", "Posterize", "Invert"), ("Brightness", "Solarize")
_LUMA = np.array([0.2989, 0.587, 0.114])


class _Fast:
    """Most operations map each level of a channel to another, which a table does at the speed of a copy."""

    def _apply_image_or_video_transform(self, image: Tensor, name: str, magnitude: float, **options: Any) -> Tensor:
        def original(pixels: Any) -> Any:
            return super(_Fast, self)._apply_image_or_video_transform(pixels, name, magnitude, **options)  # type: ignore[misc]

        if name in _QUICK_ALREADY:
            return original(image)
        pixels = np.ascontiguousarray(image.permute(1, 2, 0).numpy())
        if name == "Equalize":
            changed = cv2.LUT(pixels, np.stack(list(map(_equalising, _histograms(pixels))), axis=1)[None])
        elif name in _BY_LEVEL:
            changed = cv2.LUT(pixels, original(_LEVELS).numpy().ravel())
        elif name == "AutoContrast":  # it stretches from each channel's lowest level to its highest
            used = [np.flatnonzero(counts) for counts in _histograms(pixels)]
            levels = torch.stack([_LEVELS[0].clamp(int(present[0]), int(present[-1])) for present in used])
            changed = cv2.LUT(pixels, original(levels).permute(1, 2, 0).contiguous().numpy())
        elif name == "Color":  # the offset turns rounding into torchvision's truncation
            changed = cv2.transform(pixels, np.c_[(1 + magnitude) * np.eye(3) - magnitude * _LUMA, [-0.499] * 3])
        else:
            changed = np.array(original(Image.fromarray(pixels)))
        return torch.from_numpy(changed).permute(2, 0, 1)


def _histograms(pixels: np.ndarray) -> list[np.ndarray]:
    return [cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64) for channel in range(3)]


def _equalising(counts: np.ndarray) -> np.ndarray:
    """The table of Pillow's and torchvision's `equalize`."""
    step = (counts.sum() - counts[np.flatnonzero(counts)[-1]]) // 255
    below = counts.cumsum() - counts
    return (np.minimum((below + step // 2) // step, 255) if step else np.arange(256)).astype(np.uint8)


class AutoAugment(_Fast, v2.AutoAugment):
    pass


class RandAugment(_Fast, v2.RandAugment):
    pass
