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
from ..method.search_space import Space
from ..recipes import Recipe
from ..suites.description import Grid
from .assignments import Assignments
from .own_recipes import find_recipe

VALIDATION_SHARE = 0.2
"""Held out of a user's table and of any sweep or search, unless `--set validation` says otherwise."""
SHARED_BY_SEARCHES = ("backbone", "freeze", "image_size", "cache_features", "validation", "labelled_only")
"""The recipe values that decide the backbone or the training images, which `--tune` cannot vary."""


class Trial(NamedTuple):
    recipe: Recipe
    options: dict[str, Any]
    tuned: dict[str, Any]
    shared_recipe: dict[str, Any]
    """These two are as in `Cell`."""


class Trials:
    def __init__(self, grid: Grid, given: Assignments, swept: Assignments) -> None:
        self.grid, self.given, self.swept = grid, given, swept
        if grid.tune and grid.trials:
            raise InputError("--tune searches once, and --trials for each seed. Keep one.")
        if grid.tune_seed is not None and not grid.tune:
            raise InputError("--tune-seed would have no effect. Add --tune 16, or drop it.")
        if grid.winners and grid.sweep:
            raise InputError("The winners in the suite file replace a sweep. Drop --sweep, or add --tune 16.")

    def space(self, reader: DatasetReader, method: Method) -> tuple[Space, dict[str, Any]]:
        """The values to try for each name, and its default.

        A value that `--set` fixes is not searched, and choices from `--sweep` replace a declared range.
        """
        fixed, own = self.given.of(method), self.given.recipe_of(method)
        self._refuse_bad_sweep(method)
        base, defaults = self._recipe(reader, own), method.default_options(reader.family)
        of_recipe: dict[str, Any] = {
            name: [getattr(self._recipe(reader, {name: value}), name) for value in values]
            for name, values in self.swept.recipe.items()
        }
        of_method: dict[str, Any] = {
            name: [method.resolve_options(reader.family, {**fixed, name: value})[name] for value in values]
            for name, values in self.swept.of(method).items()
        }
        if self.grid.trials or self.grid.tune:
            # A method that takes no gradient step spends its trials on its own hyperparameters.
            rates = search_space.recipe_space(base.lr) if method.trains else {"lr": [base.lr]}
            of_recipe = {**({} if "lr" in self.given.recipe else rates), **of_recipe}
            of_method = {**{name: span for name, span in method.search.items() if name not in fixed}, **of_method}
        # A method's own value is a choice of one, so that it is ranked with the methods that search it.
        of_recipe |= {name: [getattr(base, name)] for name in of_recipe if name in own}
        space = of_recipe | {f"{method.name}.{name}": values for name, values in of_method.items()}
        start = {name: getattr(base, name) for name in of_recipe}
        return space, start | {f"{method.name}.{name}": defaults.get(name) for name in of_method}

    def of(self, reader: DatasetReader, method: Method, seed: int) -> list[Trial]:
        """With `--tune`, the one with the defaults, which a search will replace."""
        space, start = self.space(reader, method)
        if self.grid.trials or self.grid.tune:
            points = search_space.trials(space, start, self.grid.trials or 1, seed)
        else:
            points = search_space.sweep(space)
        tuned = {name: None if isinstance(values, list) else values for name, values in space.items()}
        return [self._trial(reader, method, point, tuned) for point in points]

    def validation_share(self, reader: DatasetReader) -> float:
        """Of the trials of `--tune`."""
        share = self._recipe(reader, {"validation": self.given.recipe.get("validation", VALIDATION_SHARE)}).validation
        if not share:
            raise InputError("--tune chooses on validation images. Drop --set validation=0.")
        return share

    def _trial(self, reader: DatasetReader, method: Method, point: Mapping[str, Any], tuned: dict[str, Any]) -> Trial:
        of_method = {name.rpartition(".")[2]: value for name, value in point.items() if "." in name}
        options = method.resolve_options(reader.family, self.given.of(method) | of_method)
        try_constructor(method, options)
        own = self.given.recipe_of(method)
        values = {name: value for name, value in point.items() if "." not in name and name not in own}
        shared, recipe = self._recipe(reader, values), self._recipe(reader, values | own)
        differing = {name: value for name, value in shared.all_values().items() if value != getattr(recipe, name)}
        return Trial(recipe, options, tuned, differing | {name: getattr(shared, name) for name in own if name in tuned})

    def _recipe(self, reader: DatasetReader, values: Mapping[str, Any]) -> Recipe:
        grid = self.grid
        name = grid.recipe or ("demo" if reader.name == BUILT_IN_DATASET else "probe")
        validates = (reader.is_table or grid.sweep or grid.trials) and not grid.winners
        given = {"validation": VALIDATION_SHARE} if validates else {}
        given |= self.given.recipe
        if grid.tune:  # only its trials hold images out
            given["validation"] = 0.0
        return find_recipe(name, reader.family, {**given, **values})

    def _refuse_bad_sweep(self, method: Method) -> None:
        both = self.swept.recipe.keys() & self.given.recipe.keys()
        if both := both | (self.swept.of(method).keys() & self.given.of(method).keys()):
            raise InputError(f"{min(both)} is in both --set and --sweep. Keep one.")
        if own := self.swept.recipe_of(method):
            raise InputError(f"A recipe value is swept for all methods alike. Write --sweep {min(own)}=... instead.")
        if "validation" in self.swept.recipe:
            raise InputError("The validation share cannot be swept: it is what judges a sweep. Give it with --set.")
        if fixed := self.swept.recipe.keys() & {"labelled_only", "validation_split"}:
            raise InputError(f"{min(fixed)} cannot be swept: it changes the training images. Give it with --set.")
        if self.grid.tune and (shared := self.swept.recipe.keys() & SHARED_BY_SEARCHES):
            raise InputError(f"--tune cannot vary {min(shared)}. Give it with --set, and run once for each value.")


def try_constructor(method: Method, options: Mapping[str, Any]) -> None:
    """A constructor refuses a bad combination of values with InputError. Its other errors belong to its cells."""
    setup = Setup(np.zeros((2, 2), np.int8))
    for build, device in ((Objective, "cpu"), (build_head, "meta")):
        try:
            with torch.random.fork_rng(devices=[]), torch.device(device), torch.enable_grad():
                build(method, options, setup)
        except InputError:
            raise
        except (Exception, SystemExit):
            continue
