"""The table of differences from a baseline, and that of average ranks."""

import dataclasses
from collections.abc import Callable, Sequence

from plbench.results.comparability import protocol_key
from plbench.results.titles import backbone_title

from ..comparison import NO_INTERVAL, Comparison, Coverage
from ..conditions import Board, Condition, conditions_of, in_words, method_of
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from .captions import cautions, describe_training, summary
from .model import Entry, ReportOptions, Row, Table
from .pivot import minus, score


def difference_table(
    scores: Table,
    is_baseline: Callable[[Row], bool],
    boards: Sequence[Board],
    view: ReportOptions,
    metrics: Sequence[str],
) -> Table:
    """A table of scores, with each row minus the baseline's of its section and weights. The caller names it."""
    rows = []
    for base in filter(is_baseline, scores.rows):
        alike = [row for row in scores.rows if (row.section, row.weights) == (base.section, base.weights)]
        rows += _minus_baseline([row for row in alike if any(entry.peers for entry in row.entries)], base, view)
    entries = [entry for row in rows for entry in row.entries]
    gaps, coverage = [entry.difference for entry in entries], Coverage(entries, view.interval)
    lead, sentences = f"{NO_INTERVAL} Run more --seeds, or use --interval images.", []
    if any(gaps):
        lead = (
            f"{CONFIDENCE:.0%} intervals over {coverage.over}, simultaneous in each column. Better or worse, in bold, "
            f"if the interval leaves out 0; equivalent if it lies within ±{EQUIVALENT}{coverage.proviso}."
        )
        sentences = ["The intervals are paired, with Šidák's correction.", *coverage.sentences(gaps)]
    sentences += [lead, "EMA is compared with EMA.", f"{view.rule.caption}.", *cautions(boards, view)]
    setup = summary(conditions_of(boards), view, rows, metrics)
    return dataclasses.replace(scores, rows=rows, caption=list(dict.fromkeys(sentences)), summary=f"{setup} {lead}")


def _minus_baseline(rows: Sequence[Row], base: Row, view: ReportOptions) -> list[Row]:
    others = [row for row in rows if row is not base]
    differences = [dataclasses.replace(row, entries=[], method=next(iter(row.methods), None)) for row in others]
    for place, subtracted in enumerate(base.entries):
        peers = {row.label: row.entries[place] for row in rows if row.entries[place].peers == subtracted.peers}
        gaps = Comparison(peers, view.interval).against(base.label) if subtracted.peers else {}
        for row, difference in zip(others, differences, strict=True):
            entry = row.entries[place]
            if entry.text or not entry.values:
                difference.entries.append(Entry(text=entry.text))
            elif subtracted.text:
                difference.entries.append(Entry(text=f"baseline: {subtracted.text}"))
            elif not subtracted.peers or row.label not in peers:
                difference.entries.append(Entry(text="not compared"))
            else:
                difference.entries.append(dataclasses.replace(minus(entry, subtracted), difference=gaps.get(row.label)))
    return differences


def rank_tables(boards: Sequence[Board], view: ReportOptions) -> list[Table]:
    """Average ranks over the conditions that were trained alike."""
    alike: dict[str, list[Condition]] = {}
    for condition in conditions_of(boards):
        alike.setdefault(protocol_key(condition.first), []).append(condition)
    return [table for conditions in alike.values() if (table := _rank_table(conditions, view))]


def _rank_table(conditions: Sequence[Condition], view: ReportOptions) -> Table | None:
    labels = sorted({label for condition in conditions for label in condition.trials})
    comparisons = [Comparison({label: score([condition], label, view) for label in labels}) for condition in conditions]
    whole = [label for label in labels if all(label in comparison.ranked for comparison in comparisons)]
    if len(conditions) < 2 or len(whole) < 2:
        return None
    from scipy.stats import rankdata

    negated = [[-comparison.entries[label].mean for label in whole] for comparison in comparisons]
    ranks = rankdata(negated, axis=1).mean(axis=0)  # ties share their ranks
    texts = {label: f"{rank:.2f}" for rank, label in sorted(zip(ranks, whole, strict=True))}
    texts |= {label: "incomplete" for label in labels if label not in whole}
    rows = [
        Row(label, view.main_weights, [Entry(text=text)], method=method_of(conditions, label))
        for label, text in texts.items()
    ]
    basis = f"{view.main_metric} of the {'EMA' if view.main_weights == 'ema' else 'raw'} weights, 1 the best"
    sentences = [
        f"Ranked by mean {basis}, in: {'; '.join(condition.title for condition in conditions)}.",
        describe_training(conditions[0].first),
        f"{view.rule.caption}.",
    ]
    lead = f"By {basis}, over: {'; '.join(condition.name for condition in conditions)}."
    title, backbone = f"Average rank over {len(conditions)} conditions", conditions[0].first.backbone.name
    name = f"{title} on {in_words(condition.head[0] for condition in conditions)} ({backbone_title(backbone)})"
    return Table(title, ["Average rank"], rows, sentences, name=name, summary=lead)
