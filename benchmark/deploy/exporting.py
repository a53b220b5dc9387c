"""`plbench export`: from the cell that validation chose to a folder that stands alone."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import __version__
from ..base.console import say, warn
from ..base.errors import InputError, refusing
from ..base.labels import Labels
from ..method.registry import METHODS
from ..models.backbone import GIVEN_FEATURES
from ..planning.cells import Cell
from ..planning.inputs import visible_entries
from ..results.best_model import Choice
from ..results.calibration import calibrate
from ..results.metrics import defined, evaluate
from ..results.rescoring import fitting_labels, validation_split
from ..results.score_files import SCORES, read_scores, scores_name
from ..results.selection import Rule
from ..training.hardware import autocast
from ..training.pixels import load_checked
from ..training.streams import FeatureStream
from .card import SAME_WEIGHTS, model_card, seldom_tagged_advice, verification
from .folder import ONNX, Architecture, Borrowed, Manifest, Preprocessing, drafting, write_manifest, write_weights
from .model import BATCH_SIZE, probabilities
from .onnx_file import write_onnx
from .scorer import PREPARED, Scorer, build_scorer, deployed, open_scorer, pattern_logits
from .thresholds import Goal, Thresholds, fit_thresholds, seldom_tagged
from .trained import Trained, trained_network

_CHECKED_IMAGES = 64
_ROUNDING = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1}
"""Beyond these a difference is a fault. A GPU's float32 convolutions round to 10 bits."""


def export(cell: Cell, choice: Choice, rule: Rule, goal: Goal, out: Path, device: torch.device, onnx: bool) -> None:
    labels, entries = _validation_labels(cell, rule)
    scores = None
    if cell.tuning and cell.tuning.trial:  # it trained on every image, so its thresholds come from its search
        scores, labels = validation_split(choice.record, choice.evaluation, rule)
    goal.check(labels)
    trained = trained_network(cell, choice, device)
    # Fitted and measured on the scores of the weights at hand, which retraining may have moved from the record's.
    if "validation" in trained.logits:
        scores = trained.logits["validation"][entries]
    tested, tensors = trained.logits["test"], _tensors_of(cell, trained)
    if is_calibrated := bool(choice.record.folds):
        assert scores is not None and isinstance(labels, np.ndarray)
        calibration = calibrate(scores, labels, on_one_scale=cell.method.scores_by_names)
        scores, tested = calibration.log_odds(scores), calibration.log_odds(tested)
        tensors |= {name: torch.tensor(getattr(calibration, name)).float() for name in ("slopes", "offsets")}
    thresholds = fit_thresholds(goal, len(cell.data.dataset.classes), scores, labels, is_calibrated)
    (warn if thresholds.is_fallback else say)(f"Thresholds: {thresholds.summary}")
    manifest = _manifest_of(cell, trained, thresholds.cuts, is_calibrated)
    advice = "A head must accept blank labels, and the shapes of its parameters and buffers must not depend on them."
    with refusing(f"{cell.method.name} cannot be rebuilt without its training data", advice):
        manifest.pattern_logits = pattern_logits(build_scorer(manifest, tensors), manifest)
    with drafting(out) as draft:
        manifest.weights_sha256 = write_weights(draft, tensors)
        scorer, pixels = open_scorer(draft, manifest), _sample_pixels(trained)
        differences = {
            "retrained": trained.retrained,
            "from_record": _against_record(choice, trained.logits),
            "reloaded": _against_evaluation(scorer, trained, tested, pixels),
            "reloaded_images": len(pixels),
            "onnx": write_onnx(draft / ONNX, scorer, pixels) if onnx else None,
        }
        provenance = manifest.provenance = _provenance(cell, choice, rule, tested, thresholds) | {"checks": differences}
        provenance["seldom_tagged"] = seldom_tagged(
            manifest.classes, thresholds, scores, cell.mask.labels, cell.method.scores_by_names
        )
        write_manifest(draft, manifest, model_card(manifest, cell, choice, thresholds, tested))
    has_drifted = (differences["from_record"] or 0) > SAME_WEIGHTS
    (warn if has_drifted else say)(" ".join(verification(provenance)))
    if (test := provenance["test"])["OP"] is not None:
        say(f"On known test labels, its tags have {test['OP']:.1f} % precision and {test['OR']:.1f} % recall.")
    if provenance["seldom_tagged"]:
        warn(seldom_tagged_advice(provenance["seldom_tagged"], len(manifest.classes)))


def _validation_labels(cell: Cell, rule: Rule) -> tuple[Labels | None, Any]:
    """Those that thresholds may see, and where their scores are among the evaluation's."""
    if not len(rows := cell.mask.validation_rows):
        return None, ...
    visible, clean = cell.mask.visible[rows], cell.data.dataset.train.labels[rows]
    return (clean, ...) if fitting_labels(rule) == "clean_labels" else (visible, visible_entries(visible, clean))


def _manifest_of(cell: Cell, trained: Trained, cuts: np.ndarray, calibrated: bool) -> Manifest:
    """`cuts` are the thresholds as logits."""
    backbone, classes, classifier = cell.backbone, list(cell.data.dataset.classes), trained.network.classifier
    steps: dict[str, Any] = {"size": backbone.image_size, "mean": backbone.mean, "std": backbone.std}
    steps["white"] = cell.data.train_images.whites._asdict()
    return Manifest(
        classes=classes,
        thresholds={name: float(f"{cut:.12g}") for name, cut in zip(classes, probabilities(cuts), strict=True)},
        preprocessing=None if backbone.name == GIVEN_FEATURES else Preprocessing.model_validate(steps),
        architecture=Architecture(
            backbone=backbone.name,
            map_shape=backbone.map_shape,  # type: ignore[arg-type]
            cached_features=trained.stream.spec.recipe.cache_features,
            scaled_per_image=cell.recipe.standardise == "per-image" and not cell.need.raw,
            bias=classifier is not None and classifier.bias is not None,
            borrowed=_borrowed(cell, trained.prior),
            precision=str(trained.stream.precision).removeprefix("torch."),  # type: ignore[arg-type]
            calibrated=calibrated,
        ),
    )


def _tensors_of(cell: Cell, trained: Trained) -> dict[str, Tensor]:
    """The state of a `Scorer`, with the whole backbone under its own names however it was cut for training."""
    stream, network = trained.stream, trained.network
    parts = cell.backbone.build(seed=0) if isinstance(stream, FeatureStream) else stream.backbone
    if parts.trained is not None and network.stages is not None:
        parts.trained.load_state_dict(network.stages.state_dict())
    whole: Any = parts.trained if parts.frozen is None else parts.frozen
    tensors = {f"backbone.{name}": value for name, value in whole.state_dict().items()}
    with autocast(stream.device, stream.precision):
        part, last = ("classifier", network.classifier) if network.head is None else ("head", deployed(network.head))
    tensors |= {f"network.{part}.{name}": value for name, value in last.state_dict().items()}
    if isinstance(stream, FeatureStream):
        mean, factor, _ = stream.scaling
        mean, factor = (torch.zeros_like(mean), torch.ones(())) if cell.need.raw else (mean, factor)
        tensors |= {"feature_mean": mean, "feature_scale": factor}
    arrays = {name: value for name, value in _prepared(cell).items() if isinstance(value, np.ndarray)}
    return tensors | {PREPARED + name: torch.tensor(value) for name, value in arrays.items()}


def _borrowed(cell: Cell, prior: list[float] | None) -> Borrowed | None:
    """From the registered method whose head or pooling this one has. The other parts of a combination only train."""
    parts, piece = [METHODS.get(name) for name in cell.method.parts], cell.method.head or cell.method.pooling
    lender = next((part for part in parts or [cell.method] if part.head or part.pooling), None)
    if lender is None or piece is None:
        return None
    return Borrowed(
        method=lender.name,
        built_in=lender.built_in,
        options=piece.arguments(cell.options),
        num_images=cell.mask.labels.shape[0],
        num_epochs=cell.recipe.epochs,
        initial_bias=cell.recipe.initial_bias,
        prior=prior if "prior" in piece.keys else None,
        prepared={name: value for name, value in _prepared(cell).items() if not isinstance(value, np.ndarray)},
    )


def _prepared(cell: Cell) -> dict[str, Any]:
    piece = cell.method.head or cell.method.pooling
    return dict(cell.prepared.values) if piece and "prepared" in piece.keys else {}


def _provenance(cell: Cell, choice: Choice, rule: Rule, tested: np.ndarray, thresholds: Thresholds) -> dict[str, Any]:
    """No path is part of it, since a model is passed on."""
    labels = cell.data.dataset.test.labels
    return {
        "plbench": __version__,
        "cell": cell.id,
        "dataset": cell.data.name,
        "method": cell.method.name,
        "recipe": cell.recipe.name,
        "seed": cell.seed,
        "weights": choice.evaluation.weights,
        "epochs": choice.evaluation.epoch + 1,
        "select": None if math.isnan(choice.merit) else rule.name,
        "thresholds": thresholds.summary,
        "test": defined(evaluate(tested, labels, thresholds.cuts)),
        "test_at_0.5": defined(evaluate(tested, labels, 0.0)),
        "recorded_mAP": choice.evaluation.test["mAP"],
    }


def _against_record(choice: Choice, logits: Mapping[str, np.ndarray]) -> float | None:
    """Over every test and validation score. None if the record's scores have been deleted."""
    if not (choice.record.folder / SCORES).exists():
        return None
    stored = read_scores(choice.record, *(scores_name(split, choice.evaluation) for split in logits))
    return max(map(_largest_difference, logits.values(), stored))


def _sample_pixels(trained: Trained) -> Tensor:
    """The first test images, read afresh, or their features if the dataset gives those."""
    part, size = trained.stream.spec.parts["test"], trained.stream.spec.backbone.image_size
    if trained.stream.spec.backbone.name == GIVEN_FEATURES:
        return torch.from_numpy(np.asarray(part.images.images)[part.rows[:_CHECKED_IMAGES]])
    return torch.stack([load_checked(part.images, row, size) for row in part.rows[:_CHECKED_IMAGES].tolist()])


def _against_evaluation(scorer: Scorer, trained: Trained, expected: np.ndarray, pixels: Tensor) -> float:
    """The reloaded folder on pixels, against the network that it was made from on the stream that trained it."""
    stream = trained.stream
    scorer.precision = stream.precision
    with torch.no_grad():
        batches = [scorer.to(stream.device)(batch.to(stream.device)).cpu() for batch in pixels.split(BATCH_SIZE)]
    scorer.cpu().precision = torch.float32
    logits = stream.spec.parts["test"].kept(np.arange(len(pixels)), torch.cat(batches).numpy())
    difference = _largest_difference(logits, expected[: len(logits)])
    if not difference <= _ROUNDING[str(stream.precision).removeprefix("torch.")]:
        raise InputError(
            f"Once reloaded, the model's scores differ from its evaluation's by {difference:.2g}, so it was not "
            "written. A head must keep all that it derives from the labels in parameters or persistent buffers, and "
            "score each image alone and without chance."
        )
    return difference


def _largest_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Of two sets of logits, as scores from 0 to 1."""
    return float(abs(probabilities(first) - probabilities(second)).max(initial=0))
