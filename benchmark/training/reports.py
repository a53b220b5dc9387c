"""What a method reports during an epoch. It stays on the device until the epoch ends, so no step waits for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..method.interface import MASK_REPORTS

_MOST_ENTRIES, _MOST_SCALARS = 2**26, 64


class Reports:
    def __init__(self, shape: tuple[int, ...], steps: int, device: torch.device) -> None:
        self._shape, self._steps, self._device = shape, steps, device
        self.masks: dict[str, Tensor] = {}
        """[images, classes], with the rows in the epoch's order."""
        self.scalars: dict[str, Tensor] = {}
        """A value for each step, or NaN."""

    def add(self, step: int, first_row: int, /, **values: Any) -> None:
        for name, value in values.items():
            if value is None or not self.keeps(name):
                continue
            if name in MASK_REPORTS:
                self.table(name)[first_row : first_row + len(value)] = value.detach()
            else:
                self.table(name)[step % self._steps] = one_number(name, value)

    def keeps(self, name: str) -> bool:
        return name not in MASK_REPORTS or self._shape[0] * self._shape[1] <= _MOST_ENTRIES

    def table(self, name: str) -> Tensor:
        """Where this epoch's reports of that name go."""
        if name in MASK_REPORTS:
            if name not in self.masks:
                self.masks[name] = torch.zeros(self._shape, dtype=torch.bool, device=self._device)
            return self.masks[name]
        if name not in self.scalars:
            if len(self.scalars) == _MOST_SCALARS:
                raise ValueError(f"it reports over {_MOST_SCALARS} different names; keep them the same at each step")
            self.scalars[name] = torch.full((self._steps,), torch.nan, device=self._device)
        return self.scalars[name]

    def means(self) -> dict[str, float]:
        """Of each scalar, over the steps that gave it."""
        return {name: values.nanmean().item() for name, values in self.scalars.items()}

    def load(self, masks: Mapping[str, Tensor], scalars: Mapping[str, Tensor]) -> None:
        self.masks = {name: mask.to(self._device) for name, mask in masks.items()}
        self.scalars = {name: values.to(self._device) for name, values in scalars.items()}


def one_number(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(())
    if isinstance(value, int | float | np.number):
        return float(value)
    raise TypeError(f"report({name}=...) takes one number. Only {' and '.join(MASK_REPORTS)} take masks [B, C].")
