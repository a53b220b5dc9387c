"""Whether an exported model gives the scores that evaluation gave."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..base.errors import InputError
from ..models.backbone import GIVEN_FEATURES
from ..results.best_model import Choice
from ..results.score_files import SCORES, read_scores, scores_name
from ..training.pixels import load_checked
from .model import BATCH_SIZE, probabilities
from .scorer import Scorer
from .trained import Trained

CHECKED_IMAGES = 64
SAME_WEIGHTS = 0.01
"""Beyond this difference in any score, retraining has arrived at another model."""
_ROUNDING = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1}
"""Beyond these a difference is a fault. A GPU's float32 convolutions round to 10 bits."""


def largest_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Of two sets of logits, as scores from 0 to 1."""
    return float(abs(probabilities(first) - probabilities(second)).max(initial=0))


def against_record(choice: Choice, logits: Mapping[str, np.ndarray]) -> float | None:
    """Over every test and validation score. None if the record's scores have been deleted."""
    if not (choice.record.folder / SCORES).exists():
        return None
    stored = read_scores(choice.record, *(scores_name(split, choice.evaluation) for split in logits))
    return max(map(largest_difference, logits.values(), stored))


def sample_pixels(trained: Trained) -> Tensor:
    """The first test images, read afresh, or their features if the dataset gives those."""
    part, size = trained.stream.spec.parts["test"], trained.stream.spec.backbone.image_size
    if trained.stream.spec.backbone.name == GIVEN_FEATURES:
        return torch.from_numpy(np.asarray(part.images.images)[part.rows[:CHECKED_IMAGES]])
    return torch.stack([load_checked(part.images, row, size) for row in part.rows[:CHECKED_IMAGES].tolist()])


def against_evaluation(scorer: Scorer, trained: Trained, expected: np.ndarray, pixels: Tensor) -> float:
    """The reloaded folder on pixels, against the network that it was made from on the stream that trained it."""
    stream = trained.stream
    scorer.precision = stream.precision
    with torch.no_grad():
        batches = [scorer.to(stream.device)(batch.to(stream.device)).cpu() for batch in pixels.split(BATCH_SIZE)]
    scorer.cpu().precision = torch.float32
    logits = stream.spec.parts["test"].kept(np.arange(len(pixels)), torch.cat(batches).numpy())
    difference = largest_difference(logits, expected[: len(logits)])
    if not difference <= _ROUNDING[str(stream.precision).removeprefix("torch.")]:
        raise InputError(
            f"Once reloaded, the model's scores differ from its evaluation's by {difference:.2g}, so it was not "
            "written. A head must keep all that it derives from the labels in parameters or persistent buffers, and "
            "score each image alone and without chance."
        )
    return difference
