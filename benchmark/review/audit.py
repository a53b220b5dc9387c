"""What `plbench inspect` finds out about a dataset and its masks."""

import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.console import format_setting
from ..base.errors import InputError
from ..base.labels import Labels, count_by_class, known_by_class, label_counts, label_hash
from ..data.blocks import Blocks
from ..data.dataset import Dataset, DatasetReader
from ..data.images import accept_images, copies_across, survey_images
from ..table.columns import CLASS_NAMES
from ..table.locate import ClassFinder
from ..table.sheet import Sheet, fold, open_sheet, quoted, read_decimal, tidy

WORK = ("learning", "annotation")
Costs = Mapping[str, np.ndarray]
"""For each kind of work, its cost for each class: the paper's p and q."""


class AuditedMask(NamedTuple):
    """The training labels under one setting."""

    setting: str
    proportion: float | None
    labels: Labels
    notes: Sequence[str]
    blocks: Blocks | None
    """Those that the setting uses."""

    @property
    def title(self) -> str:
        return format_setting(self.setting, self.proportion)


def audit_images(
    reader: DatasetReader, dataset: Dataset, is_wanted: bool, skip_bad_images: bool
) -> tuple[Dataset, dict[str, Any], InputError | None]:
    """The dataset that a run would train on, the report's entries on its images, and the error that would stop it."""
    if not is_wanted:
        return dataset, dict.fromkeys(("duplicates", "missing_images", "unreadable_images")), None
    surveys, prefix = survey_images(reader, dataset), "image " if isinstance(dataset.train.images, np.ndarray) else ""
    train, test = dataset.train._names, dataset.test._names
    entries = {
        "duplicates": [{"train": prefix + train[a], "test": prefix + test[b]} for a, b in copies_across(*surveys)],
        "missing_images": sum(int(survey.missing.sum()) for survey in surveys),
        "unreadable_images": sum(int((~survey.good & ~survey.missing).sum()) for survey in surveys),
    }
    try:
        return accept_images(reader, dataset, surveys, skip_bad_images), entries, None
    except InputError as error:
        return dataset, entries, error


def describe_labels(labels: Labels, classes: Sequence[str]) -> dict[str, Any]:
    counts, entries = label_counts(labels), labels.shape[0] * len(classes)
    positives, negatives = count_by_class(labels, 1), count_by_class(labels, -1)
    return {
        "images": int(labels.shape[0]),
        **counts,
        "known_percent": 100 * (counts["positives"] + counts["negatives"]) / entries,
        "positive_percent": 100 * counts["positives"] / entries,
        "class_positives": positives.tolist(),
        "class_negatives": negatives.tolist(),
        "classes_without_positive": [classes[column] for column in np.flatnonzero(positives == 0).tolist()],
        "classes_without_negative": [classes[column] for column in np.flatnonzero(negatives == 0).tolist()],
    }


def describe_masks(dataset: Dataset, masks: Sequence[AuditedMask], costs: Costs) -> list[dict[str, Any]]:
    # The paper gives every setting as many annotators as there are blocks.
    annotators = len(blocks_in_use(dataset, masks)) or 1
    return [
        {
            "setting": mask.setting,
            "proportion": mask.proportion,
            "mask_hash": label_hash(mask.labels),
            "setting_notes": list(mask.notes),
            **describe_labels(mask.labels, dataset.classes),
            "workload": workload(mask, dataset.classes, annotators, costs),
        }
        for mask in masks
    ]


def blocks_in_use(dataset: Dataset, masks: Sequence[AuditedMask]) -> Blocks:
    return next((mask.blocks for mask in masks if mask.blocks), dataset.blocks) or {}


def workload(mask: AuditedMask, classes: Sequence[str], annotators: int, costs: Costs) -> dict[str, float]:
    """Eqs. 1 and 2 of Shen et al., ACM MM 2024: both sides of each."""
    p, q = (costs[work] for work in WORK)
    columns = {name: column for column, name in enumerate(classes)}
    everything = annotators * p.sum()
    assigned = sum(p[columns[name]] for block in (mask.blocks or {}).values() for name in block)
    known = known_by_class(mask.labels)
    return {
        "annotators": annotators,
        "learning": float(assigned if mask.blocks else everything),  # Eq. 1
        "learning_full": float(everything),
        "annotation": float(known @ q),  # Eq. 2, summed by class instead of by image
        "annotation_full": float(mask.labels.shape[0] * q.sum()),
    }


def read_costs(path: Path | None, classes: Sequence[str]) -> Costs:
    """The costs in a table, and 1 wherever it gives none."""
    costs = {work: np.ones(len(classes)) for work in WORK}
    if path is None:
        return costs
    sheet = open_sheet(path, WORK, "`class`, and `learning` or `annotation` or both")
    named = sheet.require(*CLASS_NAMES)
    columns = {work: column for work in WORK if (column := sheet.find([work])) is not None}
    others = [fold(name) for column, name in enumerate(sheet.header) if column not in columns.values()]
    if not columns or any(difflib.get_close_matches(name, WORK, cutoff=0.7) for name in others):
        raise InputError(f"{path} takes the columns `class`, `learning` and `annotation`. Name them so.")
    finder, given = ClassFinder(classes), dict[tuple[str, int], int]()
    for number, cells in sheet.rows:
        sheet.refuse_extra_cells(number, cells, "Write 1.5, not 1,5.")
        at = finder.column(cells[named], f"{path}, row {number}")
        for work, column in columns.items():
            if text := tidy(cells[column]):
                cost = _cost(text, sheet, number, column)
                if given.setdefault((work, at), number) != number and cost != costs[work][at]:
                    raise sheet.error(number, column, f"this conflicts with row {given[work, at]}. Keep one.")
                costs[work][at] = cost
    if not given:
        raise InputError(f"{path} holds no cost. List each class with its costs.")
    return costs


def _cost(text: str, sheet: Sheet, number: int, column: int) -> float:
    marks = "," if sheet.separator in (",", None) else ",."
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}", text):
        fix = "Drop the mark if it is for thousands, or add a 0 after the decimals."
        raise sheet.error(number, column, f"{quoted(text)} has two readings. {fix}")
    if not 0 <= (cost := read_decimal(text)) <= 1e15:
        raise sheet.error(number, column, f"{quoted(text)} is not a cost. Write a number from 0 to 1e15, such as 1.5.")
    return cost
