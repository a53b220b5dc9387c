"""The model card: what a model is, how well it did, and what was checked."""

import math
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from ..base.console import count
from ..base.errors import some
from ..base.labels import count_by_class, known_by_class, never_empty_note
from ..base.markup import escape, text_table
from ..models.backbone import GIVEN_FEATURES, UNTRAINED
from ..planning.cells import Cell
from ..results.best_model import Choice
from ..results.metrics import average_precision, by_class
from .folder import MANIFEST, ONNX, Manifest

SAME_WEIGHTS = 0.01
"""Beyond this difference in any score, retraining has arrived at another model."""
_METRICS = ("mAP", "OP", "OR", "OF1", "CP", "CR", "CF1")
_FEWEST_TEST_POSITIVES = 5
"""With fewer, one image decides a class's AP, precision and recall."""


def model_card(manifest: Manifest, cell: Cell, choice: Choice, odds: np.ndarray, cut: float) -> str:
    """`odds` are the log odds of the test images, and `cut` is the threshold as log odds."""
    few = f"A class with under {_FEWEST_TEST_POSITIVES} test positives is not measured."
    sections = {
        "What to expect": escape(expectations(manifest)),
        "Use": _use(manifest),
        "Training": _bullets(_training(cell, choice)),
        "Test scores": _scores(manifest.provenance, cell),
        "Checks at export": _bullets(verification(manifest.provenance)),
        "Limits": _bullets(_limits(manifest, cell, choice)),
        "Classes": f"The scores are on {tested_on(cell)}. {few}\n\n{_classes(manifest, cell, odds, cut)}",
    }
    title = f"# {escape(cell.data.name)}: an image tagger with {count(len(manifest.classes), 'tag')}"
    return "\n\n".join([title, *(f"## {heading}\n\n{text}" for heading, text in sections.items())])


def expectations(manifest: Manifest) -> str:
    provenance, figures = manifest.provenance, []
    if not manifest.expected:
        return (
            f"{provenance['thresholds']} No training label is positive, so the scores are not calibrated, and the "
            "precision and recall to expect are unknown."
        )
    for name, value in manifest.expected.items():
        low, high = provenance["expected_ranges"][name]
        figures.append(f"{value:.0f} % {name} ({math.floor(low)} to {math.ceil(high)})")
    return (
        f"{provenance['thresholds']} On new images like the training images, expect {' and '.join(figures)}. These "
        f"95 % ranges and the calibration come from {provenance['calibrated_on']}, blanks included."
    )


def tested_on(cell: Cell) -> str:
    images, counts = count(len(cell.data.dataset.test), "test image"), cell.data.description.test_labels
    if counts.unknown:
        return f"the known labels of {images}, which are partly labelled and may be far from a fair sample"
    if cell.data.options.get("blank") == "negative-in-test":
        return f"{images}, which are partly labelled and have their blanks counted as absent"
    return f"{images}, which are fully labelled"


def verification(provenance: Mapping[str, Any]) -> list[str]:
    checks, now, then = provenance["checks"], provenance["test"]["mAP"], provenance["recorded_mAP"]
    sentences = ["The weights were retrained."] if checks["retrained"] else []
    if (difference := checks["from_record"]) is None:
        sentences.append("The run's scores had been deleted, and could not be compared.")
    else:
        sentences.append(f"Before calibration, the test and validation scores {_agreement(difference)} the run's.")
    if (difference or 0) > SAME_WEIGHTS:
        cause = "A GPU, other hardware or other cells beside it" if checks["retrained"] else "Other hardware"
        sentences.append(f"{cause} can change the rounding. The thresholds and the card are of the exported weights.")
        if now is not None and then is not None:
            sentences.append(f"On the known test labels, mAP has moved by {now - then:+.2f}.")
    images = count(checks["reloaded_images"], "test image")
    sentences.append(f"Loaded from the folder, the model's scores of {images} {_agreement(checks['reloaded'])} these.")
    if checks["onnx"] is not None:
        sentences.append(f"In onnxruntime, the scores {_agreement(checks['onnx'])} torch's in float32.")
    return sentences


def seldom_tagged_advice(positives: Mapping[str, int], classes: int) -> str:
    named = [f"{name} ({count(number, 'known positive')})" for name, number in positives.items()]
    return (
        f"{len(named):,} of {classes:,} classes will hardly ever be tagged: {some(named, 10)}. Label more images that "
        "show them, use stronger features, or lower their thresholds in model.json."
    )


def _agreement(difference: float) -> str:
    return f"differ by at most {difference:.1g} from" if difference else "are identical to"


def _use(manifest: Manifest) -> str:
    steps, borrowed = manifest.preprocessing, manifest.architecture.borrowed
    plugin = " --plugin FILE" if borrowed and not borrowed.built_in else ""
    if steps is None:
        length = manifest.architecture.map_shape[0]
        given, reading = "features.npy", f"Each row is a vector of {length:,} features, made as those of training were"
        onnx_input = f"`features`, float32 [batch, {length}]"
    else:
        given, side = "photos/", steps.size
        reading = f"An image is turned upright, made RGB and resized whole to {side} × {side} (bilinear, antialiased)"
        onnx_input = f"`pixels`, float32 [batch, 3, {side}, {side}] from 0 to 255, and normalises them itself"
    text = (
        f"```sh\nplbench predict THIS_FOLDER {given} --out tags.csv{plugin}\n```\n\n"
        f"{reading}. It gets a probability for each class, and a tag where that reaches the class's "
        f"threshold in `{MANIFEST}`. It was evaluated in {manifest.architecture.precision}."
    )
    if borrowed and plugin:
        text += f" Its head or pooling is code, from the plugin that defines {escape(borrowed.method)}."
    if manifest.provenance["checks"]["onnx"] is not None:
        text += (
            f"\n\n`{ONNX}` takes {onnx_input}. "
            "It gives `scores` and `logits`, [batch, classes], in the order of the table below."
        )
    return text


def _training(cell: Cell, choice: Choice) -> list[str]:
    record, recipe, about = choice.record, cell.recipe, cell.method.about
    start = "random weights" if cell.backbone.weights_hash == UNTRAINED else "pretrained weights"
    place, _, statistics = recipe.freeze.partition("+")
    frozen = {"none": "all of it trained", "all": "frozen"}.get(place, f"frozen up to {place}")
    frozen += ", with any BatchNorm statistics fixed" if statistics else ""
    length = f"after {count(choice.evaluation.epoch + 1, 'epoch')} of {recipe.epochs}"
    if not cell.method.trains:
        frozen, length = "frozen", "with no gradient step"
    choosing = "Nothing was chosen on validation." if math.isnan(choice.merit) else "Chosen on validation."
    if cell.tuning and cell.tuning.trial:
        choosing = "Its values come from trials that held images out, and it then trained on all."
    if record.folds:
        choosing = f"Its values come from {len(record.folds)}-fold cross-validation."
    return [
        f"Data: {cell.data.name}, setting {record.setting.title}, "
        f"with {record.mask.known_share:.0%} of the labels known. "
        f"{len(cell.mask.training_rows):,} training and {len(cell.mask.validation_rows):,} validation images.",
        f"Method: {cell.method.name}{_values(cell.options)}. {about.citation}".strip(),
        "Backbone: none, since the dataset gives the features."
        if cell.backbone.name == GIVEN_FEATURES
        else f"Backbone: {cell.backbone.name}, from {start}, {frozen}.",
        f"Recipe: {recipe.name}{_values(record.recipe.changed)}, seed {cell.seed}.",
        f"Weights: {'the moving average' if choice.evaluation.weights == 'ema' else 'raw'}, "
        f"{length}. {choosing} Cell {cell.id}.",
        *choice.notes,
    ]


def _values(values: Mapping[str, Any]) -> str:
    """Without the folders of paths, since a card is passed on."""
    shown = {name: PurePath(value).name if str(value).startswith("/") else value for name, value in values.items()}
    return f" ({', '.join(f'{name}={value}' for name, value in shown.items())})" if values else ""


def _scores(provenance: Mapping[str, Any], cell: Cell) -> str:
    kinds = {"this model's": provenance["test"], "0.5": provenance["test_at_0.5"]}
    rows = [[title, *(_number(metrics[name]) for name in _METRICS)] for title, metrics in kinds.items()]
    return (
        f"{text_table(['thresholds', *_METRICS], rows, 'pipe')}\n\nIn per cent, on {tested_on(cell)}. They chose "
        "nothing. P is precision and R recall, over all labels (O) or averaged over classes (C); CF1 is the harmonic "
        "mean of CP and CR."
    )


def _limits(manifest: Manifest, cell: Cell, choice: Choice) -> list[str]:
    limits = ["Scores are probabilities only for images like those that it trained on."] if manifest.expected else []
    if manifest.expected and not cell.mask.annotation.random_sample:
        limits.append(
            "They and the ranges assume that a class is labelled no more readily where it is easy to see. If it is, "
            "images hold more classes than they say, and recall is lower."
        )
    if cell.origin.table and (note := never_empty_note(cell.mask.visible)):
        of_names = "No row is empty of all classes. If some new images are, precision will be lower than expected."
        limits.append(of_names if cell.method.scores_by_names else note)
    seldom, known = manifest.provenance["seldom_tagged"], known_by_class(cell.mask.labels)
    unlabelled = [name for name, labels in zip(manifest.classes, known, strict=True) if not labels]
    if unlabelled and cell.method.scores_by_names:
        limits.append(f"These classes have no label, and can be tagged from their names alone: {some(unlabelled, 20)}.")
    if seldom:
        limits.append(seldom_tagged_advice(seldom, len(manifest.classes)))
    if cell.backbone.weights_hash not in (UNTRAINED, GIVEN_FEATURES):
        limits.append(f"The folder holds weights of {cell.backbone.name}, whose licence applies to it.")
    notes = [*cell.data.dataset.notes, *cell.mask.description.notes, *choice.record.method.notes]
    return [*limits, *(f"Note: {note}." for note in notes)]


def _classes(manifest: Manifest, cell: Cell, odds: np.ndarray, cut: float) -> str:
    labels, rows = cell.data.dataset.test.labels, []
    precisions, taught = average_precision(odds, labels), count_by_class(cell.mask.labels, 1)
    for column, (truth, scores) in enumerate(by_class(labels, odds)):
        tagged = (scores >= cut) & (truth != 0)
        hits, positives = int((tagged & (truth == 1)).sum()), int((truth == 1).sum())
        precision = hits / tagged.sum() if tagged.any() and (truth == -1).any() else math.nan
        measures = [precisions[column], precision, hits / max(positives, 1)]
        figures = [_number(100 * share if positives >= _FEWEST_TEST_POSITIVES else None) for share in measures]
        rows.append([escape(manifest.classes[column]), f"{taught[column]:,}", f"{positives:,}", *figures])
    return text_table(["class", "training positives", "test positives", "AP", "precision", "recall"], rows, "pipe")


def _number(value: float | None) -> str:
    return "–" if value is None or math.isnan(value) else f"{value:.1f}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escape(line)}" for line in lines)
