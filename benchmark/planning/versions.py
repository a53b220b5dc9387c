"""The versions of the user's plugins that a folder of results knows. Their files are kept in `OUT/sources/`."""

import json
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..base.console import say, warn
from ..base.errors import some
from ..base.files import write_json, write_whole
from ..method.interface import Method
from ..method.registry import METHODS
from ..plugins.fingerprint import file_of, is_built_in, local_imports
from ..plugins.plugin import Plugin, Version

FOLDER, _INDEX = "sources", "version.json"
FORMAT, VERSION = "plbench-source", 1


class _Kept(NamedTuple):
    """A version that has run in a folder."""

    last_run: float
    hash: str
    """The one that its cells carry."""
    home: str | None
    """The place, among the copies, of the file that registered it."""


class Versions:
    """Gives each plugin the hash that its cells carry in `out`: the one stored for its fingerprint, or else that."""

    def __init__(self, out: Path, quiet: bool = False) -> None:
        self._out, self._quiet = out, quiet
        self._versions: dict[Plugin, Version | None] = {}
        self._hashes: dict[Plugin, str] = {}

    def of(self, plugin: Plugin) -> str | None:
        if plugin not in self._versions:
            self._versions[plugin] = version = plugin.source.version()
            if version:
                kept = _kept(self._out, plugin.name)
                self._hashes[plugin] = kept[version.hash].hash if version.hash in kept else version.hash
                if isinstance(plugin, Method) and plugin.parts:
                    for name in plugin.parts:  # an edit is made to a part, so that is what the folder must know
                        self.of(METHODS.get(name))
                elif not self._quiet:
                    self._explain(plugin, version, kept)
        return self._hashes.get(plugin)

    def _explain(self, plugin: Plugin, version: Version, kept: dict[str, _Kept]) -> None:
        if version.unseen:
            warn(
                f"The fingerprint of {plugin.name} cannot follow {some(sorted(version.unseen), 3)}, beyond files and "
                "environment variables that the code names in full. Read anything else into a constant when the "
                "plugin is imported, or pin a method's version and change it yourself: register_method(..., "
                'version="2").'
            )
        if kept and version.hash not in kept and isinstance(plugin, Method) and plugin.source.pinned is None:
            earlier = max(kept, key=lambda fingerprint: kept[fingerprint].last_run)
            say(
                f"{plugin.name} has been edited since it ran from {_folder(self._out, plugin.name, kept[earlier].hash)}"
                ", so its cells train again. If the edit moves no score, as another report(...) does not, keep them: "
                f'give register_method same_scores=("{earlier}", "{version.hash}").'
            )

    def keep(self) -> None:
        """Copy the files of each version that the folder has not seen, and note that it is the last to have run."""
        for plugin, version in self._versions.items():
            if version is None:
                continue
            kept = _kept(self._out, plugin.name)
            folder = _folder(self._out, plugin.name, self._hashes[plugin])
            if version.hash not in kept:
                home = _copy_files(plugin, version, folder)
            elif kept[version.hash].last_run < max(other.last_run for other in kept.values()):
                home = kept[version.hash].home
            else:
                continue
            about = {"name": plugin.name, "fingerprint": version.hash, "hash": self._hashes[plugin], "home": home}
            write_json(folder / _INDEX, {"format": FORMAT, "version": VERSION, **about, "last_run": time.time()})


def kept_file(out: Path, name: str, carried: str | None) -> Path | None:
    """The copy of the file that registered this version of a plugin."""
    for kept in _kept(out, name).values():
        if kept.hash == carried and kept.home:
            return _folder(out, name, kept.hash) / kept.home
    return None


def _folder(out: Path, name: str, carried: str) -> Path:
    return out / FOLDER / f"{_slug(name)}-{carried}"


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", name).strip(".-")[:60]


def _kept(out: Path, name: str) -> dict[str, _Kept]:
    """By fingerprint."""
    kept = {}
    for path in out.glob(f"{FOLDER}/{_slug(name)}-*/{_INDEX}"):
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # `keep` writes it again
            about = json.loads(path.read_bytes())
            if about["name"] == name:
                last_run = float(about.get("last_run", path.stat().st_mtime))
                kept[about["fingerprint"]] = _Kept(last_run, about["hash"], about["home"] and str(about["home"]))
    return kept


def _copy_files(plugin: Plugin, version: Version, folder: Path) -> str | None:
    """Packages stay as they were, so that the copy can be imported. Returns the place of the plugin's file."""
    modules = local_imports(version.modules)
    packages = {name.rsplit(".", depth)[0] for name in modules for depth in range(name.count(".") + 1)}
    folder.mkdir(parents=True, exist_ok=True)
    home = None
    for name in sorted(packages & sys.modules.keys()):
        if (file := file_of(name)) and not is_built_in(name):
            parents = name.split(".") if file.stem == "__init__" else name.split(".")[:-1]
            place = Path(*parents, file.name)
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            write_whole(folder / place, file.read_bytes())
            if file == file_of(plugin.source.module):
                home = str(place)
    return home
