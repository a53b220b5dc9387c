"""Say which methods are better, worse or equivalent, with intervals, p-values and a sentence for a paper."""

import argparse

from .arguments import Group, add_folders, add_plugins, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    flag(parser, "--baseline METHOD", "compare with this method (default: with the best)")
    flag(parser, "--metric METRIC", "the metric to compare; F1 scores use the threshold 0.5", default="mAP")
    flag(parser, "--weights raw|ema", "compare the raw weights or their EMA", default="raw")
    add_comparison_arguments(parser)


def add_comparison_arguments(group: Group) -> None:
    """Those that `plbench leaderboard` has too."""
    flag(group, "--methods METHODS", "use only these methods, and correct the intervals for them alone")
    flag(group, "--seeds SEEDS", "use only these seeds, such as 0-2 (default: those that the methods share)")
    flag(group, "--interval seeds|images|both", "whether intervals cover other seeds (default), test images or both")
    flag(group, "--known-only", "judge partly labelled test rows by their known labels alone, as Open Images does")
    rules = "last (default), partial-validation, clean-validation or oracle"
    flag(group, "--select RULE", f"the rule that picks each cell's reported epoch: {rules}")
    add_plugins(group, "a Python file or module that registers your own metrics")


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import show
    from plbench.leaderboards.report import read_report_options
    from plbench.leaderboards.verdicts import render_verdicts
    from plbench.plugins.registry import load_plugins

    load_plugins(options.plugins)
    view = read_report_options(
        options.select or "last",
        baseline=options.baseline,
        interval=options.interval,
        weights=options.weights,
        known_only=options.known_only,
    )
    show(render_verdicts(options.folders, view, options.methods, options.seeds, options.metric))
    return 0
