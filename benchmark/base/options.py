"""Options: the keyword arguments of a plugin or the fields of a recipe, and the values that users give them."""

import functools
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from .errors import InputError, unknown_name

Probability = Annotated[float, Field(ge=0, le=1)]
"""Annotates a hyperparameter as a number from 0 to 1. Other values are refused before training."""
NonNegative = Annotated[float, Field(ge=0)]
"""Annotates a hyperparameter as a number that is 0 or more."""
Positive = Annotated[float, Field(gt=0)]
"""Annotates a hyperparameter as a number above 0."""
Count = Annotated[int, Field(ge=0)]
"""Annotates a hyperparameter as an integer that is 0 or more."""
PositiveCount = Annotated[int, Field(ge=1)]
"""Annotates a hyperparameter as an integer that is 1 or more."""
OpenShare = Annotated[float, Field(gt=0, lt=1)]

REQUIRED = inspect.Parameter.empty
_WORDS = {"none": None, "true": True, "false": False}


@dataclass(frozen=True)
class Option:
    default: Any
    annotation: Any

    def convert(self, label: str, value: Any) -> Any:
        """`value`, which may be text from a command line, as this option's type."""
        if isinstance(value, np.generic):
            value = value.item()
        readings = [value]
        if isinstance(value, str):
            literal = _literal(value)
            readings = [literal, value] if literal is None or self.annotation is Any else [value, literal]
        problems: list[str] = []
        for reading in readings:
            try:
                return _adapter(self.annotation).validate_python(reading)
            except ValidationError as error:
                problems = [item["msg"].removeprefix("Input ") for item in error.errors()]
        default = "" if self.default is REQUIRED else f" Its default is {self.default}."
        raise InputError(f"Bad value '{value}' for {label}: it {', or '.join(problems)}.{default}")


def _literal(text: str) -> Any:
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return text


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The named parameters of `function`, with annotations resolved where they can be."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, AttributeError):  # an annotation imported for type checkers only
        signature = inspect.signature(function)
    return [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def options_of(parameters: Collection[inspect.Parameter], reserved: Collection[str] = ()) -> dict[str, Option]:
    """The parameters that users can set: those not reserved, whose default fits in a record."""
    return {
        parameter.name: Option(parameter.default, _type_of(parameter))
        for parameter in parameters
        if parameter.name not in reserved and (parameter.default is REQUIRED or _fits_json(parameter.default))
    }


def _type_of(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
        return parameter.annotation
    # Without an annotation, `gamma=2` should accept 2.5.
    return {bool: bool, int: int | float, float: float, str: str}.get(type(parameter.default), Any)


def _fits_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return bool(json.dumps(value, allow_nan=False))
    return False


def resolve(owner: str, options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for every option of `owner`: the given one, converted, or else the default."""
    prefix = f"{owner}." if owner else ""
    for name in given:
        if name not in options:
            raise unknown_name(f"option of {owner or 'the recipe'}", name, options)
    values = {}
    for name, option in options.items():
        if name in given:
            values[name] = option.convert(prefix + name, given[name])
            if not _fits_json(values[name]):
                raise InputError(f"The value of {prefix}{name} cannot be recorded. Give a number, text or a list.")
        elif option.default is REQUIRED:
            raise InputError(f"{prefix}{name} has no default. Give it a value: --set {prefix}{name}=VALUE.")
        else:
            values[name] = option.default
            with suppress(InputError):  # converted, so that a default of 4 and a given 4.0 make the same cell
                values[name] = option.convert(name, option.default)
    return values
