"""A caption in about 60 words: the data, the labels known, the model, the seeds, the tuning and the marks."""

from collections.abc import Sequence

from plbench.base.console import count
from plbench.results.schema import Result
from plbench.results.titles import backbone_title

from ..conditions import Condition, in_words
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from ..statistics.verdicts import INTERVALS
from .model import ReportOptions, Row, without_common_parts


def summary(
    conditions: Sequence[Condition], view: ReportOptions, rows: Sequence[Row] = (), with_threshold: bool = False
) -> str:
    records = [record for condition in conditions for record in condition.records]
    sentences = [
        _data(conditions),
        _model(records),
        _selection(view, rows, with_threshold),
        _seeds_and_tuning(conditions, rows),
        marks(rows, view),
    ]
    return " ".join(filter(None, sentences))


def _data(conditions: Sequence[Condition]) -> str:
    shares: dict[tuple[str, str], list[float]] = {}
    for condition in conditions:
        shares.setdefault(condition.head[:2], []).append(condition.known_share)
    known = [
        _span([f"{100 * share:.2g}" if share < 0.995 else "100" for share in sorted(own)]) + "%"
        for own in shares.values()
    ]
    if len(shares) > 1:
        places = without_common_parts(list(shares))
        known = [f"{share} ({', '.join(place)})" for share, place in zip(known, places, strict=True)]
    labels = f"{in_words(known)} of training labels known"
    if len({dataset for dataset, _ in shares}) > 1:
        return f"{labels}."
    dataset = conditions[0].first.dataset
    sizes = f"{dataset.train_images:,} training and {dataset.test_images:,} test images, {dataset.classes:,} classes"
    return f"{sizes}; {labels}."


def _span(ordered: Sequence[object]) -> str:
    return f"{ordered[0]}" if ordered[0] == ordered[-1] else f"{ordered[0]}–{ordered[-1]}"


def _model(records: Sequence[Result]) -> str:
    def training(record: Result) -> str:
        freeze, is_pretrained = record.recipe.values["freeze"], record.backbone.weights_hash != "none"
        if freeze == "all":
            return "frozen" if is_pretrained else "untrained and frozen"
        return "fine-tuned" if is_pretrained else "trained from scratch" if freeze == "none" else "not pretrained"

    backbones = in_words(map(backbone_title, dict.fromkeys(record.backbone.name for record in records)))
    epochs = sorted({record.recipe.shared_values["epochs"] for record in records})
    length = count(epochs[0], "epoch") if len(epochs) == 1 else f"{_span(epochs)} epochs"
    if backbones == "features":
        return f"The data's own features, {length}."
    return f"{backbones}, {in_words(map(training, records))}, {length}."


def _selection(view: ReportOptions, rows: Sequence[Row], with_threshold: bool) -> str:
    parts = ["Epoch chosen on the test split" if view.rule.split == "test" else view.rule.caption]
    if {row.weights for row in rows if not row.is_quoted} == {"ema"}:
        parts.append("EMA weights")
    if with_threshold:
        parts.append("F1 at fitted thresholds" if isinstance(view.threshold, str) else f"F1 at {view.threshold}")
    return f"{', '.join(parts)}."


def _seeds_and_tuning(conditions: Sequence[Condition], rows: Sequence[Row]) -> str:
    counts = sorted({len(condition.seeds) for condition in conditions})
    has_spread = any(entry.spread is not None for row in rows for entry in row.entries)
    seeds = "One seed" if counts == [1] else f"{'Mean ± s.d. over ' if has_spread else ''}{_span(counts)} seeds"
    tunings = [record.tuning for condition in conditions for record in condition.records if record.tuning]
    if tunings:
        budgets = sorted({tuning.trials for tuning in tunings if tuning.trials})
        return (
            f"{seeds}; tuned on validation with {_span(budgets)} trials." if budgets else f"{seeds}; tuned elsewhere."
        )
    trials = sorted({len(own) for condition in conditions for row in condition.trials.values() for own in row.values()})
    if trials != [1]:
        return f"{seeds}; best of {_span(trials)} trials for each seed."
    return f"{seeds}; no tuning."


def marks(rows: Sequence[Row], view: ReportOptions) -> str:
    entries = [entry for row in rows for entry in row.entries]
    if not any(entry.rank for entry in entries):
        return ""
    is_mixed = len({row.weights for row in rows if not row.is_quoted}) > 1
    best = f"Best in bold, second underlined{'; EMA is ranked apart' if is_mixed else ''}."
    if not (verdicts := {entry.verdict for entry in entries if entry.from_best}):
        return best
    meanings = {"equivalent": f"≈ (within ±{EQUIVALENT})", "undecided": "? (undecided)"}
    exceptions = " or ".join(meaning for verdict, meaning in meanings.items() if verdict in verdicts)
    level = f"{CONFIDENCE:.0%} intervals over {INTERVALS[view.interval or 'seeds']}"
    worse = f"rivals not marked {exceptions}" if exceptions else "all rivals"
    return f"{best} By {level}, {worse} are worse than the best."
