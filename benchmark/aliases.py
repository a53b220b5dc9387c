"""Module names of earlier releases, which copies of built-in plugins import, or which the docs gave to `python -m`.

An entry is never removed. When its module moves, its new name is changed here.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

MOVED = {
    "plbench.about": "plbench.method.about",
    "plbench.blocks": "plbench.data.blocks",
    "plbench.console": "plbench.base.console",
    "plbench.dataset": "plbench.data.dataset",
    "plbench.errors": "plbench.base.errors",
    "plbench.fetching": "plbench.data.fetching",
    "plbench.files": "plbench.base.files",
    "plbench.hashing": "plbench.base.hashing",
    "plbench.labels": "plbench.base.labels",
    "plbench.options": "plbench.base.options",
    "plbench.paths": "plbench.data.paths",
    "plbench.registry": "plbench.method.registry",
}


class _Aliases:
    """A finder and loader for Python's import system. An old name gives the very same module as the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own empty module will do, since it is replaced."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        program = f"import runpy; runpy.run_module({MOVED[name]!r}, run_name='__main__', alter_sys=True)"
        return compile(program, name, "exec")


def install() -> None:
    sys.meta_path.append(_Aliases())
