"""Score anyone's predictions against labels, matched by image and class name."""

import argparse

from plbench.base.files import user_path

from .arguments import add_reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scores",
        required=True,
        metavar="FILE",
        help="a table of predictions, with an image column and a column for each class",
    )
    parser.add_argument(
        "--labels", required=True, metavar="FILE", help="a table of labels, in which a blank is unknown"
    )
    add_reading(parser, "an option for reading the labels, such as labels.tags=COLUMN")
    parser.add_argument(
        "--threshold",
        type=float,
        help="the score at which a class is predicted (default: 0.5, or 50 for per cent, or 0 for logits)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with each class's AP")


def run(options: argparse.Namespace) -> int:
    import json
    import math

    from tabulate import tabulate

    from plbench.base.arguments import read_assignments
    from plbench.base.console import show
    from plbench.base.errors import InputError, some
    from plbench.base.labels import dense_rows
    from plbench.data.loading import open_table
    from plbench.results.metrics import average_precision, evaluate, scorable
    from plbench.review.predictions import read_predictions, usual_threshold

    if options.threshold is not None and not math.isfinite(options.threshold):
        raise InputError(f"Bad --threshold '{options.threshold}'. Give a number on the scale of the scores.")
    table = open_table(options.labels, None, options.label_values, read_assignments(options.set, "--set"))
    scores, labels = read_predictions(user_path(options.scores), table), dense_rows(table.labels, slice(None))
    if not scorable(labels).any():
        raise InputError(
            f"{options.labels} needs a class with known positives and known negatives: without negatives any "
            "scores would get 100. Mark absent classes with 0 or no."
        )
    threshold = usual_threshold(scores) if options.threshold is None else options.threshold
    metrics = evaluate(scores, labels, threshold)
    by_class = zip(table.classes, average_precision(scores, labels), strict=True)
    precisions = {name: 100 * value for name, value in by_class if not math.isnan(value)}
    unscored = [name for name in table.classes if name not in precisions]
    images, unknown = len(labels), int((labels == 0).sum())
    if options.json:
        counts = {"threshold": threshold, "images": images, "unknown": unknown}
        show(json.dumps({**metrics, **counts, "AP": precisions, "unscored": unscored}))
    else:
        show(tabulate([metrics], "keys", "pipe", floatfmt=".2f"))
        show(
            f"\n{images:,} images; {len(precisions):,} of {len(table.classes):,} classes have a positive and a "
            f"negative and are scored; {unknown:,} unknown labels are left out. F1 at scores of {threshold:g} and "
            "above; CF1 is the harmonic mean of CP and CR."
        )
        if unscored:
            show(f"Unscored, and left out of every mean: {some(unscored, 50)}.")
    return 0
