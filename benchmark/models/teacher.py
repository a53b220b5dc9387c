"""A CLIP that a method consults by itself, at the image size that it was trained at."""

import dataclasses
from typing import Any

from ..base.errors import InputError
from ..recipes import build_recipe
from . import clip
from .backbone import MEAN, Backbone, describe_backbone, split_name
from .weights import OFFER


def describe_teacher(name: str, weights: str | None, download: bool, options: tuple[str, str]) -> Backbone:
    """Describe a frozen CLIP model at the image size that it was trained at, for `prepare` to return as "teacher".

    `options` are the names under which `--set` takes the model's name and its weights, for error messages.
    """
    if not clip.is_clip(name.lower()):
        raise InputError(f"{options[0]} is {name}, which is no CLIP. Name one, such as clip-vit-b-32.openai.")
    # Only the whole image's embedding is used, which every kind of features holds.
    changes = {"backbone": f"{name}:{MEAN}", "image_size": _trained_size(name.lower())}
    try:
        return describe_backbone(build_recipe("probe", changes=changes), weights, download)
    except InputError as error:  # its advice is for the recipe's backbone
        message = str(error).replace(OFFER, f"Give a local file with --set {options[1]}=FILE.")
        message = message.replace("--backbone", f"--set {options[0]}").replace("--weights", options[1])
        raise InputError(message.replace(", or 'none'", "")) from error


def image_encoder(backbone: Backbone) -> Any:
    """A frozen copy of open_clip's image encoder for a CLIP backbone, at the image size that it was trained at."""
    as_trained = dataclasses.replace(backbone, image_size=_trained_size(split_name(backbone.name)[0]))
    return as_trained.model(seed=0).visual.eval().requires_grad_(False)


def _trained_size(name: str) -> int:
    from .clip_catalogue import find_entry

    return find_entry(name).config["vision_cfg"]["image_size"]
