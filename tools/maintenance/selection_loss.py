"""How much test mAP each way of selecting loses against the oracle, measured on a tuned grid's records."""

import argparse
import statistics
from collections.abc import Sequence

from tabulate import tabulate

from plbench.leaderboards.conditions import Condition, arrange
from plbench.results.comparability import newest_versions
from plbench.results.reading import read_results
from plbench.results.selection import RULES, Rule


def loss_against_oracle(condition: Condition, rule: Rule) -> float | None:
    """The mean over methods and seeds, with raw weights. None if the rule cannot choose."""
    losses, test_map = [], RULES["oracle"].merit
    for label in condition.trials:
        picks, oracle = (condition.picks(label, own, "raw") for own in (rule, RULES["oracle"]))
        if picks.keys() != oracle.keys():
            return None
        losses += [test_map(oracle[seed].evaluation) - test_map(picks[seed].evaluation) for seed in oracle]
    return statistics.fmean(losses) if losses else None


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="a grid's --out")
    records = newest_versions(read_results(parser.parse_args(arguments).folders))
    conditions = [condition for board in arrange(records, RULES["oracle"]) for condition in board.conditions]
    recorded = (evaluation.validation for record in records for evaluation in record.evaluations[:1])
    criteria = sorted({name for validation in recorded for name in validation} - {"clean_mAP"})
    rules = [*RULES.values(), *(Rule(f"criterion {name}", "", "validation", name) for name in criteria)]
    rows = [[rule.name, *(loss_against_oracle(condition, rule) for condition in conditions)] for rule in rules]
    print(tabulate(rows, ["rule", *(own.title for own in conditions)], "pipe", floatfmt=".2f", missingval="undefined"))


if __name__ == "__main__":
    main()
