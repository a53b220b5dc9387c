"""Checking each record of a pack against itself, its scores and its data. No code or file that a pack names is used."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..base.errors import refusing, some
from ..base.labels import label_counts, label_hash
from ..base.options import resolve
from ..data.dataset import BUILT_IN_DATASET, DATASETS, DatasetReader
from ..data.loading import load
from ..data.settings import SETTINGS
from ..planning.inputs import Data
from ..recipes import RECIPES, build_recipe
from ..results.comparability import grouped
from ..results.findings import CHECKED, REFUSED, UNCHECKED, Finding
from ..results.info import LabelCounts
from ..results.metrics import METRICS, calibration_metrics, defined, evaluate
from ..results.migrations import former_id
from ..results.packs import checksum, read_pack
from ..results.schema import Evaluation, Result
from ..results.score_files import scores_name, stored_classes, stored_labels, stored_names, stored_split

_TOLERANCE = 2e-4
"""A pack keeps four decimals."""
_MOST_GENERATED_IMAGES = 20_000
_SIZES = {"classes", "train_images", "test_images", "official"}
"""Captions give them, but no hash covers them."""


def check_records(pack: Path, records: Sequence[Result]) -> Iterator[Finding]:
    """`records` are all of the pack's, in its order."""
    for content, record in zip(read_pack(pack), records, strict=True):
        if "checksum" not in content:
            yield Finding(UNCHECKED, "Edits since packing, as an earlier plbench wrote no checksums", record)
        elif content["checksum"] != checksum(content):
            yield Finding(REFUSED, "A record was edited after it was packed", record)
        yield _check_id(record)
        yield from _check_recipe(record)
        with refusing(f"{pack} holds damaged scores for {record.title}", "Pack its results again."):
            yield from _check_metrics(record)


def _check_id(record: Result) -> Finding:
    role = record.tuned, record.tuning, record.recipe.shared
    if record.id in (record.hash, former_id(record, *role, record.method.first_stage, None)):
        return Finding(CHECKED, "The id is the hash of the cell's data, mask, seed, recipe and method", record)
    return Finding(REFUSED, "The data, mask, seed, recipe or method is not the one that the cell's id hashes", record)


def _built_in_reader(record: Result) -> DatasetReader | None:
    reader = DATASETS.all().get(record.dataset.name)
    return reader if reader and reader.built_in else None


def _check_recipe(record: Result) -> Iterator[Finding]:
    """Captions give the recipe's name and its changes, so the values must be just those."""
    recipe, reader = record.recipe, _built_in_reader(record)
    if record.method.imported:
        return
    if recipe.source or recipe.name not in RECIPES:
        yield Finding(UNCHECKED, f"The recipe {recipe.name}, which has the submitter's own values or code", record)
        return
    named = build_recipe(recipe.name, reader.family if reader else "").values()
    declared, used = json.loads(json.dumps(named | recipe.changed)), recipe.shared_values
    declared["backbone"] = str(declared["backbone"]).partition(":")[0]
    if hidden := [name for name in used if used[name] != declared.get(name)]:
        yield Finding(REFUSED, f"The recipe differs from {recipe.name} without saying so, in {some(hidden)}", record)
    else:
        yield Finding(CHECKED, f"The recipe is {recipe.name}, with only the changes that it lists", record)


def _check_metrics(record: Result) -> Iterator[Finding]:
    if not all(map(_is_possible, record.evaluations)):
        yield Finding(REFUSED, "A metric is not a percentage, or an F1 does not fit its precision and recall", record)
    if record.is_metrics_only and record.evaluations:
        yield Finding(
            UNCHECKED, "The metrics, since the pack holds no scores. `plbench pack --scores` adds them", record
        )
    names = stored_names(record)
    for evaluation in (item for item in record.evaluations if scores_name("test", item) in names):
        scores, labels = stored_split(record, evaluation, "test")
        if LabelCounts(**label_counts(labels)) != record.dataset.test_labels:
            yield Finding(REFUSED, "The test labels are not those that the record counts", record)
        computed = defined(
            evaluate(scores, labels, groups=stored_classes(record)[1]) | calibration_metrics(scores, labels)
        )
        wrong = [name for name, value in evaluation.test.items() if not _agree(value, computed.get(name))]
        if wrong or not np.isfinite(scores).all():
            yield Finding(REFUSED, f"The scores do not give the recorded {some(wrong) or 'metrics'}", record)
        else:
            yield Finding(CHECKED, "The scores give the metrics that the tables show", record)


def _agree(recorded: float | None, computed: float | None) -> bool:
    if recorded is None or computed is None:
        return recorded is computed
    return math.isclose(recorded, computed, abs_tol=_TOLERANCE)


def _is_possible(evaluation: Evaluation) -> bool:
    metrics = evaluation.test
    for kind in "CO":
        precision, recall, f1 = (metrics.get(kind + name) or 0 for name in ("P", "R", "F1"))
        if not _agree(f1, 2 * precision * recall / (precision + recall) if precision + recall else 0):
            return False
    return all(0 <= (metrics.get(name) or 0) <= 100 for name in METRICS)


def check_data(records: Sequence[Result], root: Path | None) -> Iterator[Finding]:
    """Read the built-in datasets that `root` holds, or that need no files, and draw their masks again."""
    for cells in grouped(records, lambda record: (record.dataset.name, record.dataset.hash, record.dataset.options)):
        described, reader = cells[0].dataset, _built_in_reader(cells[0])
        if reader is None or not (root or reader.name == BUILT_IN_DATASET):
            continue
        options = resolve(reader.name, reader.options, described.options)
        if reader.name == BUILT_IN_DATASET and sum(options.values()) > _MOST_GENERATED_IMAGES:
            continue
        skips = cells[0].origin.skip_bad_images
        data = Data(reader.name, reader.family, options, *load(reader, root, options, skip_bad_images=skips))
        if data.description.hash == described.hash:
            yield Finding(CHECKED, f"The images and labels of {reader.name} have the hash that they have here")
            for cell in cells:
                if cell.dataset.model_dump(include=_SIZES) != data.description.model_dump(include=_SIZES):
                    yield Finding(REFUSED, f"The sizes that it states are not those of {reader.name}", cell)
        elif reader.name == BUILT_IN_DATASET:
            yield Finding(REFUSED, f"The hash of {reader.name} is not that of the built-in data")
        else:  # the labels must still agree, or the masks would not
            yield Finding(UNCHECKED, f"The pixels of {reader.name}. Its hash is not that of the copy in {root}")
        for cell in {tuple(cell.label_files): cell for cell in cells}.values():
            has_others = cell.label_files and (
                label_hash(stored_labels(cell, "test/labels")) != label_hash(data.dataset.test.labels)
            )
            if has_others or cell.dataset.test_labels != data.description.test_labels:
                yield Finding(REFUSED, f"The test labels are not those of {reader.name}")
        for alike in grouped(cells, lambda record: (record.setting, record.seed)):
            yield from _check_mask(data, alike)


def _check_mask(data: Data, cells: Sequence[Result]) -> Iterator[Finding]:
    spec, setting = cells[0].setting, SETTINGS.all().get(cells[0].setting.name)
    if spec.source or not (setting and setting.built_in) or spec.options.get("file") or spec.options.get("blocks_file"):
        return
    with refusing(f"The mask of {cells[0].title} cannot be drawn", "Pack its results again."):
        options = resolve(setting.name, setting.options, spec.options)
        labels = setting.hide(data.dataset, spec.proportion, cells[0].seed, options)
    drawn = {"hash": label_hash(labels), **label_counts(labels)}
    for cell in cells:
        is_same = cell.mask.model_dump(include=set(drawn)) == drawn
        text = f"The mask {'is' if is_same else 'is not'} the one that its setting and seed draw from the labels"
        yield Finding(CHECKED if is_same else REFUSED, text, cell)
