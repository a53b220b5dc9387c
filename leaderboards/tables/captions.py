"""What a reader must know to trust a table: a lead of about 60 words, cautions, and details."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from plbench.base.console import count
from plbench.base.errors import some
from plbench.results.layout import LABEL_COUNTS
from plbench.results.rescoring import fitting_labels
from plbench.results.schema import Result
from plbench.results.selection import PARTIAL_CRITERION, RULES, Rule
from plbench.results.titles import backbone_title, dataset_title

from ..comparison import NO_INTERVAL, Coverage
from ..conditions import Board, Condition, conditions_of, in_words, listed, seeds_in_words
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from .budgets import describe_tuning, tuning_in_short
from .model import Caution, Disclosure, Lead, ReportOptions, Table, without_common_parts

_MARKS = {
    "§": "§ uses outside pretraining.",
    "(unverified)": "Unverified: built from a description, and may differ from what its authors ran.",
    "(imported)": "Imported: another program's scores, with its own recipe and its own choice of epoch.",
}


def captioned(
    table: Table, boards: Sequence[Board], view: ReportOptions, metrics: Sequence[str] = (), within: str = "column"
) -> Table:
    """The table, with sentences on its boards, its marks and its verdicts after those that it has."""
    sentences = [*table.caption, *([summary(conditions_of(boards), view, table, metrics)] if boards else [])]
    for board in boards:
        sentences += [*describe_board(board, view, metrics), board.kept_apart]
    sentences += [Disclosure(_MARKS[mark]) for row in table.rows for mark in row.marks]
    table.caption = list(filter(None, dict.fromkeys([*sentences, *_explain_verdicts(table, within)])))  # boards repeat
    return table


def describe_board(board: Board, view: ReportOptions, metrics: Sequence[str] = ()) -> Iterator[str]:
    first, records = board.first, board.records
    yield from map(_describe_data, board.by_dataset)
    for condition in board.conditions:
        yield from map(Caution, _about_data(condition))
    if options := first.given_options("setting"):
        yield Caution(f"Setting options: {listed(options)}.")
    yield describe_training(first)
    yield from map(Disclosure, _about_imports(records))
    yield f"{seeds_in_words(record.seed for record in records).capitalize()}."
    if view.rule.split == "test":
        yield Caution(f"{view.rule.caption}.")
    yield from describe_tuning(board, view)
    if alone := sorted({f"{record.method.name} {name}" for record in records for name in record.recipe.shared}):
        yield Caution(f"Ranked together, though some recipe values were set for one method alone: {some(alone, 10)}.")
    noted = [record for record in records if record.mask.validation_note]
    is_choosing = view.rule.name == "partial-validation" or any(record.tuned for record in records)
    if noted and is_choosing and view.rule.criterion == PARTIAL_CRITERION:
        case = min(noted, key=lambda record: (record.setting.proportion or 0, record.seed))
        yield f"In choosing for {case.setting.title}, seed {case.seed}, some classes are {case.mask.validation_note}."
    if _need_threshold(metrics):
        yield f"F1 at {_threshold(view)}; CF1 is the harmonic mean of CP and CR."
    yield from _about_methods(records)
    yield from map(Caution, _mishaps(records))


def _describe_data(conditions: Sequence[Condition]) -> str:
    first = conditions[0].first
    dataset, mask = first.dataset, first.mask
    parts = [
        f"{dataset.train_images:,} training and {dataset.test_images:,} test images",
        f"{dataset.classes:,} classes",
        f"{', '.join(f'{100 * condition.known_share:.3g}%' for condition in conditions)} of training labels known",
        *([f"{mask.validation_images:,} training images held out"] if mask.validation_images else []),
        *dataset.notes,
        *mask.notes,
    ]
    if first.setting.name in ("bdl", "single-positive") and mask.images_without_positive:
        parts.append(f"{count(mask.images_without_positive, 'training image')} with no positive kept no label")
    if chance := [record.dataset.floor for record in conditions[0].records if record.dataset.floor is not None]:
        parts.append(f"chance level: class frequencies alone score {chance[0]:.2f} mAP")
    options = f"{listed(given)}; " if (given := first.given_options("dataset")) else ""
    return f"Under {first.setting.name}, {dataset.name} ({options}data {dataset.hash[:8]}): {'; '.join(parts)}."


def _about_data(condition: Condition) -> Iterator[str]:
    dataset = condition.first.dataset
    if dataset.official is False:
        yield f"This is not the official split of {dataset_title(dataset)}."
    if notes := [
        note for note in dataset.notes if not note.startswith(("not the official split", "the test rows are partly"))
    ]:
        yield f"{dataset_title(dataset)}: {'; '.join(notes)}."
    if not (dataset.test_labels.negatives and dataset.test_labels.positives):
        yield f"The test labels of {dataset.name} lack known negatives or positives, so nothing is ranked."
    yield from describe_seeds_left_out(condition.seeds_left_out)


def describe_seeds_left_out(seeds: Collection[int]) -> Iterator[str]:
    if seeds:
        which = seeds_in_words(seeds)
        yield Caution(f"Left out: {which}, which only some methods have. Name all seeds in --seeds to include them.")


def _about_imports(records: Sequence[Result]) -> Iterator[str]:
    """What was stated of each imported row, beside what the trained rows had."""
    trained = [backbone_title(record.backbone.name) for record in records if not record.method.imported]
    holds_out = any(record.mask.validation_images for record in records if not record.method.imported)
    statements: dict[str, None] = {}
    for record in records:
        if imported := record.method.imported:
            backbone = backbone_title(record.backbone.name)
            others = f", where the trained rows have {in_words(trained)}" if set(trained) - {backbone} else ""
            parts = [f"backbone {backbone}{others}", f"tuning: {imported.tuning.rstrip('.')}"]
            if imported.threshold is not None:
                parts.append(f"its scores were shifted to put its own threshold, {imported.threshold:g}, at 0.5")
            if not imported.is_mask_checked:
                parts.append("its mask was not checked")
            statements[f"{record.method.shown.title}, as stated at import: {'; '.join(parts)}."] = None
    yield from sorted(statements)
    if statements and holds_out:
        yield "The trained rows held out validation images, which an imported row may have trained on."


def describe_training(record: Result) -> str:
    if record.method.imported:
        return "No row was trained by plbench."
    recipe, backbone = record.recipe, record.backbone
    changed = {name: value for name, value in record.fixed_recipe_changes.items() if name != "backbone"}
    weights = "trained from scratch" if recipe.values["freeze"] == "none" else "untrained"
    weights = weights if backbone.weights_hash == "none" else f"weights {backbone.weights_hash[:8]}"
    network = "the dataset's own features" if backbone.name == "features" else f"{backbone.name}, {weights}"
    return f"Recipe {recipe.name}{f' with {listed(changed)}' if changed else ''}; {network}."


def _need_threshold(metrics: Iterable[str]) -> bool:
    return any(not name.startswith("mAP") and name not in LABEL_COUNTS for name in metrics)


def _threshold(view: ReportOptions) -> str:
    if not isinstance(view.threshold, str):
        return f"threshold {view.threshold}"
    labels = "clean" if fitting_labels(view.rule) == "clean_labels" else "known"
    what = "a threshold for each class with enough labels" if view.threshold == "fitted-per-class" else "one threshold"
    return f"{what}, fitted on the {labels} validation labels (n/a where these lack positives or negatives)"


def _about_methods(records: Sequence[Result]) -> Iterator[str]:
    methods = [record.method for record in records]
    if cached := sorted({method.name for method in methods if method.cached_strong_views}):
        views = count(records[0].recipe.values["cached_strong_views"], "cached strong view")
        yield Disclosure(f"Approximation: {', '.join(cached)} saw {views} of each image, not fresh ones.")
    noted: dict[str, set[str]] = {}
    for method in methods:
        for note in method.notes:
            noted.setdefault(note.rstrip("."), set()).add(method.shown.title)
    yield from (Caution(f"Note on {', '.join(sorted(names))}: {note}.") for note, names in sorted(noted.items()))


def _mishaps(records: Sequence[Result]) -> Iterator[str]:
    for status in ("failed", "declined"):
        stopped = Counter(
            f"{record.method.name} ({(record.reason or 'no reason given')[:160].rstrip('.')})"
            for record in records
            if record.status == status
        )
        if stopped:
            yield f"{count(stopped.total(), 'cell')} {status}: {some(sorted(stopped), 3)}."
    if conflicts := sorted({record.conflict for record in records if record.conflict}):
        yield f"Conflict: {some(conflicts, 3)}."
    yield from sorted({caution for record in records for caution in record.cautions})


def _explain_verdicts(table: Table, within: str) -> Iterator[str]:
    if not (comparisons := [comparison for _, comparison in table.comparisons if comparison.rivals]):
        return
    coverage, is_ranked = Coverage(*comparisons), not comparisons[0].baseline
    intervals = f"By {CONFIDENCE:.0%} intervals over {coverage.over}"
    yield from explain_blanks(coverage)
    if any(entry.rank in (1, 2) for entry in table.entries):
        apart = len({row.weights for row in table.rows if not row.is_quoted}) > 1
        yield Lead(f"Best in bold, second underlined{'; EMA is ranked apart' if apart else ''}.")
    if not coverage.differences:
        if all(len(comparison.seeds) < 2 for comparison in comparisons):
            yield NO_INTERVAL if is_ranked else Lead(NO_INTERVAL)
        return
    if not is_ranked:
        yield Lead(
            f"{intervals}, a method is better or worse (in bold) if its interval leaves out 0, and equivalent if that "
            f"lies within ±{EQUIVALENT}{coverage.proviso}."
        )
    elif verdicts := {entry.verdict for entry in table.entries if entry.difference and entry.rank != 1}:
        meanings = {"equivalent": f"≈ (within ±{EQUIVALENT})", "undecided": "? (undecided)"}
        exceptions = " or ".join(meaning for verdict, meaning in meanings.items() if verdict in verdicts)
        worse = f"rivals not marked {exceptions}" if exceptions else "all rivals"
        best = "the best" if all(comparison.leaders for comparison in comparisons) else "another"
        yield Lead(f"{intervals}, {worse} are worse than {best}{coverage.proviso}.")
    yield f"The intervals are {coverage.procedure}, and hold together in each {within}."
    yield from coverage.sentences()


def explain_blanks(coverage: Coverage) -> list[str]:
    return [*map(Disclosure, coverage.on_blanks()), *map(Caution, coverage.remedies())]


def on_known_labels(records: Iterable[Result]) -> list[str]:
    """A sentence that names scores on partly labelled test rows as that."""
    counts = (record.dataset.test_labels for record in records)
    shares = [min(99, float(f"{100 * labels.known_share:.2g}")) for labels in counts if labels.unknown]
    return [f"Test rows are partly labelled: scores are on the {_span(shares)}% of labels known"] if shares else []


def summary(
    conditions: Sequence[Condition], view: ReportOptions, table: Table | None = None, metrics: Sequence[str] = ()
) -> Lead:
    """The data, the labels known, the model, the selection, the seeds and the tuning."""
    selection = [_epoch(conditions, view.rule)]
    if table.is_all_ema if table else view.main_weights == "ema":
        selection.append("EMA weights")
    if _need_threshold(metrics):
        selection.append("F1 at fitted thresholds" if isinstance(view.threshold, str) else f"F1 at {view.threshold}")
    counts = {len(condition.seeds) for condition in conditions}
    has_spread = table and any("±" in entry.remark for entry in table.entries)
    seeds = "One seed" if counts == {1} else f"{'Mean ± s.d. over ' if has_spread else ''}{_span(counts)} seeds"
    data = _data(conditions), *on_known_labels(condition.first for condition in conditions)
    sentences = *data, _model(conditions), ", ".join(selection), f"{seeds}; {tuning_in_short(conditions)}"
    return Lead(f"{'. '.join(sentences)}.")


def _epoch(conditions: Sequence[Condition], rule: Rule) -> str:
    """A tuned cell holds out no images, so no rule on validation can choose its epoch."""
    if rule.split == "test":
        return "Epoch chosen on the test split"
    records = [record for condition in conditions for record in condition.records if not record.method.imported]
    tuned = [record for record in records if record.tuning and not record.holds_out]
    if not (tuned and rule.name == "partial-validation"):  # under `clean-validation` they have no score
        return rule.caption
    return RULES["last"].caption if len(tuned) == len(records) else f"{rule.caption} (the last for tuned methods)"


def _span(numbers: Iterable[float]) -> str:
    low, *_, high = sorted([*numbers] * 2)
    return f"{low:g}" if low == high else f"{low:g}–{high:g}"


def _data(conditions: Sequence[Condition]) -> str:
    shares: dict[tuple[str, str], list[float]] = {}
    for condition in conditions:
        shares.setdefault(condition.head[:2], []).append(float(f"{100 * condition.known_share:.2g}"))
    known = [f"{_span(per_cents)}%" for per_cents in shares.values()]
    if len(shares) > 1:
        places = without_common_parts(list(shares))
        known = [f"{share} ({', '.join(place)})" for share, place in zip(known, places, strict=True)]
    labels = f"{in_words(known)} of training labels known"
    if len({dataset for dataset, _ in shares}) > 1:
        return labels
    data = conditions[0].first.dataset
    return f"{data.train_images:,} training and {data.test_images:,} test images, {data.classes:,} classes; {labels}"


def _model(conditions: Sequence[Condition]) -> str:
    def training(record: Result) -> str:
        freeze, is_pretrained = record.recipe.values["freeze"], record.backbone.weights_hash != "none"
        if freeze == "all":
            return "frozen" if is_pretrained else "untrained and frozen"
        return "fine-tuned" if is_pretrained else "trained from scratch" if freeze == "none" else "not pretrained"

    records = [record for condition in conditions for record in condition.records if not record.method.imported]
    if not records:
        return "Imported scores"
    backbones = in_words(map(backbone_title, dict.fromkeys(record.backbone.name for record in records)))
    epochs = {record.recipe.shared_values["epochs"] for record in records if not record.is_solved}
    length = "no gradient step" if not epochs else "1 epoch" if epochs == {1} else f"{_span(epochs)} epochs"
    if backbones == "features":
        return f"The data's own features, {length}"
    return f"{backbones}, {in_words(map(training, records))}, {length}"
