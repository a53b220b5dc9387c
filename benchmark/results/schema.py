"""What a record holds, field for field, and what a run adds to it."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from .info import BackboneInfo, DatasetInfo, MaskInfo, MethodInfo, Origin, RecipeInfo
from .spec import CellSpec

VERSION = 3
SEARCHES_APART = 10**6 + 1
"""The seeds of one command's searches lie this far apart, which is past the largest `--tune-seed`."""

Status = Literal["done", "failed", "declined", "pruned"]
"""Only a trial of `--tune` is pruned: it was stopped as hopeless."""
Weights = Literal["raw", "ema"]
Metrics = dict[str, float | None]
"""In per cent. None, or NaN before it is stored, where a metric is not defined."""


class Fold(BaseModel):
    """The winning values of a cross-validation, trained without one fold and scored on it."""

    trial: str
    """The folder of the fold's trial, in `OUT/tuning/cells/`."""
    validation: dict[Weights, Metrics]
    """The validation scores on that fold, for the raw and the EMA weights."""


def search_name(seed: int | None, winner: int = 0) -> str:
    """From the search's seed, or else from its place among a method's winners in a file."""
    return f"winner {winner}" if seed is None else f"seed {seed}"


class Tuning(BaseModel):
    """The search that chose a cell's hyperparameters, under `--tune` or cross-validation."""

    search: str | None = None
    """Its name, which tells it from the method's other searches. The seeds that share it have the same values."""
    searches: int = 1
    """The value of `--searches`: seed `s` trains with the winner of search `s % searches`."""
    trials: int | None = None
    """The budget, in full-length trials. Null if the values were read from a file of winners."""
    seed: int | None = None
    """The seed of the search."""
    sweep: dict[str, list[Any]] = {}
    """The lists of values that `--sweep` gave in place of ranges."""
    validation_share: float | None = None
    """The share of training images that each trial held out."""
    tried: int | None = None
    """How many different sets of hyperparameters were tried."""
    steps: int | None = None
    """The training steps of all trials together."""
    trial: str | None = None
    """The folder in `OUT/tuning/cells/` of the winner's last trial, which holds its validation scores."""
    split: str | None = None
    """A hash that is equal for searches whose last trials had the same validation labels."""
    validation: dict[Weights, Metrics] = {}
    """The validation scores of that trial at its last epoch, or their mean over the `folds`."""
    folds: list[Fold] = []
    """The winner's scores on each fold, if it was cross-validated.

    The first fold is the images that a run with the same seed holds out.
    """
    is_baseline: bool = False
    """Whether this is a shortlist's baseline, which is recommended unless another method leads it by enough."""

    @property
    def tune_seed(self) -> int | None:
        """The value of `--tune-seed`, which the searches of one command share."""
        return None if self.seed is None else self.seed % SEARCHES_APART


class Variant(BaseModel):
    """How a cell of an ablation or of a sensitivity curve differs from a cell of the whole method."""

    kind: Literal["ablation", "sensitivity"]
    """Whether `--ablate` or `--sensitivity` asked for it."""
    whole: str = ""
    """The id of the whole method's cell, whose other values it has."""
    values: dict[str, Any]
    """The values that were changed, named as `--set` takes them."""
    label: str
    """Its row's name."""
    position: int
    """Its place among the method's variants in its command."""


class CellInfo(CellSpec):
    """A cell's spec, with what a reader wants to know about each part of it."""

    id: str
    """The hash of its spec, which ends the name of its folder."""
    dataset: DatasetInfo
    """The dataset."""
    mask: MaskInfo
    """The training labels that the setting left known, including those of validation images."""
    method: MethodInfo
    """The method and its hyperparameters."""
    recipe: RecipeInfo
    """The training configuration."""
    backbone: BackboneInfo
    """The backbone and its initial weights."""
    origin: Origin = Origin()
    """Where its inputs were."""

    @property
    def title(self) -> str:
        return f"{self.method.name} on {self.dataset.name}, {self.setting.title}, seed {self.seed}"

    def given_options(self, kind: Literal["dataset", "setting"]) -> dict[str, Any]:
        """The options of the dataset or the setting that the user gave."""
        options = self.dataset.options if kind == "dataset" else self.setting.options
        return {name: options[name] for name in options if name in self.origin.given.get(kind, options)}


class Description(CellInfo):
    """A cell as one run asks for it."""

    tuned: dict[str, Any] = {}
    """The hyperparameters that are chosen on validation, each with its range if it was drawn from one."""
    tuning: Tuning | None = None
    """The search that chose them before the cell ran, if one did. A variant has that of the whole method."""
    variant: Variant | None = None
    """What was changed, if it belongs to an ablation or a sensitivity curve and not to the main table."""

    @property
    def change(self) -> str:
        """Equal for the cells of one row of an ablation, or one point of a curve. Empty for any other cell."""
        return repr((self.variant.kind, self.method.name, self.variant.values)) if self.variant else ""

    @property
    def holds_out(self) -> bool:
        return bool(self.recipe.values.get("validation"))

    @property
    def has_validation(self) -> bool:
        """Of its own, or in the search that tuned it."""
        return self.holds_out or bool(self.tuning and self.tuning.trial)

    @property
    def folds(self) -> list[Fold]:
        return self.tuning.folds if self.tuning else []

    @property
    def tuned_values(self) -> dict[str, Any]:
        """This cell's value of each tuned name: `FIELD` for the recipe, `METHOD.OPTION` for the method."""
        return {
            name: self.method.options[name.rpartition(".")[2]] if "." in name else self.recipe.values[name]
            for name in sorted(self.tuned)
        }

    @property
    def fixed_options(self) -> dict[str, Any]:
        """The method's hyperparameters that the user changed, and did not tune."""
        changed = sorted(self.method.changed.items())
        return {name: value for name, value in changed if f"{self.method.name}.{name}" not in self.tuned}

    @property
    def fixed_recipe_changes(self) -> dict[str, Any]:
        return {name: value for name, value in self.recipe.changed.items() if name not in self.tuned}


class Evaluation(BaseModel):
    """The scores of one kind of weights after one epoch."""

    epoch: int
    """The epoch, counted from 0."""
    weights: Weights
    """Whether the raw weights or their EMA were evaluated."""
    test: Metrics
    """The test metrics by name, in per cent, with null for one that is not defined. Empty in a search's trial."""
    validation: Metrics = {}
    """The validation scores that selection rules read, such as `known_mAP`. Empty if there was no validation."""


class Cost(BaseModel):
    seconds: float | None = None
    """The time that the cell took. Cells that trained together split their time equally. Null in a pack."""
    steps: int
    """The number of training steps. It is 0 for a method that takes no gradient step."""


class Record(CellInfo):
    """A cell's spec and its outcome. Once the cell is done, its record is never written again."""

    status: Status
    """How the cell ended. "declined" means that the method does not apply, and "pruned" that a trial was stopped."""
    reason: str | None
    """Why the cell is not done, if it is not."""
    written: str
    """When the record was written, in ISO 8601 and UTC."""
    epochs: list[dict[str, Any]]
    """For each epoch: `epoch`, the training `loss`, and the `scalars` that the method reported.

    A method that reports masks adds `flipped` or `ignored`, the number of hidden labels that it took as positive or
    left out. `flipped_positives`, `ignored_positives` and `hidden_positives` count the true positives among those and
    among all hidden labels.
    """
    evaluations: list[Evaluation]
    """The scores after each evaluated epoch, for the raw and the EMA weights."""
    prior: list[float] | None = None
    """The mean predicted probability of each class, if another method may use this cell as its first stage."""
    environment: dict[str, Any] = {}
    """The versions of the software, the device, the number of processes and threads, and the precision.

    `loss` says whether the loss was batched.
    """
    cost: Cost | None = None
    """What the cell cost to train."""
    scores_bytes: int | None = None
    """The size of `scores.npz`, which shows whether that file was cut short."""
    label_files: list[str] = []
    """The files in `OUT/labels/` that hold the labels for its scores."""

    @property
    def is_solved(self) -> bool:
        """Whether it finished without a gradient step."""
        return self.cost is not None and not self.cost.steps


class Result(Record, Description):
    """A record as one run shows it. A cell that runs asked for in several roles gives a result for each."""

    # These are found as it is read, and are not stored.
    folder: Path = Field(default=Path(), exclude=True)
    pack: Path | None = Field(default=None, exclude=True)
    runs: frozenset[str] = Field(default=frozenset(), exclude=True)
    """The ids of the runs that ask for it in this role."""
    was_first_stage: bool = Field(default=False, exclude=True)
    """Whether it ran only as another cell's first stage. Tables leave those out."""
    conflict: str | None = Field(default=None, exclude=True)
    """How a copy in another folder disagrees with it."""
    cautions: list[str] = Field(default=[], exclude=True)
    """Sentences for a caption, on what reading it corrected, left out or found unfinished."""
    version: int = Field(default=VERSION, exclude=True)
    """Of the format, and so of the rules that it was scored by."""

    @property
    def is_metrics_only(self) -> bool:
        """Whether it comes from a pack that holds no scores."""
        return bool(self.pack) and not self.label_files

    def with_tuning(self, tuning: Tuning | None) -> Self:
        """A tuned cell trains on every image, so its winning trial's validation scores stand for its last epoch."""
        scores, last = tuning.validation if tuning else {}, self.recipe.values.get("epochs", 1) - 1
        evaluations = [
            item.model_copy(update={"validation": scores[item.weights]})
            if item.epoch == last and item.weights in scores
            else item
            for item in self.evaluations
        ]
        return self.model_copy(update={"tuning": tuning, "evaluations": evaluations})
