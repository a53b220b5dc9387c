"""Check that a method is stable, restores its state and learns. Nothing is downloaded."""

import argparse

from .arguments import add_plugins, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "method METHOD", "the method to check, or several separated by commas")
    add_plugins(parser)
    flag(parser, "--set METHOD.NAME=VALUE", "set a hyperparameter; may be repeated", action="append", default=[])


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import as_list, read_assignments
    from plbench.base.console import show
    from plbench.conformance import advice, check_method
    from plbench.method.registry import METHODS
    from plbench.plugins.registry import load_plugins

    load_plugins(options.plugins)
    methods = METHODS.expand(as_list(options.method, "METHOD"))
    failed = False
    for method in methods:
        for check, problem in check_method(method, read_assignments(options.set, "--set")):
            if check.startswith("learns") and not method.trains:
                check = "scores the built-in data, with no training"
            show(f"{'FAIL' if problem else 'ok':4}  {method.name} {check}" + (f": {problem}" if problem else ""))
            failed = failed or bool(problem)
        for note in advice(method, read_assignments(options.set, "--set")):
            show(f"note  {method.name} {note}")
    return int(failed)
