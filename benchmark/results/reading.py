"""Reading results folders and packs: each record, in each role that a run gave it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.console import count, warn
from ..base.errors import InputError, check_version, refusing, some
from ..base.files import PathName, user_path
from .comparability import grouped, method_key, training_key, version_of
from .metrics import defined, evaluate
from .migrations import correct_scores
from .packs import SUFFIX, read_pack, read_packed_runs
from .records import RECORD, parse_record, read_record
from .runs import VERSION as RUN_VERSION, Listing, Run, SuiteRun, read_runs
from .schema import Evaluation, Result
from .score_files import scores_name, stored_classes, stored_names, stored_split


def read_results(folders: Iterable[PathName], quiet: bool = False, with_variants: bool = False) -> list[Result]:
    """Cells that ran only as first stages are left out, and by default those of ablations and sensitivity curves.

    Unless `quiet`, damaged files and unfinished runs are named.
    """
    results: list[Result] = []
    for folder in map(user_path, folders):
        packs, cells = packs_in(folder), folder / "cells"
        if not (packs or cells.is_dir()):
            raise InputError(f"{folder} holds no results. Give the folder that a grid's --out named, or a pack.")
        records = [record for pack in packs for record in unpack(pack)]
        records += filter(None, (read_record(cell, quiet) for cell in sorted(cells.glob("*")) if cell.is_dir()))
        runs = read_runs(folder, quiet)
        in_folder = [result for result in in_roles(records, runs) if with_variants or not result.variant]
        for unfinished in unfinished_runs(folder, runs, with_variants):
            if not quiet:
                warn(f"{unfinished} Repeat its command to finish it, or delete {unfinished.run.path(folder)}.")
            only_variants = all(listing.variant for listing in unfinished.cells)
            for result in (result for result in in_folder if result.variant or not only_variants):
                result.cautions = result.cautions + [str(unfinished)] * (unfinished.run.id in result.runs)
        results += in_folder
    return results


def packs_in(folder: Path) -> list[Path]:
    return [folder] if folder.is_file() else sorted(folder.glob(f"*{SUFFIX}"))


def packed_runs(folders: Iterable[PathName]) -> list[SuiteRun]:
    runs = []
    for pack in (pack for folder in folders for pack in packs_in(user_path(folder))):
        with refusing(f"{pack} holds a damaged run", "Pack its results again."):
            for content in read_packed_runs(pack):
                check_version(pack, content["version"], RUN_VERSION)
                runs.append(SuiteRun.model_validate(content))
    return runs


def unpack(pack: Path) -> list[Result]:
    with refusing(f"{pack} is not a pack of records", "Remove it."):
        records = [parse_record(content, pack) for content in read_pack(pack)]
    for record in records:
        record.folder, record.pack = pack.parent / "cells" / record.id, pack
    return records


def in_roles(records: Sequence[Result], runs: Sequence[Run]) -> list[Result]:
    """A result for each role of each record: those that the runs list, and any that it holds itself, as in a pack.

    A record with no role at all, such as one that was copied without its run, counts as untuned.
    """
    correct_scores(records)
    by_id, listings = {record.id: record for record in records}, [(run, item) for run in runs for item in run.cells]
    listed = {cell for _, listing in listings for cell in (listing.cell, *listing.first_stages)}
    results = [
        record
        for record in records
        if not record.was_first_stage and ("tuned" in record.model_fields_set or record.id not in listed)
    ]
    results += [_as_listed(by_id[item.cell], item, run) for run, item in listings if item.cell in by_id]
    latest: dict[str, Result] = {}
    of_methods = _with_searches_of_winners([result for result in results if not result.variant])
    for result in [*of_methods, *(result for result in results if result.variant)]:
        key = repr((result.id, method_key(result), result.tuning is None, result.recipe.shared))
        result.runs |= latest[key].runs if key in latest else frozenset()
        latest[key] = result
    return list(latest.values())


def _as_listed(record: Result, listing: Listing, run: Run) -> Result:
    """It counts as written when it was last asked for, so that undoing an edit brings back the earlier cells."""
    result = listing.describe(record).with_tuning(listing.tuning)
    result.written, result.runs = run.written, frozenset([run.id])
    result.label_files = list(dict.fromkeys([*listing.label_files, *record.label_files]))
    had_groups = any(name.startswith("mAP ") for evaluation in record.evaluations for name in evaluation.test)
    if record.dataset.groups != listing.class_groups and (had_groups or listing.has_class_groups):
        result.evaluations = [_regrouped(result, item, listing.has_class_groups) for item in result.evaluations]
    return result


def _regrouped(result: Result, evaluation: Evaluation, has_groups: bool) -> Evaluation:
    """With the mAP of today's groups of classes, if its scores were kept, and of no other groups."""
    test = {name: value for name, value in evaluation.test.items() if not name.startswith("mAP ")}
    if has_groups and scores_name("test", evaluation) in stored_names(result):
        metrics = evaluate(*stored_split(result, evaluation, "test"), groups=stored_classes(result)[1])
        test |= {name: value for name, value in defined(metrics).items() if name.startswith("mAP ")}
    return evaluation.model_copy(update={"test": test})


def _with_searches_of_winners(results: Sequence[Result]) -> list[Result]:
    """If a file of winners gives a method just what its searches chose, those searches stand for its cells."""

    def row(result: Result) -> object:
        return result.method.name, result.fixed_options, result.setting, training_key(result), version_of(result)

    searched: dict[str, Result] = {}
    for result in (result for result in results if result.tuning and result.tuning.trials):
        for seed in (None, result.seed):
            searched[repr((row(result), result.tuned_values, seed))] = result

    def search_of(result: Result) -> Result | None:
        keys = (repr((row(result), result.tuned_values, seed)) for seed in (result.seed, None))
        return next((searched[key] for key in keys if key in searched), None)

    credited: dict[int, Result] = {}
    from_files = [result for result in results if result.tuning and not result.tuning.trials]
    for members in grouped(from_files, lambda result: (row(result), result.written)):
        searches = [search for result in members if (search := search_of(result))]
        for result, search in zip(members, searches, strict=True) if len(searches) == len(members) else ():
            credited[id(result)] = result.with_tuning(search.tuning).model_copy(update={"tuned": search.tuned})
    return [credited.get(id(result), result) for result in results]


class Unfinished(NamedTuple):
    run: Run
    cells: list[Listing]

    def __str__(self) -> str:
        methods = some(list(dict.fromkeys(listing.place.method for listing in self.cells)))
        when = self.run.written[:16].replace("T", " ")
        return (
            f"Unfinished: the run of {when} UTC lacks {len(self.cells):,} of its "
            f"{count(len(self.run.cells), 'cell')}, of {methods}."
        )


def unfinished_notes(result: Result) -> list[str]:
    """The cautions that a pack must carry, since its reader has no run to find them in."""
    return [caution for caution in result.cautions if caution.startswith("Unfinished:")]


def unfinished_runs(folder: Path, runs: Sequence[Run], with_variants: bool = False) -> list[Unfinished]:
    """Those that were stopped or are still at work, with the cells that have no record and no later run."""
    if all(run.has_ended for run in runs):
        return []
    recorded = {path.parent.name.rpartition("-")[2] for path in folder.glob(f"cells/*/{RECORD}")}
    last_asked_by = {item.place: run.id for run in runs for item in run.cells if with_variants or not item.variant}
    unfinished = [
        Unfinished(
            run, [item for item in run.cells if item.cell not in recorded and last_asked_by.get(item.place) == run.id]
        )
        for run in runs
        if not run.has_ended
    ]
    return [item for item in unfinished if item.cells]
