"""Export the model that did best on validation, as a self-contained folder."""

import argparse
import shlex

from .arguments import add_device, add_folders, add_moved, flag, moved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser, packs=False)
    flag(parser, "--out DIR", "the folder to write: a new one, or an earlier export to replace", required=True)
    flag(parser, "--onnx", "also write model.onnx, checked in onnxruntime")
    add_device(parser, "retrain")
    which = parser.add_argument_group("which model (default: the best on validation)")
    flag(which, "--method METHOD", "choose among this method's cells")
    flag(which, "--recipe RECIPE", "choose among this recipe's cells")
    flag(which, "--cell ID", "export this cell, given by its id or its folder in cells/")
    flag(which, "--select RULE", "what picks the epoch: partial-validation (default), clean-validation or last")
    flag(which, "--ema", "export the EMA of the weights, or the raw weights", action=argparse.BooleanOptionalAction)
    thresholds = parser.add_argument_group("thresholds (default: those with the best expected F1)")
    flag(thresholds, "--target-precision SHARE", "those with the most recall at this precision, such as 0.9")
    flag(thresholds, "--threshold SCORE", "use one fixed probability for all classes")
    add_moved(parser)


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import say
    from plbench.base.files import user_path
    from plbench.deploy.exporting import export
    from plbench.deploy.folder import CARD, check_destination
    from plbench.deploy.model import one_device
    from plbench.deploy.onnx_file import require_onnx
    from plbench.deploy.thresholds import read_goal
    from plbench.models.backbone import GIVEN_FEATURES
    from plbench.planning.rebuilding import cell_of
    from plbench.results.best_model import choose_in
    from plbench.results.selection import DEFAULT_RULE, WEIGHTS, find_rule

    out, rule = user_path(options.out), find_rule(options.select or DEFAULT_RULE)
    goal, device = read_goal(options.threshold, options.target_precision), one_device(options.devices)
    check_destination(out)
    if options.onnx:
        require_onnx()
    narrowing = {name: getattr(options, name) for name in ("method", "recipe", "cell")}
    weights = WEIGHTS if options.ema is None else ["ema" if options.ema else "raw"]
    choice = choose_in(options.folders, select=rule.name, weights=weights, **narrowing)
    say("\n".join([f"Exporting {choice}.", *choice.notes]))
    cell = cell_of(choice.record, **moved(options))
    export(cell, choice, rule, goal, out, device, options.onnx)
    given = "features.npy" if cell.backbone.name == GIVEN_FEATURES else "IMAGES"
    example = shlex.join(["plbench", "predict", str(out), given, "--out", "tags.csv"])
    say(f"Wrote {out}; {CARD} there is its model card. To use it: {example}")
    return 0
