"""Plots of the same boards as the tables, as PNG and PDF."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from plbench.base.console import warn
from plbench.base.errors import InputError
from plbench.base.files import check_replaceable, is_plot, output_file
from plbench.base.hashing import digest
from plbench.results.comparability import training_key
from plbench.results.metrics import average_precision
from plbench.results.schema import Record
from plbench.results.score_files import stored_classes, stored_split

from .apart import name_differences
from .captions import describe_training
from .conditions import Board, Condition, arrange
from .model import Entry, ReportOptions, slug
from .report import baseline_row
from .tables import map_entry

_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a name is text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "font.size": 9,
    "pdf.fonttype": 42,
}
_MOST_NAMED_CLASSES = 100
_PLOTS = ("against_partial", "sweeps", "curves", "classes")
"""Those of one condition, as methods of the painter."""
Plot = tuple[str, Figure]
"""With its title."""


def write_plots(
    records: Sequence[Record],
    view: ReportOptions,
    folder: Path,
    kinds: Sequence[str] = ("png", "pdf"),
    only: Sequence[str] = _PLOTS,
) -> list[Path]:
    """Every plot that the records allow, as a file of each kind."""
    paths = []
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for title, figure in draw_plots(records, view, only):
            name = slug(title)[:120]
            name += f"-{digest(title)[:6]}" * (folder / f"{name}.{kinds[0]}" in paths)
            for kind in kinds:
                paths.append(folder / f"{name}.{kind}")
                check_replaceable(paths[-1], "a plot", is_plot, "--plots")
                with output_file(paths[-1]) as file:
                    figure.savefig(
                        file, format=kind, dpi=150, metadata={"CreationDate": None} if kind == "pdf" else None
                    )
    return paths


def draw_plots(records: Sequence[Record], view: ReportOptions, only: Sequence[str] = _PLOTS) -> Iterator[Plot]:
    boards = arrange(records, view.rule)
    painter = _Painter(boards, view)
    for board in boards:
        yield from painter.proportions(board)
        for condition in board.conditions:
            for name in only:
                yield from getattr(painter, name)(board, condition)


class _Painter:
    def __init__(self, boards: Sequence[Board], view: ReportOptions) -> None:
        self.boards, self.view = boards, view
        self.suffixes = {board: suffix for board, (suffix, _) in zip(boards, name_differences(boards), strict=True)}
        labels = sorted({label for board in boards for label in board.labels})
        # A method looks the same in every plot.
        self.looks: dict[str, dict[str, Any]] = {
            label: {"color": f"C{place % 10}", "marker": "osD^v"[place // 10 % 5]} for place, label in enumerate(labels)
        }

    def _figure(
        self, title: str, board: Board, note: str, panels: int = 1, width: float = 7.5
    ) -> tuple[Plot, list[Axes]]:
        title += self.suffixes[board] + " (oracle)" * (self.view.rule.name == "oracle")
        figure = Figure(figsize=(width, 4.6), layout="constrained")
        figure.suptitle(textwrap.fill(title, int(11 * width)), fontsize=11)
        note = f"{describe_training(board.first)} Raw weights. {note}"
        figure.supxlabel(textwrap.fill(note, int(16 * width)), fontsize=7.5, color="0.35")
        return (title, figure), list(figure.subplots(1, panels, squeeze=False)[0])

    def _score(self, condition: Condition, label: str) -> Entry:
        return map_entry(condition, label, "raw", self.view)

    def proportions(self, board: Board) -> Iterator[Plot]:
        scores = {label: [self._score(own, label) for own in board.conditions] for label in board.labels}
        scores = {label: own for label, own in scores.items() if any(entry.is_whole for entry in own)}
        if not (board.by_proportion and len(board.conditions) > 1 and scores):
            return
        note = f"{self.view.rule.caption}. Bands: ± one standard deviation over seeds. A gap is an incomplete result."
        plot, (axes,) = self._figure(f"mAP by proportion: {board.title}", board, note)
        shares = [100 * (own.first.setting.proportion or 0) for own in board.conditions]
        lines = {label: _band(axes, shares, *_moments(own), self.looks[label]) for label, own in scores.items()}
        axes.set(xlabel="proportion (%)", ylabel="test mAP", xticks=shares)
        _legend(axes, lines)
        yield plot

    def against_partial(self, board: Board, bdl: Condition) -> Iterator[Plot]:
        """Beside the proportion that knows most nearly as many labels."""
        if board.first.setting.name != "bdl":
            return
        partials = [
            own
            for other in self.boards
            if other.first.setting.name == "partial" and training_key(other.first) == training_key(bdl.first)
            for own in other.conditions
        ]
        partial = min(partials, key=lambda own: abs(own.known_share - bdl.known_share), default=None)
        if partial is None:
            return
        pair = partial, bdl
        labels = [label for label in board.labels if all(self._score(own, label).is_whole for own in pair)]
        if not labels:
            return
        note = f"{self.view.rule.caption}. Whiskers: ± one standard deviation over seeds."
        title = f"bdl against partial: {bdl.first.dataset.name}"
        plot, (axes,) = self._figure(title, board, note, width=max(7.5, 2.5 + 0.6 * len(labels)))
        bars = {}
        for side, own in enumerate(pair):
            means, spreads = _moments([self._score(own, label) for label in labels])
            name = f"{own.first.setting.name}, {own.known_share:.1%} known"
            places = np.arange(len(labels)) + 0.4 * side - 0.2
            bars[name] = axes.bar(places, means, 0.38, yerr=spreads if spreads.any() else None, color=f"C{side}")
            axes.bar_label(bars[name], fmt="%.1f", fontsize=7)
        axes.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
        axes.set_ylabel("test mAP")
        axes.grid(axis="x", visible=False)
        _legend(axes, bars)
        yield plot

    def sweeps(self, board: Board, condition: Condition) -> Iterator[Plot]:
        """A panel for each number that varies among one method's cells."""
        by_method: dict[str, dict[tuple[Any, ...], dict[int, float]]] = {}
        for record in condition.records:
            evaluation = self.view.rule.epoch(record.evaluations, "raw")
            if evaluation and (score := evaluation.test["mAP"]) is not None:
                values = {**record.recipe.values, **record.method.changed, **record.method.options}
                point = tuple((name, own if isinstance(own, int | float) else str(own)) for name, own in values.items())
                points = by_method.setdefault(record.method.name, {})
                points.setdefault(point, {})[record.seed] = score
        for method, found in sorted(by_method.items()):
            points = {point: scores for point, scores in found.items() if scores.keys() == condition.seeds}
            # Each seed draws its own trials, so those are shown one by one.
            drawn = any(any(own.tuned.values()) for own in condition.records if own.method.name == method)
            points = found if drawn else points
            tried = [dict(point) for point in points]
            names = dict.fromkeys(name for own in tried for name in own)
            tried = [{name: own.get(name, "default") for name in names} for own in tried]
            varied = [name for name in names if len({own[name] for own in tried}) > 1]
            if not varied:
                continue
            note = (
                f"{self.view.rule.caption}. Means over seeds; a value picked by these test scores is an oracle choice."
            )
            title = f"Sweep of {method}: {condition.title}"
            plot, panels = self._figure(title, board, note, len(varied), max(7.5, 4 * len(varied)))
            for axes, name in zip(panels, varied, strict=True):
                _sweep(axes, name, varied, list(zip(tried, map(Entry, points.values()), strict=True)))
            yield plot

    def curves(self, board: Board, condition: Condition) -> Iterator[Plot]:
        picks = {label: condition.picks(label, self.view.rule, "raw") for label in board.labels}
        if not (picks := {label: own for label, own in picks.items() if self._score(condition, label).is_whole}):
            return
        note = "Bands: ± one standard deviation over seeds. Losses keep their own scales, and do not compare."
        plot, (left, right) = self._figure(f"Learning curves: {condition.title}", board, note, panels=2, width=10)
        lines = {}
        for label, own in picks.items():
            losses: dict[int, dict[int, float]] = {}
            scores: dict[int, dict[int, float]] = {}
            for seed, (record, _) in own.items():
                for epoch in record.epochs:
                    losses.setdefault(epoch["epoch"], {})[seed] = math.nan if epoch["loss"] is None else epoch["loss"]
                for item in record.evaluations:
                    if item.weights == "raw":
                        scores.setdefault(item.epoch, {})[seed] = item.test["mAP"] or math.nan
            for axes, curve in ((left, losses), (right, scores)):
                epochs = sorted(epoch for epoch in curve if len(curve[epoch]) == len(own))
                means, spreads = _moments([Entry(curve[epoch]) for epoch in epochs])
                lines[label] = _band(axes, epochs, means, spreads, {**self.looks[label], "markersize": 3})
        left.set(xlabel="epoch", ylabel="training loss")
        right.set(xlabel="epoch", ylabel="test mAP")
        _log_if_wide(left, "y", [value for line in left.lines for value in np.asarray(line.get_ydata())])
        for axes in (left, right):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _legend(right, lines)
        yield plot

    def classes(self, board: Board, condition: Condition) -> Iterator[Plot]:
        labels = [label for label in board.labels if self._score(condition, label).is_whole]
        if self.view.baseline:
            baseline = baseline_row(board, self.view.baseline)
        else:
            baseline = "an" if "an" in labels else min(labels, default=None)
        if len(labels) < 2 or baseline is None or baseline not in labels:
            return
        try:
            names = stored_classes(self._score(condition, baseline).records[0])[0]
            precisions = {label: self._class_precisions(condition, label) for label in labels}
        except InputError as error:
            warn(f"No plot of the classes of {condition.title}: {error}")
            return
        gaps = {label: own - precisions[baseline] for label, own in precisions.items() if label != baseline}
        mean = np.mean(list(gaps.values()), axis=0)
        order = np.argsort(-mean)[: np.isfinite(mean).sum()]
        named = len(order) <= _MOST_NAMED_CLASSES
        note = f"{self.view.rule.caption}. Means over seeds. Classes that cannot be scored are left out."
        title = f"Classes against {baseline}: {condition.title}"
        plot, (axes,) = self._figure(title, board, note, width=max(7.5, 2.5 + 0.13 * len(order)) if named else 10)
        axes.axhline(0, color="0.3", linewidth=0.8)
        dots = {
            label: axes.plot(own[order], linestyle="", markersize=4 if named else 1.5, **self.looks[label])[0]
            for label, own in gaps.items()
        }
        if named:
            axes.set_xticks(range(len(order)), [names[column][:28] for column in order], rotation=90, fontsize=7)
        axes.set(xlabel="class, by mean difference", ylabel=f"AP minus that of {baseline}")
        _legend(axes, dots)
        yield plot

    def _class_precisions(self, condition: Condition, label: str) -> np.ndarray:
        splits = (stored_split(*pick, "test") for pick in condition.picks(label, self.view.rule, "raw").values())
        return 100 * np.mean([average_precision(*split) for split in splits], axis=0)


def _moments(entries: Sequence[Entry]) -> tuple[np.ndarray, np.ndarray]:
    means = [entry.mean if entry.is_whole else math.nan for entry in entries]
    return np.array(means), np.array([entry.spread or 0.0 for entry in entries])


def _band(axes: Axes, places: Sequence[Any], means: np.ndarray, spreads: np.ndarray, look: dict[str, Any]) -> Any:
    axes.fill_between(places, means - spreads, means + spreads, color=look["color"], alpha=0.15, linewidth=0)
    return axes.plot(places, means, **look)[0]


def _sweep(axes: Axes, name: str, varied: Sequence[str], points: Sequence[tuple[dict[str, Any], Entry]]) -> None:
    """A line through the points that differ in `name` alone. Random trials have none such, and are dots."""
    numeric = not any(isinstance(values[name], str | bool) for values, _ in points)
    groups: dict[str, list[tuple[Any, Entry]]] = {}
    for values, entry in points:
        others = ", ".join(f"{other}={values[other]}" for other in varied if other != name)
        groups.setdefault(others, []).append((values[name] if numeric else str(values[name]), entry))
    lines: dict[str, Any] = {}
    for others, group in groups.items():
        if len(group) > 1:
            places, entries = zip(*sorted(group, key=lambda point: point[0]), strict=True)
            lines[others] = _band(axes, places, *_moments(entries), {"color": f"C{len(lines) % 10}", "marker": "o"})
    if not lines:
        dots = [group[0] for group in groups.values()]
        axes.plot([place for place, _ in dots], [entry.mean for _, entry in dots], "o")
    if numeric:
        _log_if_wide(axes, "x", [values[name] for values, _ in points])
    axes.set(xlabel=name, ylabel="test mAP")
    if lines and len(varied) > 1:
        axes.legend(lines.values(), lines, fontsize=7)


def _log_if_wide(axes: Axes, side: str, values: Sequence[float]) -> None:
    if values and min(values) > 0 and max(values) / min(values) >= 100:
        axes.set(**{f"{side}scale": "log"})
        # The usual labels of a logarithmic axis are formulas, which are switched off.
        axis = axes.xaxis if side == "x" else axes.yaxis
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def _legend(axes: Axes, artists: dict[str, Any]) -> None:
    # With a space before it, a name that starts with an underscore is not taken for a hidden one.
    names = [f" {name}" for name in artists]
    axes.legend(artists.values(), names, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + (len(names) - 1) // 18)
