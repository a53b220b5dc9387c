"""Reading a method's code for what it asks of the runner: its arguments and its hooks."""

import difflib
import inspect
import re
from collections.abc import Collection
from typing import Any

from torch import nn

from ..base.errors import InputError, unknown_name
from ..base.options import REQUIRED, Option, options_of, parameters_of
from .interface import CUSTOM_SETUP_NAMES, CUSTOM_STEP_NAMES, HOOKS, OPTIONAL_NAMES, SETUP_NAMES, STEP_NAMES, Piece

_LIKE_A_HOOK = re.compile(r"(on|before|after|pre|post|begin|end)_\w*(epoch|step|batch|iter)\w*|train\w*_step")


def owns_step(target: Any) -> bool:
    return is_module_class(target) and hasattr(target, "training_step") and target.forward is nn.Module.forward


def _refuse_misspelt_hooks(method: str, target: type) -> None:
    """One would never be called, and the method would quietly be another. A helper that the class calls is no hook."""
    members = {
        name: value for base in target.__mro__ if not issubclass(nn.Module, base) for name, value in vars(base).items()
    }
    functions = {name: value for name, value in members.items() if inspect.isfunction(value)}
    codes = [function.__code__ for function in functions.values()]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    known = [*HOOKS, "training_step"]
    for name in functions.keys() - {*known, *(used for code in codes for used in code.co_names)}:
        if _LIKE_A_HOOK.fullmatch(name) or (name[0] != "_" and difflib.get_close_matches(name, known, cutoff=0.85)):
            raise unknown_name(
                f"hook of {method}:", name, known, "If it is no hook, start its name with an underscore."
            )


def is_module_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, nn.Module)


class Signatures:
    """Sorts the arguments of a method's pieces into hyperparameters and reserved names."""

    def __init__(self, method: str) -> None:
        self.method, self.options, self.reserved = method, dict[str, Option](), set[str]()

    def of_loss(self, target: Any) -> tuple[Piece | None, Piece]:
        """Its constructor, if it is a module, and its step."""
        is_module = is_module_class(target)
        if not is_module and (not callable(target) or isinstance(target, type | nn.Module)):
            raise InputError(f"{self.method}: a method is a function or a subclass of torch.nn.Module.")
        if is_module:
            _refuse_misspelt_hooks(self.method, target)
        if owns_step(target):
            parameters, kind, first = parameters_of(target.training_step)[1:], "a training_step", "inputs"
            constructor, provided = self.of_part(target, SETUP_NAMES | CUSTOM_SETUP_NAMES), CUSTOM_STEP_NAMES
        else:
            parameters = parameters_of(target.forward)[1:] if is_module else parameters_of(target)
            kind, first, constructor, provided = "a method", "logits", self.of_part(is_module and target), STEP_NAMES
        if len(parameters) < 2 or parameters[1].kind == inspect.Parameter.KEYWORD_ONLY:
            raise InputError(f"{self.method}: {kind}'s first two arguments are the {first} and the labels.")
        return constructor, self.piece(target, SETUP_NAMES | provided, parameters[2:])

    def of_part(self, part: Any, provided: frozenset[str] = SETUP_NAMES) -> Piece | None:
        """A module's constructor, or a function whose first argument is a tensor, if the method has that part."""
        if not part:
            return None
        return self.piece(part, provided, parameters_of(part.__init__ if is_module_class(part) else part)[1:])

    def piece(self, target: Any, provided: Collection[str], parameters: list[inspect.Parameter]) -> Piece:
        names = {parameter.name for parameter in parameters}
        with_default = {parameter.name for parameter in parameters if parameter.default is not REQUIRED}
        as_options = OPTIONAL_NAMES & (with_default | self.options.keys())
        provided, asked = set(provided) - as_options, names - as_options
        if misplaced := (asked & STEP_NAMES) - provided:
            if "network" in provided:
                raise unknown_name(f"argument of {self.method}'s training_step:", min(misplaced), provided)
            raise InputError(
                f"{self.method}: {min(misplaced)} changes at each step. Ask for it in the loss's forward, not in "
                f"{getattr(target, '__name__', 'its other parts')}{'.__init__' * inspect.isclass(target)}."
            )
        if misplaced := (asked & SETUP_NAMES) - provided:
            raise InputError(f"{self.method}: {min(misplaced)} is not known yet when a grid is planned.")
        options = options_of(parameters, provided)
        # Pieces that name one hyperparameter share its value, and any of them may give the default.
        for name, option in options.items():
            if option.default is not REQUIRED or name not in self.options:
                self.options[name] = option
        self.reserved |= names.intersection(provided)
        return Piece(target, {name: name for name in sorted(names) if name in options or name in provided})
