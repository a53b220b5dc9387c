"""Plots of the same boards as the tables."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from plbench.base.console import warn
from plbench.base.errors import InputError
from plbench.results.comparability import training_key
from plbench.results.metrics import average_precision
from plbench.results.schema import Result
from plbench.results.score_files import stored_classes, stored_split
from plbench.results.titles import capitalised

from ..comparison import Comparison, Coverage
from ..conditions import Board, Condition, subject_of, title_of
from ..report import baseline_row, boards_of
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from ..tables.apart import name_differences
from ..tables.captions import cautions, summary
from ..tables.layout import by_score
from ..tables.model import Entry, ReportOptions, Row
from ..tables.pivot import score
from . import drawing
from .drawing import without_folders
from .sweeps import draw_sweep, swept_points

KINDS = ("differences", "proportions", "against_partial", "curves", "classes", "losses", "scalars", "sweeps")
"""The painter's methods, the most telling first."""
_MOST_COLOURED, _MOST_CLASSES = 6, 40
_BANDS = "Bands: ± one standard deviation over seeds."


class Plot(NamedTuple):
    title: str
    caption: str
    figure: Figure
    records: Sequence[Result]
    """One of each condition that it shows."""


def draw_plots(records: Sequence[Result], view: ReportOptions, only: Sequence[str] = KINDS) -> Iterator[Plot]:
    boards = boards_of(records, view)
    painter = _Painter(boards, view)
    for kind in only:
        for board in boards:
            for condition in board.conditions:
                plots = getattr(painter, kind)(board, condition)
                while True:
                    with drawing.styled():  # which must not outlast a plot, or it would style the caller's own
                        plot = next(plots, None)
                    if plot is None:
                        break
                    yield plot


def _curve(records: Sequence[Result], values_of: Callable[[Result], Mapping[int, Any]]) -> dict[int, Entry]:
    """By epoch, where every seed has a finite value."""
    by_epoch: dict[int, dict[int, float]] = {}
    for record in records:
        for epoch, value in values_of(record).items():
            if value is not None and math.isfinite(value):
                by_epoch.setdefault(epoch, {})[record.seed] = value
    return {epoch: Entry(by_seed) for epoch, by_seed in sorted(by_epoch.items()) if len(by_seed) == len(records)}


class _Painter:
    def __init__(self, boards: Sequence[Board], view: ReportOptions) -> None:
        self.boards, self.view = boards, view
        self.suffixes = {board: suffix for board, (suffix, _) in zip(boards, name_differences(boards), strict=True)}
        self.score = functools.cache(lambda condition, label: score([condition], label, view))
        self.conditions = [condition for board in boards for condition in board.conditions]
        self.highlighted = self._highlights()
        self.quantity = self._quantity(view.main_metric)

    def _quantity(self, metric: str) -> str:
        """An axis says what a reader must know even without the caption."""
        notes = ["EMA"] * (self.view.main_weights == "ema") + ["oracle"] * (self.view.rule.split == "test")
        return f"Test {metric}" + (f" ({', '.join(notes)})" if notes else "")

    def _best_first(self, conditions: Sequence[Condition]) -> list[Row]:
        labels = sorted({label for condition in conditions for label in condition.trials})
        rows = [Row(label, "", [self.score(condition, label) for condition in conditions]) for label in labels]
        return by_score(rows, range(len(conditions)))

    def _highlights(self) -> list[str]:
        """The same in every plot: the baseline, the user's own methods, and then the best."""
        rows, baselines = self._best_first(self.conditions), {self._baseline(board) for board in self.boards}
        first = sorted(rows, key=lambda row: (row.label not in baselines, not any(info.source for info in row.methods)))
        chosen = {row.label for row in (first if len(rows) <= _MOST_COLOURED else first[: _MOST_COLOURED - 1])}
        return [row.label for row in rows if row.label in chosen]

    def _baseline(self, board: Board) -> str | None:
        if self.view.baseline:
            return baseline_row(board, self.view.baseline)
        return "an" if "an" in board.labels else min(board.labels, default=None)

    def _looks(self, conditions: Sequence[Condition]) -> dict[str, dict[str, Any]]:
        """By label, best first. The best in this plot is never grey, or another would seem to win."""
        labels = [row.label for row in self._best_first(conditions)]
        places = {labels[0]: _MOST_COLOURED} | {label: place for place, label in enumerate(self.highlighted)}
        return {label: drawing.look(places.get(label)) for label in labels}

    def _name(self, label: str) -> str:
        return without_folders(title_of(self.conditions, label))

    def _legend(self, axes: Axes, lines: Mapping[str, Line2D]) -> None:
        named = {self._name(label): line for label, line in lines.items() if line.get_color() != drawing.GREY}
        grey = [line for line in lines.values() if line.get_color() == drawing.GREY]
        drawing.legend(axes, named | ({f"{len(grey)} more": grey[0]} if grey else {}))

    def _whole(self, board: Board, *conditions: Condition) -> list[str]:
        return [label for label in board.labels if all(self.score(place, label).is_whole for place in conditions)]

    def _plot(self, axes: Axes, title: str, board: Board, conditions: Sequence[Condition], note: str) -> Plot:
        title += self.suffixes[board] + (" (oracle)" if self.view.rule.name == "oracle" else "")
        weights = "EMA weights." if self.view.main_weights == "ema" else ""
        sentences = [note, summary(conditions, self.view), weights, *cautions([board], self.view)]
        figure = axes.get_figure()
        assert isinstance(figure, Figure)
        caption = without_folders(" ".join(filter(None, sentences)))
        return Plot(without_folders(title), caption, figure, [condition.first for condition in conditions])

    def differences(self, board: Board, condition: Condition) -> Iterator[Plot]:
        baseline, labels = self._baseline(board), self._whole(board, condition)
        if baseline is None or baseline not in labels or len(labels) < 2:
            return
        entries = {label: self.score(condition, label) for label in labels}
        gaps = Comparison(entries, self.view.interval).against(baseline)
        coverage = Coverage(entries.values(), self.view.interval)
        if not (ordered := [label for label in gaps if label != baseline]):
            return
        axes = drawing.new_axes(len(ordered))
        axes.axvspan(-EQUIVALENT, EQUIVALENT, color="0.93", linewidth=0, zorder=0)
        axes.axvline(0, color="0.3", linewidth=0.6)
        for place, label in enumerate(ordered):
            gap = gaps[label]
            colour = {"better": drawing.COLOURS[0], "worse": drawing.COLOURS[1]}.get(gap.verdict, "0.45")
            face = colour if gap.distinct else "white"
            axes.errorbar(gap.mean, place, xerr=gap.margin, fmt="o", color=colour, markerfacecolor=face, elinewidth=0.9)
        drawing.name_rows(axes, list(map(self._name, ordered)))
        axes.set_xlabel(f"{self.quantity} minus {self._name(baseline)}")
        note = (
            f"Simultaneous {CONFIDENCE:.0%} intervals over {coverage.over}. A filled dot is better or worse than "
            f"{self._name(baseline)}{coverage.proviso}; the grey band is ±{EQUIVALENT}."
        )
        yield self._plot(axes, f"Differences from {self._name(baseline)} on {condition.name}", board, [condition], note)

    def proportions(self, board: Board, condition: Condition) -> Iterator[Plot]:
        if not (board.by_proportion and len(board.conditions) > 1 and condition is board.conditions[0]):
            return
        axes, lines = drawing.new_axes(), {}
        shares = [100 * (column.first.setting.proportion or 0) for column in board.conditions]
        for label, look in self._looks(board.conditions).items():
            entries = [self.score(column, label) for column in board.conditions]
            if any(entry.is_whole for entry in entries):
                lines[label] = drawing.band(axes, shares, entries, look)
        if not lines:
            return
        axes.set(xlabel="Proportion (%)", ylabel=self.quantity, xticks=shares)
        self._legend(axes, lines)
        title = f"{self.view.main_metric} by proportion on {subject_of([board])}"
        yield self._plot(axes, title, board, board.conditions, f"{_BANDS} A gap is an incomplete result.")

    def against_partial(self, board: Board, bdl: Condition) -> Iterator[Plot]:
        """Beside the proportion that knows most nearly as many labels."""
        alike = [other for other in self.conditions if training_key(other.first) == training_key(bdl.first)]
        partials = [other for other in alike if other.first.setting.name == "partial"]
        partial = min(partials, key=lambda other: abs(other.known_share - bdl.known_share), default=None)
        if board.first.setting.name != "bdl" or partial is None or not (labels := self._whole(board, bdl, partial)):
            return
        labels.sort(key=lambda label: -self.score(bdl, label).mean)
        axes, dots = drawing.new_axes(len(labels) + 1), {}
        for side, condition in enumerate((bdl, partial)):
            means, spreads = drawing.moments([self.score(condition, label) for label in labels])
            name = f"{capitalised(condition.head[1])}, {condition.known_share:.0%}"
            dots[name] = axes.errorbar(means, range(len(labels)), xerr=spreads, linestyle="", **drawing.look(side))
        drawing.name_rows(axes, list(map(self._name, labels)))
        axes.set_xlabel(self.quantity)
        drawing.legend(axes, dots)
        title = f"Block-diagonal against partial labels on {bdl.head[0]}"
        yield self._plot(axes, title, board, [bdl, partial], "Whiskers: ± one standard deviation over seeds.")

    def curves(self, board: Board, condition: Condition) -> Iterator[Plot]:
        def scores(record: Result) -> dict[int, float | None]:
            evaluations = (item for item in record.evaluations if item.weights == self.view.main_weights)
            return {item.epoch: item.test["mAP"] for item in evaluations}

        if axes := self._by_epoch(condition, scores):
            axes.set_ylabel(self._quantity("mAP"))
            is_dashed = any(line.is_dashed() for line in axes.lines)
            note = f"{_BANDS} A dashed line is a method that takes no gradient step." if is_dashed else _BANDS
            yield self._plot(axes, f"Learning curves on {condition.name}", board, [condition], note)

    def losses(self, board: Board, condition: Condition) -> Iterator[Plot]:
        def losses(record: Result) -> dict[int, float | None]:
            return {} if record.is_solved else {epoch["epoch"]: epoch["loss"] for epoch in record.epochs}

        if axes := self._by_epoch(condition, losses):
            axes.set_ylabel("Training loss")
            if drawing.spans_decades([value for line in axes.lines for value in np.asarray(line.get_ydata())]):
                drawing.logarithmic(axes, "y")
            note = f"{_BANDS} Losses keep their own scales, and do not compare."
            yield self._plot(axes, f"Losses on {condition.name}", board, [condition], note)

    def scalars(self, board: Board, condition: Condition) -> Iterator[Plot]:
        """What methods reported."""

        def values(name: str, record: Result) -> dict[int, float | None]:
            return {epoch["epoch"]: epoch.get("scalars", {}).get(name) for epoch in record.epochs}

        epochs = (epoch for record in condition.records for epoch in record.epochs)
        for name in sorted({name for epoch in epochs for name in epoch.get("scalars", {})}):
            if axes := self._by_epoch(condition, functools.partial(values, name)):
                axes.set_ylabel(name)
                yield self._plot(axes, f"Reported {name} on {condition.name}", board, [condition], _BANDS)

    def _by_epoch(self, condition: Condition, values_of: Callable[[Result], Mapping[int, Any]]) -> Axes | None:
        """None unless some method has values at two epochs."""
        looks = self._looks([condition])
        rows = {label: entry.records for label in looks if (entry := self.score(condition, label)).is_whole}
        curves = {label: _curve(records, values_of) for label, records in rows.items()}
        if not any(len(curve) > 1 for curve in curves.values()):
            return None
        axes, lines = drawing.new_axes(), {}
        epochs = [epoch for curve in curves.values() for epoch in curve]
        for label, curve in curves.items():
            entries = list(curve.values())
            if len(entries) == 1 and rows[label][0].is_solved:
                lines[label] = drawing.band(axes, [min(epochs), max(epochs)], entries * 2, looks[label] | {"ls": "--"})
            elif entries:
                lines[label] = drawing.band(axes, list(curve), entries, looks[label])
        axes.set_xlabel("Epoch, from 0")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        self._legend(axes, lines)
        return axes

    def classes(self, board: Board, condition: Condition) -> Iterator[Plot]:
        baseline, whole, looks = self._baseline(board), self._whole(board, condition), self._looks([condition])
        coloured = [label for label, look in looks.items() if look["color"] != drawing.GREY]
        labels = [label for label in coloured if label in whole and label != baseline]
        if baseline is None or baseline not in whole or not labels or condition.first.pack:
            return
        try:
            names = stored_classes(self.score(condition, baseline).records[0])[0]
            base = self._class_precisions(condition, baseline)
            gaps = {label: self._class_precisions(condition, label) - base for label in labels}
        except InputError as error:
            warn(f"No plot of the classes of {condition.title}: {error}")
            return
        mean = np.mean(list(gaps.values()), axis=0)
        order, note = np.argsort(-mean)[: np.isfinite(mean).sum()], "Means over seeds."
        if len(order) > _MOST_CLASSES:
            note += f" Of {len(order):,} classes that can be scored, those that gain most and those that gain least."
            order = np.concatenate([order[: _MOST_CLASSES // 2], order[-_MOST_CLASSES // 2 :]])
        axes = drawing.new_axes(len(order) + 1)
        axes.axvline(0, color="0.3", linewidth=0.6)
        dots = {
            label: axes.plot(gap[order], range(len(order)), linestyle="", **looks[label])[0]
            for label, gap in gaps.items()
        }
        drawing.name_rows(axes, [names[column] for column in order])
        axes.set_xlabel(f"{self._quantity('AP')} minus {self._name(baseline)}")
        self._legend(axes, dots)
        yield self._plot(axes, f"Classes against {self._name(baseline)} on {condition.name}", board, [condition], note)

    def _class_precisions(self, condition: Condition, label: str) -> np.ndarray:
        picks = condition.picks(label, self.view.rule, self.view.main_weights).values()
        return 100 * np.mean([average_precision(*stored_split(*pick, "test")) for pick in picks], axis=0)

    def sweeps(self, board: Board, condition: Condition) -> Iterator[Plot]:
        for method, points in swept_points(condition, self.view).items():
            for name in points[0][0]:
                axes = draw_sweep(name, points)
                axes.set_ylabel(self._quantity("mAP"))
                note = "Means over seeds; a value picked by these test scores is an oracle choice."
                yield self._plot(axes, f"Sweep of {name} for {method} on {condition.name}", board, [condition], note)
