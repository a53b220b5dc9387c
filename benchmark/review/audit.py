"""What `plbench inspect` finds out about a dataset and its masks, as a report and as a picture."""

import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.console import count, format_setting
from ..base.errors import InputError, some
from ..base.hashing import generator_for
from ..base.labels import Labels, count_by_class, dense_rows, known_by_class, label_counts, label_hash
from ..base.markup import text_table
from ..base.pictures import drawing
from ..data.dataset import Dataset, DatasetReader
from ..data.images import accept_images, copies_across, survey_images, without_leaks
from ..data.mask_files import Blocks
from ..table.columns import CLASS_NAMES
from ..table.locate import ClassFinder
from ..table.sheet import Sheet, fold, open_sheet, quoted, read_decimal, tidy

WORK = ("learning", "annotation")
Costs = Mapping[str, np.ndarray]
"""For each kind of work, its cost for each class: the paper's p and q."""
_COLOURS = {"absent": "#3b6fb6", "unknown": "#dcdcdc", "present": "#d62728"}
_MOST_ROWS, _MOST_COLUMNS, _MOST_NAMES, _MOST_LISTED = 200, 600, 100, 200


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
        dataset = without_leaks(dataset)[0] if reader.is_table else dataset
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


def render_text(report: Mapping[str, Any]) -> str:
    test, masks = report["test"], report["settings"]
    titles = [format_setting(mask["setting"], mask["proportion"]) for mask in masks]
    parts = {**dict(zip(titles, masks, strict=True)), "test split": test}
    lines = [
        f"{report['dataset']}: {report['images']:,} training and {test['images']:,} test images, "
        f"{len(report['classes']):,} classes",
        *(f"Note: {note}." for note in report["notes"]),
        *(f"Note on {title}: {note}." for title in titles for note in parts[title]["setting_notes"]),
        *filter(None, [report["never_empty"]]),
    ]
    if pairs := [f"{pair['test']} = {pair['train']}" for pair in report["duplicates"] or ()]:
        lines.append(f"Test images that are copies of training images: {len(pairs):,} ({some(pairs)}).")
    else:
        was_checked = report["duplicates"] is not None
        lines.append("No test image is a copy of a training image." if was_checked else "The images were not checked.")
    counted = ("positives", "negatives", "unknown", "images_without_positive")
    shares = [
        [title, f"{part['known_percent']:.2f}", f"{part['positive_percent']:.2f}", *(f"{part[x]:,}" for x in counted)]
        for title, part in parts.items()
    ]
    work = [[title, *(_work(parts[title]["workload"], kind) for kind in WORK)] for title in titles]
    by_class = [
        [name, *(f"{part['class_positives'][at]:,} / {part['class_negatives'][at]:,}" for part in parts.values())]
        for at, name in enumerate(report["classes"][:_MOST_LISTED])
    ]
    gaps = [
        f"{title}: no {kind} in {len(names):,} of the classes: {some(names, 10)}"
        for title, part in parts.items()
        for kind in ("positive", "negative")
        if (names := part[f"classes_without_{kind}"])
    ]
    unlisted = len(report["classes"]) - len(by_class)
    annotators = count(masks[0]["workload"]["annotators"], "annotator")
    return "\n\n".join(
        [
            "\n".join(lines),
            text_table(["labels", "known %", "positive %", *counted[:3], "images with no positive"], shares),
            text_table([f"workload, {annotators}", *(f"{kind} (% of full labels)" for kind in WORK)], work),
            text_table(["positives / negatives", *parts], by_class)
            + (f"\n... and {unlisted:,} more, which --json lists" if unlisted else ""),
            "\n".join(gaps) or "Every class has a positive and a negative throughout.",
        ]
    )


def _work(workload: Mapping[str, float], kind: str) -> str:
    amount, full = workload[kind], workload[f"{kind}_full"]
    return f"{amount:,.2f}".removesuffix(".00") + (f" ({100 * amount / full:.2f})" if full else "")


def picture_places(dataset: Dataset, masks: Sequence[AuditedMask]) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns to draw: a sample of the images and the most labelled classes, both ordered by block."""
    truth, blocks = dataset.train.labels, blocks_in_use(dataset, masks)
    block_of = {name: place for place, block in enumerate(blocks.values()) for name in block}
    class_blocks = np.array([block_of.get(name, len(blocks)) for name in dataset.classes])
    columns = np.sort(np.argsort(-known_by_class(truth), kind="stable")[:_MOST_COLUMNS])
    columns = columns[np.argsort(class_blocks[columns], kind="stable")]
    rows = np.sort(generator_for("picture").permutation(truth.shape[0])[:_MOST_ROWS])
    leading = next((mask for mask in masks if mask.blocks), None)
    if leading is None:  # sorted rows would show a diagonal in any labels
        return rows, columns
    is_known = dense_rows(leading.labels, rows)[:, columns] != 0
    first = np.where(is_known.any(axis=1), is_known.argmax(axis=1), len(columns))
    return rows[np.argsort(first, kind="stable")], columns


def draw_matrices(path: Path, dataset: Dataset, masks: Sequence[AuditedMask]) -> None:
    """Figure 1 of Shen et al., ACM MM 2024: the same images under each setting."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    rows, columns = picture_places(dataset, masks)
    names = [dataset.classes[column][:30] for column in columns.tolist()] if len(columns) <= _MOST_NAMES else []
    across = min(len(masks), 3)
    down = -(-len(masks) // across)
    with drawing(path, "inspect", dpi=150) as figure:
        figure.set_size_inches(across * min(max(4, 0.1 * len(columns)), 9), 6 * down)
        for place, mask in enumerate(masks, start=1):
            axes = figure.add_subplot(down, across, place, title=mask.title, yticks=[])
            matrix, colours = dense_rows(mask.labels, rows)[:, columns], ListedColormap(list(_COLOURS.values()))
            axes.imshow(matrix, cmap=colours, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
            axes.set_xticks(range(len(names)), names, rotation=90, fontsize=6)
            axes.set_xlabel(f"{len(columns):,} of {len(dataset.classes):,} classes")
            axes.set_ylabel(f"{len(rows):,} of {len(dataset.train):,} training images")
        key = [Patch(color=_COLOURS[name], label=name) for name in ("present", "absent", "unknown")]
        figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False)
