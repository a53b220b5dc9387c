"""Runs of a suite: joining its parts, and saying how they depart from its declaration and what its rows are."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from plbench.base.console import format_setting
from plbench.base.errors import some
from plbench.base.hashing import digest
from plbench.results.layout import LABEL_COUNTS
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.runs import Placement, SuiteRun
from plbench.results.schema import Result
from plbench.suites.suite_files import built_in_suites, open_suite

from ..conditions import Facets, arrange, rule_among_methods, seeds_in_words, telling
from ..papers import heading, paper_of
from .budgets import labels_chosen_on
from .captions import describe_board, describe_training
from .model import Caution, Disclosure, Lead, ReportOptions, Table


def records_of(placements: Iterable[Placement], records: Mapping[str, Result]) -> list[Result]:
    return [records[cell] for placement in placements for cell in placement.cells if cell in records]


def rows_of(run: SuiteRun) -> dict[str, Placement]:
    """By label, one placement of each row. All of a row's have the same methods, weights and recipe."""
    return {placement.row: placement for placement in run.slots}


def values_on(run: SuiteRun, axis: str) -> list[Any]:
    """Such as the datasets or the seeds that it ran, each once."""
    return list(dict.fromkeys(getattr(placement, axis) for placement in run.slots))


def in_suites(records: Sequence[Result], runs: Iterable[SuiteRun]) -> list[Result]:
    """Those that stand in the runs' tables. A cell's id does not tell its roles apart, so `id()` does."""
    placed = (record for run in runs for record in records_of(run.slots, run.results_by_id(records)))
    return list({id(record): record for record in placed}.values())


def merge_runs(parts: Iterable[SuiteRun], records: Iterable[Result]) -> list[SuiteRun]:
    """Narrowed runs of a suite fill one table, if they changed it alike and agree on data, weights and code."""
    runs: list[SuiteRun] = []
    recorded = {record.id for record in records}
    for part in sorted(parts, key=lambda part: (part.name, part.written)):
        alike = (run for run in runs if run.name == part.name and not telling(_facets(run), [_facets(part)]))
        if (run := next(alike, None)) is None:
            runs.append(part.model_copy())
            continue
        placements = {placement.key: placement for placement in run.slots}
        for later in part.slots:  # it wins, unless only the earlier has results
            earlier = placements.get(later.key)
            if not earlier or recorded.intersection(later.cells) or recorded.isdisjoint(earlier.cells):
                placements[later.key] = later
        run.slots, run.merged = list(placements.values()), run.merged | {part.id}
        run.datasets, run.versions = run.datasets | part.datasets, run.versions | part.versions
    return runs


def _facets(run: SuiteRun) -> Facets:
    """Its flags, and then the hashes of its data, weights, code and declaration."""
    hashes = {f"{name} data": dataset.hash for name, dataset in run.datasets.items()} | run.versions
    hashes["declaration"] = digest(run.built_in, run.suite.model_dump_json())
    changes = {"changes": "; ".join(run.changes) or "as declared"}
    return [changes, {name: f"{name} {value[:8]}" for name, value in hashes.items()}]


def title_suffix(run: SuiteRun, runs: Sequence[SuiteRun]) -> str:
    """What tells this run from the others of its suite."""
    named = telling(_facets(run), (_facets(other) for other in runs if other.name == run.name))
    return f" [{'; '.join(named)}]" if named else ""


def describe_run(
    run: SuiteRun, records: Mapping[str, Result], view: ReportOptions, metrics: Sequence[str]
) -> Iterator[str]:
    """What it measured, whether it was the paper's experiment, and what its rows are."""
    scored, cells = [metric for metric in metrics if metric not in LABEL_COUNTS], records_of(run.slots, records)
    yield from [Lead(f"Test {some(scored, 3)}.")] if scored else _describe_masks(run)
    paper = paper_of(run)
    departures = "; ".join([*dict.fromkeys(_departures(run, cells, view)), *run.suite.departures])
    if run.suite.rows and not any(cell.status == "done" for cell in cells):
        yield Caution(f"Shaped like {paper.source}, with no result yet." if paper else "Planned, with no result yet.")
    elif paper is None:
        yield Caution(f"Departs from its suite: {departures}.") if departures else "Run as its suite declares."
    elif departures:
        yield Disclosure(f"Shaped like {paper.source}, but NOT the paper's experiment.")
        yield Caution(f"It departs: {departures}.")
    else:
        yield Caution(f"Follows the protocol of {paper.source}, as far as the paper states it.")
    yield from _describe_rows(run, records, view)


def _departures(run: SuiteRun, records: Sequence[Result], view: ReportOptions) -> Iterator[str]:
    """All that this run did otherwise than its suite declares. More seeds and more rows change nothing."""
    suite, placements = run.suite, run.slots
    yield from run.changes
    if run.built_in:  # a user's suite may name its data by a path
        yield from _against("data", suite.datasets, values_on(run, "dataset"))
        for placement in placements:
            if placement.dataset in run.datasets and run.datasets[placement.dataset].official is False:
                yield f"{placement.dataset} is not the official split"
            if placement.mask and any("reconstructed" in note for note in placement.mask.notes):
                yield f"the blocks of {placement.dataset} are not the paper's own"
        yield from _against("setting", suite.settings, values_on(run, "setting"))
    if not any(change.startswith(("recipe ", "backbone ")) for change in run.changes):
        yield from _against("backbone", [name.lower() for name in suite.backbones], values_on(run, "backbone"))
    for dataset in values_on(run, "dataset"):
        shares = [placement.proportion for placement in placements if placement.dataset == dataset]
        yield from _against("proportion", suite.proportions_on(dataset), shares)
    if left_out := [row.label for row in suite.all_rows if row.label not in rows_of(run)]:
        yield f"without {some(left_out, 12)}"
    for record in records:
        if run.built_in and record.backbone.weights_hash == "none":
            yield f"{record.backbone.name} is not pretrained"
        elif record.origin.weights:
            yield f"{record.backbone.name} has weights from a local file"
    if view.weights not in (None, suite.weights):
        yield f"{view.weights} weights"
    if run.built_in and suite.rows:
        declared = open_suite(run.name).grid.select if run.name in built_in_suites() else None
        if view.rule.name not in (declared or "last", "oracle"):
            yield f"the selection rule {view.rule.name}"
        if view.threshold != DEFAULT_THRESHOLD:
            yield f"the threshold {view.threshold}"


def _against(kind: str, declared: Sequence[Any], values: Iterable[Any]) -> Iterator[str]:
    if (ran := list(dict.fromkeys(filter(None, values)))) and set(ran) != set(declared):
        instead = " only" if set(ran) < set(declared) else f", not {', '.join(map(heading, declared))}"
        yield f"{kind} {', '.join(map(heading, in_order(ran, declared)))}{instead}"


def in_order(values: Iterable[Any], declared: Sequence[Any]) -> list[Any]:
    """That of the suite, and then those that it does not name."""
    return sorted(values, key=lambda value: [*declared, value].index(value))


def describe_quotes(run: SuiteRun, table: Table) -> Iterator[str]:
    backbones = run.suite.backbones
    for row in (row for row in run.suite.rows if row.figures and row.label in rows_of(run)):
        if row.method:
            yield Disclosure(f"The paper's figures for {row.label} are from {row.source}.")
        else:
            yield Disclosure(f"† {row.label}: quoted from {row.source}; not measured here, and not ranked.")
    if any(row.has_quotes and not row.is_quoted for row in table.rows):
        yield Disclosure("Marked paper: its figure, which is quoted and was not measured here, and then ours minus it.")
        if run.built_in and backbones and set(values_on(run, "backbone")) - set(backbones):
            yield Disclosure(f"Beside any other backbone stand the paper's figures for {backbones[0]}.")


def _describe_rows(run: SuiteRun, records: Mapping[str, Result], view: ReportOptions) -> Iterator[str]:
    for label, row in rows_of(run).items():
        cells = records_of((placement for placement in run.slots if placement.row == label), records)
        if row.has_other_recipe:
            yield Disclosure("A row marked ‡ has a recipe of its own, and is not ranked.")
            for board in arrange(cells, view.rule):
                for sentence in describe_board(board, view):
                    yield f"‡ {label}: {sentence}" if sentence == describe_training(board.first) else sentence
        if len(row.methods) > 1:
            labels = labels_chosen_on(rule_among_methods(cells, view.rule))
            yield Disclosure(f"{label} is the best of {', '.join(row.methods)}, chosen for each seed on {labels}.")
    if absent := sorted({name for placement in run.slots if placement.mask is None for name in placement.methods}):
        yield Caution(f"Not registered when the suite ran: {', '.join(absent)}.")
    if run.suite.average and (shares := sorted(filter(None, values_on(run, "proportion")))):
        yield f"Averages are over {', '.join(map(heading, shares))}."


def _describe_masks(run: SuiteRun) -> Iterator[str]:
    """For a suite that only counts labels, and so has no record to describe it by."""
    yield Lead(f"Counted from the masks of {seeds_in_words(values_on(run, 'seed'))}; nothing is trained.")
    for placement in run.slots:
        data, setting = run.datasets[placement.dataset], format_setting(placement.setting, placement.proportion)
        parts = [f"{data.train_images:,} training images", f"{data.classes:,} classes", *data.notes]
        parts += placement.mask.notes if placement.mask else []
        yield f"Under {setting}, {placement.dataset} (data {data.hash[:8]}): {'; '.join(parts)}."
