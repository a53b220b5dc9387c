"""The ids of our subsets, and selecting those images from the full datasets."""

import numpy as np

from plbench.data.dataset import DATASETS
from plbench.datasets.standard import standard_classes
from scripts.studies import subsets
from tests import layouts


def test_the_lists_have_the_sizes_that_the_studies_report():
    ids = {path.stem: path.read_text().split() for path in subsets.IDS.glob("*.txt")}
    sizes = {"coco2014-train2014": 5000, "coco2014-val2014": 1228, "voc2012-train": 378, "voc2012-val": 378}
    assert {name: len(set(ids[name])) for name in sizes} == sizes
    assert set(ids["voc2012-train"]).isdisjoint(ids["voc2012-val"])


def test_the_listed_images_are_selected_with_their_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(subsets, "IDS", tmp_path)
    classes = standard_classes("coco")
    layouts.write_coco(tmp_path / "full", "2014", classes, *(layouts.random_truth(9, 80, seed) for seed in (0, 1)))
    whole = DATASETS.get("coco2014").read(tmp_path / "full", {})
    for name, split in (("train2014", whole.train), ("val2014", whole.test)):
        ids = [str(int(path.rpartition("_")[2].removesuffix(".jpg"))) for path in split.images[1::2]]
        layouts.write_lines(tmp_path / f"coco2014-{name}.txt", ids)
    part = "<part><name>cat</name></part>"
    objects = {"a": f"<object><name>person</name>{part}</object>", "b": "<object><name>dog</name></object>"}
    objects["b"] += "<object><name>cat</name><difficult>1</difficult></object>"
    for split, (image, xml) in zip(("train", "val"), objects.items(), strict=True):
        layouts.write_lines(tmp_path / f"full/VOCdevkit/VOC2012/Annotations/{image}.xml", [f"<a>{xml}</a>"])
        layouts.write_lines(tmp_path / f"voc2012-{split}.txt", [image])
    subsets.main([str(tmp_path / "full"), str(tmp_path / "part")])
    coco = DATASETS.get("coco2014").read(tmp_path / "part", {})
    assert np.array_equal(coco.train.labels, whole.train.labels[1::2])
    assert np.array_equal(coco.test.labels, whole.test.labels[1::2])
    voc = DATASETS.get("voc2012").read(tmp_path / "part", {"difficult": "unknown"})
    found = [dict(zip(voc.classes, split.labels[0].tolist(), strict=True)) for split in (voc.train, voc.test)]
    assert [{name: label for name, label in labels.items() if label >= 0} for labels in found] == [
        {"person": 1},
        {"dog": 1, "cat": 0},
    ]
