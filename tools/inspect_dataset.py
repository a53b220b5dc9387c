"""Report on a dataset's labels and images, and on the labels that each setting leaves known."""

import argparse
import json

from plbench.base.files import check_output, check_replaceable, check_writable, is_plot, user_path

from .arguments import add_plugins, add_reading, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "dataset DATASET", "a name such as coco2014, or the path of your table")
    data = parser.add_argument_group("the data and its masks, as in `plbench run`")
    flag(data, "--data-root DIR", "the folder that holds the datasets: coco2014/, VOCdevkit/ and the like")
    flag(data, "--settings SETTINGS", "how training labels are hidden; given hides none", default="given")
    flag(data, "--proportions SHARES", "the shares of labels kept, in settings that take one", default="0.1,0.5,0.9")
    flag(data, "--seeds SEED", "the one seed that draws the masks", default="0")
    add_reading(data, "an option of the dataset or a setting, such as bdl.per_image=2")
    add_plugins(data)
    images = data.add_mutually_exclusive_group()
    flag(images, "--skip-bad-images", "leave out missing and unreadable images instead of stopping")
    flag(images, "--no-images", "read only the labels, and check no image; not with --skip-bad-images")
    report = parser.add_argument_group("the report")
    flag(report, "--json", "print the report as JSON")
    costs = "a table with the columns class, learning and annotation, for the annotators' workload"
    flag(report, "--costs FILE", f"{costs} (default: all costs are 1)")
    flag(report, "--picture FILE", "draw the label matrix in this .png, .pdf or .svg file")
    flag(report, "--export-masks DIR", "write each mask to this folder, for use with the setting `imported`")


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import as_list, read_assignments, read_proportions, read_seeds
    from plbench.base.console import say, show
    from plbench.base.errors import InputError
    from plbench.base.labels import never_empty_note
    from plbench.base.options import resolve
    from plbench.data.loading import find_readers, with_test_note
    from plbench.data.mask_files import write_mask
    from plbench.data.settings import SETTINGS
    from plbench.planning.assignments import Assignments
    from plbench.plugins.registry import load_plugins
    from plbench.review import audit

    paths = options.data_root, options.costs, options.picture, options.export_masks
    root, costs_file, picture, export_folder = (user_path(text) if text else None for text in paths)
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
    costs = audit.read_costs(costs_file, dataset.classes)
    dataset, on_images, refusal = audit.audit_images(reader, dataset, not options.no_images, options.skip_bad_images)
    masks = []
    for setting in settings:
        notes, blocks = setting.notes(dataset, values[setting]), setting.blocks(dataset, values[setting])
        for proportion in proportions if setting.has_proportion else [None]:
            labels = setting.hide(dataset, proportion, seed, values[setting])
            masks.append(audit.AuditedMask(setting.name, proportion, labels, notes, blocks))
    described = audit.describe_masks(dataset, masks, costs)
    report = {
        "dataset": reader.name,
        "classes": dataset.classes,
        "official": dataset.official,
        "notes": with_test_note(dataset).notes,
        "never_empty": never_empty_note(dataset.train.labels) if reader.is_table else None,
        "seed": seed,
        **on_images,
        **described[0],
        "settings": described,
        "test": audit.describe_labels(dataset.test.labels, dataset.classes),
    }
    if picture:
        audit.draw_matrices(picture, dataset, masks)
    if export_folder:
        for mask, about in zip(masks, described, strict=True):
            name = "-".join(f"{reader.name} {mask.title} seed{seed} {about['mask_hash'][:8]}".replace("/", " ").split())
            write_mask(export_folder / f"{name}.npz", dataset, mask.labels)
            say(f"Wrote {export_folder / name}.npz.")
    show(json.dumps(report) if options.json else audit.render_text(report))
    if refusal:
        raise refusal
    return 0
