"""What a record says about each part of its spec: the dataset, mask, method, recipe and backbone."""

from typing import Any

from pydantic import BaseModel

from .spec import BackboneSpec, DatasetSpec, MaskSpec, MethodSpec, RecipeSpec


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


class DatasetInfo(DatasetSpec):
    title: str | None = None
    """The dataset's name in tables, if it has another."""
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


class MaskInfo(LabelCounts, MaskSpec):
    validation_images: int
    """The number of training images that are held out for validation."""
    notes: list[str]
    """What a reader of the results should know about the mask."""
    blocks: str | None = None
    """A hash of the blocks of classes that the mask was drawn from, if it used any."""
    validation_note: str | None = None
    """A sentence that names the classes that the validation labels cannot score, if there are any."""


class Imported(BaseModel):
    """What is known of another program's scores. Its backbone and tuning are as the user stated them."""

    tuning: str
    """How its hyperparameters and its epoch were chosen."""
    threshold: float | None = None
    """The score at which it predicts a class, if that is not even odds."""
    is_mask_checked: bool
    """Whether the hash of the mask that it trained on was given, and agreed."""


class MethodInfo(MethodSpec):
    shown: Shown
    """How tables present the method."""
    changed: dict[str, Any]
    """The hyperparameters that differ from their defaults. Those of a first stage are named `STAGE.OPTION`.

    A run adds the recipe values that it set for this method alone.
    """
    first_stage_version: list[list[Any]]
    """The revision and the fingerprint of each earlier stage."""
    declares_search: bool
    """Whether the method declares hyperparameters to tune."""
    cached_strong_views: bool
    """Whether it trained on a few cached strong views of each image, instead of new ones in each epoch."""
    notes: list[str]
    """What a reader of its scores must be told, such as an approximation."""
    verified: str | None
    """What the tests compare the method with: "authors' code", "equations" or "unverified". Null if not declared."""
    outside_pretraining: bool
    """Whether the method uses a model that was trained on more than ImageNet, such as CLIP."""
    imported: Imported | None = None
    """Null unless `plbench import` stored it. Its recipe then has no values, and `prepared` hashes its scores."""


class RecipeInfo(RecipeSpec):
    changed: dict[str, Any]
    """The values that differ from the recipe of this name. A run leaves out those that it set for one method alone."""
    shared: dict[str, Any] = {}
    """Added by a run: for each value set for this method alone, as by `--set apl.lr=1e-3`, that of the others."""

    @property
    def shared_values(self) -> dict[str, Any]:
        return self.values | self.shared


class BackboneInfo(BackboneSpec):
    name: str
    """The backbone's name, or `features` for a dataset of feature vectors."""
    weights_file: str | None
    """The file that its weights were loaded from, if any."""


class Origin(BaseModel):
    """Where a cell's inputs were, so that they can be read again. No part of its identity."""

    out: str | None = None
    """The results folder. It lets a copy of the project find its own files."""
    directory: str | None = None
    """The folder in which the command was given, where the relative paths in options start."""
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
