"""`register_metric`: metrics that no record holds, computed from a cell's stored scores when they are asked for."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from ..base.errors import InputError, refusing, unknown_name
from ..base.names import normalise
from ..plugins.plugin import Plugin, Source
from ..plugins.registry import PluginRegistry, plugin_name
from .metrics import CALIBRATION, METRICS, decision_metrics
from .schema import Evaluation, Result
from .score_files import stored_split

Metric = TypeVar("Metric", bound=Callable[..., Any])


def _top_3(metric: str, scores: np.ndarray, labels: np.ndarray) -> float:
    """As in the code of ML-GCN and SSGRL: an image gets its three likeliest classes, if they reach 0.5."""
    is_top = (-scores).argsort(axis=1, kind="stable").argsort(axis=1) < 3
    return decision_metrics(is_top & (scores >= 0), labels)[metric]


TOP_3 = {f"{name}-top3": functools.partial(_top_3, name) for name in ("CP", "CR", "CF1", "OP", "OR", "OF1")}
USER_METRICS = PluginRegistry[Plugin]("metric", __name__)


def register_metric(name: str) -> Callable[[Metric], Metric]:
    """Register a metric `f(scores, labels)` that returns a float.

    Both are NumPy arrays [N, C]: the test logits, and labels that are 1, -1 or 0. Tables treat higher as better and
    differences within ±0.5 as equivalent, so return a value in per cent.
    """
    name = plugin_name(name, "register_metric")
    if name in map(normalise, (*METRICS, *CALIBRATION, *TOP_3)):
        raise InputError(f"The metric name '{name}' is already taken by plbench. Give yours another name.")

    def register(function: Metric) -> Metric:
        USER_METRICS.add(Plugin(name=name, target=function, source=Source(function)))
        return function

    return register


def computed_metrics() -> dict[str, Callable[..., Any]]:
    return {**TOP_3, **{name: plugin.target for name, plugin in USER_METRICS.all().items()}}


def compute(names: Iterable[str], record: Result, evaluation: Evaluation) -> dict[str, float | None]:
    """Those of `names` that are computed metrics."""
    wanted = [name for name in names if name not in METRICS and not name.startswith("mAP ")]
    known = computed_metrics() if wanted else {}
    if not (wanted := [name for name in wanted if name in known]):
        return {}
    scores, labels = stored_split(record, evaluation, "test")
    if not isinstance(labels, np.ndarray):
        raise InputError(f"{wanted[0]} needs every class's score, and {record.dataset.name} keeps only known labels'.")
    values = {}
    for name in wanted:
        with refusing(f"The metric {name} failed", "It must return one number."):
            values[name] = float(known[name](scores.copy(), labels.copy()))
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def find_metric(name: str, records: Iterable[Result]) -> str:
    """As the records or the registry spell it."""
    recorded = (key for record in records for evaluation in record.evaluations[-1:] for key in evaluation.test)
    known = {normalise(metric): metric for metric in (*METRICS, *CALIBRATION, *recorded, *TOP_3)}
    if normalise(str(name)) not in known:  # looking for plugins takes time
        known |= {metric: metric for metric in USER_METRICS.all()}
    if normalise(str(name)) not in known:
        raise unknown_name("metric", str(name), known.values(), "Add your own with --plugin FILE.")
    return known[normalise(str(name))]
