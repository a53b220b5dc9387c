"""The ranges that a method declares for its hyperparameters, and the values within them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..base.errors import InputError

Space = Mapping[str, Any]
"""For each name, a list of choices, or a (low, high) or (low, high, "log") range."""
Point = Mapping[str, Any]
"""A value for each name: `FIELD` for the recipe, and `METHOD.OPTION` for the method."""
MOST_DIMENSIONS = 32


def check_space(owner: str, space: Space) -> None:
    if len(space) >= MOST_DIMENSIONS:
        raise InputError(f"{owner} searches {len(space)} values, and the limit is {MOST_DIMENSIONS - 1}.")
    for name, values in space.items():
        match values:
            case list() if values:
                continue
            case (int() | float() as low, int() | float() as high, *scale) if low < high and (
                not scale or (scale == ["log"] and low > 0)
            ):
                continue
        raise InputError(
            f"Bad search range {values!r} for {owner}.{name}. Give a list of choices, (low, high), or "
            '(low, high, "log") with low above 0.'
        )


def recipe_space(lr: float) -> Space:
    """What `--tune` and `--trials` search for every method alike."""
    return {"lr": (float(f"{lr / 10:.3g}"), float(f"{lr * 10:.3g}"), "log")}


def starting_point(space: Space, defaults: Point) -> Point:
    """The defaults, except that a list of choices without its default gives its first."""
    return {
        name: span[0] if isinstance(span, list) and defaults[name] not in span else defaults[name]
        for name, span in space.items()
    }


class Axis(NamedTuple):
    """One name's values, as places along a line. A range with a logarithmic scale is even in the logarithm."""

    span: Any

    @property
    def is_choice(self) -> bool:
        return isinstance(self.span, list)

    def place(self, value: Any) -> float:
        if self.is_choice:
            return self.span.index(value) if value in self.span else -1
        low, high, *log = self.span
        if not isinstance(value, int | float) or (log and value <= 0):  # a default such as None
            return 0.5
        return math.log(value / low) / math.log(high / low) if log else (value - low) / (high - low)

    def value(self, place: float, log_digits: int = 2) -> Any:
        if self.is_choice:
            return self.span[int(place)]
        low, high, *log = self.span
        value = low * (high / low) ** place if log else low + (high - low) * place
        # Beyond a range, a value keeps its sign, and what looks like a probability stays one.
        value = max(value, 0) if low >= 0 else value
        value = min(value, 1) if high <= 1 and not log else value
        if isinstance(low, int) and isinstance(high, int):
            return max(round(value), 1) if log else round(value)
        return float(f"{value:.{log_digits if log else 3}g}")
