"""Tag images with an exported model."""

import argparse

from .arguments import add_plugins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", metavar="FILE", help="write to this .csv or .jsonl file (default: standard output)")
    parser.add_argument(
        "--format", metavar="csv|jsonl", help="the output format (default: from the extension of --out, or else csv)"
    )
    parser.add_argument(
        "--threshold", metavar="SCORE", help="use this probability for all classes instead of the model's thresholds"
    )
    parser.add_argument(
        "--batch-size", default=32, metavar="N", help="how many images are scored at once (default: 32)"
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="the folder that `plbench export` wrote")
    parser.add_argument(
        "images",
        nargs="+",
        metavar="IMAGES",
        help="image files and folders; .npy or .npz files for a model trained on feature vectors",
    )
    parser.add_argument(
        "--devices", help="the device to run on: a GPU's number or cpu (default: the first GPU, if any)"
    )
    parser.add_argument(
        "--precision",
        default="auto",
        help="float32, bfloat16 or float16 (default: that of the model's evaluation, if the device supports it)",
    )
    add_plugins(parser, "the file or module of your own method, if that has a head or a pooling rule")


def run(options: argparse.Namespace) -> int:
    from plbench.deploy.model import load_model

    model = load_model(options.model, device=options.devices, precision=options.precision, plugins=options.plugins)
    model.predict_to(
        options.out, options.images, format=options.format, threshold=options.threshold, batch_size=options.batch_size
    )
    return 0
