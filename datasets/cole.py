"""The ResNet-50 features that Cole et al. (CVPR 2021) publish, in the folders that their program reads."""

from dataclasses import replace
from pathlib import Path

from plbench import Dataset, DatasetSize, register_dataset
from plbench.datasets.standard import SIZES, official
from plbench.toolkit import compare_with_official, find_folder, read_cole_folder


def _size(of_photos: str) -> DatasetSize:
    return replace(SIZES[of_photos], has_blocks=False, features=2048, is_rough=of_photos == "nuswide")


@register_dataset("cole-voc", title="VOC 2012 features", family="voc", default_settings=["cole"], size=_size("voc2012"))
def cole_voc(root: Path) -> Dataset:
    """Features of PASCAL VOC 2012, from Cole et al."""
    return compare_with_official(_read(root, "pascal"), official("voc2012"))


@register_dataset(
    "cole-coco", title="COCO 2014 features", family="coco", default_settings=["cole"], size=_size("coco2014")
)
def cole_coco(root: Path) -> Dataset:
    """Features of MS-COCO 2014, from Cole et al."""
    return compare_with_official(_read(root, "coco"), official("coco2014"))


@register_dataset(
    "cole-nuswide", title="NUS-WIDE features", family="nuswide", default_settings=["cole"], size=_size("nuswide")
)
def cole_nuswide(root: Path) -> Dataset:
    """Features of the part of NUS-WIDE that Cole et al. could download again, with their own split."""
    return replace(_read(root, "nuswide"), notes=["the photos and split of Cole et al., not the publisher's"])


@register_dataset("cole-cub", title="CUB features", family="cub", default_settings=["cole"], size=_size("cub"))
def cole_cub(root: Path) -> Dataset:
    """Features of CUB-200-2011, from Cole et al."""
    return compare_with_official(_read(root, "cub"), official("cub"))


def _read(root: Path, name: str) -> Dataset:
    # The four folders hold files of the same names, so only its own name tells that `root` is one of them.
    candidates = [name, f"data/{name}", *["."] * (root.resolve().name == name)]
    layout = f"{name}/ with the features of Zenodo record 10162606 and formatted_{{train,val}}_labels.npy"
    return read_cole_folder(find_folder(root, candidates, "train_features_imagenet_resnet50.npy", layout))
