"""Finished cells that a grid asks for again: their records are brought up to date with it, without training."""

from collections.abc import Sequence
from pathlib import Path

from ..base.errors import InputError
from ..planning.cells import Cell
from ..results.comparability import newest_versions, on_current_data
from ..results.metrics import defined, evaluate
from ..results.migrations import correct
from ..results.reading import read_results
from ..results.records import now, read_record, write_record
from ..results.schema import Record
from ..results.score_files import SCORES, read_scores, scores_name, stored_classes, stored_names
from ..results.titles import dataset_title, shown_as
from .execution import is_settled
from .scorekeeper import label_files


def unfinished(cells: Sequence[Cell], out: Path, quiet: bool = False) -> list[Cell]:
    return [cell for cell in cells if not is_settled(read_record(cell.folder(out), quiet), cell)]


def current_records(cells: Sequence[Cell], out: Path, just_run: Sequence[Cell] = ()) -> dict[str, Record]:
    """By id, those that exist. Afterwards the folder's tables show these cells, and not later versions of them."""
    records, fresh, checked = {}, {cell.id for cell in just_run}, set[object]()
    for cell in cells:
        if record := read_record(cell.folder(out), quiet=True):
            records[cell.id] = record
            if cell.id not in fresh or not record.requested:
                _bring_up_to_date(record, cell, checked)
    reused = [record for record in records.values() if record.id not in fresh and record.status != "failed"]
    if reused and not cells[0].trial and len(records) < sum(1 for _ in (out / "cells").iterdir()):
        # After an edit is undone, the earlier cells are the current ones again.
        everything = read_results([out], quiet=True)
        shown = {own.id for own in newest_versions(everything)} & {own.id for own in on_current_data(everything)}
        for record in reused:
            if record.id not in shown:
                record.written = now()
                write_record(record.folder, record)
    correct(list(records.values()))
    return records


def _bring_up_to_date(record: Record, cell: Cell, checked: set[object]) -> None:
    """With what is no part of a cell's identity. A record that has nothing new to learn is not written."""
    before, out = record.model_dump(), record.folder.parents[1]
    record.requested = True  # it may have run as a first stage
    if shown_as(record.method) != cell.method.shown:
        record.method.shown = cell.method.shown
    if dataset_title(record.dataset) != dataset_title(cell.data.description):
        record.dataset.title = cell.data.title
    if cell.tuning and cell.tuning.trials:
        record.take_tuning(cell.tuning)
    if record.mask.blocks not in (None, cell.mask.description.blocks):  # other blocks that give the same mask
        record.mask = cell.mask.description
    if record.status == "done" and not cell.trial and _has_other_groups(record, cell):
        record.label_files = label_files(cell, out)
        _score_groups(record, cell)
    elif record.label_files and (labels := tuple(record.label_files)) not in checked:
        checked.add(labels)
        label_files(cell, out)  # in case they were deleted
    if record.model_dump() != before:
        write_record(record.folder, record)


def _has_other_groups(record: Record, cell: Cell) -> bool:
    if record.dataset.groups:
        return record.dataset.groups != cell.data.description.groups
    had_groups = any(name.startswith("mAP ") for evaluation in record.evaluations for name in evaluation.test)
    if had_groups != bool(cell.data.dataset.class_groups):
        return True
    try:
        return had_groups and stored_classes(record)[1] != cell.data.class_groups
    except InputError:  # with no scores, nothing shows that a user's groups are still the same
        return not (record.folder / SCORES).exists() and not cell.data.dataset.official


def _score_groups(record: Record, cell: Cell) -> None:
    """Where an evaluation's scores were not kept, it is left with no mAP of a group."""
    kept, groups = stored_names(record), cell.data.class_groups if cell.data.dataset.class_groups else {}
    labels = cell.data.dataset.test.labels
    for evaluation in record.evaluations:
        evaluation.test = {name: value for name, value in evaluation.test.items() if not name.startswith("mAP ")}
        if groups and scores_name("test", evaluation) in kept:
            metrics = defined(evaluate(read_scores(record, scores_name("test", evaluation))[0], labels, groups=groups))
            evaluation.test |= {f"mAP {name}": metrics[f"mAP {name}"] for name in groups}
    record.dataset = cell.data.description
