"""Optimisers and schedules. A schedule is a function of the step, so the step is all of its state."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..recipes import Recipe

_RISING_SHARE = 0.2


def build_optimizer(kind: str, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """A fused optimiser whose state exists from the start, so that a stack can share it."""
    optimizer: torch.optim.Optimizer
    if kind == "sgd":
        optimizer, moments = torch.optim.SGD(groups, momentum=0.9, fused=True), ["momentum_buffer"]
    else:
        adam = torch.optim.AdamW if kind == "adamw" else torch.optim.Adam
        optimizer, moments = adam(groups, fused=True), ["exp_avg", "exp_avg_sq"]
    for parameter in (parameter for group in groups for parameter in group["params"]):
        optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
        if kind != "sgd":
            optimizer.state[parameter]["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
    return optimizer


def parameter_groups(
    recipe: Recipe, scaled: Iterable[tuple[Tensor, float]], decay: bool = True
) -> list[dict[str, Any]]:
    """Group (parameter, factor on the learning rate) pairs. Biases and norms are the parameters of one dimension."""
    groups: dict[tuple[float, bool], list[Tensor]] = {}
    for parameter, scale in scaled:
        decays = decay and (recipe.optimizer == "sgd" or recipe.decay_biases or parameter.ndim > 1)
        groups.setdefault((scale, decays), []).append(parameter)
    return [
        {"params": parameters, "peak_lr": recipe.lr * scale, "weight_decay": recipe.weight_decay * decays}
        for (scale, decays), parameters in groups.items()
    ]


def schedule_at(recipe: Recipe, step: int, steps_per_epoch: int) -> tuple[float, float]:
    """The factor on the peak learning rate, and the momentum. One-cycle is torch's OneCycleLR, which cycles both."""
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * step / (recipe.epochs * steps_per_epoch))) / 2, 0.9
    if recipe.schedule != "one-cycle":
        drops = sum(step // steps_per_epoch >= epoch for epoch in recipe.lr_drop_epochs)
        return 0.1**drops if recipe.schedule == "step" else 1.0, 0.9
    last = recipe.epochs * steps_per_epoch - 1
    peak = max(_RISING_SHARE * (last + 1) - 1, 0)
    if step < peak:
        distance, lowest = 1 - step / peak, 1 / 25
    else:
        distance, lowest = (step - peak) / max(last - peak, 1), 1 / 25e4
    height = (1 + math.cos(math.pi * distance)) / 2
    return lowest + (1 - lowest) * height, 0.95 - 0.1 * height


def apply_schedule(groups: Iterable[dict[str, Any]], factor: float, momentum: float) -> None:
    for group in groups:
        group["lr"] = group["peak_lr"] * factor
        if "betas" in group:
            group["betas"] = (momentum, group["betas"][1])
        else:
            group["momentum"] = momentum


def fused_step(
    kind: str, group: Mapping[str, Any], schedule: tuple[float, float], tensors: Mapping[str, Tensor]
) -> None:
    """The kernel that `build_optimizer`'s optimiser would run, without the Python that costs more than it does.

    `tensors` are the "values", their "gradients" and their state, whose "step" already counts this one.
    """
    values, gradients, (factor, momentum) = [tensors["values"]], [tensors["gradients"]], schedule
    common = {"lr": group["peak_lr"] * factor, "weight_decay": group["weight_decay"], "maximize": False}
    if kind == "sgd":
        plain: dict[str, Any] = {"dampening": 0.0, "nesterov": False, "is_first_step": False}
        torch._fused_sgd_(values, gradients, [tensors["momentum_buffer"]], momentum=momentum, **common, **plain)
    else:
        adam: Any = torch._fused_adamw_ if kind == "adamw" else torch._fused_adam_
        state: Any = [tensors["exp_avg"]], [tensors["exp_avg_sq"]], [], [tensors["step"]]
        adam(values, gradients, *state, beta1=momentum, beta2=0.999, eps=1e-8, amsgrad=False, **common)


def descend(optimizer: Any, recipe: Recipe, schedule: tuple[float, float], scaler: Any, parameters: Any) -> None:
    """One step on the gradients of `parameters`, which `scaler` has scaled."""
    if recipe.clip_norm:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, recipe.clip_norm)
    apply_schedule(optimizer.param_groups, *schedule)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
