"""Recipes: everything about training that is the same for all methods."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from .base.errors import InputError, unknown_name
from .base.names import normalise
from .base.options import Count, NonNegative, Option, Positive, PositiveCount, resolve

Fraction = Annotated[float, Field(ge=0, lt=1)]
SMALL_NETWORK = "small-cnn"
PHOTO_BACKBONE = "clip-vit-b-32.openai"
"""That of `probe` on a user's own photos."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str

    backbone: str
    freeze: Annotated[str, Field(pattern=r"^(all|(none|stem|stage[1-9][0-9]*)(\+statistics)?)$")] = "none"
    """The last frozen part. With "+statistics", the BatchNorms that train keep their pretrained means and variances."""
    cache_features: bool = False
    cached_strong_views: PositiveCount = 3
    standardise: bool | Literal["per-image"] = True
    """Centre cached or given features, and divide them by one standard deviation. "per-image" also undoes differences
    of unit between columns, and gives all images about one length."""
    image_size: Annotated[int, Field(ge=8, le=4096)]
    augmentation: str
    batch_size: PositiveCount
    validation: Fraction = 0.0
    validation_split: Literal["seeded", "cole"] = "seeded"
    labelled_only: bool = False
    """Leave out the training images that have no known label."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool = False

    # Cells share their batches if the fields above are equal. One that changes the batches must go above.
    epochs: Annotated[int, Field(ge=1, le=1_000_000)]
    evaluate_every: PositiveCount = 1
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: Positive
    backbone_lr_scale: NonNegative = 1.0
    last_stage_lr_scale: NonNegative | None = None
    bias_lr_scale: NonNegative = 1.0
    weight_decay: NonNegative
    decay_biases: bool = False
    """Whether Adam and AdamW decay biases and norms too, as SGD always does."""
    schedule: Literal["one-cycle", "cosine", "step", "constant"] = "one-cycle"
    lr_drop_epochs: tuple[Count, ...] = (15, 20)
    clip_norm: Positive | None = None
    dropout: Fraction = 0.0
    initial_bias: float = 0.0
    zero_head: bool = True
    """Whether the classifier's weights start at zero on a wholly frozen backbone."""
    ema_decay: Fraction | Literal["auto"] | None = "auto"

    def __post_init__(self) -> None:
        if self.cache_features and (self.freeze, self.augmentation) != ("all", "none"):
            raise InputError(
                f"Cached features need freeze=all and augmentation=none, not {self.freeze} and {self.augmentation}. "
                "Add --set cache_features=false, or use --recipe finetune."
            )
        if self.standardise == "per-image" and not self.cache_features:  # it has no effect, so it makes no other cell
            object.__setattr__(self, "standardise", True)

    @property
    def stream(self) -> tuple[Any, ...]:
        """The values that cells must have in common to share their batches."""
        return tuple(getattr(self, name) for name in RECIPE_OPTIONS[: RECIPE_OPTIONS.index("epochs")])

    @property
    def is_light(self) -> bool:
        """Whether a step is too small to gain from a second thread."""
        return self.cache_features or self.image_size <= 32

    def values(self) -> dict[str, Any]:
        """The values that define a result."""
        return {name: getattr(self, name) for name in RECIPE_OPTIONS if name != "compile"}

    def with_values(self, changes: Mapping[str, Any]) -> "Recipe":
        """The changes are checked and converted as those of `--set` are."""
        options = {field.name: Option(getattr(self, field.name), field.type) for field in _FIELDS}
        return Recipe(name=self.name, **resolve("", options, changes))

    def ema_decay_for(self, steps: int) -> float | None:
        """With "auto", the EMA spans about the last tenth of training."""
        return min(0.9997, max(0.0, 1 - 10 / steps)) if self.ema_decay == "auto" else self.ema_decay


_FIELDS = [field for field in dataclasses.fields(Recipe) if field.name != "name"]
RECIPE_OPTIONS = tuple(field.name for field in _FIELDS)

_COLE = Recipe(
    name="cole-finetune",
    backbone="resnet50.tv_in1k",
    image_size=448,
    augmentation="flip",
    batch_size=16,
    validation=0.2,
    validation_split="cole",
    epochs=10,
    optimizer="adam",
    lr=1e-5,
    weight_decay=0.0,
    schedule="constant",
    ema_decay=None,
)
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            name="demo",
            backbone=SMALL_NETWORK,
            image_size=32,
            augmentation="flip",
            batch_size=32,
            precision="float32",
            epochs=10,
            evaluate_every=2,
            lr=1e-2,
            weight_decay=1e-2,
            initial_bias=-2.0,
        ),
        Recipe(
            name="probe",
            backbone="resnet18.a1_in1k",
            freeze="all",
            cache_features=True,
            standardise="per-image",
            image_size=224,
            augmentation="none",
            batch_size=128,
            epochs=30,
            evaluate_every=3,
            lr=3e-4,
            # Centred features cannot shift all logits at once, and each loss wants them at another level.
            bias_lr_scale=100.0,
            weight_decay=1.0,
            initial_bias=-2.0,
        ),
        Recipe(
            name="finetune",
            backbone="resnet50.a1_in1k",
            # On small images, the statistics of the batches cost many points, which a short run does not win back.
            freeze="stage2+statistics",
            image_size=224,
            augmentation="flip",
            batch_size=32,
            epochs=10,
            lr=1e-2,
            backbone_lr_scale=0.03,
            bias_lr_scale=30.0,
            weight_decay=1e-2,
            initial_bias=-2.0,
        ),
        Recipe(
            name="bdl-paper",
            backbone="tresnet_l.miil_in1k",
            image_size=448,
            augmentation="autoaugment",
            batch_size=128,
            epochs=30,
            optimizer="adam",
            lr=1.2e-4,
            weight_decay=1e-4,
            ema_decay=0.9997,
        ),
        Recipe(
            name="sr-st-paper",
            backbone="resnet101.tv_in1k",
            freeze="stage1",
            image_size=448,
            augmentation="flip",
            batch_size=32,
            epochs=20,
            optimizer="sgd",
            lr=0.01,
            backbone_lr_scale=0.1,
            last_stage_lr_scale=0.5,
            weight_decay=1e-4,
            schedule="step",
            ema_decay=0.9997,
        ),
        Recipe(
            name="sst-paper",
            backbone="resnet101.tv_in1k",
            freeze="stage3",
            image_size=448,
            augmentation="flip",
            batch_size=8,
            epochs=20,
            optimizer="adam",
            lr=1e-5,
            weight_decay=5e-4,
            decay_biases=True,
            schedule="step",
            lr_drop_epochs=(10,),
            ema_decay=None,
        ),
        dataclasses.replace(
            _COLE,
            name="cole-linear",
            freeze="all",
            cache_features=True,
            standardise=False,
            augmentation="none",
            epochs=25,
            lr=1e-3,
            zero_head=False,
        ),
        _COLE,
        dataclasses.replace(_COLE, name="large-loss-paper", lr=1e-4, backbone_lr_scale=0.1),
    )
}
SUMMARIES = {
    "demo": "A small network trained from scratch.",
    "probe": "A linear head on the cached features of a frozen pretrained backbone.",
    "finetune": "The later stages of a pretrained backbone, for your own data.",
    "bdl-paper": "The protocol of Shen et al. (2024), block-diagonal labels.",
    "sr-st-paper": "The protocol of Wang et al. (2023), SR-ST.",
    "sst-paper": "The learning rate and schedule of SST, HST and SARB, with no random crop.",
    "cole-linear": "The protocol of Cole et al. (2021) for a linear classifier on fixed features.",
    "cole-finetune": "The protocol of Cole et al. (2021) for training end to end.",
    "large-loss-paper": "The protocol of Kim et al. (2022, 2023), Large Loss and BoostLU.",
}
_DATASET_VALUES: dict[tuple[str, str], dict[str, Any]] = {
    ("bdl-paper", "voc"): {"lr": 4e-5},
    ("sr-st-paper", "voc"): {"epochs": 25},
}
_LENGTHS = {"probe": (120, 6_000, 32), "finetune": (300, 20_000, 16)}
"""The fewest and the most steps that a recipe should take on a user's table, and its smallest batch."""
_LEAST_EPOCHS, _MOST_STRETCH, _EVALUATIONS = 5, 4, 10


def fitted_to(recipe: Recipe, images: int, given: Collection[str]) -> Recipe:
    """`recipe` for so many training images of a table, leaving the values that were `given`.

    Few images get smaller batches first, since methods count their own schedules in epochs. Many get fewer epochs.
    """
    if recipe.name not in _LENGTHS or "epochs" in given:
        return recipe
    (least_steps, most_steps, least_batch), batch, epochs = _LENGTHS[recipe.name], recipe.batch_size, recipe.epochs
    while "batch_size" not in given and batch > least_batch and epochs * math.ceil(images / batch) < least_steps:
        batch //= 2
    steps = math.ceil(images / batch)
    epochs = min(max(epochs, math.ceil(least_steps / steps)), _MOST_STRETCH * epochs)
    epochs = max(min(epochs, most_steps // steps), _LEAST_EPOCHS)
    every = recipe.evaluate_every if "evaluate_every" in given else max(1, epochs // _EVALUATIONS)
    return dataclasses.replace(recipe, batch_size=batch, epochs=epochs, evaluate_every=every)


def build_recipe(name: str, family: str = "", changes: Mapping[str, Any] | None = None) -> Recipe:
    """The named recipe for a dataset family, with the user's changes."""
    if normalise(name) not in RECIPES:
        raise unknown_name("recipe", name, RECIPES)
    base = dataclasses.replace(RECIPES[normalise(name)], **_DATASET_VALUES.get((normalise(name), family), {}))
    recipe = base.with_values(changes or {})
    if base.name == "bdl-paper" and "lr" not in (changes or {}):  # the paper scales its learning rate with the batch
        return dataclasses.replace(recipe, lr=base.lr * (recipe.batch_size / base.batch_size))
    return recipe


def changed_values(recipe: Recipe, named_after: Recipe) -> dict[str, Any]:
    return {name: value for name, value in recipe.values().items() if value != getattr(named_after, name)}
