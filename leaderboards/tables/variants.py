"""Ablations and sensitivity curves: a method beside its variants, and each variant's difference from it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from plbench.results.comparability import grouped, training_key, variants_of
from plbench.results.schema import Result, Variant
from plbench.results.titles import capitalised

from ..comparison import Comparison, shared_seeds
from ..conditions import Board, Condition, divided, in_words, labels_of, subject_of, title_of
from ..entries import Entry, minus
from .captions import captioned
from .model import Caution, Lead, ReportOptions, Row, Table, without_common_parts
from .pivot import score


class Study(NamedTuple):
    """One method's ablation, or its curve for one hyperparameter, on one dataset."""

    whole: str
    """The method's label in the main table."""
    varied: str | None
    """The hyperparameter of a curve."""
    boards: list[Board]
    """One for each condition. Its rows are the whole method and then its variants."""

    @property
    def kind(self) -> str:
        return "sensitivity" if self.varied else "ablation"

    def name(self, *boards: Board) -> str:
        method = title_of(self.boards[0].conditions, self.whole)
        what = f"Sensitivity of {method} to {self.varied}" if self.varied else f"Ablation of {method}"
        return f"{what} on {subject_of(boards)}"

    def comparison(self, board: Board, view: ReportOptions) -> Comparison:
        entries = {label: score(board.conditions, label, view) for label in board.conditions[0].trials}
        return Comparison(entries, view.interval, baseline=self.whole)

    def described(self, board: Board) -> Board:
        """For captions. Only the whole method was tuned, so only its row has a budget to compare."""
        (condition,) = board.conditions
        return board.only(replace(condition, trials={self.whole: condition.trials[self.whole]}))

    @property
    def protocol(self) -> str:
        if not self.boards[0].first.tuning:
            return "All else stays as in the whole method."
        return "Each seed keeps the other values that were tuned for the whole method, and nothing is tuned again."


def studies_of(boards: Sequence[Board], records: Sequence[Result], view: ReportOptions) -> Iterator[Study]:
    """`boards` hold the whole methods, and the variants are among `records`."""
    variants = [record for record in records if record.variant]
    for alike in divided(boards, training_key) if variants else ():
        for whole in labels_of(alike):
            by_name: dict[str | None, list[Board]] = {}
            for board in alike:
                cells = board.conditions[0].cells_of(whole)
                found = [variant for of_cell in variants_of(cells, variants) for variant in of_cell]
                for members in grouped(found, _varied):
                    condition = _condition(board.conditions[0], whole, members, view)
                    by_name.setdefault(_varied(members[0]), []).append(board.only(condition))
            yield from (Study(whole, name, by_name[name]) for name in sorted(by_name, key=lambda name: name or ""))


def _variant(record: Result) -> Variant:
    assert record.variant is not None
    return record.variant


def _varied(record: Result) -> str | None:
    variant = _variant(record)
    return min(variant.values).rpartition(".")[2] if variant.kind == "sensitivity" else None


def value_of(record: Result) -> Any:
    """Of a curve's point."""
    return next(iter(_variant(record).values.values()))


def _condition(main: Condition, whole: str, variants: Sequence[Result], view: ReportOptions) -> Condition:
    """Rows stand as their last command named and ordered them, and the numbers of a curve in their own order."""

    def last_asked(cells: Sequence[Result]) -> Result:
        return max(cells, key=lambda cell: cell.written)

    rows = grouped(variants, lambda record: record.change)
    rows.sort(key=lambda cells: (last_asked(cells).written, _variant(last_asked(cells)).position))
    if _varied(variants[0]) and all(type(value_of(cells[0])) in (int, float) for cells in rows):
        rows.sort(key=lambda cells: value_of(cells[0]))
    trials = {whole: main.trials[whole]}
    for cells in rows:
        variant = _variant(last_asked(cells))
        label = variant.label
        if label in trials:
            label += f" ({cells[0].method.name} {json.dumps(variant.values)})"
        trials[label] = {cell.seed: [cell] for cell in cells}
    condition = Condition([*main.cells_of(whole), *variants], trials)
    seeds = [{cell.seed for cell in cells} for cells in rows]
    condition.keep_seeds(set.union(*seeds) if view.has_chosen_seeds else shared_seeds(seeds))
    condition.seeds_left_out = sorted({*condition.seeds_left_out, *main.seeds_left_out})
    return condition


def variant_tables(studies: Sequence[Study], view: ReportOptions) -> Iterator[Table]:
    for study in studies:
        for weights in view.kinds_of_weights:
            table = _table(study, replace(view, weights=weights))
            table.add_to_title("".join(dict.fromkeys(board.suffix for board in study.boards)))
            if weights == view.main_weights:
                yield table
            elif any(entry.values for entry in table.entries):
                table.add_to_title(" (EMA)")
                yield table


def _table(study: Study, view: ReportOptions) -> Table:
    """Each condition has a section of rows, so that the table fits one column of a paper."""
    metrics, rows, comparisons = view.metrics or (view.main_metric,), [], []
    places = without_common_parts([board.conditions[0].head for board in study.boards])
    sections = {}
    for board, place in zip(study.boards, places, strict=True):
        condition = board.conditions[0]
        sections[condition.title] = capitalised(" ".join(filter(None, place)))
        of_board = [study.comparison(board, view.of(metric=metric)) for metric in metrics]
        comparisons += [(sections[condition.title], comparison) for comparison in of_board]
        for label in condition.trials:
            entries = [entry for comparison in of_board for entry in _score_and_difference(comparison, label)]
            rows.append(Row(label, view.main_weights, entries, condition.title, is_method=label == study.whole))
    heads = [(metric, name) for metric in metrics for name in ("Score", "Difference")]
    lead = Lead(f"Test {in_words(metrics)}, and each row's difference from the whole method. {study.protocol}")
    caption: list[str] = [lead]
    if study.varied:
        caption.append(Caution("These are test scores, so a value that is picked by them is an oracle choice."))
    table = Table(
        title=f"{study.boards[0].first.dataset.name}: {study.kind} of {study.whole}"
        + (f" to {study.varied}" if study.varied else ""),
        columns=[name for metric in metrics for name in (metric, f"{metric} minus {study.whole}")],
        rows=rows,
        caption=caption,
        section_corner="Labels" if len(study.boards) > 1 else "",
        name=study.name(*study.boards),
        heads=heads if len(metrics) > 1 else [(metrics[0],), ("Difference",)],
        section_titles=sections,
        comparisons=comparisons,
        kind=study.kind,
    )
    return captioned(table, list(map(study.described, study.boards)), view, metrics, "column and condition")


def _score_and_difference(comparison: Comparison, label: str) -> tuple[Entry, Entry]:
    entry = comparison.entries[label]
    if label not in comparison.rivals:
        return entry, Entry()
    return entry, minus(entry, comparison.entries[comparison.against], comparison.differences.get(label))
