"""List the methods, datasets, settings, recipes, augmentations, metrics and suites."""

import argparse
from typing import Any

from .arguments import add_plugins, flag

KINDS = ("methods", "datasets", "settings", "recipes", "augmentations", "metrics", "suites")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", type=str.lower, choices=KINDS, help="what to list (default: all, in brief)")
    flag(parser, "names NAMES", "after methods: describe only these, such as apl,sr+apl", nargs="?")
    add_plugins(parser)


def run(options: argparse.Namespace) -> int:
    from tabulate import tabulate

    from plbench.base.arguments import as_list
    from plbench.base.console import show
    from plbench.base.errors import InputError
    from plbench.method.registry import METHODS
    from plbench.method.sheets import as_text
    from plbench.plugins.registry import load_plugins

    if options.names is not None and options.kind != "methods":
        raise InputError(f"Only methods can be listed by name. Drop '{options.names}'.")
    load_plugins(options.plugins)
    if options.kind == "methods":
        show(as_text(METHODS.expand(METHODS.all() if options.names is None else as_list(options.names, "NAMES"))))
        return 0
    for kind in [options.kind] if options.kind else KINDS:
        last = "its grid" if kind == "suites" else "options and their defaults"
        table = tabulate(_rows(kind), [kind, "what it is", last], maxcolwidths=[None, 48, 52])
        show(f"{table}\n")
    return 0


def _rows(kind: str) -> list[tuple[str, str, str]]:
    from plbench.base.options import REQUIRED
    from plbench.data.dataset import DATASETS
    from plbench.data.settings import SETTINGS
    from plbench.method.augmentation import AUGMENTATIONS
    from plbench.method.registry import METHODS
    from plbench.planning.user_recipes import USER_RECIPES, find_recipe
    from plbench.recipes import RECIPES, SUMMARIES
    from plbench.results.metrics import CALIBRATION, METRICS
    from plbench.results.user_metrics import TOP_3, USER_METRICS
    from plbench.suites.suite_files import built_in_suites, open_suite

    if kind == "suites":
        rows = []
        for name in built_in_suites():
            if suite := open_suite(name).table:
                methods = list(dict.fromkeys(method for row in suite.rows for method in row.method))
                axes = filter(None, (suite.datasets, suite.settings, methods))
                rows.append((name, suite.title, "; ".join(map(", ".join, axes))))
        return rows
    if kind == "recipes":
        summaries = {name: SUMMARIES[name] for name in RECIPES}
        summaries |= {name: f"`{recipe.base}` with other values." for name, recipe in USER_RECIPES.all().items()}
        entries = [(name, summary, find_recipe(name).values()) for name, summary in summaries.items()]
    elif kind == "metrics":
        entries = [(name, "In every record.", {}) for name in (*METRICS, *CALIBRATION)]
        entries += [(name, "Of each image's three likeliest classes, from the stored scores.", {}) for name in TOP_3]
        entries += [(name, plugin.summary, {}) for name, plugin in USER_METRICS.all().items()]
    else:
        registries: dict[str, Any] = {"methods": METHODS, "datasets": DATASETS, "settings": SETTINGS}
        entries = [
            (name, plugin.summary, {key: option.default for key, option in plugin.options.items()})
            for name, plugin in registries.get(kind, AUGMENTATIONS).all().items()
        ]
    return [
        (name, summary, ", ".join(key if value is REQUIRED else f"{key}={value}" for key, value in values.items()))
        for name, summary, values in entries
    ]
