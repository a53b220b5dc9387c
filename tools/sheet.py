"""Draw training images with their true labels, their known ones, and those that each method recovers."""

import argparse

from .arguments import add_device, add_moved, flag, moved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "folder RUNS", "a results folder, as named by a run's --out")
    flag(parser, "--out FILE", "the .png or .pdf file to write", required=True)
    flag(parser, "--methods METHODS", "the methods to show, a column for each (default: the first 4 by name)")
    flag(parser, "--images N", "how many images to show, chosen at random", default=6)
    flag(parser, "--threshold SCORE", "the probability at which an unknown label counts as recovered", default=0.5)
    add_device(parser, "retrain")
    which = parser.add_argument_group("which cells, if the folder holds several kinds (one value each)")
    flag(which, "--settings SETTING", "use the cells of this setting")
    flag(which, "--proportions SHARE", "use the cells of this proportion")
    flag(which, "--recipe RECIPE", "use the cells of this recipe")
    flag(which, "--seeds SEED", "use the cells of this seed (default: the lowest that all the methods ran)")
    add_moved(parser)


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_count, read_number
    from plbench.base.files import user_path
    from plbench.base.options import OpenShare
    from plbench.base.pictures import check_picture
    from plbench.deploy.model import one_device
    from plbench.planning.building import CellBuilder
    from plbench.planning.rebuilding import cell_of
    from plbench.review.label_sheet import MOST_IMAGES, choose_models, draw_sheet

    out, device = user_path(options.out), one_device(options.devices)
    images = read_count(options.images, "--images", most=MOST_IMAGES)
    threshold = read_number(options.threshold, "--threshold", OpenShare)
    check_picture(out, "sheet")
    choices, builder = choose_models(user_path(options.folder), vars(options)), CellBuilder(options.folder, quiet=True)
    cells = [cell_of(choice.record, builder=builder, **moved(options)) for choice in choices]
    draw_sheet(out, cells, choices, images, threshold, device)
    return 0
