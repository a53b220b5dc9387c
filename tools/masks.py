"""Write the masks, the splits and the image names as files, for another program to train on."""

import argparse
from typing import Any

from .arguments import add_plugins, add_reading, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_draws(parser)
    flag(parser, "--out DIR", "the folder to write, which holds one dataset", default="masks")


def add_draws(parser: argparse.ArgumentParser) -> None:
    """The flags that `plbench import` has too."""
    data = parser.add_argument_group("the data and its masks, as in `plbench run`")
    flag(data, "--datasets DATASET", "a name such as coco2014, or the path of your table", default="shapes")
    flag(data, "--data-root DIR", "the folder that holds the datasets: coco2014/, VOCdevkit/ and the like")
    flag(data, "--settings SETTINGS", "how training labels are hidden", required=True)
    flag(data, "--proportions SHARES", "the shares of labels kept, in settings that take one")
    flag(data, "--seeds SEEDS", "the seeds that draw the masks, such as 0-2", default="0")
    add_reading(data, "an option of the dataset or a setting, such as bdl.per_image=2")
    add_plugins(data)
    flag(data, "--skip-bad-images", "leave out missing and unreadable images instead of stopping")


def read_draws(options: argparse.Namespace) -> tuple[Any, list[Any]]:
    """The data, and each mask that the flags name. They are built as a run builds them, so that their hashes agree."""
    from plbench.base.arguments import as_list, read_assignments, read_names, read_proportions, read_seeds
    from plbench.base.errors import InputError
    from plbench.base.files import user_path
    from plbench.data.loading import find_readers
    from plbench.data.settings import SETTINGS
    from plbench.planning.assignments import Assignments
    from plbench.planning.building import CellBuilder, Condition, Files
    from plbench.plugins.registry import load_plugins
    from plbench.recipes import RECIPES
    from plbench.results.info import Origin
    from plbench.review.importing import Draw

    load_plugins(options.plugins)
    reader, *others = find_readers(read_names(options.datasets, "--datasets"), options.label_values)
    settings, seeds = SETTINGS.expand(as_list(options.settings, "--settings")), read_seeds(options.seeds)
    given = Assignments(read_assignments(options.set, "--set"), [reader, *settings])
    if others:
        raise InputError(f"Bad --datasets '{options.datasets}'. Give one dataset at a time.")
    if given.recipe:
        raise InputError(f"--set {', '.join(given.recipe)} would have no effect, since nothing is trained. Drop it.")
    if any(setting.has_proportion for setting in settings) != bool(options.proportions):
        fix = "takes no proportion. Drop --proportions" if options.proportions else "needs one. Add --proportions 0.1"
        raise InputError(f"Bad --proportions: the setting {options.settings} {fix}.")
    proportions = read_proportions(options.proportions) if options.proportions else []
    files = Files(user_path(options.data_root) if options.data_root else None, None, options.skip_bad_images)
    builder, draws = CellBuilder(options.out, quiet=True), []
    data = builder.data(reader, given.of(reader), files)
    for setting in settings:
        origin = Origin(given={"dataset": sorted(given.of(reader)), "setting": sorted(given.of(setting))})
        for proportion in proportions if setting.has_proportion else [None]:
            condition = Condition(data, setting, given.of(setting), proportion, files, origin)
            # Any recipe that holds no image out gives the same mask.
            draws += [Draw(seed, builder.mask(condition, seed, RECIPES["probe"]), origin) for seed in seeds]
    return data, draws


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import say, show
    from plbench.base.files import check_writable, user_path
    from plbench.review.importing import check_folder, write_inputs

    out = user_path(options.out)
    check_writable(out, "Name another place in --out.")
    data, draws = read_draws(options)
    check_folder(out, data)
    show("\n".join(map(str, write_inputs(out, data, draws))))
    say(f"Each name ends in its mask's hash. {out / 'train.csv'} and {out / 'test.csv'} list the images.")
    return 0
