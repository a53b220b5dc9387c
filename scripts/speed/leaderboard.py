"""Time `plbench leaderboard` over many records: copies of one real record, with drawn scores."""

import argparse
import itertools
import json
import random
import tempfile
from functools import partial
from pathlib import Path

import plbench
from plbench.results.reading import read_results
from plbench.results.records import RECORD, stored_form

from .common import in_turns, run_plbench

_METHODS, _PROPORTIONS, _SEEDS = 20, 10, 5


def write_records(folder: Path, wanted: int) -> None:
    """Each as large as a record of the `probe` recipe: 30 epochs, and 10 evaluations of both kinds of weights."""
    size = {"shapes.train_images": 32, "shapes.test_images": 32, "epochs": 30, "evaluate_every": 3}
    plbench.run_grid("apl", "partial", proportions=[0.5], overrides=size, devices="cpu", out=folder / "template")
    (record,) = map(stored_form, read_results([folder / "template"]))
    draws = random.Random(0)
    places = itertools.product(range(wanted), range(_PROPORTIONS), range(_METHODS), range(_SEEDS))
    for number, (dataset, proportion, method, seed) in enumerate(itertools.islice(places, wanted)):
        record |= {"id": f"{number:016x}", "seed": seed}
        record["dataset"]["name"], record["method"]["name"] = f"data-{dataset}", f"method-{method}"
        record["setting"]["proportion"] = (proportion + 1) / _PROPORTIONS
        for evaluation in record["evaluations"]:
            evaluation["test"] = {name: draws.uniform(20, 90) for name in evaluation["test"]}
        (folder / "cells" / record["id"]).mkdir(parents=True)
        (folder / "cells" / record["id"] / RECORD).write_text(json.dumps(record))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_records(Path(scratch), options.records)
        for kind in ("markdown", "csv", "latex", "html"):
            (time,) = in_turns([partial(run_plbench, "leaderboard", scratch, "--format", kind)], options.repeats)
            print(f"{options.records:,} records as {kind}: {time:.1f} s")


if __name__ == "__main__":
    main()
