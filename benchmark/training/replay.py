"""Recording the tensor operations of a call, to run them again on other tensors of the same shapes.

On a batch's small tensors, `torch.vmap` and autograd cost as much as the arithmetic. A replay needs neither. It runs
none of the call's Python, so it is only for code that is known to take the same course each time.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_RENAMING = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class _Operation(NamedTuple):
    function: Any
    arguments: list[Any]
    """Each is a place among the values, or a list of places."""
    keywords: dict[str, Any]
    results: int | slice


class Recording(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], constants: Iterable[Tensor]) -> None:
        super().__init__()
        self.is_complete = True
        """False if Python may have read a tensor, or has brought in one that is neither an input nor a constant."""
        self._values: list[Any] = [*inputs, *constants]
        self._places = {id(tensor): place for place, tensor in enumerate(self._values)}
        self._operations, self._aliases = list[_Operation](), list[Tensor]()
        self._last_uses = dict.fromkeys(range(len(inputs)), 0)
        """For the place of each input and each result."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        result, arguments = function(*args, **keywords), list(map(self._place_of, args))
        if function is torch.ops.aten.promote_types.default:  # which takes no tensor
            return result
        if function in _RENAMING:
            self._places[id(result)] = arguments[0]
            self._aliases.append(result)  # so that no other tensor gets its id
            return result
        results, first = [result] if isinstance(result, Tensor) else result, len(self._values)
        if _reveals_values(function, args, results) or any(isinstance(value, Tensor) for value in keywords.values()):
            self.is_complete = False
            return result
        for tensor in results:
            self._places[id(tensor)], self._last_uses[len(self._values)] = len(self._values), len(self._operations)
            self._values.append(tensor)
        places = slice(first, len(self._values)) if results is result else first
        self._operations.append(_Operation(function, arguments, keywords, places))
        return result

    def _place_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._place_of, value))
        if not isinstance(value, Tensor) or id(value) not in self._places:
            self.is_complete &= not isinstance(value, Tensor)
            self._values.append(value)
            return len(self._values) - 1
        if (place := self._places[id(value)]) in self._last_uses:
            self._last_uses[place] = len(self._operations)
        return place

    def end(self, outputs: Sequence[Tensor]) -> None:
        self._outputs = self._place_of(outputs)
        self._expired: list[list[int]] = [[] for _ in range(len(self._operations) + 1)]
        for place, operation in self._last_uses.items():
            self._values[place] = None
            self._expired[operation].append(place)
        self._aliases.clear()

    @torch.no_grad()
    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [*inputs, *self._values[len(inputs) :]]
        for (function, arguments, keywords, results), expired in zip(self._operations, self._expired, strict=False):
            given = [values[place] if type(place) is int else [values[at] for at in place] for place in arguments]
            values[results] = function(*given, **keywords)
            for place in expired:  # the next result then takes memory that is still in the CPU's cache
                values[place] = None
        return [values[place] for place in self._outputs]


def _reveals_values(function: Any, arguments: Sequence[Any], results: Any) -> bool:
    """As a Python number, or as the shape of a result."""
    if not isinstance(results, list | tuple) or not all(isinstance(result, Tensor) for result in results):
        return True
    if function is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return torch.Tag.dynamic_output_shape in function.tags
