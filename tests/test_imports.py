"""What each folder may import: the contracts in pyproject.toml, and their map in docs/architecture.md."""

import os
import re
import shutil
import sys
import tomllib

import pytest

from .helpers import PROJECT, run_process


@pytest.fixture
def package(tmp_path):
    """A copy in the shape of the installed package, since import-linter cannot follow setuptools' package-dir."""
    left_out = shutil.ignore_patterns("__pycache__", "*.xz", "*.png", "*.html")
    shutil.copytree(PROJECT / "benchmark", tmp_path / "plbench", ignore=left_out)
    for folder in ("methods", "datasets", "leaderboards", "tools"):
        shutil.copytree(PROJECT / folder, tmp_path / "plbench" / folder, ignore=left_out)
    return tmp_path / "plbench"


def lint(package):
    program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    environment = {**os.environ, "PYTHONPATH": str(package.parent), "COLUMNS": "200"}
    return run_process(sys.executable, "-c", program, "--no-cache", PROJECT / "pyproject.toml", env=environment)


def test_the_contracts_are_kept(package):
    result = lint(package)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_breach_of_each_contract_is_found(package):
    breaches = {
        "base/upward.py": "from ..tools import cli",
        "table/first.py": "from . import second",
        "table/second.py": "from . import first",
        "methods/private.py": "from plbench.base.labels import Labels",
        "leaderboards/reads_data.py": "from plbench.data import blocks",
        "results/heavy.py": "def draw():\n    import torch.nn",
    }
    for name, source in breaches.items():
        (package / name).write_text(source)
    assert "0 kept, 5 broken" in lint(package).stdout


def test_the_map_in_the_docs_lists_the_layers_in_order():
    page = (PROJECT / "docs/architecture.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page.partition("## Layers")[2].partition("\n## ")[0], re.M)
    contract = tomllib.loads((PROJECT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    assert listed == contract["layers"][:1:-1]
