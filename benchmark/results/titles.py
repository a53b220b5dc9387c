"""The names that tables and plots show, as the papers write them."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .info import DatasetInfo, MethodInfo
from .schema import Result

BUILT_IN = Path(__file__).with_name("titles.json")
"""For old records, and datasets that a suite only names. Generated from the plugins, which would import torch."""
_BACKBONES = {
    r"resnet(\d+)": r"ResNet-\1",
    r"tresnet_l": "TResNet-L",
    r"vit_base_patch(\d+)_\d+": r"ViT-B/\1",
    r"swin_base_\w+": "Swin-B",
    r"tf_efficientnetv2_l": "EfficientNetV2-L",
    r"dinov2-small": "DINOv2-S",
    r"clip-rn(\d+)": r"CLIP ResNet-\1",
    r"small-cnn": "Small CNN",
}


@functools.cache
def built_in_titles() -> dict[str, Any]:
    return json.loads(BUILT_IN.read_bytes())


def retitled(label: str, method: MethodInfo) -> str:
    """`apl (tau_top=0.8)` becomes `APL (tau_top=0.8)`. A label that a suite gave stays."""
    if f"{label} ".startswith(f"{method.name} "):
        return method.shown.title + label.removeprefix(method.name)
    return label


def dataset_title(dataset: DatasetInfo | str) -> str:
    if isinstance(dataset, str):
        return built_in_titles()["datasets"].get(dataset, dataset)
    return dataset.title or dataset.name


def tell_titles_apart(records: Sequence[Result]) -> None:
    """Where two methods or two datasets have one title, as a copied plugin may, their names are added."""
    methods, datasets = (dict[str, set[str]](), dict[str, set[str]]())
    for record in records:
        methods.setdefault(record.method.shown.title, set()).add(record.method.name)
        datasets.setdefault(dataset_title(record.dataset), set()).add(record.dataset.name)
    for record in records:
        shown, title = record.method.shown, dataset_title(record.dataset)
        if len(methods.get(shown.title, ())) > 1:
            record.method.shown = shown.model_copy(update={"title": f"{shown.title} [{record.method.name}]"})
        if len(datasets.get(title, ())) > 1:
            record.dataset.title = f"{title} [{record.dataset.name}]"


def setting_title(name: str) -> str:
    """As it stands before the word "labels"."""
    return "block-diagonal" if name == "bdl" else name


def backbone_title(name: str) -> str:
    """Without the tag that names its weights."""
    for pattern, title in _BACKBONES.items():
        if found := re.fullmatch(pattern, name.partition(".")[0]):
            return found.expand(title)
    return name


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
