"""A loss and its gradient as one fused kernel. torch keeps the kernels on disk, so only the first grid waits long."""

import logging
import os
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.console import warn
from ..base.errors import describe

# Testing each of the CPU's vector instruction sets takes seconds in every process. If one is lacking, compiling fails.
_OPTIONS = {"size_asserts": False, "compile_threads": 1, "cpp.vec_isa_ok": True}
_kernels: dict[str, Callable[..., Any] | None] = {}
"""By the traced graph, so that all of a process's cohorts share them."""


def has_compiler() -> bool:
    """The one that torch would call."""
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def compiled(
    loss_of: Callable[..., Any], state: Mapping[str, Tensor], examples: Sequence[Tensor]
) -> Callable[..., tuple[Tensor, Tensor, dict[str, Tensor]]] | None:
    """From `loss_of(state, outputs, ...)`, which gives a loss and reports, to a function that gives the gradient first.

    It takes tensors like `state` and `examples`. None if it cannot be compiled.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    inputs, names = [*state.values(), *examples], list[str]()

    def flat(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(state, tensors, strict=False)), *tensors[len(state) :]
        gradient, (loss, reported) = torch.func.grad_and_value(loss_of, argnums=1, has_aux=True)(*given)
        names[:] = reported
        return [gradient, loss, *reported.values()]

    try:
        # It fails on a tensor that is no input, such as a global, whose values a kernel would not follow.
        graph = make_fx(flat, tracing_mode="fake")(*inputs)
    except Exception:
        return None
    constants = [value.tolist() for value in (*graph.buffers(), *vars(graph).values()) if isinstance(value, Tensor)]
    key = repr((graph.code, constants, [(tensor.shape, tensor.dtype) for tensor in inputs], torch.get_num_threads()))
    if key not in _kernels:
        _kernels[key] = _kernel(graph, inputs)
    if (kernel := _kernels[key]) is None:
        return None

    def run(state: Mapping[str, Tensor], *tensors: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        gradient, loss, *reported = kernel(*state.values(), *tensors)
        return gradient, loss, dict(zip(names, reported, strict=True))

    return run


def _kernel(graph: Any, inputs: Sequence[Tensor]) -> Callable[..., Any] | None:
    from torch import _inductor

    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for CUDA, and says so
    try:
        with warnings.catch_warnings(action="ignore"):
            # Unlike `compile`, it finds a graph's code in torch's cache without generating it again.
            return _inductor.standalone_compile(
                graph, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": _OPTIONS}
            )
    except Exception as error:
        warn(f"A loss could not be compiled ({describe(error)[:100]}). It runs uncompiled, which is slower.")
        return None
