"""The networks and optimisers of a method that owns its training step.

Such a method still knows nothing of ranks. Every rank runs its step on the whole batch. Inside it, a network runs on
the rank's share and gathers the outputs, and an optimiser averages the ranks' gradients.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import unknown_name
from ..base.hashing import seed_for
from ..models.network import Network
from ..recipes import Recipe
from .building import lr_scales
from .hardware import autocast, reseed
from .optimizer import build_optimizer, descend, parameter_groups, schedule_at
from .ranks import Ranks

_OPTIMIZER_VALUES = ("optimizer", "lr", "weight_decay", "schedule", "lr_drop_epochs", "clip_norm")


@dataclass(eq=False)
class StepContext:
    """What one cell's networks and optimisers share."""

    recipe: Recipe
    ranks: Ranks
    precision: torch.dtype
    scaler: torch.amp.GradScaler
    steps_per_epoch: int
    classes: int
    build: Callable[[int], Network]
    networks: list[Network] = field(default_factory=list)
    optimizers: list["Optimizer"] = field(default_factory=list)
    """Those that the method made."""
    step: int = 0
    _seeds: tuple[int, int] = (0, 0)
    _passes: int = 0

    def new_network(self) -> "WholeBatchNetwork":
        with torch.random.fork_rng(devices=[]):
            self.networks.append(self.build(len(self.networks) + 1))
        return WholeBatchNetwork(self.networks[-1], self)

    def new_optimizer(self, trained: nn.Module | Iterable[Tensor], **values: Any) -> "Optimizer":
        for name in values.keys() - set(_OPTIMIZER_VALUES):
            raise unknown_name("argument of new_optimizer:", name, _OPTIMIZER_VALUES)
        recipe = self.recipe.with_values(values)
        if isinstance(trained, WholeBatchNetwork):
            scales = lr_scales(trained.network, recipe, self.classes)
        else:
            parameters = trained.parameters() if isinstance(trained, nn.Module) else trained
            scales = [(parameter, 1.0) for parameter in parameters if parameter.requires_grad]
        self.optimizers.append(Optimizer(self, recipe, scales))
        return self.optimizers[-1]

    def begin_step(self, number: int, network_seed: int, loss_seed: int) -> None:
        self.step, self._seeds, self._passes = number, (network_seed, loss_seed), 0
        reseed(loss_seed, self.ranks.device)

    def run(self, network: Network, inputs: Tensor) -> dict[str, Tensor]:
        """Dropout draws from the rank's own seed. Afterwards all ranks draw alike again."""
        (network_seed, loss_seed), passes = self._seeds, self._passes
        self._passes += 1
        reseed(seed_for(network_seed, passes) if passes else network_seed, self.ranks.device)
        with autocast(self.ranks.device, self.precision):
            outputs = network(_Share.apply(inputs, self.ranks) if self.ranks.size > 1 else inputs)
        reseed(seed_for(loss_seed, passes), self.ranks.device)
        if self.ranks.size == 1:
            return outputs
        return {name: _Gather.apply(value, self.ranks, len(inputs)) for name, value in outputs.items()}

    def state_dict(self) -> dict[str, Any]:
        return {str(number): wrapper.optimizer.state_dict() for number, wrapper in enumerate(self.optimizers)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for number, wrapper in enumerate(self.optimizers):
            wrapper.optimizer.load_state_dict(state[str(number)])


class WholeBatchNetwork(nn.Module):
    """From a whole batch's inputs to its "logits", its "features" and whatever else a head gives."""

    def __init__(self, network: Network, context: StepContext) -> None:
        super().__init__()
        self.network, self._context = network, context

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return self._context.run(self.network, inputs)


class Optimizer:
    def __init__(
        self, context: StepContext, recipe: Recipe, scales: Sequence[tuple[Tensor, float]], built: Any = None
    ) -> None:
        self._context, self._recipe, self._scales, self._built = context, recipe, scales, built

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Built at first use, by when the method's parameters have moved to the device."""
        if self._built is None:
            self._built = build_optimizer(self._recipe.optimizer, parameter_groups(self._recipe, self._scales))
        return self._built

    def step(self, loss: Tensor) -> None:
        """One step down the gradient of `loss`, for this optimiser's parameters alone, on the recipe's schedule."""
        context, parameters = self._context, [parameter for parameter, _ in self._scales]
        # Another optimiser's loss may share this one's graph.
        context.scaler.scale(loss).backward(inputs=parameters, retain_graph=True)
        context.ranks.average([parameter.grad for parameter in parameters if parameter.grad is not None])
        schedule = schedule_at(self._recipe, context.step, context.steps_per_epoch)
        descend(self.optimizer, self._recipe, schedule, context.scaler, parameters)


class _Share(torch.autograd.Function):
    """This rank's rows of a batch. Its backward pass is whole too, for a method that perturbs its inputs."""

    @staticmethod
    def forward(context: Any, whole: Tensor, ranks: Ranks) -> Tensor:
        context.ranks, context.rows = ranks, len(whole)
        return ranks.rows_of(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.ranks.gather(gradient[None], context.rows)[0] / context.ranks.size, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, ranks: Ranks, rows: int) -> Tensor:
        context.ranks = ranks
        return ranks.gather(part[None], rows)[0].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.ranks.gradient_share(gradient[None])[0], None, None
