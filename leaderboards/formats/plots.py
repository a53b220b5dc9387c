"""Plots of the same boards as the tables. Their titles and captions stand beside the pictures, and not in them."""

import functools
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from plbench.base.console import warn
from plbench.base.errors import InputError
from plbench.base.files import check_replaceable, is_plot, output_file
from plbench.base.hashing import digest
from plbench.base.markup import escape
from plbench.results.comparability import grouped, training_key
from plbench.results.metrics import average_precision
from plbench.results.schema import Result
from plbench.results.score_files import stored_classes, stored_split
from plbench.results.titles import capitalised

from ..comparison import Comparison
from ..conditions import Board, conditions_of, listed, subject_of, title_of
from ..entries import Entry
from ..report import baseline_row, boards_of
from ..tables.captions import describe_board, summary
from ..tables.model import Caution, Disclosure, ReportOptions, Row, slug
from ..tables.pivot import pivot
from ..tables.scores import columns_of
from ..tables.variants import Study, studies_of
from . import drawing
from .comparison_plots import draw_curve, draw_differences
from .drawing import without_folders

_OF_A_CONDITION = ("against_partial", "curves", "classes", "losses", "scalars", "sweeps")
KINDS = ("differences", "proportions", "variants", *_OF_A_CONDITION)
"""The painter's methods, the most telling first."""
_MOST_COLOURED, _MOST_CLASSES = 6, 40
_BANDS = "Bands: ± one standard deviation over seeds."
_INDEX_START = "<!-- Written by plbench: the captions of the plots beside it. -->"
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
ByEpoch = Mapping[int, float | None]


class Plot(NamedTuple):
    title: str
    caption: str
    figure: Any
    records: Sequence[Result]
    """One of each condition that it shows."""
    paper_caption: str = ""
    """Without the warnings that are for authors. Only a sensitivity curve, which a fragment includes, has one."""

    def as_bytes(self, kind: str) -> bytes:
        with drawing.styled(), io.BytesIO() as content:
            self.figure.savefig(content, format=kind, dpi=250, metadata=_UNDATED.get(kind))
            return content.getvalue()


def draw_plots(records: Sequence[Result], view: ReportOptions, only: Sequence[str] = KINDS) -> Iterator[Plot]:
    boards = boards_of(records, view)
    painter = _Painter(boards, view.of())
    subjects: dict[str, Sequence[Any]] = {"proportions": boards, "variants": list(studies_of(boards, records, view))}
    for kind in only:
        for subject in subjects.get(kind, painter.boards):
            with drawing.styled():  # which must end before the yield, or it would style the caller's plots
                plots = list(getattr(painter, kind)(subject))
            yield from plots


def write_plots(
    records: Sequence[Result],
    view: ReportOptions,
    folder: Path,
    kinds: Sequence[str] = ("png", "pdf"),
    only: Sequence[str] = KINDS,
) -> dict[str, Plot]:
    """Every plot that the records allow, as a file of each kind. Gives them by their files' stems."""
    index, plots = folder / "plots.md", {}
    check_replaceable(index, "plots' captions", lambda data: data.startswith(_INDEX_START.encode()), "--plots")
    for plot in draw_plots(records, view, only):
        name = slug(plot.title)[:120]
        name += f"-{digest(plot.title)[:6]}" if name in plots else ""
        for kind in kinds:
            check_replaceable(path := folder / f"{name}.{kind}", "a plot", is_plot, "--plots")
            with output_file(path) as file:
                file.write(plot.as_bytes(kind))
        plot.figure.clear()
        plots[name] = plot
    parts = [f"![]({name}.png)\n\n**{escape(plot.title)}.** {escape(plot.caption)}" for name, plot in plots.items()]
    with output_file(index) as file:
        file.write("\n\n".join([_INDEX_START, *parts]).encode(errors="replace") + b"\n")
    return plots


class _Painter:
    def __init__(self, boards: Sequence[Board], view: ReportOptions) -> None:
        self.boards, self.view = [board.only(condition) for board in boards for condition in board.conditions], view
        """One for each condition."""
        self.name = functools.cache(lambda label: without_folders(title_of(conditions_of(boards), label)))
        # The same methods are in colour in every plot: the baseline, the user's own methods, and then the best.
        rows, baselines = self._rows(*self.boards), set(map(self._baseline, self.boards))
        first = sorted(rows, key=lambda row: (row.label not in baselines, not any(info.source for info in row.methods)))
        chosen = first if len(rows) <= _MOST_COLOURED else first[: _MOST_COLOURED - 1]
        self.highlighted = [row.label for row in rows if row in chosen]

    def _rows(self, *boards: Board) -> list[Row]:
        """Best first."""
        return pivot("", "", columns_of(boards, [self.view.main_metric]), self.view).rows

    def _whole(self, board: Board) -> dict[str, Entry]:
        return {row.label: row.entries[0] for row in self._rows(board) if row.entries[0].is_whole}

    def _quantity(self, metric: str = "") -> str:
        """An axis says what a reader must know even without the caption."""
        notes = ["EMA"] * (self.view.main_weights == "ema") + ["oracle"] * (self.view.rule.split == "test")
        return f"Test {metric or self.view.main_metric}" + (f" ({', '.join(notes)})" if notes else "")

    def _baseline(self, board: Board) -> str | None:
        if self.view.baseline:
            return baseline_row(board, self.view.baseline)
        return "an" if "an" in board.labels else min(board.labels, default=None)

    def _look(self, label: str, best: str) -> dict[str, Any]:
        """The best of a plot is never grey, or another would seem to win."""
        if label in self.highlighted:
            return drawing.look(self.highlighted.index(label))
        return drawing.look(_MOST_COLOURED if label == best else None)

    def _plot(self, axes: Axes, title: str, note: str, *boards: Board) -> Plot:
        title += boards[0].suffix + (" (oracle)" if self.view.rule.name == "oracle" else "")
        cautions = dict.fromkeys(text for text in describe_board(boards[0], self.view) if isinstance(text, Caution))
        caption = " ".join([note, summary(conditions_of(boards), self.view), *cautions])
        return Plot(without_folders(title), without_folders(caption), axes.figure, [board.first for board in boards])

    def differences(self, board: Board) -> Iterator[Plot]:
        comparison = Comparison(self._whole(board), self.view.interval, baseline := self._baseline(board))
        if baseline and comparison.differences:
            names = {label: self.name(label) for label in comparison.rivals}
            axes, note = draw_differences(comparison, names, self.name(baseline), self._quantity())
            yield self._plot(axes, f"Differences from {self.name(baseline)} on {subject_of([board])}", note, board)

    def variants(self, study: Study) -> Iterator[Plot]:
        for board in study.boards:
            comparison, whole = study.comparison(board, self.view), self.name(study.whole)
            if study.varied and comparison.rivals:
                axes, note = draw_curve(comparison, study.varied, whole, self._quantity())
            elif comparison.differences:
                names = {label: label for label in comparison.entries if label in comparison.rivals}
                axes, note = draw_differences(comparison, names, whole, self._quantity())
            else:
                continue
            note, described = f"{study.protocol} {note}", study.described(board)
            disclosures = (text for text in describe_board(described, self.view) if isinstance(text, Disclosure))
            for_paper = " ".join([note, summary(described.conditions, self.view), *disclosures]) if study.varied else ""
            yield self._plot(axes, study.name(board), note, described)._replace(paper_caption=for_paper)

    def proportions(self, board: Board) -> Iterator[Plot]:
        shares = [100 * (condition.first.setting.proportion or 0) for condition in board.conditions]
        rows = [row for row in self._rows(board) if any(entry.is_whole for entry in row.entries)]
        if board.by_proportion and len(shares) > 1 and rows:
            axes, lines = drawing.new_axes(xlabel="Proportion (%)", ylabel=self._quantity(), xticks=shares), {}
            for row in rows:  # the last entry is the average
                look = self._look(row.label, rows[0].label)
                lines[self.name(row.label)] = drawing.band(axes, shares, row.entries[:-1], look)
            drawing.legend(axes, lines)
            title = f"{self.view.main_metric} by proportion on {subject_of([board])}"
            yield self._plot(axes, title, f"{_BANDS} A gap is an incomplete result.", board)

    def against_partial(self, bdl: Board) -> Iterator[Plot]:
        """Beside the proportion that knows most nearly as many labels."""
        alike = [other for other in self.boards if training_key(other.first) == training_key(bdl.first)]
        partials = [other for other in alike if other.first.setting.name == "partial"]
        if bdl.first.setting.name != "bdl" or not partials:
            return
        partial = min(partials, key=lambda other: abs(other.conditions[0].known_share - bdl.conditions[0].known_share))
        sides = self._whole(bdl), self._whole(partial)
        if labels := [label for label in sides[0] if label in sides[1]]:
            axes, dots = drawing.named_rows(list(map(self.name, labels)), xlabel=self._quantity()), {}
            for side, condition in enumerate(conditions_of([bdl, partial])):
                means, spreads = drawing.moments([sides[side][label] for label in labels])
                name = f"{capitalised(condition.head[1])}, {condition.known_share:.0%}"
                dots[name] = axes.errorbar(means, range(len(labels)), xerr=spreads, linestyle="", **drawing.look(side))
            drawing.legend(axes, dots)
            title = f"Block-diagonal against partial labels on {bdl.conditions[0].head[0]}"
            yield self._plot(axes, title, "Whiskers: ± one standard deviation over seeds.", bdl, partial)

    def curves(self, board: Board) -> Iterator[Plot]:
        def scores(record: Result) -> ByEpoch:
            return {item.epoch: item.test["mAP"] for item in record.evaluations if item.weights == self.view.weights}

        return self._by_epoch(board, "Learning curves", self._quantity("mAP"), scores)

    def losses(self, board: Board) -> Iterator[Plot]:
        def losses(record: Result) -> ByEpoch:
            return {} if record.is_solved else {epoch["epoch"]: epoch["loss"] for epoch in record.epochs}

        return self._by_epoch(board, "Losses", "Training loss", losses, "Each has its own scale, so none compare.")

    def scalars(self, board: Board) -> Iterator[Plot]:
        def reported(name: str, record: Result) -> ByEpoch:
            return {epoch["epoch"]: epoch.get("scalars", {}).get(name) for epoch in record.epochs}

        epochs = (epoch for record in board.records for epoch in record.epochs)
        for name in sorted({name for epoch in epochs for name in epoch.get("scalars", {})}):
            yield from self._by_epoch(board, f"Reported {name}", name, functools.partial(reported, name))

    def _by_epoch(
        self, board: Board, what: str, quantity: str, values_of: Callable[[Result], ByEpoch], *notes: str
    ) -> Iterator[Plot]:
        """Nothing unless some method has values at two epochs."""
        entries = self._whole(board)
        curves = {label: curve for label in entries if (curve := _curve(entries[label].records, values_of))}
        if not any(len(curve) > 1 for curve in curves.values()):
            return
        axes, lines = drawing.new_axes(xlabel="Epoch, from 0", ylabel=quantity), {}
        epochs = [epoch for curve in curves.values() for epoch in curve]
        for label, curve in curves.items():
            look = self._look(label, next(iter(entries)))
            if len(curve) == 1 and entries[label].records[0].is_solved:
                curve, look = dict.fromkeys([min(epochs), max(epochs)], curve[min(curve)]), look | {"ls": "--"}
                notes = (*notes, "A dashed line is a method that takes no gradient step.")
            lines[self.name(label)] = drawing.band(axes, list(curve), list(curve.values()), look)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if what == "Losses" and drawing.spans_decades([at.mean for curve in curves.values() for at in curve.values()]):
            drawing.logarithmic(axes, "y")
        drawing.legend(axes, lines)
        yield self._plot(axes, f"{what} on {subject_of([board])}", " ".join([_BANDS, *dict.fromkeys(notes)]), board)

    def classes(self, board: Board) -> Iterator[Plot]:
        def precisions(label: str) -> np.ndarray:
            picks = board.conditions[0].picks(label, self.view.rule, self.view.main_weights).values()
            return 100 * np.mean([average_precision(*stored_split(*pick, "test")) for pick in picks], axis=0)

        baseline, entries = self._baseline(board), self._whole(board)
        looks = {label: self._look(label, next(iter(entries))) for label in entries if label != baseline}
        labels = [label for label, look in looks.items() if look["color"] != drawing.GREY]
        if baseline is None or baseline not in entries or not labels or entries[baseline].records[0].is_metrics_only:
            return
        try:
            names, base = stored_classes(entries[baseline].records[0])[0], precisions(baseline)
            gaps = {label: precisions(label) - base for label in labels}
        except InputError as error:
            warn(f"No plot of the classes of {board.conditions[0].title}: {error}")
            return
        mean = np.mean(list(gaps.values()), axis=0)
        order, note = np.argsort(-mean)[: np.isfinite(mean).sum()], "Means over seeds."
        if len(order) > _MOST_CLASSES:
            note += f" Of {len(order):,} classes that can be scored, those that gain most and those that gain least."
            order = np.concatenate([order[: _MOST_CLASSES // 2], order[-_MOST_CLASSES // 2 :]])
        quantity = f"{self._quantity('AP')} minus {self.name(baseline)}"
        axes, dots = drawing.named_rows([names[column] for column in order], xlabel=quantity), {}
        axes.axvline(0, color="0.3", linewidth=0.6)
        for label, gap in gaps.items():
            (dots[self.name(label)],) = axes.plot(gap[order], range(len(order)), linestyle="", **looks[label])
        drawing.legend(axes, dots)
        yield self._plot(axes, f"Classes against {self.name(baseline)} on {subject_of([board])}", note, board)

    def sweeps(self, board: Board) -> Iterator[Plot]:
        """mAP against each hyperparameter that varies among one method's cells."""
        for records in grouped(board.records, lambda record: record.method.name):
            # Each seed draws its own random trials, so those are shown one by one.
            is_random = any(any(record.tuned.values()) and not record.tuning for record in records)
            points = []
            for cells in grouped(records, _swept_values):
                chosen = {cell.seed: self.view.rule.epoch(cell.evaluations, self.view.main_weights) for cell in cells}
                scores = {seed: score for seed, at in chosen.items() if at and (score := at.test["mAP"]) is not None}
                if scores and (is_random or scores.keys() == board.conditions[0].seeds):
                    points.append((_swept_values(cells[0]), Entry(scores)))
            names = dict.fromkeys(name for values, _ in points for name in values)
            varied = [name for name in names if len({values.get(name) for values, _ in points}) > 1]
            points = [({name: values.get(name, "default") for name in varied}, entry) for values, entry in points]
            for name in varied:
                title = f"Sweep of {name} for {records[0].method.shown.title} on {subject_of([board])}"
                note = "Means over seeds; a value picked by these test scores is an oracle choice."
                yield self._plot(_draw_sweep(name, points, self._quantity("mAP")), title, note, board)


def _curve(records: Sequence[Result], values_of: Callable[[Result], ByEpoch]) -> dict[int, Entry]:
    """By epoch, where every seed has a finite value."""
    by_epoch: dict[int, dict[int, float]] = {}
    for record in records:
        for epoch, value in values_of(record).items():
            if value is not None and math.isfinite(value):
                by_epoch.setdefault(epoch, {})[record.seed] = value
    return {epoch: Entry(by_seed) for epoch, by_seed in sorted(by_epoch.items()) if len(by_seed) == len(records)}


def _swept_values(record: Result) -> dict[str, Any]:
    """Without the winners of `--tune`: they differ between seeds, but nobody swept them."""
    values = {**record.recipe.values, **record.method.changed, **record.method.options}
    winners = {name.rpartition(".")[2] for name in record.tuned if record.tuning}
    kept = sorted(item for item in values.items() if item[0] not in winners)
    return {name: value if type(value) in (int, float) else without_folders(f" {value}")[1:] for name, value in kept}


def _draw_sweep(name: str, points: Sequence[tuple[dict[str, Any], Entry]], quantity: str) -> Axes:
    """A line through the points that differ in `name` alone. Random trials have none such, and are dots."""
    axes = drawing.new_axes(xlabel="Learning rate" if name == "lr" else name, ylabel=quantity)
    tried = [values[name] for values, _ in points]
    is_numeric = not any(isinstance(value, str) for value in tried)
    groups: dict[str, dict[Any, Entry]] = {}
    for values, entry in points:
        others = listed({other: value for other, value in values.items() if other != name})
        groups.setdefault(others, {})[values[name] if is_numeric else str(values[name])] = entry
    lines: dict[str, Any] = {}
    for others, group in groups.items():
        if len(places := sorted(group)) > 1:
            lines[others] = drawing.band(axes, places, [group[place] for place in places], drawing.look(len(lines)))
        else:
            axes.plot(places, [group[places[0]].mean], "o", color="0.35")
    if is_numeric and (drawing.spans_decades(tried) or ("lr" in name.split("_") and min(tried) > 0)):
        drawing.logarithmic(axes, "x")
    if any(lines):
        drawing.legend(axes, lines)
    return axes
