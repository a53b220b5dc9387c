#!/usr/bin/env python3
"""Run methods × settings × proportions × seeds, and print the leaderboard."""

import argparse
import os
from dataclasses import replace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from .arguments import add_plugins

    grid = parser.add_argument_group("the grid (lists are separated by commas; `plbench list` shows the names)")
    grid.add_argument(
        "--methods",
        help="the methods to train, such as apl,splc (default, with --datasets: a shortlist that suits the labels)",
    )
    grid.add_argument(
        "--settings",
        help="how training labels are hidden (default: bdl,partial; for your own table, given, which hides none)",
    )
    grid.add_argument(
        "--datasets",
        help="dataset names, or paths of your own tables or feature files (default: shapes, which is built in)",
    )
    grid.add_argument(
        "--data-root", metavar="DIR", help="the folder that holds the datasets: coco2014/, VOCdevkit/ and the like"
    )
    grid.add_argument(
        "--label-values",
        metavar="POSITIVE,NEGATIVE,UNKNOWN",
        help="the values that mean present, absent and unknown in your table, such as 1,0,-1",
    )
    grid.add_argument(
        "--skip-bad-images", action="store_true", help="leave out missing and unreadable images instead of stopping"
    )
    grid.add_argument(
        "--proportions", help="the shares of labels kept, in settings that take one (default: 0.1,0.5,0.9)"
    )
    grid.add_argument(
        "--seeds",
        help="numbers and ranges, such as 0-9 (default: 0, or several for a shortlist that is not cross-validated)",
    )
    add_plugins(grid)

    grid.add_argument(
        "--suite",
        metavar="NAME|FILE",
        help="run a paper's table, or the grid in your own TOML file; other flags override its values",
    )
    grid.add_argument("--save", metavar="FILE.toml", help="also write this command as a suite file")
    grid.add_argument(
        "--add-methods", metavar="METHODS", help="methods to run in addition to those of a suite or the shortlist"
    )

    training = parser.add_argument_group("training")
    training.add_argument(
        "--recipe",
        help="the training configuration that all methods share (default: demo on shapes, probe on other datasets)",
    )
    training.add_argument(
        "--backbone", help="replace the recipe's backbone with a timm model such as resnet18.a1_in1k, or dinov2-small"
    )
    training.add_argument(
        "--weights", metavar="FILE|none", help="a local file of backbone weights, or none for an untrained backbone"
    )
    training.add_argument(
        "--set",
        dest="overrides",
        action="append",
        metavar="NAME=VALUE",
        help="change a recipe value (epochs=30), a plugin's option (apl.tau_top=0.8) or a recipe value for one method "
        "(apl.lr=1e-3); may be repeated",
    )
    training.add_argument(
        "--sweep",
        action="append",
        metavar="NAME=A,B,...",
        help="train with each of these values, and choose among them on validation images; may be repeated",
    )
    training.add_argument(
        "--tune",
        metavar="N",
        help="search hyperparameters once for each method and condition with N trials, such as 16, and then train "
        "every seed with the best",
    )
    training.add_argument(
        "--tune-seed",
        metavar="N",
        help="repeat the search of --tune with other random draws and other validation images",
    )
    training.add_argument(
        "--trials",
        metavar="N",
        help="try N sets of hyperparameters for each seed separately; --tune gives narrower intervals",
    )

    running = parser.add_argument_group("running")
    running.add_argument(
        "--devices",
        help="the devices to train on, such as 0,1,2,3 or cpu,cpu (default: every visible GPU, or else the CPU)",
    )
    running.add_argument("--devices-per-cell", metavar="N", help="train each cell on N devices, with DDP (default: 1)")
    running.add_argument(
        "--workers",
        metavar="N",
        help="image loader processes for each device (default: a GPU's share of the cores; 0 when training on CPUs)",
    )
    running.add_argument(
        "--launcher", metavar="local|slurm", help="train on this machine (default), or submit Slurm jobs"
    )
    running.add_argument(
        "--slurm",
        action="append",
        metavar="NAME=VALUE",
        help="a Slurm option such as partition, time, mem, gpus or cpus; may be repeated",
    )
    running.add_argument(
        "--out", metavar="DIR", help="the results folder; cells that it already holds are skipped (default: runs)"
    )
    running.add_argument(
        "--keep-checkpoints",
        action="store_true",
        help="keep the checkpoints of finished cells, which are otherwise deleted",
    )
    running.add_argument(
        "--dry-run", action="store_true", help="list the cells and estimate time, memory and disk, without running them"
    )
    running.add_argument("--wandb", metavar="[ENTITY/]PROJECT", help="log each cell as a W&B run, with live curves")

    table = parser.add_argument_group("the table, as in `plbench leaderboard`")
    table.add_argument(
        "--select", metavar="RULE", help="the rule that picks each cell's reported epoch (default: last)"
    )
    table.add_argument("--baseline", metavar="METHOD", help="add each method's difference from this method")


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_assignments
    from plbench.base.console import say, show
    from plbench.base.files import user_path
    from plbench.grid import execute
    from plbench.leaderboards.formats.markdown import render_markdown
    from plbench.leaderboards.report import build_report, read_report_options
    from plbench.leaderboards.tables.recommendation import recommend
    from plbench.results.best_model import DEFAULT_RULE
    from plbench.results.reproduce import command_line
    from plbench.suites.description import Grid

    given = {
        name: value for name, value in vars(options).items() if name != "command" and value not in (None, False, [])
    }
    for name, flag in (("overrides", "--set"), ("sweep", "--sweep"), ("slurm", "--slurm")):
        given[name] = read_assignments(given.get(name, []), flag)
    outcome = execute(Grid.read(given))
    grid = outcome.grid
    if (outcome.records or outcome.manifests) and os.environ.get("RANK", "0") == "0":  # under torchrun, one speaks
        # A comparison is shown as `export` would use it: at 0.5, a method that ranks best may tag nothing.
        rule, threshold = (DEFAULT_RULE, "fitted-per-class") if outcome.is_comparison else ("last", 0.5)
        view = replace(read_report_options(grid.select or rule, threshold, grid.baseline), has_chosen_seeds=True)
        # After cross-validation, the recommendation's own table has the test scores.
        if grid.select or grid.baseline or not (outcome.is_comparison and all(own.folds for own in outcome.records)):
            show(render_markdown(build_report(outcome.records, view, outcome.manifests), with_details=False))
        if outcome.is_comparison:
            show(f"\n{recommend(outcome.records, user_path(grid.out), options.devices)}")
        elif grid.trials:
            say("--trials searches anew for each seed, which widens intervals. --tune tells methods apart better.")
        if not outcome.is_comparison:
            say(f"Details, other metrics, LaTeX and plots: {command_line('leaderboard', [grid.out], [])}")
    outcome.send_to_wandb()
    return int(any(record.status == "failed" for record in outcome.records))


if __name__ == "__main__":
    __import__("as_script").run_command("run")
