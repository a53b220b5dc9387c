"""Tag images with an exported model."""

import argparse

from .arguments import add_device, add_plugins, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    flag(parser, "--out FILE", "write to this .csv or .jsonl file (default: standard output)")
    flag(parser, "--format csv|jsonl", "the output format (default: from the extension of --out, or else csv)")
    flag(parser, "--threshold SCORE", "use this probability for all classes instead of the model's thresholds")
    flag(parser, "--batch-size N", "how many images are scored at once", default=32)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "model DIR", "the folder that `plbench export` wrote")
    flag(parser, "images IMAGES", "image files and folders; .npy or .npz files for a model of features", nargs="+")
    add_device(parser, "run")
    precision = "float32, bfloat16 or float16 (default: that of the model's evaluation, if the device supports it)"
    flag(parser, "--precision PRECISION", precision, default="auto")
    add_plugins(parser, "the file or module of your own method, if that has a head or a pooling rule")


def run(options: argparse.Namespace) -> int:
    from plbench.deploy.model import load_model

    model = load_model(options.model, device=options.devices, precision=options.precision, plugins=options.plugins)
    model.predict_to(
        options.out, options.images, format=options.format, threshold=options.threshold, batch_size=options.batch_size
    )
    return 0
