"""The main table, of methods against settings, proportions and metrics; its differences; and average ranks."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from plbench.results.comparability import protocol_key
from plbench.results.titles import backbone_title, capitalised

from ..conditions import Board, Condition, conditions_of, divided, in_words, subject_of, title_of
from ..entries import Entry
from .captions import captioned, describe_training, on_known_labels
from .model import Lead, ReportOptions, Table
from .pivot import Column, minus_baseline, pivot, ranked


def side_by_side(boards: Sequence[Board]) -> list[list[Board]]:
    """The boards of each table. A dataset's settings share one if they were trained alike."""

    def training(board: Board, condition: Condition) -> Hashable:
        record = condition.first
        return record.dataset.name, record.dataset.hash, protocol_key(record), board.each_trial

    settings: dict[Hashable, set[str]] = {}
    for board in boards:
        for condition in board.conditions:
            settings.setdefault(training(board, condition), set()).add(board.first.setting.name)
    panels: dict[Hashable, list[Board]] = {}
    earlier = Counter[Hashable]()  # two boards of one setting differ in their masks, and cannot share a table
    for board in boards:
        if all(len(settings[training(board, condition)]) == 1 for condition in board.conditions):
            panels[board] = [board]
            continue
        for conditions in board.by_dataset:
            alike, setting = training(board, conditions[0]), board.first.setting.name
            panels.setdefault((alike, earlier[alike, setting]), []).append(board.only(*conditions))
            earlier[alike, setting] += 1
    return list(panels.values())


def columns_of(boards: Sequence[Board], metrics: Sequence[str]) -> list[Column]:
    """With no `metrics`, a lone setting with no proportion has room for F1 scores, and otherwise mAP stands alone."""
    columns = []
    for board in boards:
        places = [(condition.head, [condition]) for condition in board.conditions]
        if board.by_proportion and len(places) > 1:
            places.append(((*board.conditions[0].head[:2], "Average"), board.conditions))
        has_room = len(boards) == 1 and not board.by_proportion
        for (dataset, setting, share), conditions in places:
            place = share or conditions[0].first.dataset.name
            for metric in metrics or (_headline_metrics(conditions[0]) if has_room else ["mAP"]):
                name = place if share and not metrics else f"{place} {metric}"
                columns.append(Column(name, (dataset, capitalised(setting), share, metric), board, conditions, metric))
    return columns


def _headline_metrics(condition: Condition) -> list[str]:
    """With the mAP of each group of classes, for a dataset that defines groups."""
    tests = (record.evaluations[-1].test for record in condition.records if record.evaluations)
    return ["mAP", "CF1", "OF1", *(name for name in next(tests, {}) if name.startswith("mAP "))]


def main_table(boards: Sequence[Board], view: ReportOptions) -> Table:
    """Of one board, or of several settings side by side."""
    columns, first = columns_of(boards, view.metrics), boards[0]
    metrics = view.metrics or [column.metric.partition(" ")[0] for column in columns]
    title = f"{first.title}: {in_words(metrics)} by share of labels known" if first.by_proportion else first.title
    table = pivot(title, f"{in_words(metrics)} on {subject_of(boards)}", columns, view)
    return captioned(ranked(table, view), boards, view, metrics)


def baseline_table(boards: Sequence[Board], view: ReportOptions, baseline: str) -> Table:
    metric = view.main_metric
    name = f"{metric} minus {title_of(conditions_of(boards), baseline)} on {subject_of(boards)}"
    scores = pivot(f"{boards[0].title}: {metric} minus {baseline}", name, columns_of(boards, [metric]), view)
    scores.columns = [column.removesuffix(f" {metric}") for column in scores.columns]
    return captioned(minus_baseline(scores, baseline, view), boards, view, [metric])


def rank_tables(boards: Sequence[Board], view: ReportOptions) -> Iterator[Table]:
    """Average ranks over the conditions that were trained alike."""
    from scipy.stats import rankdata

    for alike in divided(boards, protocol_key):
        conditions, backbone = conditions_of(alike), backbone_title(alike[0].first.backbone.name)
        scores = pivot("", "", columns_of(alike, [view.main_metric]), view.of())
        whole = [row for row in scores.rows if all(entry.is_whole for entry in row.entries)]
        if len(conditions) < 2 or len(whole) < 2:
            continue
        ranks = rankdata([[-entry.mean for entry in row.entries] for row in whole], axis=0).mean(axis=1)  # ties share
        in_order = sorted(zip(ranks, whole, strict=True), key=lambda pair: (pair[0], pair[1].label))
        rows = [replace(row, entries=[Entry(text=f"{rank:.2f}")]) for rank, row in in_order]
        rows += [replace(row, entries=[Entry(text="incomplete")]) for row in scores.rows if row not in whole]
        basis = f"{view.main_metric} of the {'EMA' if view.main_weights == 'ema' else 'raw'} weights, 1 the best"
        lead = Lead(f"By {basis}, over: {'; '.join(condition.name for condition in conditions)}.")
        partly = [Lead(f"{sentence}.") for sentence in on_known_labels(board.first for board in alike)]
        caption = [lead, *partly, describe_training(alike[0].first), f"{view.rule.caption}."]
        title = f"Average rank over {len(conditions)} conditions"
        name = f"{title} on {in_words(condition.head[0] for condition in conditions)} ({backbone})"
        yield Table(title, ["Average rank"], rows, caption, name=name)
