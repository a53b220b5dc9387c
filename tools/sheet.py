"""Draw training images with their true labels, their known ones, and those that each method recovers."""

import argparse
from typing import TYPE_CHECKING

from plbench.base.files import user_path

from .suggest import add_moved_arguments, moved

if TYPE_CHECKING:
    from plbench.results.best_model import Choice
    from plbench.results.schema import Result

_USUAL_METHODS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUNS", help="a results folder, as named by a run's --out")
    parser.add_argument("--out", required=True, metavar="FILE", help="the .png or .pdf file to write")
    parser.add_argument(
        "--methods", help=f"the methods to show, a column for each (default: the first {_USUAL_METHODS} by name)"
    )
    parser.add_argument(
        "--images", default=6, metavar="N", help="how many images to show, chosen at random (default: 6)"
    )
    parser.add_argument(
        "--threshold",
        default=0.5,
        metavar="SCORE",
        help="the probability at which an unknown label counts as recovered (default: 0.5)",
    )
    parser.add_argument(
        "--devices", help="the device to retrain on: a GPU's number or cpu (default: the first GPU, if any)"
    )
    which = parser.add_argument_group("which cells, if the folder holds several kinds (one value each)")
    which.add_argument("--settings", metavar="SETTING", help="use the cells of this setting")
    which.add_argument("--proportions", metavar="SHARE", help="use the cells of this proportion")
    which.add_argument("--recipe", help="use the cells of this recipe")
    which.add_argument(
        "--seeds", metavar="SEED", help="use the cells of this seed (default: the lowest that all the methods ran)"
    )
    add_moved_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from typing import Annotated

    from pydantic import Field

    from plbench.base.arguments import read_number
    from plbench.base.console import say
    from plbench.base.errors import InputError
    from plbench.base.labels import dense_rows
    from plbench.base.pictures import check_picture
    from plbench.deploy.model import one_device
    from plbench.planning.building import CellBuilder
    from plbench.planning.rebuilding import cell_of
    from plbench.results.metrics import logit
    from plbench.results.reading import read_results
    from plbench.review.label_sheet import MOST_IMAGES, columns_of, draw_sheet, sample_rows, training_logits

    out, device = user_path(options.out), one_device(options.devices)
    images = read_number(options.images, "--images", Annotated[int, Field(ge=1, le=MOST_IMAGES)])
    threshold = read_number(options.threshold, "--threshold", Annotated[float, Field(gt=0, lt=1)])
    check_picture(out, "sheet")
    choices, builder = (
        _choices(read_results([user_path(options.folder)]), options),
        CellBuilder(options.folder, quiet=True),
    )
    cells = [cell_of(choice.record, builder=builder, **moved(options)) for choice in choices]
    first, logits = cells[0], {}
    if first.data.dataset.train.num_features:
        raise InputError(f"A sheet shows images, and {first.data.name} holds feature vectors. Use `plbench suggest`.")
    rows, train = sample_rows(first, images), first.data.dataset.train
    for cell, choice in zip(cells, choices, strict=True):
        say(f"Scoring with {choice}.")
        logits[cell.method.name] = training_logits(cell, choice, rows, device)
    truth, visible = dense_rows(train.labels, rows), dense_rows(first.mask.visible, rows)
    caption = (
        f"Training images of {first.title.partition(' on ')[2]}; recipe {first.recipe.name}. Recovered: unknown labels "
        f"that score {threshold:g} or more. ✓ truly present, ✗ truly absent, ? the dataset does not say."
    )
    columns = columns_of(first.data.dataset.classes, truth, visible, logits, logit(threshold))
    draw_sheet(out, [train.images[row] for row in rows.tolist()], columns, caption)
    say(f"Wrote {out}.")
    return 0


def _choices(records: list["Result"], options: argparse.Namespace) -> list["Choice"]:
    """A model for each method, all trained on the same labels of the same images."""
    from plbench.base.arguments import as_list
    from plbench.base.errors import InputError, some, unknown_name
    from plbench.base.names import normalise
    from plbench.results.best_model import choose
    from plbench.results.comparability import training_key

    records = [record for record in records if record.status == "done"]
    if not records:
        raise InputError(f"{options.folder} holds no finished cell. Run the grid to its end first.")
    readings = {
        "settings": lambda record: record.setting.name,
        "proportions": lambda record: str(record.setting.proportion),
        "recipe": lambda record: record.recipe.name,
    }
    for flag, read in readings.items():
        values, wanted = sorted(set(map(read, records))), getattr(options, flag)
        if wanted is None and len(values) > 1:
            raise InputError(f"A sheet shows one kind of cell. Add --{flag} with one of: {some(values, 20)}.")
        if wanted is not None and normalise(wanted) not in values:
            raise unknown_name(f"value of --{flag}", wanted, values)
        records = [record for record in records if wanted is None or read(record) == normalise(wanted)]
    names = sorted({record.method.name for record in records})
    methods = names[:_USUAL_METHODS] if options.methods is None else as_list(options.methods, "--methods")
    seeds = {}
    for method in map(normalise, methods):
        if method not in names:
            raise unknown_name("method among these results:", method, names)
        seeds[method] = {record.seed for record in records if record.method.name == method}
    common = [str(seed) for seed in sorted(set.intersection(*seeds.values()))]
    if (seed := options.seeds or next(iter(common), None)) not in common:
        raise InputError(f"A sheet needs a seed that all these methods ran: {some(common) or 'there is none'}.")
    choices = [choose([record for record in records if str(record.seed) == seed], method=name) for name in seeds]
    if len({(training_key(choice.record), choice.record.mask.hash) for choice in choices}) > 1:
        raise InputError("These methods ran on different data or recipe values. Name some that ran alike in --methods.")
    return choices
