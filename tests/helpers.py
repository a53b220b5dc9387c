import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import plbench
from plbench.conformance import checking_values
from plbench.method.registry import METHODS
from plbench.results.reading import read_results

PROJECT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("PLBENCH_SHARED") or PROJECT.parent / "shared")
PLBENCH = [sys.executable, "-P", "-m", "plbench.tools.cli"]

# Batches of 16, 16 and 11, and an odd number of test images.
TINY = {"shapes.train_images": 43, "shapes.test_images": 21, "batch_size": 16, "epochs": 3}
PROBE = {"recipe": "probe", "backbone": "small-cnn"}


def built_in_methods():
    """All of them, unless $PLBENCH_METHODS names a few."""
    only = os.environ.get("PLBENCH_METHODS")
    return only.split(",") if only else [name for name, method in METHODS.all().items() if method.built_in]


def small(methods):
    """The values with which these methods reach all their branches in a tiny run."""
    return {key: value for method in METHODS.expand(methods) for key, value in checking_values(method).items()}


def _kind(name):
    of_recipe = ", ".join(f"{key}={value}" for key, value in sorted(small([name]).items()) if "." not in key)
    method = METHODS.get(name)
    return of_recipe or ("heads" if method.head else "clip teacher" if "teacher" in method.reserved else "linear")


def _marks(kind):
    return () if kind == "linear" else (pytest.mark.slow,)


def linear_methods():
    """Those with no head and no recipe of their own."""
    return [name for name in built_in_methods() if _kind(name) == "linear"]


def each_method():
    """Every method. The quick ones stand for the rest: a plain loss, a stateful one, and one with parameters."""
    return [
        pytest.param(name, marks=() if name in ("an", "apl", "role") else (pytest.mark.slow, *_marks(_kind(name))))
        for name in built_in_methods()
    ]


def method_groups():
    """Every method, in lists that can share a grid. Only the linear ones are quick."""
    kinds = {}
    for name in built_in_methods():
        kinds.setdefault(_kind(name), []).append(name)
    return [pytest.param(names, id=kind, marks=_marks(kind)) for kind, names in kinds.items()]


def needs_gpus(count):
    return pytest.mark.gpus(count)


def flags(values):
    return [part for name, value in values.items() for part in ("--set", f"{name}={value}")]


def tiny_grid(out, methods, settings="bdl", overrides=None, **arguments):
    if "backbone" in (overrides or {}):  # a method's own
        arguments.pop("backbone", None)
    size = {"image_size": 32} if arguments.get("recipe") == "probe" else {}
    overrides = {**TINY, **size, **(overrides or {})}
    return plbench.run_grid(methods, settings, overrides=overrides, out=out, **{"devices": "cpu", **arguments})


def scores(out):
    """Every stored array of every finished cell, by the name of the cell's folder."""
    result = {}
    for record in read_results([out]):
        if record.status == "done":
            with np.load(record.folder / "scores.npz") as arrays:
                result[record.folder.name] = {name: arrays[name] for name in arrays if arrays[name].dtype.kind == "f"}
    return result


def stored_arrays(folder):
    """A cell's scores, with the labels that it shares with others."""
    folder = Path(folder)
    shared = json.loads((folder / "record.json").read_text())["label_files"]
    files = [folder / "scores.npz", *(folder.parents[1] / "labels" / name for name in shared)]
    return {name: array for file in files for name, array in np.load(file).items()}


def _of_last_epochs(names):
    """Of the arrays named SPLIT/WEIGHTS/EPOCH, the latest for each split and kind of weights."""
    by_epoch = sorted(names, key=lambda name: int(name.rpartition("/")[2]))
    return set({name.rpartition("/")[0]: name for name in by_epoch}.values())


def assert_same_scores(first, second, atol=0.0):
    """The finished cells of `first` are finished in `second`, with the same arrays of scores.

    A cell also stores its best epochs. Rounding can change which those are, so with `atol` they need not be the same.
    """
    expected_cells, actual_cells = scores(first), scores(second)
    assert expected_cells, f"{first} has no finished cell"
    required = _of_last_epochs if atol else set
    for cell, expected in expected_cells.items():
        assert cell in actual_cells, f"{cell} is not finished in {second}"
        actual = actual_cells[cell]
        assert any(array.size for array in expected.values()), f"{cell} has no scores"
        assert required(actual) == required(expected), f"{cell} has the arrays {list(actual)}, not {list(expected)}"
        for name in expected.keys() & actual.keys():
            bound = atol * max(1, abs(expected[name]).max(initial=0) / 4)  # rounding grows with the logits
            np.testing.assert_allclose(
                actual[name], expected[name], rtol=0, atol=bound, equal_nan=False, err_msg=f"{cell}: {name}"
            )


def checkpoints(out):
    import torch

    return {path.parent.name: torch.load(path, weights_only=True) for path in Path(out).glob("cells/*/checkpoint.pt")}


def write_plugin(folder, body, name="plugin.py"):
    path = Path(folder) / name
    path.write_text(
        "import os, signal\nimport plbench, torch\nimport torch.nn.functional as F\n" + textwrap.dedent(body)
    )
    return path


def run_process(*command, **options):
    return subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=900, **options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return result


def plan(methods, overrides, settings=("bdl",), backbone=None, **request):
    from plbench.planning.building import CellBuilder
    from plbench.planning.plan import plan_grid
    from plbench.suites.description import Grid

    overrides = {**({"backbone": backbone} if backbone else {}), **overrides}
    grid = Grid.read({"methods": methods, "settings": settings, "overrides": overrides, **request})
    return [request.cell for request in plan_grid(grid, CellBuilder(grid.out))]


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}; .ci/system-packages lists what to install")
