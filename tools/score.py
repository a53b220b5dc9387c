"""Score anyone's predictions against labels, matched by image and class name."""

import argparse
import json

from .arguments import add_reading, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "--scores FILE", "a table with an image column and a column of scores for each class", required=True)
    flag(parser, "--labels FILE", "a table of labels, in which a blank is unknown", required=True)
    add_reading(parser, "an option for reading the labels, such as labels.tags=COLUMN")
    usual = "default: as the column `tags` says, or else 0.5, or 50 for per cent, or 0 for logits"
    flag(parser, "--threshold THRESHOLD", f"the score at which a class is predicted ({usual})", type=float)
    flag(parser, "--json", "print JSON, with each class's AP")


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_assignments
    from plbench.base.console import show
    from plbench.base.files import user_path
    from plbench.data.loading import open_table
    from plbench.review.predictions import render_scores, score

    table = open_table(options.labels, None, options.label_values, read_assignments(options.set, "--set"))
    report = score(user_path(options.scores), table, options.threshold)
    show(json.dumps(report) if options.json else render_scores(report))
    return 0
