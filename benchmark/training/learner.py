"""One cell in training: its weights, their average, its method's state and its optimiser."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.hashing import seed_for
from ..base.labels import dense_rows
from ..method.interface import Outputs
from ..method.objective import Objective, build_head
from ..models.network import Network, initial_classifier
from ..results.schema import Weights
from .contract import Failure, LearnerSpec, contained, method_failure, not_finite
from .hardware import autocast, reseed, to_device
from .optimizer import apply_schedule, build_optimizer, parameter_groups, schedule_at
from .recompute import recompute_activations
from .streams import Need, Stream

_MOST_REPORTED_ENTRIES = 2**26


@dataclass(frozen=True)
class Step:
    """One batch, as every cell of the cohort sees it."""

    epoch: int
    number: int
    """Counted from the start of training."""
    first_position: int
    """How many images came before it in this epoch."""
    indices: Tensor
    inputs: Mapping[Need, Tensor]
    labels: dict[Any, Tensor]
    """By the id of a spec's label matrix, or by a tuple of such ids for several that have been stacked."""
    network_seed: int
    loss_seed: int
    """The same on all ranks, which each compute the whole batch's loss."""


class Learner:
    def __init__(self, spec: LearnerSpec, stream: Stream) -> None:
        self.spec, self.recipe, self.ranks, self.device = spec, spec.recipe, stream.ranks, stream.device
        self.stream, self.need, self.labels = stream, Need.of(spec.method), spec.labels
        self.steps_per_epoch = stream.steps_per_epoch
        self.precision = torch.float32 if self.recipe.cache_features and not spec.method.head else stream.precision
        self.epochs_done, self.seconds = 0, 0.0
        self.steps_done = 0
        """Of the epoch after those that are done."""
        self.failure: Failure | None = None
        self.losses = torch.zeros(self.steps_per_epoch, device=self.device)
        self.reports: dict[str, Tensor] = {}

        reseed(seed_for(stream.spec.seed, "method"), self.device)
        prior = None if spec.setup.prior is None else spec.setup.prior.to(self.device)
        taught = functools.partial(stream.teacher_features, spec.setup.teacher) if spec.setup.teacher else None
        self._setup = dataclasses.replace(spec.setup, prior=prior, teacher_features=taught)
        self.objective = Objective(spec.method, spec.options, self._setup).to(self.device)
        self.network = self._build_network()
        self.ema_decay = self.recipe.ema_decay_for(self.recipe.epochs * self.steps_per_epoch)
        self.average = None if self.ema_decay is None else copy.deepcopy(self.network).requires_grad_(False).eval()
        self._forward: Any = self.network
        if spec.recompute and self.network.stages:
            recompute_activations(self.network.stages)

        groups = parameter_groups(self.recipe, self._rate_scales())
        self.optimizer: Any = build_optimizer(self.recipe.optimizer, groups) if spec.method.trains else None
        own_scale = float(getattr(self.objective.loss, "lr_scale", 1))
        own = [(parameter, own_scale) for parameter in self.objective.parameters() if parameter.requires_grad]
        groups = parameter_groups(self.recipe, own, decay=False)
        self.method_optimizer = build_optimizer(self.recipe.optimizer, groups) if own else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == torch.float16)

    @property
    def is_linear(self) -> bool:
        """Whether all that follows the backbone is a linear classifier on the cohort's own batch."""
        return self.network.head is None and not self.need.unmixed

    def _build_network(self) -> Network:
        seed = seed_for(self.stream.spec.seed, "classifier")
        reseed(seed, self.device)
        head = build_head(self.spec.method, self.spec.options, self._setup)
        classifier = self._build_classifier(seed) if head is None else None
        network = Network(self.stream.backbone, classifier, self.objective.pool, self.recipe.dropout, head)
        self.ranks.synchronise_batch_norm(network)
        return network.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]

    def _build_classifier(self, seed: int) -> nn.Linear:
        # Centring cached features removes the constant direction that stands in for a bias in the real network.
        bias = self.recipe.initial_bias if self.spec.method.bias or self.recipe.cache_features else None
        classifier = initial_classifier(self._setup.num_features, self.labels.shape[1], bias, seed)
        if self.stream.backbone.trained is None:
            # On frozen features nothing needs a symmetry broken, and a short run never sheds the noise.
            nn.init.zeros_(classifier.weight)
        return classifier

    def _rate_scales(self) -> list[tuple[Tensor, float]]:
        """A head, or any module in it, may set its own with the attribute `lr_scale`."""

        def scale(name: str, value: Tensor) -> float:
            if name.startswith(self.network.last_stage) and self.recipe.last_stage_lr_scale is not None:
                return self.recipe.last_stage_lr_scale
            if name.startswith("stages."):
                return self.recipe.backbone_lr_scale
            owners = itertools.accumulate(name.split(".")[:-1], getattr, initial=self.network)
            is_class_bias = name.endswith(".bias") and value.shape == self.labels.shape[1:]
            start = self.recipe.bias_lr_scale if is_class_bias else 1.0
            return math.prod((getattr(owner, "lr_scale", 1.0) for owner in owners), start=start)

        return [(value, scale(name, value)) for name, value in self.network.named_parameters() if value.requires_grad]

    def join_ranks(self) -> None:
        """Separate from construction, which may fail on one rank: all ranks must call this together."""
        self._forward = self.ranks.wrap(self.network) if self.spec.method.trains else self.network
        if self.recipe.compile and self.network.stages:
            self._forward = torch.compile(self._forward)

    def schedule(self, step: Step) -> tuple[float, float]:
        return schedule_at(self.recipe, step.number, self.steps_per_epoch)

    def before_epoch(self, epoch: int) -> None:
        if hasattr(self.objective.loss, "before_epoch"):
            reseed(seed_for(self.stream.spec.seed, "before epoch", epoch), self.device)
            # Resuming within an epoch, the hook sets the method's plain attributes again, and must change nothing else.
            failure, state = None, copy.deepcopy(self._method_state()) if self.steps_done else {}
            self.network.eval()
            try:
                with contained():
                    self.objective.before_epoch(epoch, self._scan)
                for name, own in state.items():
                    getattr(self, name).load_state_dict(own)
            except Exception as error:
                failure = method_failure(error)
            self.network.train()
            self.failure = self.ranks.first(failure)

    def _method_state(self) -> dict[str, Any]:
        return {"objective": self.objective.state_dict(), "network": self.network.state_dict()}

    def _scan(self, only: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor, Outputs]]:
        """Every rank passes over all images, so that a method never waits for another rank."""
        need = self.need.in_scoring
        positions = np.arange(self.labels.shape[0]) if only is None else only.cpu().numpy()
        for batch in self.stream.scoring_batches("train", [need], positions):
            with autocast(self.device, self.precision):
                outputs = self.network(batch.inputs[need])
            indices, labels = (
                to_device(torch.from_numpy(values), self.device)
                for values in (batch.positions, dense_rows(self.labels, batch.positions))
            )
            yield indices, labels.float(), outputs

    def train_step(self, step: Step) -> None:
        """Each rank runs the network on its share of the batch, and the loss on the whole batch.

        So the backward pass has two halves: the loss's, down to the gathered outputs, and then the network's.
        A failure on any rank stops the cell on all.
        """
        outputs, labels = self._run_network(step)
        if self.failure:
            return
        gathered = {
            name: self.ranks.gather(value, len(step.indices)).requires_grad_(value.requires_grad)
            for name, value in outputs.items()
        }
        # A loss may use the head's parameters directly. DDP must see those gradients with the others, and not before.
        head = [(parameter, torch.zeros_like(parameter)) for parameter in self._head_parameters()]
        self.failure = self.ranks.first(self.backpropagate_loss(gathered, step, labels, head))
        if self.failure:
            return
        self._backpropagate_network(outputs, gathered, head)
        self._update(step)

    def _run_network(self, step: Step) -> tuple[dict[str, Tensor], Tensor | None]:
        """This rank's outputs [views, B, ...], and the labels of the mixtures if the method mixes images."""
        views, inputs = 1 + self.need.strong_view, step.inputs[self.need]
        outputs, labels, failure = {}, None, None
        if self.need.unmixed:
            inputs = self.ranks.gather(inputs.unflatten(0, (views, -1)), len(step.indices))
        try:
            with contained():
                if self.need.unmixed:
                    inputs, labels = self._mixed(inputs, step)
                reseed(step.network_seed, self.device)
                with autocast(self.device, self.precision):
                    outputs = {name: value.unflatten(0, (views, -1)) for name, value in self._forward(inputs).items()}
        except Exception as error:
            if self.device.type == "cuda" and self.ranks.size > 1:
                raise  # other ranks may be waiting for this one inside a synchronised BatchNorm
            failure = method_failure(error)
        self.failure = self.ranks.first(failure)
        return outputs, labels

    def _head_parameters(self) -> list[Tensor]:
        head = self.network.head
        return [] if head is None else [parameter for parameter in head.parameters() if parameter.requires_grad]

    def _backpropagate_network(
        self, outputs: Outputs, gathered: Outputs, head: Sequence[tuple[Tensor, Tensor]]
    ) -> None:
        """From this rank's share of the gradients in `gathered`, and the head's own, which are equal on all ranks."""
        roots = []
        for name, output in outputs.items():
            if output.requires_grad:
                whole = gathered[name].grad
                roots.append((output, torch.zeros_like(output) if whole is None else self.ranks.gradient_share(whole)))
        tensors, gradients = zip(*roots, *head, strict=True)
        torch.autograd.backward(tensors, self.scaler.scale(list(gradients)))

    def _update(self, step: Step) -> None:
        if self.recipe.clip_norm:
            self.scaler.unscale_(self.optimizer)
            self.clip()
        apply_schedule(self.optimizer.param_groups, *self.schedule(step))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._update_average()

    def _mixed(self, whole: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """From the batch [views, B, ...]: this rank's share of its mixtures, past the frozen stages, and all labels."""
        reseed(seed_for(step.loss_seed, "mixing"), self.device)
        weights, labels = self.objective.mix(step.labels[id(self.labels)])
        own = to_device(torch.from_numpy(self.ranks.share_of(np.arange(len(weights)))), self.device)
        mixed = (weights[own].to(whole.dtype) @ whole.flatten(2)).view(-1, *whole.shape[2:])
        mixed = mixed.contiguous(memory_format=torch.channels_last) if mixed.ndim == 4 else mixed
        return self.stream.run_frozen(mixed), labels

    def backpropagate_loss(
        self, outputs: Outputs, step: Step, labels: Tensor | None = None, head: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> Failure | None:
        """Take the loss of `outputs`, [views, B, ...] or only logits [B, C], and update the method's own parameters.

        `head` pairs the head's parameters with tensors to take their gradients, which DDP must not see yet.
        """
        reseed(step.loss_seed, self.device)
        try:
            logits = outputs["logits"]
            weak, *strong = logits.unbind() if logits.ndim == 3 else (logits,)
            with contained():
                loss = self.objective(
                    weak,
                    step.labels[id(self.labels)] if labels is None else labels,
                    epoch=step.epoch,
                    indices=step.indices,
                    logits_strong=strong[0] if strong else None,
                    report=functools.partial(self.report, step),
                    outputs={name: value[0] for name, value in outputs.items() if name != "logits"},
                    head=self.network.head,
                )
            loss = self.rescaled(loss, weak)
            if "head" in self.spec.method.reserved:
                _backward_around(loss, [*outputs.values(), *self.objective.parameters()], head)
            else:
                loss.backward()
            self.losses[step.number % self.steps_per_epoch] = loss.detach()
            if self.method_optimizer:
                apply_schedule(self.method_optimizer.param_groups, *self.schedule(step))
                self.method_optimizer.step()
                self.method_optimizer.zero_grad()
        except Exception as error:
            return method_failure(error)
        return None

    def rescaled(self, loss: Tensor, logits: Tensor) -> Tensor:
        """Under SGD a summed loss would diverge at the rate that the others share."""
        method = self.spec.method
        is_too_large = self.recipe.optimizer == "sgd" and method.reduction == "sum" and not method.weight_option
        return loss / (logits.shape[-2] * logits.shape[-1]) if is_too_large else loss

    def report(self, step: Step, *, ignored: Tensor | None = None, flipped: Tensor | None = None) -> None:
        images, classes = self.labels.shape
        for kind, mask in (("ignored", ignored), ("flipped", flipped)):
            if mask is not None and images * classes <= _MOST_REPORTED_ENTRIES:
                if kind not in self.reports:
                    self.reports[kind] = torch.zeros(images, classes, dtype=torch.bool, device=self.device)
                self.reports[kind].narrow(0, step.first_position, mask.shape[0]).copy_(mask)

    def clip(self) -> None:
        if self.recipe.clip_norm:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.recipe.clip_norm)

    def _update_average(self) -> None:
        if self.average and self.ema_decay is not None:
            with torch.no_grad():
                torch._foreach_lerp_(_floats(self.average), _floats(self.network), 1 - self.ema_decay)

    def networks(self) -> dict[Weights, Network]:
        return {"raw": self.network, "ema": self.average} if self.average else {"raw": self.network}

    def divergence(self) -> Failure | None:
        """At the end of an epoch: where the loss or the weights stopped being finite, if they did."""
        # A sum is finite only if every term is, and is much cheaper to test.
        sums = [value.detach().sum() for value in (self.losses, *_floats(self.network))]
        if torch.stack(sums).isfinite().all():
            return None
        return not_finite(self.spec.method.name, self.epochs_done, self.losses.tolist())

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {
            "weights": self.network,
            "ema": self.average,
            "method": self.objective,
            "optimizer": self.optimizer,
            "method_optimizer": self.method_optimizer,
            "scaler": self.scaler,
            "observer": self.spec.observer,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        schedule = {"epochs_done": self.epochs_done, "step": self.epochs_done * self.steps_per_epoch + self.steps_done}
        parts = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        within_epoch = {"losses": self.losses, "reports": self.reports} if self.steps_done else {}
        return {"schedule": schedule, "seconds": self.seconds, **parts, **within_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._stateful_parts().items():
            if name != "scaler" or state[name]:  # a checkpoint from other hardware has no loss scale
                part.load_state_dict(state[name])
        self.epochs_done, self.steps_done = divmod(state["schedule"]["step"], self.steps_per_epoch)
        self.seconds = state["seconds"]
        if self.steps_done:
            self.losses.copy_(state["losses"])
            self.reports = {kind: mask.to(self.device) for kind, mask in state["reports"].items()}


def _backward_around(loss: Tensor, leaves: Sequence[Tensor], diverted: Sequence[tuple[Tensor, Tensor]]) -> None:
    """As `loss.backward()`, but each diverted parameter's gradient is added to its partner."""
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = torch.autograd.grad(loss, [*leaves, *(parameter for parameter, _ in diverted)], allow_unused=True)
    for leaf, gradient in zip(leaves, gradients, strict=False):
        leaf.grad = None if gradient is None else torch.empty_like(leaf).copy_(gradient)  # fused steps need its layout
    for (_, partner), gradient in zip(diverted, gradients[len(leaves) :], strict=True):
        if gradient is not None:
            partner.add_(gradient)


def _floats(network: nn.Module) -> list[Tensor]:
    return [value for value in (*network.parameters(), *network.buffers()) if value.is_floating_point()]
