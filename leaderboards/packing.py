"""What goes into a pack: records, the runs of the papers' suites, and the scores behind the numbers in its tables."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from plbench.base.errors import InputError
from plbench.base.hashing import digest
from plbench.results.frame import choose_trial
from plbench.results.packs import write_pack
from plbench.results.reading import unfinished_notes
from plbench.results.records import stored_form
from plbench.results.runs import SuiteRun
from plbench.results.schema import Result
from plbench.results.score_files import pack_labels, read_scores, scores_name, stored_labels
from plbench.results.selection import WEIGHTS, Rule, find_rule

from .conditions import Pick, arrange, conditions_of


def published_rule(runs: Sequence[SuiteRun]) -> Rule:
    """The selection rule that a pack's tables are published under: that of its suite, or else the last epoch."""
    return find_rule(next((run.select for run in reversed(runs) if run.select), "last"))


def shown_picks(records: Sequence[Result], rule: Rule) -> list[Pick]:
    """The trials and epochs that stand in the tables. All of a sweep's would make a pack many times larger."""
    picks = [
        pick
        for condition in conditions_of(arrange([record for record in records if not record.variant], rule))
        for label in condition.trials
        for weights in WEIGHTS
        for pick in condition.picks(label, rule, weights).values()
    ]
    of_variants = (choose_trial([record], rule, weights) for record in records if record.variant for weights in WEIGHTS)
    picks += [Pick(*pick) for pick in of_variants if pick]
    return list({(pick.record.id, scores_name("test", pick.evaluation)): pick for pick in picks}.values())


def pack_results(path: Path, records: Sequence[Result], runs: Sequence[SuiteRun] = (), scores: bool = False) -> None:
    """A user's own suite may name local paths, so only its cells are packed."""
    runs, labels = [run for run in runs if run.built_in], dict[str, dict[str, np.ndarray]]()
    run_ids = {run.id for run in runs}

    def packed(record: Result) -> dict[str, object]:
        names = []
        if scores and record.status == "done":
            arrays = _test_labels(record)
            names.append(digest(*arrays.values()))
            labels.setdefault(names[0], arrays)
        role = {"cautions": unfinished_notes(record), "runs": sorted(record.runs & run_ids)}
        return stored_form(record) | role | {"label_files": names}

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        yield from ((f"{owner}/{name}", array) for owner in labels for name, array in labels[owner].items())
        for record, evaluation in shown_picks(records, published_rule(runs)) if scores else ():
            name = scores_name("test", evaluation)
            yield f"{record.id}/{name}", read_scores(record, name)[0]

    # A run's slots name their cells, whose roles are in the records.
    tables = [run.model_copy(update={"cells": []}).model_dump(mode="json") for run in runs]
    write_pack(path, list(map(packed, records)), tables, arrays())


def _test_labels(record: Result) -> dict[str, np.ndarray]:
    arrays = pack_labels("test/labels", stored_labels(record, "test/labels"))
    for name in ("test/groups", "test/order"):
        with suppress(InputError):  # only some datasets have them
            arrays[name] = read_scores(record, name)[0]
    return arrays | {"classes": read_scores(record, "classes")[0]}
