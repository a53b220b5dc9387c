"""The versions of the user's plugins that a folder of results knows. Their files are kept in `OUT/sources/`."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

from ..base.console import warn
from ..base.errors import some
from ..base.files import atomic_write, write_json
from ..plugins.fingerprint import file_of, local_imports
from ..plugins.plugin import Plugin
from ..plugins.source import Version

FOLDER, _INDEX = "sources", "version.json"
FORMAT, VERSION = "plbench-source", 1


class Versions:
    """Gives each plugin the hash that its cells carry in `out`: the one stored for its fingerprint, or else that."""

    def __init__(self, out: Path, quiet: bool = False) -> None:
        self._out, self._quiet = out, quiet
        self._found: dict[Plugin, tuple[Version, str] | None] = {}

    def of(self, plugin: Plugin) -> str | None:
        if plugin not in self._found:
            version = plugin.source.version()
            known = _known(self._out, plugin.name) if version else {}
            self._found[plugin] = version and (version, known.get(version.hash, version.hash))
            if version and version.unseen and not self._quiet:
                warn(
                    f"The fingerprint of {plugin.name} cannot follow {some(sorted(version.unseen), 3)}. If that "
                    "changes, finished cells are still reused. Read it into a constant when the plugin is imported, "
                    'or pin a method\'s version and change it yourself: register_method(..., version="2").'
                )
        found = self._found[plugin]
        return found[1] if found else None

    def keep(self) -> None:
        """Copy the files of each version that the folder has not seen."""
        for plugin, found in self._found.items():
            if found is None or found[0].hash in _known(self._out, plugin.name):
                continue
            version, carried = found
            folder = self._out / FOLDER / f"{_slug(plugin.name)}-{carried}"
            files = _files(version)
            for place, file in files.items():
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(folder / place) as copy:
                    copy.write(file.read_bytes())
            home = next((str(place) for place in files if files[place] == file_of(plugin.source.module)), None)
            folder.mkdir(parents=True, exist_ok=True)
            about = {"name": plugin.name, "fingerprint": version.hash, "hash": carried, "home": home}
            write_json(folder / _INDEX, {"format": FORMAT, "version": VERSION, **about})


def kept_file(out: Path, name: str, carried: str | None) -> Path | None:
    """The copy of the file that registered this version of a plugin."""
    folder = out / FOLDER / f"{_slug(name)}-{carried}"
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return folder / json.loads((folder / _INDEX).read_bytes())["home"]
    return None


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", name).strip(".-")[:60]


def _known(out: Path, name: str) -> dict[str, str]:
    """For each fingerprint of this plugin that has run here, the hash that its cells carry."""
    known = {}
    for path in out.glob(f"{FOLDER}/{_slug(name)}-*/{_INDEX}"):
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # `keep` writes it again
            about = json.loads(path.read_bytes())
            if about["name"] == name:
                known[about["fingerprint"]] = about["hash"]
    return known


def _files(version: Version) -> dict[Path, Path]:
    """Each file by its place in the copy, which keeps packages as they were so that it can be imported."""
    modules = local_imports(version.modules)
    packages = {name.rsplit(".", depth)[0] for name in modules for depth in range(name.count(".") + 1)}
    files = {}
    for name in sorted(packages & sys.modules.keys()):
        if (file := file_of(name)) and not name.startswith("plbench.") and name != "plbench":
            parents = name.split(".") if file.stem == "__init__" else name.split(".")[:-1]
            files[Path(*parents, file.name)] = file
    return files
