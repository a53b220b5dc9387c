"""A plugin's fingerprint: a hash of the code that it can reach, and of the values that this code reads.

The user's functions are hashed by their instructions, so comments, docstrings and the rest of their file have no say.
Any other object is hashed by what pickling would save of it, which covers slots, private attributes and the like.
Libraries count by name alone.
"""

import dis
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from ..base.hashing import digest

REVISIONS: dict[str, dict[str, int]] = {}
"""By module, those built-in methods whose revision has been raised. Plugins that use the module follow them."""
_READS_FILES = frozenset(
    {"open", "read_text", "read_bytes", "load", "load_file", "loadtxt", "genfromtxt", "fromfile", "read_csv"}
)
_READS_ENVIRONMENT = frozenset({"environ", "getenv"})
_WRITES_FILES = frozenset({"write_text", "write_bytes", "save", "savetxt", "to_csv"})
_WRITING_MODES = frozenset({"w", "a", "wb", "ab", "w+", "a+"})
_END_OF_NAME = re.compile(r"([_-][\w-]*)?\.\w+")
_MODULE_NAME = re.compile(r"\.*[^\W\d]\w*(\.[^\W\d]\w*)*")
_REFLECTION = frozenset({"getattr", "vars", "globals", "eval", "exec", "__dict__"})
_STATELESS = (type(threading.Lock()), type(threading.RLock()), GetSetDescriptorType, MemberDescriptorType)
_LIBRARIES = Path(sysconfig.get_path("stdlib"))


def is_built_in(module: str) -> bool:
    return module.partition(".")[0] == "plbench"


def file_of(module: str) -> Path | None:
    """Where a module is, without importing it or its package."""
    if module in sys.modules:
        file = vars(sys.modules[module]).get("__file__")
    else:
        parent = module.rpartition(".")[0]
        search = getattr(sys.modules.get(parent), "__path__", []) if parent else None
        file = getattr(importlib.machinery.PathFinder.find_spec(module, search), "origin", None)
    return Path(file) if isinstance(file, str) and Path(file).is_file() else None


def is_installed(file: Path) -> bool:
    return file.is_relative_to(_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


class Fingerprint:
    """Of `values`, for a plugin that was registered in the module `home`."""

    def __init__(self, values: Iterable[Any], home: str) -> None:
        self.modules = {home}
        """The user's modules that were reached."""
        self.imported_late: set[str] = set()
        """Those of them that a function imports when it runs."""
        self.unseen: set[str] = set()
        """What the plugin may depend on, and the hash cannot follow."""
        self._home, self._place = home, "its definition"
        self._visited: dict[int, tuple[int, Any]] = {}
        self._used_whole: list[ModuleType] = []
        self._names: set[str] = set()
        self._texts: set[str] = set()
        """Each string and path that was reached. Any may name a file, a folder or an environment variable."""
        self._outputs: set[str] = set()
        """Those of them that a function which writes files uses. A log would differ after every run."""
        self.reads_files = False
        self._code = self._hash(list(values)), self._module_attributes()

    def hash(self) -> str:
        return digest(*self._code, *self._named_inputs())

    def _named_inputs(self) -> list[list[str]]:
        """The content of the environment variables and the files that the code names, if it reads any."""
        texts, inputs = sorted(self._texts - self._outputs), []
        if self._names & _READS_ENVIRONMENT:
            inputs += [[text, os.environ[text]] for text in sorted(self._texts) if text in os.environ]
        if self.reads_files:
            beside_code = [str(file.parent) for file in map(file_of, sorted(self.modules)) if file]
            folders = ["", *beside_code, *filter(os.path.isdir, texts)]
            for text in texts:
                paths = [f"{folder}/{text}" if folder else text for folder in folders]
                if _END_OF_NAME.fullmatch(text):  # as in f"{name}.npy", which may mean any such file
                    paths += [str(path) for folder in folders for path in Path(folder).glob(f"*{text}")]
                files = filter(os.path.isfile, paths)
                inputs += [[text, content] for content in sorted(set(map(hash_file, files)))]
        return inputs

    def _module_attributes(self) -> list[tuple[int, str, str]]:
        """Of each module that is used as an object: the attributes whose names occur in the code that was reached."""
        hashes: dict[tuple[int, str], str] = {}
        while wanted := [
            (number, name, value)
            for number, module in enumerate(self._used_whole)
            for name, value in sorted(vars(module).items())
            if (number, name) not in hashes and not _is_special(name)
            if name in self._names or self._names & _REFLECTION
        ]:
            for number, name, value in wanted:
                hashes[number, name] = self._read(name, value)
        return [(*key, value) for key, value in hashes.items()]

    def _read(self, name: str, value: Any) -> str:
        outer, self._place = self._place, name
        hashed, self._place = self._hash(value), outer
        return hashed

    def _hash(self, value: Any) -> str:
        self._texts |= _texts_among([value])
        if type(value) in (str, bytes, int, float, complex, bool, type(None), type(...)):
            return repr(value)
        if type(value) in (tuple, frozenset):  # Python shares equal ones at will, so a second visit must look the same
            items = list(map(self._hash, value if type(value) is tuple else sorted(value, key=repr)))
            return digest(type(value).__name__, items)
        if id(value) in self._visited:
            return f"as number {self._visited[id(value)][0]}"
        self._visited[id(value)] = len(self._visited), value  # held, so that its id is not given to another
        try:
            return digest(self._describe(value))
        except Exception:  # whatever an object raises when it is pickled, or RecursionError
            self.unseen.add(f"the {type(value).__name__} in `{self._place}`")
            return type(value).__name__

    def _describe(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._hash, value))
        if type(value) is set:
            return ["set", self._hash(frozenset(value))]
        if type(value) is dict:
            return [[self._hash(key), self._hash(item)] for key, item in value.items()]
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, _STATELESS):
            return type(value).__name__
        if isinstance(value, np.ndarray) and value.dtype != object:
            return digest(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            numbers = value.detach().cpu().to_dense()
            return [str(value.dtype), digest((numbers.double() if value.is_floating_point() else numbers).numpy())]
        return self._pickled(value)

    def _pickled(self, value: Any) -> Any:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(parts, str):  # pickled by name, as a function under `lru_cache` is
            return [parts, self._hash(getattr(value, "__wrapped__", None))]
        content = [list(part) if isinstance(part, Iterator) else part for part in parts]
        if self._is_users(type(value).__module__):  # its own `__getstate__` may leave some out
            content.append(object.__getstate__(value))
        return self._hash(content)

    def _is_users(self, module: str | None) -> bool:
        """Whether a module's code is followed: the plugin's own package is, even if it is installed."""
        if module in (self._home, "__main__"):
            return True
        if not module or is_built_in(module):
            return False
        package = module.partition(".")[0]
        if package == self._home.partition(".")[0]:
            return True
        if file := file_of(module) or file_of(package):
            return not is_installed(file)
        spec = importlib.machinery.PathFinder.find_spec(package)  # a package with no __init__.py has only folders
        return any(not is_installed(Path(folder)) for folder in (spec and spec.submodule_search_locations) or ())

    def _library(self, module: str | None, name: str) -> list[Any]:
        """Without the module's full name, which moves between a library's versions."""
        return [(module or "").partition(".")[0], name, REVISIONS.get(module or "", {})]

    def _module(self, module: ModuleType) -> Any:
        if not self._is_users(module.__name__):
            return self._library(module.__name__, module.__name__.rpartition(".")[2])
        self.modules.add(module.__name__)
        self._used_whole.append(module)
        return "module"

    def _class(self, cls: type) -> Any:
        if not self._is_users(cls.__module__):
            return self._library(cls.__module__, cls.__qualname__)
        self.modules.add(cls.__module__)
        members = {
            name: self._read(name, value)
            for name, value in sorted(vars(cls).items())
            if name != "_abc_impl" and (not _is_special(name) or hasattr(value, "__get__"))
        }
        return [self._hash(cls.__bases__), members]

    def _function(self, function: FunctionType) -> Any:
        module, code = function.__globals__.get("__name__"), function.__code__
        bound = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {}), **vars(function)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                bound[name] = cell.cell_contents
        if not self._is_users(module):
            # One that a library made inside another, as a decorator does, may hold the user's functions and values.
            held = self._hash(bound) if "<locals>" in code.co_qualname and self._is_made_for_user(function) else None
            return [self._library(function.__module__, function.__qualname__), held]
        assert module is not None
        self.modules.add(module)
        codes = list(_with_nested(code))
        names = {name for nested in codes for name in nested.co_names}
        self._names |= names
        if outside := names & {*_READS_FILES, *_READS_ENVIRONMENT, "argv"}:
            self.unseen.add(f"what `{min(outside)}` reads in {code.co_qualname}")
        used = {
            step.argval
            for nested in codes
            for step in dis.get_instructions(nested)
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        }
        if used & {"globals", "eval", "exec"}:
            used = {name for name in function.__globals__ if not _is_special(name)}
        used = used & function.__globals__.keys() - {"__name__", "__file__"}
        constants = [constant for nested in codes for constant in nested.co_consts]
        values = [*constants, *(function.__defaults__ or ()), *bound.values(), *map(function.__globals__.get, used)]
        texts = _texts_among(values)
        self._texts |= texts
        if names & _WRITES_FILES or ("open" in names and texts & _WRITING_MODES):
            self._outputs |= texts
        elif names & _READS_FILES:
            self.reads_files = True
        return [
            _instructions(code),
            {name: self._read(name, value) for name, value in bound.items()},
            {name: self._read(name, function.__globals__[name]) for name in sorted(used)},
            [self._hash(imported) for nested in codes for imported in self._imports(nested, function)],
        ]

    def _is_made_for_user(self, function: FunctionType) -> bool:
        """False for a library's decorated function, whose closure is the library's own affair."""
        return not hasattr(function, "__wrapped__") or self._is_users(inspect.unwrap(function).__module__)

    def _imports(self, code: CodeType, function: FunctionType) -> Iterator[ModuleType]:
        """The user's modules that the code imports when it runs. They are imported now."""
        names = list(_import_statements(code))
        if {"import_module", "__import__"}.intersection(code.co_names):
            texts = [*code.co_consts, *map(function.__globals__.get, code.co_names)]
            given = [text for text in texts if isinstance(text, str) and _MODULE_NAME.fullmatch(text)]
            if not any(self._import(name, function) for name in given):
                self.unseen.add(f"the module that {code.co_qualname} imports by a name that it works out")
            names += given
        for name in names:
            if (module := self._import(name, function)) and self._is_users(module.__name__):
                self.imported_late.add(module.__name__)
                yield module

    def _import(self, name: str, function: FunctionType) -> ModuleType | None:
        with suppress(Exception, SystemExit):  # if it is a fault, the cell will meet it
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            return importlib.import_module(name) if self._is_users(name.partition(".")[0]) else sys.modules.get(name)
        return None


def _texts_among(values: Iterable[Any]) -> set[str]:
    return {str(value) for value in values if isinstance(value, str | Path)}


def hash_file(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def local_imports(modules: Iterable[str]) -> set[str]:
    """These modules, and all the user's others that importing them needs."""
    needed, waiting = set(), set(modules)
    while waiting:
        needed.add(name := waiting.pop())
        with suppress(OSError, SyntaxError, ValueError, ImportError):  # edited since, or compiled
            if (file := file_of(name)) and name in sys.modules:
                codes, package = _with_nested(compile(file.read_bytes(), file, "exec")), sys.modules[name].__package__
                names = {
                    importlib.util.resolve_name(other, package) for code in codes for other in _import_statements(code)
                }
                for other in names & sys.modules.keys() - needed:
                    if not is_built_in(other) and (path := file_of(other)) and not is_installed(path):
                        waiting.add(other)
    return needed


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _import_statements(code: CodeType) -> Iterator[str]:
    """Each name that they may mean as a module: `from a.b import c` gives a, a.b and a.b.c."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, statement in zip(steps, steps[1:], steps[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            parts = [part for part in statement.argval.split(".") if part]
            paths = [parts[:end] for end in range(1, len(parts) + 1)]
            paths += [[*parts, member] for member in members.argval or ()]
            yield from ("." * level.argval + ".".join(path) for path in paths)


def _instructions(code: CodeType) -> str:
    """Constants count by value and not by their place in the function, which a docstring shifts."""

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _instructions(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    steps = [
        (step.opname, constant(code.co_consts[step.arg or 0]) if step.opcode in dis.hasconst else repr(step.argval))
        for step in dis.get_instructions(code)
    ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest(steps, arguments, code.co_argcount, code.co_exceptiontable)
