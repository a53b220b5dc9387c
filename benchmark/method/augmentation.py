"""`register_augmentation`, and what a method is told of a view."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..base.errors import InputError
from ..base.options import REQUIRED, parameters_of
from ..plugins.plugin import Plugin, Source
from ..plugins.registry import PluginRegistry, plugin_name

if TYPE_CHECKING:
    from torch import Tensor

Augment = TypeVar("Augment", bound=Callable[..., Any])


class Augmented(NamedTuple):
    """What an augmentation returns if it crops or flips, so that a method can tell where the view lies."""

    image: "Tensor"
    """The augmented image, uint8 [3, H, W]."""
    box: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    """The crop's left, top, right and bottom, as shares of the whole image."""
    flipped: bool = False
    """Whether the image was flipped from left to right, after the crop."""


class View(NamedTuple):
    """The network's outputs for one augmented view of a batch, as a loss gets them in `views`."""

    logits: "Tensor"
    """The logits, [B, C]."""
    maps: "Tensor | None"
    """The class maps, [B, C, H, W]. A method's own head has them only if it returns "maps"."""
    boxes: "Tensor"
    """Each image's crop, [B, 4], as in `Augmented`."""
    flipped: "Tensor"
    """Whether each image was flipped, [B]."""


AUGMENTATIONS = PluginRegistry[Plugin]("augmentation", "plbench.training.augmentations")


def register_augmentation(name: str) -> Callable[[Augment], Augment]:
    """Register a function that takes one uint8 image [3, S, S] and returns an image of any size, or an `Augmented`.

    The global generators of torch, NumPy and Python are seeded for each image and epoch. A function with an argument
    `seed` is given the seed instead.
    """
    name = plugin_name(name, "register_augmentation")

    def register(function: Augment) -> Augment:
        AUGMENTATIONS.add(Plugin(name=name, target=function, source=Source(find_augmentation(name, function))))
        return function

    return register


def find_augmentation(name: str, given: Any) -> Callable[..., Any]:
    """For the plugin `name`, which gives a registered augmentation's name, or a function."""
    function = AUGMENTATIONS.get(given).target if isinstance(given, str) else given
    is_function = callable(function) and not inspect.isclass(function)
    if not is_function or any(p.default is REQUIRED and p.name != "seed" for p in parameters_of(function)[1:]):
        raise InputError(f"{name}: an augmentation is a function of one image, and of `seed` if it asks for that.")
    return function
