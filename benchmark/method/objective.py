"""A method's loss and state, head, pooling and mixing, built for one cell."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..base.errors import Decline
from ..base.labels import Labels
from .interface import Method, Outputs, Piece, Report, Scan

if TYPE_CHECKING:
    from ..models.backbone import Backbone

_DECLINED = "declined"


@dataclass(frozen=True, eq=False)
class Setup:
    """What a method may ask to know before training."""

    train_labels: Labels
    """The visible ones."""
    prior: Tensor | None = None
    class_names: Sequence[str] = ()
    num_features: int = 512
    num_epochs: int = 10
    initial_bias: float = 0.0
    prepared: Mapping[str, Any] = field(default_factory=dict)
    backbone: "Backbone | None" = None
    teacher: "Backbone | None" = None
    teacher_features: Callable[[], Tensor] | None = None
    """Gives [N, D] on the CPU."""

    def values_for(self, method: Method, options: Mapping[str, Any]) -> dict[str, Any]:
        if _DECLINED in self.prepared:
            raise Decline(self.prepared[_DECLINED])
        images, classes = map(int, self.train_labels.shape)
        values = {**options, **vars(self), "num_images": images, "num_classes": classes}
        if "train_labels" in method.reserved and not method.source.is_ours:  # a cohort shares them
            values["train_labels"] = self.train_labels.copy()
        return values


def prepare(
    method: Method, options: Mapping[str, Any], class_names: Sequence[str], backbone: "Backbone", download: bool
) -> dict[str, Any]:
    """What the method's preparations give. If one declines, the cell does so when it starts."""
    values = {**options, "class_names": class_names, "backbone": backbone, "download": download}
    try:
        results = [piece.target(**piece.arguments(values)) for piece in method.preparations]
    except Decline as decline:
        return {_DECLINED: str(decline)}
    note = "; ".join(result["note"] for result in results if result.get("note"))
    return {name: value for result in results for name, value in result.items()} | ({"note": note} if note else {})


def build_head(method: Method, options: Mapping[str, Any], setup: Setup) -> nn.Module | None:
    return method.head.target(**method.head.arguments(setup.values_for(method, options))) if method.head else None


def bind(piece: Piece | None, values: Mapping[str, Any]) -> Callable[..., Any] | None:
    return functools.partial(piece.target, **piece.arguments(values)) if piece else None


def no_report(**masks: Tensor) -> None:
    """The `report` of a step that nobody watches."""


class Objective(nn.Module):
    """A method's loss with its hyperparameters and its state. Its head belongs to the network."""

    def __init__(self, method: Method, options: Mapping[str, Any], setup: Setup) -> None:
        super().__init__()
        self.method, values = method, setup.values_for(method, options)
        self.arguments = method.step.arguments(values)
        self.loss: Any = method.target(**method.constructor.arguments(values)) if method.constructor else method.target
        self.pool, self._mix = bind(method.pooling, values), bind(method.mixing, values)
        self.weight = options[method.weight_option] if method.weight_option else None
        self._mixing_weights: Tensor | None = None

    def before_epoch(self, epoch: int, scan: Scan) -> None:
        if hasattr(self.loss, "before_epoch"):
            with torch.no_grad():
                self.loss.before_epoch(epoch, scan)

    def mix(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The weights [B, B] that mix the batch's images, and the labels of the mixtures."""
        assert self._mix is not None
        weights, mixed = self._mix(labels.to(torch.float32, copy=True))
        if weights.shape != (len(labels),) * 2 or mixed.shape != labels.shape:
            raise TypeError(f"The mixing of {self.method.name} must return weights [B, B] and labels [B, C].")
        self._mixing_weights = weights  # for the loss of this batch
        return weights, mixed

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        epoch: int,
        indices: Tensor,
        logits_strong: Tensor | None = None,
        report: Report = no_report,
        outputs: Outputs | None = None,
        head: nn.Module | None = None,
    ) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        # A cohort shares these tensors, and only the built-in methods are known to leave them alone.
        copy = not self.method.source.is_ours
        logits, labels = logits.to(dtype, copy=copy), labels.to(dtype, copy=copy)
        step = {
            "epoch": epoch,
            "indices": indices.clone() if copy else indices,
            "logits_strong": None if logits_strong is None else logits_strong.to(dtype, copy=copy),
            "report": no_report if self._mix else report,  # a mixture's labels are no image's
            "outputs": {**(outputs or {}), "logits": logits},
            "head": head,
            "mixing_weights": self._mixing_weights,
        }
        loss = self.loss(logits, labels, **self.arguments, **self.method.step.arguments(step))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"{self.method.name} returned {found}. Return one number as a tensor, such as loss.sum().")
        loss = loss.reshape(()) if loss.ndim else loss
        if self.weight is None:
            return loss
        # The weight is meant for a sum. On an average, SGD would hardly move.
        return self.weight * (labels.numel() if self.method.reduction == "mean" else 1) * loss
