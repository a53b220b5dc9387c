"""An exported model's folder. It may come from anyone, so it is only data: JSON and safetensors, by fixed names."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from torch import Tensor

from ..base import files
from ..base.annotation import Annotation
from ..base.errors import InputError, check_version, refusing, some
from ..base.options import Count, Positive, PositiveCount, Probability
from ..data.decoding import Whites
from ..results.migrations import upgrade_model

FORMAT, VERSION = "plbench-model", 3
"""Version 2 added calibration and models of features, and version 3 `white`, `scaled_per_image` and `expected`."""
MANIFEST, WEIGHTS, CARD, ONNX = "model.json", "model.safetensors", "README.md", "model.onnx"
Precision = Literal["float32", "bfloat16", "float16"]

_EDITABLE = (MANIFEST, CARD)
_MOST_MANIFEST_BYTES = 100_000_000
_OTHER_PLACE = "Name a new folder in --out."
_COPY_AGAIN = "Copy or export it again."


class _Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Preprocessing(_Section):
    size: Annotated[int, Field(ge=8, le=4096)]
    resize: Literal["whole image to a square, bilinear, antialiased"] = "whole image to a square, bilinear, antialiased"
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    """With `mean`, for RGB values from 0 to 1."""
    white: dict[Literal["grey", "colour", "floating"], Annotated[tuple[Positive, ...], Field(min_length=1)]] = {}
    """The fields of `Whites`."""

    @property
    def whites(self) -> Whites:
        return Whites(**self.white)


class Borrowed(_Section):
    """A method's own head or pooling rule, and what it was built with. Its code comes from the registry."""

    method: str
    built_in: bool
    options: dict[str, Any]
    num_images: Annotated[int, Field(ge=0, le=100_000_000)]
    num_epochs: Count
    initial_bias: float
    prior: list[float] | None
    annotation: Annotation = Annotation()
    prepared: dict[str, Any]
    """Its arrays are among the weights."""


class Architecture(_Section):
    backbone: Annotated[str, Field(max_length=200)]
    map_shape: tuple[PositiveCount, PositiveCount, PositiveCount]
    cached_features: bool
    """Whether it trained on the feature cache, which rounds maps to float16, and centres and scales."""
    scaled_per_image: bool = False
    """Whether those features then had a factor for each column, and were brought to about one length."""
    bias: bool
    borrowed: Borrowed | None
    precision: Precision
    """That of the evaluation."""
    calibrated: bool = False
    """Whether a line for each class, among the weights, turns the network's logits into log odds."""


class Manifest(_Section):
    format: str = FORMAT
    version: int = VERSION
    classes: Annotated[list[str], Field(min_length=1)]
    thresholds: dict[str, Probability]
    expected: dict[str, float] = {}
    """The precision and recall, in per cent, that export expected of its thresholds on new images."""
    preprocessing: Preprocessing | None
    """None for a model that takes feature vectors."""
    architecture: Architecture
    weights_sha256: str = ""
    pattern_logits: list[float] = []
    """In float32, of a fixed test pattern. Code that has since come to compute something else is found out by them."""
    provenance: dict[str, Any] = {}
    """What the card says, for programs. Loading ignores it."""

    @model_validator(mode="after")
    def _one_threshold_a_class(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("a class is named twice")
        if strays := sorted(self.thresholds.keys() ^ set(self.classes)):
            raise ValueError(f"classes and thresholds differ in {some(list(map(repr, strays)))}")
        return self


def read_manifest(folder: Path) -> Manifest:
    path, fix = folder / MANIFEST, "Correct it, or export again."
    if not path.is_file():
        if (folder / "cells").is_dir():
            raise InputError(f"{folder} holds results, not a model. Make one from them with `plbench export`.")
        raise InputError(f"{folder} is not an exported model: it has no {MANIFEST}. Give the folder that export wrote.")
    with refusing(f"{path} cannot be read", fix):
        content = _content_of(path)
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ascii(".".join(map(str, first["loc"]))) if first["loc"] else "its content"
        raise InputError(f"{path} is not valid: {place}: {first['msg']}. {fix}") from error


def _content_of(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_MANIFEST_BYTES:
        raise ValueError("it is too large")
    content = json.loads(path.read_bytes())
    if content["format"] != FORMAT or type(content["version"]) is not int or content["version"] < 1:
        raise ValueError("it does not describe a plbench model")
    check_version(path.parent, content["version"], VERSION)
    return upgrade_model(content)


def read_weights(folder: Path, manifest: Manifest) -> dict[str, Tensor]:
    path = folder / WEIGHTS
    if not path.is_file():
        raise InputError(f"{path} is missing. {_COPY_AGAIN}")
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != manifest.weights_sha256:
        raise InputError(f"{path} is damaged, or belongs to another model: its checksum differs. {_COPY_AGAIN}")
    with refusing(f"{path} is not a safetensors file", _COPY_AGAIN):
        return safetensors.torch.load(data)


def write_weights(folder: Path, tensors: Mapping[str, Tensor]) -> str:
    """Gives the file's checksum."""
    plain = {name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    data = safetensors.torch.save(plain)
    files.write_whole(folder / WEIGHTS, data)
    return hashlib.sha256(data).hexdigest()


def write_manifest(folder: Path, manifest: Manifest, card: str) -> None:
    described = json.dumps(manifest.model_dump(), indent=1, ensure_ascii=False, allow_nan=False)
    for name, text in ((CARD, card), (MANIFEST, described)):
        files.write_whole(folder / name, f"{text}\n".encode(errors="backslashreplace"))


def check_destination(out: Path) -> None:
    """Only nothing, an empty folder, or an earlier export that is as it was written may be replaced."""
    place = out.resolve()
    files.check_writable(place.parent, _OTHER_PLACE)
    if not os.path.lexists(place):
        return
    if not place.is_dir():
        raise InputError(f"{out} is a file, and a model is a folder. {_OTHER_PLACE}")
    if place == Path.cwd() or place.is_mount():
        raise InputError(f"{out} is the current folder or a mount point, which cannot be replaced. Name one inside it.")
    entries = sorted(place.iterdir())
    ours = (MANIFEST, WEIGHTS, CARD, ONNX) if (place / MANIFEST).exists() else ()
    if foreign := [entry.name for entry in entries if entry.name not in ours or not entry.is_file()]:
        raise InputError(f"{out} holds other files, which would be lost: {some(foreign)}. {_OTHER_PLACE}")
    for name in _EDITABLE:
        files.refuse_edited(place / name, _OTHER_PLACE.removesuffix("."))
    if entries:
        with refusing(f"{out} holds a model that this plbench cannot read, and is kept", _OTHER_PLACE):
            _content_of(place / MANIFEST)


@contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes its place if all goes well."""
    place = out.resolve()
    draft, earlier = files.draft_of(place), files.draft_of(place, "old")
    files.writable_folder(draft, _OTHER_PLACE)
    try:
        with files.held(draft):
            yield draft
        check_destination(out)  # again, since retraining may have taken hours
        for name in _EDITABLE:
            files.leave_receipts(draft / name, place / name)
        if not all(files.is_as_written(place / name) for name in _EDITABLE):
            files.keep_aside(place)
        try:
            if place.exists():
                place.rename(earlier)
            draft.rename(place)
        finally:
            if earlier.exists() and not place.exists():
                earlier.rename(place)
        files.remove_drafts(place)  # the earlier model, and what a killed export left
    finally:
        shutil.rmtree(draft, ignore_errors=True)
