"""Whose values `--set` and `--sweep` give."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..base.errors import InputError, unknown_name
from ..base.names import normalise
from ..data.dataset import DATASETS
from ..data.settings import SETTINGS
from ..method.interface import Method
from ..method.registry import METHODS
from ..plugins.plugin import Plugin
from ..recipes import RECIPE_OPTIONS


class Assignments:
    """Values named `FIELD` for the recipe, or `OWNER.OPTION` for a method, a dataset or a setting of the grid."""

    def __init__(
        self, values: Mapping[str, Any], plugins: Iterable[Plugin], flag: str = "--set", others: Iterable[str] = ()
    ) -> None:
        plugins = list(plugins)
        whole = {*(plugin.name for plugin in plugins), *others}
        in_parts: dict[str, set[str]] = {}
        for part, options in (item for plugin in plugins for item in getattr(plugin, "parts", {}).items()):
            in_parts.setdefault(part, set()).update(options)
        owners = {*(part for name in whole for part in name.split("+")), *whole}
        self.recipe: dict[str, Any] = {}
        self._by_owner: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            owner, _, option = key.rpartition(".")
            owner, option = normalise(owner), option.replace("-", "_")
            if not owner:
                if option not in RECIPE_OPTIONS:
                    hint = f"A method's own values are named after it: {flag} apl.tau_top=0.8."
                    raise unknown_name("recipe value", option, RECIPE_OPTIONS, hint)
                self.recipe[option] = value
                continue
            if (
                flag == "--sweep"
                and owner not in METHODS.all()
                and (owner in SETTINGS.all() or owner in DATASETS.all())
            ):
                raise InputError(
                    f"{key} cannot be swept: it changes the labels, so validation could not choose among its values. "
                    f"Run the grid once for each, with --set {key}=VALUE."
                )
            members = [name for name in METHODS.groups.get(owner, [owner]) if name in owners]
            if not members and any(owner in registry.all() for registry in (METHODS, DATASETS, SETTINGS)):
                raise InputError(
                    f"{flag} {key} would have no effect: {owner} is not in this grid. Add it, or drop this."
                )
            if not members:
                raise unknown_name(f"owner in {flag} {key}:", owner, owners)
            for name in members:
                if name not in whole and option not in in_parts.get(name, [option]):
                    raise unknown_name(f"option of {name} in a combination", option, in_parts[name])
                self._by_owner.setdefault(name, {})[option] = value

    def recipe_of(self, plugin: Plugin) -> dict[str, Any]:
        """The recipe values that a method has to itself. An option of its own by the same name comes first."""
        given = self._by_owner.get(plugin.name, {}) if isinstance(plugin, Method) else {}
        values = {name: value for name, value in given.items() if name in RECIPE_OPTIONS and name not in plugin.options}
        if shared := values.keys() & {"backbone", "validation", "validation_split", "labelled_only"}:
            raise InputError(
                f"{plugin.name} cannot have a {min(shared)} of its own: methods are ranked only on the same images and "
                f"backbone. Run it apart, with --set {min(shared)}=VALUE."
            )
        return values

    def of(self, plugin: Plugin) -> dict[str, Any]:
        """Its options. A combination also takes the values of its parts."""
        of_parts = {
            names[option]: value
            for part, names in getattr(plugin, "parts", {}).items()
            for option, value in self._by_owner.get(part, {}).items()
            if option in names
        }
        given = self._by_owner.get(plugin.name, {})
        return of_parts | {name: value for name, value in given.items() if name not in self.recipe_of(plugin)}
