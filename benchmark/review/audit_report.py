"""An audit as text, and as a picture of the label matrix."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..base.console import count, format_setting
from ..base.errors import some
from ..base.hashing import generator_for
from ..base.labels import dense_rows, known_by_class
from ..base.markup import text_table
from ..base.pictures import drawing
from ..data.dataset import Dataset
from .audit import WORK, AuditedMask, blocks_in_use

_COLOURS = {"absent": "#3b6fb6", "unknown": "#dcdcdc", "present": "#d62728"}
_MOST_ROWS, _MOST_COLUMNS, _MOST_NAMES, _MOST_LISTED = 200, 600, 100, 200


def render_text(report: Mapping[str, Any]) -> str:
    test, masks = report["test"], report["settings"]
    titles = [format_setting(mask["setting"], mask["proportion"]) for mask in masks]
    parts = {**dict(zip(titles, masks, strict=True)), "test split": test}
    lines = [
        f"{report['dataset']}: {report['images']:,} training and {test['images']:,} test images, "
        f"{len(report['classes']):,} classes",
        *(f"Note: {note}." for note in report["notes"]),
        *(f"Note on {title}: {note}." for title in titles for note in parts[title]["setting_notes"]),
        _on_images(report),
    ]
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


def _on_images(report: Mapping[str, Any]) -> str:
    if report["duplicates"] is None:
        return "The images were not checked."
    pairs = [f"{pair['test']} = {pair['train']}" for pair in report["duplicates"]]
    if not pairs:
        return "No test image is a copy of a training image."
    return f"Test images that are copies of training images: {len(pairs):,} ({some(pairs)})."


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
