"""`plbench export`: from the cell that validation chose to a folder that stands alone."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import __version__
from ..base.annotation import Annotation
from ..base.console import say, warn
from ..base.errors import InputError, refusing
from ..base.labels import dense_rows
from ..method.registry import METHODS
from ..models.backbone import GIVEN_FEATURES
from ..planning.cells import Cell
from ..planning.folds import split_units
from ..results.best_model import Choice
from ..results.metrics import defined, evaluate, logit
from ..results.score_files import SCORES, read_scores, scores_name
from ..results.selection import Rule
from ..training.hardware import autocast
from ..training.pixels import load_checked
from ..training.streams import FeatureStream
from .calibration import Calibration, Calibrator
from .card import SAME_WEIGHTS, expectations, model_card, seldom_tagged_advice, tested_on, verification
from .expectation import Expectation, expect
from .folder import ONNX, Architecture, Borrowed, Manifest, Preprocessing, drafting, write_manifest, write_weights
from .held_out import HeldOut, held_out
from .model import BATCH_SIZE, probabilities
from .onnx_file import write_onnx
from .scorer import PREPARED, Scorer, build_scorer, deployed, open_scorer, pattern_logits
from .thresholds import Goal, Threshold, choose_threshold, seldom_tagged
from .trained import Trained, trained_network

_CHECKED_IMAGES = 64
_ROUNDING = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1}
"""Beyond these a difference is a fault. A GPU's float32 convolutions round to 10 bits."""


def calibrate(
    cell: Cell, choice: Choice, trained: Trained, thresholds: np.ndarray
) -> tuple[HeldOut, Calibration, Expectation | None]:
    """From training images alone. With no known positive there is nothing to fit, and the scores stay as they are."""
    held, calibrator = held_out(cell, choice.evaluation, trained), Calibrator.of(cell)
    labels, units = dense_rows(cell.mask.visible, held.rows), split_units(cell.data.dataset)[held.rows]
    if not calibrator.positives.any():
        ones = np.ones(labels.shape[1])
        return held, Calibration(ones, 0 * ones, lambda logits, _: probabilities(logits)), None
    calibration = calibrator.fit(held.logits, labels)
    return held, calibration, expect(calibrator, calibration, held.logits, labels, units, thresholds)


def export(cell: Cell, choice: Choice, rule: Rule, goal: Goal, out: Path, device: torch.device, onnx: bool) -> None:
    trained, by_names = trained_network(cell, choice, device), cell.method.scores_by_names
    logits = {part: trained.evaluated(part) for part in trained.stream.spec.parts if part != "train"}
    held, calibration, expectation = calibrate(cell, choice, trained, goal.candidates)
    threshold = choose_threshold(goal, expectation)
    cut, tested = logit(threshold.probability), _test_odds(cell, calibration, logits["test"])

    tensors = _tensors_of(cell, trained)
    tensors |= {name: torch.tensor(getattr(calibration, name)).float() for name in ("slopes", "offsets")}
    manifest = _manifest_of(cell, trained, threshold)
    advice = "A head must accept blank labels, and the shapes of its parameters and buffers must not depend on them."
    with refusing(f"{cell.method.name} cannot be rebuilt without its training data", advice):
        manifest.pattern_logits = pattern_logits(build_scorer(manifest, tensors), manifest)
    with drafting(out) as draft:
        manifest.weights_sha256 = write_weights(draft, tensors)
        scorer, pixels = open_scorer(draft, manifest), _sample_pixels(trained)
        differences = {
            "retrained": trained.retrained,
            "from_record": _against_record(choice, logits),
            "reloaded": _against_evaluation(scorer, trained, tested, pixels),
            "reloaded_images": len(pixels),
            "onnx": write_onnx(draft / ONNX, scorer, pixels) if onnx else None,
        }
        seldom = seldom_tagged(manifest.classes, calibration.log_odds(held.logits), cut, cell.mask.labels, by_names)
        provenance = _provenance(cell, choice, rule, tested, threshold)
        manifest.provenance = provenance | {
            "calibrated_on": held.source if expectation else None,
            "checks": differences,
            "seldom_tagged": seldom,
        }
        write_manifest(draft, manifest, model_card(manifest, cell, choice, tested, cut))

    has_drifted = (differences["from_record"] or 0) > SAME_WEIGHTS
    (warn if has_drifted else say)(" ".join(verification(manifest.provenance)))
    say(expectations(manifest))
    if (test := provenance["test"])["OP"] is not None:
        say(f"It has {test['OP']:.1f} % precision and {test['OR']:.1f} % recall on {tested_on(cell)}.")
    if seldom:
        warn(seldom_tagged_advice(seldom, len(manifest.classes)))


def _test_odds(cell: Cell, calibration: Calibration, logits: np.ndarray) -> np.ndarray:
    """In the layout of the test labels, which may be sparse."""
    labels = cell.data.dataset.test.labels
    return calibration.log_odds(logits, slice(None) if isinstance(labels, np.ndarray) else labels.indices)


def _manifest_of(cell: Cell, trained: Trained, threshold: Threshold) -> Manifest:
    backbone, classes, classifier = cell.backbone, list(cell.data.dataset.classes), trained.network.classifier
    steps: dict[str, Any] = {"size": backbone.image_size, "mean": backbone.mean, "std": backbone.std}
    steps["white"] = cell.data.train_images.whites._asdict()
    return Manifest(
        classes=classes,
        thresholds=dict.fromkeys(classes, threshold.probability),
        expected=threshold.expected,
        preprocessing=None if backbone.name == GIVEN_FEATURES else Preprocessing.model_validate(steps),
        architecture=Architecture(
            backbone=backbone.name,
            map_shape=backbone.map_shape,  # type: ignore[arg-type]
            cached_features=trained.stream.spec.recipe.cache_features,
            scaled_per_image=cell.recipe.standardise == "per-image" and not cell.need.raw,
            bias=classifier is not None and classifier.bias is not None,
            borrowed=_borrowed(cell, trained.conditions.prior),
            precision=str(trained.stream.precision).removeprefix("torch."),  # type: ignore[arg-type]
            calibrated=True,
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
        annotation=cell.annotation if "annotation" in piece.keys else Annotation(),
        prepared={name: value for name, value in _prepared(cell).items() if not isinstance(value, np.ndarray)},
    )


def _prepared(cell: Cell) -> dict[str, Any]:
    piece = cell.method.head or cell.method.pooling
    return dict(cell.prepared.values) if piece and "prepared" in piece.keys else {}


def _provenance(cell: Cell, choice: Choice, rule: Rule, tested: np.ndarray, threshold: Threshold) -> dict[str, Any]:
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
        "thresholds": threshold.summary,
        "expected_ranges": threshold.ranges,
        "test": defined(evaluate(tested, labels, logit(threshold.probability))),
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
