"""Export the model that did best on validation, as a self-contained folder."""

import argparse

from plbench.base.files import user_path

from .arguments import add_folders
from .suggest import add_moved_arguments, moved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser, packs=False)
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the folder to write: a new one, or an earlier export to replace"
    )
    parser.add_argument("--onnx", action="store_true", help="also write model.onnx, checked in onnxruntime")
    parser.add_argument(
        "--devices", help="the device to retrain on: a GPU's number or cpu (default: the first GPU, if any)"
    )

    which = parser.add_argument_group("which model (default: the best on validation)")
    which.add_argument("--method", help="choose among this method's cells")
    which.add_argument("--recipe", help="choose among this recipe's cells")
    which.add_argument("--cell", metavar="ID", help="export this cell, given by its id or its folder in cells/")
    which.add_argument(
        "--select",
        metavar="RULE",
        help="the rule that picks the epoch: partial-validation (default), clean-validation or last",
    )
    which.add_argument(
        "--ema", action=argparse.BooleanOptionalAction, help="export the EMA of the weights, or the raw weights"
    )

    thresholds = parser.add_argument_group("thresholds (default: those with the best F1 on validation)")
    thresholds.add_argument(
        "--target-precision",
        metavar="SHARE",
        help="choose the thresholds with the highest recall at this precision, such as 0.9",
    )
    thresholds.add_argument("--threshold", metavar="SCORE", help="use one fixed probability for all classes")

    add_moved_arguments(parser)


def run(options: argparse.Namespace) -> int:
    import shlex

    from plbench.base.console import say
    from plbench.deploy.exporting import export
    from plbench.deploy.folder import CARD, check_destination
    from plbench.deploy.model import one_device
    from plbench.deploy.onnx_file import require_onnx
    from plbench.deploy.thresholds import read_goal
    from plbench.planning.rebuilding import cell_of
    from plbench.results.best_model import choose_in
    from plbench.results.selection import DEFAULT_RULE, WEIGHTS, find_rule

    out, rule = user_path(options.out), find_rule(options.select or DEFAULT_RULE)
    goal, device = read_goal(options.threshold, options.target_precision), one_device(options.devices)
    check_destination(out)
    if options.onnx:
        require_onnx()
    choice = choose_in(
        options.folders,
        method=options.method,
        recipe=options.recipe,
        cell=options.cell,
        select=rule.name,
        weights=WEIGHTS if options.ema is None else ["ema" if options.ema else "raw"],
    )
    say("\n".join([f"Exporting {choice}.", *choice.notes]))
    cell = cell_of(choice.record, **moved(options))
    export(cell, choice, rule, goal, out, device, options.onnx)
    example = shlex.join(["plbench", "predict", str(out), "IMAGES", "--out", "tags.csv"])
    say(f"Wrote {out}; {CARD} there is its model card. To use it: {example}")
    return 0
