"""For tests that compare a method with numbers from its authors' code."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch

from plbench.method.objective import Objective, Setup, build_head
from plbench.method.registry import METHODS


def reference(name):
    return json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())


def build(name, labels, options=None, **setup):
    """The method's loss and its head."""
    method = METHODS.get(name)
    options = method.resolve_options("", options or {})
    setup = Setup(train_labels=labels if hasattr(labels, "tocsr") else np.array(labels, np.int8), **setup)
    return Objective(method, options, setup), build_head(method, options, setup)


def leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def drawn_from(name, shape):
    """Weights that the authors' model was given too. NumPy keeps this generator's numbers fixed."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape))


def assert_close(actual, expected, rtol=1e-6, atol=1e-8):
    np.testing.assert_allclose(
        actual.detach().numpy(), torch.as_tensor(expected, dtype=torch.float64).detach(), rtol=rtol, atol=atol
    )
