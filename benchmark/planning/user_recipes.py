"""`register_recipe`: a user's recipe is another with some values changed."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..base.errors import InputError, unknown_name
from ..base.names import normalise
from ..method.augmentation import AUGMENTATIONS
from ..plugins.plugin import Plugin, Source
from ..plugins.registry import PluginRegistry, plugin_name
from ..recipes import RECIPES, Recipe, build_recipe


@dataclass(frozen=True, eq=False, kw_only=True)
class UserRecipe(Plugin):
    base: str
    """A built-in recipe."""
    values: Mapping[str, Any]


USER_RECIPES = PluginRegistry[UserRecipe]("recipe", __name__)


def register_recipe(name: str, *, base: str, **values: Any) -> None:
    """Register a copy of the recipe `base` with some values changed. The keywords are those that `--set` takes."""
    name, base = plugin_name(name, "register_recipe"), normalise(str(base))
    if name in RECIPES:
        raise InputError(f"The recipe name '{name}' is already taken by plbench. Give yours another name.")
    if base not in RECIPES:
        earlier = _registered(base)
        base, values = earlier.base, {**earlier.values, **values}
    build_recipe(base, changes=values)
    USER_RECIPES.add(UserRecipe(name=name, target=None, source=Source(), base=base, values=values))


def find_recipe(name: str, family: str = "", changes: Mapping[str, Any] | None = None) -> Recipe:
    """A built-in recipe or a user's, for a dataset family and with the user's changes."""
    if normalise(name) in RECIPES:
        recipe = build_recipe(name, family, changes)
    else:
        registered = _registered(name)
        recipe = build_recipe(registered.base, family, {**registered.values, **(changes or {})})
        recipe = dataclasses.replace(recipe, name=registered.name)
    return dataclasses.replace(recipe, augmentation=AUGMENTATIONS.get(recipe.augmentation).name)


def _registered(name: str) -> UserRecipe:
    if normalise(name) not in (known := USER_RECIPES.all()):
        raise unknown_name("recipe", name, [*RECIPES, *known], "Add your own with --plugin FILE.")
    return known[normalise(name)]
