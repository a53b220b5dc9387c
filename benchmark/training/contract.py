"""What training is told about a cell, and what it tells back."""

import dataclasses
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..base.errors import Decline, InputError, describe
from ..base.hashing import seed_for
from ..base.labels import Labels, dense_rows
from ..method.interface import Method
from ..method.objective import Setup
from ..models.network import Network
from ..recipes import Recipe
from ..results.schema import Status, Weights
from .hardware import breaks_device, is_from_loader, is_out_of_memory, to_device
from .reports import Reports
from .streams import Batch, Stream

TRAINING_REVISION = 1
"""Part of every cell's identity. Raise it after any change to training that moves scores."""


@dataclass(frozen=True)
class Failure:
    status: Status
    reason: str
    log: str = ""
    out_of_memory: bool = False
    is_methods: bool = False
    """Whether it comes of the method and its values, and not of the machine, so that another try would meet it too."""

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, Decline):
            return Failure("declined", str(error))
        log = "".join(traceback.format_exception(error))
        if is_out_of_memory(error):
            fix = "share each batch among more GPUs with --devices-per-cell; a lower batch_size is another protocol"
            return Failure("failed", f"out of memory ({describe(error)}); {fix}", log, out_of_memory=True)
        return Failure("failed", describe(error), log)


def method_failure(error: Exception) -> Failure:
    """What is raised again stops the whole cohort, and is held against no method."""
    if breaks_device(error) or is_from_loader(error):
        raise error
    failure = Failure.of(error)
    is_machines = failure.out_of_memory or isinstance(error, OSError | InputError)
    return dataclasses.replace(failure, is_methods=not is_machines)


@contextmanager
def contained() -> Iterator[None]:
    """Around a method's code: what would end the process, or spoil the cells beside it, becomes its own error."""
    had_gradients = torch.is_grad_enabled()
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r}); raise an exception or plbench.Decline") from error
    finally:
        is_switched = torch.is_grad_enabled() != had_gradients
        torch.set_grad_enabled(had_gradients)
    if is_switched:
        raise RuntimeError("it switches gradients off or on for the whole process; use `with torch.no_grad()`")


class Observer(Protocol):
    """Takes a cell's predictions. All that comes back to training is whether a trial is worth finishing."""

    def trained(self, epoch: int, loss: float, order: np.ndarray, reports: Reports) -> None: ...
    def scored(
        self, epoch: int, weights: Weights, logits: Mapping[str, np.ndarray], network: Network
    ) -> Failure | None: ...
    def publish(self) -> None: ...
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
    recompute: bool = False
    """Whether to recompute the backbone's activations, and not store them."""

    @property
    def labels(self) -> Labels:
        """The visible labels of the training rows."""
        return self.setup.train_labels


@dataclass(frozen=True)
class Step:
    """One batch, as every cell of the cohort sees it."""

    epoch: int
    number: int
    """Counted from the start of training."""
    first_position: int
    """How many images came before it in this epoch."""
    indices: Tensor
    inputs: Mapping[Any, Tensor]
    labels: dict[Any, Tensor]
    """By the id of a spec's label matrix, or by a tuple of such ids for several that have been stacked."""
    network_seed: int
    loss_seed: int
    """The same on all ranks, which each compute the whole batch's loss."""


def make_step(stream: Stream, batch: Batch, epoch: int, place: int, masks: Sequence[Labels]) -> Step:
    """`place` counts the batch within its epoch."""
    number, device, seed = epoch * stream.steps_per_epoch + place, stream.device, stream.spec.seed
    distinct = {id(mask): mask for mask in masks}
    return Step(
        epoch=epoch,
        number=number,
        first_position=place * stream.spec.recipe.batch_size,
        indices=to_device(batch.positions, device),
        inputs=batch.inputs,
        labels={key: to_device(dense_rows(mask, batch.positions), device).float() for key, mask in distinct.items()},
        network_seed=seed_for(seed, "network", number, stream.ranks.rank),
        loss_seed=seed_for(seed, "loss", number),
    )
