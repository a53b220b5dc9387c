"""What methods, datasets and settings have in common, and the code behind each: its version, and a copy for workers."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle

from ..base.hashing import digest
from ..base.options import Option
from .fingerprint import Fingerprint, file_of, is_built_in, is_installed


@dataclass(frozen=True, eq=False, kw_only=True)
class Plugin:
    name: str
    target: Any
    """The decorated function or class."""
    options: Mapping[str, Option] = field(default_factory=dict)
    reserved: frozenset[str] = frozenset()
    """The reserved names that it asks for."""
    source: "Source"
    title: str | None = None
    """Its name in tables, if that differs. No part of a cell's identity."""

    @property
    def summary(self) -> str:
        """The first line of its docstring."""
        return inspect.cleandoc(getattr(self.target, "func", self.target).__doc__ or "").partition("\n")[0]

    @property
    def built_in(self) -> bool:
        return is_built_in(self.source.module)

    def asked_for(self, available: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in available.items() if name in self.reserved}


class Version(NamedTuple):
    """Of a plugin, as it is when a grid is planned."""

    hash: str
    modules: frozenset[str]
    """The user's modules that it is made of."""
    unseen: frozenset[str]


class Source:
    """Built by a plugin's decorator, whose caller counts as the plugin's home.

    `arguments` are whatever else the decorator was told that moves scores. With `pinned`, that alone is the version.
    `same_scores` is an earlier fingerprint, and a later one that counts as it.
    """

    def __init__(
        self,
        *targets: Any,
        arguments: Any = None,
        has_revision: bool = True,
        pinned: Any = None,
        same_scores: tuple[str, str] | None = None,
    ) -> None:
        self.module = sys._getframe(2).f_globals.get("__name__", "__main__")
        self.is_ours = has_revision and is_built_in(self.module)
        """Built in, with a revision in place of a fingerprint. A new file in methods/ has none at first."""
        self._values, self.pinned, self._same_scores = [arguments, *targets], pinned, same_scores
        self._imported_late: dict[str, Any] = {}

    def version(self) -> Version | None:
        if self.is_ours:
            return None
        fingerprint = Fingerprint(self._values, self.module)
        if self.pinned is not None:
            return Version(digest("pinned", str(self.pinned)), frozenset(fingerprint.modules), frozenset())
        earlier, later = self._same_scores or ("", "")
        hashed = fingerprint.hash()
        return Version(
            earlier if hashed == later else hashed, frozenset(fingerprint.modules), frozenset(fingerprint.unseen)
        )

    def travel_by_value(self) -> None:
        """Make jobs carry this code, so that workers need no file and later edits cannot reach them."""
        if self.is_ours:
            return
        fingerprint = Fingerprint(self._values, self.module)
        files = {name: file_of(name) for name in fingerprint.modules - {"__main__"} if not is_built_in(name)}
        local = {name for name, file in files.items() if name in sys.modules and not (file and is_installed(file))}
        for name in local:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        self._imported_late = {name: sys.modules[name] for name in local & fingerprint.imported_late}

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "is_ours": self.is_ours, "_imported_late": self._imported_late}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An import inside a function must find the module that was fingerprinted, not the file as it is by now."""
        vars(self).update(state)
        sys.modules.update(self._imported_late)


class JoinedSources(Source):
    """The code behind a combination of plugins."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.is_ours = all(source.is_ours for source in sources)
        self.module = min(sources, key=lambda source: is_built_in(source.module)).module
        self._imported_late = {}

    def version(self) -> Version | None:
        versions = [source.version() for source in self._sources]
        if not (of_users := [version for version in versions if version]):
            return None
        return Version(
            hash=digest([version and version.hash for version in versions]),
            modules=frozenset(module for version in of_users for module in version.modules),
            unseen=frozenset(item for version in of_users for item in version.unseen),
        )

    def travel_by_value(self) -> None:
        for source in self._sources:
            source.travel_by_value()
            self._imported_late |= source._imported_late
