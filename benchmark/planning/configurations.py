"""What each method is tried with: `--set`, `--sweep` and `--trials` as recipes and hyperparameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..base.errors import InputError
from ..data.dataset import BUILT_IN_DATASET, DatasetReader
from ..method.interface import Method
from ..method.search_space import Point, Space, recipe_space
from ..recipes import Recipe, fitted_to
from ..suites.description import Grid
from .assignments import Assignments
from .building import Configuration, stages_of, try_constructor
from .search import Search
from .sweeps import even_draws, every_combination
from .user_recipes import find_recipe

VALIDATION_SHARE = 0.2
"""Held out of a user's table and of any sweep or search, unless `--set validation` says otherwise."""
SHARED_BY_SEARCHES = (
    *("backbone", "freeze", "image_size", "cache_features"),
    *("augmentation", "validation", "labelled_only"),
)
"""The recipe values that decide the backbone or the training images, which `--tune` cannot vary."""


class Configurations:
    def __init__(self, grid: Grid, given: Assignments, swept: Assignments) -> None:
        self.grid, self.given, self.swept = grid, given, swept
        if grid.tune and grid.trials:
            raise InputError("--tune and --trials are two ways to search. Keep one.")
        for flag, value in (("--tune-seed", grid.tune_seed), ("--searches", grid.searches)):
            if value is not None and not grid.tune:
                raise InputError(f"{flag} would have no effect. Add --tune 16, or drop it.")
        if grid.winners and grid.sweep:
            raise InputError("The winners in the suite file replace a sweep. Drop --sweep, or add --tune 16.")

    def space(self, reader: DatasetReader, method: Method) -> tuple[Space, Point]:
        """The values to try for each name, and its default.

        A value that `--set` fixes is not searched, and choices from `--sweep` replace a declared range.
        """
        fixed, for_it_alone = self.given.of(method), self.given.recipe_of(method)
        self._refuse_bad_sweep(method)
        base, defaults = self._recipe(reader, for_it_alone), method.default_options(reader.family)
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
            rates = recipe_space(base.lr) if method.trains else {"lr": [base.lr]}
            of_recipe = {**({} if "lr" in self.given.recipe else rates), **of_recipe}
            of_method = {**{name: span for name, span in method.search.items() if name not in fixed}, **of_method}
        # A method's own value is a choice of one, so that it is ranked with the methods that search it.
        of_recipe |= {name: [getattr(base, name)] for name in of_recipe if name in for_it_alone}
        space = of_recipe | {f"{method.name}.{name}": values for name, values in of_method.items()}
        start = {name: getattr(base, name) for name in of_recipe}
        return space, start | {f"{method.name}.{name}": defaults.get(name) for name in of_method}

    def of(self, reader: DatasetReader, method: Method, seed: int) -> list[Configuration]:
        """With `--tune`, the one with the defaults, which a search will replace."""
        grid, (space, defaults) = self.grid, self.space(reader, method)
        proposer = even_draws if grid.trials or grid.tune else every_combination
        trials = Search(space, defaults, proposer, grid.trials or 1, seed).next_trials([])
        tuned = {name: None if isinstance(values, list) else values for name, values in space.items()}
        return [self._configuration(reader, method, trial.values, tuned) for trial in trials]

    def fitted_to_table(self, configuration: Configuration, method: Method, images: int) -> Configuration:
        """A table may have any size. The trials of a sweep must not differ in more than it varies."""
        if "batch_size" in self.swept.recipe:
            return configuration
        unfitted, for_it_alone = configuration.recipe, self.given.recipe_of(method)
        shared = fitted_to(
            dataclasses.replace(unfitted, **configuration.shared_recipe),
            max(1, round(images * (1 - unfitted.validation))),
            {*self.given.recipe, *self.swept.recipe},
        )
        kept = {name: getattr(unfitted, name) for name in {*for_it_alone, *configuration.shared_recipe}}
        recipe = dataclasses.replace(shared, **kept)
        return configuration._replace(
            recipe=recipe, shared_recipe=_shared(shared, recipe, for_it_alone, configuration.tuned)
        )

    def validation_share(self, reader: DatasetReader) -> float:
        """Of the trials of `--tune`."""
        share = self._recipe(reader, {"validation": self.given.recipe.get("validation", VALIDATION_SHARE)}).validation
        if not share:
            raise InputError("--tune chooses on validation images. Drop --set validation=0.")
        return share

    def _configuration(
        self, reader: DatasetReader, method: Method, point: Point, tuned: dict[str, Any]
    ) -> Configuration:
        of_method = {name.rpartition(".")[2]: value for name, value in point.items() if "." in name}
        options = method.resolve_options(reader.family, self.given.of(method) | of_method)
        try_constructor(method, options)
        for_it_alone = self.given.recipe_of(method)
        values = {name: value for name, value in point.items() if "." not in name and name not in for_it_alone}
        shared, recipe = self._recipe(reader, values), self._recipe(reader, values | for_it_alone)
        stage_options = {stage.name: self.given.of(stage) for stage in stages_of(method)[1:]}
        return Configuration(recipe, options, tuned, _shared(shared, recipe, for_it_alone, tuned), stage_options)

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
        if for_it_alone := self.swept.recipe_of(method):
            fix = f"Write --sweep {min(for_it_alone)}=... instead."
            raise InputError(f"A recipe value is swept for all methods alike. {fix}")
        if "validation" in self.swept.recipe:
            raise InputError("The validation share cannot be swept: it is what judges a sweep. Give it with --set.")
        if fixed := self.swept.recipe.keys() & {"labelled_only", "validation_split"}:
            raise InputError(f"{min(fixed)} cannot be swept: it changes the training images. Give it with --set.")
        if self.grid.tune and (shared := self.swept.recipe.keys() & SHARED_BY_SEARCHES):
            raise InputError(f"--tune cannot vary {min(shared)}. Give it with --set, and run once for each value.")


def _shared(
    shared: Recipe, recipe: Recipe, for_it_alone: Mapping[str, Any], tuned: Mapping[str, Any]
) -> dict[str, Any]:
    """What the other methods have, wherever one method's `recipe` has a value to itself."""
    return {
        name: value
        for name, value in shared.values().items()
        if value != getattr(recipe, name) or (name in for_it_alone and name in tuned)
    }
