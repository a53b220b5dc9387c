"""Generated copies of the publishers' layouts. Labels are given as boolean matrices."""

import functools
import io
import json
import os
from pathlib import Path

import numpy as np
from PIL import Image

from plbench.base.options import resolve
from plbench.data.loading import find_readers, load
from plbench.datasets.standard import standard_classes


def read(name, root=None, label_values=None, **options):
    """A dataset as its reader gives it, whether or not its images exist."""
    (reader,) = find_readers([name], label_values)
    return reader.read(root, resolve(reader.name, reader.options, options))


def load_checked(name, root=None, skip_bad_images=False, **options):
    (reader,) = find_readers([name])
    return load(reader, root, resolve(reader.name, reader.options, options), skip_bad_images=skip_bad_images)


def write_lines(path, lines, end="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}{end}" for line in lines).encode())
    return path


@functools.cache
def photo(number):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(file, "JPEG")
    return file.getvalue()


def write_photos(folder, names, first=0, distinct=1000):
    """Small JPEGs. Beyond `distinct` of them they are hard links, which take no room."""
    originals = []
    for number, name in enumerate(names):
        path = Path(folder) / name
        if number < distinct:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photo(first + number))
            originals.append(path)
        else:
            os.link(originals[number % distinct], path)


def random_truth(images, classes, seed=0):
    """Every image has a positive."""
    rng = np.random.default_rng(seed)
    truth = rng.random((images, classes)) < 0.15
    truth[np.arange(images), rng.integers(classes, size=images)] = True
    return truth


def write_coco(root, year, classes, train, test, category_ids=None, image_ids=None, photos=True):
    folder = root / f"coco{year}"
    category_ids = category_ids or [2 * column + 1 for column in range(len(classes))]
    for number, (split, truth) in enumerate(((f"train{year}", train), (f"val{year}", test))):
        ids = image_ids[number] if image_ids else [3 * row + number for row in range(len(truth))]
        names = [f"{f'COCO_{split}_' if year == '2014' else ''}{image:012}.jpg" for image in ids]
        content = {
            "images": [{"id": image, "file_name": name} for image, name in zip(ids, names, strict=True)][::-1],
            "categories": [{"id": at, "name": name} for at, name in zip(category_ids, classes, strict=True)][::-1],
            "annotations": [
                {"image_id": ids[r], "category_id": category_ids[c]} for r, c in np.argwhere(truth).tolist()
            ],
        }
        write_lines(folder / "annotations" / f"instances_{split}.json", [json.dumps(content)])
        write_photos(folder / split, names if photos else [], first=100 * number)
    return folder


def write_voc(root, edition, train, test):
    """Here the labels are the lists' own flags: 1, -1, or 0 for "difficult"."""
    folder = root / "VOCdevkit" / edition
    splits = ("trainval", "test") if edition == "VOC2007" else ("train", "val")
    for number, (split, flags) in enumerate(zip(splits, (train, test), strict=True)):
        ids = [f"{number}{row:05}" for row in range(len(flags))]
        for name, column in zip(standard_classes("voc"), np.transpose(flags), strict=True):
            lines = [f"{image} {flag:2}" for image, flag in zip(ids, column, strict=True)]
            write_lines(folder / "ImageSets" / "Main" / f"{name}_{split}.txt", lines)
        write_photos(folder / "JPEGImages", [f"{image}.jpg" for image in ids], first=100 * number)
    return folder


def write_nuswide(root, train, test):
    folder, classes = root / "nuswide", standard_classes("nuswide")
    write_lines(folder / "Concepts81.txt", classes, "\r\n")
    for number, (split, truth) in enumerate((("Train", train), ("Test", test))):
        names = [f"actor/{row:04}_{number}.jpg" for row in range(len(truth))]
        write_lines(folder / "ImageList" / f"{split}Imagelist.txt", [name.replace("/", "\\") for name in names], "\r\n")
        for name, column in zip(classes, truth.T.astype(int), strict=True):
            write_lines(folder / "Groundtruth" / "TrainTestLabels" / f"Labels_{name}_{split}.txt", column, "\r\n")
        write_photos(folder / "Flickr", names, first=100 * number)
    return folder


def write_nuswide_csv(root, train, test, test_names=None):
    folder, classes = root / "nuswide", standard_classes("nuswide")
    lines = ["filepath,label,split_name"]
    for number, (split, truth, given) in enumerate((("train", train, None), ("val", test, test_names))):
        names = [f"images/{name}" for name in given or (f"{row}_{number}_m.jpg" for row in range(len(truth)))]
        for name, row in zip(names, truth, strict=True):
            lines.append(f'{name},"{[classes[column] for column in np.flatnonzero(row)]}",{split}')
        write_photos(folder, [] if given else names, first=100 * number)
    write_lines(folder / "nus_wid_data.csv", lines)
    return folder


def write_vg200(root, train, test):
    folder, present = root / "vg200", {}
    for number, (split, truth) in enumerate((("train", train), ("test", test))):
        names = [f"23{number}{row:04}.jpg" for row in range(len(truth))]
        write_lines(folder / f"{split}_list_500.txt", names)
        present |= {name: np.flatnonzero(row).tolist() for name, row in zip(names, truth, strict=True)}
        places = [f"VG_100K{'_2' * (row % 2)}/{name}" for row, name in enumerate(names)]
        write_photos(folder, places, first=100 * number)
    write_lines(folder / "vg_category_200_labels_index.json", [json.dumps(present)])
    return folder


def write_openimages(root, train_images=12, test_images=8, classes=10, per_image=5, *, boxable=False, photos=True):
    """Open Images under `root`. Each image has `per_image` verified labels, the first of them a positive.

    At full size, `write_openimages(root, 3_400_000, 125_436, 5000, photos=False)` writes 17.6 million labels in 740 MB.
    Gives the numbers of training positives and negatives.
    """
    folder = Path(root) / "openimages"
    labels = [f"/m/0{column:05x}" for column in range(classes)]
    descriptions = [f"{label},Thing {column}" for column, label in enumerate(labels)]
    if boxable:
        leaves = [{"LabelName": label} for label in labels]
        parents = [{**leaves[at], "Subcategory": leaves[at + 1 : at + 5]} for at in range(0, classes, 5)]
        hierarchy = {"LabelName": "/m/0bl9f", "Subcategory": parents}
        write_lines(folder / "bbox_labels_600_hierarchy.json", [json.dumps(hierarchy)])
        write_lines(folder / "class-descriptions-boxable.csv", descriptions)
    else:
        write_lines(folder / "2017_11" / "classes-trainable.txt", labels)
        write_lines(folder / "2017_11" / "class-descriptions.csv", descriptions, "\r\n")
    positives = {}
    for number, (split, images) in enumerate((("train", train_images), ("test", test_images))):
        name = f"{split}-annotations-human-imagelabels-boxable.csv"
        path = folder / (name if boxable else f"2017_11/{split}/annotations-human.csv")
        ids = np.arange(images, dtype=np.uint64) * np.uint64(2**64 // (images + 1)) + np.uint64(number)
        positives[split] = _write_verified(path, ids, labels, per_image, np.random.default_rng(number))
        if photos:
            write_photos(folder / split, (f"{image:016x}.jpg" for image in ids.tolist()), first=1000 * number)
    return positives["train"], train_images * per_image - positives["train"]


def _write_verified(path, ids, labels, per_image, rng):
    write_lines(path, ["ImageID,Source,LabelName,Confidence"])
    endings = np.array([[f",verification,{label},{value}\n" for value in (0, 1)] for label in labels], "S")
    positives = 0
    with path.open("ab") as file:
        for start in range(0, len(ids), 100_000):
            piece = ids[start : start + 100_000]
            # Low classes are the common ones, and the steps keep an image's classes apart.
            steps = rng.integers(1, len(labels) // per_image + 1, (len(piece), per_image)) * (np.arange(per_image) > 0)
            columns = ((rng.random((len(piece), 1)) ** 3 * len(labels)).astype(int) + steps.cumsum(axis=1)) % len(
                labels
            )
            values = (rng.random(columns.shape) < 0.35) | (np.arange(per_image) == 0)
            names = np.frombuffer(piece.astype(">u8").tobytes().hex().encode(), "S16")
            file.write(np.strings.add(names[:, None], endings[columns, values.astype(int)]).tobytes())
            positives += int(values.sum())
    return positives


def vectors(rows):
    """Features [N, 12], and which of five classes each has."""
    rng = np.random.default_rng(0)
    present = rng.random((rows, 5)) < 0.3
    present[np.arange(rows), rng.integers(5, size=rows)] = True
    return (present @ rng.normal(size=(5, 12)) + rng.normal(size=(rows, 12))).astype(np.float32), present


def write_cole_folder(folder):
    folder.mkdir(parents=True)
    features, present = vectors(240)
    for split, rows in (("train", slice(160)), ("val", slice(160, None))):
        np.save(folder / f"{split}_features_imagenet_resnet50.npy", features[rows])
        np.save(folder / f"formatted_{split}_labels.npy", present[rows].astype(float))
    return folder
