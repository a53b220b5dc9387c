"""The conformance suite: what every method must do, whoever wrote it."""

import dataclasses
import functools
import io
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .base.console import silenced
from .base.errors import Decline, describe
from .data.dataset import BUILT_IN_DATASET, DATASETS
from .grid import run_grid
from .launch.execution import build_learner_spec, build_stream
from .method.interface import Method
from .planning.assignments import Assignments
from .planning.building import CellBuilder
from .planning.plan import plan_grid
from .suites.description import Grid
from .training.diagnosis import source_of_nan, train_alone
from .training.hardware import borrowed
from .training.learner import Learner
from .training.ranks import Ranks
from .training.streams import Resources

_CPU = torch.device("cpu")
_TINY = {f"{BUILT_IN_DATASET}.train_images": 24, "batch_size": 8, "epochs": 11, "freeze": "all", "zero_head": False}
_EPOCHS = (0, 1, 2, 10)
"""Those that are trained, of three steps each."""
_LEARNING_DATA = {"train_images": 800, "test_images": 200}


class _Violation(RuntimeError):
    pass


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise _Violation(problem)


def checking_values(method: Method) -> dict[str, Any]:
    """The `--set` values that the method asks to be checked with."""
    values = method.about.check_with
    return {f"{method.name}.{name}" if name in method.options else name: value for name, value in values.items()}


class Subject:
    """A method's cell on a few of the built-in images, with made-up labels."""

    def __init__(self, method: Method, overrides: Mapping[str, Any]) -> None:
        assigned, asked = Assignments(overrides, [method]).of(method), checking_values(method)
        asked = {name: value for name, value in asked.items() if name.rpartition(".")[2] not in assigned}
        self.method, self.overrides = method, {**asked, **overrides}
        grid = Grid.read({"methods": method.name, "settings": "full", "overrides": self.overrides | _TINY})
        with tempfile.TemporaryDirectory() as out, silenced():
            self._cell = plan_grid(grid, CellBuilder(out, quiet=True, downloads=False))[0].cell
        self.labels = np.random.default_rng(0).choice(np.array([1, -1, 0, 0], np.int8), self._cell.mask.labels.shape)

    def learner(self, labels: np.ndarray | None = None, **recipe: Any) -> Learner:
        cell = dataclasses.replace(self._cell, recipe=self._cell.recipe.with_values(recipe))
        prior = np.linspace(0, 1, self.labels.shape[1]).tolist() if self.method.first_stage else None
        spec = build_learner_spec(cell, Path(), None, prior)  # type: ignore[arg-type]  # nothing is scored or saved
        setup = dataclasses.replace(spec.setup, train_labels=self.labels if labels is None else labels)
        return Learner(dataclasses.replace(spec, setup=setup), build_stream([cell], Ranks(_CPU), Resources(1)))


def _steps(learner: Learner, epochs: tuple[int, ...] = _EPOCHS) -> Iterator[list[Tensor]]:
    """Trains, and gives the losses and the parameters after each step."""
    for _ in train_alone(learner, epochs if learner.spec.method.trains else ()):
        if failure := learner.failure:
            raise Decline(failure.reason) if failure.status == "declined" else _Violation(failure.reason)
        parameters = *learner.network.parameters(), *learner.objective.parameters()
        yield [value.detach().clone() for value in (learner.losses, *parameters)]


def _require_finite(build: Callable[[], Learner], given: str) -> None:
    for losses, *parameters in _steps(build()):
        _require(losses.isfinite().all(), f"the loss is not finite with {given}")
        if not all(parameter.isfinite().all() for parameter in parameters):
            source = source_of_nan(lambda: list(_steps(build())))
            raise _Violation(f"the gradient is not finite with {given}" + (f"; {source}" if source else ""))


def _finite_in_half_precision(subject: Subject) -> None:
    def saturate(dtype: torch.dtype, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if isinstance(outputs, dict):
            return outputs | {"logits": saturate(dtype, module, inputs, outputs["logits"])}
        return (outputs + (80 * torch.randn_like(outputs).sign() - outputs).detach()).to(dtype).float()

    def build(dtype: torch.dtype) -> Learner:
        learner = subject.learner()
        for network in learner.all_networks():  # a classifier may give class maps, which are pooled later
            (network.classifier or network).register_forward_hook(functools.partial(saturate, dtype))
        return learner

    for dtype in (torch.float16, torch.bfloat16):
        _require_finite(functools.partial(build, dtype), f"{dtype} logits of ±80; use logsigmoid, not log(p)")


def _survives_empty_batches(subject: Subject) -> None:
    for given, build in {
        "no known label": lambda: subject.learner(np.zeros_like(subject.labels)),
        "no unknown label": lambda: subject.learner(np.where(subject.labels == 1, 1, -1).astype(np.int8)),
        "no positive": lambda: subject.learner(np.minimum(subject.labels, 0)),
        "no known negative": lambda: subject.learner(np.maximum(subject.labels, 0)),
        "a single image": lambda: subject.learner(batch_size=1),
    }.items():
        with suppress(Decline):
            _require_finite(build, given)


def _leaves_inputs_alone(subject: Subject) -> None:
    learner, changed = subject.learner(), set[str]()
    owner, name = learner.objective, "loss"
    if subject.method.constructor:
        owner, name = learner.objective.loss, "training_step" if subject.method.owns_step else "forward"
    call = getattr(owner, name)

    def watched(*arguments: Any, **keywords: Any) -> Tensor:
        named = {"logits": arguments[0], "labels": arguments[1], **keywords, **keywords.get("outputs", {})}
        before = {name: value.detach().clone() for name, value in named.items() if isinstance(value, Tensor)}
        result = call(*arguments, **keywords)
        changed.update(name for name, value in before.items() if not value.allclose(named[name], 0, 0, equal_nan=True))
        return result

    setattr(owner, name, watched)
    for _ in _steps(learner):
        _require(not changed, f"it changes its {' and '.join(sorted(changed))} in place; work on a clone")


def _restores_state(subject: Subject) -> None:
    original, restored, file = subject.learner(), subject.learner(), io.BytesIO()
    steps = _steps(original)
    list(itertools.islice(steps, 7))  # into the third epoch
    torch.save(original.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for expected, results in zip(list(steps), _steps(restored, _EPOCHS[2:]), strict=True):
        _require(
            all(map(torch.equal, results, expected)),
            "a restored copy gives another loss; keep all state in buffers, and draw from the global random generators",
        )


def _learns(subject: Subject) -> None:
    sizes = {f"{BUILT_IN_DATASET}.{name}": value for name, value in _LEARNING_DATA.items()}
    overrides = {**sizes, "epochs": 5, "evaluate_every": 5, "batch_size": 16, **subject.overrides}
    chance = 100 * (DATASETS.get(BUILT_IN_DATASET).read(None, _LEARNING_DATA).test.labels == 1).mean()
    for setting in ("partial", "single-positive", "full"):  # the first that it does not decline
        with tempfile.TemporaryDirectory() as out:
            grid = run_grid(
                [subject.method.name], setting, proportions=[0.7], overrides=overrides, devices="cpu", out=out
            )
        row = grid.iloc[0]
        if row["status"] != "declined":
            break
    _require(row["status"] == "done", f"its cell {row['status']}: {row['reason']}")
    least = 2 * chance if subject.method.trains else 0
    _require(row["mAP"] > least, f"it reached {row['mAP']:.1f} mAP, and chance is {chance:.1f}")


def advice(method: Method, overrides: Mapping[str, Any] | None = None) -> list[str]:
    """What is allowed, but would make a comparison unfair to the method."""
    try:
        with borrowed(_CPU, threads=1):
            head = Subject(method, overrides or {}).learner().network.head
    except Exception:  # the checks report it
        return []
    layers = [layer for layer in (() if head is None else head.modules()) if list(layer.parameters(recurse=False))]
    if len(layers) == 1 and isinstance(layers[0], nn.Linear | nn.Conv2d) and layers[0].weight.any():
        return [
            "has a linear head that starts at random weights. On a frozen backbone the built-in classifier starts at "
            "zero, which is worth about a point of mAP: call torch.nn.init.zeros_ on its weight."
        ]
    return []


CHECKS: dict[str, Callable[[Subject], None]] = {
    "is finite in half precision": _finite_in_half_precision,
    "survives empty batches": _survives_empty_batches,
    "leaves its inputs alone": _leaves_inputs_alone,
    "restores its state": _restores_state,
    "learns on the built-in data": _learns,
}


def check_method(method: Method, overrides: Mapping[str, Any] | None = None) -> Iterator[tuple[str, str | None]]:
    """Each check's name, and what went wrong in it, if anything."""
    subject = Subject(method, overrides or {})
    for name, check in CHECKS.items():
        problem = None
        try:
            with borrowed(_CPU, torch.get_num_threads()), silenced():
                check(subject)
        except _Violation as violation:
            problem = str(violation)
        except (Exception, SystemExit) as error:
            problem = describe(error)
        yield name, problem
