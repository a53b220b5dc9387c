#!/usr/bin/env python3
"""Run methods × settings × proportions × seeds, and print the leaderboard."""

import argparse
import os
from dataclasses import replace

_ASSIGNMENTS = {"overrides": "--set", "sweep": "--sweep", "sensitivity": "--sensitivity", "slurm": "--slurm"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from plbench.suites.description import HEADINGS, Flag, Grid

    for name, field in Grid.model_fields.items():
        if name in HEADINGS:
            group = parser.add_argument_group(HEADINGS[name])
        if not field.description:
            continue
        flag = next((item for item in field.metadata if isinstance(item, Flag)), Flag())
        word, help_text = f"--{flag.name or name.replace('_', '-')}", " ".join(field.description.split())
        if field.annotation is bool:
            group.add_argument(word, dest=name, help=help_text, action="store_true", default=None)
        else:
            action = "append" if name in (*_ASSIGNMENTS, "plugins", "ablate") else "store"
            group.add_argument(word, dest=name, help=help_text, metavar=flag.metavar, action=action)


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_assignments
    from plbench.base.console import say, show
    from plbench.base.files import user_path
    from plbench.grid import execute
    from plbench.leaderboards.formats.markdown import render_markdown
    from plbench.leaderboards.report import build_report, read_report_options
    from plbench.leaderboards.tables.recommendation import recommend
    from plbench.results.reproduce import command_line
    from plbench.results.selection import DEFAULT_RULE
    from plbench.suites.description import Grid

    given = {name: value for name, value in vars(options).items() if name != "command" and value is not None}
    given |= {name: read_assignments(given[name], flag) for name, flag in _ASSIGNMENTS.items() if name in given}
    outcome = execute(Grid.read(given))
    grid = outcome.grid
    if (outcome.results or outcome.suite_runs) and os.environ.get("RANK", "0") == "0":  # under torchrun, one speaks
        # A comparison is shown as `export` would use it: at 0.5, a method that ranks best may tag nothing.
        rule, threshold = (DEFAULT_RULE, "fitted-per-class") if outcome.is_comparison else ("last", 0.5)
        view = replace(read_report_options(grid.select or rule, threshold, grid.baseline), has_chosen_seeds=True)
        # After cross-validation, the recommendation's own table has the test scores.
        if (
            grid.select
            or grid.baseline
            or not (outcome.is_comparison and all(result.folds for result in outcome.results))
        ):
            show(render_markdown(build_report(outcome.results, view, outcome.suite_runs), with_details=False))
        if outcome.is_comparison:
            show(f"\n{recommend(outcome.results, user_path(grid.out), options.devices)}")
        else:
            say(f"Details, other metrics, LaTeX and plots: {command_line('leaderboard', [grid.out], [])}")
    outcome.send_to_wandb()
    return int(any(record.status == "failed" for record in outcome.results))


if __name__ == "__main__":
    __import__("as_script").run_command("run")
