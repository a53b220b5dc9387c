"""A method as the runner sees it: its pieces, and the names that each may ask for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ..base.errors import unknown_name
from ..base.options import REQUIRED, resolve
from ..plugins.plugin import Plugin
from ..results.info import Shown
from .about import About

if TYPE_CHECKING:
    from torch import Tensor

STEP_NAMES = frozenset(
    {"epoch", "step", "indices", "report", "logits_strong", "logits_ema", "features", "views"}
    | {"outputs", "head", "mixing_weights"}
)
CUSTOM_STEP_NAMES = frozenset(
    {"epoch", "step", "indices", "report", "inputs_strong", "network", "network_ema", "optimizer"}
)
"""Those of a `training_step`."""
SETUP_NAMES = frozenset(
    {"num_classes", "num_images", "num_features", "num_epochs", "num_steps", "class_names", "train_labels"}
    | {"initial_bias", "prior", "prepared", "backbone", "teacher", "teacher_features", "scaled_per_image"}
    | {"annotation"}
)
CUSTOM_SETUP_NAMES = frozenset({"new_network", "new_optimizer"})
PLANNING_NAMES = frozenset({"class_names", "backbone", "download"})
OPTIONAL_NAMES = frozenset({"step", "num_steps", "logits_ema", "features", "views", "annotation"})
"""An argument with one of these names and a default is a hyperparameter."""
HOOKS = ("before_epoch", "after_epoch", "after_step")
MASK_REPORTS = ("ignored", "flipped")

Report = Callable[..., None]
"""The type of a loss's argument `report`, which logs the numbers that it is given as keywords.

`ignored=` and `flipped=` take masks [B, C] of the unknown labels that the loss left out, or took as positive.
"""
Outputs = Mapping[str, "Tensor"]
"""A network's tensors for a batch, with a row for each image: "logits", and whatever else its head returns."""
Scan = Callable[..., Iterable[tuple["Tensor", "Tensor", Outputs]]]
"""The type of a hook's argument `scan`, which passes over the unaugmented training images in eval mode.

It yields each batch's indices, labels and outputs. Given a tensor of indices, it passes over only those images. With
`weights="ema"` it uses the EMA network.
"""


@dataclass(frozen=True)
class Piece:
    """A function or class of a method."""

    target: Any
    keys: Mapping[str, str]
    """For each argument beyond its tensors, the hyperparameter or the reserved name that fills it."""

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {argument: values[key] for argument, key in self.keys.items() if key in values}

    def renamed(self, names: Mapping[str, str]) -> "Piece":
        return Piece(self.target, {argument: names.get(key, key) for argument, key in self.keys.items()})


@dataclass(frozen=True, eq=False, kw_only=True)
class Method(Plugin):
    constructor: Piece | None
    """Of the loss, if that is a module."""
    step: Piece
    head: Piece | None
    pooling: Piece | None
    mixing: Piece | None
    preparations: tuple[Piece, ...]
    reduction: Literal["sum", "mean"]
    search: Mapping[str, Any]
    dataset_defaults: Mapping[str, Mapping[str, Any]]
    bias: bool
    weight_option: str | None
    """The hyperparameter that multiplies the loss, if it has one."""
    composable: bool
    trains: bool
    first_stage: str | None
    revision: int
    about: About
    views: Mapping[str, Callable[..., Any]]
    pooled: bool
    raw_features: bool
    pixels: bool
    mixable: bool
    owns_step: bool
    parts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For a combination: each part's hyperparameters, and what they are called here."""
    summary_of_parts: str = ""

    @property
    def shown(self) -> Shown:
        about = self.about
        summary = self.summary_of_parts or self.summary
        return Shown(title=self.title or self.name, url=about.url, cite=about.cite, summary=summary)

    @property
    def needs_maps(self) -> bool:
        return not self.pooled if self.head else self.pooling is not None or "views" in self.reserved

    @property
    def scores_by_names(self) -> bool:
        """Whether a pretrained model's reading of the class names gives its logits their scale, which no loss moves."""
        reads_names = self.head and "backbone" in self.head.keys and self.about and self.about.outside_pretraining
        return bool(reads_names) and not self.trains

    @property
    def needs_strong_view(self) -> bool:
        return bool({"logits_strong", "inputs_strong"} & self.reserved)

    @property
    def extra_outputs(self) -> list[str]:
        """What its network gives beside the logits."""
        wanted = {"features": self.owns_step or "features" in self.reserved, "maps": "views" in self.reserved}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def default_options(self, family: str) -> dict[str, Any]:
        defaults = {name: option.default for name, option in self.options.items() if option.default is not REQUIRED}
        return {**defaults, **self.dataset_defaults.get(family, {})}

    def resolve_options(self, family: str, given: Mapping[str, Any]) -> dict[str, Any]:
        values = {**self.dataset_defaults.get(family, {}), **given}
        for name, option in self.options.items():
            if option.default is REQUIRED and name not in values and values.keys() <= self.options.keys():
                known = CUSTOM_STEP_NAMES | CUSTOM_SETUP_NAMES if self.owns_step else STEP_NAMES
                fix = f"If it is a hyperparameter, it has no default. Give it a value: --set {self.name}.{name}=VALUE."
                raise unknown_name(f"argument of {self.name}:", name, known | SETUP_NAMES, fix)
        return resolve(self.name, self.options, values)
