"""Sweeps and seeded trials: the values that each method is tried with."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.hashing import seed_for
from ..suites.description import MOST_TRIALS

Space = Mapping[str, Any]
"""For each name, a list of choices, or a (low, high) or (low, high, "log") range."""
_MOST_DIMENSIONS = 32


def check_space(owner: str, space: Space) -> None:
    if len(space) >= _MOST_DIMENSIONS:
        raise InputError(f"{owner} searches {len(space)} values, and the limit is {_MOST_DIMENSIONS - 1}.")
    for name, values in space.items():
        match values:
            case list() if values:
                continue
            case (int() | float() as low, int() | float() as high, *scale) if low < high and (
                not scale or (scale == ["log"] and low > 0)
            ):
                continue
        raise InputError(
            f"Bad search range {values!r} for {owner}.{name}. Give a list of choices, (low, high), or "
            '(low, high, "log") with low above 0.'
        )


def recipe_space(lr: float) -> Space:
    """What `--tune` and `--trials` search for every method alike."""
    return {"lr": (_rounded(lr / 10), _rounded(lr * 10), "log")}


def sweep(space: Space) -> list[dict[str, Any]]:
    """Every combination of the choices."""
    if (combinations := math.prod(map(len, space.values()))) > MOST_TRIALS:
        raise InputError(
            f"This sweep has {combinations:,} combinations, and the limit is {MOST_TRIALS:,}. Add --trials N."
        )
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


def trials(space: Space, defaults: Mapping[str, Any], count: int, seed: int) -> list[dict[str, Any]]:
    """The defaults, then evenly spread draws. More trials extend fewer, and the first names get the same draws in
    every space, so all methods try the same rates."""
    first = {
        name: values[0] if isinstance(values, list) and defaults[name] not in values else defaults[name]
        for name, values in space.items()
    }
    points = _points(seed, count - 1) if count > 1 else ()
    return [
        first,
        *({name: _pick(space[name], at) for name, at in zip(space, point, strict=False)} for point in points),
    ]


@functools.cache
def _points(seed: int, count: int) -> np.ndarray:
    from scipy.stats import qmc

    # Sobol points spread well in every dimension even when they are few.
    sequence = qmc.Sobol(2 * _MOST_DIMENSIONS, seed=np.random.default_rng(seed_for(seed, "trials")))
    return sequence.random_base2(max(count - 1, 0).bit_length())[:count]


def _pick(values: Any, at: float) -> Any:
    if isinstance(values, list):
        return values[int(at * len(values))]
    low, high, *scale = values
    value = low * (high / low) ** at if scale else low + (high - low) * at
    return round(value) if isinstance(low, int) and isinstance(high, int) else min(max(_rounded(value), low), high)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
