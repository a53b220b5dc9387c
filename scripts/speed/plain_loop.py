"""Training as published scripts do it. One cell at a time, a per-item DataLoader, PIL and float32.

It has plbench's model, data, steps, losses and metrics, and every core, so only the sharing and the plumbing differ.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from plbench.method.objective import Objective, Setup
from plbench.planning.cells import Cell
from plbench.results.metrics import evaluate


class Items(Dataset[tuple[Tensor, Tensor, int]]):
    def __init__(self, load: Callable[[int], Tensor], labels: Any) -> None:
        self.load, self.labels = load, torch.from_numpy(labels).float()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor, int]:
        return self.load(row), self.labels[row], row


def photo_loader(cell: Cell, paths: Sequence[str], flip: bool) -> Callable[[int], Tensor]:
    from torchvision import transforms

    steps = [
        transforms.Resize([cell.recipe.image_size] * 2),
        transforms.RandomHorizontalFlip(0.5 * flip),
        transforms.ToTensor(),
        transforms.Normalize(cell.backbone.mean, cell.backbone.std),
    ]
    transform = transforms.Compose(steps)
    return lambda row: transform(Image.open(paths[row]).convert("RGB"))


def train_cell(
    cell: Cell, frozen: nn.Module, trained: nn.Module, train: Items, test: Items, loaders: int, device: torch.device
) -> float:
    """Returns the last mAP. Selective is given a prior, and so is spared its first stage."""
    recipe = cell.recipe
    frozen, trained = frozen.to(device).eval(), trained.to(device)
    prior = torch.zeros(train.labels.shape[1], device=device)
    objective = Objective(cell.method, cell.options, Setup(cell.mask.labels, prior)).to(device)
    batches = DataLoader(train, recipe.batch_size, shuffle=True, num_workers=loaders)
    steps = recipe.epochs * len(batches)
    *weights, class_bias = trained.parameters()
    groups: list[dict[str, Any]] = [{"params": weights}, {"params": [class_bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay)
    rates = [recipe.lr, recipe.lr * recipe.bias_lr_scale]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=steps, pct_start=0.2)
    average, decay, score = copy.deepcopy(trained).eval(), recipe.ema_decay_for(steps) or 0, 0.0
    for epoch in range(recipe.epochs):
        trained.train()
        for inputs, labels, rows in batches:
            with torch.no_grad():
                features = frozen(inputs.to(device))
            loss = objective(trained(features), labels.to(device), epoch=epoch, indices=rows.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            for old, new in zip(average.state_dict().values(), trained.state_dict().values(), strict=True):
                if old.is_floating_point():
                    old.lerp_(new, 1 - decay)
        if (epoch + 1) % recipe.evaluate_every == 0 or epoch + 1 == recipe.epochs:
            trained.eval()
            with torch.no_grad():
                shared = (
                    frozen(inputs.to(device))
                    for inputs, _, _ in DataLoader(test, recipe.batch_size, num_workers=loaders)
                )
                logits = [[network(features).cpu().numpy() for network in (average, trained)] for features in shared]
            for pieces in zip(*logits, strict=True):
                score = evaluate(np.concatenate(pieces), cell.data.dataset.test.labels)["mAP"]
    return score
