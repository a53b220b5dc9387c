"""How plots look: one column of a paper wide, in type that stays legible there, with a few methods in colour."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from ..entries import Entry

COLUMN_INCHES = 3.25
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's, which readers with colour blindness can tell apart."""
GREY = "0.72"
_MARKERS = "osD^vPX*"
"""One more than there are colours, so that a repeated colour has another marker."""
_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a name is text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "grid.color": "0.92",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "lines.markersize": 3.2,
    "lines.linewidth": 1.1,
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "pdf.fonttype": 42,
    "svg.hashsalt": "plbench",  # so that a page is the same each time
}
_LONGEST_NAME, _MOST_MARKERS = 26, 10
# A folder's name may hold spaces, but no flag and no punctuation that would end a path in a sentence or a command.
_WORD = r"""[^\s/'",;=()]+"""
_FOLDERS = re.compile(rf"""(?<=[\s='"(\[])~?/(?:{_WORD}(?: (?!-){_WORD})*/)+""")


def without_folders(text: str) -> str:
    """Plots and pages are shared, so `file=/home/me/list.txt` becomes `file=list.txt`. A class like /m/01g317 stays."""
    return _FOLDERS.sub("", text)


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_axes(height: float = 2.5, **properties: Any) -> Axes:
    return Figure(figsize=(COLUMN_INCHES, height), layout="constrained").add_subplot(**properties)


def named_rows(names: Sequence[str], **properties: Any) -> Axes:
    """From the top down, and as high as they need."""
    axes = new_axes(max(0.875 + 0.125 * len(names), 1.2), ylim=(len(names) - 0.4, -0.6), **properties)
    axes.set_yticks(range(len(names)), _shortened(names))
    axes.tick_params(axis="y", length=0)
    return axes


def look(place: int | None) -> dict[str, Any]:
    """Of a highlighted method, or with None of the rest."""
    if place is None:
        return {"color": GREY, "marker": ".", "linewidth": 0.6, "zorder": 1.5}
    return {"color": COLOURS[place % len(COLOURS)], "marker": _MARKERS[place % len(_MARKERS)]}


def moments(entries: Sequence[Entry]) -> tuple[np.ndarray, np.ndarray]:
    """Means and standard deviations. An incomplete entry is a gap."""
    means = [entry.mean if entry.is_whole else math.nan for entry in entries]
    return np.array(means), np.array([entry.spread or 0.0 for entry in entries])


def band(axes: Axes, places: Sequence[Any], entries: Sequence[Entry], style: Mapping[str, Any]) -> Any:
    """A line through the means. A point with a gap on both sides has no line, so it always gets a marker."""
    means, spreads = moments(entries)
    is_drawn = np.pad(np.isfinite(means), 1)
    is_marked = ~is_drawn[:-2] & ~is_drawn[2:]
    if style["color"] != GREY:
        axes.fill_between(places, means - spreads, means + spreads, color=style["color"], alpha=0.15, linewidth=0)
        is_marked[:: -math.ceil(len(means) / _MOST_MARKERS)] = True
    return axes.plot(places, means, markevery=is_marked.tolist(), **style)[0]


def _shortened(names: Iterable[str]) -> list[str]:
    """In the middle, since rows of one method differ at the end. They stay whole if two would look alike."""
    whole, half = list(map(without_folders, names)), _LONGEST_NAME // 2
    short = [name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}" for name in whole]
    return short if len(set(short)) == len(short) else whole


def logarithmic(axes: Axes, side: str) -> None:
    axes.set(**{f"{side}scale": "log"})
    # The usual labels of a logarithmic axis are formulas, which are switched off.
    axis = axes.xaxis if side == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high / low > 200 else (1, 2, 5), numticks=6))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def spans_decades(values: Sequence[float]) -> bool:
    return 0 < 100 * min(values) <= max(values)


def legend(axes: Axes, artists: Mapping[str, Any]) -> None:
    """Above the axes, where it hides nothing. The grey lines share one entry."""
    if grey := [name for name, line in artists.items() if isinstance(line, Line2D) and line.get_color() == GREY]:
        artists = {name: artists[name] for name in artists if name not in grey} | {
            f"{len(grey)} more": artists[grey[0]]
        }
    # With a space before it, a name that starts with an underscore is not taken for a hidden one.
    names = [f" {name}" for name in _shortened(artists)]
    columns = max(1, 52 // (max(map(len, names), default=0) + 5))
    axes.figure.legend(
        artists.values(), names, loc="outside upper center", ncols=columns, columnspacing=1, handletextpad=0.2
    )
