"""The hash that release 64e3450 gave a plugin, for finding the cells that it finished. Frozen: never change it.

It covered the text of a plugin's files, and in a script the public values that the plugin refers to.
"""

import ast
import functools
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from ..base.hashing import digest
from .fingerprint import is_built_in


def released_hash(values: Sequence[Any], home: str) -> tuple[str, dict[str, bytes]]:
    """Of what a decorator declared and then its targets. Also the text of each module that the hash covers."""
    parts, pending, seen = [], list(values), dict[int, Any]()
    modules = {home, *(_module_name(target) for target in values[1:] if inspect.isroutine(target))}
    modules = {name for name in modules if name == home or not is_built_in(name)}
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            parts.append(_summary(value))
            pending += _references(value)
            name = value.__name__ if isinstance(value, ModuleType) else _module_name(value)
            modules |= {name} if _is_users(name, _file(name)) else set()
    texts = _with_imports(modules - {"__main__"})
    return digest(parts, sorted(map(digest, texts.values()))), texts


def _with_imports(modules: set[str]) -> dict[str, bytes]:
    """The text of each module, and of those that it imports from the user's files or from its own package."""
    packages = {name.partition(".")[0] for name in modules} - {"plbench"}
    texts, pending = {}, list(modules)
    while pending:
        name = pending.pop()
        if name not in texts and (file := _file(name)):
            texts[name] = Path(file).read_bytes()
            package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
            pending += [
                other
                for other in _imports(texts[name], package)
                if other.partition(".")[0] in packages
                or _is_users(other, _file(other.partition(".")[0]) or _file(other))
            ]
    return texts


def _imports(text: bytes, package: str) -> Iterator[str]:
    """Every name that an import statement may mean as a module, those inside functions too."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # a compiled module
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _file(name: str) -> str | None:
    """Where a module is, without importing it or its package."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        parent = name.rpartition(".")[0]
        search = getattr(sys.modules.get(parent), "__path__", []) if parent else None
        file = getattr(PathFinder.find_spec(name, search), "origin", None)
    return file if isinstance(file, str) and Path(file).is_absolute() and Path(file).is_file() else None


def _is_users(name: str, file: str | None) -> bool:
    if file is None or name == "__main__" or is_built_in(name):
        return False
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return not any(Path(file).is_relative_to(folder) for folder in installed)


def _module_name(value: Any) -> str:
    return getattr(value if inspect.isroutine(value) or inspect.isclass(value) else type(value), "__module__", "") or ""


def _summary(value: Any) -> str:
    """The value itself, without what it refers to and without any address in memory."""
    if isinstance(value, CodeType):
        return digest(value.co_code, value.co_names)
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_summary, value)))
    if hasattr(value, "__array__") and not inspect.isclass(value):
        return digest(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).tolist())
    if isinstance(value, str | bytes | int | float | Path | None):
        return repr(value)
    if isinstance(value, list | tuple):  # by position, since the walk visits a repeated item once
        return digest([_summary(item) for item in value])
    if isinstance(value, dict):
        return digest([(_summary(key), _summary(item)) for key, item in value.items()])
    return getattr(value, "__name__", type(value).__name__) if _is_named(value) else type(value).__name__


def _is_named(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)


def _closure(function: Any) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            contents.append(cell.cell_contents)
    return contents


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, CodeType):
        return [value.co_consts]
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if inspect.isfunction(value) and value.__globals__.get("__name__") == "__main__":
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        wrapped = getattr(value, "__wrapped__", None)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, used, _closure(value), wrapped]
    if inspect.isfunction(value):  # its file is hashed, but not what a factory gave it
        return [value.__defaults__, value.__kwdefaults__, _closure(value)]
    if inspect.isclass(value) and value.__module__ == "__main__":
        bookkeeping = ("__doc__", "__firstlineno__", "__slotnames__", "__annotations__")
        return [value.__bases__, {name: item for name, item in vars(value).items() if name not in bookkeeping}]
    if not _is_named(value) and hasattr(value, "__dict__"):
        held = ("_buffers", "_parameters", "_modules")  # by an nn.Module
        return [type(value), {key: item for key, item in vars(value).items() if key in held or not key.startswith("_")}]
    return []


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
