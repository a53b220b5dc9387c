"""Score anyone's predictions against labels, matched by image and class name."""

import argparse

from plbench.base.files import user_path

from .table_arguments import add_reading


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
    from plbench.data.loading import table_to_read
    from plbench.results.metrics import average_precision, evaluate, scorable
    from plbench.review.predictions import read_predictions, usual_threshold

    if options.threshold is not None and not math.isfinite(options.threshold):
        raise InputError(f"Bad --threshold '{options.threshold}'. Give a number on the scale of the scores.")
    labels = table_to_read(user_path(options.labels), options.label_values, read_assignments(options.set, "--set"))
    predictions = read_predictions(user_path(options.scores), *labels)
    if not scorable(predictions.labels).any():
        raise InputError(
            f"{options.labels} needs a class with known positives and known negatives: without negatives any "
            "scores would get 100. Mark absent classes with 0 or no."
        )
    threshold = usual_threshold(predictions.scores) if options.threshold is None else options.threshold
    metrics = evaluate(predictions.scores, predictions.labels, threshold)
    by_class = zip(predictions.classes, average_precision(predictions.scores, predictions.labels), strict=True)
    precisions = {name: 100 * value for name, value in by_class if not math.isnan(value)}
    unscored = [name for name in predictions.classes if name not in precisions]
    images, unknown = len(predictions.labels), int((predictions.labels == 0).sum())
    if options.json:
        counts = {"threshold": threshold, "images": images, "unknown": unknown}
        show(json.dumps({**metrics, **counts, "AP": precisions, "unscored": unscored}))
    else:
        show(tabulate([metrics], "keys", "pipe", floatfmt=".2f"))
        show(
            f"\n{images:,} images; {len(precisions):,} of {len(predictions.classes):,} classes have a positive and a "
            f"negative and are scored; {unknown:,} unknown labels are left out. F1 at scores of {threshold:g} and "
            "above; CF1 is the harmonic mean of CP and CR."
        )
        if unscored:
            show(f"Unscored, and left out of every mean: {some(unscored, 50)}.")
    return 0
