"""List, for review, the unknown labels that are probably present and the known labels that look wrong."""

import argparse

from .arguments import add_moved, flag, moved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "folder RUNS", "a results folder, as named by a run's --out")
    flag(parser, "--out FILE", "the table of suggestions to write: .csv, .tsv or .xlsx", required=True)
    flag(parser, "--top N", "the largest number of suggestions of each kind", default=500)
    rows = parser.add_mutually_exclusive_group()
    flag(rows, "--test-rows", "also suggest labels for test images; merging those inflates test scores")
    flag(rows, "--full-rows N", "instead, list every blank of N random test rows (30 at least), to settle verdicts")
    model = parser.add_argument_group("the model (default: the one that validation chose, as in `plbench export`)")
    flag(model, "--method METHOD", "choose among this method's cells")
    flag(model, "--recipe RECIPE", "choose among this recipe's cells; probe is by far the quickest")
    flag(model, "--cell ID", "use the cell with this id")
    flag(model, "--folds N", "the number of cross-validation folds, each of which trains the model once", default=5)
    flag(model, "--devices DEVICES", "the devices to train on, such as 0,1 or cpu,cpu (default: every GPU, or the CPU)")
    add_moved(parser)


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import read_count
    from plbench.base.console import say
    from plbench.base.files import check_writable, user_path
    from plbench.launch.launcher import Launch
    from plbench.planning.rebuilding import cell_of
    from plbench.results.best_model import choose, choose_in
    from plbench.results.reading import read_results
    from plbench.results.readings import FEWEST_ROWS
    from plbench.review.review_table import check_destination
    from plbench.review.suggestions import FOLDER, out_of_fold, write_sample, write_suggestions

    folder, out = user_path(options.folder), user_path(options.out)
    top, folds = read_count(options.top, "--top"), read_count(options.folds, "--folds", least=2, most=100)
    check_destination(out)
    if options.full_rows is not None:
        size, results = read_count(options.full_rows, "--full-rows"), read_results([folder])
        # No model has a say, so any cell of the latest run will do.
        trained = (result for result in results if not result.method.imported)
        latest = max(trained, key=lambda result: (result.status == "done", result.written), default=None)
        record = choose(results, cell=options.cell or (latest.id if latest else None)).record
        write_sample(out, cell_of(record, **moved(options)), max(size, FEWEST_ROWS))
        return 0
    choice = choose_in([folder], method=options.method, recipe=options.recipe, cell=options.cell)
    check_writable(folder / FOLDER, f"The models of the folds are kept there, so copy {folder} and name the copy.")
    launch = Launch.local(folder / FOLDER, options.devices)
    say(" ".join([f"Suggesting with {choice}.", *choice.notes]))
    cell = cell_of(choice.record, **moved(options))
    scores = out_of_fold(cell, choice.evaluation, launch, folds)
    write_suggestions(out, cell, scores, top, options.test_rows)
    return 0
