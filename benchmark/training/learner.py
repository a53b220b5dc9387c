"""One cell in training: its weights, their EMA, its method's state and its optimiser."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import Decline
from ..base.hashing import seed_for
from ..method.augmentation import View
from ..method.interface import Outputs
from ..method.objective import Objective
from ..models.network import Network
from ..results.schema import Weights
from .building import SolvedOn, build_network, lr_scales, solve_head
from .contract import Failure, LearnerSpec, Step, contained, method_failure
from .custom_step import Optimizer, StepContext, WholeBatchNetwork
from .hardware import autocast, is_out_of_memory, reseed
from .optimizer import apply_schedule, build_optimizer, descend, parameter_groups, schedule_at
from .recompute import recompute_activations
from .reports import Reports
from .streams import Batch, Need, Stream, Summary

Gradients = Sequence[tuple[Tensor, Tensor]]
"""Parameters, each with a tensor that takes its gradient."""
_EMA = " logits of the EMA"
"""Among a network's outputs. No head has such a name."""
NEEDS_EMA = "it needs the EMA of the weights, which this recipe does not keep; use --set ema_decay=auto"


class Learner:
    def __init__(self, spec: LearnerSpec, stream: Stream, solved_on: SolvedOn | None = None) -> None:
        self.spec, self.recipe, self.ranks, self.device = spec, spec.recipe, stream.ranks, stream.device
        self.stream, self.need, self.labels = stream, Need.of(spec.method), spec.labels
        self.steps_per_epoch = stream.steps_per_epoch
        self.precision = torch.float32 if self.recipe.cache_features and not spec.method.head else stream.precision
        self.epochs_done, self.seconds = 0, 0.0
        self.steps_done = 0
        """Of the epoch after those that are done."""
        self.failure: Failure | None = None
        self.losses = torch.zeros(self.steps_per_epoch, device=self.device)
        self.reports = Reports(self.labels.shape, self.steps_per_epoch, self.device)
        self.loss_path = "alone"
        """How its loss is run, for the record."""
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == torch.float16)
        if self.recipe.ema_decay is None and {"logits_ema", "network_ema"} & spec.method.reserved:
            raise Decline(NEEDS_EMA)
        if spec.method.views and self.recipe.cache_features:
            raise Decline("its own views need images, and this recipe caches features; use --set cache_features=false")

        reseed(seed_for(stream.spec.seed, "method"), self.device)
        prior = None if spec.setup.prior is None else spec.setup.prior.to(self.device)
        taught = functools.partial(stream.teacher_features, spec.setup.teacher) if spec.setup.teacher else None
        is_scaled = self.recipe.standardise == "per-image" and not self.need.raw
        setup = dataclasses.replace(spec.setup, prior=prior, teacher_features=taught, scaled_per_image=is_scaled)
        self.step_context: StepContext | None = None
        if spec.method.owns_step:
            build, classes = functools.partial(build_network, spec, setup, stream), self.labels.shape[1]
            context = StepContext(
                self.recipe, self.ranks, self.precision, self.scaler, self.steps_per_epoch, classes, build
            )
            setup = dataclasses.replace(setup, new_network=context.new_network, new_optimizer=context.new_optimizer)
            self.step_context = context
        self.objective = Objective(spec.method, spec.options, setup).to(self.device)
        self.network = build_network(spec, setup, stream)
        head: Any = self.network.head
        if hasattr(head, "summarise") and not spec.method.extra_outputs:
            self.need = self.need._replace(summary=Summary((type(head), id(setup.prepared)), head.summarise))
        solved_on = {} if solved_on is None else solved_on
        self.seconds += solve_head(self.network, stream, spec, self.need.in_scoring, self.objective.loss, solved_on)
        self.ema_decay = self.recipe.ema_decay_for(self.recipe.epochs * self.steps_per_epoch)
        self.ema = None if self.ema_decay is None else copy.deepcopy(self.network).requires_grad_(False).eval()
        self._float_places = {name: _float_places(network) for name, network in self.networks().items()}
        self._forward: Any = self.network
        for network in self.all_networks():
            if spec.recompute and network.stages and network is not self.ema:
                recompute_activations(network.stages)

        self.scales = lr_scales(self.network, self.recipe, self.labels.shape[1])
        groups = parameter_groups(self.recipe, self.scales)
        self.optimizer: Any = build_optimizer(self.recipe.optimizer, groups) if spec.method.trains else None
        lr_scale = float(getattr(self.objective.loss, "lr_scale", 1))
        scales = [(parameter, lr_scale) for parameter in self.objective.parameters() if parameter.requires_grad]
        groups = parameter_groups(self.recipe, scales, decay=False)
        is_needed = groups and not self.step_context
        self.method_optimizer = build_optimizer(self.recipe.optimizer, groups) if is_needed else None

    @property
    def is_linear(self) -> bool:
        """Whether all that follows the backbone is a linear classifier on the cohort's own batch."""
        method = self.spec.method
        return not (method.head or method.mixing or method.extra_outputs or "logits_ema" in method.reserved)

    def join_ranks(self) -> None:
        """Separate from construction, which may fail on one rank: all ranks must call this together."""
        is_ours_to_step = self.spec.method.trains and not self.step_context
        self._forward = self.ranks.wrap(self.network) if is_ours_to_step else self.network
        if self.recipe.compile and self.network.stages:
            self._forward = torch.compile(self._forward)

    def schedule(self, step: Step) -> tuple[float, float]:
        return schedule_at(self.recipe, step.number, self.steps_per_epoch)

    @contextmanager
    def guarded(self, others_may_wait: Callable[[Exception], bool] = lambda error: False) -> Iterator[None]:
        """Around a method's code. An error on any rank fails this cell on all, unless they could never hear of it."""
        try:
            with contained():
                yield
        except Exception as error:
            if self.ranks.size > 1 and others_may_wait(error):
                raise
            self.failure = method_failure(error)
        self.failure = self.ranks.first(self.failure)

    def train_step(self, step: Step) -> None:
        """Each rank runs the network on its share of the batch, and the loss on the whole batch.

        So the backward pass has two halves: the loss's, down to the gathered outputs, and then the network's.
        """
        if self.step_context:
            return self._custom_step(self.step_context, step)
        views, inputs, labels = self.need.view_count, step.inputs[self.need], step.labels[id(self.labels)]
        if self.need.unmixed:
            inputs = self.ranks.gather(inputs.unflatten(0, (views, -1)), len(step.indices))
        with self.guarded(lambda error: self.device.type == "cuda"):  # where BatchNorm is synchronised
            if self.need.unmixed:
                inputs, labels = self._mixed(inputs, step)
            outputs = self._outputs(inputs, step)
        if self.failure:
            return
        gathered = {
            name: self.ranks.gather(value, len(step.indices)).requires_grad_(value.requires_grad)
            for name, value in outputs.items()
        }
        # A loss may use the head's parameters directly. DDP must see those gradients with the others, and not before.
        parameters = [] if self.network.head is None else self.network.head.parameters()
        head = [(parameter, torch.zeros_like(parameter)) for parameter in parameters if parameter.requires_grad]
        with self.guarded():
            self.backpropagate_loss(gathered, labels, step, head)
        if self.failure:
            return
        self._backpropagate_network(outputs, gathered, head)
        descend(self.optimizer, self.recipe, self.schedule(step), self.scaler, self.network.parameters())
        self._update_ema()

    def _custom_step(self, context: StepContext, step: Step) -> None:
        views = step.inputs[self.need].unflatten(0, (self.need.view_count, -1))
        # One layout on any number of ranks, since random numbers that are drawn like a tensor follow its layout.
        layout = torch.channels_last if views.ndim == 5 else torch.contiguous_format
        inputs, *strong = (view.clone(memory_format=layout) for view in self.ranks.gather(views, len(step.indices)))
        context.begin_step(step.number, step.network_seed, step.loss_seed)
        with self.guarded(is_out_of_memory):
            loss = self.objective.training_step(
                inputs,
                step.labels[id(self.labels)].clone(),
                **self._offered(step) | {"indices": step.indices.clone()},
                inputs_strong=strong[0] if strong else None,
                network=WholeBatchNetwork(self.network, context),
                network_ema=self.ema and WholeBatchNetwork(self.ema, context),
                optimizer=Optimizer(context, self.recipe, self.scales, self.optimizer),
            )
            self.losses[step.number % self.steps_per_epoch] = loss.detach()
            self._update_ema()

    def _offered(self, step: Step) -> dict[str, Any]:
        """To a loss, and to a method's own step."""
        report = functools.partial(self.reports.add, step.number, step.first_position)
        return {"epoch": step.epoch, "step": step.number, "indices": step.indices, "report": report}

    def _outputs(self, inputs: Tensor, step: Step) -> dict[str, Tensor]:
        """This rank's, each [views, B, ...]."""
        views = self.need.view_count
        reseed(step.network_seed, self.device)
        with autocast(self.device, self.precision):
            outputs = {name: value.unflatten(0, (views, -1)) for name, value in self._forward(inputs).items()}
            if self.ema and "logits_ema" in self.spec.method.reserved:
                with torch.no_grad():
                    outputs[_EMA] = self.ema(inputs[: len(inputs) // views])["logits"][None]
        return outputs

    def _backpropagate_network(self, outputs: Outputs, gathered: Outputs, head: Gradients) -> None:
        """From this rank's share of the gradients in `gathered`, and the head's own, which are equal on all ranks."""
        roots = []
        for name, output in outputs.items():
            if output.requires_grad:
                whole = gathered[name].grad
                roots.append((output, torch.zeros_like(output) if whole is None else self.ranks.gradient_share(whole)))
        tensors, gradients = zip(*roots, *head, strict=True)
        torch.autograd.backward(tensors, self.scaler.scale(list(gradients)))

    def _mixed(self, whole: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """From the batch [views, B, ...]: this rank's share of its mixtures, past the frozen stages, and all labels."""
        reseed(seed_for(step.loss_seed, "mixing"), self.device)
        weights, labels = self.objective.mix(step.labels[id(self.labels)])
        mixed = (self.ranks.rows_of(weights).to(whole.dtype) @ whole.flatten(2)).view(-1, *whole.shape[2:])
        mixed = mixed.contiguous(memory_format=torch.channels_last) if mixed.ndim == 4 else mixed
        return self.stream.run_frozen(mixed), labels

    def backpropagate_loss(self, outputs: Outputs, labels: Tensor, step: Step, head: Gradients = ()) -> None:
        """Take the loss of `outputs`, each [views, B, ...], and update the method's own parameters.

        `head` takes the gradients of the head's parameters, which DDP must not see yet.
        """
        reseed(step.loss_seed, self.device)
        weak, *others = outputs["logits"].unbind()
        loss = self.objective(
            weak,
            labels,
            **self._offered(step),
            logits_strong=others[0] if self.need.strong_view else None,
            logits_ema=outputs[_EMA][0] if _EMA in outputs else None,
            views=self._views(outputs, step) if self.need.geometry else None,
            outputs={name: value[0] for name, value in outputs.items() if name not in ("logits", _EMA)},
            head=self.network.head,
        )
        if not loss.requires_grad:
            raise TypeError("the loss has no gradient; with nothing to learn from, return 0 * logits.sum()")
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

    def _views(self, outputs: Outputs, step: Step) -> dict[str, View]:
        """Cached features are of the whole image."""
        if (self.need, "geometry") in step.inputs:
            geometry = self.ranks.gather(step.inputs[self.need, "geometry"], len(step.indices)).clone()
        else:
            geometry = torch.zeros(1, len(step.indices), 5, device=self.device)
            geometry[..., 2:4] = 1
        places = [0, *range(1 + self.need.strong_view, self.need.view_count)]
        return {
            name: View(
                outputs["logits"][at], outputs["maps"][at] if "maps" in outputs else None, crops[:, :4], crops[:, 4] > 0
            )
            for name, at, crops in zip(["weak", *self.spec.method.views], places, geometry, strict=True)
        }

    def rescaled(self, loss: Tensor, logits: Tensor) -> Tensor:
        """Under SGD a summed loss would diverge at the learning rate that the others share."""
        method = self.spec.method
        is_too_large = self.recipe.optimizer == "sgd" and method.reduction == "sum" and not method.weight_option
        return loss / (logits.shape[-2] * logits.shape[-1]) if is_too_large else loss

    def _update_ema(self) -> None:
        if self.ema and self.ema_decay is not None:
            with torch.no_grad():
                torch._foreach_lerp_(self._floats("ema"), self._floats("raw"), 1 - self.ema_decay)

    def _floats(self, weights: Weights) -> list[Tensor]:
        return [table[name] for table, name in self._float_places[weights]]

    def all_networks(self) -> list[Network]:
        """With those of a method that owns its step, which are never scored."""
        return [*self.networks().values(), *(self.step_context.networks if self.step_context else ())]

    def networks(self) -> dict[Weights, Network]:
        return {"raw": self.network, "ema": self.ema} if self.ema else {"raw": self.network}

    def predict(self, weights: Weights, batch: Batch) -> Outputs:
        """For a batch of plain images, from a network that is in eval mode."""
        with torch.no_grad(), autocast(self.device, self.precision):
            return self.networks()[weights](batch.inputs[self.need.in_scoring])

    def is_finite(self) -> bool:
        """Whether the epoch's losses and the weights are."""
        # A sum is finite only if every term is, and is much cheaper to test.
        sums = [value.detach().sum() for value in (self.losses, *self._floats("raw"))]
        return bool(torch.stack(sums).isfinite().all())

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {
            "weights": self.network,
            "ema": self.ema,
            "method": self.objective,
            "optimizer": self.optimizer,
            "method_optimizer": self.method_optimizer,
            "own_optimizers": self.step_context,
            "scaler": self.scaler,
            "observer": self.spec.observer,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        schedule = {"epochs_done": self.epochs_done, "step": self.epochs_done * self.steps_per_epoch + self.steps_done}
        parts = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        within_epoch = {"losses": self.losses, "reports": self.reports.masks, "scalars": self.reports.scalars}
        return {"schedule": schedule, "seconds": self.seconds, **parts, **(within_epoch if self.steps_done else {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._stateful_parts().items():
            if name != "scaler" or state[name]:  # a checkpoint from other hardware has no loss scale
                part.load_state_dict(state[name])
        self.epochs_done, self.steps_done = divmod(state["schedule"]["step"], self.steps_per_epoch)
        self.seconds = state["seconds"]
        if self.steps_done:
            self.losses.copy_(state["losses"])
            self.reports.load(state["reports"], state.get("scalars", {}))


def _backward_around(loss: Tensor, leaves: Sequence[Tensor], diverted: Gradients) -> None:
    """As `loss.backward()`, but each diverted parameter's gradient is added to its partner."""
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = torch.autograd.grad(loss, [*leaves, *(parameter for parameter, _ in diverted)], allow_unused=True)
    for leaf, gradient in zip(leaves, gradients, strict=False):
        leaf.grad = None if gradient is None else torch.empty_like(leaf).copy_(gradient)  # fused steps need its layout
    for (_, partner), gradient in zip(diverted, gradients[len(leaves) :], strict=True):
        if gradient is not None:
            partner.add_(gradient)


def _float_places(network: nn.Module) -> list[tuple[Any, str]]:
    """Where its weights and buffers are kept. Walking it at each step is slow, and a head may replace a buffer."""
    tables = [table for module in network.modules() for table in (module._parameters, module._buffers)]
    places = {
        id(value): (table, name)
        for table in tables
        for name, value in table.items()
        if value is not None and value.is_floating_point()
    }
    return list(places.values())
