"""The caption of a suite's table. It opens with whether the run was the paper's experiment."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from plbench.base.console import count
from plbench.results.layout import LABEL_COUNTS
from plbench.results.runs import Placement, Run
from plbench.results.schema import Result

from ..conditions import Board, arrange, conditions_of
from ..papers import Published, heading
from .captions import caption, describe_training
from .entries import describe_marks
from .model import Caution, Entry, ReportOptions, Table
from .suite_runs import departures
from .summaries import summary


def suite_caption(
    run: Run,
    records: Mapping[str, Result],
    view: ReportOptions,
    table: Table,
    paper: Published | None,
    oracles: Collection[str],
) -> list[str]:
    """`oracles` are the rows that were chosen among several methods on the test split."""
    entries = [entry for row in table.rows for entry in row.entries]
    found = _records_of(run.slots, records)
    boards = arrange(_records_of((slot for slot in run.slots if not slot.own_recipe), records), view.rule)
    sentences = [
        _opening(run, found, view, entries, paper),
        *_about_entries(run, table),
        *(sentence for board in boards for sentence in _about_board(run, board, view)),
        *_about_own_recipes(run, records, view),
        *([] if found else _without_records(run)),
        *map(Caution, _about_rows(run, view, oracles)),
        *_about_columns(run, view),
    ]
    if any(entry.rank for entry in entries):
        sentences.append(describe_marks(table.rows, view))
    return list(dict.fromkeys([*sentences, *map(Caution, run.suite.notes)]))  # boards repeat what they have in common


def suite_summary(run: Run, records: Mapping[str, Result], view: ReportOptions, table: Table) -> str:
    """Empty if nothing has trained. The caption is then short enough to show whole."""
    boards = arrange(_records_of((slot for slot in run.slots if not slot.own_recipe), records), view.rule)
    if not boards:
        return ""
    text = summary(conditions_of(boards), view, table.rows, _has_threshold(run, view))
    metrics = view.metrics or run.suite.metrics
    return f"Test {metrics[0]}. {text}" if len(metrics) == 1 else text


def _has_threshold(run: Run, view: ReportOptions) -> bool:
    return any(not name.startswith("mAP") and name not in LABEL_COUNTS for name in view.metrics or run.suite.metrics)


def _records_of(slots: Iterable[Placement], records: Mapping[str, Result]) -> list[Result]:
    return [records[cell] for slot in slots for cell in slot.cells if cell in records]


def _opening(
    run: Run, records: Sequence[Result], view: ReportOptions, entries: Sequence[Entry], paper: Published | None
) -> str:
    if run.suite.rows and not any(entry.values for entry in entries):
        return Caution(f"Shaped like {paper.source}, with no result yet." if paper else "Planned, with no result yet.")
    return _verdict([*departures(run, records, view), *run.suite.departures], paper)


def _about_entries(run: Run, table: Table) -> Iterator[str]:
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


def _about_board(run: Run, board: Board, view: ReportOptions) -> list[str]:
    return caption(board, view, _has_threshold(run, view), name_setting=len({slot.setting for slot in run.slots}) > 1)


def _about_own_recipes(run: Run, records: Mapping[str, Result], view: ReportOptions) -> Iterator[str]:
    for label in dict.fromkeys(slot.row for slot in run.slots if slot.own_recipe):
        for board in arrange(_records_of((slot for slot in run.slots if slot.row == label), records), view.rule):
            for sentence in _about_board(run, board, view):
                yield f"‡ {label}: {sentence}" if sentence == describe_training(board.first) else sentence


def _about_columns(run: Run, view: ReportOptions) -> Iterator[str]:
    if len(metrics := view.metrics or run.suite.metrics) == 1:
        yield f"The metric is {metrics[0]}."
    shares = sorted({slot.proportion for slot in run.slots if slot.proportion})
    if run.suite.average and shares:
        yield f"Averages are over {', '.join(map(heading, shares))}."


def _verdict(found: list[str], paper: Published | None) -> str:
    if paper is None:
        return Caution(f"Departs from its suite: {'; '.join(found)}.") if found else "Run as its suite declares."
    if found:
        return Caution(f"Shaped like {paper.source}, but NOT the paper's experiment. It departs: {'; '.join(found)}.")
    return Caution(f"Follows the protocol of {paper.source}, as far as the paper states it.")


def _about_rows(run: Run, view: ReportOptions, oracles: Collection[str]) -> Iterator[str]:
    if any(slot.own_recipe for slot in run.slots):
        yield "A row marked ‡ has a recipe of its own, and is not ranked."
    labels = "clean" if view.rule.criterion == "clean_mAP" else "partial"
    for slot in run.slots:
        if len(slot.methods) > 1:
            where = "test mAP (ORACLE, so it is optimistic)" if slot.row in oracles else f"{labels} validation labels"
            yield f"{slot.row} is the best of {', '.join(slot.methods)}, chosen for each seed on {where}."
    if absent := sorted({name for slot in run.slots if slot.mask is None for name in slot.methods}):
        yield f"Not registered when the suite ran: {', '.join(absent)}."


def _without_records(run: Run) -> Iterator[str]:
    for name, data in run.datasets.items():
        parts = [f"{data.train_images:,} training images", f"{data.classes:,} classes", *data.notes]
        yield f"{name} (data {data.hash[:8]}): {'; '.join(parts)}."
    for slot in () if run.suite.rows else run.slots:
        for note in [
            *([f"proportion {slot.proportion:g}"] if slot.proportion else []),
            *(slot.mask.notes if slot.mask else ()),
        ]:
            yield f"{slot.dataset}, {slot.setting}: {note}."
    seeds = sorted({slot.seed for slot in run.slots})
    yield f"Seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}."
    if not run.suite.rows:
        yield "Counted from the masks; nothing is trained."
