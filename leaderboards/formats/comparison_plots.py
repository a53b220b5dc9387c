"""A comparison with a baseline as a plot, each with a note on what it shows."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from plbench.results.schema import Result

from ..comparison import Comparison, Coverage
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from ..tables.variants import value_of
from . import drawing


def draw_differences(comparison: Comparison, names: Mapping[str, str], base: str, quantity: str) -> tuple[Axes, str]:
    """`names` has those of the rivals by their labels, from the top down."""
    axes = drawing.named_rows(list(names.values()), xlabel=f"{quantity} minus {base}")
    axes.axvspan(-EQUIVALENT, EQUIVALENT, color="0.93", linewidth=0, zorder=0)
    axes.axvline(0, color="0.3", linewidth=0.6)
    for place, gap in enumerate(comparison.differences[label] for label in names):
        colour = {"better": drawing.COLOURS[0], "worse": drawing.COLOURS[1]}.get(gap.verdict, "0.45")
        face = colour if gap.distinct else "white"
        reach = [[gap.mean - gap.low], [gap.high - gap.mean]]
        axes.errorbar(gap.mean, place, xerr=reach, fmt="o", color=colour, markerfacecolor=face, elinewidth=0.9)
    coverage = Coverage(comparison)
    note = (
        f"Simultaneous {CONFIDENCE:.0%} intervals over {coverage.over}. A filled dot is better or worse than "
        f"{base}{coverage.proviso}; the grey band is ±{EQUIVALENT}."
    )
    return axes, " ".join([note, *coverage.on_blanks()])


def draw_curve(comparison: Comparison, varied: str, whole: str, quantity: str) -> tuple[Axes, str]:
    """The score at each value, beside the whole method's level and its own values."""
    base = comparison.entries[comparison.against]
    labels = [label for label in comparison.entries if label in comparison.rivals]
    values = [value_of(comparison.entries[label].records[0]) for label in labels]
    is_numeric = all(type(value) in (int, float) for value in values)
    places = values if is_numeric else [drawing.without_folders(f" {value}")[1:] for value in values]
    axes = drawing.new_axes(2.1, xlabel="Learning rate" if varied == "lr" else varied, ylabel=quantity)
    means = [comparison.entries[label].mean for label in labels]
    gaps = [comparison.differences[label] for label in labels if comparison.differences]
    reach = [[gap.mean - gap.low for gap in gaps], [gap.high - gap.mean for gap in gaps]] if gaps else None
    axes.errorbar(
        places, means, yerr=reach, elinewidth=0.8, capsize=1.5, ls="-" if is_numeric else "", **drawing.look(0)
    )
    artists = {whole: axes.axhline(base.mean, color="0.3", linestyle="--", linewidth=0.8)}
    note = "Means over seeds. The dashed line is the whole method"
    if is_numeric and (own := _own_values(base.records, varied)):
        at_the_foot = axes.get_xaxis_transform()
        (ticks,) = axes.plot(own, [0.03] * len(own), "|", color=drawing.COLOURS[1], markersize=6, transform=at_the_foot)
        artists[f"Its {varied}"] = ticks
        note += f", and the ticks mark its {varied}"
        values += own
    if is_numeric and min(values) > 0 and max(values) >= 30 * min(values):
        drawing.logarithmic(axes, "x")
    drawing.legend(axes, artists)
    if not gaps:
        return axes, f"{note}."
    coverage = Coverage(comparison)
    intervals = f"simultaneous {CONFIDENCE:.0%} intervals of the paired difference from that line"
    bars = f"Bars are {intervals}, over {coverage.over}{coverage.proviso}."
    return axes, " ".join([f"{note}.", bars, *coverage.on_blanks()])


def _own_values(records: Sequence[Result], name: str) -> list[float]:
    values = ({**record.recipe.values, **record.method.options}.get(name) for record in records)
    return sorted({value for value in values if isinstance(value, int | float)})
