"""The registry of methods."""

import itertools

from ..base.errors import InputError
from ..plugins.registry import PluginRegistry
from .composition import compose
from .interface import Method


class MethodRegistry(PluginRegistry[Method]):
    """It also knows combinations, such as `sr+apl`."""

    def get(self, name: str) -> Method:
        if "+" not in name:
            return super().get(name)
        parts = list(map(super().get, name.split("+")))
        try:
            return compose(*parts)
        except InputError as error:
            offers = ", ".join(method.name for method in self.all().values() if method.composable)
            raise InputError(f"{error} One loss combines with any of: {offers}.") from None

    def members(self, name: str) -> list[str]:
        return ["+".join(parts) for parts in itertools.product(*map(super().members, name.split("+")))]


METHODS = MethodRegistry("method", "plbench.methods")
