"""Hyperparameters that differ among the cells of one call of a loss.

Each acts as its number wherever Python sees it, so its arithmetic is exact and costs no tensor operation. It becomes a
tensor where it meets one. If the loss needs one answer, as `if`, `range` and `math.log` do, and the cells give several,
the call ends, and they are divided by their answers.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .hardware import to_device

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Disagreement(Exception):
    pass


class Call:
    """What the numbers of one loss have in common."""

    place: Tensor
    """Under `torch.vmap`, that of the cell among the others."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.tables = device, dict[Any, Tensor]()
        self.answers: tuple[Any, ...] | None = None
        """Each cell's, once they have disagreed. They are kept here because a loss may catch the exception."""

    def number(self, values: Iterable[Any]) -> Any:
        """A plain one, if all cells have the same."""
        values = tuple(values)
        return values[0] if values.count(values[0]) == len(values) else PerCell(values, self)

    def agreed(self, answers: Iterable[Any]) -> Any:
        answers = tuple(answers)
        if answers.count(answers[0]) < len(answers):
            self.answers = self.answers or answers
            raise Disagreement
        return answers[0]

    def tensor(self, values: tuple[Any, ...], beside: Iterable[Any]) -> Tensor:
        """In the dtype that torch would give a number among these arguments."""
        others = [value for value in beside if type(value) is not PerCell and isinstance(value, Tensor)]
        floats = [other.dtype for other in others if other.is_floating_point() and isinstance(values[0], float)]
        dtype = max(floats, key=lambda kind: kind.itemsize, default=None)
        key = values, dtype, type(values[0])
        if key not in self.tables:
            self.tables[key] = to_device(torch.tensor(values, dtype=dtype), self.device)
        return self.tables[key][self.place]


class PerCell:
    __array_ufunc__ = None  # NumPy then leaves its operators to this class

    def __init__(self, values: tuple[Any, ...], call: Call) -> None:
        self.of_cells, self._call = values, call

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self._call.agreed(map(type, self.of_cells))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        beside = [*args, *kwargs.values()]

        def as_tensor(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(as_tensor, value))
            return value._call.tensor(value.of_cells, beside) if type(value) is PerCell else value

        return function(*map(as_tensor, args), **{name: as_tensor(value) for name, value in kwargs.items()})

    def _applied(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if any(type(value) is not PerCell and isinstance(value, Tensor) for value in arguments):
            return self.__torch_function__(function, (), arguments)
        cells = len(self.of_cells)
        columns = [value.of_cells if type(value) is PerCell else [value] * cells for value in arguments]
        results = list(map(function, *columns))
        if not isinstance(results[0], int | float):
            self._call.agreed(self.of_cells)
        return self._call.number(results)


def _define(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    def method(self: PerCell, *others: Any) -> Any:
        return self._applied(function, *((*others, self) if is_reflected else (self, *others)))

    setattr(PerCell, f"__{name}__", method)


def _define_answer(name: str, function: Callable[..., Any]) -> None:
    def method(self: PerCell, *_: Any, **__: Any) -> Any:
        return self._call.agreed(map(function, self.of_cells))

    setattr(PerCell, f"__{name}__", method)


for _name in (*_BINARY, *_COMPARISONS, "neg", "pos", "abs"):
    _define(_name, getattr(operator, f"__{_name}__"))
for _name in _BINARY:
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), is_reflected=True)
for _rounding in (round, math.ceil, math.floor, math.trunc):
    _define(_rounding.__name__, _rounding)
for _conversion in (bool, int, float, repr, operator.index):
    _define_answer(_conversion.__name__, _conversion)
for _name in ("hash", "array", "format", "reduce_ex"):  # these have no one answer, since the numbers differ
    _define_answer(_name, repr)
