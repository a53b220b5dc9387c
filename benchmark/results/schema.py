"""What a record holds. These classes are its JSON, field for field, and check it when it is read."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from ..base.console import format_setting

Status = Literal["done", "failed", "declined", "pruned"]
"""Only a trial of `--tune` is pruned: it was stopped as hopeless."""
Weights = Literal["raw", "ema"]
Metrics = dict[str, float | None]
"""In per cent. None, or NaN before it is stored, where a metric is not defined."""


class LabelCounts(BaseModel):
    """How many labels of each kind a label matrix holds."""

    positives: int
    """The number of labels that are known to be present."""
    negatives: int
    """The number of labels that are known to be absent."""
    unknown: int
    """The number of unknown labels."""
    images_without_positive: int
    """The number of images with no known positive."""

    @property
    def known_share(self) -> float:
        known = self.positives + self.negatives
        return known / (known + self.unknown)


class Shown(BaseModel):
    """How tables name a method, and where they send a reader for its paper."""

    title: str
    """The method's name in tables and plots."""
    url: str = ""
    """The address of its paper, or empty."""
    cite: str = ""
    """The BibTeX key of its paper, or empty."""
    summary: str = ""
    """What the method does, in a sentence."""


class DatasetInfo(BaseModel):
    name: str
    """The registered name, or the name that was made from a table's file name."""
    title: str | None = None
    """The dataset's name in tables, if it has another."""
    hash: str
    """A hash of the class names, the images' content, the labels and any groups of images."""
    options: dict[str, Any]
    """The value of each of the dataset's options."""
    classes: int
    """The number of classes."""
    train_images: int
    """The number of training images, including any that are held out for validation."""
    test_images: int
    """The number of test images."""
    test_labels: LabelCounts
    """Counts of the test labels."""
    official: bool | None
    """Whether the splits have the publisher's sizes. Null for data that has no official sizes."""
    notes: list[str]
    """What a reader of the results should know about the data. Captions show these notes."""
    groups: str | None = None
    """A hash of the groups of classes that get their own mAP."""
    floor: float | None = None
    """The test mAP of a model that knows only how frequent each class is."""


class SettingInfo(BaseModel):
    name: str
    """The setting's name, such as `bdl`."""
    proportion: float | None
    """The share of labels kept. Null for a setting that takes no proportion."""
    options: dict[str, Any]
    """The value of each of the setting's options."""
    source: str | None
    """The fingerprint of the setting's code. Null for a built-in setting."""

    @property
    def title(self) -> str:
        return format_setting(self.name, self.proportion)


class MaskInfo(LabelCounts):
    hash: str
    """A hash of the training labels that stay known."""
    validation_images: int
    """The number of training images that are held out for validation."""
    notes: list[str]
    """What a reader of the results should know about the mask."""
    blocks: str | None = None
    """A hash of the blocks of classes that the mask was drawn from, if it used any."""
    validation_note: str | None = None
    """A sentence that names the classes that the validation labels cannot score, if there are any."""


class MethodInfo(BaseModel):
    name: str
    """The method's name, such as `apl` or `sr+apl`."""
    shown: Shown | None = None
    """How tables present the method."""
    revision: int
    """The method's revision. Raising it makes its cells train again."""
    source: str | None
    """The fingerprint of the method's code. Null for a built-in method, whose revision stands for its code."""
    options: dict[str, Any]
    """The value of each hyperparameter."""
    changed: dict[str, Any]
    """The hyperparameters that differ from their defaults, and the recipe values set for this method alone.

    Those of a first stage are named `STAGE.OPTION`.
    """
    first_stage: str | None
    """The id of the cell that was trained as its first stage, if it has one."""
    first_stage_version: list[list[Any]]
    """The revision and the fingerprint of each earlier stage."""
    declares_search: bool
    """Whether the method declares hyperparameters to tune."""
    cached_strong_views: bool
    """Whether it trained on a few cached strong views of each image, instead of new ones in each epoch."""
    prepared: str | None
    """A hash of what the method read when the grid was planned, such as word vectors."""
    notes: list[str]
    """What a reader of its scores must be told, such as an approximation."""
    verified: str | None
    """What the tests compare the method with: "authors' code", "equations" or "unverified". Null if not declared."""
    outside_pretraining: bool
    """Whether the method uses a model that was trained on more than ImageNet, such as CLIP."""


class RecipeInfo(BaseModel):
    name: str
    """The recipe's name, such as `probe`."""
    values: dict[str, Any]
    """The recipe values that the cell trained with. A few are left out while they have their defaults."""
    changed: dict[str, Any]
    """The values in which the grid differs from the recipe of this name."""
    shared: dict[str, Any] = {}
    """For each value set for this method alone, as by `--set apl.lr=1e-3`, the value that the other methods have."""
    source: str | None = None
    """A hash of the user's own recipe and augmentation, if there is one."""

    @property
    def shared_values(self) -> dict[str, Any]:
        return self.values | self.shared


class BackboneInfo(BaseModel):
    name: str
    """The backbone's name, or `features` for a dataset of feature vectors."""
    weights_file: str | None
    """The file that its weights were loaded from, if any."""
    weights_hash: str
    """A hash of its initial weights, or a fixed word if none were loaded."""


class Origin(BaseModel):
    """The paths and flags that a cell was planned with, for planning it again. No part of its identity."""

    out: str | None = None
    """The results folder. It lets a copy of the project find its own files."""
    table: str | None = None
    """The path of the user's table, if the dataset is one."""
    data_root: str | None = None
    """The value of `--data-root`."""
    weights: str | None = None
    """The value of `--weights`."""
    label_values: str | None = None
    """The value of `--label-values`."""
    skip_bad_images: bool = False
    """Whether `--skip-bad-images` was given."""
    plugins: list[str] = []
    """The plugins' files and modules."""
    given: dict[str, list[str]] = {}
    """Under "dataset" and "setting", the names of the options that the user gave."""


class Fold(BaseModel):
    """The winning values of a cross-validation, trained without one fold and scored on it."""

    trial: str
    """The folder of the fold's trial, in `OUT/tuning/cells/`."""
    validation: dict[Weights, Metrics]
    """The validation scores on that fold, for the raw and the EMA weights."""


class Tuning(BaseModel):
    """Where the values of a cell that was tuned once came from."""

    search: str | None = None
    """The id of the search."""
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
    is_floor: bool = False
    """Whether this is a shortlist's baseline, which is recommended unless another method leads it by enough."""


class Description(BaseModel):
    """The part of a record that is known before training."""

    id: str
    """A hash of everything that defines the result. It ends the name of the cell's folder."""
    requested: bool
    """False for a cell that ran only as another cell's first stage. Tables leave those out."""
    dataset: DatasetInfo
    """The dataset."""
    setting: SettingInfo
    """The setting that hid the training labels."""
    mask: MaskInfo
    """The training labels that the setting left known, including those of validation images."""
    seed: int
    """The seed of the mask, the validation split, the initial weights and the batches."""
    tuned: dict[str, Any]
    """The hyperparameters that are chosen on validation, each with its range if it was drawn from one."""
    method: MethodInfo
    """The method and its hyperparameters."""
    recipe: RecipeInfo
    """The training configuration."""
    backbone: BackboneInfo
    """The backbone and its initial weights."""
    training_revision: int
    """The revision of plbench's training code. Raising it makes every cell train again."""
    origin: Origin = Origin()
    """The paths and flags that the cell was planned with, so that it can be trained again. They are not in its id."""
    tuning: Tuning | None = None
    """The search that chose the hyperparameters, under `--tune` or cross-validation. Otherwise null."""

    @property
    def title(self) -> str:
        return f"{self.method.name} on {self.dataset.name}, {self.setting.title}, seed {self.seed}"

    @property
    def has_validation(self) -> bool:
        return bool(self.recipe.values["validation"] or (self.tuning and self.tuning.trial))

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

    def given_options(self, kind: Literal["dataset", "setting"]) -> dict[str, Any]:
        """The options of the dataset or the setting that the user gave."""
        options = self.dataset.options if kind == "dataset" else self.setting.options
        return {name: options[name] for name in options if name in self.origin.given.get(kind, options)}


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
    seconds: float
    """The time that the cell took. Cells that trained together split their time equally."""
    steps: int
    """The number of training steps. It is 0 for a method that takes no gradient step."""


class Record(Description):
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

    `loss` and `compiles_losses` say whether the loss was batched or compiled.
    """
    cost: Cost | None = None
    """What the cell cost to train."""
    scores_bytes: int | None = None
    """The size of `scores.npz`, which shows whether that file was cut short."""
    label_files: list[str] = []
    """The files in `OUT/labels/` that hold the labels for its scores. Version 1 kept those in `scores.npz`."""

    # These say where it was read from, and are not stored.
    folder: Path = Field(default=Path(), exclude=True)
    pack: Path | None = Field(default=None, exclude=True)
    conflict: str | None = Field(default=None, exclude=True)
    """How a copy in another folder disagrees with it."""
    cautions: list[str] = Field(default=[], exclude=True)
    """Sentences for a caption, on what reading it corrected or left out."""
    version: int = Field(default=2, exclude=True)
    """Of the format, and so of the rules that it was scored by."""

    @property
    def is_solved(self) -> bool:
        """Whether it finished without a gradient step."""
        return self.cost is not None and not self.cost.steps

    def take_tuning(self, tuning: Tuning) -> None:
        """It trained on every image, so the winning trial's validation scores stand for its last epoch."""
        self.tuning = tuning
        for evaluation in self.evaluations:
            if tuning.validation and evaluation.epoch == self.recipe.values["epochs"] - 1:
                evaluation.validation = tuning.validation.get(evaluation.weights, {})


Result = Record
"""A record as a run shows it."""
