"""From an exported folder to a scorer that is known to compute what it did when it was exported."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..base.errors import InputError, describe, some
from .folder import MANIFEST, WEIGHTS, Manifest, read_weights
from .scorer import PREPARED, Scorer, pattern

# Float32 logits differ by about 1e-5 between processors.
_PATTERN_TOLERANCE = 5e-3


def open_scorer(folder: Path, manifest: Manifest) -> Scorer:
    """On the CPU, in float32."""
    tensors, borrowed = read_weights(folder, manifest), manifest.architecture.borrowed
    fix = (
        "Give --plugin the file as it was, or export again."
        if borrowed and not borrowed.built_in
        else "Export it again."
    )
    try:
        scorer = build_scorer(manifest, tensors)
        logits, expected = torch.tensor(pattern_logits(scorer, manifest)), torch.tensor(manifest.pattern_logits)
    except InputError as error:
        raise InputError(f"{folder} cannot be loaded. {error}") from error
    except Exception as error:  # the folder may say anything, and a head is anyone's code
        raise InputError(f"{folder} does not fit the code that would run it ({describe(error)}). {fix}") from error
    if logits.shape != expected.shape or not torch.allclose(logits, expected, rtol=1e-3, atol=_PATTERN_TOLERANCE):
        raise InputError(
            f"{folder} no longer scores its test pattern as it did at export: {MANIFEST} was edited, or the code of "
            f"its backbone or head has changed. {fix}"
        )
    return scorer


def build_scorer(manifest: Manifest, tensors: Mapping[str, Tensor]) -> Scorer:
    state = {name: value for name, value in tensors.items() if not name.startswith(PREPARED)}
    with torch.random.fork_rng(devices=[]):
        _refuse_other_shapes(manifest, tensors, state)
        scorer = Scorer(manifest, tensors)
    scorer.load_state_dict(state)
    return scorer.requires_grad_(False).eval().to(memory_format=torch.channels_last)


def pattern_logits(scorer: Scorer, manifest: Manifest) -> list[float]:
    with torch.no_grad():
        if manifest.preprocessing is None:
            steps = torch.arange(manifest.architecture.map_shape[0]) % 7 - 3
            return scorer(scorer.feature_mean + steps[None] / scorer.feature_scale)[0].tolist()
        return scorer(pattern(manifest.preprocessing.size))[0].tolist()


def _refuse_other_shapes(manifest: Manifest, tensors: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    """Before any memory is taken, since a few bytes of a manifest could ask for any amount."""
    try:
        with torch.device("meta"):
            shapes = {name: value.shape for name, value in Scorer(manifest, tensors).state_dict().items()}
    except Exception:  # a constructor may need real numbers; any other fault shows again when it has them
        return
    held = {name: value.shape for name, value in state.items()}
    if strays := sorted(name for name in shapes.keys() | held.keys() if shapes.get(name) != held.get(name)):
        raise ValueError(f"{WEIGHTS} and the network differ in {some(strays, 3)}")
