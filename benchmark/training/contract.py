"""What training is told about a cell, and what it tells back."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..base.errors import Decline, describe
from ..base.labels import Labels
from ..method.interface import Method
from ..method.objective import Setup
from ..recipes import Recipe
from ..results.schema import Status, Weights
from .hardware import is_out_of_memory

TRAINING_REVISION = 1
"""Part of every cell's identity. Raise it after any change to training that moves scores."""


@dataclass(frozen=True)
class Failure:
    status: Status
    reason: str
    log: str = ""
    out_of_memory: bool = False

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, Decline):
            return Failure("declined", str(error))
        exhausted = is_out_of_memory(error)
        reason = f"out of memory ({describe(error)}); lower batch_size or image_size" if exhausted else describe(error)
        return Failure("failed", reason, "".join(traceback.format_exception(error)), exhausted)


class Observer(Protocol):
    """Takes a cell's predictions. Nothing that it learns from them comes back to training."""

    def trained(self, epoch: int, loss: float, order: np.ndarray, reports: Mapping[str, np.ndarray]) -> None: ...
    def scored(self, epoch: int, weights: Weights, logits: Mapping[str, np.ndarray]) -> None: ...
    def finished(self, details: Mapping[str, Any]) -> bool: ...
    def stopped(self, failure: Failure) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True, eq=False)
class LearnerSpec:
    method: Method
    options: Mapping[str, Any]
    recipe: Recipe
    setup: Setup
    gives_prior: bool
    """Whether another method may use this cell as its first stage."""
    checkpoint: Path
    keep_checkpoint: bool
    observer: Observer

    @property
    def labels(self) -> Labels:
        """The visible labels of the training rows."""
        return self.setup.train_labels
