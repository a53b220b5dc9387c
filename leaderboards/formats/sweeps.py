"""Test mAP against each hyperparameter that varies among one method's cells."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from plbench.results.comparability import grouped
from plbench.results.schema import Result

from ..conditions import Condition
from ..tables.model import Entry, ReportOptions
from . import drawing
from .drawing import without_folders

Point = tuple[dict[str, Any], Entry]
"""The values that vary, and the scores at them."""


def swept_points(condition: Condition, view: ReportOptions) -> dict[str, list[Point]]:
    """By the title of each method whose cells differ in some value."""
    by_method = {}
    for records in grouped(condition.records, lambda record: record.method.name):
        scores: dict[tuple[Any, ...], dict[int, float]] = {}
        for record in records:
            evaluation = view.rule.epoch(record.evaluations, view.main_weights)
            if evaluation and (score := evaluation.test["mAP"]) is not None:
                scores.setdefault(_values(record), {})[record.seed] = score
        # Each seed draws its own random trials, so those are shown one by one.
        if not any(any(record.tuned.values()) and not record.tuning for record in records):
            scores = {point: by_seed for point, by_seed in scores.items() if by_seed.keys() == condition.seeds}
        tried = list(map(dict, scores))
        names = dict.fromkeys(name for values in tried for name in values)
        if varied := [name for name in names if len({values.get(name, "default") for values in tried}) > 1]:
            by_method[records[0].method.shown.title] = [
                ({name: values.get(name, "default") for name in varied}, Entry(by_seed))
                for values, by_seed in zip(tried, scores.values(), strict=True)
            ]
    return dict(sorted(by_method.items()))


def _values(record: Result) -> tuple[tuple[str, Any], ...]:
    """Without the winners of `--tune`: they differ between seeds, but nobody swept them."""
    values = {**record.recipe.values, **record.method.changed, **record.method.options}
    winners = {name.rpartition(".")[2] for name in record.tuned if record.tuning}
    kept = {name: value for name, value in values.items() if name not in winners}
    return tuple((name, value if isinstance(value, int | float) else str(value)) for name, value in kept.items())


def draw_sweep(name: str, points: Sequence[Point]) -> Axes:
    """A line through the points that differ in `name` alone. Random trials have none such, and are dots."""
    axes, numeric = drawing.new_axes(), not any(isinstance(values[name], str | bool) for values, _ in points)
    groups: dict[str, list[tuple[Any, Entry]]] = {}
    for values, entry in points:
        others = ", ".join(f"{other}={value}" for other, value in values.items() if other != name)
        groups.setdefault(others, []).append(
            (values[name] if numeric else without_folders(f" {values[name]}")[1:], entry)
        )
    lines: dict[str, Any] = {}
    for others, group in groups.items():
        if len(group) > 1:
            places, entries = zip(*sorted(group, key=lambda point: point[0]), strict=True)
            lines[others] = drawing.band(axes, places, entries, drawing.look(len(lines)))
        else:
            axes.plot(group[0][0], group[0][1].mean, "o", color="0.35")
    tried = [values[name] for values, _ in points]
    is_rate = "lr" in name.split("_")
    if numeric and (drawing.spans_decades(tried) or (is_rate and min(tried) > 0)):
        drawing.logarithmic(axes, "x")
    axes.set_xlabel("Learning rate" if name == "lr" else name)
    if any(lines):
        drawing.legend(axes, lines)
    return axes
