"""The code behind a plugin: its fingerprint for the identity of its cells, and a copy of it for workers."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from ..base.hashing import digest
from .blind_spots import blind_spot
from .fingerprint import Fingerprint, file_of, is_built_in, is_installed
from .released_hash import released_hash


class Version(NamedTuple):
    """Of a plugin, as it is when a grid is planned."""

    hash: str
    modules: frozenset[str]
    """The user's modules that it is made of."""
    unseen: frozenset[str]


class Released(NamedTuple):
    """How release 64e3450 saw a plugin."""

    hash: str
    blind_spot: str | None


class Source:
    """Built by a plugin's decorator, whose caller counts as the plugin's home.

    `declared` is whatever else the decorator was told that moves scores. With `pinned`, that alone is the version.
    """

    def __init__(self, *targets: Any, declared: Any = None, has_revision: bool = True, pinned: Any = None) -> None:
        self.module = sys._getframe(2).f_globals.get("__name__", "__main__")
        self.is_ours = has_revision and is_built_in(self.module)
        """Built in, with a revision in place of a fingerprint. A new file in methods/ has none at first."""
        self._values, self._pinned = [declared, *targets], pinned
        self._imported_late: dict[str, Any] = {}

    def version(self) -> Version | None:
        if self.is_ours:
            return None
        found = Fingerprint(self._values, self.module)
        if self._pinned is not None:
            return Version(digest("pinned", str(self._pinned)), frozenset(found.modules), frozenset())
        return Version(found.hash, frozenset(found.modules), frozenset(found.unseen))

    def released(self) -> Released | None:
        if self.is_ours:
            return None
        value, texts = released_hash(self._values, self.module)
        return Released(value, blind_spot(Fingerprint(self._values, self.module), texts))

    def travel_by_value(self) -> None:
        """Make jobs carry this code, so that workers need no file and later edits cannot reach them."""
        if self.is_ours:
            return
        found = Fingerprint(self._values, self.module)
        files = {name: file_of(name) for name in found.modules - {"__main__"} if not is_built_in(name)}
        local = {name for name, file in files.items() if name in sys.modules and not (file and is_installed(file))}
        for name in local:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        self._imported_late = {name: sys.modules[name] for name in local & found.imported_late}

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
        if not (found := [own for own in versions if own]):
            return None
        return Version(
            hash=digest([own and own.hash for own in versions]),
            modules=frozenset(module for own in found for module in own.modules),
            unseen=frozenset(item for own in found for item in own.unseen),
        )

    def released(self) -> Released | None:
        parts = [source.released() for source in self._sources]
        spot = next((own.blind_spot for own in parts if own and own.blind_spot), None)
        return Released(digest([own and own.hash for own in parts]), spot) if any(parts) else None

    def travel_by_value(self) -> None:
        for source in self._sources:
            source.travel_by_value()
            self._imported_late |= source._imported_late
