"""What a user's plugin is made of: a hash for the identity of its cells, and a copy for workers."""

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

import cloudpickle
import numpy as np

from ..base.hashing import digest


def is_built_in(module: str) -> bool:
    return module.partition(".")[0] == "plbench"


class Source:
    """The code behind a plugin. Built by its decorator, whose caller counts as part of it.

    `declared` is whatever else the decorator was told that moves scores. A built-in plugin has no hash, unless it is
    a new file in methods/ that does not yet declare a revision.
    """

    def __init__(self, *targets: Any, declared: Any = None, has_revision: bool = True) -> None:
        self.module = sys._getframe(2).f_globals.get("__name__", "__main__")
        self.is_ours = has_revision and is_built_in(self.module)
        self._targets = [] if self.is_ours else [declared, *targets]
        # A file is read now, since it may be edited while this process still runs the old code. A script is read
        # when its grid is planned, by what the plugin refers to, so that editing the rest keeps finished cells.
        in_script = "__main__" in (self.module, *map(_module_name, targets))
        self._fixed = None if in_script or self.is_ours else self._walk()

    def hash(self) -> str | None:
        return None if self.is_ours else (self._fixed or self._walk())[0]

    def travel_by_value(self) -> None:
        """Make jobs carry this code, so that workers need no file and later edits cannot reach them."""
        for name in () if self.is_ours else (self._fixed or self._walk())[1]:
            if name in sys.modules and _is_users(name, _file(name)):
                cloudpickle.register_pickle_by_value(sys.modules[name])

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "is_ours": self.is_ours}  # cells hold the hash

    def _walk(self) -> tuple[str, set[str]]:
        """The hash, and the names of the modules that it covers."""
        parts, pending, seen = [], list(self._targets), dict[int, Any]()
        modules = {self.module, *(_module_name(target) for target in self._targets[1:] if inspect.isroutine(target))}
        modules = {name for name in modules if name == self.module or not is_built_in(name)}
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                parts.append(_summary(value))
                pending += _references(value)
                name = value.__name__ if isinstance(value, ModuleType) else _module_name(value)
                modules |= {name} if _is_users(name, _file(name)) else set()
        texts = _with_imports(modules - {"__main__"})
        return digest(parts, sorted(map(digest, texts.values()))), set(texts)


class JoinedSources(Source):
    """The code behind a combination of plugins."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.is_ours = all(source.is_ours for source in sources)
        self.module = min(sources, key=lambda source: is_built_in(source.module)).module

    def hash(self) -> str | None:
        return None if self.is_ours else digest([source.hash() for source in self._sources])

    def travel_by_value(self) -> None:
        for source in self._sources:
            source.travel_by_value()


def _with_imports(modules: set[str]) -> dict[str, bytes]:
    """The text of each module, and of those that it imports from the user's files or from its own package."""
    packages = {name.partition(".")[0] for name in modules} - {"plbench"}
    texts, pending = {}, list(modules)
    while pending:
        name = pending.pop()
        if name not in texts and (file := _file(name)):
            texts[name] = _text(name, file)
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


_texts: dict[str, tuple[Any, bytes]] = {}


def _text(name: str, file: str) -> bytes:
    """An imported module's text as it was when first seen, until it is loaded again."""
    module = sys.modules.get(name)
    loading = getattr(module, "__spec__", None) or module
    if module is None or _texts.get(name, (None,))[0] is not loading:
        _texts[name] = loading, Path(file).read_bytes()
    return _texts[name][1]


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
