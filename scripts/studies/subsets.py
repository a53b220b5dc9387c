"""Select the images of our subsets from a full copy of COCO 2014 or VOC, as a new folder for `--data-root`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from plbench.base.errors import InputError, refusing, some
from plbench.datasets.standard import first_existing, standard_classes

IDS = Path(__file__).parents[2] / "leaderboards" / "subsets"
_VOC_SPLITS = {"VOC2007": ("trainval", "test"), "VOC2012": ("train", "val")}


def _ids(dataset: str, split: str) -> list[str]:
    return (IDS / f"{dataset.lower()}-{split}.txt").read_text(encoding="ascii").split()


def select_coco(full: Path, subset: Path) -> None:
    (subset / "annotations").mkdir(parents=True)
    for split in ("train2014", "val2014"):
        name, wanted = f"annotations/instances_{split}.json", set(map(int, _ids("coco2014", split)))
        content = json.loads((full / name).read_bytes())
        content["images"] = [image for image in content["images"] if image["id"] in wanted]
        content["annotations"] = [item for item in content["annotations"] if item["image_id"] in wanted]
        if absent := sorted(wanted - {image["id"] for image in content["images"]}):
            raise InputError(f"{full / name} lacks the images {some(absent)}. Give the whole of COCO 2014.")
        (subset / name).write_text(json.dumps(content), encoding="ascii")
        (subset / split).symlink_to(first_existing(full, split, f"images/{split}").resolve())


def select_voc(full: Path, subset: Path) -> None:
    """The lists are made from the XML files, since no official list has our VOC 2012 images."""
    (lists := subset / "ImageSets" / "Main").mkdir(parents=True)
    (subset / "JPEGImages").symlink_to((full / "JPEGImages").resolve())
    for split in _VOC_SPLITS[subset.name]:
        flags = {image: _voc_flags(full / "Annotations" / f"{image}.xml") for image in _ids(subset.name, split)}
        for name in standard_classes("voc"):
            lines = [f"{image} {of_image.get(name, -1)}\n" for image, of_image in flags.items()]
            (lists / f"{name}_{split}.txt").write_text("".join(lines), encoding="ascii")


def _voc_flags(path: Path) -> dict[str, int]:
    """1 for a class that is present, and 0 if only as difficult objects."""
    flags: dict[str, int] = {}
    for item in ElementTree.parse(path).findall("object"):
        name, is_easy = item.findtext("name", "").strip(), item.findtext("difficult", "0").strip() != "1"
        flags[name] = max(flags.get(name, 0), int(is_easy))
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("full", type=Path, help="the folder that holds coco2014/, VOCdevkit/ or both")
    parser.add_argument("subsets", type=Path, help="a new folder, which gets labels and links to the images")
    options = parser.parse_args(arguments)
    selectors = {"coco2014": select_coco, **{f"VOCdevkit/{edition}": select_voc for edition in _VOC_SPLITS}}
    if not (present := [name for name in selectors if (options.full / name).is_dir()]):
        parser.error(f"{options.full} holds none of {', '.join(selectors)}.")
    try:
        for name in present:
            with refusing(f"Cannot select from {options.full / name}", "Give the whole dataset, and a new folder."):
                selectors[name](options.full / name, options.subsets / name)
            print(f"Wrote {options.subsets / name}.")
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
