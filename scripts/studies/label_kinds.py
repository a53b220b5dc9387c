"""Five ways in which a real table lacks labels, applied to labels whose truth is known. 1 is present and -1 absent."""

from typing import Any

import numpy as np

KINDS = ("random", "bdl", "positives-only", "ten-to-one", "joined")


def generated(
    rng: np.random.Generator, rows: int, classes: int = 12, features: int = 32, noise: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Features and full labels. Classes differ in frequency and difficulty, and depend on each other."""
    inputs = rng.normal(size=(rows, features))
    directions = rng.normal(size=(features, classes)) + 0.5 * rng.normal(size=(features, 1))
    signal = inputs @ (directions / np.linalg.norm(directions, axis=0))
    unseen = rng.logistic(size=(rows, classes)) + 0.5 * rng.normal(size=(rows, 1))
    latent = rng.uniform(3, 6, classes) * signal + noise * unseen
    cuts = np.quantile(latent, 1 - rng.uniform(0.05, 0.3, classes), axis=0).diagonal()
    return inputs.astype(np.float32), np.where(latent > cuts, 1, -1).astype(np.int8)


def hide(kind: str, truth: np.ndarray, rng: np.random.Generator, blocks: Any = None) -> np.ndarray:
    """The labels that a table of this kind shows. `blocks` has the columns of each block."""
    blocks = np.array_split(np.arange(truth.shape[1]), 3) if blocks is None else blocks
    rates = {"random": (0.4, 0.4), "positives-only": (0.5, 0.0), "ten-to-one": (0.7, 0.07)}
    if kind in rates:
        return truth * (rng.random(truth.shape) < np.where(truth == 1, *rates[kind]))
    has_positive = np.stack([(truth[:, block] == 1).any(axis=1) for block in blocks], axis=1)
    # Sets of unequal size, each collected for its own classes. Leave out the rows that show none: see `collected`.
    weights = rng.uniform(1, 4, len(blocks)) if kind == "joined" else np.ones(len(blocks))
    chosen = (has_positive * weights / rng.exponential(size=has_positive.shape)).argmax(axis=1)
    is_kept = np.stack([np.isin(np.arange(truth.shape[1]), block) for block in blocks])[chosen]
    return truth * (is_kept & has_positive.any(axis=1, keepdims=True))


def collected(kind: str, truth: np.ndarray) -> np.ndarray:
    """Which rows such a table can have: no set that was collected for its classes has a photo of nothing."""
    return (truth == 1).any(axis=1) | (kind != "joined")
