"""Draw where in an image an exported model finds each class, alone or beside another model."""

import argparse

from plbench.base.files import user_path

from .predict import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="the .png or .pdf file to write")
    parser.add_argument("--compare", metavar="DIR", help="a second exported model, drawn below the first")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument(
        "--classes",
        help="the classes to draw, as cat,dog or a JSON list (default: each image's highest-scoring classes)",
    )
    shown.add_argument(
        "--top",
        type=int,
        default=3,
        metavar="N",
        help="without --classes, how many classes to draw for each image (default: 3)",
    )


def run(options: argparse.Namespace) -> int:
    from pathlib import Path

    from plbench.base.arguments import read_choices
    from plbench.base.console import say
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
    classes = None if options.classes is None else [str(name) for name in read_choices(options.classes, "--classes")]
    if any(options.classes in model.classes for model in models.values()):  # a name may hold a comma
        classes = [options.classes]
    draw_heat_maps(models, images, classes, options.top, out)
    say(f"Wrote {out}.")
    return 0
