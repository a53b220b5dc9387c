"""`--sweep` and `--trials`: searches of one round, whose trials are all cells of the run."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.hashing import seed_for
from ..method.search_space import MOST_DIMENSIONS, Axis
from ..suites.description import MOST_TRIALS
from .search import Rounds, Search, Trial


def every_combination(search: Search, rounds: Rounds) -> list[Trial]:
    space = search.space
    if (combinations := math.prod(map(len, space.values()))) > MOST_TRIALS:
        raise InputError(
            f"This sweep has {combinations:,} combinations, and the limit is {MOST_TRIALS:,}. Add --trials N."
        )
    points = (dict(zip(space, values, strict=True)) for values in itertools.product(*space.values()))
    return [] if rounds else list(map(Trial, points))


def even_draws(search: Search, rounds: Rounds) -> list[Trial]:
    """The defaults, and then evenly spread draws. More trials extend fewer.

    The first names get the same draws in every space, so all methods try the same learning rates.
    """
    points = [
        {name: _value_at(Axis(span), share) for (name, span), share in zip(search.space.items(), shares, strict=False)}
        for shares in (_sobol(search.seed, search.budget - 1) if search.budget > 1 else ())
    ]
    return [] if rounds else list(map(Trial, [search.start, *points]))


@functools.cache
def _sobol(seed: int, count: int) -> np.ndarray:
    """These points spread well in every dimension even when they are few."""
    from scipy.stats import qmc

    sequence = qmc.Sobol(2 * MOST_DIMENSIONS, seed=np.random.default_rng(seed_for(seed, "trials")))
    return sequence.random_base2(max(count - 1, 0).bit_length())[:count]


def _value_at(axis: Axis, share: float) -> Any:
    if axis.is_choice:
        return axis.value(share * len(axis.span))
    return min(max(axis.value(share, log_digits=3), axis.span[0]), axis.span[1])
