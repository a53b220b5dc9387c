"""A scorer as an ONNX file, checked against torch in onnxruntime."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..base.errors import InputError, describe
from ..base.files import write_whole
from .model import probabilities
from .scorer import Scorer

_CHECKED_IMAGES = 8
_TOLERANCE = 1e-3
_FIX = "Export it without --onnx."


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(f"--onnx needs {', '.join(missing)}. Install them with: pip install {' '.join(missing)}")
    if torch.__version__ < "2.9":  # torch compares its version number by number
        raise InputError(
            f"--onnx needs torch 2.9 or later, since the exporter of {torch.__version__} does not work with today's "
            "onnxscript. Upgrade with: pip install --upgrade torch torchvision"
        )


def write_onnx(path: Path, scorer: Scorer, pixels: Tensor) -> float:
    """Gives the largest difference between onnxruntime's scores and torch's, both in float32."""
    import onnxruntime

    pixels = pixels[:_CHECKED_IMAGES].float().contiguous()
    name = "features" if pixels.ndim == 2 else "pixels"
    try:
        with _quietly(), scorer.register_forward_hook(lambda module, inputs, logits: (logits.sigmoid(), logits)):
            program = torch.onnx.export(
                scorer,
                (pixels[[0] * 3],),  # traced with one image, the batch's size would be fixed
                input_names=[name],
                output_names=["scores", "logits"],
                dynamic_shapes={"pixels": {0: torch.export.Dim("batch")}},
                dynamo=True,
            )
        assert program is not None
        model = program.model_proto
        for node in model.graph.node:  # the exporter notes the path and line of each operation's source
            del node.metadata_props[:]
        data = model.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        outputs = [session.run(["scores"], {name: batch.numpy()})[0] for batch in (pixels, pixels[:1])]
    except Exception as error:  # the exporter and the runtime raise many kinds
        cause = describe(error.__cause__ or error)
        raise InputError(f"This model cannot be turned into ONNX ({cause}). {_FIX}") from error
    with torch.no_grad():
        expected = probabilities(scorer(pixels).numpy())
    difference = float(np.max([abs(scores - expected[: len(scores)]).max() for scores in outputs]))
    if not difference <= _TOLERANCE:
        raise InputError(f"In onnxruntime this model's scores differ from torch's by {difference:.2g}. {_FIX}")
    write_whole(path, data)
    return difference


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports each of its steps, and each operator that it does not need."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
