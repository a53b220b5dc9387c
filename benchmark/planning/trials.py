"""What each method is tried with: `--set`, `--sweep` and `--trials` as recipes and hyperparameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.errors import InputError
from ..data.dataset import BUILT_IN_DATASET, DatasetReader
from ..method import search_space
from ..method.interface import Method
from ..method.objective import Objective, Setup, build_head
from ..recipes import Recipe, build_recipe
from ..suites.description import Grid
from .assignments import Assignments

VALIDATION_SHARE = 0.2
"""Held out of a user's table and of any sweep, unless `--set validation` says otherwise."""


class Trial(NamedTuple):
    recipe: Recipe
    options: dict[str, Any]
    tuned: dict[str, Any]
    """As `Cell.tuned`."""


class Tuning:
    def __init__(self, grid: Grid, given: Assignments, swept: Assignments) -> None:
        self.grid, self.given, self.swept = grid, given, swept

    def _recipe(self, reader: DatasetReader, tuned: Mapping[str, Any]) -> Recipe:
        name = self.grid.recipe or ("demo" if reader.name == BUILT_IN_DATASET else "probe")
        validates = reader.is_table or self.grid.sweep or self.grid.trials
        defaults = {"validation": VALIDATION_SHARE} if validates else {}
        return build_recipe(name, reader.family, {**defaults, **self.given.recipe, **tuned})

    def _refuse_bad_sweep(self, method: Method) -> None:
        both = self.swept.recipe.keys() & self.given.recipe.keys()
        if both := both | (self.swept.of(method).keys() & self.given.of(method).keys()):
            raise InputError(f"{min(both)} is in both --set and --sweep. Keep one.")
        if "validation" in self.swept.recipe:
            raise InputError("The validation share cannot be swept: it is what judges a sweep. Give it with --set.")
        if "labelled_only" in self.swept.recipe:
            raise InputError("labelled_only cannot be swept: it changes the training images. Give it with --set.")

    def trials(self, reader: DatasetReader, method: Method, seed: int) -> list[Trial]:
        """A value that `--set` fixes is not searched, and choices from `--sweep` replace a declared range."""
        fixed, prefix = self.given.of(method), f"{method.name}."
        self._refuse_bad_sweep(method)
        base, defaults = self._recipe(reader, {}), method.default_options(reader.family)
        of_recipe = {
            name: [getattr(self._recipe(reader, {name: value}), name) for value in values]
            for name, values in self.swept.recipe.items()
        }
        of_method = {
            name: [method.resolve_options(reader.family, {**fixed, name: value})[name] for value in values]
            for name, values in self.swept.of(method).items()
        }
        if self.grid.trials:
            of_recipe = {**({} if "lr" in self.given.recipe else search_space.recipe_space(base.lr)), **of_recipe}
            of_method = {**{name: span for name, span in method.search.items() if name not in fixed}, **of_method}
        space = {**of_recipe, **{prefix + name: values for name, values in of_method.items()}}
        start = {**base.values(), **{prefix + name: defaults.get(name) for name in of_method}}
        points = (
            search_space.trials(space, start, self.grid.trials, seed) if self.grid.trials else search_space.sweep(space)
        )
        tuned = {name: None if isinstance(values, list) else values for name, values in space.items()}
        result = []
        for point in points:
            options = method.resolve_options(
                reader.family, {**fixed, **{name: point[prefix + name] for name in of_method}}
            )
            _try_constructor(method, options)
            result.append(Trial(self._recipe(reader, {name: point[name] for name in of_recipe}), options, tuned))
        return result


def _try_constructor(method: Method, options: Mapping[str, Any]) -> None:
    """A constructor refuses a bad combination of values with InputError. Its other errors belong to its cells."""
    setup = Setup(np.zeros((2, 2), np.int8))
    for build, device in ((Objective, "cpu"), (build_head, "meta")):
        try:
            with torch.random.fork_rng(devices=[]), torch.device(device):
                build(method, options, setup)
        except InputError:
            raise
        except Exception:
            continue
