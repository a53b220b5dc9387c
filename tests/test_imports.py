"""What each folder may import: the map in docs/architecture.md."""

import ast
import graphlib
import re
import sys
from importlib.util import resolve_name

import pytest

import plbench
from plbench import toolkit

from .helpers import PROJECT, run_process

FOLDERS = {"methods", "datasets", "leaderboards", "tools"}
# The parts of benchmark/. Each may import only those before it.
LAYERS = [
    *(
        "aliases",
        "base",
        "plugins",
        "results",
        "tracking",
        "suites",
        "table",
        "data",
        "recipes",
        "models",
        "method",
        "training",
    ),
    *("planning", "launch", "grid", "conformance", "doctor", "deploy", "review", "toolkit"),
]
WITHOUT_TORCH = LAYERS[: LAYERS.index("recipes")]
# For each other folder: the parts of plbench that it may import beside itself, and the libraries that it may not.
RULES = {
    "methods": (set(), {"mmengine", "wandb"}),
    "datasets": (set(), {"mmengine", "wandb", "torch", "torchvision"}),
    "leaderboards": ({"base", "results", "tracking", "suites"}, {"mmengine", "timm", "torch", "torchvision"}),
}
PUBLIC = {*(f"plbench.{name}" for name in plbench.__all__), *(f"plbench.toolkit.{name}" for name in toolkit.__all__)}
PLUGINS = ("methods", "datasets")
"""Their files use only public names, and no relative import, so that a copy of one works anywhere."""


def imports(source, package):
    """The absolute name of all that it imports, also inside functions, and whether it was written as relative."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", node.level > 0) for alias in node.names)


def breaches(source, folder, subfolders=()):
    home = ["plbench"] if folder == "benchmark" else ["plbench", folder]
    allowed, barred_libraries = RULES.get(folder, (None, ()))
    for name, is_relative in imports(source, ".".join([*home, *subfolders])):
        library, part, *_ = *name.split("."), None
        if library != "plbench":
            if library in barred_libraries:
                yield f"{name} is barred"
        elif part is not None:
            is_inside = folder == (part if part in FOLDERS else "benchmark")
            if is_relative != (is_inside and folder not in PLUGINS):
                yield f"{name} should be {'absolute' if is_relative else 'relative'}"
            if not (
                is_inside or folder == "tools" or part in (allowed or ()) or (folder in PLUGINS and name in PUBLIC)
            ):
                yield f"{name} is barred"


@pytest.mark.parametrize("folder", ["benchmark", *sorted(FOLDERS)])
def test_a_folder_imports_only_what_it_may(folder):
    # The first runs outside any package, and the second gathers the public names from all folders.
    paths = set((PROJECT / folder).rglob("*.py")) - {PROJECT / "tools/as_script.py", PROJECT / "benchmark/__init__.py"}
    found = [
        f"{path.relative_to(PROJECT)}: {breach}"
        for path in sorted(paths)
        for breach in breaches(path.read_bytes(), folder, path.relative_to(PROJECT / folder).parts[:-1])
    ]
    assert paths and not found


@pytest.mark.parametrize(
    ("folder", "source", "expected"),
    [
        ("benchmark", "from .tools import cli", "plbench.tools.cli is barred"),
        ("benchmark", "from plbench.base.errors import some", "plbench.base.errors.some should be relative"),
        ("methods", "from plbench import training", "plbench.training is barred"),
        ("methods", "from ..method import Scan", "plbench.method.Scan should be absolute"),
        ("methods", "from .terms import bce", "plbench.methods.terms.bce should be absolute"),
        ("methods", "from plbench.base.labels import Labels", "plbench.base.labels.Labels is barred"),
        ("datasets", "import plbench.methods.apl", "plbench.methods.apl is barred"),
        ("leaderboards", "def draw():\n    import torch.nn", "torch.nn is barred"),
    ],
)
def test_a_breach_is_found_however_it_is_written(folder, source, expected):
    assert expected in breaches(source, folder)


def modules():
    """Each module's name, with the modules of plbench that it imports."""
    paths = {}
    for folder in ("benchmark", *FOLDERS):
        for path in (PROJECT / folder).rglob("*.py"):
            parts = path.relative_to(PROJECT).with_suffix("").parts
            paths[".".join(["plbench", *parts]).replace("plbench.benchmark", "plbench")] = path
    del paths["plbench.__init__"]  # it imports the public names only when they are used
    names = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        imported = [found for found, _ in imports(path.read_bytes(), name.rpartition(".")[0])]
        graph[name.removesuffix(".__init__")] = {
            found if found in names else found.rpartition(".")[0] for found in imported
        } & names
    return graph


def layer(module):
    return module.split(".")[1]


def test_a_layer_imports_only_those_before_it():
    graph = {name: imported for name, imported in modules().items() if layer(name) not in FOLDERS}
    assert set(map(layer, graph)) == set(LAYERS)
    upward = [
        f"{name} imports {other}"
        for name, imported in graph.items()
        for other in imported
        if LAYERS.index(layer(other)) > LAYERS.index(layer(name))
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    graph = modules()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_the_map_in_the_docs_lists_the_layers_in_order():
    page = (PROJECT / "docs/architecture.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page.partition("## Layers")[2].partition("\n## ")[0], re.M) == LAYERS


def test_the_early_layers_and_the_leaderboards_never_reach_torch():
    names = ", ".join(name for name in modules() if layer(name) in (*WITHOUT_TORCH, "leaderboards"))
    result = run_process(sys.executable, "-c", f"import sys, {names}; print('torch' in sys.modules)")
    assert result.stdout.strip() == "False", result.stderr
