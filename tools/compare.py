"""Say which methods are better, worse or equivalent, with intervals, p-values and a sentence for a paper."""

import argparse

from .arguments import add_folders, add_plugins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    parser.add_argument("--baseline", metavar="METHOD", help="compare with this method (default: with the best)")
    parser.add_argument(
        "--metric", default="mAP", help="the metric to compare (default: mAP); F1 scores use the threshold 0.5"
    )
    parser.add_argument(
        "--weights", default="raw", metavar="raw|ema", help="compare the raw weights (default) or their EMA"
    )
    add_comparison_arguments(parser)


def add_comparison_arguments(group: argparse._ActionsContainer) -> None:
    """Those that `plbench leaderboard` has too."""
    group.add_argument("--methods", help="use only these methods, and correct the intervals for them alone")
    group.add_argument("--seeds", help="use only these seeds, such as 0-2 (default: those that the methods share)")
    group.add_argument(
        "--interval",
        metavar="seeds|images|both",
        help="whether intervals cover other seeds (default), other test images or both",
    )
    group.add_argument(
        "--select",
        metavar="RULE",
        help="the rule that picks each cell's reported epoch: last (default), partial-validation, clean-validation or "
        "oracle",
    )
    add_plugins(group, "a Python file or module that registers your own metrics")


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import show
    from plbench.leaderboards.report import read_report_options
    from plbench.leaderboards.verdicts import render_verdicts
    from plbench.plugins.registry import load_plugins

    load_plugins(options.plugins)
    view = read_report_options(
        options.select or "last", baseline=options.baseline, interval=options.interval, weights=options.weights
    )
    show(render_verdicts(options.folders, view, options.methods, options.seeds, options.metric))
    return 0
