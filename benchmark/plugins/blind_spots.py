"""Whether a plugin reads something that the hash of release 64e3450 could not see."""

import ast
import enum
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .fingerprint import READS_OUTSIDE, Fingerprint, Read

_MODULE_STATE = ("_buffers", "_parameters", "_modules")


def blind_spot(fingerprint: Fingerprint, texts: Mapping[str, bytes]) -> str | None:
    """The first such thing, in words. `texts` are the modules whose text that hash covered."""
    if fingerprint.follows_revisions:
        return "a built-in method that has changed since"
    if others := sorted(fingerprint.modules - {"__main__", *texts}):
        return f"the module {others[0]}"
    for read in fingerprint.reads:
        is_seen = _is_as_written(read, texts) if read.module in texts else _is_public(read.value, set())
        if not is_seen:
            return f"the value of `{read.name}`"
    return None


def _is_code(value: Any) -> bool:
    return inspect.isfunction(value) or inspect.isbuiltin(value) or inspect.isclass(value) or inspect.ismodule(value)


def _is_as_written(read: Read, texts: Mapping[str, bytes]) -> bool:
    """Whether an assignment in the text gives this very value, with no help from a file or the environment."""
    if _is_code(read.value) or hasattr(read.value, "__get__"):
        return True
    if any(
        READS_OUTSIDE.intersection(re.findall(r"[.\s(=](\w+)[(\[.]", text.decode("latin-1"))) for text in texts.values()
    ):
        return False
    expected = Fingerprint([read.value], "__main__").hash
    for module, text in texts.items():
        for expression in _assigned_to(read.name, text):
            with suppress(Exception):  # it may need a name that is bound elsewhere
                value = eval(compile(ast.Expression(expression), module, "eval"), dict(vars(sys.modules[module])))
                if Fingerprint([value], "__main__").hash == expected:
                    return True
    return False


def _assigned_to(name: str, text: bytes) -> Iterator[ast.expr]:
    """At the top of a module, or in one of its classes."""
    top = ast.parse(text).body
    for node in [*top, *(member for own in top if isinstance(own, ast.ClassDef) for member in own.body)]:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                both = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                pairs = zip(target.elts, node.value.elts, strict=False) if both else [(target, node.value)]  # type: ignore[attr-defined]
                yield from (value for own, value in pairs if isinstance(own, ast.Name) and own.id == name)


def _is_public(value: Any, seen: set[int]) -> bool:
    """Whether it is made of plain values, containers and public attributes, which that hash followed in a script."""
    if id(value) in seen or _is_code(value):
        return True
    seen.add(id(value))
    if isinstance(value, enum.Enum) or inspect.ismethod(value):
        return False
    if isinstance(value, str | bytes | int | float | Path | None) or hasattr(value, "__array__"):
        return True
    if isinstance(value, staticmethod | classmethod | property) or inspect.isgetsetdescriptor(value):
        return True
    if isinstance(value, dict):
        parts = list(value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
        hooks = vars(sys.modules["torch"].nn.Module()) if hasattr(value, "_modules") else {}
        own = {name: item for name, item in vars(value).items() if name in _MODULE_STATE or name not in hooks}
        if any(name.startswith("_") and name not in _MODULE_STATE for name in own):
            return False
        parts = list(own.values())
    else:
        return False
    return all(_is_public(part, seen) for part in parts)
