"""What changes in a plan when a dataset holds feature vectors in place of images."""

import dataclasses

from ..base.errors import InputError
from ..method.interface import Method
from ..models.backbone import GIVEN_FEATURES
from ..recipes import Recipe
from .user_recipes import find_recipe


def on_features(recipe: Recipe, dataset: str, weights: object) -> Recipe:
    """A recipe for cached features, with the dataset's own in their place."""
    if not recipe.cache_features:
        raise InputError(
            f"The recipe {recipe.name} trains on pixels, and {dataset} holds feature vectors. Drop --recipe and any "
            "--set cache_features, or use --recipe cole-linear."
        )
    if weights or recipe.backbone not in (GIVEN_FEATURES, find_recipe(recipe.name).backbone):
        raise InputError(
            f"{dataset} holds feature vectors, which pass through no backbone. Drop --backbone and --weights."
        )
    return dataclasses.replace(recipe, backbone=GIVEN_FEATURES)


def pixels_needed(method: Method) -> str | None:
    """What a method needs that only images can give, if anything."""
    if method.raw_features or method.reserved & {"backbone", "teacher", "teacher_features"}:
        return "an image model of its own"
    if method.needs_strong_view or method.views:
        return "augmented views"
    return "feature maps" if method.needs_maps else None
