#!/usr/bin/env python3
"""Report on a dataset's labels and images, and on the labels that each setting leaves known."""

import argparse
from typing import TYPE_CHECKING, Any

from plbench.base.files import check_output, check_replaceable, check_writable, is_plot, user_path

if TYPE_CHECKING:
    from plbench.data.dataset import Dataset, DatasetReader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from .arguments import add_plugins
    from .table_arguments import add_reading

    parser.add_argument("dataset", metavar="DATASET", help="a name such as coco2014, or the path of your table")
    data = parser.add_argument_group("the data and its masks, as in `plbench run`")
    data.add_argument(
        "--data-root", metavar="DIR", help="the folder that holds the datasets: coco2014/, VOCdevkit/ and the like"
    )
    data.add_argument(
        "--settings", default="given", help="how training labels are hidden (default: given, which hides none)"
    )
    data.add_argument(
        "--proportions",
        default="0.1,0.5,0.9",
        help="the shares of labels kept, in settings that take one (default: 0.1,0.5,0.9)",
    )
    data.add_argument("--seeds", default="0", metavar="SEED", help="the one seed that draws the masks (default: 0)")
    add_reading(data, "an option of the dataset or a setting, such as bdl.per_image=2")
    add_plugins(data)
    images = data.add_mutually_exclusive_group()
    images.add_argument(
        "--skip-bad-images", action="store_true", help="leave out missing and unreadable images instead of stopping"
    )
    images.add_argument(
        "--no-images", action="store_true", help="read only the labels, and check no image; not with --skip-bad-images"
    )

    report = parser.add_argument_group("the report")
    report.add_argument("--json", action="store_true", help="print the report as JSON")
    report.add_argument(
        "--costs",
        metavar="FILE",
        help="a table with the columns class, learning and annotation, for the annotators' workload (default: all "
        "costs are 1)",
    )
    report.add_argument("--picture", metavar="FILE", help="draw the label matrix in this .png, .pdf or .svg file")
    report.add_argument(
        "--export-masks", metavar="DIR", help="write each mask to this folder, for use with the setting `imported`"
    )


def run(options: argparse.Namespace) -> int:
    import json

    from plbench.base.arguments import as_list, read_assignments, read_proportions, read_seeds
    from plbench.base.console import say, show
    from plbench.base.errors import InputError
    from plbench.base.options import resolve
    from plbench.data.loading import find_readers, with_test_note
    from plbench.data.mask_files import write_mask
    from plbench.data.settings import SETTINGS
    from plbench.planning.assignments import Assignments
    from plbench.plugins.registry import load_plugins
    from plbench.review.audit import AuditedMask, describe_labels, describe_masks, read_costs
    from plbench.review.audit_report import draw_matrices, render_text

    root, costs_file, picture, export_folder = (
        user_path(text) if text else None
        for text in (options.data_root, options.costs, options.picture, options.export_masks)
    )
    load_plugins(options.plugins)
    (reader,) = find_readers([options.dataset], options.label_values)
    settings = SETTINGS.expand(as_list(options.settings, "--settings"))
    proportions, (seed, *other_seeds) = read_proportions(options.proportions), read_seeds(options.seeds)
    given = Assignments(read_assignments(options.set, "--set"), [reader, *settings])
    values = {plugin: resolve(plugin.name, plugin.options, given.of(plugin)) for plugin in (reader, *settings)}
    if other_seeds:
        raise InputError(f"Bad --seeds '{options.seeds}'. An audit is of one seed: give one at a time.")
    if given.recipe:
        raise InputError(f"--set {', '.join(given.recipe)} would have no effect, since nothing is trained. Drop it.")
    if picture:
        check_output(picture, (".png", ".pdf", ".svg"), "--picture")
        check_replaceable(picture, "a plot", is_plot, "--picture")
    if export_folder:
        check_writable(export_folder, "Name another place in --export-masks.")

    dataset = reader.read(root, values[reader])
    costs = read_costs(costs_file, dataset.classes)
    dataset, on_images, refusal = _audit_images(reader, dataset, options)
    masks = [
        AuditedMask(
            setting.name,
            proportion,
            setting.hide(dataset, proportion, seed, values[setting]),
            setting.notes(dataset, values[setting]),
            setting.blocks(dataset, values[setting]),
        )
        for setting in settings
        for proportion in (proportions if setting.has_proportion else [None])
    ]
    described = describe_masks(dataset, masks, costs)
    report = {
        "dataset": reader.name,
        "classes": dataset.classes,
        "official": dataset.official,
        "notes": with_test_note(dataset).notes,
        "seed": seed,
        **on_images,
        **described[0],
        "settings": described,
        "test": describe_labels(dataset.test.labels, dataset.classes),
    }
    if picture:
        draw_matrices(picture, dataset, masks)
        say(f"Wrote {picture}.")
    if export_folder:
        for mask in masks:
            name = "-".join(f"{reader.name} {mask.title} seed{seed} {mask.hash[:8]}".replace("/", " ").split())
            write_mask(export_folder / f"{name}.npz", dataset, mask.labels)
            say(f"Wrote {export_folder / name}.npz.")
    show(json.dumps(report) if options.json else render_text(report))
    if refusal:
        raise refusal
    return 0


def _audit_images(
    reader: "DatasetReader", dataset: "Dataset", options: argparse.Namespace
) -> tuple["Dataset", dict[str, Any], Exception | None]:
    """The dataset that a run would train on, the report's entries on its images, and the error that would stop it."""
    import numpy as np

    from plbench.base.errors import InputError
    from plbench.data.images import accept_images, copies_across, survey_images

    if options.no_images:
        return dataset, dict.fromkeys(("duplicates", "missing_images", "unreadable_images")), None
    train, test = surveys = survey_images(reader, dataset)
    prefix = "image " if isinstance(dataset.train.images, np.ndarray) else ""
    train_names, test_names = dataset.train._names, dataset.test._names
    entries = {
        "duplicates": [
            {"train": prefix + train_names[first], "test": prefix + test_names[second]}
            for first, second in copies_across(train, test)
        ],
        "missing_images": sum(int(survey.missing.sum()) for survey in surveys),
        "unreadable_images": sum(int((~survey.good & ~survey.missing).sum()) for survey in surveys),
    }
    try:
        return accept_images(reader, dataset, surveys, options.skip_bad_images), entries, None
    except InputError as error:
        return dataset, entries, error


if __name__ == "__main__":
    __import__("as_script").run_command("inspect")
