"""A comparison as a table, and as sentences that can go into a paper."""

from plbench.base.console import count
from plbench.base.markup import escape

from ..compare import Comparison
from ..conditions import Board, in_words
from ..formats.markdown import render_markdown
from ..statistics.intervals import CONFIDENCE, EQUIVALENT, Difference
from ..statistics.verdicts import INTERVALS, describe_coverage, describe_seeds_needed
from .captions import caption
from .model import Entry, ReportOptions, Row, Table
from .summaries import summary

_MOST_SPELT_OUT = 3
"""With more rivals than this, a sentence gives their names and leaves the numbers to the table."""


def render_comparison(comparison: Comparison, metric: str, weights: str, view: ReportOptions) -> str:
    rows = []
    for label, entry in sorted(comparison.scores.items(), key=lambda item: -item[1].mean):
        gap = comparison.differences.get(label)
        texts = [f"{entry.mean - comparison.scores[comparison.against].mean:+z.2f}", "", "", "undecided"]
        if label == comparison.against:
            texts = ["", "", "", "baseline" if view.baseline else "best mean"]
        elif gap:
            texts[1:] = _interval(gap), _p_value(gap).removeprefix("= "), gap.verdict
        rows.append(
            Row(label, weights, [Entry(entry.values, records=entry.records), *(Entry(text=own) for own in texts)])
        )
    columns = [metric, f"minus {comparison.name_of(comparison.against)}", f"{CONFIDENCE:.0%} interval", "p", "verdict"]
    sentences = caption(Board([comparison.condition]), view, with_threshold=not metric.startswith("mAP"))
    if comparison.differences:
        sentences += [
            describe_coverage(view.interval or "seeds"),
            *describe_seeds_needed(comparison.differences.values()),
        ]
    lead = summary([comparison.condition], view, rows, with_threshold=not metric.startswith("mAP"))
    name = comparison.condition.name + comparison.title.removeprefix(comparison.condition.title)
    table = render_markdown([Table(comparison.title, columns, rows, sentences, name=name, summary=lead)])
    return f"{table}\n\n> {escape(statement(comparison, metric, view))}"


def statement(comparison: Comparison, metric: str, view: ReportOptions) -> str:
    against, place = comparison.name_of(comparison.against), comparison.condition.name
    if not comparison.differences:
        return f"On {place}, one seed gives no interval. Run --tune 16 --seeds 0-9, or use --interval images."
    gaps = {
        comparison.name_of(label): gap for label, gap in comparison.differences.items() if label != comparison.against
    }
    phrases = {
        "better": "better",
        "worse": "worse",
        "equivalent": f"equivalent to it within ±{EQUIVALENT}",
        "undecided": "neither shown to differ from it nor to be equivalent",
    }
    clauses = []
    for verdict, phrase in phrases.items():
        if own := sorted((label for label in gaps if gaps[label].verdict == verdict), key=lambda at: -gaps[at].mean):
            names = [f"{label} ({_numbers(gaps[label])})" if len(gaps) <= _MOST_SPELT_OUT else label for label in own]
            clauses.append(f"{in_words(names)} {'is' if len(own) == 1 else 'are'} {phrase}")
    score = f"{comparison.scores[comparison.against].mean:.2f}"
    opening = (
        f"compared with {against} ({metric} {score}),"
        if view.baseline
        else f"{against} has the best mean {metric} ({score});"
    )
    procedure = "paired, with Šidák's correction" if view.baseline else "paired multiple comparisons with the best"
    over = INTERVALS[view.interval or "seeds"]
    oracle = "; epochs chosen on the test split" if view.rule.split == "test" else ""
    return (
        f"On {place}, {opening} {'; '.join(clauses)} ({count(comparison.seeds, 'seed')}; simultaneous {CONFIDENCE:.0%} "
        f"intervals over {over} for {count(len(gaps), 'comparison')}, {procedure}{oracle})."
    )


def _interval(gap: Difference) -> str:
    return f"{gap.low:+.2f} to {'below 0' if -0.005 < gap.high < 0 else format(gap.high, '+.2f')}"


def _p_value(gap: Difference) -> str:
    return "< 0.001" if gap.p_value < 0.001 else f"= {gap.p_value:.3f}"


def _numbers(gap: Difference) -> str:
    return f"{gap.mean:+z.2f}, interval {_interval(gap)}, p {_p_value(gap)}"
