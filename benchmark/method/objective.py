"""A method's loss and state, head, pooling and mixing, built for one cell."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..base.annotation import Annotation
from ..base.errors import Decline, InputError
from ..base.labels import Labels
from ..models.backbone import Backbone
from .interface import HOOKS, MASK_REPORTS, Method, Piece, Report

DECLINED = "declined"


@dataclass(frozen=True, eq=False)
class Setup:
    """What a method may ask to know before training."""

    train_labels: Labels
    """The visible ones."""
    prior: Tensor | None = None
    annotation: Annotation = field(default_factory=Annotation)
    class_names: Sequence[str] = ()
    num_features: int = 512
    num_epochs: int = 10
    num_steps: int = 100
    initial_bias: float = 0.0
    scaled_per_image: bool = False
    prepared: Mapping[str, Any] = field(default_factory=dict)
    backbone: Backbone | None = None
    teacher: Backbone | None = None
    teacher_features: Callable[..., Tensor] | None = None
    """Gives [N, D] on the CPU."""
    new_network: Callable[..., Any] | None = None
    new_optimizer: Callable[..., Any] | None = None

    def values_for(self, method: Method, options: Mapping[str, Any]) -> dict[str, Any]:
        if DECLINED in self.prepared:
            raise Decline(self.prepared[DECLINED])
        images, classes = map(int, self.train_labels.shape)
        values = {**vars(self), "num_images": images, "num_classes": classes, **options}
        if "train_labels" in method.reserved and not method.source.is_ours:  # a cohort shares them
            values["train_labels"] = self.train_labels.copy()
        return values


def prepare(
    method: Method, options: Mapping[str, Any], class_names: Sequence[str], backbone: Backbone, download: bool
) -> dict[str, Any]:
    """What the method's preparations give. If one declines, the cell does so when it starts."""
    values = {**options, "class_names": class_names, "backbone": backbone, "download": download}
    try:
        results = [piece.target(**piece.arguments(values)) for piece in method.preparations]
    except Decline as decline:
        return {DECLINED: str(decline)}
    note = "; ".join(result["note"] for result in results if result.get("note"))
    return {name: value for result in results for name, value in result.items()} | ({"note": note} if note else {})


def build_head(method: Method, options: Mapping[str, Any], setup: Setup) -> nn.Module | None:
    if method.head is None:
        return None
    head = method.head.target(**method.head.arguments(setup.values_for(method, options)))
    head.pooled = method.pooled  # which is where its network looks
    return head


def bind(piece: Piece | None, values: Mapping[str, Any]) -> Callable[..., Any] | None:
    return functools.partial(piece.target, **piece.arguments(values)) if piece else None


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
        self.hooks = [name for name in HOOKS if hasattr(self.loss, name)]
        if method.owns_step and any(isinstance(value, torch.optim.Optimizer) for value in vars(self.loss).values()):
            raise InputError(f"{method.name} would lose its optimiser's state when it resumes. Use `new_optimizer`.")

    @torch.no_grad()
    def call_hook(self, name: str, *arguments: Any) -> None:
        if name in self.hooks:
            getattr(self.loss, name)(*arguments)

    def asked_of_step(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """All keywords of its loss or its training step, given what the runner has to offer."""
        return {**self.arguments, **self.method.step.arguments(self.method.asked_for(values))}

    def training_step(self, inputs: Tensor, labels: Tensor, **values: Any) -> Tensor:
        return self._one_number(self.loss.training_step(inputs, labels, **self.asked_of_step(values)))

    def mix(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The weights [B, B] that mix the batch's images, and the labels of the mixtures."""
        assert self._mix is not None
        weights, mixed = self._mix(labels.to(torch.float32, copy=True))
        if weights.shape != (len(labels),) * 2 or mixed.shape != labels.shape:
            raise TypeError(f"The mixing of {self.method.name} must return weights [B, B] and labels [B, C].")
        self._mixing_weights = weights  # for the loss of this batch
        return weights, mixed

    def forward(self, logits: Tensor, labels: Tensor, *, indices: Tensor, **offered: Any) -> Tensor:
        """`offered` is whatever else the runner has for this step, under the names by which a loss asks for it."""
        dtype = torch.promote_types(logits.dtype, torch.float32)
        # A cohort shares these tensors, and only the built-in methods are known to leave them alone.
        copy = not self.method.source.is_ours
        logits, labels = logits.to(dtype, copy=copy), labels.to(dtype, copy=copy)
        strong, outputs = offered.get("logits_strong"), offered.get("outputs", {})
        report = offered.get("report", lambda **values: None)
        values = offered | {
            "indices": indices.clone() if copy else indices,
            "logits_strong": None if strong is None else strong.to(dtype, copy=copy),
            "features": outputs.get("features"),
            "report": functools.partial(_without_masks, report) if self._mix else report,
            "outputs": {**outputs, "logits": logits},
            "mixing_weights": self._mixing_weights,
        }
        loss = self._one_number(self.loss(logits, labels, **self.asked_of_step(values)))
        if self.weight is None:
            return loss
        # The weight is meant for a sum. On an average, SGD would hardly move.
        return self.weight * (labels.numel() if self.method.reduction == "mean" else 1) * loss

    def _one_number(self, loss: Any) -> Tensor:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            kind = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"{self.method.name} returned {kind}. Return one number as a tensor, such as loss.sum().")
        return loss.reshape(()) if loss.ndim else loss


def _without_masks(report: Report, **values: Any) -> None:
    """A mixture's labels are no image's."""
    report(**{name: value for name, value in values.items() if name not in MASK_REPORTS})
