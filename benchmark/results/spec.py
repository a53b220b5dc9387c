"""`CellSpec`: all that defines a cell's result, as plain JSON values and content hashes. Its hash is the cell's id.

It says what a cell may see, and never why it runs: a run says that. Hardware and paths are no part of it.
"""

from typing import Any

from pydantic import BaseModel, TypeAdapter

from ..base.console import format_setting
from ..base.hashing import digest


class DatasetSpec(BaseModel):
    name: str
    """The registered name, or the name that was made from a table's file name."""
    hash: str
    """A hash of the class names, the images' content, the labels and any groups of images."""


class SettingSpec(BaseModel):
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


class MaskSpec(BaseModel):
    hash: str
    """A hash of the training labels that stay known."""
    fold: str | None = None
    """A hash of the training and validation rows of a fold. Null if the seed draws them."""


class MethodSpec(BaseModel):
    name: str
    """The method's name, such as `apl` or `sr+apl`."""
    revision: int
    """The method's revision. Raising it makes its cells train again."""
    source: str | None
    """The fingerprint of the method's code. Null for a built-in method, whose revision stands for its code."""
    options: dict[str, Any]
    """The value of each hyperparameter."""
    prepared: str | None
    """A hash of what the method read when the grid was planned, such as word vectors."""
    first_stage: str | None
    """The id of the cell that was trained as its first stage, if it has one."""
    annotation: str | None = None
    """A hash of the `Annotation` that it asked for, if that favours positives. Any other follows from the setting and
    the mask. Null is left out of the id."""


class RecipeSpec(BaseModel):
    name: str
    """The recipe's name, such as `probe`."""
    values: dict[str, Any]
    """The recipe values that the cell trained with."""
    source: str | None = None
    """A hash of the user's own recipe and augmentation, if there is one."""


class BackboneSpec(BaseModel):
    weights_hash: str
    """A hash of its initial weights, or a fixed word if none were loaded."""
    features: str = ""
    """The kind of its features: `pooled`, `values`, or empty for its plain last map."""


class CellSpec(BaseModel):
    dataset: DatasetSpec
    setting: SettingSpec
    """How training labels were hidden."""
    mask: MaskSpec
    seed: int
    """The seed of the mask, the validation split, the initial weights and the batches."""
    method: MethodSpec
    recipe: RecipeSpec
    backbone: BackboneSpec
    training_revision: int
    """The revision of plbench's training code. Raising it makes every cell train again."""
    sees_test: bool = True
    """Whether the test split is scored. It never is in a search."""
    stop_below: float | None = None
    """The validation score that its first evaluation must reach, or else the cell is pruned."""
    keeps_scores: bool = True
    """Whether its logits are stored."""

    @property
    def hash(self) -> str:
        """Of these fields alone, also in a subclass that describes the cell further."""
        return digest(_SPEC.dump_python(self, exclude=None if self.method.annotation else {"method": {"annotation"}}))


_SPEC = TypeAdapter(CellSpec)
