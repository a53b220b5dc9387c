"""A CLIP that a method consults beside the recipe's backbone."""

from ..base.errors import InputError
from ..recipes import build_recipe
from . import clip
from .backbone import MEAN, Backbone, describe_backbone
from .weights import OFFER


def describe_teacher(name: str, weights: str | None, download: bool, options: tuple[str, str]) -> Backbone:
    """Describe a frozen CLIP model at the image size that it was trained at, for `prepare` to return as "teacher".

    `options` are the names under which `--set` takes the model's name and its weights, for error messages.
    """
    if not clip.is_clip(name.lower()):
        raise InputError(f"{options[0]} is {name}, which is no CLIP. Name one, such as clip-vit-b-32.openai.")
    from .clip_catalogue import find_entry

    # Only the whole image's embedding is used, which every kind of features holds.
    changes = {"backbone": f"{name}:{MEAN}", "image_size": find_entry(name.lower()).config["vision_cfg"]["image_size"]}
    try:
        return describe_backbone(build_recipe("probe", changes=changes), weights, download)
    except InputError as error:  # its advice is for the recipe's backbone
        message = str(error).replace(OFFER, f"Give a local file with --set {options[1]}=FILE.")
        message = message.replace("--backbone", f"--set {options[0]}").replace("--weights", options[1])
        raise InputError(message.replace(", or 'none'", "")) from error
