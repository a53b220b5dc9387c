"""Runs of a suite: joining its parts, and saying how they depart from its declaration and what its rows are."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from plbench.base.console import count
from plbench.base.errors import some
from plbench.base.hashing import digest
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.runs import Placement, SuiteRun
from plbench.results.schema import Result
from plbench.suites.suite_files import built_in_suites, open_suite

from ..conditions import arrange
from ..papers import Published, heading
from .captions import describe_board, describe_training
from .model import Caution, ReportOptions, Table


def records_of(slots: Iterable[Placement], records: Mapping[str, Result]) -> list[Result]:
    return [records[cell] for slot in slots for cell in slot.cells if cell in records]


def merge_runs(parts: Iterable[SuiteRun], records: Mapping[str, Result]) -> list[SuiteRun]:
    """Narrowed runs of a suite fill one table, if they changed it alike and agree on data, weights and code."""
    runs: list[SuiteRun] = []
    for part in sorted(parts, key=lambda part: (part.name, part.written)):
        place = next((place for place, run in enumerate(runs) if _fit(run, part)), None)
        if place is None:
            runs.append(part)
            continue
        run = runs[place]
        slots = {slot.key: slot for slot in run.slots}
        for slot in part.slots:  # the later plan wins, unless only the earlier has results
            earlier = slots.get(slot.key)
            if not earlier or records_of([slot], records) or not records_of([earlier], records):
                slots[slot.key] = slot
        both = {"datasets": run.datasets | part.datasets, "versions": run.versions | part.versions}
        runs[place] = run.model_copy(update={"slots": list(slots.values()), "merged": run.merged | {part.id}, **both})
    return runs


def _hashes(run: SuiteRun) -> dict[str, str]:
    """Of the data, weights and code that it ran on, and of its declaration."""
    data = {f"{name} data": dataset.hash for name, dataset in run.datasets.items()}
    return data | run.versions | {"declaration": digest(run.suite.model_dump_json())}


def _differing(run: SuiteRun, others: Iterable[SuiteRun]) -> list[str]:
    """Its hashes that any of the others contradicts."""
    of_others = list(map(_hashes, others))
    return [
        f"{name} {value[:8]}"
        for name, value in _hashes(run).items()
        if any(hashes.get(name, value) != value for hashes in of_others)
    ]


def _fit(run: SuiteRun, part: SuiteRun) -> bool:
    is_alike = (run.name, run.built_in, run.changes) == (part.name, part.built_in, part.changes)
    return is_alike and not _differing(run, [part])


def title_suffix(run: SuiteRun, runs: Sequence[SuiteRun]) -> str:
    """What tells this run from the others of its suite."""
    others = [other for other in runs if other.name == run.name and other is not run]
    differing = _differing(run, (other for other in others if other.changes == run.changes))
    return f" [{'; '.join([*run.changes, *differing]) or 'as declared'}]" if others else ""


def opening(
    run: SuiteRun, records: Mapping[str, Result], view: ReportOptions, table: Table, paper: Published | None
) -> str:
    """The first sentence of its caption: whether the run was the paper's experiment."""
    if run.suite.rows and not any(entry.values for row in table.rows for entry in row.entries):
        return Caution(f"Shaped like {paper.source}, with no result yet." if paper else "Planned, with no result yet.")
    departures = "; ".join(
        [*dict.fromkeys(_departures(run, records_of(run.slots, records), view)), *run.suite.departures]
    )
    if paper is None:
        return Caution(f"Departs from its suite: {departures}.") if departures else "Run as its suite declares."
    if departures:
        return Caution(f"Shaped like {paper.source}, but NOT the paper's experiment. It departs: {departures}.")
    return Caution(f"Follows the protocol of {paper.source}, as far as the paper states it.")


def _departures(run: SuiteRun, records: Sequence[Result], view: ReportOptions) -> Iterator[str]:
    """All that this run did otherwise than its suite declares. More seeds and more rows change nothing."""
    suite, slots = run.suite, run.slots
    yield from run.changes
    if run.built_in:  # a user's suite may name its data by a path
        yield from _against("data", suite.datasets, [slot.dataset for slot in slots])
        yield from (
            f"{name} is not the official split" for name, data in run.datasets.items() if data.official is False
        )
        for slot in slots:
            if slot.mask and any("reconstructed" in note for note in slot.mask.notes):
                yield f"the blocks of {slot.dataset} are not the paper's own"
        yield from _against("setting", suite.settings, [slot.setting for slot in slots])
    if not any(change.startswith(("recipe ", "backbone ")) for change in run.changes):
        backbones = [slot.backbone for slot in slots if slot.backbone]
        yield from _against("backbone", [name.lower() for name in suite.backbones], backbones)
    for dataset in dict.fromkeys(slot.dataset for slot in slots):
        if shares := [slot.proportion for slot in slots if slot.dataset == dataset and slot.proportion]:
            yield from _against("proportion", suite.proportions_on(dataset), shares)
    ran = {slot.row for slot in slots}
    if left_out := [row.label for row in suite.all_rows if row.label not in ran]:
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


def _against(kind: str, declared: Sequence[Any], ran: Sequence[Any]) -> Iterator[str]:
    if set(ran) < set(declared):
        yield f"{kind} {', '.join(heading(value) for value in declared if value in ran)} only"
    elif set(ran) != set(declared):
        yield f"{kind} {', '.join(map(heading, dict.fromkeys(ran)))}, not {', '.join(map(heading, declared))}"


def describe_entries(run: SuiteRun, table: Table) -> Iterator[str]:
    """Its gaps and its quoted figures."""
    if gaps := sum(bool(entry.text) for row in table.rows for entry in row.entries):
        yield f"No full result in {count(gaps, 'place')}."
    shown = {slot.row for slot in run.slots}
    for row in (row for row in run.suite.rows if row.figures and row.label in shown):
        if row.method:
            yield Caution(f"The paper's figures for {row.label} are from {row.source}.")
        else:
            yield Caution(f"† {row.label}: quoted from {row.source}; not measured here, and not ranked.")
    if any(row.has_quotes and not row.is_quoted for row in table.rows):
        yield Caution("Marked paper: its figure, which is quoted and was not measured here, and then ours minus it.")
        backbones = run.suite.backbones
        if run.built_in and backbones and any(slot.backbone not in backbones for slot in run.slots):
            yield Caution(f"Beside any other backbone stand the paper's figures for {backbones[0]}.")


def describe_rows(
    run: SuiteRun, records: Mapping[str, Result], view: ReportOptions, metrics: Sequence[str], oracles: Collection[str]
) -> Iterator[str]:
    """`oracles` are the rows that were chosen among several methods on the test split."""
    name_setting = len({slot.setting for slot in run.slots}) > 1
    apart = dict.fromkeys(slot.row for slot in run.slots if slot.has_other_recipe)
    for label in apart:
        for board in arrange(records_of((slot for slot in run.slots if slot.row == label), records), view.rule):
            for sentence in describe_board(board, view, metrics, name_setting):
                yield f"‡ {label}: {sentence}" if sentence == describe_training(board.first) else sentence
    if not records_of(run.slots, records):
        yield from _describe_plan(run)
    if apart:
        yield Caution("A row marked ‡ has a recipe of its own, and is not ranked.")
    labels = "clean" if view.rule.criterion == "clean_mAP" else "partial"
    for slot in run.slots:
        if len(slot.methods) > 1:
            where = "test mAP (ORACLE, so it is optimistic)" if slot.row in oracles else f"{labels} validation labels"
            yield Caution(f"{slot.row} is the best of {', '.join(slot.methods)}, chosen for each seed on {where}.")
    if absent := sorted({name for slot in run.slots if slot.mask is None for name in slot.methods}):
        yield Caution(f"Not registered when the suite ran: {', '.join(absent)}.")
    if len(metrics) == 1:
        yield f"The metric is {metrics[0]}."
    if run.suite.average and (shares := sorted({slot.proportion for slot in run.slots if slot.proportion})):
        yield f"Averages are over {', '.join(map(heading, shares))}."


def _describe_plan(run: SuiteRun) -> Iterator[str]:
    """For a run with no record to describe it by."""
    for name, data in run.datasets.items():
        parts = [f"{data.train_images:,} training images", f"{data.classes:,} classes", *data.notes]
        yield f"{name} (data {data.hash[:8]}): {'; '.join(parts)}."
    for slot in () if run.suite.rows else run.slots:
        share = [f"proportion {slot.proportion:g}"] if slot.proportion else []
        yield from (
            f"{slot.dataset}, {slot.setting}: {note}." for note in share + (slot.mask.notes if slot.mask else [])
        )
    seeds = sorted({slot.seed for slot in run.slots})
    yield f"{'Seeds' if len(seeds) > 1 else 'Seed'} {', '.join(map(str, seeds))}."
    if not run.suite.rows:
        yield "Counted from the masks; nothing is trained."
