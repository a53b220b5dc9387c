#!/usr/bin/env python3
"""List, for review, the unknown labels that are probably present and the known labels that look wrong."""

import argparse
from typing import TYPE_CHECKING, Any

from plbench.base.files import user_path

if TYPE_CHECKING:
    from pathlib import Path

    from plbench.planning.cells import Cell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUNS", help="a results folder, as named by a run's --out")
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="the table of suggestions to write: .csv, .tsv or .xlsx"
    )
    parser.add_argument(
        "--top", default=500, metavar="N", help="the largest number of suggestions of each kind (default: 500)"
    )
    parser.add_argument(
        "--test-rows",
        action="store_true",
        help="also suggest labels for test images; merging those inflates test scores",
    )
    model = parser.add_argument_group("the model (default: the one that validation chose, as in `plbench export`)")
    model.add_argument("--method", help="choose among this method's cells")
    model.add_argument("--recipe", help="choose among this recipe's cells; probe is by far the quickest")
    model.add_argument("--cell", metavar="ID", help="use the cell with this id")
    model.add_argument(
        "--folds",
        default=5,
        metavar="N",
        help="the number of cross-validation folds, each of which trains the model once (default: 5)",
    )
    model.add_argument(
        "--devices",
        help="the devices to train on, such as 0,1 or cpu,cpu (default: every visible GPU, or else the CPU)",
    )
    add_moved_arguments(parser)


def add_moved_arguments(parser: argparse.ArgumentParser) -> None:
    from .arguments import add_plugins

    moved = parser.add_argument_group("if files have moved since the run")
    moved.add_argument("--datasets", dest="table", metavar="FILE", help="the present path of your table")
    moved.add_argument("--data-root", metavar="DIR", help="the present folder of the images")
    add_plugins(moved, "the present path of a plugin")
    moved.add_argument("--weights", metavar="FILE", help="the present path of the backbone's weights")


def moved(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("table", "data_root", "plugins", "weights")}


def run(options: argparse.Namespace) -> int:
    from collections import Counter
    from typing import Annotated

    from pydantic import Field

    from plbench.base.arguments import read_number
    from plbench.base.console import count, say, show
    from plbench.base.files import check_writable
    from plbench.base.options import PositiveCount
    from plbench.launch.launcher import Launch
    from plbench.planning.rebuilding import cell_of
    from plbench.results.best_model import choose_in
    from plbench.review.folds import FOLDER, FoldFailed, out_of_fold
    from plbench.review.review_table import check_destination, write_review
    from plbench.review.suggestions import review_lines

    folder, out = user_path(options.folder), user_path(options.out)
    top = read_number(options.top, "--top", PositiveCount)
    folds = read_number(options.folds, "--folds", Annotated[int, Field(ge=2, le=100)])
    check_destination(out)
    choice = choose_in([folder], method=options.method, recipe=options.recipe, cell=options.cell)
    check_writable(folder / FOLDER, f"The models of the folds are kept there, so copy {folder} and name the copy.")
    launch = Launch.local(folder / FOLDER, options.devices)
    say(" ".join([f"Suggesting with {choice}.", *choice.notes]))
    cell = cell_of(choice.record, **moved(options))
    try:
        scores = out_of_fold(cell, choice.evaluation, launch, folds)
    except FoldFailed as error:
        say(f"Error: nothing was written, since {error}")
        return 1
    lines = review_lines(cell, scores, top, options.test_rows)
    check_destination(out)  # someone may have answered it meanwhile
    write_review(out, lines)
    kinds = Counter(line.current for line in lines)
    say(
        f"Wrote {out}, the likeliest of each kind first. Look present: {count(kinds[0], 'blank')} and "
        f"{count(kinds[-1], 'absent label')}. Look absent: {count(kinds[1], 'present label')}."
    )
    if not options.test_rows:
        say("Test rows are left out, since labels that a model picked would flatter its scores. --test-rows adds them.")
    if cell.origin.table and not cell.data.dataset.train.num_features and cell.mask.setting.name in ("given", "full"):
        say("Look at the images, write yes or no under `accept`, and then run:")
        show(_merge_command(cell, out))
    return 0


def _merge_command(cell: "Cell", review: "Path") -> str:
    import itertools
    from pathlib import Path

    from plbench.data.loading import find_readers
    from plbench.results.reproduce import assignments, command_line
    from plbench.table.converting import is_converted

    origin, table = cell.origin, Path(cell.origin.table or "")
    suffix = ".csv" if is_converted(table) else table.suffix
    copies = (table.with_name(f"{table.stem}-{number}{suffix}") for number in itertools.count(2))
    (reader,) = find_readers([table])  # if it was renamed, so were its options
    flags = [
        ("out", next(copy for copy in copies if not copy.exists())),
        ("data-root", origin.data_root),
        ("label-values", origin.label_values),
        *assignments({f"{reader.name}.{name}": cell.data.options[name] for name in origin.given["dataset"]}),
    ]
    return command_line("merge", [table, review], flags)


if __name__ == "__main__":
    __import__("as_script").run_command("suggest")
