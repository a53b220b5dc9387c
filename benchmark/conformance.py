"""The conformance suite: what every method must do, whoever wrote it."""

import copy
import dataclasses
import functools
import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .base.console import silenced
from .base.errors import Decline, InputError, describe
from .data.dataset import BUILT_IN_DATASET, DATASETS
from .grid import run_grid
from .method.augmentation import View
from .method.interface import HOOKS, Method, Outputs
from .method.objective import Objective, Setup, bind, build_head, prepare
from .models import clip
from .models.backbone import describe_backbone
from .models.network import Network, head_outputs
from .planning.assignments import Assignments
from .planning.cells import Prepared
from .planning.user_recipes import find_recipe
from .recipes import Recipe
from .training.custom_step import SharedNetwork, StepContext
from .training.diagnosis import source_of_nan
from .training.hardware import keeping_random_state, reseed
from .training.ranks import Ranks
from .training.reports import Reports
from .training.streams import FeatureStream, Need

_IMAGES, _BATCH, _CLASSES = 24, 8, 10
_CPU = torch.device("cpu")
_STEPS = (0, 3, 6, 30)
_LEARNING_DATA = {"train_images": 800, "test_images": 200}


class _Violation(Exception):
    pass


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise _Violation(problem)


class _Model(nn.Module):
    """A method with no backbone. One that owns its step gets networks that are a classifier on made-up features."""

    def __init__(self, method: Method, options: Mapping[str, Any], setup: Setup, recipe: Recipe) -> None:
        super().__init__()
        self.step_context: StepContext | None = None

        def network(number: int) -> Network:
            head, pool = build_head(method, options, setup), bind(method.pooling, setup.values_for(method, options))
            classifier = None if head else nn.Linear(setup.num_features, _CLASSES)
            return Network(FeatureStream.backbone, classifier, pool, 0.0, head, method.extra_outputs)

        if method.owns_step:
            scaler, ranks = torch.amp.GradScaler("cpu", enabled=False), Ranks(_CPU)
            self.step_context = context = StepContext(recipe, ranks, torch.float32, scaler, 100, _CLASSES, network)
            setup = dataclasses.replace(setup, new_network=context.new_network, new_optimizer=context.new_optimizer)
            self.network = SharedNetwork(network(0), context)
            self.optimizer = context.new_optimizer(self.network)
        self.objective, self.head = Objective(method, options, setup), build_head(method, options, setup)

    def forward(self, given: Tensor) -> dict[str, Tensor]:
        if self.step_context:
            return self.network(given)
        if self.head is not None:
            return head_outputs(self.head, given.clone())
        if given.ndim == 2:
            return {"logits": given}
        return {
            "logits": self.objective.pool(given.float()) if self.objective.pool else given.mean(dim=(2, 3)),
            "maps": given,
        }

    def get_extra_state(self) -> dict[str, Any]:
        return self.step_context.state_dict() if self.step_context else {}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if self.step_context:
            self.step_context.load_state_dict(state)


def checking_values(method: Method) -> dict[str, Any]:
    """The `--set` values that the method asks to be checked with."""
    values = method.about.check_with if method.about else {}
    return {f"{method.name}.{name}" if name in method.options else name: value for name, value in values.items()}


class _Subject:
    """A method, called as training calls it, on seeded inputs."""

    def __init__(self, method: Method, overrides: Mapping[str, Any]) -> None:
        assigned = Assignments(overrides, [method]).of(method)
        asked = checking_values(method)
        self.method, self.overrides = (
            method,
            {name: asked[name] for name in asked if name.rpartition(".")[2] not in assigned},
        )
        self.overrides |= overrides
        given = Assignments(self.overrides, [method])
        self._options = method.resolve_options(BUILT_IN_DATASET, given.of(method))
        self.labels = np.random.default_rng(0).choice(np.array([1, -1, 0, 0], np.int8), (_IMAGES, _CLASSES))
        if any(str(value).startswith("clip-") for value in self.overrides.values()) and not clip.is_installed():
            raise InputError(f"{method.name} cannot be checked. {clip.INSTALL}")
        self._recipe = find_recipe("demo", changes=given.recipe)
        self._backbone = describe_backbone(self._recipe, None, download=False)
        self._classes = tuple(DATASETS.get(BUILT_IN_DATASET).read(None, _LEARNING_DATA).classes[:_CLASSES])
        self._prepared = Prepared.of(prepare(method, self._options, self._classes, self._backbone, download=False))

    def build(self, labels: np.ndarray | None = None) -> _Model:
        reseed(0, _CPU)
        teacher = self._prepared.teacher
        setup = Setup(
            train_labels=self.labels if labels is None else labels,
            prior=torch.linspace(0, 1, _CLASSES) if self.method.first_stage else None,
            class_names=self._classes,
            num_features=self._backbone.map_shape[0],
            num_epochs=11,
            num_steps=33,
            prepared=self._prepared.values,
            backbone=self._backbone,
            teacher=teacher,
            teacher_features=functools.partial(torch.randn, _IMAGES, teacher.map_shape[0]) if teacher else None,
        )
        return _Model(self.method, self._options, setup, self._recipe)

    def outputs(self, step: int, rows: int = _BATCH) -> list[Tensor]:
        """What the method might be given for each view: logits, class maps, or features for its own head."""
        shape = self._backbone.map_shape if self.method.head or self.method.owns_step else [_CLASSES, 3, 3]
        generator = torch.Generator().manual_seed(step)
        return [
            torch.randn(rows, *shape[: 3 if self.method.needs_maps else 1], generator=generator)
            * (1 if self.method.head else 3)
            for _ in range(Need.of(self.method).view_count)
        ]

    def loss(
        self, model: _Model, given: list[Tensor], labels: Tensor, step: int, saturated: torch.dtype | None = None
    ) -> Tensor:
        """With `saturated`, logits or class maps are ±80 in that type."""

        def saturate(values: Tensor) -> Tensor:
            return (values + (80 * values.sign() - values).detach()).to(saturated) if saturated else values

        indices = torch.arange(len(labels), device=labels.device) + step % 3 * _BATCH
        report = functools.partial(Reports((_BATCH, _CLASSES), 1, labels.device).add, 0, 0)
        values: dict[str, Any] = {"epoch": step // 3, "step": step, "indices": indices, "report": report}
        if model.step_context:
            model.step_context.begin_step(step, step, step)
            inputs, *strong = (saturate(view.detach()).float() for view in given)
            values |= {"network": model.network, "network_ema": model.network, "optimizer": model.optimizer}
            return model.objective.training_step(inputs, labels, inputs_strong=next(iter(strong), None), **values)
        labels = model.objective.mix(labels)[1] if self.method.mixing else labels
        outputs = [model(view if self.method.head else saturate(view)) for view in given]
        logits = [saturate(view["logits"]) if self.method.head else view["logits"] for view in outputs]
        # The features and the EMA's logits are made up too, and each view is the left half of its image.
        features = torch.randn(len(labels), self._backbone.map_shape[0], device=labels.device, requires_grad=True)
        boxes = labels.new_tensor([0, 0, 0.5, 1]).expand(len(labels), 4)
        places = zip(
            ["weak", *self.method.views], [0, *range(1 + self.method.needs_strong_view, len(given))], strict=True
        )
        return model.objective(
            logits[0],
            labels,
            logits_strong=logits[1] if self.method.needs_strong_view else None,
            logits_ema=logits[0].detach().float().roll(1, dims=0),
            views={
                name: View(logits[at].float(), outputs[at].get("maps"), boxes, indices % 2 == 0) for name, at in places
            },
            outputs={"features": features, **outputs[0]},
            head=model.head,
            **values,
        )

    def step(
        self,
        model: _Model,
        step: int,
        labels: np.ndarray | None = None,
        rows: int = _BATCH,
        saturated: torch.dtype | None = None,
    ) -> list[Tensor]:
        """The loss and its gradients. Each epoch has three steps."""
        reseed(step, _CPU)
        batches = torch.from_numpy(self.labels if labels is None else labels).float().split(_BATCH)

        def scan(only: Tensor | None = None, weights: str = "raw") -> Iterator[tuple[Tensor, Tensor, Outputs]]:
            for number, batch in enumerate(batches):
                indices = torch.arange(_BATCH) + number * _BATCH
                kept = torch.isin(indices, indices if only is None else only)
                if kept.any():
                    yield indices[kept], batch[kept], model(self.outputs(step + number)[0][kept])

        if step % 3 == 0:
            model.eval().objective.call_hook("before_epoch", step // 3, scan)
        leaves = [output.requires_grad_() for output in self.outputs(step, rows)]
        loss = self.loss(model.train(), leaves, batches[step % 3][:rows], step, saturated)
        model.zero_grad()
        if not self.method.owns_step:
            _require(
                loss.requires_grad, "the loss has no gradient; with nothing to learn from, return 0 * logits.sum()"
            )
            loss.backward()
        model.eval().objective.call_hook("after_step", step)
        if step % 3 == 2:
            model.objective.call_hook("after_epoch", step // 3, scan)
        gradients = [
            torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in (*leaves, *model.parameters())
        ]
        return [loss.detach(), *gradients, *(parameter.detach().clone() for parameter in model.parameters())]


def _require_finite(subject: _Subject, given: str, labels: np.ndarray | None = None, **inputs: Any) -> None:
    model = subject.build(labels)
    for step in _STEPS:
        state = copy.deepcopy(model.state_dict())
        loss, *gradients = subject.step(model, step, labels, **inputs)
        _require(loss.isfinite(), f"the loss is not finite with {given}")
        if not all(gradient.isfinite().all() for gradient in gradients):
            model.load_state_dict(state)
            source = source_of_nan(functools.partial(subject.step, model, step, labels, **inputs))
            raise _Violation(f"the gradient is not finite with {given}" + (f"; {source}" if source else ""))


def _finite_in_half_precision(subject: _Subject) -> None:
    for dtype in (torch.float16, torch.bfloat16):
        _require_finite(subject, f"{dtype} logits of ±80; use logsigmoid, not log(p)", saturated=dtype)


def _survives_empty_batches(subject: _Subject) -> None:
    batches = {
        "no known label": (np.zeros_like(subject.labels), _BATCH),
        "no unknown label": (np.where(subject.labels == 1, 1, -1).astype(np.int8), _BATCH),
        "no positive": (np.minimum(subject.labels, 0), _BATCH),
        "no known negative": (np.maximum(subject.labels, 0), _BATCH),
        "a single image": (subject.labels, 1),
    }
    for given, (labels, rows) in batches.items():
        with suppress(Decline):
            _require_finite(subject, given, labels, rows=rows)


def _leaves_inputs_alone(subject: _Subject) -> None:
    model, seen = subject.build(), list[str]()
    loss = model.objective.loss
    call = loss.training_step if subject.method.owns_step else loss

    def watched(*arguments: Any, **keywords: Any) -> Tensor:
        named = {"logits": arguments[0], "labels": arguments[1], **keywords, **keywords.get("outputs", {})}
        before = {name: value.detach().clone() for name, value in named.items() if isinstance(value, Tensor)}
        result = call(*arguments, **keywords)
        seen.extend(name for name, value in before.items() if not torch.equal(value, named[name]))
        _require(torch.is_grad_enabled(), "it switches gradients off for the whole process; use `with torch.no_grad()`")
        return result

    vars(watched).update({hook: getattr(loss, hook) for hook in HOOKS if hasattr(loss, hook)}, training_step=watched)
    vars(model.objective)["loss"] = watched  # past nn.Module, which would refuse a function in a module's place
    for step in _STEPS:
        subject.step(model, step)
    _require(not seen, f"it changes its {' and '.join(sorted(set(seen)))} in place; work on a clone")


def _restores_state(subject: _Subject) -> None:
    original = subject.build()
    for step in range(7):
        subject.step(original, step)
    file = io.BytesIO()
    torch.save(original.state_dict(), file)
    file.seek(0)
    expected = [subject.step(original, step) for step in range(7, 11)]
    restored = subject.build()
    restored.load_state_dict(torch.load(file, weights_only=True))
    for step, results in enumerate(expected, start=7):
        _require(
            all(map(torch.equal, subject.step(restored, step), results)),
            "a restored copy gives another loss; keep all state in buffers, and draw from the global random generators",
        )


def _learns(subject: _Subject) -> None:
    sizes = {f"{BUILT_IN_DATASET}.{name}": value for name, value in _LEARNING_DATA.items()}
    overrides = {**sizes, "epochs": 5, "evaluate_every": 5, "batch_size": 16, **subject.overrides}
    chance = 100 * (DATASETS.get(BUILT_IN_DATASET).read(None, _LEARNING_DATA).test.labels == 1).mean()
    for setting in ("partial", "single-positive", "full"):  # the first that it does not decline
        with tempfile.TemporaryDirectory() as out, silenced():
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
        with keeping_random_state():
            head = _Subject(method, overrides or {}).build().head
    except Exception:  # the checks report it
        return []
    layers = [layer for layer in (() if head is None else head.modules()) if list(layer.parameters(recurse=False))]
    if len(layers) == 1 and isinstance(layers[0], nn.Linear | nn.Conv2d) and layers[0].weight.any():
        return [
            "has a linear head that starts at random weights. On a frozen backbone the built-in classifier starts at "
            "zero, which is worth about a point of mAP: call torch.nn.init.zeros_ on its weight."
        ]
    return []


CHECKS: dict[str, Callable[[_Subject], None]] = {
    "is finite in half precision": _finite_in_half_precision,
    "survives empty batches": _survives_empty_batches,
    "leaves its inputs alone": _leaves_inputs_alone,
    "restores its state": _restores_state,
    "learns on the built-in data": _learns,
}


def check_method(method: Method, overrides: Mapping[str, Any] | None = None) -> Iterator[tuple[str, str | None]]:
    """Each check's name, and what went wrong in it, if anything."""
    subject = _Subject(method, overrides or {})
    for name, check in CHECKS.items():
        problem = None
        try:
            with keeping_random_state(), torch.enable_grad():
                check(subject)
        except _Violation as violation:
            problem = str(violation)
        except (Exception, SystemExit) as error:
            problem = describe(error)
        yield name, problem
