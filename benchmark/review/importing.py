"""Working with another program: the files that it trains on, and a record for the test scores that it gives back."""

import csv
import io
import itertools
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import InputError, refusing
from ..base.files import is_as_written, output_file
from ..base.hashing import digest
from ..base.labels import dense_rows, is_sparse, known_entries
from ..base.markup import guarded, unguarded
from ..data.dataset import Dataset
from ..data.mask_files import tails, telling_depth
from ..planning.inputs import Data, MaskedLabels
from ..results.comparability import newest_versions
from ..results.info import BackboneInfo, Imported, MethodInfo, Origin, RecipeInfo, Shown
from ..results.metrics import calibration_metrics, defined, evaluate, logit
from ..results.records import cell_folder, now, write_record
from ..results.schema import Evaluation, Record, Result
from ..results.score_files import pack_classes, pack_labels, scores_name, write_labels
from ..table.locate import NameFinder, portable
from ..table.sheet import fold
from .predictions import even_odds, read_predictions

ABOUT = "dataset.json"
IMPORTED = "imported"
"""Stands for the recipe and the initial weights, which are not known."""
_LOGIT_RANGE = -800, 40
"""For probabilities of 0 and 1. The logits of all other floats lie within it."""
_SHORTEST_HASH = 8
_SCALES_OF_ODDS = "logits", "probabilities", "per cent"
"""Scores on any other scale state no probability, and so have no calibration."""


class Draw(NamedTuple):
    """The mask of one seed."""

    seed: int
    mask: MaskedLabels
    origin: Origin


class Statement(NamedTuple):
    """What the user says of the program."""

    name: str
    title: str
    backbone: str
    tuning: str
    threshold: float | None


def write_inputs(folder: Path, data: Data, draws: Iterable[Draw]) -> list[Path]:
    """All that a program may see, and so no hidden label and no test label. Gives the masks' files."""
    dataset, masks = data.dataset, []
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        _write_csv(folder / f"{name}.csv", [["image"], *([guarded(image)] for image in split._names)])
        if isinstance(split.images, np.ndarray):
            with output_file(folder / f"{name}.npy") as file:
                np.save(file, split.images)
    for seed, mask, _ in draws:
        name = "-".join(f"{mask.setting.title} seed{seed} {mask.description.hash}.csv".replace("/", " ").split())
        _write_csv(folder / name, _label_rows(dataset, mask))
        masks.append(folder / name)
    with output_file(folder / ABOUT) as file:
        about = {"dataset": data.name, "data_hash": data.description.hash, "classes": dataset.classes}
        file.write(json.dumps(about).encode())
    return masks


def check_folder(folder: Path, data: Data) -> None:
    """The lists of images must suit every mask beside them, and must not take the place of a user's own."""
    fix = "Name another place in --out."
    if (folder / ABOUT).exists():
        with refusing(f"{folder / ABOUT} was not written by plbench", fix):
            if json.loads((folder / ABOUT).read_bytes())["data_hash"] != data.description.hash:
                raise InputError(f"{folder} holds the masks of other data. {fix}")
    elif taken := [
        path for pattern in ("train.*", "test.*") for path in folder.glob(pattern) if not is_as_written(path)
    ]:
        raise InputError(f"{taken[0]} is not from `plbench masks`, and is kept. {fix}")


def _label_rows(dataset: Dataset, mask: MaskedLabels) -> Iterator[Sequence[Any]]:
    """A row for each image, or with sparse labels for each known label."""
    images, classes, labels = (
        list(map(guarded, dataset.train._names)),
        list(map(guarded, dataset.classes)),
        mask.visible,
    )
    if is_sparse(labels):
        entries = (
            (images[row], classes[column], value) for row, column, value in zip(*known_entries(labels), strict=True)
        )
        return itertools.chain([("image", "class", "label")], entries)
    rows = ([image, *row.tolist()] for image, row in zip(images, dense_rows(labels, slice(None)), strict=True))
    return itertools.chain([["image", *classes]], rows)


def _write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with output_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        csv.writer(text).writerows(rows)
        text.detach()


def finder_of_test_images(dataset: Dataset) -> Callable[[str], int | None]:
    """By the end of an image's path, with or without its extension, so that the program may run on another machine.

    Where a training image has the same file name, a name with folders must have the test image's.
    """
    names = [portable(name) for name in dataset.test._names]
    depth = telling_depth([*map(portable, dataset.train._names), *names])
    ends = [(end, row) for parts in range(1, depth + 1) for row, end in enumerate(tails(names, parts))]
    stems = [(posixpath.splitext(end)[0], row) for end, row in ends]
    finder = NameFinder([*ends, *stems], str, fold)
    return lambda name: finder.find(tails([portable(unguarded(name))], depth)[0])


def read_logits(path: Path, data: Data, threshold: float | None) -> tuple[np.ndarray, str, set[str]]:
    """The test logits in the layout of the labels, how the scores were read, and the file's mask hashes."""
    dataset, fix = data.dataset, "Score every image that `plbench masks` lists in test.csv, under its name there."
    find, source = finder_of_test_images(dataset), f"the test split of {data.name}"
    scores, _, hashes = read_predictions(path, dataset.classes, dataset.test._names, find, source, fix)
    logits, scale = as_logits(scores, even_odds(scores) if threshold is None else threshold)
    if not np.isfinite(logits).all():
        raise InputError(f"{path} holds scores beyond ±3e38. Give logits or probabilities.")
    if is_sparse(dataset.test.labels):
        rows, columns, _ = known_entries(dataset.test.labels)
        logits = logits[rows, columns]
    return logits, scale, hashes


def as_logits(scores: np.ndarray, threshold: float) -> tuple[np.ndarray, str]:
    """Float32 values in the order of the scores, with the threshold at 0, and the name of the scores' scale."""
    with np.errstate(divide="ignore", over="ignore"):
        for whole, scale in ((1, "probabilities"), (100, "per cent")):
            if (
                0 < threshold < whole
                and scores.min() >= 0
                and scores.max() <= whole
                and (whole == 1 or threshold == 50)
            ):
                logits = np.log(scores / whole / (1 - scores / whole)).clip(*_LOGIT_RANGE) - logit(threshold / whole)
                # A score that equals the threshold is predicted, however the logarithms round.
                return np.where(scores == threshold, 0, logits).astype(np.float32), scale
        return (scores - threshold).astype(np.float32), f"scores cut at {threshold:g}" if threshold else "logits"


def check_mask(path: Path, stated: set[str], draw: Draw, draws: Sequence[Draw]) -> None:
    """The start of a hash will do."""

    def is_of(text: str, other: Draw) -> bool:
        return len(text) >= _SHORTEST_HASH and other.mask.description.hash.startswith(text.lower())

    if wrong := sorted(text for text in stated if not is_of(text, draw)):
        owner = next((f", which is that of seed {other.seed}" for other in draws if is_of(wrong[0], other)), "")
        raise InputError(
            f"{path} comes from the mask {wrong[0]}{owner}, but {draw.mask.setting.title} with seed {draw.seed} has "
            f"the mask {draw.mask.description.hash}. Give the flags that `plbench masks` had, or train on that mask."
        )


def new_record(
    data: Data, draw: Draw, statement: Statement, logits: np.ndarray, scale: str, is_mask_checked: bool
) -> Record:
    threshold = None if statement.threshold in (0, 0.5, 50) else statement.threshold
    imported = Imported(tuning=statement.tuning, threshold=threshold, is_mask_checked=is_mask_checked)
    method = MethodInfo(
        name=statement.name,
        shown=Shown(title=statement.title, summary="The scores of another program."),
        revision=0,
        source=None,
        options={},
        # Its start stands for the scores alone, so that a file that is imported twice is noticed.
        prepared=f"{digest(logits)}-{digest(statement, is_mask_checked)}",
        first_stage=None,
        changed={},
        first_stage_version=[],
        declares_search=False,
        cached_strong_views=False,
        notes=[],
        verified=None,
        outside_pretraining=False,
        imported=imported,
    )
    metrics = evaluate(
        logits, data.dataset.test.labels, groups=data.class_groups if data.dataset.class_groups else None
    )
    if threshold is None and scale in _SCALES_OF_ODDS:
        metrics |= calibration_metrics(logits, data.dataset.test.labels)
    record = Record(
        id="",
        dataset=data.description,
        setting=draw.mask.setting,
        mask=draw.mask.description,
        seed=draw.seed,
        method=method,
        recipe=RecipeInfo(name=IMPORTED, values={}, changed={}),
        backbone=BackboneInfo(name=statement.backbone, weights_file=None, weights_hash=IMPORTED),
        training_revision=0,
        origin=draw.origin,
        status="done",
        reason=None,
        written=now(),
        epochs=[],
        evaluations=[Evaluation(epoch=0, weights="raw", test=defined(metrics))],
    )
    return record.model_copy(update={"id": record.hash})


def check_row(records: Sequence[Record], stored: Sequence[Result], is_deterministic: bool) -> list[Result]:
    """Refuse what would make one row of unlike things. Gives the stored records that the new ones replace."""
    first, seeds = records[0], {record.seed for record in records}
    name, namesakes = first.method.name, [item for item in stored if item.method.name == first.method.name]
    if any(not item.method.imported for item in namesakes):
        raise InputError(f"{name} was trained in this folder. Give the other program's scores another --method.")
    on_data = [item for item in newest_versions(namesakes) if item.dataset.hash == first.dataset.hash]
    replaced = [item for item in on_data if item.setting == first.setting and item.seed in seeds]
    kept = [item for item in on_data if not (item.setting == first.setting and item.seed in seeds)]
    if others := [item for item in kept if item.setting == first.setting and item.backbone != first.backbone]:
        raise InputError(
            f"Seed {others[0].seed} of {name} has the backbone '{others[0].backbone.name}', not "
            f"'{first.backbone.name}'. Give the same --backbone, another --method, or all of its seeds again."
        )
    for record, other in itertools.product(records, [*records, *kept]):
        is_copy = str(record.method.prepared).partition("-")[0] == str(other.method.prepared).partition("-")[0]
        if is_copy and (record.seed, record.mask.hash) != (other.seed, other.mask.hash) and not is_deterministic:
            raise InputError(
                f"These scores of {record.setting.title}, seed {record.seed} equal those of {other.setting.title}, "
                f"seed {other.seed}, and copies would make the intervals too narrow. Give each seed its own file, as "
                "in 'scores-{seed}.csv'. If the program depends on neither mask nor seed, add --deterministic."
            )
    return [item for item in replaced if item.id not in {record.id for record in records}]


def store(out: Path, data: Data, record: Record, logits: np.ndarray) -> None:
    labels = data.dataset.test.labels
    files = [pack_labels("test/labels", labels), pack_classes(data.dataset.classes, data.class_groups)]
    files += data.test_image_arrays()
    folder = cell_folder(out, record.title, record.id)
    folder.mkdir(parents=True, exist_ok=True)
    record = record.model_copy(update={"label_files": [write_labels(out, arrays) for arrays in files]})
    write_record(folder, record, {scores_name("test", record.evaluations[0]): logits})
