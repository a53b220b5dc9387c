"""Draw where in an image an exported model finds each class, alone or beside another model."""

import argparse
from pathlib import Path

from .arguments import flag
from .predict import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    flag(parser, "--out FILE", "the .png or .pdf file to write", required=True)
    flag(parser, "--compare DIR", "a second exported model, drawn below the first")
    shown = parser.add_mutually_exclusive_group()
    flag(shown, "--classes CLASSES", "the classes to draw, as cat,dog or a JSON list")
    flag(shown, "--top N", "or else so many of each image's highest-scoring classes", type=int, default=3)


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_choices
    from plbench.base.files import user_path
    from plbench.base.pictures import check_picture
    from plbench.deploy.heatmaps import draw_heat_maps
    from plbench.deploy.inputs import find_images
    from plbench.deploy.model import load_model

    out, folders = user_path(options.out), [options.model, *filter(None, [options.compare])]
    check_picture(out, "heatmap")
    images = [str(name) for name in find_images(options.images)]
    names = [Path(folder).absolute().name for folder in folders]
    models = {
        title: load_model(folder, device=options.devices, precision=options.precision, plugins=options.plugins)
        for title, folder in zip(names if len(set(names)) == len(names) else folders, folders, strict=True)
    }
    classes = [] if options.classes is None else [str(name) for name in read_choices(options.classes, "--classes")]
    if any(options.classes in model.classes for model in models.values()):  # a name may hold a comma
        classes = [options.classes]
    draw_heat_maps(models, images, classes, options.top, out)
    return 0
