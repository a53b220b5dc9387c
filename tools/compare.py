"""Say which methods are better, worse or equivalent, with intervals, p-values and a sentence for a paper."""

import argparse

from .arguments import add_folders, add_plugins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    parser.add_argument("--baseline", metavar="METHOD", help="compare with this method (default: with the best)")
    parser.add_argument(
        "--methods",
        help="compare only these methods, and correct the intervals for them alone (default: all in the folder)",
    )
    parser.add_argument(
        "--metric", default="mAP", help="the metric to compare (default: mAP); F1 scores use the threshold 0.5"
    )
    add_plugins(parser, "a Python file or module that registers your own metrics")
    parser.add_argument(
        "--interval",
        default="seeds",
        metavar="seeds|images|both",
        help="whether intervals cover other seeds (default), other test images or both",
    )
    parser.add_argument(
        "--select",
        default="last",
        metavar="RULE",
        help="the rule that picks each cell's reported epoch: last (default), partial-validation, clean-validation or "
        "oracle",
    )
    parser.add_argument(
        "--weights", default="raw", metavar="raw|ema", help="compare the raw weights (default) or their EMA"
    )


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import show
    from plbench.leaderboards.compare import comparisons
    from plbench.leaderboards.report import read_report_options
    from plbench.leaderboards.tables.statements import render_comparison
    from plbench.plugins.registry import load_plugins

    load_plugins(options.plugins)
    view = read_report_options(options.select, baseline=options.baseline, interval=options.interval)
    found = comparisons(options.folders, options.methods, options.metric, options.weights, view)
    show("\n\n".join(render_comparison(own, options.metric, options.weights, view) for own in found))
    return 0
