"""A registry of plugins, and the discovery of plugins."""

import importlib
import importlib.metadata
import os
import pkgutil
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..base.errors import InputError, describe, unknown_name
from ..base.files import PathName, user_path
from ..base.hashing import digest
from ..base.names import normalise
from .fingerprint import is_built_in
from .plugin import Plugin

ENTRY_POINT_GROUP = "plbench.plugins"
P = TypeVar("P", bound=Plugin)


def plugin_name(name: object, decorator: str) -> str:
    if not isinstance(name, str):
        raise InputError(f'{decorator} needs a name: write @plbench.{decorator}("my-name").')
    if not name.strip() or set(name) & set(",+"):
        raise InputError(f"'{name}' cannot be a name: commas and plus signs separate names. Use hyphens.")
    return normalise(name)


class PluginRegistry(Generic[P]):
    """The plugins of one kind, by name. The built-in ones are imported from `home` at the first look-up."""

    def __init__(self, kind: str, home: str) -> None:
        self.kind = kind
        self.groups: dict[str, list[str]] = {}
        self._group_homes: dict[str, str] = {}
        self._home = home
        self._home_imported = False
        self._plugins: dict[str, P] = {}
        _registries.append(self)

    def add(self, plugin: P) -> None:
        if not plugin.built_in:
            self._import_home()
        earlier = self._plugins.get(plugin.name)
        if plugin.name in self.groups or (earlier and not _redefined_interactively(earlier, plugin)):
            owner = _origin(earlier) if earlier else "plbench"
            raise InputError(
                f"The {self.kind} name '{plugin.name}' in {_origin(plugin)} is already taken by {owner}. "
                "Give yours another name."
            )
        self._plugins[plugin.name] = plugin

    def add_group(self, name: str, members: list[str], module: str) -> None:
        if not is_built_in(module):
            self._import_home()
        if name in self._plugins or self._group_homes.get(name, module) != module:
            raise InputError(f"The {self.kind} name '{name}' is already taken. Give your group another name.")
        self.groups[name], self._group_homes[name] = members, module

    def get(self, name: str) -> P:
        entries = self.all()
        if normalise(name) not in entries:
            raise unknown_name(self.kind, normalise(name), [*entries, *self.groups], "Add your own with --plugin FILE.")
        return entries[normalise(name)]

    def expand(self, names: Iterable[str]) -> list[P]:
        """The plugins behind `names`, each once, with a group replaced by its members."""
        members = [member for name in names for member in self.members(name)]
        return list({plugin.name: plugin for plugin in map(self.get, members)}.values())

    def members(self, name: str) -> list[str]:
        self.all()
        return self.groups.get(normalise(name), [normalise(name)])

    def all(self) -> dict[str, P]:
        self._import_home()
        _load_entry_points()
        return dict(sorted(self._plugins.items()))

    def forget_module(self, module: str) -> None:
        for name in [name for name, home in self._group_homes.items() if home == module]:
            del self.groups[name], self._group_homes[name]
        self._plugins = {name: plugin for name, plugin in self._plugins.items() if plugin.source.module != module}

    def _import_home(self) -> None:
        if self._home_imported:
            return
        self._home_imported = True
        home = importlib.import_module(self._home)
        for module in pkgutil.iter_modules(getattr(home, "__path__", [])):
            with _loading(f"{self._home}.{module.name}"):
                importlib.import_module(f"{self._home}.{module.name}")


_registries: list[PluginRegistry[Any]] = []


def _origin(plugin: Plugin) -> str:
    return getattr(sys.modules.get(plugin.source.module), "__file__", None) or plugin.source.module


def _redefined_interactively(earlier: Plugin, later: Plugin) -> bool:
    """Running a notebook cell again, or reloading a module there, replaces its plugin."""
    interactive = hasattr(sys, "ps1") or hasattr(sys.modules["__main__"], "get_ipython")
    names = {getattr(plugin.target, "__name__", None) for plugin in (earlier, later)}
    return interactive and earlier.source.module == later.source.module and len(names) == 1


_entry_points_loaded = False
_loaded_files: dict[str, bytes] = {}


def _load_entry_points() -> None:
    global _entry_points_loaded
    if not _entry_points_loaded:
        _entry_points_loaded = True
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            with _loading(entry_point.value):
                entry_point.load()


def load_plugins(plugins: PathName | Iterable[PathName] | None) -> list[str]:
    """Import each file or module, which registers what it defines. Gives them as a list of text."""
    names = [os.fspath(plugin) for plugin in ([plugins] if isinstance(plugins, str | os.PathLike) else plugins or ())]
    for plugin in names:
        path = user_path(plugin)
        if path.is_file():
            _load_file(path.resolve())
        elif plugin.endswith(".py") or not all(part.isidentifier() for part in plugin.split(".")):
            raise InputError(f"The plugin file {plugin} does not exist. Give --plugin a .py file or a module's name.")
        else:
            with _loading(plugin, Path.cwd()):
                importlib.import_module(plugin)
    return names


def _load_file(path: Path) -> None:
    name = f"plbench_plugin_{digest(str(path))}"
    with _loading(str(path)):
        source = path.read_bytes()
    imported = getattr(sys.modules.get(path.stem), "__file__", None)
    if _loaded_files.get(name) == source or (imported and Path(imported).resolve() == path):
        return
    for registry in _registries:  # an edited file replaces its earlier self
        registry.forget_module(name)
    _loaded_files.pop(name, None)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    with _loading(str(path), path.parent):
        # Compiled here, since a cached .pyc can outlive an edit made within the same second.
        exec(compile(source, path, "exec"), vars(module))
    _loaded_files[name] = source


@contextmanager
def _loading(plugin: str, folder: Path | None = None) -> Iterator[None]:
    """From now on, the plugin's imports are looked for in `folder` too."""
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin]
        place = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"The plugin {plugin} failed to load{place}: {describe(error)}") from error
